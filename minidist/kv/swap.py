"""Swap: a preempted sequence's blocks move to the host's pool, and back when it runs again.

Swap and prefix caching are one mechanism. A block that moves down keeps its prefix-cache key, so swapping in is an
ordinary lookup that also searches the host. A swapped sequence holds its host blocks, so it finds them all.

Only block numbers move here. Each move is noted as a `Copy`, which the ranks carry out in `KVPool.copy`.
"""

from typing import TYPE_CHECKING

from minidist.common.plans import Copy
from minidist.common.sequence import Sequence
from minidist.kv.blocks import BlockPool

if TYPE_CHECKING:
    from minidist.kv.cache import KVCache


def swap_out(cache: "KVCache", seq: Sequence) -> bool:
    """Move what `seq` has computed to the host, if there is room for it all."""
    pairs = [(group, group.keys_to_swap(seq)) for group in cache.groups]
    if not seq.num_computed or not all(group.host.has_room(keys) for group, keys in pairs):
        return False
    seq.host_tables = [group.host.hold_copies(group.held(seq), keys) for group, keys in pairs]
    cache.release(seq, cache.held(seq))
    seq.tables = []
    return True


def swap_in(cache: "KVCache", seq: Sequence) -> None:
    """The lookup finds each block by its key: on the device if it is still cached there, or else on the host."""
    cache.allocate(seq, seq.num_computed)
    cache.release_host(seq)


class HostPool(BlockPool):
    """One cache group's blocks on the host."""

    def __init__(self, size: int, group: int, copies: list[Copy]) -> None:
        super().__init__(size)
        self._group, self._copies = group, copies

    def hold_copies(self, blocks: list[int], keys: list[bytes]) -> list[int]:
        """The host's block for each of these device blocks. Those that it has already need no copy."""
        found = [self.hold(key) for key in keys]
        return [
            self._copy_down(block, key) if held is None else held
            for block, key, held in zip(blocks, keys, found, strict=False)
        ]

    def keep_evicted(self, block: int, key: bytes) -> None:
        """Cached content that the device evicts gets a second life here."""
        if self.num_free and self.find(key) is None:
            self.release([self._copy_down(block, key)])

    def copy_up(self, host_block: int, block: int) -> None:
        self._copies.append(Copy("to_device", host_block, block, self._group))

    def _copy_down(self, block: int, key: bytes) -> int:
        target = self.allocate()
        self.publish(target, key)
        self._copies.append(Copy("to_host", block, target, self._group))
        return target
