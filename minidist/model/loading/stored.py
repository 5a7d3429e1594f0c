"""The tensors in a checkpoint's files, under the keys that they have there. None is read until it is needed."""

import pickle
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minidist.common.errors import InvalidArgument
from minidist.model.loading.files import ModelFiles

Index = tuple[slice | int, ...]

# What DistributedDataParallel puts before a model's names, and what compiling, FSDP and checkpointing put within them.
WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Stored(NamedTuple):
    folder: Path
    key: str
    tensor: Callable[[], Tensor]  # It may be mapped from the file, so that only the parts that are used are read.


def stored_tensors(files: ModelFiles) -> list[Stored]:
    """Every tensor of a checkpoint. If several shards have one, the index says which copy counts."""
    index, chosen = files.index(), dict[str, Stored]()
    for path in files.weights():
        for stored in open_file(path):
            if stored.key not in chosen or path == index.get(stored.key):
                chosen[stored.key] = stored
    return list(chosen.values())


def open_file(path: Path) -> list[Stored]:
    """safetensors, or a pickle that torch.save wrote."""
    if path.suffix != ".safetensors":
        return [Stored(path.parent, key, tensor.detach) for key, tensor in _unpickle(path).items()]
    try:
        with safe_open(path, "pt") as tensors:
            keys = tensors.keys()
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    return [Stored(path.parent, key, partial(_map, path, key)) for key in keys]


def unwrapped(key: str) -> str:
    return WRAPPERS.sub("", key)


def _map(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as tensors:  # Opened for each tensor: a mapped file's pages count as ours.
        tensor: Tensor = tensors.get_tensor(key)
    return tensor


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        content = None
    except Exception as error:
        raise _damaged(path, error) from None
    if isinstance(content, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items()):
        return content
    message = f"{path} holds something other than named tensors. It was not run, since a pickle can be a program."
    raise InvalidArgument(f"{message} Use a copy of the model in safetensors.", "model")


def _damaged(path: Path, error: Exception) -> InvalidArgument:
    return InvalidArgument(f"{path} is damaged or cut short ({error}). Fetch it again.", "model")
