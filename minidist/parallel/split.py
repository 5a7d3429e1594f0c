"""The prefill/decode split, as in DistServe: the driver's half. `transfer.py` is the ranks' half.

A long prompt holds up every decode that shares its step. So prompts run on some replicas and decodes on others:

1. A prefill replica computes the prompt and samples the first token. The sequence leaves it, but its blocks stay held.
2. The sequence queues on a decode replica, whose scheduler admits it once there is room. So decode *pulls* the KV, and
   a burst of prompts waits in the prefill pool instead of flooding the decode pool.
3. The blocks that the decode replica did not find in its own cache are transferred, while both go on running steps.
   A transfer is made of *pieces*: the layers and KV heads that one prefill rank sends to one decode rank.
4. The prefill replica's blocks are released, and the sequence decodes. If it was aborted on the way, it ends here.

`engine/loop.py` calls `leave_prefill` for 1, `start_transfer` for 3, and `on_piece` for each piece that a rank reports.

Nothing ever returns to prefill. After a failed transfer or a preemption, the decode replica computes the KV by itself.
A sequence that went back could find the prefill pool full of newer prompts, which wait for it to go first.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from minidist.common.plans import CancelTransfer, Order, Piece, Tables, Transfer
from minidist.common.sequence import RemoteKV, Sequence, State
from minidist.parallel.tensor import Shard
from minidist.platform.logs import background_logger

if TYPE_CHECKING:
    from minidist.engine.router import Router

log = background_logger(__name__)


@dataclass
class Pending:
    seq: Sequence
    transfer: Transfer
    awaited: int  # Pieces that have yet to arrive.


class Split:
    def __init__(self, router: "Router", send: Callable[[int, Order], None]) -> None:
        self._router, self._send = router, send
        self._pending: dict[int, Pending] = {}
        self._ids = itertools.count()
        # Both are by (prefill replica, decode replica). A generation rises after a failure, to open new channels.
        self._generations: Counter[tuple[int, int]] = Counter()
        self._pieces: dict[tuple[int, int], list[Piece]] = {}

    def leave_prefill(self, seq: Sequence) -> None:
        """The sequence has its first token. It goes to a decode replica's queue, with a note of where its KV is."""
        cache = self._router.schedulers[seq.replica].cache
        release = partial(cache.release, seq)  # The blocks stay allocated until `seq.release_remote_kv()` calls this.
        seq.remote_kv = RemoteKV(seq.replica, seq.tables, cache.held(seq), release)
        seq.state, seq.tables, seq.num_computed, seq.snapshots = State.WAITING, [], 0, set()
        self._router.place(seq)

    def start_transfer(self, seq: Sequence, missing: Tables) -> None:
        """A decode replica has admitted the sequence. `missing` says which entries of its block tables to fill."""
        assert seq.remote_kv
        source, target = pair = seq.remote_kv.replica, seq.replica
        source_blocks, target_blocks = (
            [[table[place] for place in places] for table, places in zip(tables, missing, strict=True)]
            for tables in (seq.remote_kv.tables, seq.tables)
        )
        if pair not in self._pieces:
            self._pieces[pair] = pieces_between(self._shards(source), self._shards(target))
        pieces = [piece for piece in self._pieces[pair] if missing[piece.group]]
        transfer = Transfer(
            next(self._ids), source, source_blocks, target, target_blocks, pieces, self._generations[pair]
        )
        self._pending[transfer.id] = Pending(seq, transfer, len(pieces))
        self._router.observers.record(seq, "migration_begin")
        if not pieces:  # The decode replica had it all in its cache.
            self.on_piece(transfer.id, None)
            return
        self._send(source, transfer)
        self._send(target, transfer)

    def on_piece(self, transfer_id: int, error: str | None) -> None:
        pending = self._pending.get(transfer_id)
        if pending is None:  # It has failed already.
            return
        pending.awaited -= 1
        if error:
            self._fail(pending, error)
        elif pending.awaited <= 0:
            self._router.schedulers[pending.seq.replica].cache.publish(pending.seq)
            self._router.counters.migrations += 1
            pending.seq.state = State.RUNNING
            self._end(pending)

    def on_replica_down(self, replica: int) -> None:
        """If a decode replica died, another can still pull the KV. If a prefill replica did, the KV is recomputed."""
        for pending in list(self._pending.values()):
            if pending.transfer.source == replica:
                self._fail(pending, "the prefill replica went down")
            elif pending.transfer.target == replica:
                del self._pending[pending.transfer.id]
        for scheduler in (self._router.unplaced, *self._router.schedulers.values()):
            for seq in scheduler.waiting:
                if seq.remote_kv and seq.remote_kv.replica == replica:
                    seq.release_remote_kv()
        self._generations.update(pair for pair in self._pieces if replica in pair)

    def _fail(self, pending: Pending, cause: str) -> None:
        """Nothing is lost. The sequence is queued again where it is, and the decode replica computes its prompt."""
        seq, transfer = pending.seq, pending.transfer
        message = "A KV transfer from replica %d to replica %d failed: %s. The request goes on by recompute."
        log.warning(message, transfer.source, transfer.target, cause)
        pair = transfer.source, transfer.target
        self._generations[pair] = max(self._generations[pair], transfer.generation + 1)
        # The ranks hear this before any plan that uses the blocks again, so no late piece is written into them.
        self._send(transfer.target, CancelTransfer(transfer.id))
        scheduler = self._router.schedulers[transfer.target]
        scheduler.running.remove(seq)
        scheduler.cache.free(seq)
        seq.state = State.WAITING
        scheduler.add(seq)
        self._router.counters.recomputes += 1
        self._end(pending)

    def _end(self, pending: Pending) -> None:
        seq = self._pending.pop(pending.transfer.id).seq
        seq.release_remote_kv()
        self._router.observers.record(seq, "migration_end")
        self._router.observers.record(seq, "decode_begin")
        if seq.finish_reason:  # It was aborted on the way.
            self._router.finish(seq, seq.finish_reason)

    def _shards(self, replica: int) -> list[Shard]:
        assignments = [rank.assignment for rank in self._router.ranks[replica]]
        return [Shard(assignment.spec, assignment.layout, assignment.rank) for assignment in assignments]


def pieces_between(senders: list[Shard], receivers: list[Shard]) -> list[Piece]:
    """The two layouts may differ. Each decode rank gets each of its layers' heads from one prefill rank that has it."""
    pieces: dict[object, Piece] = {}
    for group, kind in enumerate(senders[0].spec.cache_groups):
        for sender, receiver in itertools.product(senders, receivers):
            held = sender.group_layers(kind), sender.kv_heads(kind)
            wanted = receiver.group_layers(kind), receiver.kv_heads(kind)
            layers, heads = (
                range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, wanted, strict=True)
            )
            if layers and heads:
                sent = _within(layers, held[0]), _within(heads, held[1])
                received = _within(layers, wanted[0]), _within(heads, wanted[1])
                # Several senders may hold copies of one head, and then the first sends it.
                pieces.setdefault(
                    (group, receiver.rank, layers, heads), Piece(sender.rank, receiver.rank, group, sent, received)
                )
    return list(pieces.values())


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
