"""Reads slices of named tensors, so that a rank never holds more of a checkpoint than its own part.

It also keeps accounts. A stored tensor that nobody reads is a part of the model that we left out, so it is an error.
"""

import difflib
import itertools
import pickle
import re
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minidist.common.errors import InvalidArgument
from minidist.common.spec import ModelSpec
from minidist.model.loading.files import ModelFiles
from minidist.model.loading.quantization_config import UNUSED_TENSORS

Index = tuple[slice | int, ...]

# Constants that older versions of transformers saved, and the value head that RLHF trains beside a model.
HARMLESS = (
    *(".inv_freq", ".position_ids", ".attn.bias", ".attention.bias", ".masked_bias"),
    *("v_head.summary.weight", "v_head.summary.bias"),
)


class TensorFile:
    """One file of weights: safetensors, or a pickle that torch.save wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unpickled = None if path.suffix == ".safetensors" else _unpickle(path)
        if self._unpickled is not None:
            self.keys = list(self._unpickled)
            return
        try:
            with safe_open(path, "pt") as tensors:
                self.keys = list(tensors.keys())
        except (SafetensorError, OSError) as error:
            raise InvalidArgument(f"{path} is damaged or cut short ({error}). Fetch it again.", "model") from None

    def __getitem__(self, key: str) -> Tensor:
        """The tensor, mapped from the file: only the parts that are used are read."""
        if self._unpickled is not None:
            return self._unpickled[key].detach()
        with safe_open(self.path, "pt") as tensors:  # Opened for each tensor: a mapped file's pages count as ours.
            tensor: Tensor = tensors.get_tensor(key)
        return tensor


class Stored(NamedTuple):
    file: TensorFile
    key: str  # The tensor's name in the file.
    expert: int | None = None  # Set if that is a stack of all experts' tensors.
    half: int | None = None  # Set if each of those has the gate's rows above up's.

    def tensor(self) -> Tensor:
        tensor = self.file[self.key] if self.expert is None else self.file[self.key][self.expert]
        return tensor if self.half is None or tensor.ndim == 0 else tensor.chunk(2)[self.half]


class Checkpoint:
    def __init__(self, files: ModelFiles | None, spec: ModelSpec) -> None:
        self.spec, self.names, self.folder = spec, spec.names, files.base if files else "The model"
        self.checksums: Counter[str] = Counter()  # Of what has been read of each tensor.
        self.changed: set[str] = set()  # By the newest update.
        self._lock = threading.Lock()  # Layers load on several threads.
        self._places = self._named(files) if files else {}
        self._unread = {stored: name for name, stored in self._places.items()}
        self._keys = {name: stored.key for name, stored in self._places.items()}
        self._ends = f"{self.names.prefix}{self.names.embedding}.", f"{self.names.head}."
        if spec.tied_embeddings:
            self._tie(*self._ends)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def is_tied(self) -> bool:
        """Whether the head and the embedding are one tensor."""
        embedding, head = (self._places.get(end + "weight") for end in self._ends)
        return self.spec.tied_embeddings and embedding == head and (embedding is not None or not self._keys)

    def read(self, name: str, shape: tuple[int, ...] | None, index: Index = ()) -> Tensor:
        """`tensor[index]`, if the whole has `shape`. It may be mapped from the file, so copy what you keep."""
        if name not in self:
            raise self._lacks(name)
        stored = self._places[name]
        whole = stored.tensor()
        if shape is not None and whole.shape != shape:
            message = f"The tensor {stored.key} has shape {list(whole.shape)}, but config.json implies {list(shape)}."
            raise InvalidArgument(f"{message} They are not of the same model.", "model")
        part = self._part(name, whole, index)
        of_part = checksum(part, zlib.crc32(name.encode()))
        with self._lock:
            self._unread.pop(stored, None)
            self.checksums[name] += of_part  # A sum, so that the order of the reads does not matter.
        return part

    def update(self, files: ModelFiles) -> None:
        """From now on, the tensors in these files are read in place of those of the same names."""
        new, was_tied = self._named(files), self.is_tied
        self._unread |= {stored: name for name, stored in new.items()}
        embedding, head = (end + "weight" for end in self._ends)
        given = [new[name] for name in (embedding, head) if name in new]
        if was_tied and given and torch.equal(given[0].tensor(), given[-1].tensor()):
            self._unread.pop(given[-1])
            new[embedding] = new[head] = given[0]
        # A new weight also takes the place of the parts that a quantized one was stored as.
        modules = {name.removesuffix("weight") for name in new if name.endswith(".weight")}
        is_whole = bool(self._keys) and self._keys.keys() <= new.keys()
        for name, stored in list(self._places.items()):
            if is_whole or name in new or (name.rpartition(".")[0] + "." in modules and not name.endswith(".bias")):
                self._unread.pop(stored, None)
                del self._places[name]
        self._places |= new
        self.changed = set(new)

    def state_dicts(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For transformers to place: the checkpoint under its own names, and what updates gave under other names."""
        stored, others = dict[str, Tensor](), dict[str, Tensor]()
        for name in self._places:
            if self._keys and self.is_tied and name.startswith(self._ends) and name not in self._keys:
                continue  # transformers ties it. Given both, it would untie them if the model's own code edits one.
            if not any(part in name for part in self.names.unused):
                is_stored = name in self._keys or (bool(self._keys) and name.startswith(self._ends))
                (stored if is_stored else others)[self._keys.get(name, name)] = self.read(name, None)
        return stored, others

    def check_all_read(self, left_to_others: tuple[str, ...]) -> None:
        """`left_to_others` has the beginnings of the names that other stages of the pipeline answer for."""
        ours = [stored for stored, name in self._unread.items() if not name.startswith(left_to_others)]
        if unread := [stored for stored in ours if not self._is_harmless(stored)]:
            refuse_unread(unread[0].file.path.parent, list({stored.key for stored in unread}))

    def _named(self, files: ModelFiles) -> dict[str, Stored]:
        """By our names. transformers stacks a layer's experts, and for our decoder each gets its own names again."""
        places, experts = {}, self.spec.experts
        for stored in stored_tensors(files):
            name = self.names.canonical(stored.key)
            stack = re.fullmatch(r"(.*\.experts\.)(gate_up_proj|down_proj)(_scale.*)?", name)
            if not (stack and experts and stored.tensor().shape[:1] == (experts.count,)):
                places[name] = stored
                continue
            (gate, up, down), (at, which, suffix) = self.names.expert_parts, stack.groups("")
            halves = (0, 1) if stored.tensor().ndim == 3 and stored.tensor().shape[1] > 1 else (None, None)
            parts = [(down, None)] if which == "down_proj" else zip((gate, up), halves, strict=True)
            for (part, half), expert in itertools.product(parts, range(experts.count)):
                places[f"{at}{expert}.{part}.weight{suffix}"] = stored._replace(expert=expert, half=half)
        return places

    def _part(self, name: str, whole: Tensor, index: Index) -> Tensor:
        return whole[index].contiguous()

    def _is_harmless(self, stored: Stored) -> bool:
        if is_harmless(stored.key) or any(part in stored.key for part in self.names.unused):
            return True
        return stored.key.endswith(".bias") and not stored.tensor().any()  # Some tools give every module a bias.

    def _tie(self, embedding: str, head: str) -> None:
        """As in transformers: either stands in for the other, but if both are stored and differ, they stay apart."""
        embedding_parts, head_parts = self._parts(embedding), self._parts(head)
        if embedding_parts and head_parts:
            if set(embedding_parts) != {"weight"} or set(head_parts) != {"weight"}:
                return
            first, second = embedding_parts["weight"].tensor(), head_parts["weight"].tensor()
            if first.dtype != second.dtype or not torch.equal(first, second):
                return
            del self._unread[head_parts["weight"]]
        for part, stored in (embedding_parts or head_parts).items():
            self._places[embedding + part] = self._places[head + part] = stored

    def _parts(self, module: str) -> dict[str, Stored]:
        return {name.removeprefix(module): stored for name, stored in self._places.items() if name.startswith(module)}

    def _lacks(self, name: str) -> InvalidArgument:
        with self._lock:
            unread = {known: stored.key for stored, known in self._unread.items()}
        nearest = difflib.get_close_matches(name, unread, n=1, cutoff=0)
        hint = f" The nearest that is still unread is {unread[nearest[0]]}." if nearest else ""
        advice = "Check that config.json, and any plugin's WeightNames, describe these weights."
        return InvalidArgument(f"The checkpoint in {self.folder} lacks the tensor {name}.{hint} {advice}", "model")


class DummyCheckpoint(Checkpoint):
    """Random weights. Each tensor depends on its name alone, so every layout runs the same model."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(None, spec)
        self.device = device

    def read(self, name: str, shape: tuple[int, ...] | None, index: Index = ()) -> Tensor:
        if name in self:  # An update gave it.
            return super().read(name, shape, index)
        assert shape is not None
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        centre = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0  # A norm's weights lie around 1.
        whole = torch.empty(shape, device=self.device).uniform_(centre - 0.04, centre + 0.04, generator=generator)
        return whole[index].bfloat16()  # As a real checkpoint is saved, which bears on speed.


def stored_tensors(files: ModelFiles) -> Iterator[Stored]:
    """Every tensor of a checkpoint. If several shards have one, the index says which copy counts."""
    index, chosen = files.index(), dict[str, TensorFile]()
    for file in map(TensorFile, files.weights()):
        for key in file.keys:
            if key not in chosen or chosen[key].path != index.get(key):
                chosen[key] = file
    return (Stored(file, key) for key, file in chosen.items())


def is_harmless(key: str) -> bool:
    return key.endswith(HARMLESS) or key.rpartition(".")[2] in UNUSED_TENSORS


def refuse_unread(folder: Path | str, keys: list[str]) -> None:
    if not keys:
        return
    listed = ", ".join(sorted(keys)[:8]) + (f", and {len(keys) - 8:,} more" if len(keys) > 8 else "")
    raise InvalidArgument(
        f"{folder} has tensors that the model, as it is described, never reads: {listed}. "
        "Its answers could be wrong without them. Check that config.json, and any plugin, describe these weights.",
        "model",
    )


def checksum(tensor: Tensor, so_far: int) -> int:
    """Every byte counts. A CRC of a large tensor is slow, so that is of the sums along both sides of a grid of it."""
    data = tensor.reshape(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    in_grid = len(data) // 4096 * 4096
    grid = data[:in_grid].view(torch.int64).view(-1, 512)
    for part in (grid.sum(0), grid.sum(1), data[in_grid:]):
        so_far = zlib.crc32(part.numpy().data, so_far)
    return so_far


def _unpickle(path: Path) -> dict[str, Tensor]:
    not_tensors = f"{path} holds something other than named tensors. It was not run, since a pickle can be a program."
    advice = "Use a copy of the model in safetensors."
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InvalidArgument(f"{not_tensors} {advice}", "model") from None
    except Exception as error:
        raise InvalidArgument(f"{path} is damaged or cut short ({error}). Fetch it again.", "model") from None
    if not isinstance(content, dict) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items()
    ):
        raise InvalidArgument(f"{not_tensors} {advice}", "model")
    return content
