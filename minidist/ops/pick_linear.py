"""Chooses the fastest layer for a weight, among those that agree with their reference on this machine."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from minidist.ops import quantized_cuda
from minidist.ops.int4_cpu import Int4Linear, KleidiInt4Linear
from minidist.ops.int8_cpu import FbgemmInt8Linear, OnednnInt8Linear, WideningInt8Linear
from minidist.ops.linear import Linear
from minidist.ops.packed import HAS_FBGEMM, HAS_VNNI, LIKE_ZEN_4, ON_X86, HalfLinear, PackedLinear, fits_half
from minidist.ops.probe import agrees
from minidist.ops.quantized import QuantizedLinear, TunedLinear, WideningInt4Linear
from minidist.ops.weight import Weight, quantize
from minidist.platform import tuned
from minidist.platform.devices import cpu_has


def make_linear(weight: Weight, dtype: torch.dtype, exact: bool = False) -> Linear:
    """A layer for inputs of `dtype`. With `exact`, none that rounds its inputs or rounds its weight again."""
    device = weight.data.device
    if weight.scale is None:
        if keeps_16_bits(device, dtype):
            if HAS_FBGEMM and works(HalfLinear, device, dtype):
                if fits_half(weight.data):
                    return HalfLinear(weight)
            elif weight.data.itemsize == 2:
                return QuantizedLinear(weight)  # It widens a slab at a time, and so needs no more memory.
        kind = PackedLinear if _packs(device, dtype) else Linear
        return kind(weight._replace(data=weight.data.to(dtype)))
    if tuned() and not exact:
        for layer in tuned_layers(device):
            if layer.takes(weight) and works(layer, device, dtype):
                return layer(quantize(weight, "int8") if layer.format == "int8" else weight)
    return QuantizedLinear(weight)


def keeps_16_bits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a matrix that was saved in 16 bits can stay so, although the model runs in `dtype`."""
    return tuned() and device.type == "cpu" and dtype == torch.float32


def tokens_per_read(device: torch.device, dtype: torch.dtype, bits: int) -> int:
    """A step takes as long as reading weights of so many `bits`, and then as long again for every so many tokens.

    It is a constant and not a timing, so that a request drafts the same tokens in every run.
    """
    if device.type != "cpu":
        return 128
    if bits >= 16:
        in_bf16 = dtype == torch.bfloat16 and _packs(device, dtype)
        return (PackedLinear if in_bf16 else Linear).tokens_per_read
    layers = (layer for layer in tuned_layers(device) if tuned() and layer.format == f"int{bits}")
    return next((layer for layer in layers if works(layer, device, dtype)), QuantizedLinear).tokens_per_read


def tuned_layers(device: torch.device) -> list[type[TunedLinear]]:
    """Those that this device should be able to run, the fastest first. Only if one of them fails is that logged."""
    offered: dict[type[TunedLinear], bool]
    if device.type == "cpu":
        beats_fbgemm = HAS_VNNI and not LIKE_ZEN_4  # There it gains as much on a prompt as it loses on every decode.
        offered = {
            OnednnInt8Linear: ON_X86 and (beats_fbgemm or not HAS_FBGEMM),
            FbgemmInt8Linear: HAS_FBGEMM,
            WideningInt8Linear: True,
            KleidiInt4Linear: torch.backends.kleidiai.is_available() and cpu_has("dot"),
            Int4Linear: True,
        }
    else:
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        offered = {
            quantized_cuda.CudaFp8Linear: capability >= (8, 9),
            quantized_cuda.CudaInt8Linear: device.type == "cuda",
            quantized_cuda.CudaInt4Linear: capability >= (8, 0),
            WideningInt4Linear: True,
        }
    return [layer for layer, runs in offered.items() if runs]


def _packs(device: torch.device, dtype: torch.dtype) -> bool:
    return tuned() and device.type == "cpu" and ON_X86 and works(PackedLinear, device, dtype)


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
            plain = [weight._replace(scale=random(80, n).float() / 8, zero=None, rotation=0) for n in (2, 8)]
            cases += [(other, x) for other in plain if kind.takes(other)]

    def run(layer: type[Linear]) -> Tensor:
        return torch.cat([layer(weight)(x[:rows]) for weight, x in cases for rows in (1, 70)])

    return agrees(kind.__name__, lambda: run(kind), lambda: run(reference), tolerance)


works: Callable[..., bool] = cache(_works)  # mypy does not see that a class can be hashed.
