"""8-bit weights: each row is stored as small numbers and one scale."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.ops import tuned
from minidist.ops.hardware import cpu_has
from minidist.ops.linear import Linear, Weight, full_width_linear

FORMATS = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}  # The type, and its largest value.
SLAB = 4096  # Rows widened at a time, so that no wide copy of a large matrix ever exists.


def quantize(weight: Weight, name: str) -> Weight:
    dtype, largest = FORMATS[name]
    if weight.data.dtype == dtype:
        return weight
    data = torch.empty_like(weight.data, dtype=dtype)
    scale = torch.empty(len(data), device=data.device)
    for start in range(0, len(data), SLAB):
        rows = slice(start, start + SLAB)
        wide = weight.data[rows].float()
        scale[rows] = wide.abs().amax(1).clamp_min(1e-12) / largest
        wide = wide / scale[rows, None]
        data[rows] = wide.round() if dtype == torch.int8 else wide.clamp(-largest, largest)
    return Weight(data, scale if weight.scale is None else scale * weight.scale, weight.bias)


def widen(weight: Weight, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    """Some rows of a weight, as ordinary numbers. With token ids as rows, this is an embedding lookup."""
    if weight.scale is None:
        return weight.data[rows]
    return (weight.data[rows].float() * weight.scale[rows, None]).to(dtype)


class QuantizedLinear(Linear):
    """The plain twin: widen, then multiply. It saves memory, not time."""

    def __call__(self, x: Tensor) -> Tensor:
        slabs = [slice(start, start + SLAB) for start in range(0, len(self.weight.data), SLAB)]
        y = torch.cat([F.linear(x, widen(self.weight, rows, x.dtype)) for rows in slabs], dim=1)
        return y if self.weight.bias is None else y.add_(self.weight.bias)


class Int8Linear(Linear):
    """For x86 CPUs with 8-bit dot products. Both paths read the same plain int8 matrix."""

    FEW_ROWS = 4
    ROWS_AT_ONCE = 256  # So that the 32-bit intermediates stay in the processor's cache.

    def __init__(self, weight: Weight, dtype: torch.dtype, has_outliers: bool) -> None:
        super().__init__(weight)
        assert weight.scale is not None
        self._scale, self._narrow_scale = weight.scale, weight.scale.to(dtype)
        self._has_outliers = has_outliers

    def __call__(self, x: Tensor) -> Tensor:
        # A few rows are bound by memory: widen the weights in registers. More are bound by arithmetic: narrow x.
        if x.shape[0] <= self.FEW_ROWS:
            y = torch._weight_int8pack_mm(x, self.weight.data, self._narrow_scale)
        else:
            y = x.new_empty(len(x), len(self._scale))
            for start in range(0, len(x), self.ROWS_AT_ONCE):
                rows = slice(start, start + self.ROWS_AT_ONCE)
                y[rows] = self._integer_product(x[rows])
        return y if self.weight.bias is None else y.add_(self.weight.bias)

    def _integer_product(self, x: Tensor) -> Tensor:
        unit = x.abs().amax(1, keepdim=True).float().clamp_min_(1e-12).div_(127)
        exact = x / unit
        levels = exact.round()
        if self._has_outliers:
            # One huge channel leaves the others almost no levels. A second set of rows carries what rounding lost.
            levels = torch.cat([levels, exact.sub_(levels).mul_(254).round_()])
        y = torch._int_mm(levels.to(torch.int8), self.weight.data.T).float()
        if self._has_outliers:
            y = y[: len(x)].add_(y[len(x) :], alpha=1 / 254)
        return y.mul_(unit).mul_(self._scale)


@cache
def has_int8_kernels() -> bool:
    """Without VNNI the integer product is slow or saturates. The ops are private, so check them against the twin."""
    weight = quantize(Weight(torch.linspace(-1, 1, 2048).view(32, 64)), "int8")
    x = torch.linspace(-1, 2, 512).view(8, 64).bfloat16()
    try:
        fast, plain = Int8Linear(weight, x.dtype, has_outliers=True), QuantizedLinear(weight)
        return cpu_has("vnni") and all(torch.allclose(fast(r), plain(r), rtol=0.05, atol=0.1) for r in (x[:1], x))
    except (AttributeError, RuntimeError):
        return False


def make_linear(weight: Weight, dtype: torch.dtype, has_outliers: bool = False) -> Linear:
    """The fastest layer for this weight on this machine, for inputs of `dtype`."""
    if weight.scale is None:
        return full_width_linear(weight)
    suits = weight.data.is_cpu and weight.data.dtype == torch.int8 and weight.data.shape[1] % 16 == 0
    if tuned() and suits and dtype == torch.bfloat16 and has_int8_kernels():
        return Int8Linear(weight, dtype, has_outliers)
    return QuantizedLinear(weight)
