"""An executor on a virtual clock. The loop and the schedulers are the real ones, and a cost model plays the workers."""

import heapq
import itertools
from array import array
from collections import defaultdict
from functools import cache
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.plans import (
    Assignment,
    ChunkResult,
    Order,
    PieceDone,
    PoolSize,
    Rank,
    Ready,
    ReplicaUp,
    Sampled,
    StepDone,
    StepPlan,
    Transfer,
    UpdateWeights,
)
from minidist.common.sampling_params import SamplingParams
from minidist.common.sequence import Sequence
from minidist.engine.loop import Loop, Stop, Submit
from minidist.tools.cost import CostModel, Shape
from minidist.tools.goodput import Sample
from minidist.tools.workload import Arrival

BLOCK_SIZE = 16
A_TOKEN, NO_TOKEN = ChunkResult([Sampled(0)]), ChunkResult()


@cache
def _params(max_tokens: int) -> SamplingParams:
    """What `bench` sends. A scheduling policy may read them."""
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)


class Simulator:
    def __init__(self, options: EngineOptions, cost: CostModel) -> None:
        self.now = 0.0
        self._cost, self._layouts = cost, options.replicas()
        self._loop = Loop(self, options, clock=lambda: self.now)
        self.peak_kv_tokens = [0] * len(self._layouts)  # The most that each replica's pool has held.
        self._events: list[tuple[float, int, Any]] = []
        self._order = itertools.count()
        self._free_at: dict[object, float] = defaultdict(float)  # Of each pipeline stage, and each link.
        self._samples: dict[Sequence, Sample] = {}
        for replica in range(len(self._layouts)):
            self._loop.handle(ReplicaUp(replica, self._ranks(replica, options)))

    def run(self, arrivals: list[Arrival]) -> list[Sample]:
        for number, arrival in enumerate(arrivals):
            max_len = len(arrival.prompt) + arrival.max_tokens
            seq = Sequence(self, str(number), array("i", arrival.prompt), _params(arrival.max_tokens), max_len)
            self._samples[seq] = Sample(arrival.time, error="It never finished.", events=seq.events)
            self._at(arrival.time, Submit([[seq]]))
        self._loop.run()
        return list(self._samples.values())

    def wait(self, has_requests: bool) -> list[Any]:
        """The clock jumps to the next event."""
        if not self._events:
            return [Stop()]
        self.now, due = self._events[0][0], []
        while self._events and self._events[0][0] == self.now:
            due.append(heapq.heappop(self._events)[2])
        return due

    def send(self, replica: int, order: Order) -> None:
        if isinstance(order, Transfer) and replica == order.target:
            ends = self._layouts[order.source], self._layouts[replica]
            seconds = self._cost.transfer_seconds(len(order.target_blocks[0]) * BLOCK_SIZE, *ends)
            end = self._occupy(("link", order.source, replica), self.now, seconds)
            for _ in order.pieces:
                self._at(end, PieceDone(order.id))
        elif isinstance(order, StepPlan) and order.chunks:
            end = self.now
            for stage, seconds in enumerate(self._cost.stage_seconds(self._layouts[replica], Shape.of(order.chunks))):
                end = self._occupy((replica, stage), end, seconds)
            self._at(end, StepDone(replica, [A_TOKEN if chunk.sampling else NO_TOKEN for chunk in order.chunks]))
            held = len(self._loop.router.schedulers[replica].cache.groups[0].device.ref_counts) * BLOCK_SIZE
            self.peak_kv_tokens[replica] = max(self.peak_kv_tokens[replica], held)

    def update_weights(self, update: UpdateWeights) -> None:
        raise NotImplementedError("A simulation has no weights.")

    def _ranks(self, replica: int, options: EngineOptions) -> list[Rank]:
        """A cost model knows one pool, in which every attention layer keeps every token. So no group here forgets."""
        spec, layout = self._cost.spec, self._layouts[replica]
        blocks = self._cost.kv_tokens(layout) // BLOCK_SIZE, options.num_cpu_blocks or 0
        pools = [PoolSize(kind._replace(window=None), *blocks) for kind in spec.cache_groups]
        ranks = [Rank(Assignment("", spec, options, layout, replica, rank), host="") for rank in range(layout.size)]
        for rank in ranks:
            rank.ready = Ready(BLOCK_SIZE, pools)
        return ranks

    def _occupy(self, resource: object, earliest: float, seconds: float) -> float:
        self._free_at[resource] = max(earliest, self._free_at[resource]) + seconds
        return self._free_at[resource]

    def _at(self, time: float, event: Any) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    # ---- As every request's listener

    def on_token(self, seq: Sequence, token_id: int, logprobs: bytes | None) -> bool:
        self._samples[seq].token_times.append(self.now)
        return False

    def on_finish(self, seq: Sequence) -> None:
        if seq.error:  # Only a policy can fail here.
            raise InvalidArgument(seq.error, "scheduling_policy")
        self._samples[seq].num_tokens, self._samples[seq].error = len(seq.output_ids), None
