"""A replica's KV cache, as the scheduler sees it: block numbers in a device pool, over a host pool.

It puts each question to every cache group in turn. Most models have one group, so read `groups.py` for the answers.
"""

from collections import abc

from minidist.common.plans import Copy, PoolSize, Tables
from minidist.common.sequence import Sequence
from minidist.kv.groups import AttentionGroup
from minidist.kv.states import StateGroup


class KVCache:
    def __init__(self, block_size: int, pools: abc.Sequence[PoolSize], keep_freed: bool = True) -> None:
        self.block_size = block_size
        self._copies: list[Copy] = []
        self.groups = [
            (StateGroup if size.kind.recurrent else AttentionGroup)(group, size, block_size, self._copies, keep_freed)
            for group, size in enumerate(pools)
        ]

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
        first, last = self.groups[0], self.groups[-1]  # Attention comes first, and any recurrent state last.
        if seq.remote_kv:  # Its transfer brings any state, and whichever keys and values this cache lacks.
            start, last = first.num_resumable(keys) * size, first
        next_end = (start // size + 1) * size
        if next_end > len(keys) * size:
            return False
        for other in running:
            for end in last.resume_points(other, next_end):
                is_ahead = (other.remote_kv or other.num_computed < end) and end <= other.num_tokens
                if (
                    is_ahead
                    and next_end <= end <= len(keys) * size
                    and other.block_keys(end, size)[-1] == keys[end // size - 1]
                ):
                    return True
        return False

    def plan_snapshots(self, seq: Sequence, start: int, others: list[Sequence]) -> None:
        shared = self.groups[0].num_resumable(seq.reusable_keys(self.block_size))
        self.groups[-1].plan_snapshots(seq, start, shared, others)

    def num_on_host(self, seq: Sequence, start: int) -> int:
        """Of the tokens before `start`, those whose keys and values are only on the host."""
        group = self.groups[0]
        keys = seq.block_keys(start, self.block_size)[group.kind.first_block(start, self.block_size) :]
        return sum(group.device.find(key) is None for key in keys) * self.block_size

    # ---- A sequence's blocks

    def has_room(self, seq: Sequence, start: int) -> bool:
        return all(group.has_room(seq, start) for group in self.groups)

    def allocate(self, seq: Sequence, start: int) -> Tables:
        """Give `seq` the blocks to go on from `start`. Returns what neither pool had, for a KV transfer to fill."""
        seq.tables, seq.num_computed = [[] for _ in self.groups], start
        missing = [group.build_table(seq, start) for group in self.groups]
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

    def accept_draft_token(self, seq: Sequence) -> None:
        """Its last token was a draft token. Unless every group has kept that, the next chunk computes it again."""
        if all(group.keeps_draft_tokens for group in self.groups):
            self.mark_computed(seq, seq.num_tokens)

    def held(self, seq: Sequence) -> Tables:
        return [group.held(seq) for group in self.groups] if seq.tables else []

    def release(self, seq: Sequence, held: Tables) -> None:
        for group, blocks in zip(self.groups, held, strict=False):
            group.device.release(blocks, group.keeps(seq))

    def free(self, seq: Sequence) -> None:
        self.release(seq, self.held(seq))
        self.release_host(seq)
        seq.tables, seq.num_computed = [], 0

    def release_host(self, seq: Sequence) -> None:
        for group, blocks in zip(self.groups, seq.host_tables, strict=False):
            group.host.release(blocks, group.keeps(seq))
        seq.host_tables = []
