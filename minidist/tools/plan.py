"""Find the layout with the most goodput for each device, by simulation."""

import argparse
import dataclasses
import math
import shlex
from typing import Any

from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.flags import add_engine_flags, add_model_argument, flag, given
from minidist.common.options import EngineOptions, ReplicaLayout, format_size
from minidist.common.plugins import load_plugins
from minidist.common.spec import ModelSpec
from minidist.common.validation import check_number, check_writable
from minidist.model.loading.quantization_config import bytes_per_weight
from minidist.model.resolve import resolve
from minidist.platform.logs import format_table
from minidist.tools.cost import DEVICES, Device, Estimate, tp_sizes
from minidist.tools.goodput import milliseconds, percentiles
from minidist.tools.profile import Profile, fit
from minidist.tools.search import TIE, Candidate, Ranked, Search
from minidist.tools.workload import add_workload_flags, read_load, read_targets, save_result

# These change a step's time, so a profile holds only for the values that it was fitted with.
MEASURED_OPTIONS = ("device", "dtype", "quantization", "kv_cache_dtype", "load_format", "model_impl")
FINDING_OPTIONS = ("revision", "download_dir", "tokenizer")
SCHEDULING_OPTIONS = ("max_num_seqs", "scheduling_policy", "plugins")
LAYOUT_OPTIONS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("prefill", "decode", "max_num_batched_tokens"),
)
FIGURES = {
    "tflops": "Dense 16-bit TFLOP/s.",
    "memory_gbps": "Memory bandwidth, in gigabytes a second.",
    "memory_gib": "Memory of one device, in GiB.",
    "link_gbps": "Between devices of one host, in gigabytes a second, both directions together.",
    "network_gbps": "Between hosts, in gigabytes a second each way. Default: 12.5.",
}
HEADER = ["rank", "layout", "budget", "devices", "hosts", "goodput", "per device", "TTFT", "TPOT", "weights", "KV"]
CAVEATS = {
    "fitted": "Step times are fitted to minidist's own steps. `minidist bench` measures what a layout really gives.",
    "estimated": (
        "Step times are estimated from the device's published figures. They describe a well-tuned GPU engine,\n"
        "not a measured minidist, which may be slower. To measure it, run `minidist plan --fit` on the device."
    ),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_argument(parser)
    add("--hosts", type=int, help="Default: 1 when fitted; when estimated, as many as the best layout needs.")
    add(
        "--devices-per-host",
        type=int,
        help="On a CPU a device is a core. Default: this machine's, or 8 when estimated.",
    )
    add(
        "--num-requests",
        type=int,
        help="Simulate this many requests, the same that bench sends. Default: enough for the queues to settle.",
    )
    add("--seed", type=int, default=argparse.SUPPRESS, help="Picks the lengths and arrivals, as in bench. Default: 0.")
    add("--output", metavar="FILE", help="Save the ranking as JSON.")
    add = parser.add_argument_group("fitted costs: measured on this machine, which is the default").add_argument
    add("--profile", metavar="FILE", help="Use this saved cost profile.")
    add("--fit", action="store_true", help="Measure now, and save the result to --profile.")
    add = parser.add_argument_group("estimated costs: from a device's figures, with no weights and no GPU").add_argument
    add("--gpu", choices=DEVICES, type=str.lower, help="A known device. The flags below override its figures.")
    for name, text in FIGURES.items():
        add(flag(name), type=float, metavar="N", help=text)
    add_workload_flags(parser)
    add_engine_flags(parser, MEASURED_OPTIONS + FINDING_OPTIONS + SCHEDULING_OPTIONS + LAYOUT_OPTIONS)


def main(arguments: argparse.Namespace) -> int:
    targets, load_for, options = read_targets(arguments), read_load(arguments), given(arguments, EngineOptions)
    options.pop("seed", None)  # It is the load's.
    settings = EngineOptions(**options)
    named = Candidate.of(settings) if options.keys() & LAYOUT_OPTIONS else None
    options = {name: value for name, value in options.items() if name not in LAYOUT_OPTIONS}
    load_plugins(settings)
    if arguments.output:
        check_writable("--output", arguments.output)
    for name, most in (("hosts", 1024), ("devices_per_host", 1024), ("num_requests", 100_000)):
        if getattr(arguments, name) is not None:
            check_number(flag(name), getattr(arguments, name), int, 1, most)
    spec = resolve(arguments.model, settings).spec
    if not settings.rounding:
        options.pop("quantization", None)  # It only names what the checkpoint is anyway.
    if not spec.has_head:
        raise InvalidArgument(f"{arguments.model} has no output head, so it cannot generate. Plan for one that can.")
    load = load_for(spec.max_positions)

    cost: Estimate | Profile
    if arguments.gpu or any(getattr(arguments, name) is not None for name in FIGURES):
        cost = _estimate(arguments, spec, settings)
        hosts, per_host = arguments.hosts, cost.devices_per_host
        sizes = tp_sizes(spec, max(per_host, 8))
    else:
        cost = _profile(arguments, spec, options)
        hosts, per_host = arguments.hosts or 1, arguments.devices_per_host or cost.devices
        options = cost.options | options
        sizes = [tp for tp in cost.weights if tp <= per_host]
    search = Search(cost, load, targets, sizes, hosts and hosts * per_host, options, arguments.num_requests)
    _check_fit(search, per_host)
    if named:
        _check_named(search, named)
    ranking = [ranked for ranked in search.rank(named) if ranked.per_device or ranked.candidate == named]
    if not any(ranked.per_device for ranked in ranking):
        candidate, ttft, tpot = search.nearest()
        raise EngineError(
            f"No layout meets TTFT {targets.ttft:g} s and TPOT {targets.tpot:g} s. The nearest is {candidate}, "
            f"which when idle reaches --ttft {ttft:.3g} and --tpot {tpot:.3g} ({cost.basis}). "
            "Loosen the targets, or use faster devices."
        )
    rows = [_row(search, ranked, per_host) | {"named": ranked.candidate == named} for ranked in ranking]
    if arguments.output:
        save_result(arguments, arguments.model, {"basis": cost.basis, "rows": rows})
    _report(search, ranking, rows, per_host, arguments.model)
    return 0


def _estimate(arguments: argparse.Namespace, spec: ModelSpec, settings: EngineOptions) -> Estimate:
    fitting = {
        "--profile": arguments.profile,
        "--fit": arguments.fit,
        "--device cpu": settings.device == "cpu",
        "--dtype float32": settings.dtype == "float32",
    }
    if clash := next((name for name, used in fitting.items() if used), None):
        raise InvalidArgument(f"{clash} needs fitted costs, so it cannot go with a device's figures. Drop one.")
    figures = dataclasses.asdict(DEVICES[arguments.gpu]) if arguments.gpu else {"network_gbps": Device.network_gbps}
    for name in FIGURES:
        if getattr(arguments, name) is not None:
            figures[name] = check_number(flag(name), getattr(arguments, name), float, 0.001)
        elif name not in figures:
            raise InvalidArgument(f"The device's figures lack {flag(name)}. Give it, or start from a --gpu.")
    weight_bytes = bytes_per_weight(spec.quantization_config, settings.rounding, dtype_bytes=2)
    kv_bytes = 1 if settings.kv_cache_dtype == "fp8" else 2
    return Estimate(spec, Device(**figures), arguments.devices_per_host or 8, weight_bytes, kv_bytes)


def _profile(arguments: argparse.Namespace, spec: ModelSpec, options: dict[str, Any]) -> Profile:
    measured = {name: value for name, value in options.items() if name in MEASURED_OPTIONS}
    if arguments.profile and not arguments.fit:
        profile = Profile.load(arguments.profile, spec)
        if name := next((name for name, value in measured.items() if profile.options.get(name) != value), None):
            raise InvalidArgument(f"{arguments.profile} was not fitted with {flag(name)} {measured[name]}. Add --fit.")
        return profile
    if arguments.profile:
        check_writable("--profile", arguments.profile)
    plugins = {"plugins": options["plugins"]} if "plugins" in options else {}
    finding = {name: value for name, value in options.items() if name in FINDING_OPTIONS}
    profile = fit(arguments.model, spec, measured | plugins | finding, None)
    kept = {name: value for name, value in profile.options.items() if name not in finding}
    profile = dataclasses.replace(profile, options=kept)
    if arguments.profile:
        profile.save(arguments.profile)
    return profile


def _check_fit(search: Search, per_host: int) -> None:
    if search.usable_units():
        return
    size = format_size(search.cost.footprint(ReplicaLayout()).weights)
    advice = "Use devices with more memory"
    if least := min(map(math.prod, search.units()), default=None):
        advice = f"It needs at least {least} devices: use --hosts {math.ceil(least / per_host)}"
    raise EngineError(f"The model ({size}) and its longest request fit nowhere. {advice}, or try int8.")


def _check_named(search: Search, named: Candidate) -> None:
    if named.devices > (search.devices or math.inf):
        message = f"Your layout, {named}, takes {named.devices} devices, but there are {search.devices}."
        raise InvalidArgument(f"{message} Raise --hosts or --devices-per-host.")
    for side in named.sides:
        if isinstance(search.cost, Profile) and side.tp not in search.cost.weights:
            fitted = ", ".join(map(str, search.cost.weights))
            raise InvalidArgument(
                f"Your layout has TP {side.tp}, but the profile has only TP {fitted}. Use one of those."
            )
        if not search.holds(side):
            raise InvalidArgument(f"{side} cannot hold the model and its longest request. Raise its tp or its pp.")


def _row(search: Search, ranked: Ranked, per_host: int) -> dict[str, Any]:
    candidate, samples = ranked.candidate, ranked.prediction.samples
    layouts = EngineOptions(**ranked.simulated.options).replicas()
    uses = [
        (rank.weights, rank.kv_per_token * tokens)
        for layout, tokens in zip(layouts, ranked.prediction.peak_kv_tokens, strict=True)
        for rank in search.cost.fullest_ranks(layout)
    ]
    weight_bytes, kv_bytes = max(uses, key=sum)
    return {
        "layout": str(candidate),
        "options": search.base_options | candidate.options,
        "devices": candidate.devices,
        "hosts": math.ceil(candidate.devices / per_host),
        "goodput": ranked.per_device * candidate.devices,
        "goodput_per_device": ranked.per_device,
        "ttft": percentiles([sample.ttft for sample in samples]),
        "tpot": percentiles([sample.tpot for sample in samples if sample.num_tokens > 1]),
        "weight_bytes": round(weight_bytes),
        "kv_bytes": kv_bytes,
    }


def _report(search: Search, ranking: list[Ranked], rows: list[dict[str, Any]], per_host: int, model: str) -> None:
    basis, (tokens_in, tokens_out) = search.cost.basis, search.load.mean_lengths
    print(f"Simulated, with {basis} step times. Requests average {tokens_in:.0f} tokens in and {tokens_out:.0f} out.")
    print(CAVEATS[basis])
    print(f"Goodput is requests/s with {search.targets}.\n")
    table = [HEADER]
    for place, (ranked, row) in enumerate(zip(ranking, rows, strict=True), 1):
        rank = "tie" if place > 1 and is_tie(ranking[0], ranked) else str(place)
        layout = row["layout"] + " (yours)" * row["named"]
        counts = map(str, [ranked.candidate.budget, row["devices"], row["hosts"]])
        rates = [f"{row[name]:.3g}" for name in ("goodput", "goodput_per_device")]
        latencies = [milliseconds(row[name]) for name in ("ttft", "tpot")]
        sizes = [format_size(row[name]) for name in ("weight_bytes", "kv_bytes")]
        table.append([rank, layout, *counts, *rates, *latencies, *sizes])
    print(format_table(table))
    print(f"A tie is within {TIE:.0%} of the first. The budget is of tokens in a step.", end=" ")
    print("Latencies are p50/p90/p99 in ms, near the goodput.")
    memory = format_size(search.cost.memory)
    print(f"Weights and KV are those of the fullest device at its peak, which has {memory} for the two.\n")
    print(split_verdict([ranked for ranked in ranking if ranked.per_device]))
    if search.devices is None:
        least = math.ceil(min(map(math.prod, search.units())) / per_host)
        print(f"The fewest hosts of {per_host} devices that hold the model: {least}.")
    hosts, words = rows[0]["hosts"], ["minidist", "serve", "--model", model]
    for name, value in (rows[0]["options"] | ({"listen": "DRIVER:7000"} if hosts > 1 else {})).items():
        words += [flag(name), *map(str, value if isinstance(value, list) else [value])]
    print(f"\n  {shlex.join(words)}")
    if hosts > 1:
        print(f"\nThen on each of {hosts} hosts, with the same MINIDIST_CLUSTER_KEY:\n")
        print(f"  torchrun --standalone --nproc-per-node {per_host} -m minidist.worker --join DRIVER:7000")


def is_tie(better: Ranked, worse: Ranked) -> bool:
    return better.per_device < worse.per_device * (1 + TIE)


def split_verdict(ranking: list[Ranked]) -> str:
    """Sets the best layout against the best of the other kind."""
    best = ranking[0]
    other = next((ranked for ranked in ranking if ranked.candidate.is_split != best.candidate.is_split), None)
    winner = "Splitting" if best.candidate.is_split else "Not splitting"
    if other is None:
        return f"{winner} wins: no layout of the other kind fits and meets the targets."
    margin = best.per_device / other.per_device - 1
    if is_tie(best, other):
        return f"Splitting and not splitting tie: they differ by {margin:.1%}, which is within the simulation's error."
    return f"{winner} wins, by {margin:.0%}."
