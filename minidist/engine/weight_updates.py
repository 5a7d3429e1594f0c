"""The driver's half of `LLM.update_weights`: new weights become a folder, which ranks read over the model's own.

A folder is kept for as long as it has a tensor that no later one replaces, since a rank that restarts must read it too.
"""

import os
import shutil
import tempfile
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.validation import refuse
from minidist.engine.engine import Engine
from minidist.model.loading.files import ModelFiles


class WeightUpdates:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = futures.ThreadPoolExecutor(1)  # One update at a time, and each to its end, even after Ctrl-C.
        self._folders: dict[str, set[str]] = {}  # Oldest first, each with the names of its tensors.
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def apply(self, weights: Any) -> None:
        if self._engine.options.listen and not isinstance(weights, str | os.PathLike):
            raise InvalidArgument("Across hosts, save the weights in a folder that every host can read, and give that.")
        self._engine.raise_barrier()  # Here, and not after the slow saving, so that no later request slips past.
        self._thread.submit(self._apply, weights).result()

    def _apply(self, weights: Any) -> None:
        try:
            tensors = _tensors(weights)
            folder = str(Path(weights).expanduser().absolute()) if self._engine.options.listen else self._save(tensors)
            kept = {old: names for old, names in self._folders.items() if old != folder and not names <= tensors.keys()}
            if error := self._engine.update_weights((*kept, folder)):
                raise InvalidArgument(f"The weights were not updated, and the old ones stay. {error}", "weights")
            self._folders = kept | {folder: set(tensors)}
        finally:
            self._engine.lift_barrier()
            for path in Path(self._scratch.name).glob("*") if self._scratch else ():
                if str(path) not in self._folders:
                    shutil.rmtree(path)

    def close(self) -> None:
        self._thread.shutdown()
        if self._scratch:
            self._scratch.cleanup()

    def _save(self, tensors: dict[str, Any]) -> str:
        """A folder is copied too, since a trainer may overwrite or delete its own."""
        import torch

        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="minidist-weights-")
        folder = tempfile.mkdtemp(dir=self._scratch.name)
        torch.save({name: tensor.detach().cpu() for name, tensor in tensors.items()}, Path(folder, "pytorch_model.bin"))
        return folder


def _tensors(weights: Any) -> dict[str, Any]:
    import torch

    from minidist.model.loading.checkpoint import stored_tensors

    if isinstance(weights, str | os.PathLike):
        folder = Path(weights).expanduser()
        if not all(file.is_file() for file in ModelFiles(folder, folder).weights()):
            raise refuse("weights", "a folder with a checkpoint's weights, as save_pretrained writes it", str(weights))
        return {stored.key: stored.tensor() for stored in stored_tensors(ModelFiles(folder, folder))}
    try:
        tensors = dict(weights.items() if isinstance(weights, Mapping) else weights)
    except (TypeError, ValueError):
        tensors = {}
    if not tensors or not all(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in tensors.items()):
        raise refuse("weights", "a folder, or a mapping or pairs of names and tensors", weights)
    return tensors
