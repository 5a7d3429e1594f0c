"""Lays a plan's chunks end to end, as the model's input."""

import math
from collections.abc import Sequence

from minidist.messages import Chunk
from minidist.model.decoder import Batch
from minidist.ops.attention.cpu import CpuAttention
from minidist.ops.attention.cuda import bucket
from minidist.ops.attention.plain import Geometry, PagedAttention
from minidist.ops.hardware import upload

EXACT_ROWS, ROUND_ROWS = 64, 16  # On a CPU, a step larger than the first is rounded up to a multiple of the second.


def build_batch(chunks: Sequence[Chunk], attention: type[PagedAttention], geometry: Geometry) -> Batch:
    return Batch(
        token_ids=upload([token for chunk in chunks for token in chunk.token_ids], geometry.device),
        positions=upload([position for chunk in chunks for position in range(chunk.start, chunk.end)], geometry.device),
        attention=attention(chunks, geometry),
    )


def filler(
    chunks: Sequence[Chunk], attention: type[PagedAttention], geometry: Geometry, for_graph: bool
) -> list[Chunk]:
    """Tokens that round a step up to a common size, since each size costs a CUDA graph or a oneDNN kernel.

    They write to the pool's last block, which is kept for them.
    """

    def zeros(length: int) -> Chunk:
        return Chunk([0] * length, 0, [geometry.num_blocks - 1] * math.ceil(length / geometry.block_size))

    num_tokens = sum(len(chunk.token_ids) for chunk in chunks)
    if for_graph:
        return [zeros(1)] * (bucket(num_tokens) - num_tokens)
    missing = -num_tokens % ROUND_ROWS
    return [zeros(missing)] if missing and attention is CpuAttention and num_tokens > EXACT_ROWS else []
