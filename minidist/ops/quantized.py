"""Layers with a quantized weight: the reference versions, and what the tuned layers for CPUs and GPUs share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.ops.linear import Embedding, Linear
from minidist.ops.weight import NIBBLES, Weight, dequantize, rotate, slabs, split_nibbles, spread, widen


class QuantizedEmbedding(Embedding):
    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        super().__init__(weight._replace(places=_places_on_device(weight)), dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        return widen(self.weight, rows, self.dtype)


class QuantizedLinear(Linear):
    """The reference version: widen, then multiply. It saves memory, not time."""

    input_dtype: torch.dtype | None = None  # What `multiply` needs, if not the model's type.

    def __init__(self, weight: Weight) -> None:
        self._places, self._columns, self._rotation = _places_on_device(weight), weight.columns, weight.rotation
        self._bias, self._outlier_inputs, self._outliers = weight.bias, weight.outlier_inputs, None
        if weight.outliers is not None and weight.outlier_inputs is not None:
            self._outliers = weight.outliers.T.to(self.input_dtype or weight.outliers.dtype).contiguous()
            self._mask = self._outliers.new_ones(weight.inputs).index_fill_(0, weight.outlier_inputs, 0)
        self.nbytes = sum(part.nbytes for part in (self._places, self._bias, self._outliers) if part is not None)
        self.keep(Weight(weight.data, weight.scale, zero=weight.zero))

    def __call__(self, x: Tensor) -> Tensor:
        inputs = x.to(self.working_dtype(x))
        if self._outliers is None or self._outlier_inputs is None:
            y = self._lay_out_and_multiply(inputs)
        else:
            y = self._lay_out_and_multiply(inputs * self._mask.type_as(inputs))
            y.addmm_(inputs.index_select(1, self._outlier_inputs), self._outliers.type_as(y))
        return (y if self._bias is None else y.add_(self._bias)).type_as(x)

    def working_dtype(self, x: Tensor) -> torch.dtype:
        return self.input_dtype or x.dtype

    def _lay_out_and_multiply(self, x: Tensor) -> Tensor:
        if self._places is not None:
            x = spread(x, self._places, self._columns)
        return self.multiply(rotate(x, self._rotation)).type_as(x)

    def keep(self, weight: Weight) -> None:
        """Store what `multiply` needs, and count it in `nbytes`."""
        self.weight = weight
        self.nbytes += weight.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        """x: [T, columns], laid out as the weight is. Returns [T, out]."""
        return torch.cat([F.linear(x, dequantize(self.weight, rows, x.dtype)) for rows in slabs(self.weight)], dim=1)


class TunedLinear(QuantizedLinear):
    """A layer that hands its small numbers straight to one of torch's kernels."""

    format: str  # The name under which `quantize` makes a weight that it takes.

    @classmethod
    def takes(cls, weight: Weight) -> bool:
        """An int8 layer takes any 8-bit weight, once that has been rounded again."""
        return (weight.data.dtype == NIBBLES) == (cls.format == "int4")


class WideningInt4Linear(TunedLinear):
    """For an accelerator with no 4-bit kernel. One op converts, scales and shifts, which the reference does in four."""

    format = "int4"

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        self.weight, self._scale = weight._replace(zero=None), weight.scale[..., None]
        self._offset = (offsets(weight) - 8 * weight.scale)[..., None]
        self.nbytes += self.weight.nbytes + self._offset.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        return torch.cat([F.linear(x, self._widen(rows, x.dtype)) for rows in slabs(self.weight)], dim=1)

    def _widen(self, rows: slice, dtype: torch.dtype) -> Tensor:
        numbers = split_nibbles(self.weight.data[rows]).unflatten(1, (self._scale.shape[1], -1))
        wide = torch.empty_like(numbers, dtype=dtype)
        return torch.addcmul(self._offset[rows], numbers, self._scale[rows], out=wide).flatten(1)


def pad_rows(x: Tensor, multiple: int) -> Tensor:
    """With rows of zeros, for a kernel that works in tiles."""
    missing = -len(x) % multiple
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x


def offsets(weight: Weight) -> Tensor:
    """[out, groups]. The 4-bit kernels compute number * scale + offset."""
    assert weight.scale is not None
    return torch.zeros_like(weight.scale) if weight.zero is None else -weight.scale * weight.zero


def scales_and_offsets(weight: Weight, multiple: int) -> Tensor:
    """[groups, out, 2], as torch's 4-bit kernels want them."""
    assert weight.scale is not None
    pairs = torch.stack([weight.scale, offsets(weight)], dim=-1).bfloat16()
    return pad_rows(pairs, multiple).transpose(0, 1).contiguous()


def _places_on_device(weight: Weight) -> Tensor | None:
    return None if weight.places is None else weight.places.to(weight.data.device)
