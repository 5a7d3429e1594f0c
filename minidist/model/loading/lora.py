"""A LoRA adapter, as peft saves it, merged while the weights load: weight += scale * B @ A.

Rows of B and columns of A are rows and columns of the product, so a rank computes only its own slice of it.
"""

import math
import re
from typing import Any, NamedTuple

from torch import Tensor

from minidist.common.errors import InvalidArgument
from minidist.common.spec import ModelSpec
from minidist.model.loading.checkpoint import Checkpoint, Index, Stored, TensorFile
from minidist.model.loading.files import ADAPTER_CONFIG, ModelFiles

WRAPPER = "base_model.model."  # peft puts it before every name.
FACTORS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}


class Product(NamedTuple):
    a: Stored  # [rank, in]
    b: Stored  # [out, rank]
    scale: float

    def part(self, shape: tuple[int, ...], transposed: bool, index: Index = ()) -> Tensor:
        """Its slice, in float32, for a weight of `shape`. Embeddings, and some matrices, are stored as [in, out]."""
        left, right = self.b.tensor().float(), self.a.tensor().float()
        if transposed or self.a.key.endswith(".lora_embedding_A"):
            left, right = right.T, left.T
        if left.ndim != 2 or right.ndim != 2 or (len(left), right.shape[1]) != shape or left.shape[1] != len(right):
            raise for_another_base(self.a, f"does not fit a weight of shape {list(shape)}")
        rows, columns = (*index, slice(None), slice(None))[:2]
        return left[rows] @ right[:, columns] * self.scale


class AdaptedCheckpoint(Checkpoint):
    """A base model's checkpoint, which reads as if the adapter had been merged into it."""

    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        super().__init__(files, spec)
        names, config, file = spec.names, files.adapter_config or {}, TensorFile(files.adapter_weights)
        self._products: dict[str, Product] = {}  # By name, so that adapting a tied head leaves the embedding alone.
        rest = set(file.keys)
        for a_suffix, b_suffix in FACTORS.items():
            for module in [key.removesuffix(a_suffix) for key in file.keys if key.endswith(a_suffix)]:
                a, b = Stored(file, module + a_suffix), Stored(file, module + b_suffix)
                name = module.removeprefix(WRAPPER)
                if b.key in rest:
                    rest -= {a.key, b.key}
                    if self._target(weight := names.canonical(name + ".weight"), a):
                        self._products[weight] = Product(a, b, _scale(config, name, rank=len(a.tensor())))
        for key in sorted(rest):
            self._replace(names.canonical(key.removeprefix(WRAPPER).replace(".base_layer.", ".")), Stored(file, key))

    @property
    def is_tied(self) -> bool:
        return super().is_tied and not any(name.startswith(self._ends) for name in self._products)

    def update(self, files: ModelFiles) -> None:
        super().update(files)
        self._products = {name: product for name, product in self._products.items() if name not in self.changed}

    def _replace(self, name: str, new: Stored) -> None:
        """For a tensor that was trained whole, such as a head or a bias."""
        if (old := self._target(name, new)) is None:
            return
        if old.tensor().shape != new.tensor().shape:
            raise for_another_base(new, f"does not fit a weight of shape {list(old.tensor().shape)}")
        # A layer that peft wrapped stays tied to others. One that it copied (modules_to_save) does not.
        tied_to_it = [other for other, stored in self._places.items() if stored == old]
        self._places |= dict.fromkeys(tied_to_it if ".base_layer." in new.key else [name], new)
        self._unread.pop(old, None)

    def _target(self, name: str, change: Stored) -> Stored | None:
        """The base's tensor that the adapter changes. None if we never use it, as with an image encoder."""
        if any(part in name for part in self.names.unused):
            return None
        if name not in self:
            raise for_another_base(change, f"is for {name}, which the checkpoint in {self.folder} lacks")
        return self._places[name]

    def _part(self, name: str, whole: Tensor, index: Index) -> Tensor:
        part = super()._part(name, whole, index)
        if product := self._products.get(name):
            transposed = self.names.transposed and name != f"{self.names.head}.weight"
            return product.part(whole.shape, transposed, index).add_(part)
        return part


def for_another_base(tensor: Stored, problem: str) -> InvalidArgument:
    return InvalidArgument(
        f"The adapter's tensor {tensor.key} {problem}. It was trained on another base model: "
        f"check base_model_name_or_path in {tensor.file.path.with_name(ADAPTER_CONFIG)}.",
        "model",
    )


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    special = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module))
    alpha: float = next(special, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
