"""Chooses the fastest layer for a weight, among those that agree with their reference on this machine."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from minidist.ops import quantized_cpu, quantized_cuda
from minidist.ops.linear import Linear
from minidist.ops.packed import HalfLinear, PackedLinear, fits_half
from minidist.ops.probe import agrees
from minidist.ops.quantized import QuantizedLinear, TunedLinear
from minidist.ops.weight import Weight, quantize
from minidist.platform import tuned


def make_linear(weight: Weight, dtype: torch.dtype, exact: bool = False) -> Linear:
    """A layer for inputs of `dtype`. With `exact`, none that rounds its inputs or rounds its weight again."""
    device = weight.data.device
    if weight.scale is None:
        if keeps_16_bits(device, dtype) and fits_half(weight.data):
            return HalfLinear(weight)
        kind = PackedLinear if _packs(PackedLinear, device, dtype) else Linear
        return kind(weight._replace(data=weight.data.to(dtype)))
    if tuned() and not exact:
        for layer in tuned_layers(device):
            if layer.takes(weight) and works(layer, device, dtype):
                return layer(quantize(weight, "int8") if layer.format == "int8" else weight)
    return QuantizedLinear(weight)


def keeps_16_bits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a matrix that was saved in 16 bits can stay so, although the model runs in `dtype`."""
    return dtype == torch.float32 and _packs(HalfLinear, device, dtype)


def tokens_per_read(device: torch.device, dtype: torch.dtype, bits: int) -> int:
    """A step takes as long as reading weights of so many `bits`, and then as long again for every so many tokens.

    It is a constant and not a timing, so that a request drafts the same tokens in every run.
    """
    if device.type != "cpu":
        return 128
    if bits >= 16:
        in_bf16 = dtype == torch.bfloat16 and _packs(PackedLinear, device, dtype)
        return (PackedLinear if in_bf16 else Linear).tokens_per_read
    layers = (layer for layer in tuned_layers(device) if tuned() and layer.format == f"int{bits}")
    return next((layer for layer in layers if works(layer, device, dtype)), QuantizedLinear).tokens_per_read


def tuned_layers(device: torch.device) -> tuple[type[TunedLinear], ...]:
    return quantized_cpu.LAYERS if device.type == "cpu" else quantized_cuda.LAYERS


def _packs(kind: type[Linear], device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return tuned() and on_x86 and works(kind, device, dtype)


def _works(kind: type[Linear], device: torch.device, dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    # A kernel is chosen by the shapes: few rows or many, and each size that a 4-bit checkpoint's groups have.
    cases = [(Weight(random(80, width), None, random(80)), random(70, width)) for width in (96, 192, 256)]
    reference, tolerance = Linear, 0.02
    if issubclass(kind, TunedLinear):
        cases = [(quantize(weight, kind.format), x) for weight, x in cases]
        reference, tolerance = QuantizedLinear, 0.06 if kind.format == "fp8" else 0.03
        if kind.format == "int4":
            weight, x = cases[-1]
            cases += [(weight._replace(scale=random(80, n).float() / 8, zero=None), x) for n in (2, 8)]

    def run(layer: type[Linear]) -> Tensor:
        return torch.cat([layer(weight)(x[:rows]) for weight, x in cases for rows in (1, 70)])

    return agrees(kind.__name__, lambda: run(kind), lambda: run(reference), tolerance)


works: Callable[..., bool] = cache(_works)  # mypy does not see that a class can be hashed.
