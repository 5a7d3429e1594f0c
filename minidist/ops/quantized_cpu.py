"""Quantized layers for CPUs. A decode is bound by memory, so half the bytes take about half the time."""

import threading
import warnings

import torch
from torch import Tensor

from minidist.ops.quantized import TunedLinear, pad_rows, scales_and_offsets
from minidist.ops.weight import SMALLEST_PEAK, Weight, from_nibbles, hadamard, largest

_FILTERS = threading.Lock()  # Layers load on several threads, and those share one list of warning filters.
INT4_BLOCK = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32  # Rows that torch packs together.


class Int8Linear(TunedLinear):
    """Integer products, by FBGEMM on x86. Each row of activations is rounded to 8 bits, at a scale of its own."""

    format, input_dtype, copied = "int8", torch.float32, True

    def __call__(self, x: Tensor) -> Tensor:
        """For one row the small ops cost as much as the product, so that case is the same sum in half as many."""
        if x.shape[0] != 1 or self._places is not None or self._outliers is None or self._outlier_inputs is None:
            return super().__call__(x)
        row = x.float()
        rotated = torch.mm((row * self._mask).view(-1, self._rotation), self._hadamard).view(1, -1)
        low, high = rotated.aminmax()
        peak = max(-low.item(), high.item(), SMALLEST_PEAK)
        y: Tensor = self._kernel(rotated.div_(peak), 1 / 127, 128, self._packed)
        y.addmm_(row.index_select(1, self._outlier_inputs), self._outliers, beta=peak)
        return (y if self._bias is None else y.add_(self._bias)).to(x.dtype)

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        scale = weight.scale.flatten().double()
        with _FILTERS, warnings.catch_warnings(action="ignore"):  # These tensors are deprecated, hence the next layer.
            tagged = torch._make_per_channel_quantized_tensor(weight.data, scale, torch.zeros_like(scale).long(), 0)
        self._packed = torch.ops.quantized.linear_prepack(tagged, None)
        # Unlike `linear_dynamic`, this op is told its scale, and does not take one from the whole batch.
        self._kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default._op
        self.nbytes += weight.nbytes
        self._hadamard = hadamard(self._rotation, torch.float32, weight.data.device)
        self._mask = torch.ones(self._columns)
        if self._outlier_inputs is not None:
            self._mask[self._outlier_inputs] = 0

    def multiply(self, x: Tensor) -> Tensor:
        peaks = largest(x)
        y: Tensor = self._kernel(x.div_(peaks), 1 / 127, 128, self._packed)  # The rotation made x our own.
        return y.mul_(peaks)


class WideningInt8Linear(TunedLinear):
    """Where integer products are missing. The kernel widens the weight in registers, and is fast only in bf16."""

    format = "int8"
    FEW_ROWS = 12  # Beyond these, widening the weight once for all rows is cheaper.

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        super().keep(weight)
        self._scale = weight.scale.flatten().bfloat16()

    def multiply(self, x: Tensor) -> Tensor:
        if len(x) > self.FEW_ROWS:
            return super().multiply(x)
        return torch._weight_int8pack_mm(x.bfloat16(), self.weight.data, self._scale)


class Int4Linear(TunedLinear):
    """The kernel widens the weight in registers, again for every few rows, and takes its input in bf16."""

    format, copied = "int4", True
    tokens_per_read = 4 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2
    FEW_ROWS = 64  # Beyond these, widening the weight once for all rows is cheaper.
    SLAB = 256  # Outputs to widen at a time.

    def keep(self, weight: Weight) -> None:
        numbers = pad_rows(from_nibbles(weight.data).add_(8), INT4_BLOCK)
        packed = [torch._convert_weight_to_int4pack_for_cpu(rows.int(), 1) for rows in numbers.split(self.SLAB)]
        self._packed, self._scales = torch.cat(packed), scales_and_offsets(weight, INT4_BLOCK)
        self._group_size, self._outputs = weight.columns // len(self._scales), len(weight.data)
        self.nbytes += self._packed.nbytes + self._scales.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        if len(x) <= self.FEW_ROWS:
            inputs = x.bfloat16().contiguous()
            y = torch._weight_int4pack_mm_for_cpu(inputs, self._packed, self._group_size, self._scales)
        else:
            x = x if x.dtype == torch.bfloat16 else x.float()
            y = x.new_empty(len(x), len(self._packed))
            for start in range(0, len(self._packed), self.SLAB):
                rows = slice(start, start + self.SLAB)
                torch.mm(x, self._widen(rows, x.dtype), out=y[:, rows])
        return y if y.shape[1] == self._outputs else y[:, : self._outputs].contiguous()

    def _widen(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """[columns, rows]. In a packed block, the low halves of a column's bytes are its first rows."""
        blocks = self._packed[rows].view(-1, self._columns, INT4_BLOCK // 2).transpose(0, 1).contiguous()
        numbers = torch.cat([blocks & 15, blocks >> 4], dim=2).view(len(self._scales), self._group_size, -1)
        scale, offset = self._scales[:, None, rows].movedim(-1, 0).to(dtype).contiguous()
        wide = numbers.view(torch.int8).sub_(8).to(dtype)
        return torch.addcmul(offset, wide, scale, out=wide).flatten(0, 1)


LAYERS: tuple[type[TunedLinear], ...] = (Int8Linear, WideningInt8Linear, Int4Linear)  # The fastest first.
