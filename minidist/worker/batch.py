"""Lays a plan's chunks end to end, as the model's input."""

from collections.abc import Sequence

from minidist.messages import Chunk
from minidist.model.decoder import Batch
from minidist.ops.attention.plain import Geometry, PagedAttention
from minidist.ops.hardware import upload


def build_batch(chunks: Sequence[Chunk], attention: type[PagedAttention], geometry: Geometry) -> Batch:
    return Batch(
        token_ids=upload([token for chunk in chunks for token in chunk.token_ids], geometry.device),
        positions=upload([position for chunk in chunks for position in range(chunk.start, chunk.end)], geometry.device),
        attention=attention(chunks, geometry),
    )


def filler(num_tokens: int, geometry: Geometry) -> Chunk:
    """Tokens that only bring a step to a round size. They write to the pool's last block, which is kept for them."""
    return Chunk([0] * num_tokens, 0, [geometry.num_blocks - 1] * -(-num_tokens // geometry.block_size))
