"""Linear layers for x86 CPUs. The weight is laid out once, in the order in which a kernel reads it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.ops.linear import Linear
from minidist.ops.weight import Weight
from minidist.platform.devices import cpu_has

# On AMD's Zen 4, oneDNN reads a weight slowly: one row takes longer than six do. On Zen 5, which also has AVX-VNNI, one
# row already runs at the speed of memory, and padding only costs time.
LIKE_ZEN_4 = cpu_has("avx512_bf16") and not cpu_has("avx_vnni")
LEAST_ROWS = 6 if LIKE_ZEN_4 else 0
HAS_VNNI = any(map(cpu_has, ("avx512_vnni", "avx_vnni", "amx_int8")))  # It multiplies bytes in one instruction.
ON_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
HAS_FBGEMM = ON_X86 and "fbgemm" in torch.backends.quantized.supported_engines  # torch for Windows has only oneDNN.


def bare(op: Any) -> Callable[..., Tensor]:
    """One of `torch.ops`, without the search of its arguments for overrides, which takes 20 us for a packed weight."""
    return partial(torch._C._dispatch_call_boxed, op.default._handle)


class PackedLinear(Linear):
    """oneDNN's kernel, in the weight's own type."""

    copied = True
    tokens_per_read = 16 if LIKE_ZEN_4 else 28  # In bf16.

    def __init__(self, weight: Weight) -> None:
        self._packed, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight.data), weight.bias
        self._kernel = bare(torch.ops.mkldnn._linear_pointwise)
        self._least_rows = LEAST_ROWS if weight.data.dtype == torch.bfloat16 else 0
        self.nbytes = weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows < self._least_rows:
            return self(F.pad(x, (0, 0, 0, self._least_rows - rows)))[:rows]
        return self._kernel(x, self._packed, self._bias, "none", (), None)


class HalfLinear(Linear):
    """For a 16-bit checkpoint that runs in float32. FBGEMM widens the weight as it reads it: half the bytes.

    Packing a large matrix is slow. In slabs it would be quicker, but then every step would pay for the extra calls.
    """

    copied = True

    def __init__(self, weight: Weight) -> None:
        # Packing wants float32. NumPy asks for huge pages, which makes this passing copy several times as fast.
        wide = torch.from_numpy(np.empty(weight.data.shape, np.float32)).copy_(weight.data)
        self._packed = torch.ops.quantized.linear_prepack_fp16(wide, weight.bias)
        self._kernel = bare(torch.ops.quantized.linear_dynamic_fp16)
        self.nbytes = weight.nbytes - weight.data.nbytes + wide.nbytes // 2

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernel(x, self._packed)


def fits_half(data: Tensor) -> bool:
    """Whether these are the numbers of a 16-bit checkpoint, and float16 holds them.

    To be near such numbers is not enough: a trainer's step can be a millionth of a weight, and must not be lost.
    """
    low, high = data.aminmax()
    peak = max(-low.item(), high.item())
    # float16 holds every bfloat16 from 2^-17 up to its own limit, and moves a smaller one by at most 2^-25.
    if 2**-5 <= peak <= torch.finfo(torch.float16).max and _holds(torch.bfloat16, data):
        return True
    return _holds(torch.float16, data)


def _holds(dtype: torch.dtype, data: Tensor) -> bool:
    return data.dtype == dtype or all(torch.equal(rows.to(dtype).to(data.dtype), rows) for rows in data.split(256))
