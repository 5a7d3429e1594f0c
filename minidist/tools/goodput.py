"""Goodput is the highest rate at which enough requests meet both latency targets.

TTFT is the time to the first token, counted from the scheduled arrival. TPOT is the mean time for each later token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from minidist.trace.recorder import spans

# An engine is measured with its model in a process of its own, as it is served. Random prompts make a model loop, and
# so would flatter speculation.
AS_MEASURED: dict[str, Any] = {"worker_processes": True, "speculative_config": {"method": "none"}}
PHASES = {
    "queued": "queueing",
    "swapped": "queueing",
    "prefill": "prefill",
    "migration": "migration",
    "decode": "decode",
}


@dataclass
class Sample:
    """What became of one request."""

    arrival: float
    token_times: list[float] = field(default_factory=list)  # Over HTTP, one time may stand for several tokens.
    num_tokens: int = 0
    error: str | None = None
    events: list[tuple[str, float]] = field(default_factory=list)

    @property
    def ttft(self) -> float:
        return self.token_times[0] - self.arrival

    @property
    def tpot(self) -> float:
        return (self.token_times[-1] - self.token_times[0]) / max(1, self.num_tokens - 1)


@dataclass(frozen=True)
class Targets:
    ttft: float
    tpot: float
    attainment: float = 0.9

    def __str__(self) -> str:
        return f"{self.attainment:.0%} within TTFT {self.ttft:g} s and TPOT {self.tpot:g} s"

    def met_by(self, sample: Sample) -> bool:
        return not sample.error and sample.ttft <= self.ttft and sample.tpot <= self.tpot

    def share(self, samples: list[Sample]) -> float:
        return sum(map(self.met_by, samples)) / len(samples)


def summarize(rate: float, samples: list[Sample], targets: Targets) -> dict[str, Any]:
    served = [sample for sample in samples if not sample.error]
    duration = max((s.token_times[-1] for s in served), default=math.inf) - min(s.arrival for s in samples)
    phases = dict.fromkeys(PHASES.values(), 0.0)
    for sample in served:
        for state, begin, end in spans(sample.events, sample.token_times[-1]):
            phases[PHASES[state]] += (end - begin) / len(served)
    return {
        "rate": rate,
        "requests": len(samples),
        "failed": len(samples) - len(served),
        "attainment": targets.share(samples),
        "requests_per_second": len(served) / duration,
        "output_tokens_per_second": sum(sample.num_tokens for sample in served) / duration,
        "ttft": percentiles([sample.ttft for sample in served]),
        "tpot": percentiles([sample.tpot for sample in served if sample.num_tokens > 1]),
        "inter_token": percentiles([b - a for sample in served for a, b in pairwise(sample.token_times)]),
        "mean_seconds_in": phases if any(sample.events for sample in served) else None,
    }


def percentiles(values: list[float]) -> dict[str, float] | None:
    return {f"p{p}": float(np.percentile(values, p)) for p in (50, 90, 99)} if values else None


def milliseconds(seconds: dict[str, float] | None) -> str:
    return "/".join(f"{value * 1e3:.0f}" for value in seconds.values()) if seconds else "-"


def highest_rate(
    attained: Callable[[float], float], needed: float, start: float, tolerance: float, limits: tuple[float, float]
) -> float:
    """The rate at which the share `attained(rate)` falls to `needed`. It is 0 if even the lower limit misses.

    Bisection closes in until a rate that passes and one that fails are within a factor of 1 + `tolerance`.
    """
    lowest, highest = limits
    passing, failing, rate = 0.0, math.inf, min(start, highest)
    shares: dict[float, float] = {}
    while True:
        shares[rate] = attained(rate)
        if shares[rate] >= needed:
            passing = rate
        else:
            failing = rate
        if failing <= lowest or passing >= highest:
            return passing
        if failing <= passing * (1 + tolerance):
            return crossing(shares, needed)
        if failing == math.inf:
            rate = min(2 * passing, highest)
        elif passing == 0:
            rate = max(failing / 2, lowest)
        else:
            rate = math.sqrt(passing * failing)


def crossing(shares: dict[float, float], needed: float) -> float:
    """Where the line from the highest rate that passes to the lowest that fails crosses `needed`.

    The rate that passes would by itself be too low, by half the distance between the two on average.
    """
    passing = max(rate for rate, share in shares.items() if share >= needed)
    failing = min(rate for rate, share in shares.items() if share < needed)
    return passing + (failing - passing) * (shares[passing] - needed) / (shares[passing] - shares[failing])
