"""Who holds each block of a pool, on the device or on the host. The memory itself lies with the workers.

A block is in one of three states: *held* by sequences, *cached* (free, but still findable by its key), or *blank*.
"""

from collections import OrderedDict

from minidist.common.plans import Copy, PoolSize
from minidist.common.sequence import Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts: dict[int, int] = {}  # Of the held blocks.
        self.cached: OrderedDict[int, None] = OrderedDict()  # The next to be evicted comes first.
        self._blank: list[int] = []
        self._num_touched = 0  # Blocks from this number on were never used, and take no memory yet.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.size - len(self.ref_counts)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def count_held(self, keys: list[bytes]) -> int:
        """How many of these keys could be had without using up a free block."""
        return sum(self._block_of.get(key) in self.ref_counts for key in keys)

    def has_room(self, keys: list[bytes]) -> bool:
        return len(keys) - self.count_held(keys) <= self.num_free

    def hold(self, key: bytes) -> int | None:
        """Take a reference to the block with this key, if there is one."""
        block = self.find(key)
        if block is not None:
            self.cached.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1
        return block

    def allocate(self) -> tuple[int, bytes | None]:
        """Take a free block. If that evicts cached content, also return its key."""
        if self._blank:
            block = self._blank.pop()
        elif self._num_touched < self.size:
            block, self._num_touched = self._num_touched, self._num_touched + 1
        else:
            block, _ = self.cached.popitem(last=False)
        self.ref_counts[block] = 1
        return block, self._forget(block)

    def publish(self, block: int, key: bytes) -> None:
        """Make a block findable. Its content must never change again."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def release(self, blocks: list[int], keep: bool = True) -> None:
        """Drop references. With `keep`, published blocks that fall free stay cached."""
        for block in reversed(blocks):  # A prefix's end is evicted first: it is useless without the beginning.
            self.ref_counts[block] -= 1
            if self.ref_counts[block] > 0:
                continue
            del self.ref_counts[block]
            if keep and block in self._key_of:
                self.cached[block] = None
            else:
                self._forget(block)
                self._blank.append(block)

    def _forget(self, block: int) -> bytes | None:
        key = self._key_of.pop(block, None)
        if key is not None:
            del self._block_of[key]
        return key


class TwoPools:
    """One cache group's device pool over its host pool. Each move between them is noted for the workers."""

    def __init__(self, group: int, size: PoolSize, block_size: int, copies: list[Copy], keep_freed: bool) -> None:
        self.group, self.kind, self.block_size, self.copies = group, size.kind, block_size, copies
        self.device, self.host = BlockPool(size.device_blocks), BlockPool(size.host_blocks)
        self._keep_freed = keep_freed

    def keeps(self, seq: Sequence) -> bool:
        """Whether the blocks that it frees stay cached. With prefix caching off, its request's other choices count."""
        return self._keep_freed or seq.params.n > 1

    def has(self, key: bytes) -> bool:
        return self.device.find(key) is not None or self.host.find(key) is not None

    def allocate(self) -> int:
        """A device block. Cached content that it evicts gets a second life on the host."""
        block, evicted = self.device.allocate()
        if evicted is not None and self.host.num_free and self.host.find(evicted) is None:
            self.host.release([self._copy_down(block, evicted)])
        return block

    def hold_on_host(self, blocks: list[int], keys: list[bytes]) -> list[int]:
        """The host's block for each key. Those that it has already need no copy."""
        found = [self.host.hold(key) for key in keys]
        return [
            self._copy_down(block, key) if held is None else held
            for block, key, held in zip(blocks, keys, found, strict=False)
        ]

    def copy_up(self, host_block: int, block: int) -> None:
        self.copies.append(Copy("to_device", host_block, block, self.group))

    def _copy_down(self, block: int, key: bytes) -> int:
        target, _ = self.host.allocate()
        self.host.publish(target, key)
        self.copies.append(Copy("to_host", block, target, self.group))
        return target
