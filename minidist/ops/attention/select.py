"""Chooses the attention back end: the fastest that suits the device and the model, and agrees with the reference."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from minidist.ops.attention.cpu import CpuAttention
from minidist.ops.attention.flash import PAGE_SIZE, FlashAttention, PagedFlashAttention, kernel_takes_tables
from minidist.ops.attention.padded import PaddedAttention
from minidist.ops.attention.reference import Geometry, PagedAttention, Span
from minidist.ops.probe import agrees
from minidist.platform import tuned

# The length that the probe's sequences reach. On a GPU, torch changes its kernel for more than about a thousand keys.
PROBE_TOKENS, PROBE_TOKENS_ON_GPU = PAGE_SIZE + 3, 4 * PAGE_SIZE + 3


def pick_attention(geometry: Geometry, cache_dtype: torch.dtype) -> type[PagedAttention]:
    size = min(geometry.block_size, PAGE_SIZE)
    small = replace(geometry, block_size=size, num_blocks=2 * ((_probe_tokens(geometry) + 64) // size + 1))
    for kind in _candidates(geometry, cache_dtype) if tuned() else ():
        if geometry.settings <= set(kind.implements) and works(kind, small, cache_dtype):
            return kind
    return PagedAttention


def default_block_size(geometry: Geometry, cache_dtype: torch.dtype) -> int:
    """Small blocks waste less and share more of a prefix. Only a kernel's needs make them larger."""
    if geometry.device.type == "cpu":
        return 64
    paged = pick_attention(replace(geometry, block_size=PAGE_SIZE), cache_dtype) is PagedFlashAttention
    return PAGE_SIZE if paged else 16


def _candidates(geometry: Geometry, cache_dtype: torch.dtype) -> Iterator[type[PagedAttention]]:
    """Fastest first."""
    readable_in_place = cache_dtype == geometry.dtype
    if geometry.device.type == "cpu":
        if readable_in_place and geometry.dtype != torch.float16:
            yield CpuAttention
    elif geometry.device.type == "cuda" and _suits_flash(geometry):
        if readable_in_place and geometry.block_size % PAGE_SIZE == 0 and kernel_takes_tables():
            yield PagedFlashAttention
        yield FlashAttention
    yield PaddedAttention


def _suits_flash(geometry: Geometry) -> bool:
    built = torch.backends.cuda.is_flash_attention_available()
    card_has_it = built and torch.cuda.get_device_capability(geometry.device) >= (8, 0)
    return card_has_it and geometry.dtype != torch.float32 and geometry.head_dim % 8 == 0 and geometry.head_dim <= 256


def _works(kind: type[PagedAttention], geometry: Geometry, cache_dtype: torch.dtype) -> bool:
    fast, reference = (partial(_probe_steps, each, geometry, cache_dtype) for each in (kind, PagedAttention))
    return agrees(kind.__name__, fast, reference, tolerance=1e-3 if geometry.dtype == torch.float32 else 0.04)


works: Callable[..., bool] = cache(_works)  # mypy does not see that a class can be hashed.


def _probe_tokens(geometry: Geometry) -> int:
    return PROBE_TOKENS if geometry.device.type == "cpu" else PROBE_TOKENS_ON_GPU


def _probe_steps(kind: type[PagedAttention], geometry: Geometry, cache_dtype: torch.dtype) -> Tensor:
    """The outputs of a few steps that take every path of a back end, with this model's heads."""
    blocks = list(reversed(range(geometry.num_blocks)))
    first, second = partial(Span, blocks=blocks[0::2]), partial(Span, blocks=blocks[1::2])
    n = _probe_tokens(geometry)
    steps: list[tuple[list[Span], int | None]]
    steps = [([first(0, 30), second(0, 2)], None), ([second(2, 3)], None), ([first(30, n), second(3, n - 9)], None)]
    for start, window in ((n, None), (n + 26, 5), (n + 26, n - 20)):  # As in serving: prompts, drafts and decodes.
        steps.append(([first(start, start + 20), second(start - 9, start + 11)], window))
        steps.append(([second(start + 11, start + 14), first(start + 20, start + 21)], window))
        steps.append(([first(start + 21, start + 22), second(start + 14, start + 15)], window))
        steps.append(([first(start + 22, start + 26), second(start + 15, start + 17)], window))
    generator = torch.Generator().manual_seed(0)
    layer = torch.zeros(2, geometry.num_blocks, *kind.block_shape(geometry), dtype=cache_dtype, device=geometry.device)
    heads = [geometry.heads, geometry.kv_heads, geometry.kv_heads]
    outputs = []
    for spans, window in steps:
        attention = kind(spans, geometry)
        qkv = torch.randn(attention.first_rows[-1], sum(heads), geometry.head_dim, generator=generator)
        qkv[:, : geometry.heads] *= 2 / (geometry.scale * geometry.head_dim**0.5)  # So that a few keys stand out.
        q, k, v = qkv.to(geometry.device, geometry.dtype).split_with_sizes(heads, 1)
        if len(q) > PAGE_SIZE:  # This step only makes the sequences long.
            attention.store(k, v, layer)
        else:
            outputs.append(attention.attend(q, k, v, layer, window))
    return torch.cat(outputs)
