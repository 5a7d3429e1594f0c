"""Finds the layout with the most goodput for each device.

Simulating every layout would take hours. So each gets a cheap ceiling on its goodput, and only the most promising
are simulated.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from minidist.common.options import EngineOptions, ReplicaLayout
from minidist.tools.cost import CostModel, Shape, can_run
from minidist.tools.goodput import Sample, Targets, highest_rate, percentiles
from minidist.tools.simulator import BLOCK_SIZE, Simulator
from minidist.tools.workload import Load

BUDGETS = (128, 512, 2048)
FINALISTS = 3  # Of each kind, colocated and split.
MOST_SIMULATED_DEVICES = 4  # A larger cluster is taken as independent copies of its smallest whole layout.
# A few hundred short requests hold too few busy spells: their goodput would turn on the seed.
LEAST_SIMULATED_TOKENS, MOST_SIMULATED_TOKENS = 16_000, 100_000  # Of output, in one run.
LEAST_SIMULATED_REQUESTS, MOST_SIMULATED_REQUESTS = 200, 2000
SWAP_BYTES = 2 * 2**30  # Each rank's host pool, as by default.
TIE = 0.1  # Goodputs closer than this are within the error of the simulation.


class Side(NamedTuple):
    tp: int
    pp: int
    dp: int = 1

    def __str__(self) -> str:
        return f"tp={self.tp},pp={self.pp},dp={self.dp}"

    @property
    def layout(self) -> ReplicaLayout:
        return ReplicaLayout("both", self.tp, self.pp)


class Candidate(NamedTuple):
    sides: tuple[Side, ...]  # One if colocated. Two if split: prefill, then decode.
    budget: int

    @classmethod
    def of(cls, options: EngineOptions) -> "Candidate":
        sides = (Side(layout.tp, layout.pp, count) for layout, count in Counter(options.replicas()).items())
        return cls(tuple(sides), options.max_num_batched_tokens)

    def __str__(self) -> str:
        return "prefill {} + decode {}".format(*self.sides) if self.is_split else f"colocated {self.sides[0]}"

    @property
    def is_split(self) -> bool:
        return len(self.sides) == 2

    @property
    def devices(self) -> int:
        return sum(map(math.prod, self.sides))

    @property
    def options(self) -> dict[str, Any]:
        if self.is_split:
            layout: dict[str, Any] = {"prefill": str(self.sides[0]), "decode": str(self.sides[1])}
        else:
            tp, pp, dp = self.sides[0]
            layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
        return layout | {"max_num_batched_tokens": self.budget}

    @property
    def smallest(self) -> "Candidate":
        """The layout that this one is whole copies of."""
        copies = math.gcd(*(side.dp for side in self.sides))
        return self._replace(sides=tuple(side._replace(dp=side.dp // copies) for side in self.sides))

    def filling(self, devices: int) -> "Candidate":
        """As many copies as these devices hold, and at least one."""
        copies = max(1, devices // self.devices)
        return self._replace(sides=tuple(side._replace(dp=side.dp * copies) for side in self.sides))


class Prediction(NamedTuple):
    """A layout's goodput, and the simulated run just below it."""

    goodput: float
    samples: list[Sample]
    peak_kv_tokens: list[int]  # Of each replica.


class Ranked(NamedTuple):
    per_device: float  # Goodput, in requests a second.
    candidate: Candidate
    simulated: Candidate  # The part of it that `prediction` is of.
    prediction: Prediction


@dataclass
class Search:
    cost: CostModel
    load: Load
    targets: Targets
    tp_sizes: list[int]
    devices: int | None  # None: as many as the best layout needs.
    base_options: dict[str, Any] = field(default_factory=dict)
    num_requests: int | None = None  # In each simulated run. None: enough for the long run.

    def holds(self, side: Side) -> bool:
        """Whether a replica has room for the weights and the longest request."""
        return self.cost.kv_tokens(side.layout) >= max(map(sum, self.load.lengths)) + BLOCK_SIZE

    def units(self) -> list[Side]:
        """The replicas to build layouts of: for each TP size, the few shortest pipelines that hold the model."""
        found = []
        for tp in self.tp_sizes:
            fitting = (pp for pp in range(1, self.cost.spec.num_layers + 1) if self.holds(Side(tp, pp)))
            if least := next(fitting, None):
                depths = sorted({least, least + 1, math.ceil(least * 1.25), math.ceil(least * 1.5), least * 2})
                found += [Side(tp, pp) for pp in depths if can_run(self.cost.spec, Side(tp, pp).layout)]
        return found

    def usable_units(self) -> list[Side]:
        return [unit for unit in self.units() if math.prod(unit) <= (self.devices or math.inf)]

    def rank(self, named: Candidate | None = None) -> list[Ranked]:
        """The finalists, each grown to fill the devices, and the layout that the user named. The best comes first."""
        prefill, decode = cache(self._prefill_rate), cache(self._decode_ceiling)

        def ceiling(candidate: Candidate) -> float:
            """The slowest of prefill, decode and a split's links sets it. It is for each device."""
            m, n = candidate.sides[0].dp, candidate.sides[-1].dp
            first, last = candidate.sides[0]._replace(dp=1), candidate.sides[-1]._replace(dp=1)
            rates = [m * prefill(first, candidate.budget)]
            if candidate.is_split:
                transfer = self.cost.transfer_seconds(self.load.mean_lengths[0], first.layout, last.layout)
                rates += [n * decode(last, BUDGETS[-1], with_prompts=False), m * n / transfer]
            else:
                rates += [n * decode(last, candidate.budget, with_prompts=True)]
            return min(rates) / candidate.devices

        units = self.usable_units()
        colocated = [Candidate((unit,), budget) for unit, budget in product(units, BUDGETS)]
        best_budget = {unit: max(BUDGETS, key=partial(prefill, unit)) for unit in units}
        splits = [
            Candidate((first._replace(dp=m), last._replace(dp=n)), best_budget[first])
            for first, last, m, n in product(units, units, (1, 2, 3), (1, 2, 3))
            if math.gcd(m, n) == 1
        ]
        ranking = self._finals(colocated, ceiling) + self._finals(splits, ceiling)
        if named and all(ranked.candidate != named for ranked in ranking):
            ranking.append(self._ranked(named.smallest, named.devices, ceiling(named)))
        return sorted(ranking, key=lambda ranked: -ranked.per_device)

    def predict(self, candidate: Candidate, ceiling: float, tolerance: float = 0.1) -> Prediction:
        passed = Prediction(0.0, [], [0] * sum(side.dp for side in candidate.sides))
        if not ceiling:
            return passed

        def attained(rate: float) -> float:
            nonlocal passed
            simulator = self.simulator(candidate)
            samples = simulator.run(self.load.arrivals(rate, self.num_requests or self._long_run(rate)))
            share = self.targets.share(samples)
            if share >= self.targets.attainment:
                passed = Prediction(rate, samples, simulator.peak_kv_tokens)
            return share

        goodput = highest_rate(attained, self.targets.attainment, ceiling, tolerance, (ceiling / 64, ceiling))
        return passed._replace(goodput=goodput)

    def _long_run(self, rate: float) -> int:
        """Enough requests for the queues to settle: a few lifetimes of one that just meets the targets."""
        mean_out = self.load.mean_lengths[1]
        settling = rate * 4 * (self.targets.ttft + mean_out * self.targets.tpot)
        tokens = min(max(settling * mean_out, LEAST_SIMULATED_TOKENS), MOST_SIMULATED_TOKENS)
        return min(max(int(tokens / mean_out), LEAST_SIMULATED_REQUESTS), MOST_SIMULATED_REQUESTS)

    def simulator(self, candidate: Candidate) -> Simulator:
        block_bytes = BLOCK_SIZE * self.cost.footprint(candidate.sides[-1].layout).kv_per_token
        # Random prompts share nothing, and a cache of them would only slow the simulation.
        options = EngineOptions(
            **self.base_options | candidate.options,
            enable_prefix_caching=False,
            num_cpu_blocks=SWAP_BYTES // block_bytes,
        )
        return Simulator(options, self.cost)

    def nearest(self) -> tuple[Candidate, float, float]:
        """The layout that comes closest to the targets when idle, with the TTFT and TPOT that 9 in 10 requests get."""
        results = []
        for unit in self.usable_units():
            candidate = Candidate((unit,), BUDGETS[-1])
            samples = self.simulator(candidate).run(self.load.arrivals(1e-6, 30))
            ttft, tpot = (percentiles([getattr(s, name) for s in samples]) or {} for name in ("ttft", "tpot"))
            results.append((candidate, ttft["p90"], tpot["p90"]))
        return min(results, key=lambda result: max(result[1] / self.targets.ttft, result[2] / self.targets.tpot))

    def _finals(self, candidates: list[Candidate], ceiling: Callable[[Candidate], float]) -> list[Ranked]:
        """Simulate the most promising few, and a few more while a ceiling is still above the best."""
        ranked: list[Ranked] = []
        candidates = [candidate for candidate in candidates if candidate.devices <= (self.devices or math.inf)]
        for candidate in sorted(candidates, key=lambda candidate: (-ceiling(candidate), candidate.devices)):
            beaten = len(ranked) >= FINALISTS and ceiling(candidate) <= max(other.per_device for other in ranked)
            if not ceiling(candidate) or beaten or len(ranked) >= FINALISTS + 2:
                break
            ranked.append(self._ranked(candidate, self.devices or 0, ceiling(candidate)))
        return ranked

    def _ranked(self, candidate: Candidate, devices: int, ceiling: float) -> Ranked:
        part = candidate.filling(min(devices, MOST_SIMULATED_DEVICES))
        # Replicas that share one queue of arrivals smooth its bursts, and so can pass the sum of their ceilings.
        prediction = self.predict(part, ceiling * part.devices * (1 if part == candidate else 1.25))
        return Ranked(prediction.goodput / part.devices, candidate.filling(devices), part, prediction)

    def _prefill_rate(self, unit: Side, budget: int) -> float:
        """The goodput of one replica, if it only had prompts."""
        load = replace(self.load, lengths=[(tokens, 1) for tokens, _ in self.load.lengths])
        prompts_only = replace(self, load=load, num_requests=self.num_requests or LEAST_SIMULATED_REQUESTS)
        return prompts_only.predict(Candidate((unit,), budget), self._prefill_ceiling(unit, budget)).goodput

    def _prefill_ceiling(self, unit: Side, budget: int) -> float:
        """Requests a second with every step full of prompts."""
        tokens = self.load.mean_lengths[0]
        shape = Shape(budget, budget / tokens, 0, budget / tokens, budget * tokens / 2)
        return budget / tokens / max(self.cost.stage_seconds(unit.layout, shape))

    def _decode_ceiling(self, unit: Side, budget: int, with_prompts: bool) -> float:
        """Requests a second at the largest steady batch that fits the pool and the budget, and meets the TPOT."""
        tokens_in, tokens_out = self.load.mean_lengths
        context, best = tokens_in + tokens_out / 2, 0.0
        max_running = min(self.cost.kv_tokens(unit.layout) / context, EngineOptions(**self.base_options).max_num_seqs)
        most = max_running / unit.pp
        for batch in (most * share / 100 for share in range(1, 101)):
            batch = batch if batch > 1 else min(1, most)
            prompt_tokens = batch / tokens_out * tokens_in * with_prompts  # Of the mean step.
            step = self._mean_step(unit, budget, batch, prompt_tokens)
            if not best or (step * unit.pp <= self.targets.tpot and batch + prompt_tokens <= budget):
                best = batch / tokens_out / step
        return best

    def _mean_step(self, unit: Side, budget: int, batch: float, prompt_tokens: float) -> float:
        """Prompts come in chunks, and one step with a chunk in it slows every step that is in the pipeline with it."""
        tokens_in, tokens_out = self.load.mean_lengths
        chunk = max(prompt_tokens, min(budget - batch, tokens_in), 1)
        shapes = [
            Shape(batch + n, batch, batch * (tokens_in + tokens_out / 2), n / tokens_in, n * tokens_in / 2)
            for n in (0, chunk)
        ]
        quiet, busy = (max(self.cost.stage_seconds(unit.layout, shape)) for shape in shapes)
        chances = 1 + (unit.pp - 1) * min(1, chunk / tokens_in)  # One prompt's chunks follow each other.
        return busy - (busy - quiet) * math.pow(1 - prompt_tokens / chunk, chances)
