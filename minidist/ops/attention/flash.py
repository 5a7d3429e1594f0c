"""Attention on a GPU, through torch's variable-length flash kernel. Nothing here waits for the device.

A call is a list of entries, each some queries and the keys that they see. If every entry has one query, the kernel
decodes: it reads a KV head once for all the heads that share it, and spreads a long context over the card. Otherwise
every entry pays for a tile of up to 128 queries. So decodes and prompts get separate calls, and a short run of tokens,
such as draft tokens, goes with the decodes, as one entry for each token.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minidist.ops.attention.gathering import gather_limit, split_by_size, used_blocks
from minidist.ops.attention.reference import Geometry, PagedAttention, Span
from minidist.platform.devices import upload

SHORT_RUN = 8  # Tokens.
PAGE_SIZE = 256  # The kernel reads blocks in place only if their size is a multiple of this.


class FlashCall(NamedTuple):
    rows: Tensor  # [queries] of the step
    query_starts: Tensor  # [entries + 1]
    key_starts: Tensor  # [entries + 1] in the gathered keys. The entries of one span have the same.
    key_lengths: Tensor  # [entries]
    blocks: Tensor  # Where the keys are in the pool.
    most_queries: int
    most_keys: int  # An upper bound is enough.


class FlashAttention(PagedAttention):
    """Gathers the blocks for each call. That triples the cache's traffic, but suits any block size, and fp8."""

    implements = ("scale",)

    @staticmethod
    def most_blocks(geometry: Geometry) -> float:
        """That one call may read."""
        return gather_limit(geometry)

    def __init__(self, spans: Sequence[Span], geometry: Geometry) -> None:
        super().__init__(spans, geometry)
        self.tables = [used_blocks(span, geometry) for span in spans]
        decodes: dict[int, int] = {}
        prompts: dict[int, int] = {}
        for index, span in enumerate(spans):
            (decodes if span.end - span.start <= SHORT_RUN else prompts)[index] = len(self.tables[index])
        limit = self.most_blocks(geometry)
        self.calls = [self._plan(part) for sizes in (decodes, prompts) for part in split_by_size(sizes, limit)]

    def _plan(self, indices: list[int]) -> FlashCall:
        rows: list[int] = []
        entries = []
        gathered = 0
        for index in indices:
            start, end, *_ = self.spans[index]
            num_queries = 1 if end - start <= SHORT_RUN else end - start
            for num_keys in range(start + num_queries, end + 1):
                entries.append((index, num_queries, gathered, num_keys))
            rows += range(self.first_rows[index], self.first_rows[index + 1])
            gathered += len(self.tables[index]) * self.geometry.block_size
        owners, query_counts, key_starts, key_lengths = zip(*entries, strict=True)
        return FlashCall(
            rows=upload(rows, self.geometry.device),
            query_starts=self._int32([0, *accumulate(query_counts)]),
            key_starts=self._int32([*key_starts, gathered]),
            key_lengths=self._int32(key_lengths),
            blocks=self._blocks(owners),
            most_queries=max(query_counts),
            most_keys=max(key_lengths),
        )

    def _blocks(self, owners: Sequence[int]) -> Tensor:
        """The tables end to end, once for each span. `owners` gives each entry's span."""
        return upload([block for index in dict.fromkeys(owners) for block in self.tables[index]], self.geometry.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, window: int | None) -> Tensor:
        self.store(k, v, cache)
        if len(self.calls) == 1:
            return self._attend(self.calls[0], q, cache, window).flatten(1)
        output = q.new_empty(q.shape)
        for call in self.calls:
            output.index_copy_(0, call.rows, self._attend(call, q.index_select(0, call.rows), cache, window))
        return output.flatten(1)

    def _attend(self, call: FlashCall, q: Tensor, cache: Tensor, window: int | None) -> Tensor:
        keys, values = (self.gather(half, call.blocks) for half in cache)
        return self._flash(call, q, keys, values, window)

    def _flash(
        self, call: FlashCall, q: Tensor, keys: Tensor, values: Tensor, window: int | None, **more: Any
    ) -> Tensor:
        if window is not None and window < call.most_keys:  # The kernel does not decode once it is given a window.
            more |= {"window_size_left": window - 1, "window_size_right": 0}
        output: Tensor = torch.ops.aten._flash_attention_forward(
            q,
            keys,
            values,
            call.query_starts,
            call.key_starts,
            call.most_queries,
            call.most_keys,
            dropout_p=0.0,
            is_causal=True,  # Aligned at the end: an entry's last query sees all of its keys.
            return_debug_mask=False,
            scale=self.geometry.scale,
            seqused_k=call.key_lengths,
            **more,
        )[0]
        return output

    def _int32(self, numbers: object) -> Tensor:
        return upload(numbers, self.geometry.device, torch.int32)


class PagedFlashAttention(FlashAttention):
    """The kernel follows the block tables itself, so nothing is gathered."""

    @staticmethod
    def most_blocks(geometry: Geometry) -> float:
        return math.inf

    def _blocks(self, owners: Sequence[int]) -> Tensor:
        """[entries, blocks]: a table for each entry."""
        tables = np.zeros((len(owners), max(len(self.tables[index]) for index in owners)), np.int32)
        for row, index in enumerate(owners):
            tables[row, : len(self.tables[index])] = self.tables[index]
        return self._int32(tables)

    def _attend(self, call: FlashCall, q: Tensor, cache: Tensor, window: int | None) -> Tensor:
        keys, values = cache
        # With a block table, torch may split any call's keys into parts. But only for a decode with grouped KV heads
        # and no window does it then find the right rows of the output. In any other, entries overwrite each other.
        has_window = window is not None and window < call.most_keys
        may_split = call.most_queries == 1 and self.geometry.heads > self.geometry.kv_heads and not has_window
        return self._flash(call, q, keys, values, window, block_table=call.blocks, num_splits=None if may_split else 1)


def kernel_takes_tables() -> bool:
    """It does in torch 2.13, and not in 2.11."""
    return "num_splits" in str(torch.ops.aten._flash_attention_forward.default._schema)
