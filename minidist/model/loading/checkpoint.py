"""A model's tensors by name. It reads slices of them, so that a rank never holds more than its own part.

The tensors come in layers: the model's own files, then each update over those, and an adapter over all.
It also keeps accounts. A stored tensor that nobody reads is a part of the model that we left out, so it is an error.
"""

import difflib
import threading
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from minidist.common.errors import InvalidArgument
from minidist.common.spec import ModelSpec
from minidist.model.loading.files import ModelFiles
from minidist.model.loading.lora import Change, adapter_changes, for_another_base
from minidist.model.loading.names import DecoderNaming, Naming
from minidist.model.loading.quantization_config import NOT_INTO_QUANTIZED, UNUSED_TENSORS
from minidist.model.loading.stored import Index, Stored, stored_tensors

Value = TypeVar("Value")

# Constants that older versions of transformers saved, and the value head that RLHF trains beside a model.
HARMLESS = (
    *(".inv_freq", ".position_ids", ".attn.bias", ".attention.bias", ".masked_bias"),
    *("v_head.summary.weight", "v_head.summary.bias"),
)
NUMBERS = ("weight", "weight_packed", "qweight")  # What a matrix's own numbers are called, in each format.
MATRIX_PARTS = ("weight", "qweight", "qzeros", "scales", "g_idx")  # How the names of all its parts begin.
QUANTIZED_PARTS = ("weight_packed", "qweight", "weight_scale", "weight_scale_inv")
ADAPTED = ", as adapted"  # After a name in `checksums`.


class Checkpoint:
    def __init__(self, files: ModelFiles | None, spec: ModelSpec, naming: Naming | None = None) -> None:
        self.names, self.folder = spec.names, files.base if files else "The model"
        self.checksums: Counter[str] = Counter()  # Of what has been read of each tensor.
        self.changed: set[str] = set()  # The keys of `checksums` that the newest folder may change.
        self._naming = naming or DecoderNaming(spec)
        self._places: dict[str, Stored] = {}
        self._adapter: dict[str, list[Change]] = {}
        self._unread: dict[Stored, str] = {}
        self._lock = threading.Lock()  # Layers load on several threads.
        if files:
            self.add(stored_tensors(files))
            self.adapt(files)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def are_tied(self, first: str, second: str) -> bool:
        """Whether two names are of one tensor. Each may be a module's, with its dot."""
        if not any(first in tie and second in tie for tie in self._naming.ties):
            return False
        return all(_parts(table, first) == _parts(table, second) for table in (self._places, self._adapter))

    # ---- Putting tensors in

    def update(self, folder: Path) -> None:
        """The folder has tensors, or an adapter, or both."""
        files, self.changed = ModelFiles(folder, folder, self.names.unused), set()
        if files.has_weights:
            self.add(stored_tensors(files))
        self.adapt(files)

    def add(self, tensors: list[Stored]) -> None:
        """From now on, these are read in place of those of the same names, and of what an adapter made of those."""
        new: dict[str, Stored] = {}
        for name, stored in self._naming.named([stored for stored in tensors if self.names.is_used(stored.key)]):
            if name in new and not _equal(new[name], stored):
                message = f"{new[name].key} and {stored.key} are two names for one tensor, but their values differ."
                raise InvalidArgument(f"{message} Leave out the one that is not meant.", "model")
            new[name] = stored
        for tie in self._naming.ties:
            self._tie(new, tie)
        # A new matrix also takes the place of the scales and zeros that a quantized one was stored with.
        matrices = {module for module, _, part in (name.rpartition(".") for name in new) if part in NUMBERS}
        for name in list(self._places):
            module, _, part = name.rpartition(".")
            if name in new or (module in matrices and part.startswith(MATRIX_PARTS)):
                self.forget(name)
        self._places |= new
        self._unread |= {stored: name for name, stored in new.items()}
        self.changed |= set(new)

    def adapt(self, files: ModelFiles) -> None:
        """If these are an adapter's files, it takes the place of any earlier one."""
        if not files.adapter_config:
            return
        self._adapter = {}
        for key, change in adapter_changes(files):
            if not self.names.is_used(key):
                continue
            name = self._naming.name(key)
            if name.endswith(".weight") and any(name.removesuffix("weight") + part in self for part in QUANTIZED_PARTS):
                raise InvalidArgument(NOT_INTO_QUANTIZED, "model")
            if name not in self:
                raise for_another_base(change.a, f"is for {name}, which the model lacks")
            shared = [
                other for other in self._places if change.keeps_ties and self._places[other] == self._places[name]
            ]
            for each in shared or [name]:
                self._adapter.setdefault(each, []).append(change)
        self.changed |= {name + ADAPTED for name in self._adapter}

    def forget(self, name: str) -> None:
        self._unread.pop(self._places.pop(name), None)
        self._adapter.pop(name, None)

    def _tie(self, new: dict[str, Stored], tie: list[str]) -> None:
        """As in transformers: any of them stands in for the others, but if several are given and differ, they part."""
        given = {beginning: parts for beginning in tie if (parts := _parts(new, beginning))}
        if not given:
            return
        first, *others = given.values()
        if not all(parts.keys() == first.keys() and all(_equal(parts[p], first[p]) for p in first) for parts in others):
            return
        for beginning in set(tie) - set(given):
            if _parts(self._places, beginning) != _parts(self._places, next(iter(given))):
                message = f"The config ties {beginning.rstrip('.')} to a tensor that is given, but the two now differ."
                raise InvalidArgument(f"{message} It is unclear if it should follow. Give both, as state_dict() does.")
        new |= {beginning + part: stored for beginning in tie for part, stored in first.items()}

    # ---- Reading them

    def read(self, name: str, shape: tuple[int, ...] | None, index: Index = ()) -> Tensor:
        """`tensor[index]`, if the whole has `shape`. It may be mapped from the file, so copy what you keep."""
        if name not in self:
            raise self._lacks(name)
        stored = self._places[name]
        whole = stored.tensor()
        if shape is not None and whole.shape != shape:
            message = f"The tensor {stored.key} has shape {list(whole.shape)}, but config.json implies {list(shape)}."
            raise InvalidArgument(f"{message} They are not of the same model.", "model")
        part = whole[index].contiguous()
        self._count(name, stored, part)
        for change in self._adapter.get(name, ()):
            part = change.apply(part, whole.shape, index, self.names.transposed and name != f"{self.names.head}.weight")
            self._count(name + ADAPTED, stored, part)
        return part

    def check_all_read(self, left_to_others: tuple[str, ...] = ()) -> None:
        """`left_to_others` has the beginnings of the names that other stages of the pipeline answer for."""
        ours = [stored for stored, name in self._unread.items() if not name.startswith(left_to_others)]
        # Some tools give every module a bias, of zeros.
        if unread := [stored for stored in ours if not stored.key.endswith(".bias") or stored.tensor().any()]:
            refuse_unread(unread[-1].folder, [stored.key for stored in unread])

    def _count(self, name: str, stored: Stored, part: Tensor) -> None:
        of_part = checksum(part, zlib.crc32(name.encode()))
        with self._lock:
            self._unread.pop(stored, None)
            self.checksums[name] += of_part  # A sum, so that the order of the reads does not matter.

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
        if name in self or shape is None:  # An update gave it, or should have.
            return super().read(name, shape, index)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        centre = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0  # A norm's weights lie around 1.
        whole = torch.empty(shape, device=self.device).uniform_(centre - 0.04, centre + 0.04, generator=generator)
        return whole[index].bfloat16()  # As a real checkpoint is saved, which bears on speed.


def refuse_unread(folder: Path, unread: list[str]) -> None:
    """Unless they are known to be harmless."""
    keys = sorted({key for key in unread if not key.endswith(HARMLESS) and key.split(".")[-1] not in UNUSED_TENSORS})
    if not keys:
        return
    listed = ", ".join(keys[:8]) + (f", and {len(keys) - 8:,} more" if len(keys) > 8 else "")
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


def _parts(table: Mapping[str, Value], beginning: str) -> dict[str, Value]:
    """The tensors of a module, or else the one tensor of that name."""
    if not beginning.endswith("."):
        return {"": table[beginning]} if beginning in table else {}
    return {name.removeprefix(beginning): value for name, value in table.items() if name.startswith(beginning)}


def _equal(a: Stored, b: Stored) -> bool:
    """In value, whatever their number types."""
    first, second = a.tensor(), b.tensor()
    return torch.equal(first, second) if first.dtype == second.dtype else torch.equal(first.float(), second.float())
