"""Checks `minidist plan` against real runs on two cores, one core a device, with a load that the fit never saw.

A shared machine's speed drifts by more than the error that is looked for. So the runs come in short rounds, the fit's
own batches are run again between them, and the profile is fitted to those: both then meet the same mix of speeds.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle, product

from benchmarks.harness import MODEL, machine, table
from minidist import LLM
from minidist.model.architectures import describe
from minidist.model.files import locate, read_config
from minidist.planning.clients import run_on_engine
from minidist.planning.fitting import BATCHES, WARM_UP, fit, solve, time_steps
from minidist.planning.goodput import Sample, Targets
from minidist.planning.load import Arrival, Load, preset_lengths
from minidist.planning.search import Candidate, Search, Side

BUDGET = 512
LAYOUTS = {
    "one replica": Candidate((Side(1, 1),), BUDGET),
    "DP 2": Candidate((Side(1, 1, 2),), BUDGET),
    "TP 2": Candidate((Side(2, 1),), BUDGET),
    "PP 2": Candidate((Side(1, 2),), BUDGET),
    "1+1 split": Candidate((Side(1, 1), Side(1, 1)), BUDGET),
}
FITTED_ON = {"1": "DP 2", "2": "TP 2"}  # For each TP size, the layout that `fit` would time.
LOADS = (1.0, 0.7, 0.45, 0.2)  # Shares of a layout's saturated throughput. The first stands for a burst.
Runs = list[list[Sample]]  # One for each round.


def throughput(runs: Runs) -> float:
    return sum(map(len, runs)) / sum(max(s.token_times[-1] for s in run) - run[0].arrival for run in runs)


def median_ms(runs: Runs, latency: str) -> float:
    return 1e3 * statistics.median(getattr(sample, latency) for run in runs for sample in run)


def goodput(by_rate: dict[float, Runs], targets: Targets) -> float:
    """Where attainment crosses its target, on straight lines between the rates that were run."""
    last_rate, last_share = 0.0, 1.0
    for rate, runs in sorted(by_rate.items()):
        if (share := targets.share([sample for run in runs for sample in run])) < targets.attainment:
            return last_rate + (rate - last_rate) * (last_share - targets.attainment) / (last_share - share)
        last_rate, last_share = rate, share
    return last_rate


def measure(search: Search, engines: dict[str, LLM], rounds: int, seconds: float) -> tuple[dict, dict]:
    """The arrivals and the samples of each (layout, load), for each round. It leaves the new fit in `search`."""
    arrivals: dict[tuple[str, float], list[list[Arrival]]] = defaultdict(list)
    measured: dict[tuple[str, float], Runs] = defaultdict(list)
    steps, batches = defaultdict(list), cycle(BATCHES)
    for seed, (name, llm) in product(range(rounds), engines.items()):
        print(f"Round {seed + 1}: {name}", file=sys.stderr)
        load = replace(search.load, seed=seed)
        for share in LOADS if LAYOUTS[name].devices == 2 else LOADS[:2]:
            if share == 1:
                due = load.arrivals(1e9, 24 * LAYOUTS[name].devices)
            else:
                rate = share * throughput(measured[name, 1])
                due = load.arrivals(rate, max(4, round(rate * seconds)))
            arrivals[name, share].append(due)
            measured[name, share].append(run_on_engine(llm, due))
            if share in LOADS[:2]:  # The runs whose figures are compared.
                batch = next(batches)
                for tp, layout in FITTED_ON.items():
                    steps[tp] += time_steps(engines[layout], [batch])
    search.cost = replace(search.cost, weights={tp: solve(search.spec, steps[tp]) for tp in steps})
    return arrivals, measured


def report_predictions(search: Search, arrivals: dict, measured: dict) -> None:
    rows = []
    for name, candidate in LAYOUTS.items():
        burst, at_70 = ([search.simulator(candidate).run(due) for due in arrivals[name, share]] for share in LOADS[:2])
        pairs = [(throughput(burst), throughput(measured[name, 1]))]
        pairs += [(median_ms(at_70, what), median_ms(measured[name, 0.7], what)) for what in ("ttft", "tpot")]
        rows.append([name, *(f"{p:.3g} / {m:.3g} ({p / m - 1:+.0%})" for p, m in pairs)])
    table(["Predicted / measured", "Saturated requests/s", "Median TTFT at 70%, ms", "Median TPOT at 70%, ms"], rows)


def report_rankings(search: Search, measured: dict) -> None:
    """The targets are multiples of what an idle replica is predicted to give, so that they are tight on any machine."""
    _, ttft, tpot = replace(search, tp_sizes=[1], devices=1).nearest()
    saturated = {name: throughput(measured[name, 1]) for name in LAYOUTS if LAYOUTS[name].devices == 2}
    by_rate = {name: {share * most: measured[name, share] for share in LOADS} for name, most in saturated.items()}
    rows = []
    for targets in (Targets(round(2 * ttft, 2), round(20 * tpot, 3)), Targets(round(20 * ttft, 2), round(2 * tpot, 3))):
        first = max(saturated, key=lambda name: replace(search, targets=targets).goodput(LAYOUTS[name], 100))
        reached = {name: goodput(by_rate[name], targets) for name in saturated}
        share = reached[first] / (max(reached.values()) or 1)
        rows.append([targets, first, *(f"{rate:.2f}" for rate in reached.values()), f"{share:.0%}"])
    table(["Measured goodput, requests/s", "Ranked first", *saturated, "The first against the best"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lengths", type=int, nargs=2, default=(72, 14), metavar=("IN", "OUT"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="Of each run.")
    arguments = parser.parse_args()
    spec = describe(read_config(locate(arguments.model, weights=True)))
    load = Load(preset_lengths(tuple(arguments.lengths), spec.max_positions))
    profile = fit(arguments.model, spec, {"device": "cpu"}, 2)
    search = Search(spec, profile, load, Targets(1, 1), [1, 2], 2)

    with ExitStack() as stack:  # Idle engines use no CPU. A small pool is soon all in memory, as an old server's is.
        options = profile.options | {"worker_processes": True, "num_device_blocks": 160, "swap_space": 0}
        engines = {n: stack.enter_context(LLM(arguments.model, **options, **c.options)) for n, c in LAYOUTS.items()}
        for llm in engines.values():
            time_steps(llm, [WARM_UP])
        arrivals, measured = measure(search, engines, arguments.rounds, arguments.seconds)
    print(f"{arguments.model} on {machine()}\n")
    report_predictions(search, arrivals, measured)
    report_rankings(search, measured)
    print("With the profile that was fitted once, before all the runs:\n")
    report_predictions(replace(search, cost=profile), arrivals, measured)


if __name__ == "__main__":
    main()
