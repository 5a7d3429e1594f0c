"""Linear layers: activation(x @ weight.T + bias) * times + add, so that a back end can fuse the whole line."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.ops import tuned

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class Weight(NamedTuple):
    data: Tensor  # [out, in], in the model's dtype or in 8 bits
    scale: Tensor | None = None  # [out] float32: what each 8-bit row is multiplied by
    bias: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


class Linear:
    """The plain twin."""

    def __init__(self, weight: Weight) -> None:
        self.weight = weight

    def __call__(
        self, x: Tensor, activation: str | None = None, times: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        y = self.product(x)
        if activation:
            y = ACTIVATIONS[activation](y)
        if times is not None:
            y *= times
        if add is not None:
            y += add
        return y

    def product(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.data, self.weight.bias)


class PackedLinear(Linear):
    """For x86 CPUs. The weight is laid out once in the order in which oneDNN's kernel reads it."""

    FUSED = {  # noqa: RUF012
        None: ("none", ""),
        "silu": ("swish", ""),
        "relu": ("relu", ""),
        "gelu": ("gelu", "none"),
        "gelu_new": ("gelu", "tanh"),
        "gelu_pytorch_tanh": ("gelu", "tanh"),
    }

    def __init__(self, weight: Weight) -> None:
        self._packed, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight.data, 32), weight.bias
        self._unary = torch.ops.mkldnn._linear_pointwise.default
        self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def __call__(
        self, x: Tensor, activation: str | None = None, times: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        """Fuses one of the three extras, which is all that the decoder asks for at a time."""
        y: Tensor
        if times is not None:
            y = self._binary(x, times, self._packed, self._bias, "mul")
        elif add is not None:
            y = self._binary(x, add, self._packed, self._bias, "add")
        else:
            name, algorithm = self.FUSED[activation]
            y = self._unary(x, self._packed, self._bias, name, [], algorithm)
        return y


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """The ops are private, and differ between builds and CPUs: trust them only if they agree with the twin here."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    x, weight = torch.eye(32, dtype=dtype), Weight(torch.linspace(-1, 1, 1024).view(32, 32).to(dtype))
    try:
        return torch.allclose(PackedLinear(weight)(x, add=x), Linear(weight)(x, add=x), atol=0.02)
    except (AttributeError, RuntimeError):
        return False


def full_width_linear(weight: Weight) -> Linear:
    packed = tuned() and weight.data.is_cpu and can_pack(weight.data.dtype)
    return PackedLinear(weight) if packed else Linear(weight)
