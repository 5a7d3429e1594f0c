"""Attention on a CPU: decodes read the pool in place (`bags.py`), and prompts are computed in tiles (`tiles.py`).

Keys lie transposed, [N, G, D, S], so that one channel of a block's keys is a row. Values are [N, G, S, D].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from minidist.messages import Chunk
from minidist.ops.attention.bags import Decodes
from minidist.ops.attention.plain import Geometry, PagedAttention
from minidist.ops.attention.tiles import Prompt


class CpuAttention(PagedAttention):
    @staticmethod
    def block_shape(geometry: Geometry) -> tuple[int, int, int]:
        return 1, geometry.kv_heads, geometry.block_size * geometry.head_dim

    def __init__(self, chunks: Sequence[Chunk], geometry: Geometry) -> None:
        super().__init__(chunks, geometry)
        placed = list(zip(self.first_rows, chunks, strict=False))
        decodes = [(row, chunk) for row, chunk in placed if len(chunk.token_ids) == 1]
        self.decodes = Decodes(decodes, self.first_rows[-1], geometry) if decodes else None
        self.prompts = [Prompt(row, chunk, geometry) for row, chunk in placed if len(chunk.token_ids) > 1]

        # Where each number of the new keys and values goes in a layer's flat cache: [T, 2G, D].
        size, dim, kv_heads = geometry.block_size, geometry.head_dim, geometry.kv_heads
        slot, channel = self.slots[:, None, None] % size, torch.arange(dim)
        page = (self.slots[:, None, None] // size * kv_heads + torch.arange(kv_heads)[:, None]) * (size * dim)
        values_start = geometry.num_blocks * kv_heads * size * dim
        self.places = torch.cat([page + slot + channel * size, values_start + page + slot * dim + channel], dim=1)

    def __call__(self, qkv: Tensor, cache: Tensor, window: int | None) -> Tensor:
        heads, dim = self.geometry.heads, self.geometry.head_dim
        cache.put_(self.places, qkv[:, heads:])
        output = self.decodes(qkv, cache, window) if self.decodes else qkv.new_empty(len(qkv), heads * dim)
        for prompt in self.prompts:
            prompt(qkv, cache, window, output)
        return output
