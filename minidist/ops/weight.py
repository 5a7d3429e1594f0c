"""One weight for every format: matrix = (small number - zero) * scale, with a scale for each group of a row.

A scale for the tensor, for a row or for a block is the same thing, repeated. So is an ordinary matrix, with no scale.
"""

from functools import cache, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448
SMALLEST_PEAK = 1e-20
NIBBLES = torch.uint8  # Two 4-bit numbers a byte, each plus 8. The low halves are a row's first half.
GROUP_SIZES = (256, 128, 64, 32)  # Those that torch's 4-bit ops take.
INT4_RANGES = (1, 0.94, 0.88)  # Shares of a group's range. A narrower one clips its ends, but rounds the rest finer.


class Weight(NamedTuple):
    data: Tensor  # [out, columns]: ordinary floats, int8, FP8 or NIBBLES
    scale: Tensor | None = None  # [out, groups] float32. The groups are equal runs of columns.
    bias: Tensor | None = None  # [out]
    zero: Tensor | None = None  # [out, groups]. It need not be a whole number.
    places: Tensor | None = None  # [in], on the host: each input's column, if they are reordered or padded
    rotation: int = 0  # Each run of this many columns has been rotated.
    outlier_inputs: Tensor | None = None  # [few]: inputs that bypass `data`
    outliers: Tensor | None = None  # [out, few] bfloat16: their weights

    @property
    def columns(self) -> int:
        return self.data.shape[1] * (2 if self.data.dtype == NIBBLES else 1)

    @property
    def inputs(self) -> int:
        return self.columns if self.places is None else len(self.places)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, Tensor))


def from_groups(numbers: Tensor, bits: int, scale: Tensor, zero: Tensor | None, group_of: Tensor) -> Weight:
    """numbers: [out, in], signed. group_of: [in], the column of `scale` and `zero` that each input uses.

    A group may be scattered (GPTQ's act-order) or cut short (by the edge of the matrix, or of a rank's part of it).
    So each is gathered, and padded to whole runs of one size, which all get its scale.
    """
    used, group_of, counts = group_of.unique(return_inverse=True, return_counts=True)
    if bits == 8 and len(used) == 1:
        return Weight(numbers, scale[:, used], None, None if zero is None else zero[:, used])

    def bits_in_a_row(size: int) -> int:
        return int(_ceil_div(counts, size).sum()) * (size * bits + 32)

    size = min(GROUP_SIZES, key=bits_in_a_row)
    runs = _ceil_div(counts, size)
    padding = runs * size - counts
    place_if_unpadded = group_of.argsort(stable=True).argsort()
    places = place_if_unpadded + (padding.cumsum(0) - padding)[group_of]
    columns = int(runs.sum()) * size
    moved = not torch.equal(places, torch.arange(columns))
    if moved:
        numbers = spread(numbers.view(torch.int8), places, columns).view(numbers.dtype)
    source = used.repeat_interleave(runs)
    data = to_nibbles(numbers) if bits == 4 else numbers
    return Weight(data, scale[:, source], None, None if zero is None else zero[:, source], places if moved else None)


def dequantize(weight: Weight, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    """Some rows as ordinary numbers, [rows, columns]. They are still in their places, and rotated."""
    data = weight.data[rows]
    if weight.scale is None:
        return data.to(dtype, copy=True)
    scale = weight.scale[rows]
    if data.dtype == NIBBLES:
        data = from_nibbles(data)
    elif data.dtype == FP8 and data.is_cpu:
        # A CPU converts these one at a time. Moving the bits into a float16 is eight times as fast, and gives x / 256.
        data = data.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16)
        scale = scale * 256
    groups = data.to(dtype).view(*scale.shape, -1)
    if weight.zero is not None:
        groups -= weight.zero[rows][..., None].to(dtype)
    return groups.mul_(scale[..., None]).flatten(1)


def widen(weight: Weight, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    """Some rows of the matrix that the weight stands for, [rows, in]."""
    wide = rotate(dequantize(weight, rows, dtype), weight.rotation)
    if weight.places is not None:
        wide = wide[:, weight.places]
    if weight.outliers is not None:
        wide[:, weight.outlier_inputs] = weight.outliers[rows].to(dtype)
    return wide


def quantize(weight: Weight, name: str) -> Weight:
    """Round a weight to "int8", "fp8" or "int4", unless it is so already."""
    encode, dtype, sizes = {
        "int8": (_to_int8, torch.int8, (64, 16)),
        "fp8": (_to_fp8, FP8, (16,)),
        "int4": (_to_int4, NIBBLES, (64,)),
    }[name]
    rotated = name != "fp8"  # Integers have no exponent, so they need the rotation and the outliers.
    if weight.data.dtype == dtype and bool(weight.rotation) == rotated:
        return weight
    inputs = weight.inputs
    run = next((size for size in sizes if -inputs % size <= inputs // 16), sizes[-1])  # With little padding.
    padding = -inputs % run
    kept = _outlier_inputs(weight, min(32, inputs // 128) if rotated else 0)

    def convert(rows: slice) -> tuple[Tensor, ...]:
        wide = widen(weight, rows, torch.float32)
        outliers = wide.index_select(1, kept).bfloat16()
        wide.index_fill_(1, kept, 0)
        return outliers, *encode(F.pad(wide, (0, padding)) if padding else wide, run)

    outliers, data, scale, *zero = (torch.cat(parts) for parts in zip(*map(convert, slabs(weight)), strict=True))
    places = torch.arange(inputs) if padding else None
    rounded = Weight(data, scale, weight.bias, zero[0] if zero else None, places, run if rotated else 0)
    return rounded._replace(outlier_inputs=kept, outliers=outliers) if len(kept) else rounded


def _outlier_inputs(weight: Weight, count: int) -> Tensor:
    """The inputs most likely to be huge: thousands of times the others, on a text's first token.

    No text is needed to find them. Such an input feeds a few outputs through huge weights, and the rest hardly at all.
    """
    if not count:
        return torch.empty(0, dtype=torch.int64, device=weight.data.device)
    peaks = squares = torch.zeros(1, device=weight.data.device)
    for rows in slabs(weight):
        squared = widen(weight, rows, torch.float32).square_()
        peaks, squares = torch.maximum(peaks, squared.amax(0)), squares + squared.sum(0)
    return (peaks / squares.clamp_min(1e-30)).topk(count).indices


def _to_int8(wide: Tensor, run: int) -> tuple[Tensor, ...]:
    wide = rotate(wide, run)
    # AVX2 multiplies by activations of up to 255, and adds neighbouring products in 16 bits. If each pair of weights
    # stays within 128, that cannot overflow. It costs half a bit here, where 7-bit activations would cost a whole one.
    pairs = wide[:, 0::2] + wide[:, 1::2]
    scale = torch.maximum(largest(wide), largest(pairs)) / 127
    return wide.div_(scale).round_().to(torch.int8), scale


def _to_fp8(wide: Tensor, run: int) -> tuple[Tensor, ...]:
    scale = largest(wide) / FP8_MAX
    return (wide / scale).to(FP8), scale


def _to_int4(wide: Tensor, run: int) -> tuple[Tensor, ...]:
    """Each group's 16 levels span whichever of a few ranges leaves the least error, and are moved by its mean."""
    groups = rotate(wide, run).view(len(wide), -1, run)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    middle = (low + high) / 2
    step = (high - low).clamp_min_(SMALLEST_PEAK).maximum(middle.abs() / 8) / 15
    groups -= middle

    def tried(share: float) -> Tensor:
        """The error, the scale, and the mean of what the levels leave, in steps."""
        scale = (step * share).bfloat16().float()  # As the kernels keep it.
        steps = groups / scale
        left = steps.sub_(steps.floor().clamp_(-8, 7))
        mean = left.mean(-1, keepdim=True)
        return torch.stack([left.sub_(mean).norm(dim=-1, keepdim=True) * scale, scale, mean])

    _, scale, mean = reduce(lambda best, new: best.where(best[0] <= new[0], new), map(tried, INT4_RANGES))
    levels = groups.div_(scale).floor_().clamp_(-8, 7).to(torch.int8)
    return to_nibbles(levels.flatten(1)), scale.flatten(1), (-mean - middle / scale).flatten(1)


def largest(x: Tensor) -> Tensor:
    """Each row's largest magnitude, [..., 1] in float32. It is never zero, so that it can divide."""
    return x.abs().amax(-1, keepdim=True).float().clamp_min_(SMALLEST_PEAK)


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` columns by a Hadamard matrix, which is its own inverse.

    Done to both a weight and its input, it leaves their product as it was. But one huge channel is spread over its
    whole run, and so no longer sets a scale at which all the others round to nothing.
    """
    return torch.mm(x.reshape(-1, size), hadamard(size, x.dtype, x.device)).view_as(x) if size else x


@cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of a power of 4. Its rows all have the same sum, so inputs that share a sign do not pile up in one channel."""
    matrix = four = 0.5 - torch.eye(4)
    while len(matrix) < size:
        matrix = torch.kron(matrix, four)
    return matrix.to(device, dtype)


def spread(x: Tensor, places: Tensor, columns: int) -> Tensor:
    """[rows, in] to [rows, columns], with zeros for padding."""
    return x.new_zeros(len(x), columns).index_copy_(1, places, x)


def slabs(weight: Weight) -> list[slice]:
    """Rows to widen at a time: no wide copy of a large matrix ever exists, and a CPU keeps the slab in its cache."""
    count = max(1, (2**18 * torch.get_num_threads() if weight.data.is_cpu else 2**25) // weight.columns)
    return [slice(start, start + count) for start in range(0, len(weight.data), count)]


def to_nibbles(numbers: Tensor) -> Tensor:
    low, high = (numbers + 8).view(NIBBLES).chunk(2, dim=1)
    return low | high << 4


def from_nibbles(data: Tensor) -> Tensor:
    return split_nibbles(data).view(torch.int8).sub_(8)


def split_nibbles(data: Tensor) -> Tensor:
    """[rows, bytes] to [rows, 2 * bytes]: the low halves, and then the high ones, from 0 to 15."""
    halves = data.new_empty(len(data), 2, data.shape[1])
    torch.bitwise_and(data, 15, out=halves[:, 0])
    torch.bitwise_right_shift(data, 4, out=halves[:, 1])
    return halves.flatten(1)


def _ceil_div(counts: Tensor, size: int) -> Tensor:
    return (counts + size - 1) // size
