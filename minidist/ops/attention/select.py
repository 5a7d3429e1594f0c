"""Chooses the attention back end for a device."""

import torch

from minidist.ops import tuned
from minidist.ops.attention.cpu import CpuAttention
from minidist.ops.attention.cuda import FlashAttention, PaddedAttention
from minidist.ops.attention.plain import PagedAttention


def pick_attention(device: torch.device, dtype: torch.dtype, head_dim: int, fp8_cache: bool) -> type[PagedAttention]:
    if not tuned():
        return PagedAttention
    if device.type == "cpu":
        return PaddedAttention if fp8_cache or dtype == torch.float16 else CpuAttention
    has_flash = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8
    suits_flash = dtype != torch.float32 and head_dim % 8 == 0 and head_dim <= 256
    return FlashAttention if has_flash and suits_flash else PaddedAttention
