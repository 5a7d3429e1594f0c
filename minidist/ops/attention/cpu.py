"""Attention on a CPU: decodes read the pool in place (`bags.py`), and prompts go through `tiles.py` or `fused.py`.

Keys lie transposed, [N, G, D, S], so that one channel of a block's keys is a row. Values are [N, G, S, D].
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from minidist.ops.attention.bags import Decode, DecodeAttention
from minidist.ops.attention.fused import FusedPromptAttention, suits_fused
from minidist.ops.attention.reference import Geometry, PagedAttention, Span
from minidist.ops.attention.tiles import PromptAttention

SHORT_RUN = 8  # Tokens. Up to so many, such as draft tokens, cost less as one decode each than a gather does.


class CpuAttention(PagedAttention):
    implements = ("scale",)

    @staticmethod
    def block_shape(geometry: Geometry) -> tuple[int, int, int]:
        return 1, geometry.kv_heads, geometry.block_size * geometry.head_dim

    def __init__(self, spans: Sequence[Span], geometry: Geometry) -> None:
        super().__init__(spans, geometry)
        decodes: list[Decode] = []
        self.prompts: dict[int, Span] = {}
        for row, span in zip(self.first_rows, spans, strict=False):
            if span.end - span.start <= SHORT_RUN:
                decodes += [Decode(row + i, span.start + i, span.blocks) for i in range(span.end - span.start)]
            else:
                self.prompts[row] = span
        self.decodes = DecodeAttention(decodes, self.first_rows[-1], geometry) if decodes else None

        # Where each number of the new keys and values goes in a layer's flat cache: [T, G, D].
        size, dim, kv_heads = geometry.block_size, geometry.head_dim, geometry.kv_heads
        slot, channel = self.slots[:, None, None] % size, torch.arange(dim)
        page = (self.slots[:, None, None] // size * kv_heads + torch.arange(kv_heads)[:, None]) * (size * dim)
        values_start = geometry.num_blocks * kv_heads * size * dim
        self.key_places = page + slot + channel * size
        self.value_places = values_start + page + slot * dim + channel

    @cached_property
    def tiled(self) -> PromptAttention:
        return PromptAttention(self.prompts, self.geometry)

    @cached_property
    def fused(self) -> FusedPromptAttention:
        return FusedPromptAttention(self.prompts, self.geometry)

    def store(self, k: Tensor, v: Tensor, cache: Tensor) -> None:
        cache.put_(self.key_places, k)
        cache.put_(self.value_places, v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, window: int | None) -> Tensor:
        self.store(k, v, cache)
        output = self.decodes(q, cache, window) if self.decodes else q.new_empty(q.shape).flatten(1)
        if self.prompts and window is None and suits_fused(self.geometry):
            self.fused(q, k, v, cache, output)
        elif self.prompts:
            self.tiled(q, cache, window, output)
        return output
