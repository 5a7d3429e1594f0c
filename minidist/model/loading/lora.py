"""A LoRA adapter, as peft saves it, merged while the weights load: weight += scale * B @ A.

Rows of B and columns of A are rows and columns of the product, so a rank computes only its own slice of it.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json
from minidist.model.loading.files import ADAPTER_CONFIG, ModelFiles
from minidist.model.loading.stored import Index, Stored, open_file, unwrapped

WRAPPER = "base_model.model."  # peft puts it before every name.
FACTORS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}


class Change(NamedTuple):
    """What an adapter does to one tensor. Without `b`, it is one that was trained whole, and `a` takes its place."""

    a: Stored  # [rank, in]
    b: Stored | None = None  # [out, rank]
    scale: float = 1.0

    @property
    def keeps_ties(self) -> bool:
        """A layer that peft wrapped still shares its own weight. One that it copied (modules_to_save) does not."""
        return ".base_layer." in self.a.key

    def apply(self, part: Tensor, shape: tuple[int, ...], index: Index, transposed: bool) -> Tensor:
        """`part` is `index` of a tensor of `shape`. Embeddings, and some matrices, are stored as [in, out]."""
        misfit = for_another_base(self.a, f"does not fit a weight of shape {list(shape)}")
        if self.b is None:
            if self.a.tensor().shape != shape:
                raise misfit
            return self.a.tensor()[index].contiguous()
        left, right = self.b.tensor().float(), self.a.tensor().float()
        if left.ndim != 2 or right.ndim != 2:
            raise InvalidArgument(f"{self.a.key} adapts a convolution. Merge it with peft's merge_and_unload().")
        if transposed or self.a.key.endswith(".lora_embedding_A"):
            left, right = right.T, left.T
        if (len(left), right.shape[1]) != shape or left.shape[1] != len(right):
            raise misfit
        rows, columns = (*index, slice(None), slice(None))[:2]
        return (left[rows] @ right[:, columns] * self.scale).add_(part)


def adapter_changes(files: ModelFiles) -> Iterator[tuple[str, Change]]:
    """Each with the key of the tensor that it changes. Whole tensors come first, since a product is added to them."""
    tensors = {unwrapped(unwrapped(s.key).removeprefix(WRAPPER)): s for s in open_file(files.adapter_weights)}
    products = []
    for a_suffix, b_suffix in FACTORS.items():
        for module in [key.removesuffix(a_suffix) for key in tensors if key.endswith(a_suffix)]:
            if module + b_suffix in tensors:
                a, b = tensors.pop(module + a_suffix), tensors.pop(module + b_suffix)
                as_trained = a.key.removesuffix(a_suffix).split(WRAPPER, 1)[-1]
                scale = _scale(files.adapter_config or {}, as_trained, rank=len(a.tensor()))
                products.append((module + ".weight", Change(a, b, scale)))
    yield from ((key.replace(".base_layer.", "."), Change(whole)) for key, whole in tensors.items())
    yield from products


def for_another_base(tensor: Stored, problem: str) -> InvalidArgument:
    return InvalidArgument(
        f"The adapter's tensor {tensor.key} {problem}. It was trained on another base model: "
        f"check base_model_name_or_path in {tensor.folder / ADAPTER_CONFIG}.",
        "model",
    )


def _scale(config: Json, module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    special = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module))
    alpha: float = next(special, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
