"""Checks the goodput that `minidist plan` predicts for its first layout, on three loads that the fit never saw.

It uses two cores, one a device. Two things that are no fault of the model would otherwise decide the result:

- The goodput of a hundred requests turns on where their bursts fall. So the simulator gets the same requests, as with
  `plan --num-requests`.
- A shared host's speed drifts. So one of the fit's own probes is timed around each run, and the profile is scaled by
  how much slower that has become. No step of the loads enters the prediction.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

from benchmarks.harness import MODEL, machine, table
from minidist import LLM
from minidist.common.options import EngineOptions, ReplicaLayout
from minidist.model.resolve import resolve
from minidist.tools.bench import run_on_engine
from minidist.tools.goodput import AS_MEASURED, Sample, Targets, crossing
from minidist.tools.profile import PROBES, Profile, fit, time_steps
from minidist.tools.search import Candidate, Search, Side
from minidist.tools.workload import PRESETS, Load, preset_lengths

# Mean tokens in and out, then the targets as multiples of an idle replica's TTFT and TPOT, to be tight on any machine.
LOADS = [(PRESETS["short"], 3, 3), ((110, 6), 3, 8), ((16, 28), 5, 2)]
DP_2 = Candidate((Side(1, 1, 2),), 512)
SPEED_PROBE = PROBES[2]._replace(requests=3)
RATE_STEP, MOST_RUNS, TOLERANCE = 1.2, 3, 0.2


@dataclass
class Run:
    rate: float
    samples: list[Sample]
    slowdown: float  # Of the host since the fit: the mean of the probes before and after.


def slowed(search: Search, profile: Profile, slowdown: float) -> Search:
    weights = {tp: [weight * slowdown for weight in row] for tp, row in profile.weights.items()}
    return replace(search, cost=replace(profile, weights=weights))


class Engines:
    """Starts each layout once. An idle engine uses no CPU."""

    def __init__(self, model: str, profile: Profile, stack: ExitStack) -> None:
        self._model, self._profile, self._stack = model, profile, stack
        self._started: dict[Candidate, LLM] = {}

    def get(self, candidate: Candidate) -> LLM:
        if candidate not in self._started:
            options = self._profile.options | candidate.options | AS_MEASURED
            self._started[candidate] = llm = self._stack.enter_context(LLM(self._model, **options))
            time_steps(llm, [SPEED_PROBE])  # To warm it up.
        return self._started[candidate]

    def slowdown(self) -> float:
        replicas = next((candidate for candidate in self._started if candidate.sides == DP_2.sides), DP_2)
        steps = time_steps(self.get(replicas), [SPEED_PROBE])
        fitted = sum(sum(self._profile.stage_seconds(ReplicaLayout(), shape)) for shape, _ in steps)
        return sum(seconds for _, seconds in steps) / fitted


def measure(search: Search, candidate: Candidate, engines: Engines, rate: float, before: float) -> list[Run]:
    """Steps up or down from `rate`, until one has passed and one has failed. `before` is the host's slowdown now."""
    assert search.num_requests
    llm, runs, verdicts = engines.get(candidate), [], set()
    while len(verdicts) < 2 and len(runs) < MOST_RUNS:
        samples = run_on_engine(llm, search.load.arrivals(rate, search.num_requests))
        after = engines.slowdown()
        runs.append(Run(rate, samples, (before + after) / 2))
        share = search.targets.share(samples)
        print(f"{candidate}: {share:.0%} at {rate:.2f} requests/s, host x{runs[-1].slowdown:.2f}", file=sys.stderr)
        verdicts.add(passed := share >= search.targets.attainment)
        rate, before = rate * RATE_STEP if passed else rate / RATE_STEP, after
    return runs


def compare(search: Search, profile: Profile, candidate: Candidate, runs: list[Run], ceiling: float) -> list[str]:
    """The measured goodput, the predictions without and with the host's drift, and the verdict."""
    shares, needed = {run.rate: search.targets.share(run.samples) for run in runs}, search.targets.attainment
    slowdown = statistics.fmean(run.slowdown for run in runs[-2:])
    predictions = [slowed(search, profile, by).predict(candidate, ceiling, 0.05).goodput for by in (1, slowdown)]
    if not min(shares.values()) < needed <= max(shares.values()):
        bound = f"{'under' if max(shares.values()) < needed else 'over'} {runs[-1].rate:.2f}"
        return [bound, *(f"{goodput:.2f}" for goodput in predictions), "no"]
    measured = crossing(shares, needed)
    cells = [f"{goodput:.2f} ({goodput / measured - 1:+.0%})" for goodput in predictions]
    return [f"{measured:.2f}", *cells, "yes" if abs(predictions[1] / measured - 1) <= TOLERANCE else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--profile", help="Use this saved profile, and fit none.")
    parser.add_argument("--seconds", type=float, default=18, help="Of a run at the predicted goodput.")
    arguments = parser.parse_args()
    spec = resolve(arguments.model, EngineOptions()).spec
    if arguments.profile:
        profile = Profile.load(arguments.profile, spec)
    else:
        profile = fit(arguments.model, spec, {"device": "cpu"}, 2)
    print(f"{arguments.model} on {machine()}\nFitted weights: {profile.weights}\n", flush=True)

    results = []
    with ExitStack() as stack:
        engines = Engines(arguments.model, profile, stack)
        for means, ttft_factor, tpot_factor in LOADS:
            name, load = "{}:{}".format(*means), Load(preset_lengths(means, spec.max_positions))
            search = Search(profile, load, Targets(1, 1), list(profile.weights), 2)
            _, ttft, tpot = replace(search, devices=1).nearest()
            search.targets = Targets(ttft_factor * ttft, tpot_factor * tpot)
            first = search.rank()[0]
            candidate, long_run = first.candidate, first.prediction.goodput
            engines.get(candidate)
            # The targets follow the host's speed, or they might be out of its reach by now. Rates then scale alike.
            slowdown = engines.slowdown()
            search.targets = Targets(round(slowdown * ttft_factor * ttft, 2), round(slowdown * tpot_factor * tpot, 3))
            long_run /= slowdown
            search.num_requests = max(20, round(long_run * arguments.seconds))
            expected = slowed(search, profile, slowdown).predict(candidate, 2 * long_run).goodput
            runs = measure(search, candidate, engines, expected or long_run, slowdown)
            setting = [name, f"{search.targets.ttft}, {search.targets.tpot}", candidate, f"{long_run:.2f}"]
            results.append([*setting, search.num_requests, *compare(search, profile, candidate, runs, 2 * long_run)])
            print(*results[-1], sep=" | ", file=sys.stderr)

    setting = ["Tokens in:out", "TTFT, TPOT, s", "Ranked first", "Predicted, long run", "Requests"]
    table([*setting, "Measured", "Predicted as fitted", "With the host's drift", f"Within {TOLERANCE:.0%}"], results)


if __name__ == "__main__":
    main()
