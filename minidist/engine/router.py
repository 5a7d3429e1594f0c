"""Which replica each sequence is on. Data parallelism and recovery are both a matter of routing.

The driver holds every token of every sequence, and a replica only their KV. So when a replica dies, its sequences are
simply queued again, and whichever replica gets them computes their KV anew.
"""

from collections import abc

from minidist.common.options import EngineOptions
from minidist.common.outputs import FinishReason, Stats
from minidist.common.plans import Rank
from minidist.common.sequence import Sequence, State
from minidist.engine.observer import Observers
from minidist.engine.scheduler import IN_ORDER, Scheduler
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

    def place(self, *sequences: Sequence) -> None:
        """Queue them on one replica. A request's choices come together, so that they share their prompt there."""
        scheduler = self._route(sequences[0])
        for seq in sequences:
            scheduler.add(seq)

    def finish(self, seq: Sequence, reason: FinishReason) -> None:
        self.schedulers.get(seq.replica, self.unplaced).finish(seq, reason)

    def _route(self, seq: Sequence) -> Scheduler:
        """The least loaded replica for what `seq` needs next, with a bonus for holding its prefix."""
        roles = "both", "decode" if seq.output_ids else "prefill"
        candidates = [scheduler for scheduler in self.schedulers.values() if scheduler.role in roles]
        if len(candidates) < 2:
            return candidates[0] if candidates else self.unplaced

        def cost(scheduler: Scheduler) -> float:
            share_cached = scheduler.cache.match(seq) / seq.num_tokens
            return len(scheduler.waiting) + len(scheduler.running) - AFFINITY * share_cached

        return min(candidates, key=cost)

    # ---- Replicas come and go

    def add_replica(self, replica: int, ranks: abc.Sequence[Rank]) -> None:
        """The queues are dealt again, so that the newcomer gets its share."""
        movable = []
        for other in (self.unplaced, *self.schedulers.values()):
            movable += [seq for seq in other.waiting if seq.state is State.WAITING]
            other.waiting = [seq for seq in other.waiting if seq.state is State.SWAPPED]
        self.ranks[replica], self.schedulers[replica] = ranks, self._make_scheduler(replica, ranks)
        for seq in sorted(movable, key=IN_ORDER):
            self.place(seq)

    def remove_replica(self, replica: int, cause: str | None) -> None:
        """Its sequences go on by recompute, elsewhere or when it is back."""
        lost = self.schedulers.pop(replica)
        del self.ranks[replica]
        self.counters.restarts += cause is not None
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
        if config := self.options.speculation:
            draft_context = assignment.draft.spec.max_positions if assignment.draft else 0
            scheduler.speculator = Speculator(config, cache, self.counters, ready.kind.split()[0], draft_context)
        return scheduler
