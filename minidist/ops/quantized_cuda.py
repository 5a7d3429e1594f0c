"""Quantized layers for GPUs. The weight is read once, in its own few bits, and nothing waits for the device."""

import torch
from torch import Tensor

from minidist.ops.quantized import TunedLinear, pad_rows, scales_and_offsets
from minidist.ops.weight import FP8, FP8_MAX, Weight, from_nibbles, largest


class CudaFp8Linear(TunedLinear):
    """From compute capability 8.9. Each row of activations is rounded to fp8 too, at a scale of its own."""

    format = "fp8"

    @classmethod
    def takes(cls, weight: Weight) -> bool:
        by_row = weight.scale is not None and weight.scale.shape[1] == 1
        in_tiles = all(size % 16 == 0 for size in weight.data.shape)
        return weight.data.dtype == FP8 and by_row and in_tiles

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        super().keep(weight)
        self._scale = weight.scale.view(1, -1)

    def multiply(self, x: Tensor) -> Tensor:
        steps = largest(x) / FP8_MAX
        rounded = (x / steps).to(FP8)
        return torch._scaled_mm(rounded, self.weight.data.T, steps, self._scale, out_dtype=torch.bfloat16)


class CudaInt8Linear(TunedLinear):
    """Integer products. Each row of activations is rounded to 8 bits, at a scale of its own."""

    format = "int8"

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        self._data, self._scale = pad_rows(weight.data, 8), weight.scale.flatten()
        self.copied = self._data is not weight.data
        self.nbytes += self._data.nbytes + self._scale.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        steps = largest(x) / 127
        rounded = x.div_(steps).round_().to(torch.int8)  # The rotation made x our own.
        sums = torch._int_mm(pad_rows(rounded, 32), self._data.T)  # It refuses 16 rows or fewer.
        sums = sums[: len(x), : len(self._scale)]
        y = x.new_empty(sums.shape, dtype=torch.bfloat16)  # Before its scale, it can overflow float16.
        return torch.mul(sums, steps, out=y).mul_(self._scale)


class CudaInt4Linear(TunedLinear):
    """From compute capability 8.0. The kernel widens the weight to bf16 in registers."""

    format, input_dtype, copied = "int4", torch.bfloat16, True

    def keep(self, weight: Weight) -> None:
        numbers = pad_rows(from_nibbles(weight.data).add_(8).view(torch.uint8), 8)
        tiles = next(count for count in (8, 4, 2) if weight.columns % (16 * count) == 0)  # Of 16 columns, read at once.
        self._packed = torch._convert_weight_to_int4pack(numbers[:, 0::2] << 4 | numbers[:, 1::2], tiles)
        self._scales = scales_and_offsets(weight, 8)
        self._group_size, self._outputs = weight.columns // len(self._scales), len(weight.data)
        self.nbytes += self._packed.nbytes + self._scales.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm(x.contiguous(), self._packed, self._group_size, self._scales)
        return y[:, : self._outputs].contiguous()
