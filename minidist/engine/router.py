"""Which replica each sequence is on. Data parallelism and recovery are both a matter of routing.

The driver holds every token of every sequence, and a replica only their KV. So when a replica dies, its sequences are
simply queued again, and whichever replica gets them computes their KV anew.
"""

from collections import abc, deque

from minidist.common.options import EngineOptions
from minidist.common.outputs import FinishReason, Stats
from minidist.common.plans import Rank
from minidist.common.sequence import IN_ORDER, Sequence, State
from minidist.engine.observer import Observers
from minidist.engine.scheduler import Scheduler
from minidist.engine.speculation import Speculator
from minidist.kv.cache import KVCache

MAX_CRASHES = 3
AFFINITY = 4  # A replica that has a whole prompt cached is worth a queue that is this many sequences longer.


class Router:
    def __init__(self, options: EngineOptions, observers: Observers) -> None:
        self.options, self.observers, self.counters = options, observers, Stats()
        # Both are of the replicas that are up.
        self.schedulers: dict[int, Scheduler] = {}
        self.ranks: dict[int, abc.Sequence[Rank]] = {}
        # Only a queue, for the sequences that no replica can take at present.
        self.unplaced = Scheduler(KVCache(1, []), options, observers, self.counters, replica=-1)
        self.barriers: deque[int] = deque()  # A sequence with a higher id waits there for an update of the weights.

    def place(self, *sequences: Sequence) -> None:
        """Queue them on one replica. A request's choices come together, so that they share their prompt there."""
        scheduler = self._route(sequences[0])
        for seq in sequences:
            scheduler.add(seq)

    def finish(self, seq: Sequence, reason: FinishReason) -> None:
        self.schedulers.get(seq.replica, self.unplaced).finish(seq, reason)

    def _route(self, seq: Sequence) -> Scheduler:
        """The least loaded replica for what `seq` needs next, with a bonus for holding its prefix."""
        if self._is_behind_barrier(seq):
            return self.unplaced
        roles = "both", "decode" if seq.output_ids else "prefill"
        candidates = [scheduler for scheduler in self.schedulers.values() if scheduler.role in roles]
        if len(candidates) < 2:
            return candidates[0] if candidates else self.unplaced

        def cost(scheduler: Scheduler) -> float:
            share_cached = scheduler.cache.match(seq) / seq.num_tokens
            return len(scheduler.waiting) + len(scheduler.running) - AFFINITY * share_cached

        return min(candidates, key=cost)

    def deal_again(self) -> None:
        """Place anew every sequence that holds no blocks."""
        movable = []
        for other in (self.unplaced, *self.schedulers.values()):
            movable += [seq for seq in other.waiting if seq.state is State.WAITING]
            other.waiting = [seq for seq in other.waiting if seq.state is State.SWAPPED]
        for seq in sorted(movable, key=IN_ORDER):
            self.place(seq)

    # ---- An update's barrier

    def is_drained(self) -> bool:
        """Whether every sequence that came before the barrier has ended."""
        on_replicas = any(scheduler.running or scheduler.waiting for scheduler in self.schedulers.values())
        return not on_replicas and all(map(self._is_behind_barrier, self.unplaced.waiting))

    def _is_behind_barrier(self, seq: Sequence) -> bool:
        return bool(self.barriers) and seq.id > self.barriers[0]

    # ---- Replicas come and go

    def add_replica(self, replica: int, ranks: abc.Sequence[Rank]) -> None:
        self.ranks[replica], self.schedulers[replica] = ranks, self._make_scheduler(replica, ranks)
        self.deal_again()  # So that the newcomer gets its share.

    def remove_replica(self, replica: int, cause: str) -> None:
        """Its sequences go on by recompute, elsewhere or when it is back."""
        lost = self.schedulers.pop(replica)
        del self.ranks[replica]
        self.counters.restarts += 1
        for step in lost.in_flight:
            for seq in step.sequences:
                seq.crashes += 1
        for seq in lost.running + lost.waiting:
            lost.cache.free(seq)
            seq.state = State.WAITING
            self.observers.record(seq, "restart")
            self.place(seq)
            if seq.finish_reason:
                self.finish(seq, seq.finish_reason)
            elif seq.crashes >= MAX_CRASHES:
                seq.error = f"Workers failed {MAX_CRASHES} times in a row while running this request. Last: {cause}"
                self.finish(seq, "error")

    def _make_scheduler(self, replica: int, ranks: abc.Sequence[Rank]) -> Scheduler:
        """A block has the same number on every rank, so each pool is as large as the smallest rank's."""
        assignment, ready = ranks[0].assignment, ranks[0].ready
        pools = [
            sizes[0]._replace(
                device_blocks=min(size.device_blocks for size in sizes),
                host_blocks=min(size.host_blocks for size in sizes),
            )
            for sizes in zip(*(rank.ready.pools for rank in ranks), strict=True)
        ]
        cache = KVCache(ready.block_size, pools, self.options.enable_prefix_caching)
        role, stages = assignment.layout.role, assignment.layout.pp
        scheduler = Scheduler(cache, self.options, self.observers, self.counters, replica, role, stages)
        if ready.tokens_per_read and (config := self.options.speculation):
            draft_context = assignment.draft.spec.max_positions if assignment.draft else 0
            scheduler.speculator = Speculator(config, cache, self.counters, ready, draft_context)
        return scheduler
