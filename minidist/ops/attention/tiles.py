"""A prompt's attention on a CPU: its keys and values are gathered once, and its queries go through in tiles.

A tile's scores stay in the processor's cache, and a tile skips the keys that come after it.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.messages import Chunk
from minidist.ops.attention.plain import Geometry, round_up, visible

TILE = 128


class Pages:
    """Gathers some blocks of the CPU's cache as keys [G, D, K] and values [G, K, D]."""

    def __init__(self, blocks: Sequence[int], geometry: Geometry) -> None:
        self.size, self.dim, self.kv_heads = geometry.block_size, geometry.head_dim, geometry.kv_heads
        pages = torch.tensor(blocks) * self.kv_heads + torch.arange(self.kv_heads)[:, None]  # [G, blocks]
        self.key_rows = (pages[:, None] * self.dim + torch.arange(self.dim)[:, None]).flatten()
        self.value_rows = pages.flatten() + geometry.num_blocks * self.kv_heads

    def __call__(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        keys = cache.view(-1, self.size).index_select(0, self.key_rows)
        values = cache.view(-1, self.size * self.dim).index_select(0, self.value_rows)
        return keys.view(self.kv_heads, self.dim, -1), values.view(self.kv_heads, -1, self.dim)


class Prompt:
    def __init__(self, first_row: int, chunk: Chunk, geometry: Geometry) -> None:
        self.chunk, self.geometry = chunk, geometry
        self.rows = slice(first_row, first_row + len(chunk.token_ids))
        self.pages = Pages(chunk.blocks[: -(-chunk.end // geometry.block_size)], geometry)

    def __call__(self, qkv: Tensor, cache: Tensor, window: int | None, output: Tensor) -> None:
        """Fills this chunk's rows of output [T, H * D]."""
        geometry, size = self.geometry, self.geometry.block_size
        keys, values = self.pages(cache)
        # The R heads that share a KV head become more query rows, so that one product serves them all.
        queries = (qkv[self.rows, : geometry.heads] * geometry.scale).unflatten(1, (geometry.kv_heads, -1))
        results = output[self.rows].view(queries.shape)  # [Q, G, R, D]
        for first in range(0, len(queries), TILE):
            tile = queries[first : first + TILE].transpose(0, 1)  # [G, Q, R, D]
            count, start = tile.shape[1], self.chunk.start + first
            if count % 16:  # oneDNN compiles a kernel for each shape that it meets, so keep to a few.
                tile = F.pad(tile, (0, 0, 0, 0, 0, -count % 16))
            low = 0 if window is None else max(0, start - window + 1) // size * size
            high = round_up(start + count, size)

            scores = torch.bmm(tile.flatten(1, 2), keys[:, :, low:high])  # [G, Q * R, K]
            # Without a window, only the keys from the tile's own first block on can be hidden.
            edge = start // size * size if window is None else low
            mask = _mask(start - edge, tile.shape[1], high - edge, window, scores.dtype)
            scores.view(*tile.shape[:3], -1)[..., edge - low :].add_(mask)
            attended = torch.bmm(torch.softmax(scores, -1, out=scores), values[:, low:high])
            results[first : first + count] = attended.view(tile.shape)[:, :count].transpose(0, 1)


@lru_cache(maxsize=32)
def _mask(start: int, num_queries: int, num_keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[Q, 1, K]: 0 where a key is visible, and -inf where not."""
    seen = visible(torch.arange(start, start + num_queries)[:, None, None], torch.arange(num_keys), window)
    return torch.where(seen, 0.0, -torch.inf).to(dtype)
