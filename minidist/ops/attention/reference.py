"""Paged attention as it is defined: store the new keys and values, gather each sequence's blocks, and attend."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.platform.devices import upload

SIZES = {"heads", "kv_heads", "head_dim", "block_size", "num_blocks", "device", "dtype"}


class Span(NamedTuple):
    """The positions of one sequence that a step computes. All earlier ones are in the cache."""

    start: int
    end: int
    blocks: Sequence[int]  # The sequence's block table.
    num_drafts: int = 0  # Its last tokens are draft tokens.


@dataclass(frozen=True)
class Geometry:
    """The sizes that attention has on this rank, and the model's settings of it, such as `scale`."""

    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    num_blocks: int
    scale: float
    device: torch.device
    dtype: torch.dtype

    @property
    def settings(self) -> set[str]:
        """The names of those that this model uses. One that is left at its default asks for nothing."""
        return {field.name for field in fields(self) if getattr(self, field.name) != field.default} - SIZES


class PagedAttention:
    implements: tuple[str, ...] = ()  # Each tuned back end lists its settings, and is offered no model that has others.

    @staticmethod
    def block_shape(geometry: Geometry) -> tuple[int, int, int]:
        """How one layer's keys, or values, lie in a block. Every back end keeps the KV heads in the middle."""
        return geometry.block_size, geometry.kv_heads, geometry.head_dim

    def __init__(self, spans: Sequence[Span], geometry: Geometry) -> None:
        self.spans, self.geometry = spans, geometry
        self.first_rows = [0, *accumulate(span.end - span.start for span in spans)]
        size = geometry.block_size
        slots = [span.blocks[p // size] * size + p % size for span in spans for p in range(span.start, span.end)]
        self.slots = upload(slots, geometry.device)  # [T] where each new token's key and value go

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, window: int | None) -> Tensor:
        """q: [T, H, D]. k, v: [T, G, D]. cache: one layer's [2, N, S, G, D]. Returns [T, H * D]."""
        self.store(k, v, cache)
        outputs = []
        for span, queries in zip(self.spans, q.tensor_split(self.first_rows[1:-1]), strict=True):
            blocks = upload(span.blocks, q.device)
            keys, values = (self.gather(half, blocks)[: span.end].transpose(0, 1) for half in cache)  # [G, end, D]
            positions = torch.arange(span.end, device=q.device)
            mask = visible(positions[span.start :, None], positions, window)
            output = F.scaled_dot_product_attention(
                queries.transpose(0, 1), keys, values, mask, scale=self.geometry.scale, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def store(self, k: Tensor, v: Tensor, cache: Tensor) -> None:
        for half, new in zip(cache, (k, v), strict=True):
            if cache.dtype == torch.uint8:  # An fp8 cache is kept as bytes, which every indexing op accepts.
                new = new.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
            half.flatten(0, 1).index_copy_(0, self.slots, new)

    def gather(self, half: Tensor, blocks: Tensor) -> Tensor:
        """These blocks of the keys or the values [N, S, G, D], end to end: [blocks * S, G, D]."""
        gathered = half.index_select(0, blocks).flatten(0, 1)
        return gathered.view(torch.float8_e4m3fn).to(self.geometry.dtype) if half.dtype == torch.uint8 else gathered


def visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """A query sees itself and the past; with a window, only that many tokens in all."""
    past = key_positions <= query_positions
    return past if window is None else past & (key_positions > query_positions - window)
