"""8-bit layers for CPUs. A decode reads half the bytes, and a batch gets integer products, which are twice as fast.

Each row of activations is rounded at a scale of its own, so the other requests in a step have no say in it.
"""

import threading
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.ops.packed import HAS_FBGEMM, LEAST_ROWS, bare
from minidist.ops.quantized import TunedLinear, pad_rows
from minidist.ops.weight import SMALLEST_PEAK, Weight, hadamard, largest
from minidist.platform.devices import cpu_has

_FILTERS = threading.Lock()  # Layers load on several threads, and those share one list of warning filters.
_NO_ZERO = torch.tensor([0])
FEW_ROWS = 12  # Up to here, bf16 saves less on the small ops than their calls to oneDNN cost.


class IntegerLinear(TunedLinear):
    """What surrounds an integer product, whichever library computes it."""

    format, input_dtype, copied = "int8", torch.float32, True

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        # To rotate a run is to sum the Hadamard matrix's rows, weighted by its inputs. An outlier gets a row of zeros.
        size, inputs = weight.rotation, weight.inputs
        rows = torch.arange(inputs, dtype=torch.int32) % size
        if self._outlier_inputs is not None:
            rows[self._outlier_inputs] = size
        table = F.pad(hadamard(size, torch.float32, weight.data.device), (0, 0, 0, 1))
        starts = torch.arange(0, inputs, size, dtype=torch.int32)
        self._rotate_row = partial(torch.embedding_bag, table, rows, starts, False, 0, False)

    def __call__(self, x: Tensor) -> Tensor:
        """For one row the small ops cost as much as the product, so that case is the same sum in a third as many."""
        if x.shape[0] != 1 or self._outliers is None or self._outlier_inputs is None:
            return super().__call__(x)
        row = x.float()
        rotated = self._rotate_row(row.view(-1))[0].view(1, -1)
        low, high = rotated.aminmax()
        y = self.product(rotated, max(-low.item(), high.item(), SMALLEST_PEAK) / 127)
        y.addmm_(row.index_select(1, self._outlier_inputs), self._outliers)
        return (y if self._bias is None else y.add_(self._bias)).type_as(x)

    def multiply(self, x: Tensor) -> Tensor:
        steps = largest(x).div_(127).type_as(x)
        return self.product(x.div_(steps), 1.0).mul_(steps)  # The rotation made x our own.

    def product(self, x: Tensor, step: float) -> Tensor:
        """Rounds x to multiples of `step`, and multiplies it by the weight. It may change x."""
        raise NotImplementedError


class OnednnInt8Linear(IntegerLinear):
    """For CPUs that multiply bytes in one instruction (VNNI or AMX), and for x86 without FBGEMM."""

    tokens_per_read = 24
    LEAST_WEIGHTS = 2**22  # A call costs 40 us more than FBGEMM's, which would slow a smaller matrix's decode.

    @classmethod
    def takes(cls, weight: Weight) -> bool:
        return super().takes(weight) and (weight.data.numel() >= cls.LEAST_WEIGHTS or not HAS_FBGEMM)

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        self._packed = torch.ops.onednn.qlinear_prepack(weight.data, [16, weight.columns])  # For about 16 rows.
        self._scale = weight.scale.flatten()
        self.nbytes += weight.nbytes

    def working_dtype(self, x: Tensor) -> torch.dtype:
        return dtype_for_integers(x)

    def product(self, x: Tensor, step: float) -> Tensor:
        rows, rounded = len(x), to_bytes(x if step == 1 else x.div_(step))
        if rows < LEAST_ROWS:
            rounded = pad_rows(rounded, LEAST_ROWS)
        return integer_product(rounded, step, self._packed, self._scale, x.dtype)[:rows]


class FbgemmInt8Linear(IntegerLinear):
    """For the other x86 CPUs, where oneDNN is slow for a decode, and for small matrices."""

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        scale = weight.scale.flatten().double()
        with _FILTERS, warnings.catch_warnings(action="ignore"):  # These tensors are deprecated.
            tagged = torch._make_per_channel_quantized_tensor(weight.data, scale, torch.zeros_like(scale).long(), 0)
        self._packed = torch.ops.quantized.linear_prepack(tagged, None)
        # Unlike `linear_dynamic`, this op is told its scale, and does not take one from the whole batch.
        self._kernel = bare(torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32)
        self.nbytes += weight.nbytes

    def product(self, x: Tensor, step: float) -> Tensor:
        return self._kernel(x, step, 128, self._packed)


class WideningInt8Linear(TunedLinear):
    """Where integer products are missing, as on ARM. The kernel widens the weight in registers, to bf16."""

    format = "int8"
    tokens_per_read = 4
    FEW_ROWS = 12  # Beyond these, widening the weight once for all rows is cheaper.

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        super().keep(weight)
        self._scale = weight.scale.flatten().bfloat16()

    def multiply(self, x: Tensor) -> Tensor:
        if len(x) > self.FEW_ROWS:
            return super().multiply(x)
        return torch._weight_int8pack_mm(x.bfloat16(), self.weight.data, self._scale)


def dtype_for_integers(x: Tensor) -> torch.dtype:
    """For the ops around oneDNN's product: a model's bf16 where the CPU computes in it, and otherwise float32."""
    pays = x.dtype == torch.bfloat16 and len(x) > FEW_ROWS and cpu_has("avx512_bf16")
    return torch.bfloat16 if pays else torch.float32


def to_bytes(x: Tensor) -> Tensor:
    """Rounds x in place, and gives each number plus 128. For signed bytes, oneDNN has only a slow reference kernel."""
    x.round_().clamp_max_(127)  # In bf16, a row's peak can come out as 127.5 steps.
    return x.to(torch.int8).view(torch.uint8).add_(128)  # Converting straight to uint8 is not vectorized.


def integer_product(x: Tensor, step: float, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """x: [T, in], from `to_bytes`. weight: [in, out], int8 in one of oneDNN's layouts. scale: [out]."""
    kernel = bare(torch.ops.onednn.qlinear_pointwise)
    return kernel(x, step, 128, weight, scale, _NO_ZERO, None, 1.0, 0, dtype, "none", [], "")
