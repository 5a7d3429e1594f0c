"""The cache of recurrent layers. In place of keys and values for each token, they keep one state for the whole past.

A state is one more kind of block, under the same keys: the state after some tokens has the key of their last block.
But every step overwrites it, so a sequence never shares its own. To be reused, a state must be copied at the right
moment, into a *snapshot* that nobody writes. Snapshots are large, so only a few positions get one.
"""

import math
import operator
from collections.abc import Iterable

from minidist.common.plans import Copy
from minidist.common.sequence import Sequence
from minidist.kv.groups import CacheGroup

# A chat template rewrites a prompt's last few tokens at the next turn, so a snapshot must lie before them.
TEMPLATE_TAIL = 8


class StateGroup(CacheGroup):
    """It answers the same questions as an `AttentionGroup`. A sequence's table holds a single block."""

    keeps_draft_tokens = False  # A wrong one could not be taken out of a state again, so they work on a copy.

    def num_resumable(self, keys: list[bytes]) -> int:
        return next((count for count in range(len(keys), 0, -1) if self.has(keys[count - 1])), 0)

    def resume_points(self, other: Sequence, next_end: int) -> Iterable[int]:
        """Keys and values are no use without a state, so only a snapshot is worth waiting for."""
        return other.snapshots

    def plan_snapshots(self, seq: Sequence, start: int, num_shared_blocks: int, others: list[Sequence]) -> None:
        """Where later prompts are likely to part from this one: near its end, and where others already do.

        Those others are the earlier prompts whose keys and values are cached, and the next in the queue that is alike.
        """
        size, keys = self.block_size, seq.reusable_keys(self.block_size)
        # A key names its whole prefix, so two prompts have as many keys in common as they have leading blocks.
        alike = (sum(map(operator.eq, keys, other.reusable_keys(size))) for other in others if other.id > seq.id)
        counts = [num_shared_blocks, next((count for count in alike if count * size > start), 0)]
        counts.append((seq.num_prompt_tokens - TEMPLATE_TAIL) // size)
        seq.snapshots = {count * size for count in counts if count * size > start and self.keeps(seq)}

    def has_room(self, seq: Sequence, start: int) -> bool:
        return self.device.num_free > 0

    def build_table(self, seq: Sequence, start: int) -> list[int]:
        """The sequence gets a copy of the snapshot at `start`. At position 0 the worker begins from zeros."""
        key = seq.block_keys(start, self.block_size)[-1] if start else b""
        snapshot = self.device.hold(key)
        on_host = self.host.hold(key) if snapshot is None else None
        if snapshot is not None:  # It is now the last to be evicted. If no other block is free, it becomes our own.
            self.device.release([snapshot])
        own = self.device.allocate()
        seq.tables[self.index] = [own]
        if snapshot is not None:
            self.copies.append(Copy("on_device", snapshot, own, self.index))
        elif on_host is not None:
            self.host.copy_up(on_host, own)
            self.host.release([on_host], self.keeps(seq))
        return [0] if start and snapshot is None and on_host is None else []  # Its one block may be missing.

    def reach(self, seq: Sequence) -> float:
        """A chunk ends where a snapshot is due, since a step leaves only its last state."""
        return min((end for end in seq.snapshots if end > seq.num_computed), default=math.inf)

    def grow(self, seq: Sequence, end: int) -> None:
        """A state never grows."""

    def advance(self, seq: Sequence, end: int) -> None:
        """A snapshot takes only a free block, so the oldest sequence still always fits."""
        if end not in seq.snapshots or not self.device.num_free:
            return
        key = seq.block_keys(end, self.block_size)[-1]
        if self.device.find(key) is None:
            snapshot = self.device.allocate()
            self.copies.append(Copy("on_device", seq.tables[self.index][0], snapshot, self.index))
            self.device.publish(snapshot, key)
            self.device.release([snapshot])

    def publish(self, seq: Sequence, first: int, end: int) -> None:
        """A sequence's own state is never findable."""

    def held(self, seq: Sequence) -> list[int]:
        return seq.tables[self.index]

    def keys_to_swap(self, seq: Sequence) -> list[bytes]:
        return seq.block_keys(seq.num_computed, self.block_size)[-1:]
