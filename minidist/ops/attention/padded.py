"""Attention where there is no flash kernel: spans of about the same shape are padded alike, and share one SDPA call."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.ops.attention.gathering import gather_limit, split_by_size, used_blocks
from minidist.ops.attention.reference import Geometry, PagedAttention, Span, visible
from minidist.platform.devices import upload


class PaddedCall(NamedTuple):
    """B spans, each padded to Q queries by repeating its last one, and to K keys by repeating its last block."""

    rows: Tensor  # [B, Q]
    positions: Tensor  # [B, Q]
    blocks: Tensor  # [B * K / S]


class PaddedAttention(PagedAttention):
    implements = ("scale",)

    def __init__(self, spans: Sequence[Span], geometry: Geometry) -> None:
        super().__init__(spans, geometry)
        by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, span in enumerate(spans):
            by_shape[bucket(span.end - span.start), bucket(len(used_blocks(span, geometry)))].append(index)
        self.calls = [
            self._plan(part, num_queries, num_blocks)
            for (num_queries, num_blocks), indices in by_shape.items()
            for part in split_by_size(dict.fromkeys(indices, num_blocks), gather_limit(geometry))
        ]

    def _plan(self, indices: list[int], num_queries: int, num_blocks: int) -> PaddedCall:
        rows, positions, blocks = [], [], []
        for index in indices:
            span = self.spans[index]
            offsets = [min(offset, span.end - span.start - 1) for offset in range(num_queries)]
            rows.append([self.first_rows[index] + offset for offset in offsets])
            positions.append([span.start + offset for offset in offsets])
            table = used_blocks(span, self.geometry)
            blocks += [*table, *[table[-1]] * (num_blocks - len(table))]
        return PaddedCall(*(upload(numbers, self.geometry.device) for numbers in (rows, positions, blocks)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, window: int | None) -> Tensor:
        self.store(k, v, cache)
        queries = q.unflatten(1, (self.geometry.kv_heads, -1))  # [T, G, R, D]
        output: Tensor = queries.new_empty(queries.shape)
        for call in self.calls:
            output[call.rows] = self._attend(call, queries[call.rows], cache, window)
        return output.flatten(1)

    def _attend(self, call: PaddedCall, queries: Tensor, cache: Tensor, window: int | None) -> Tensor:
        """queries and the result: [B, Q, G, R, D]."""
        num_spans, num_queries, _, ratio, _ = queries.shape
        gathered = (self.gather(half, call.blocks).unflatten(0, (num_spans, -1)) for half in cache)
        keys, values = (half.transpose(1, 2) for half in gathered)  # [B, G, K, D]
        # The R heads that share a KV head become more query rows: masked SDPA kernels lack grouped heads.
        rows = queries.transpose(1, 2).flatten(2, 3)  # [B, G, Q * R, D]
        positions = call.positions[:, :, None].expand(-1, -1, ratio).reshape(num_spans, 1, -1, 1)
        mask = visible(positions, torch.arange(keys.shape[2], device=keys.device), window)
        attended = F.scaled_dot_product_attention(rows, keys, values, mask, scale=self.geometry.scale)
        return torch.unflatten(attended, 2, (num_queries, ratio)).transpose(1, 2)


def bucket(number: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few distinct sizes, and at most a third of padding."""
    power = 1 << (number - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= number else power
