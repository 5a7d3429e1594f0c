"""A step as the model sees it: the tokens of all its sequences end to end, and each layer's way into its cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minidist.common.plans import Chunk
from minidist.common.spec import CacheKind
from minidist.ops.attention.reference import Geometry, PagedAttention, Span
from minidist.ops.recurrence import Recurrence
from minidist.ops.rope import Rope
from minidist.parallel.tensor import Shard
from minidist.platform.devices import upload


class GroupCache(NamedTuple):
    """One cache group on this rank."""

    kind: CacheKind
    geometry: Geometry
    backend: type[PagedAttention] | type[Recurrence]
    layers: dict[int, Tensor]  # Each layer's part of the pool, by the layer's number in the model.

    def span(self, chunk: Chunk, table: list[int]) -> Span:
        """Attention needs only distances, so a window sees a sequence that begins at the first block it still has."""
        first = self.kind.first_block(chunk.start, self.geometry.block_size)
        skipped = first * self.geometry.block_size
        return Span(chunk.start - skipped, chunk.end - skipped, table[first:] if first else table, chunk.num_drafts)


@dataclass
class Batch:
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    first_rows: list[int]  # Where each sequence's rows begin, and then T.
    # For each layer: its group's back end, which knows where every sequence's blocks are; and its part of the pool.
    caches: dict[int, tuple[Any, Tensor]]
    rotations: dict[Rope, Tensor] = field(default_factory=dict)  # For these positions. Most models have one RoPE.
    after_layer: Callable[[int, Tensor], None] | None = None  # It gets each layer's output, and may edit it.


def make_batch(chunks: Sequence[Chunk], groups: Sequence[GroupCache]) -> Batch:
    caches: dict[int, tuple[Any, Tensor]] = {}
    for index, group in enumerate(groups):
        if group.layers:  # A pipeline's stage may have no layer of this kind.
            backend = group.backend([group.span(chunk, chunk.tables[index]) for chunk in chunks], group.geometry)
            caches |= {layer: (backend, cache) for layer, cache in group.layers.items()}
    token_ids = [token for chunk in chunks for token in chunk.token_ids]
    positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
    first_rows, device = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)], groups[0].geometry.device
    return Batch(upload(token_ids, device), upload(positions, device), first_rows, caches)


def make_geometry(
    shard: Shard, kind: CacheKind, device: torch.device, dtype: torch.dtype, block_size: int, num_blocks: int
) -> Geometry:
    heads, scale = (
        (len(shard.heads(kind)), len(shard.kv_heads(kind))),
        shard.spec.attention_scale or kind.head_dim**-0.5,
    )
    return Geometry(*heads, kind.head_dim, block_size, num_blocks, scale, device, dtype)
