"""A reader for each format of quantized matrix. All end in the one weight of `minidist.ops.weight`.

Format               Numbers                      Scales                    Zeros
8 bits, unpacked     weight [out, in]             weight_scale(_inv)        weight_zero_point, if any
compressed-tensors   weight_packed [out, in/8]    weight_scale [out, g]     weight_zero_point [out/8, g], if any
GPTQ                 qweight [in/8, out]          scales [g, out]           qzeros [g, out/8], less 1
AWQ                  qweight [in, out/8]          scales [g, out]           qzeros [g, out/8]

g counts a row's groups. A dimension with /8 is packed: an int32 holds eight 4-bit numbers, or four of 8 bits.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json
from minidist.model.loading.checkpoint import Checkpoint
from minidist.model.loading.quantization_config import block_sizes, gptq_format, needs_zeros
from minidist.ops.weight import Weight, from_groups

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in an AWQ word each of its eight outputs lies.


@dataclass
class QuantizedMatrix:
    """One [out, in] matrix of a checkpoint, and the part of it that this rank wants."""

    checkpoint: Checkpoint
    config: Json
    shape: tuple[int, int]
    rows: slice
    columns: slice

    def unpacked(self, key: str, numbers: Tensor) -> Weight:
        """`numbers` is our part of the tensor `key`, in int8 or fp8."""
        inverse = key + "_scale_inv"  # Despite its name, it is multiplied by too.
        name = inverse if inverse in self.checkpoint else key + "_scale"
        scale = self.checkpoint.read(name, None)
        zero = None
        if self._has_zeros(key + "_zero_point"):
            zero = self.checkpoint.read(key + "_zero_point", None).float().to(torch.int8)
        return self._weight(name, numbers, 8, scale, zero, key + "_g_idx")

    def compressed_tensors(self, module: str) -> Weight:
        outputs, inputs = self.shape
        key = f"{module}.weight"
        bits = self._bits(key + "_packed", packed=inputs)
        words = self.checkpoint.read(key + "_packed", (outputs, _words(inputs, bits)), (self.rows,))
        scale = self.checkpoint.read(key + "_scale", None)
        zero = self.checkpoint.read(key + "_zero_point", None) if self._has_zeros(key + "_zero_point") else None
        if zero is not None and zero.dtype == torch.int32:  # Older versions did not pack it.
            zero = _unpack(zero.T, bits).T[:outputs]
        numbers = _unpack(words, bits)[:, :inputs][:, self.columns]
        return self._weight(key + "_scale", numbers, bits, scale, zero, key + "_g_idx")

    def gptq(self, module: str) -> Weight:
        outputs, inputs = self.shape
        bits = self._bits(f"{module}.qzeros", packed=outputs)
        words = self.checkpoint.read(f"{module}.qweight", (_words(inputs, bits), outputs), (slice(None), self.rows))
        scale = self.checkpoint.read(f"{module}.scales", None).T
        less = 1 if gptq_format(self.config) == "gptq" else 0  # Version 2 stores the zeros themselves.
        zero = _unpack(self.checkpoint.read(f"{module}.qzeros", None), bits, add=less).T[:outputs]
        # A symmetric grid's zero is its middle. Some tools store it as the other version of the format would.
        if self.config.get("sym") and zero.min() == zero.max() and zero.abs().max() == 1:
            zero = torch.zeros_like(zero)
        numbers = _unpack(words.T, bits)[:, :inputs][:, self.columns]
        return self._weight(f"{module}.scales", numbers, bits, scale, zero, f"{module}.g_idx")

    def awq(self, module: str) -> Weight:
        def unpack(words: Tensor) -> Tensor:
            return _unpack(words, 4).view(len(words), -1, 8)[..., AWQ_ORDER].flatten(1).T

        outputs, inputs = self.shape
        words = self.checkpoint.read(f"{module}.qweight", (inputs, outputs // 8), (self.columns,))
        scale = self.checkpoint.read(f"{module}.scales", None).T
        zero = unpack(self.checkpoint.read(f"{module}.qzeros", None))
        return self._weight(f"{module}.scales", unpack(words)[self.rows], 4, scale, zero, f"{module}.g_idx")

    def _weight(self, name: str, numbers: Tensor, bits: int, scale: Tensor, zero: Tensor | None, g_idx: str) -> Weight:
        """`numbers` is our part. `scale` and `zero` are whole, with an entry for each block of the matrix."""
        if scale.ndim > 2 or not scale.is_floating_point() or (zero is not None and zero.numel() != scale.numel()):
            raise self._misfit(name, scale.shape)
        scale = scale.float().view(-1, 1) if scale.ndim < 2 else scale.float()
        block_of_row = self._blocks(name, scale, axis=0)[self.rows]
        zero = None if zero is None else zero.reshape(scale.shape)[block_of_row]
        group_of = self._groups(name, scale, g_idx)[self.columns]
        return from_groups(
            numbers.clone(memory_format=torch.contiguous_format), bits, scale[block_of_row], zero, group_of
        )

    def _groups(self, name: str, scale: Tensor, g_idx: str) -> Tensor:
        """Each input's group. With act-order, the checkpoint lists them."""
        if g_idx not in self.checkpoint and not (self.config.get("desc_act") and scale.shape[1] > 1):
            return self._blocks(name, scale, axis=1)
        groups = self.checkpoint.read(g_idx, self.shape[1:]).long()
        if (groups == -1).all():  # compressed-tensors' mark for a list that was never filled.
            return self._blocks(name, scale, axis=1)
        if groups.min() < 0 or groups.max() >= scale.shape[1]:
            message = f"The tensor {g_idx} names groups beyond the {scale.shape[1]} that {name} has. Fetch them again."
            raise InvalidArgument(message, "model")
        return groups

    def _blocks(self, name: str, scale: Tensor, axis: int) -> Tensor:
        """The block of each row or column. The last block may be short, so the shapes alone do not give their size."""
        total, count = self.shape[axis], scale.shape[axis]
        always_known = (total, 1) if axis == 0 else (total,)  # A scale for the tensor, or for each row.
        for size in (*block_sizes(self.config, axis), *always_known):
            if math.ceil(total / size) == count:
                return torch.arange(total) // size
        raise self._misfit(name, scale.shape)

    def _bits(self, name: str, packed: int) -> int:
        """From the width of a tensor that packs `packed` numbers a row, since one module's may differ from the next."""
        shape = self.checkpoint.read(name, None, (slice(0, 1),)).shape
        for bits in (4, 8):
            if shape[-1] == _words(packed, bits):
                return bits
        message = f"The tensor {name} has {shape[-1]} words a row, which do not hold {packed} numbers of 4 or 8 bits."
        raise InvalidArgument(f"{message} No other width works, and config.json must be of the same model.", "model")

    def _has_zeros(self, name: str) -> bool:
        return name in self.checkpoint or needs_zeros(self.config)

    def _misfit(self, name: str, shape: torch.Size) -> InvalidArgument:
        return InvalidArgument(
            f"The scales in {name}, {list(shape)}, or their zeros, do not fit a matrix of {list(self.shape)} and "
            "the groups or blocks in quantization_config. The weights and config.json are not of the same model.",
            "model",
        )


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _unpack(words: Tensor, bits: int, add: int = 0) -> Tensor:
    """[rows, words] of int32, lowest bits first, to [rows, numbers] of int8. Each was stored plus half its range."""
    numbers = words.contiguous().flatten().view(torch.uint8)
    if bits == 4:
        numbers = torch.stack([numbers, numbers >> 4], dim=-1)
    result: Tensor = ((numbers + add & 2**bits - 1) - 2 ** (bits - 1)).view(torch.int8).view(len(words), -1)
    return result
