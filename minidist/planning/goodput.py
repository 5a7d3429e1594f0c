"""Goodput is the highest rate at which enough requests meet both latency targets.

TTFT is the time to the first token, counted from the scheduled arrival. TPOT is the mean time for each later token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from minidist.tracing.export import spans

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


def highest_rate(
    passes: Callable[[float], bool], guess: float, tolerance: float, lowest: float, highest: float
) -> float:
    """The highest rate that passes, within a factor of 1 + `tolerance`. It is 0 if even `lowest` fails."""
    low, high, rate = 0.0, math.inf, min(guess, highest)
    while True:
        low, high = (rate, high) if passes(rate) else (low, rate)
        if high <= low * (1 + tolerance) or high <= lowest or low >= highest:
            return low
        if high == math.inf:  # Nothing has failed yet.
            rate = min(2 * low, highest)
        elif low == 0:  # Nothing has passed yet.
            rate = max(high / 2, lowest)
        else:
            rate = math.sqrt(low * high)
