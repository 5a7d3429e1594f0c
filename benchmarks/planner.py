"""Checks `minidist plan` against real runs on two cores, one core a device, with a load that the fit never saw."""

import argparse
import statistics
from contextlib import ExitStack

from benchmarks.harness import MODEL, machine, table
from minidist import LLM
from minidist.model.architectures import describe
from minidist.model.files import locate, read_config
from minidist.planning.clients import run_on_engine
from minidist.planning.fitting import fit
from minidist.planning.goodput import Sample, Targets, summarize
from minidist.planning.load import Load, preset_lengths
from minidist.planning.search import Candidate, Search, Side

BUDGET = 512
LAYOUTS = {
    "one replica": Candidate((Side(1, 1),), BUDGET),
    "DP 2": Candidate((Side(1, 1, 2),), BUDGET),
    "TP 2": Candidate((Side(2, 1),), BUDGET),
    "PP 2": Candidate((Side(1, 2),), BUDGET),
    "1+1 split": Candidate((Side(1, 1), Side(1, 1)), BUDGET),
}
SHARES = (0.2, 0.45, 0.7)  # Of a layout's predicted saturated throughput.


def throughput(samples: list[Sample]) -> float:
    return summarize(0, samples, Targets(1, 1))["requests_per_second"]


def goodput(runs: dict[float, list[Sample]], targets: Targets) -> float:
    """Where attainment crosses its target, on straight lines between the rates that were run."""
    last_rate, last_share = 0.0, 1.0
    for rate, samples in sorted(runs.items()):
        if (share := targets.share(samples)) < targets.attainment:
            return last_rate + (rate - last_rate) * (last_share - targets.attainment) / (last_share - share)
        last_rate, last_share = rate, share
    return last_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lengths", type=int, nargs=2, default=(72, 14), metavar=("IN", "OUT"))
    parser.add_argument("--seconds", type=float, default=15, help="Of each run.")
    arguments = parser.parse_args()
    spec = describe(read_config(locate(arguments.model, weights=True)))
    load = Load(preset_lengths(tuple(arguments.lengths), spec.max_positions), seed=1)

    with ExitStack() as stack:  # All start first, so that the runs follow the fit closely. Idle engines use no CPU.
        options = {"device": "cpu", "threads_per_rank": 1, "worker_processes": True, "kv_cache_size": "1GiB"}
        engines = {
            name: stack.enter_context(LLM(arguments.model, **options, **c.options)) for name, c in LAYOUTS.items()
        }
        for llm in engines.values():
            run_on_engine(llm, load.arrivals(20, 16))
        search = Search(spec, fit(arguments.model, spec, {"device": "cpu"}, 2), load, Targets(1, 1), [1, 2], 2)
        rows, real, simulated = [], {name: {} for name in LAYOUTS}, {name: {} for name in LAYOUTS}
        for name, candidate in LAYOUTS.items():
            burst = load.arrivals(1e9, 40 * candidate.devices)
            predicted, measured = (
                throughput(search.simulator(candidate).run(burst)),
                throughput(run_on_engine(engines[name], burst)),
            )
            for rate in (share * predicted for share in reversed(SHARES)):
                arrivals = load.arrivals(rate, round(rate * arguments.seconds))
                simulated[name][rate], real[name][rate] = (
                    search.simulator(candidate).run(arrivals),
                    run_on_engine(engines[name], arrivals),
                )
            at_70 = [runs[name][SHARES[-1] * predicted] for runs in (simulated, real)]
            medians = [
                [1e3 * statistics.median(getattr(s, what) for s in samples) for samples in at_70]
                for what in ("ttft", "tpot")
            ]
            rows.append(
                [name, *(f"{p:.3g} / {m:.3g} ({p / m - 1:+.0%})" for p, m in ([predicted, measured], *medians))]
            )
    print(f"{arguments.model} on {machine()}\n")
    table(["Predicted / measured", "Saturated requests/s", "Median TTFT at 70%, ms", "Median TPOT at 70%, ms"], rows)

    # The targets are multiples of what an idle replica is predicted to give, so that they are tight on any machine.
    _, ttft, tpot = Search(spec, search.cost, load, Targets(1, 1), [1], 1).nearest()
    rows = []
    for targets in (Targets(round(2 * ttft, 2), round(20 * tpot, 3)), Targets(round(20 * ttft, 2), round(2 * tpot, 3))):
        search.targets, rivals = targets, [name for name in LAYOUTS if LAYOUTS[name].devices == 2]
        first = max(rivals, key=lambda name: search.goodput(LAYOUTS[name], max(real[name]) / SHARES[-1]))
        reached = {name: goodput(real[name], targets) for name in rivals}
        best = max(reached, key=reached.get)
        rows.append([targets, first, f"{best}, {reached[best]:.2f}/s", f"{reached[first] / (reached[best] or 1):.0%}"])
    table(["Targets", "Ranked first", "Best measured", "The first's share of the best"], rows)


if __name__ == "__main__":
    main()
