"""A cache *group* is the layers that keep the same kind of cache. Most models have one, of full attention.

Each group has a device pool and a host pool of its own, and a block table in every sequence.
"""

import math
from collections.abc import Iterable

from minidist.common.plans import Copy, PoolSize
from minidist.common.sequence import Sequence
from minidist.kv.blocks import BlockPool
from minidist.kv.swap import HostPool

FORGOTTEN = -1  # In a block table, for a block that lies before the window. Nobody reads it.


class CacheGroup:
    def __init__(self, index: int, size: PoolSize, block_size: int, copies: list[Copy], keep_freed: bool) -> None:
        self.index, self.kind, self.block_size, self.copies = index, size.kind, block_size, copies
        self.host = HostPool(size.host_blocks, index, copies)
        self.device = BlockPool(size.device_blocks, on_evict=self.host.keep_evicted)
        self._keep_freed = keep_freed

    def keeps(self, seq: Sequence) -> bool:
        """Whether the blocks that it frees stay cached. With prefix caching off, its request's other choices count."""
        return self._keep_freed or seq.params.n > 1

    def has(self, key: bytes) -> bool:
        return self.device.find(key) is not None or self.host.find(key) is not None


class AttentionGroup(CacheGroup):
    """The blocks of one group of attention layers. With a sliding window, a sequence holds only its last few."""

    keeps_draft_tokens = True  # Each token has a slot of its own, so a wrong one spoils nothing.

    def num_resumable(self, keys: list[bytes]) -> int:
        """The length of the longest prefix of `keys` from whose end this group has all it needs to go on."""
        count = len(keys)
        for place in reversed(range(count)):
            if place < self._first(count * self.block_size):
                break
            if not self.has(keys[place]):
                count = place
        return count

    def resume_points(self, other: Sequence, next_end: int) -> Iterable[int]:
        """The positions, from `next_end` on, at which it is worth waiting for what a running sequence will leave."""
        return [next_end]

    def plan_snapshots(self, seq: Sequence, start: int, num_shared_blocks: int, others: list[Sequence]) -> None:
        """Keys and values need none: a full block never changes."""

    def has_room(self, seq: Sequence, start: int) -> bool:
        first = self._first(start)
        shared = self.device.count_held(seq.block_keys(start, self.block_size)[first:])
        return self._length_at_admission(seq, start) - first - shared <= self.device.num_free

    def build_table(self, seq: Sequence, start: int) -> list[int]:
        """Give `seq` its block table, reusing what either pool has. Returns the places of the blocks that they lack."""
        first = self._first(start)
        keys = seq.block_keys(start, self.block_size)[first:]
        # Hold every match before allocating anything, or an allocation could evict one.
        on_device = [self.device.hold(key) for key in keys]
        on_host = [self.host.hold(key) if block is None else None for key, block in zip(keys, on_device, strict=True)]
        table, missing = [FORGOTTEN] * first, []
        for block, host_block in zip(on_device, on_host, strict=True):
            if block is None and host_block is None:
                missing.append(len(table))
            table.append(self.device.allocate() if block is None else block)
            if host_block is not None:
                self.host.copy_up(host_block, table[-1])
        self.host.release([block for block in on_host if block is not None], self.keeps(seq))
        table += [self.device.allocate() for _ in range(len(table), self._length_at_admission(seq, start))]
        seq.tables[self.index] = table
        return missing

    def reach(self, seq: Sequence) -> float:
        """How many tokens its table could cover, with every free block."""
        return (len(seq.tables[self.index]) + self.device.num_free) * self.block_size

    def grow(self, seq: Sequence, end: int) -> None:
        table = seq.tables[self.index]
        if (count := math.ceil(end / self.block_size) - len(table)) > 0:
            # A new list, since plans that are in flight refer to the old one.
            seq.tables[self.index] = table + [self.device.allocate() for _ in range(count)]

    def advance(self, seq: Sequence, end: int) -> None:
        """The tokens up to `end` are now computed. A window lets go of the blocks that it has passed."""
        self.publish(seq, seq.num_computed // self.block_size, end)
        if self.kind.window:
            passed = seq.tables[self.index][self._first(seq.num_computed) : self._first(end)]
            self.device.release(passed[::-1], self.keeps(seq))  # Of these, the earliest is the least use.

    def publish(self, seq: Sequence, first: int, end: int) -> None:
        """Make the full blocks findable. No sooner: another sequence would read slots that are not yet written."""
        if places := range(max(first, self._first(seq.num_computed)), end // self.block_size):
            keys = seq.block_keys(places.stop * self.block_size, self.block_size)
            for place in places:
                self.device.publish(seq.tables[self.index][place], keys[place])

    def held(self, seq: Sequence) -> list[int]:
        return seq.tables[self.index][self._first(seq.num_computed) :]

    def keys_to_swap(self, seq: Sequence) -> list[bytes]:
        """The last block may be only partly full, so it gets a key of its own here."""
        return seq.block_keys(seq.num_computed, self.block_size)[self._first(seq.num_computed) :]

    def _first(self, position: int) -> int:
        return self.kind.first_block(position, self.block_size)

    def _length_at_admission(self, seq: Sequence, start: int) -> int:
        """Full attention gets blocks for the whole prompt at once. A window gets its own worth, and more as it goes."""
        return min(math.ceil(seq.num_tokens / self.block_size), self._first(start) + self.kind.span(self.block_size))
