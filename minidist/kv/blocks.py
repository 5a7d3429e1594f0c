"""Who holds each block of a pool, on the device or on the host. The memory itself lies with the workers.

A block is in one of three states: *held* by sequences, *cached* (free, but still findable by its key), or *blank*.
"""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    def __init__(self, size: int, on_evict: Callable[[int, bytes], None] | None = None) -> None:
        self.size, self._on_evict = size, on_evict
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

    def allocate(self) -> int:
        """Take a free block. With no blank one left, the cached one that was used longest ago is evicted."""
        if self._blank:
            block = self._blank.pop()
        elif self._num_touched < self.size:
            block, self._num_touched = self._num_touched, self._num_touched + 1
        else:
            block, _ = self.cached.popitem(last=False)
        self.ref_counts[block] = 1
        if (key := self._forget(block)) is not None and self._on_evict:
            self._on_evict(block, key)
        return block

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
