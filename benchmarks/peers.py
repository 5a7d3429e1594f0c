"""Output tokens a second of minidist, transformers, vLLM and llama.cpp, on the same workloads, interleaved."""

import argparse
import math
import statistics
import sys
from contextlib import ExitStack, closing

import torch

from benchmarks import limits, workloads
from benchmarks.harness import MODEL, Runner, compare, machine, ratio, table
from minidist.model.architectures import describe
from minidist.model.files import locate, read_config
from minidist.ops.hardware import pick_dtype

ENGINES = ("minidist", "minidist-int8", "transformers", "vllm", "llama.cpp")
PAIRS = (
    ("minidist", "transformers"),
    ("minidist", "vllm"),
    ("minidist-int8", "llama.cpp"),
    ("minidist-int8", "minidist"),
)
POOL_GIB = 3
LLAMA_SLOTS = {"single": 1, "chat": 48, "long": 4, "prefix": 4}  # Its best: fewer slots reuse more of a prefix.


def start(engine: str, arguments: argparse.Namespace, dtype: str, workload: str = "") -> Runner:
    model = arguments.model
    if engine == "transformers":
        return Runner("transformers", model=model, dtype=dtype)
    if engine == "vllm":
        env = {"VLLM_CPU_KVCACHE_SPACE": str(POOL_GIB), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        env["VLLM_CPU_OMP_THREADS_BIND"] = f"0-{torch.get_num_threads() - 1}"
        return Runner("vllm", arguments.vllm_python, env, model=str(locate(model, weights=True)), dtype=dtype)
    if engine == "llama.cpp":
        files = {"server": arguments.llama_server, "gguf": arguments.gguf}
        return Runner("llama_cpp", model=model, slots=LLAMA_SLOTS[workload], **files)
    quantization = "int8" if engine == "minidist-int8" else None
    return Runner("minidist", model=model, quantization=quantization, kv_cache_size=POOL_GIB, touch=True)


def installed(arguments: argparse.Namespace) -> list[str]:
    missing = {} if arguments.vllm_python else {"vllm": "--vllm-python"}
    missing |= {} if arguments.llama_server and arguments.gguf else {"llama.cpp": "--llama-server and --gguf"}
    for engine in set(missing) & set(arguments.engines):
        print(f"Skipping {engine}: give {missing[engine]}.", file=sys.stderr)
    return [engine for engine in arguments.engines if engine not in missing]


def plot(rates: dict[str, dict[str, list[float]]], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.6), layout="constrained")
    for axes, (name, by_engine) in zip(
        figure.subplots(1, len(rates), sharey=True, squeeze=False)[0], rates.items(), strict=True
    ):
        engines = sorted(by_engine, key=ENGINES.index, reverse=True)
        colours = ["#2563eb" if engine.startswith("minidist") else "#9ca3af" for engine in engines]
        axes.bar_label(
            axes.barh(engines, [statistics.median(by_engine[e]) for e in engines], color=colours), fmt=" %.3g"
        )
        axes.set(title=name, xlabel="output tokens/s", xmargin=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=math.inf, help="Seconds. A longer round is not repeated.")
    parser.add_argument("--vllm-python", help="The Python of an environment that has vLLM's CPU build.")
    parser.add_argument("--llama-server", help="llama.cpp's server, built for this machine.")
    parser.add_argument("--gguf", help="The model as a Q8_0 GGUF file.")
    parser.add_argument("--plot", help="Draw the medians in this image file.")
    arguments = parser.parse_args()

    engines, dtype = installed(arguments), pick_dtype("auto", torch.device("cpu"), None)
    dtype_name = str(dtype).removeprefix("torch.")
    spec = describe(read_config(locate(arguments.model, weights=True)))
    bandwidth, flops = limits.measure(dtype)
    print(f"{arguments.model} on {machine()}: {bandwidth / 1e9:.0f} GB/s, {flops / 1e9:.0f} GFLOP/s\n")
    rates = {}
    with ExitStack() as lasting:
        runners = {
            e: lasting.enter_context(closing(start(e, arguments, dtype_name))) for e in engines if e != "llama.cpp"
        }
        for name in arguments.workloads:
            with ExitStack() as passing:
                if "llama.cpp" in engines:
                    runners["llama.cpp"] = passing.enter_context(
                        closing(start("llama.cpp", arguments, dtype_name, name))
                    )
                rates[name] = compare(runners, name, arguments.seed, arguments.rounds, arguments.patience)

    def limit(name: str) -> list[float]:
        rounds = [workloads.make(name, arguments.seed * 100 + round_) for round_ in range(arguments.rounds)]
        least = [limits.least_seconds(spec, requests, dtype.itemsize, bandwidth, flops) for requests in rounds]
        return [sum(r.max_tokens for r in requests) / seconds for requests, seconds in zip(rounds, least, strict=True)]

    rows = [[engine, *(f"{statistics.median(rates[name][engine]):.1f}" for name in rates)] for engine in engines]
    for ours, theirs in PAIRS:
        if ours in engines and theirs in engines:
            rows.append([f"{ours} / {theirs}", *(f"{ratio(r[ours], r[theirs]):.2f}x" for r in rates.values())])
    if "minidist" in engines:
        rows.append(
            ["minidist / the machine's limit", *(f"{ratio(rates[n]['minidist'], limit(n)):.0%}" for n in rates)]
        )
    table(["Output tokens/s", *rates], rows)
    if arguments.plot:
        plot(rates, arguments.plot)


if __name__ == "__main__":
    main()
