"""Linear layers, x @ weight.T + bias, and the activations between them. `pick_linear` chooses a faster version."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.ops.weight import Weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


def activate(x: Tensor, name: str, gated: bool) -> Tensor:
    if not gated:
        return ACTIVATIONS[name](x)
    gate, up = x.chunk(2, dim=-1)
    return ACTIVATIONS[name](gate).mul_(up)


class Linear:
    copied = False  # Whether the layer keeps a copy of its weight, in a layout of its own.
    tokens_per_read = 8  # On a CPU, the arithmetic for so many tokens takes as long as reading the weight.

    def __init__(self, weight: Weight) -> None:
        self.weight, self.nbytes = weight, weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.data, self.weight.bias)


class Embedding:
    """Looks up rows of a table, which may be narrower than `dtype`."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self.weight, self.dtype, self.nbytes = weight, dtype, weight.nbytes

    def __call__(self, rows: Tensor) -> Tensor:
        return self.weight.data[rows].to(self.dtype)
