"""4-bit layers for CPUs."""

import sys

import torch
from torch import Tensor

from minidist.ops.int8_cpu import dtype_for_integers, integer_product, to_bytes
from minidist.ops.packed import HAS_VNNI, ON_X86
from minidist.ops.quantized import TunedLinear, offsets, pad_rows, scales_and_offsets
from minidist.ops.weight import Weight, largest, split_nibbles

# torch's kernel reads the outputs in blocks, column by column, two to a byte.
BLOCK = {"AVX512": 64, "AVX2": 32, "SVE256": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)


class Int4Linear(TunedLinear):
    """torch's kernel widens the weight again for every few rows. So for many rows we unpack it once, a slab at a time.

    On x86, a rotated weight is unpacked to int8 for an integer product. Without the rotation, its inputs could not be
    rounded, and it is unpacked to floats.
    """

    format, copied = "int4", True
    tokens_per_read = 4 if BLOCK == 64 else 2
    FEW_ROWS = 0 if sys.platform == "win32" else 40  # torch for Windows has only a slow, plain kernel.
    MOST_STEPS = 127 if HAS_VNNI else 63.5  # Of a row as int8. AVX2's sums of two products must not overflow.
    SLAB = 1024  # Outputs to unpack at a time.

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        self._outputs, self._group_size = len(weight.data), weight.columns // weight.scale.shape[1]
        self._packed = torch.cat([_pack(pad_rows(rows, BLOCK)) for rows in weight.data.split(self.SLAB)])
        self._scales = scales_and_offsets(weight, BLOCK)
        scale, offset = self._scales.float().unbind(-1)
        self._steps = largest(torch.cat([offset - 8 * scale, offset + 7 * scale]).T).flatten() / self.MOST_STEPS
        self.nbytes += self._packed.nbytes + self._scales.nbytes + self._steps.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        if len(x) <= self.FEW_ROWS:
            inputs = x.bfloat16().contiguous()
            y = torch._weight_int4pack_mm_for_cpu(inputs, self._packed, self._group_size, self._scales)
        elif self._rotation and ON_X86:
            y = self._in_integers(x.to(dtype_for_integers(x)))
        else:
            y = self._in_floats(x if x.dtype == torch.bfloat16 else x.float())
        return y if y.shape[1] == self._outputs else y[:, : self._outputs].contiguous()

    def _in_floats(self, x: Tensor) -> Tensor:
        parts = []
        for rows in self._slabs():
            scale, offset = self._scales[:, rows].movedim(-1, 0).to(x.dtype)
            parts.append(x @ self._unpack(rows, scale, offset))
        return torch.cat(parts, dim=1)

    def _in_integers(self, x: Tensor) -> Tensor:
        input_steps = largest(x).div_(127).type_as(x)
        rounded, parts = to_bytes(x / input_steps), []
        for rows in self._slabs():
            # In 256ths of a step, 16-bit integers hold the numbers, and a shift rounds them.
            steps = self._steps[rows]
            scale, offset = self._scales[:, rows].movedim(-1, 0).float().contiguous().mul_(256 / steps).round_().short()
            weight = self._unpack(rows, scale, offset + 128).bitwise_right_shift_(8).to(torch.int8)
            parts.append(integer_product(rounded, 1.0, weight.to_mkldnn(), steps, x.dtype))
        return torch.cat(parts, dim=1).mul_(input_steps)

    def _slabs(self) -> list[slice]:
        return [slice(start, start + self.SLAB) for start in range(0, len(self._packed), self.SLAB)]

    def _unpack(self, rows: slice, scale: Tensor, offset: Tensor) -> Tensor:
        """number * scale + offset, [columns, rows]. `scale` and `offset` are [groups, rows], and give the type."""
        blocks = self._packed[rows].view(-1, self._columns, BLOCK // 2)
        unit = torch.complex128 if ON_X86 else torch.uint8  # Only a way to move 16 bytes at a time.
        pairs = blocks.view(unit).transpose(0, 1).contiguous().view(torch.uint8)
        numbers = torch.stack([(pairs & 15).view(unit), (pairs >> 4).view(unit)], dim=2 if ON_X86 else 3)
        wide = numbers.view(torch.int8).view(len(scale), self._group_size, -1).sub_(8).to(scale.dtype)
        return torch.addcmul(offset[:, None].contiguous(), wide, scale[:, None].contiguous(), out=wide).flatten(0, 1)


def _pack(data: Tensor) -> Tensor:
    """What `_convert_weight_to_int4pack_for_cpu` gives, several times as fast.

    For AVX, a byte pairs an output in a block's first half with one in its second. Otherwise it pairs neighbours.
    """
    blocks = split_nibbles(data).unflatten(0, (-1, BLOCK))
    low, high = blocks.chunk(2, dim=1) if ON_X86 else (blocks[:, 0::2], blocks[:, 1::2])
    return torch.add(low, high, alpha=16).mT.reshape(data.shape)


class KleidiInt4Linear(TunedLinear):
    """Arm's integer product, for any number of rows. It rounds each row of activations, so it needs the rotation."""

    format, input_dtype, copied = "int4", torch.float32, True
    tokens_per_read = 4

    @classmethod
    def takes(cls, weight: Weight) -> bool:
        return super().takes(weight) and bool(weight.rotation)

    def keep(self, weight: Weight) -> None:
        assert weight.scale is not None
        outputs, groups = weight.scale.shape
        self._sizes = weight.columns // groups, weight.columns, outputs
        numbers = split_nibbles(weight.data)
        pairs = numbers[:, 0::2].add(numbers[:, 1::2], alpha=16)
        scale = weight.scale if groups == 1 else weight.scale.bfloat16()  # The type chooses the kernel.
        self._packed = torch._dyn_quant_pack_4bit_weight(pairs, scale, None, *self._sizes)
        self._offsets = offsets(weight).T.contiguous()
        self.nbytes += self._packed.nbytes + self._offsets.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        """The kernel knows no offsets. A group's offset is multiplied by the sum of its inputs."""
        y: Tensor = torch._dyn_quant_matmul_4bit(x, self._packed, *self._sizes)
        return y.addmm_(x.view(len(x), len(self._offsets), -1).sum(-1), self._offsets)
