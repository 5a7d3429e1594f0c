"""The driver's half of `LLM.update_weights`: new weights become a folder, which ranks read over the model's own.

A folder is kept for as long as it has a tensor that no later one replaces, since a rank that restarts must read it too.
"""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json, refuse
from minidist.engine.engine import Engine
from minidist.model.loading.files import ADAPTER_CONFIG, ModelFiles
from minidist.model.resolve import check_adapter, check_same_arithmetic

ADAPTER = ""  # Among the names in a folder, it stands for an adapter, which replaces any earlier one.
PEFT_NAME = re.compile(r"\bbase_model\.model\.|\.(base_layer|lora_[AB]|lora_embedding_[AB])\.")


class WeightUpdates:
    def __init__(self, engine: Engine, config: Json) -> None:
        self._engine, self._config = engine, config
        self._thread = futures.ThreadPoolExecutor(1)  # One update at a time, and each to its end, even after Ctrl-C.
        self._order = threading.Lock()  # Updates must queue in the order of their barriers.
        self._folders: dict[str, set[str]] = {}  # Oldest first, each with the names of its tensors.
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def apply(self, weights: Any) -> None:
        if self._engine.options.listen and not isinstance(weights, str | os.PathLike):
            raise InvalidArgument("Across hosts, save the weights in a folder that every host can read, and give that.")
        with self._order:
            update = self._thread.submit(self._apply, weights)  # First, since it fails once the main thread has ended.
            self._engine.raise_barrier()  # Here, and not after the slow saving, so that no later request slips past.
        update.result()

    def _apply(self, weights: Any) -> None:
        with self._order:
            pass  # Its barrier is now up.
        try:
            given = Path(weights).expanduser().absolute() if isinstance(weights, str | os.PathLike) else None
            tensors, adapter = _read_folder(given) if given else (_named_tensors(weights), [])
            if given and tensors:
                check_same_arithmetic(self._config, given)
            folder = str(given) if self._engine.options.listen else self._save(tensors, adapter)
            older = {old: names for old, names in self._folders.items() if old != folder}
            folders = _still_needed(older | {folder: {*tensors, ADAPTER} if adapter else {*tensors}})
            if error := self._engine.update_weights(tuple(folders)):
                raise _not_updated(error.replace(folder, str(given or "The update")))
            self._folders = folders
        finally:
            self._engine.lift_barrier()
            for path in Path(self._scratch.name).glob("*") if self._scratch else ():
                if str(path) not in self._folders:
                    shutil.rmtree(path, ignore_errors=True)  # On Windows, a file that is still mapped goes later.

    def close(self) -> None:
        self._thread.shutdown()
        if self._scratch:
            self._scratch.cleanup()

    def _save(self, tensors: dict[str, Any], adapter: list[Path]) -> str:
        """A folder is copied too, since a trainer may overwrite or delete its own."""
        import torch

        on_host = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        try:
            if not self._scratch:
                self._scratch = tempfile.TemporaryDirectory(prefix="minidist-weights-", ignore_cleanup_errors=True)
            folder = tempfile.mkdtemp(dir=self._scratch.name)
            for file in adapter:
                shutil.copyfile(file, Path(folder, file.name))
            if on_host:
                torch.save(on_host, Path(folder, "pytorch_model.bin"))
        except (OSError, RuntimeError) as error:  # For a full disk, torch raises the second.
            message = "They could not be copied to the temporary folder. Make room on its disk, or set TMPDIR."
            raise _not_updated(f"{message} ({error})") from None
        return folder


def _still_needed(folders: dict[str, set[str]]) -> dict[str, set[str]]:
    needed, replaced = [], set[str]()
    for folder, names in reversed(folders.items()):
        if not names <= replaced:
            needed.append(folder)
            # An adapter is checked against what lies under it, so what comes after it replaces nothing there.
            replaced = names.copy() if ADAPTER in names - replaced else names | replaced
    return {folder: folders[folder] for folder in reversed(needed)}


def _read_folder(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """Its tensors, and an adapter's files."""
    from minidist.model.loading.stored import stored_tensors  # It imports torch.

    files = ModelFiles(folder, folder)
    tensors = {stored.key: stored.tensor() for stored in stored_tensors(files)} if files.has_weights else {}
    if files.adapter_config and files.adapter_weights.is_file():
        check_adapter(files)
        return tensors, [folder / ADAPTER_CONFIG, files.adapter_weights]
    if not tensors or files.adapter_config:
        raise refuse("weights", "a folder with a checkpoint or an adapter, as save_pretrained writes it", str(folder))
    return _named_tensors(tensors), []


def _named_tensors(weights: Any) -> dict[str, Any]:
    import torch

    try:
        tensors = dict(weights.items() if isinstance(weights, Mapping) else weights)
    except (TypeError, ValueError):
        tensors = {}
    if not tensors or not all(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in tensors.items()):
        raise refuse("weights", "a folder, or a mapping or pairs of names and tensors", weights)
    for name, tensor in tensors.items():
        if PEFT_NAME.search(name):
            advice = "Call policy.save_pretrained(folder), and then update_weights(folder)."
            raise _not_updated(
                f"{name} is a peft model's, and only its adapter's config says how to merge it. {advice}"
            )
        if tensor.is_meta or hasattr(tensor, "full_tensor"):
            raise _not_updated(f"{name} is sharded or offloaded, so its values are not all here. Gather them first.")
    return tensors


def _not_updated(reason: str) -> InvalidArgument:
    return InvalidArgument(f"The weights were not updated, and the old ones stay. {reason}", "weights")
