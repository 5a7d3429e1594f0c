"""A replica's KV cache, as the scheduler sees it: block numbers in a device pool, over a host pool.

Swap and prefix caching are one mechanism. A block that moves down to the host keeps its prefix-cache key, so swapping
in is an ordinary lookup that also searches the host. A swapped sequence holds its host blocks, so it finds them all.

Layers that keep the same kind of cache form a *group*, with pools of its own and a block table in each sequence. Most
models have one group, of full attention, and `BlockCache` is all of it. `KVCache` asks each group in turn.
"""

import math
from collections import abc

from minidist.common.plans import Copy, PoolSize, Tables
from minidist.common.sequence import Sequence
from minidist.kv.blocks import TwoPools
from minidist.kv.states import StateCache

FORGOTTEN = -1  # In a block table, for a block that lies before the window. Nobody reads it.


class BlockCache(TwoPools):
    """The blocks of one group of attention layers. With a sliding window, a sequence holds only its last few."""

    def num_resumable(self, keys: list[bytes]) -> int:
        """The length of the longest prefix of `keys` from whose end this group has all it needs to go on."""
        count = len(keys)
        for place in reversed(range(count)):
            if place < self._first(count * self.block_size):
                break
            if not self.has(keys[place]):
                count = place
        return count

    def has_room(self, seq: Sequence, start: int) -> bool:
        first = self._first(start)
        shared = self.device.count_held(seq.block_keys(start, self.block_size)[first:])
        return self._length_at_admission(seq, start) - first - shared <= self.device.num_free

    def admit(self, seq: Sequence, start: int) -> list[int]:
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
            table.append(self.allocate() if block is None else block)
            if host_block is not None:
                self.copy_up(host_block, table[-1])
        self.host.release([block for block in on_host if block is not None], self.keeps(seq))
        table += [self.allocate() for _ in range(len(table), self._length_at_admission(seq, start))]
        seq.tables[self.group] = table
        return missing

    def reach(self, seq: Sequence) -> float:
        """How many tokens its table could cover, with every free block."""
        return (len(seq.tables[self.group]) + self.device.num_free) * self.block_size

    def grow(self, seq: Sequence, end: int) -> None:
        table = seq.tables[self.group]
        if (count := math.ceil(end / self.block_size) - len(table)) > 0:
            # A new list, since plans that are in flight refer to the old one.
            seq.tables[self.group] = table + [self.allocate() for _ in range(count)]

    def advance(self, seq: Sequence, end: int) -> None:
        """The tokens up to `end` are now computed. A window lets go of the blocks that it has passed."""
        self.publish(seq, seq.num_computed // self.block_size, end)
        if self.kind.window:
            passed = seq.tables[self.group][self._first(seq.num_computed) : self._first(end)]
            self.device.release(passed[::-1], self.keeps(seq))  # Of these, the earliest is the least use.

    def publish(self, seq: Sequence, first: int, end: int) -> None:
        """Make the full blocks findable. No sooner: another sequence would read slots that are not yet written."""
        if places := range(max(first, self._first(seq.num_computed)), end // self.block_size):
            keys = seq.block_keys(places.stop * self.block_size, self.block_size)
            for place in places:
                self.device.publish(seq.tables[self.group][place], keys[place])

    def held(self, seq: Sequence) -> list[int]:
        return seq.tables[self.group][self._first(seq.num_computed) :]

    def keys_to_swap(self, seq: Sequence) -> list[bytes]:
        """The last block may be only partly full, so it gets a key of its own here."""
        return seq.block_keys(seq.num_computed, self.block_size)[self._first(seq.num_computed) :]

    def _first(self, position: int) -> int:
        return self.kind.first_block(position, self.block_size)

    def _length_at_admission(self, seq: Sequence, start: int) -> int:
        """Full attention gets blocks for the whole prompt at once. A window gets its own worth, and more as it goes."""
        return min(math.ceil(seq.num_tokens / self.block_size), self._first(start) + self.kind.span(self.block_size))


class KVCache:
    def __init__(self, block_size: int, pools: abc.Sequence[PoolSize], keep_freed: bool = True) -> None:
        self.block_size = block_size
        self._copies: list[Copy] = []
        self.groups = [
            (StateCache if size.kind.recurrent else BlockCache)(group, size, block_size, self._copies, keep_freed)
            for group, size in enumerate(pools)
        ]
        self.states = next((group for group in self.groups if isinstance(group, StateCache)), None)

    def take_copies(self) -> list[Copy]:
        """The copies that make the workers' memory agree with these tables. Their order matters."""
        copies, self._copies[:] = self._copies.copy(), []
        return copies

    # ---- Prefix caching

    def match(self, seq: Sequence) -> int:
        """The last position from which every group can resume, out of either pool."""
        keys = seq.reusable_keys(self.block_size)
        while (count := min(group.num_resumable(keys) for group in self.groups)) < len(keys):
            keys = keys[:count]
        return count * self.block_size

    def next_block_is_coming(self, seq: Sequence, start: int, running: list[Sequence]) -> bool:
        """Whether a running sequence is about to compute the first thing that `seq` lacks.

        Waiting is then cheaper than computing it twice. This is how a burst of requests shares one system prompt,
        and how the choices of one request share theirs.
        """
        size, keys = self.block_size, seq.reusable_keys(self.block_size)
        # A sequence that is to be transferred lacks only what this cache lacks.
        next_end = ((self.groups[0].num_resumable(keys) if seq.remote_kv else start // size) + 1) * size
        if next_end > len(keys) * size:
            return False
        for other in running:
            # Keys and values are no use without a state, so a recurrent model waits for a snapshot.
            for end in other.snapshots if self.states and not seq.remote_kv else [next_end]:
                is_ahead = (other.remote_kv or other.num_computed < end) and end <= other.num_tokens
                if (
                    is_ahead
                    and next_end <= end <= len(keys) * size
                    and other.block_keys(end, size)[-1] == keys[end // size - 1]
                ):
                    return True
        return False

    def plan_snapshots(self, seq: Sequence, start: int, others: list[Sequence]) -> None:
        if self.states:
            shared = self.groups[0].num_resumable(seq.reusable_keys(self.block_size))
            self.states.plan_snapshots(seq, start, shared, others)

    def num_on_host(self, seq: Sequence, start: int) -> int:
        """Of the tokens before `start`, those whose keys and values are only on the host."""
        group = self.groups[0]
        keys = seq.block_keys(start, self.block_size)[group.kind.first_block(start, self.block_size) :]
        return sum(group.device.find(key) is None for key in keys) * self.block_size

    # ---- A sequence's blocks

    def has_room(self, seq: Sequence, start: int) -> bool:
        return all(group.has_room(seq, start) for group in self.groups)

    def admit(self, seq: Sequence, start: int) -> Tables:
        """Give `seq` the blocks to go on from `start`. Returns what neither pool had, for a KV transfer to fill."""
        seq.tables, seq.num_computed = [[] for _ in self.groups], start
        missing = [group.admit(seq, start) for group in self.groups]
        if not any(missing):
            self.publish(seq)
        return missing

    def publish(self, seq: Sequence) -> None:
        for group in self.groups:
            group.publish(seq, 0, seq.num_computed)

    def grow(self, seq: Sequence, end: int) -> int:
        """Extend the block tables towards `end`, with free blocks only. Returns how far they now reach."""
        for group in self.groups:
            end = int(min(end, group.reach(seq)))
        for group in self.groups:
            group.grow(seq, end)
        return end

    def mark_computed(self, seq: Sequence, end: int) -> None:
        for group in self.groups:
            group.advance(seq, end)
        seq.num_computed = end

    def held(self, seq: Sequence) -> Tables:
        return [group.held(seq) for group in self.groups] if seq.tables else []

    def release(self, seq: Sequence, held: Tables) -> None:
        for group, blocks in zip(self.groups, held, strict=False):
            group.device.release(blocks, group.keeps(seq))

    def free(self, seq: Sequence) -> None:
        self.release(seq, self.held(seq))
        self._release_host(seq)
        seq.tables, seq.num_computed = [], 0

    # ---- Swap

    def swap_out(self, seq: Sequence) -> bool:
        """Move what `seq` has computed to the host, if there is room for it all."""
        pairs = [(group, group.keys_to_swap(seq)) for group in self.groups]
        if not seq.num_computed or not all(group.host.has_room(keys) for group, keys in pairs):
            return False
        seq.host_tables = [group.hold_on_host(group.held(seq), keys) for group, keys in pairs]
        self.release(seq, self.held(seq))
        seq.tables = []
        return True

    def swap_in(self, seq: Sequence) -> None:
        """The lookup finds each block by its key: on the device if it is still cached there, or else on the host."""
        self.admit(seq, seq.num_computed)
        self._release_host(seq)

    def _release_host(self, seq: Sequence) -> None:
        for group, blocks in zip(self.groups, seq.host_tables, strict=False):
            group.host.release(blocks, group.keeps(seq))
        seq.host_tables = []
