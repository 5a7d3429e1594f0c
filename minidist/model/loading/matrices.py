"""Turns a checkpoint's tensors into weights and layers: sliced for this rank, on its device, and perhaps quantized."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json
from minidist.model.loading.checkpoint import Checkpoint
from minidist.model.loading.formats import QuantizedMatrix
from minidist.model.loading.stored import Index
from minidist.ops.linear import Embedding, Linear
from minidist.ops.pick_linear import keeps_16_bits, make_linear
from minidist.ops.quantized import QuantizedEmbedding
from minidist.ops.weight import FP8, Weight, quantize, widen
from minidist.parallel.tensor import Cut
from minidist.platform.host import keeping_default_threads

Result = TypeVar("Result")
WHOLE = Cut()
MAX_THREADS = 4  # Each briefly holds a few wide copies of a matrix.


@dataclass
class WeightReader:
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    quantization: str | None  # What to round every matrix to.
    quantization_config: Json | None = None  # How the checkpoint is quantized already.
    exact: bool = False  # Compute with a quantized checkpoint's own numbers, however slow that is.

    def for_vocabulary(self) -> "WeightReader":
        """An error in the head goes straight into the logits, so it and the embedding keep at least 8 bits."""
        return replace(self, quantization="int8") if self.quantization == "int4" else self

    def tensor(self, name: str, shape: tuple[int, ...], index: Index = (), dtype: torch.dtype | None = None) -> Tensor:
        return _floats(name, self.checkpoint.read(name, shape, index)).to(self.device, dtype or self.dtype, copy=True)

    def matrix(
        self, name: str, shape: tuple[int, int], cut: Cut = WHOLE, *, bias: bool = False, transposed: bool = False
    ) -> Weight:
        """Part of a module's [out, in] matrix, as it is stored. It may still be mapped from the file: `stack` it."""
        weight = self._read(name, shape, (cut.rows, cut.columns), transposed)
        weight = map_rows(weight, lambda part: part.to(self.device))
        return (
            weight._replace(bias=self.tensor(f"{name}.bias", shape[:1], (cut.rows,)))
            if bias and cut.has_bias
            else weight
        )

    def stack(self, *weights: Weight, rounded: bool = True) -> Weight:
        """One weight of our own, with the rows of all these. If they are not stored alike, they are all widened."""
        if not all(_stored_alike(weights[0], weight) for weight in weights[1:]):
            weights = tuple(Weight(widen(weight, slice(None), self.dtype), None, weight.bias) for weight in weights)
        data = _join_rows([weight.data for weight in weights])
        by_row = [(weight.scale, weight.bias, weight.zero) for weight in weights]
        scale, bias, zero = (None if parts[0] is None else torch.cat(parts) for parts in zip(*by_row, strict=True))
        stacked = weights[0]._replace(data=data, scale=scale, bias=bias, zero=zero)
        if self.quantization and rounded:
            return quantize(stacked, self.quantization)
        if scale is not None or (data.itemsize == 2 and keeps_16_bits(self.device, self.dtype)):
            return stacked
        return stacked._replace(data=data.to(self.dtype))

    def linear(self, weight: Weight) -> Linear:
        return make_linear(weight, self.dtype, exact=self.exact and not self.quantization)

    def embedding(self, weight: Weight) -> Embedding:
        return (Embedding if weight.scale is None else QuantizedEmbedding)(weight, self.dtype)

    def map(self, load: Callable[[int], Result], layers: Iterable[int]) -> Iterator[Result]:
        """Load several layers at once. On a CPU most of the time goes to packing, which torch does on one core."""
        cores = torch.get_num_threads()
        if self.device.type != "cpu" or cores == 1:
            yield from map(load, layers)
            return
        threads = min(cores, MAX_THREADS)
        pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,))
        with keeping_default_threads(), pool:
            yield from pool.map(torch.inference_mode(torch.is_inference_mode_enabled())(load), layers)

    def _read(self, name: str, shape: tuple[int, int], part: tuple[slice, slice], transposed: bool) -> Weight:
        """As it is stored. The tensors that are there tell the format, since any module may be left unquantized."""
        config = self.quantization_config or {}
        stored = QuantizedMatrix(self.checkpoint, config, shape, *part)
        for numbers, methods in [("weight_packed", ["compressed-tensors"]), ("qweight", ["awq", "gptq"])]:
            if f"{name}.{numbers}" in self.checkpoint:
                if (method := config.get("quant_method")) not in methods:
                    message = (
                        f"{name}.{numbers} is quantized by {' or '.join(methods)}, but config.json does not say how."
                    )
                    raise InvalidArgument(f"{message} Add its quantization_config.", "model")
                return {"awq": stored.awq, "gptq": stored.gptq}.get(method, stored.compressed_tensors)(name)
        key = f"{name}.weight"
        if transposed:
            data = self.checkpoint.read(key, shape[::-1], part[::-1]).T.contiguous()
        else:
            data = self.checkpoint.read(key, shape, part)
        if data.dtype == FP8 and self.device.type == "mps":
            message = f"The tensor {key} is in fp8, which the device mps lacks."
            raise InvalidArgument(f"{message} Use the CPU, or a 16-bit checkpoint with quantization='int8'.", "device")
        if data.dtype in (torch.int8, FP8):
            return stored.unpacked(key, data)
        return Weight(_floats(key, data))


def map_rows(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """Change a weight's rows, with all that belongs to each."""
    by_row = weight.scale, weight.bias, weight.zero, weight.outliers
    scale, bias, zero, outliers = (None if part is None else change(part) for part in by_row)
    return weight._replace(data=change(weight.data), scale=scale, bias=bias, zero=zero, outliers=outliers)


def _join_rows(parts: list[Tensor]) -> Tensor:
    """Most of a large copy's time goes to the page faults of its fresh memory. NumPy asks for huge pages."""
    if not parts[0].is_cpu:
        return torch.cat(parts)
    memory = torch.from_numpy(np.empty(sum(part.nbytes for part in parts), np.uint8))
    return torch.cat(parts, out=memory.view(parts[0].dtype).view(-1, *parts[0].shape[1:]))


def _stored_alike(a: Weight, b: Weight) -> bool:
    def layout(weight: Weight) -> object:
        groups = None if weight.scale is None else weight.scale.shape[1]
        places = None if weight.places is None else weight.places.tolist()
        return weight.data.dtype, weight.columns, groups, weight.zero is None, places, weight.rotation

    return layout(a) == layout(b) and a.outliers is None


def _floats(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        message = f"The tensor {name} is stored as {tensor.dtype}, which is not supported."
        raise InvalidArgument(f"{message} Use a checkpoint in 16 or 32 bits, int8, fp8 (e4m3), AWQ or GPTQ.", "model")
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # Not every device has float64.
