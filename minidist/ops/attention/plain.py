"""Paged attention as it is defined: store the new keys and values, gather each sequence's blocks, and attend."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from minidist.messages import Chunk
from minidist.ops.hardware import upload

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Geometry:
    """The sizes that attention has on this rank."""

    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    num_blocks: int
    scale: float
    device: torch.device
    dtype: torch.dtype


class PagedAttention:
    @staticmethod
    def block_shape(geometry: Geometry) -> tuple[int, int, int]:
        """How one layer's keys, or values, lie in a block. Every back end keeps the KV heads in the middle."""
        return geometry.block_size, geometry.kv_heads, geometry.head_dim

    def __init__(self, chunks: Sequence[Chunk], geometry: Geometry) -> None:
        self.chunks, self.geometry = chunks, geometry
        self.first_rows = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
        size = geometry.block_size
        slots = [chunk.blocks[p // size] * size + p % size for chunk in chunks for p in range(chunk.start, chunk.end)]
        self.slots = upload(slots, geometry.device)  # [T] where each new token's key and value go

    def __call__(self, qkv: Tensor, cache: Tensor, window: int | None) -> Tensor:
        """qkv: [T, H + 2G, D], queries, keys, then values. cache: [2, N, S, G, D]. Returns [T, H * D]."""
        self.store(qkv, cache)
        outputs = []
        for chunk, first_row in zip(self.chunks, self.first_rows, strict=False):
            query = qkv[first_row : first_row + len(chunk.token_ids), : self.geometry.heads].transpose(0, 1)
            keys, values = self.gather(cache, upload(chunk.blocks, qkv.device)).transpose(1, 2)[:, :, : chunk.end]
            positions = torch.arange(chunk.end, device=qkv.device)
            mask = visible(positions[chunk.start :, None], positions, window)
            output = F.scaled_dot_product_attention(
                query, keys, values, mask, scale=self.geometry.scale, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def store(self, qkv: Tensor, cache: Tensor) -> None:
        new = qkv[:, self.geometry.heads :].unflatten(1, (2, -1)).transpose(0, 1)  # [2, T, G, D]
        if cache.dtype == torch.uint8:  # An fp8 cache is kept as bytes, which every indexing op accepts.
            new = new.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        cache.flatten(1, 2).index_copy_(1, self.slots, new)

    def gather(self, cache: Tensor, blocks: Tensor) -> Tensor:
        """The keys and values of these blocks, end to end: [2, blocks * S, G, D]."""
        gathered = cache.index_select(1, blocks).flatten(1, 2)
        return gathered.view(torch.float8_e4m3fn).to(self.geometry.dtype) if cache.dtype == torch.uint8 else gathered


def visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """A query sees itself and the past; with a window, only that many tokens in all."""
    past = key_positions <= query_positions
    return past if window is None else past & (key_positions > query_positions - window)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
