"""Runs the model on a step's chunks, and holds the pools that their block tables point into."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from minidist.common.plans import Chunk, Copy
from minidist.kv.pool import KVPool
from minidist.model.batch import Batch, GroupCache, make_batch, make_geometry
from minidist.model.decoder import Decoder
from minidist.ops.attention.reference import PagedAttention
from minidist.ops.attention.select import pick_attention
from minidist.ops.recurrence import Recurrence
from minidist.parallel.groups import Group
from minidist.parallel.pipeline import receive_hidden, send_hidden
from minidist.worker.graphs import Graphs

# oneDNN compiles a kernel for each number of rows, so past EXACT_ROWS a CPU pads a step to a multiple of ROUND_ROWS.
EXACT_ROWS, ROUND_ROWS = 64, 16


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        device: torch.device,
        cache_dtype: torch.dtype,
        block_size: int,
        device_blocks: Sequence[int],
        host_blocks: Sequence[int],
        stages: Group | None = None,
    ) -> None:
        self.model, self.device, self.block_size, self.stages = model, device, block_size, stages or Group()
        self.groups: list[GroupCache] = []
        self.pools: list[KVPool] = []
        self.graphs: Graphs | None = None
        shard = model.shard
        for kind, on_device, on_host in zip(shard.spec.cache_groups, device_blocks, host_blocks, strict=True):
            num_blocks = on_device + 1  # One more, for filler.
            geometry = make_geometry(shard, kind, device, model.dtype, block_size, num_blocks)
            backend: type[PagedAttention] | type[Recurrence] = Recurrence
            halves, dtype = 1, torch.float32
            if not kind.recurrent:
                backend, halves, dtype = pick_attention(geometry, cache_dtype), 2, cache_dtype
            layers = [layer for layer in kind.layers if layer in shard.layers]
            pool = KVPool(
                (len(layers), halves, *backend.block_shape(geometry)), geometry.num_blocks, on_host, dtype, device
            )
            self.groups.append(GroupCache(kind, geometry, backend, dict(zip(layers, pool.blocks, strict=True))))
            self.pools.append(pool)

    def copy(self, copies: Sequence[Copy]) -> None:
        for group, own in groupby(sorted(copies, key=lambda copy: copy.group), key=lambda copy: copy.group):
            self.pools[group].copy(list(own))

    def forward(
        self, chunks: Sequence[Chunk], after_layer: Callable[[int, Tensor], None] | None = None
    ) -> Tensor | None:
        """The hidden states [T, E] of the chunks' tokens. Only a pipeline's last stage has them."""
        num_tokens = sum(len(chunk.token_ids) for chunk in chunks)
        if self.device.type == "cpu" and num_tokens > EXACT_ROWS and (missing := -num_tokens % ROUND_ROWS):
            chunks = [*chunks, self.filler(missing)]
        self.zero_opened_blocks(chunks)
        hidden = self.graphs.replay(chunks) if self.graphs and not after_layer else None
        if hidden is None:
            batch = self.make_batch(chunks)
            batch.after_layer = after_layer
            incoming = receive_hidden(self.model, batch, self.stages)  # None, but for a pipeline's later stages.
            hidden = self.model.forward(batch, incoming)
            send_hidden(hidden, self.stages)  # To the next stage, if there is one.
        return hidden[:num_tokens] if self.model.shard.is_last else None

    def make_batch(self, chunks: Sequence[Chunk]) -> Batch:
        return make_batch(chunks, self.groups)

    def filler(self, length: int) -> Chunk:
        """Tokens that only take up room. They write to each pool's last block, which is kept for them."""
        count = math.ceil(length / self.block_size)
        return Chunk([0] * length, 0, [[group.geometry.num_blocks - 1] * count for group in self.groups])

    def zero_opened_blocks(self, chunks: Sequence[Chunk]) -> None:
        """The tuned attention reads whole blocks. Unwritten slots get a weight of 0, but 0 times an old NaN is NaN."""
        size = self.block_size
        opening = [chunk for chunk in chunks if chunk.end % size and chunk.start <= chunk.end // size * size]
        for index, (group, pool) in enumerate(zip(self.groups, self.pools, strict=True)):
            if opening and not group.kind.recurrent:
                pool.zero([chunk.tables[index][chunk.end // size] for chunk in opening])

    def close(self) -> None:
        """Let go of the weights and the pools, even if something still refers to this runner. It cannot run again."""
        vars(self).clear()
