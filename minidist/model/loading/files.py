"""Finds a model's files, in a folder or on the Hugging Face hub, and chooses among them as transformers does.

From the hub come the small files first, and later just the weights that will be read. They land in a snapshot,
CACHE/models--OWNER--NAME/snapshots/COMMIT, whose path tells where the rest comes from. So all of a model's files are of
one commit, even if the branch moves meanwhile.
"""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions

log = logging.getLogger(__name__)
ADAPTER_CONFIG = "adapter_config.json"
# Of each list, the first file that exists counts.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
OTHER_FOLDERS = ["[!0-9a]*/*", "a[!d]*/*"]  # All but additional_chat_templates/, and sentence-transformers' 1_Pooling/.
NO_GGUF = "GGUF is not supported: use the model that it was converted from, or an AWQ or GPTQ copy of that."


@dataclass(frozen=True)
class ModelFiles:
    folder: Path  # The model as it was named. It may be a LoRA adapter.
    base: Path  # Where config.json and the weights are.
    unused: tuple[str, ...] = ()  # As in `WeightNames`. A shard that has only such tensors is never fetched or opened.

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        return read_json(self.folder / ADAPTER_CONFIG) if _is_adapter(self.folder) else None

    @property
    def adapter_weights(self) -> Path:
        return _first(self.folder, ADAPTER_WEIGHTS)

    @property
    def has_weights(self) -> bool:
        return all(file.is_file() for file in self.weights())

    def small_file(self, name: str) -> Path | None:
        """An adapter's own copy comes before its base's."""
        return next((folder / name for folder in (self.folder, self.base) if (folder / name).is_file()), None)

    def index(self) -> dict[str, Path]:
        """The file of each tensor. Empty unless the weights are in shards."""
        index = _first(self.base, self._weight_candidates())
        if index.suffix != ".json" or not index.is_file():
            return {}
        weight_map = read_json(index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise InvalidArgument(f"{index} has no weight_map. Fetch it again.", "model")
        return {key: self.base / _inside(name, index) for key, name in weight_map.items()}

    def weights(self) -> list[Path]:
        shards = {file for key, file in self.index().items() if not any(part in key for part in self.unused)}
        return sorted(shards) or [_first(self.base, self._weight_candidates())]

    def tensor_names(self) -> list[str]:
        """What the checkpoint holds, if an index or a header that is already here can tell. Else empty."""
        try:
            with safe_open(_first(self.base, self._weight_candidates()), "numpy") as tensors:
                return list(tensors.keys())
        except (SafetensorError, OSError):
            return list(self.index())

    def fetch_weights(self) -> None:
        if _is_adapter(self.folder):
            _fetch_first(self.folder, ADAPTER_WEIGHTS)
        _fetch_first(self.base, self._weight_candidates())
        _fetch_all(self.base, [file for file in self.weights() if not file.is_file()])

    def fingerprint(self) -> tuple[str, str | None]:
        """To tell hosts' copies apart: digests of the config, and of samples of the weights if they are here."""
        settings, files = read_json(self.base / "config.json"), self.weights()
        if adapter := self.adapter_config:  # Each host may keep the base somewhere else.
            settings["adapter"] = adapter | {"base_model_name_or_path": None}
            files.append(self.adapter_weights)
        config = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        if not all(file.is_file() for file in files):
            return config, None
        weights = hashlib.sha256()
        for file in files:
            with file.open("rb") as stream:
                for sample in range(256):
                    stream.seek(file.stat().st_size * sample // 256)
                    weights.update(stream.read(4096))
        return config, weights.hexdigest()

    def _weight_candidates(self) -> tuple[str, ...]:
        config = self.base / "config.json"
        named = config.is_file() and read_json(config).get("transformers_weights")
        return (_inside(named, config),) if named else WEIGHTS


def find_model(name: str, options: EngineOptions, unused: tuple[str, ...] = ()) -> ModelFiles:
    """Only the small files are fetched."""
    base = folder = find_folder(name, options.revision, options.download_dir)
    is_whole = (folder / "config.json").is_file() and ModelFiles(folder, folder).has_weights
    if _is_adapter(folder) and (not is_whole or _is_snapshot(folder)):
        base = _find_base(folder, options)
    if not (base / "config.json").is_file():
        name = name if base == folder else f"{base}, the base of {name},"
        raise InvalidArgument(f"{name} has no config.json. Give a model saved by transformers. {NO_GGUF}", "model")
    return ModelFiles(folder, base, unused)


def find_folder(name: str, revision: str | None, download_dir: str | None) -> Path:
    """A local folder as it is, or a hub repository's small files."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path)
    if name.lower().endswith(".gguf"):
        raise InvalidArgument(f"{name} cannot be loaded. {NO_GGUF}", "model")
    return _fetch_small_files(name, revision, download_dir)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InvalidArgument(f"{file} is not a readable JSON object: {error}", "model") from None


def _find_base(folder: Path, options: EngineOptions) -> Path:
    config = folder / ADAPTER_CONFIG
    adapter = read_json(config)
    name = adapter.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise InvalidArgument(f"{config} names no base model. Set base_model_name_or_path.", "model")
    # A relative path was meant from where the training ran, which is taken to be a folder above the adapter.
    name, absolute = os.path.expanduser(name), Path(os.path.abspath(folder))
    near = {
        (place / name).resolve() for place in (absolute, *absolute.parents) if (place / name / "config.json").is_file()
    }
    found = near | ({Path(name).resolve()} if os.path.isdir(name) else set())
    if found and not os.path.isabs(name) and (len(found) > 1 or not near):
        places = " or ".join(map(str, sorted(found if near else found | {absolute.parent / name})))
        raise InvalidArgument(
            f"{config} names the base {name!r}, which could be {places}. Write its whole path.", "model"
        )
    try:
        base = found.pop() if found else find_folder(name, adapter.get("revision"), options.download_dir)
    except InvalidArgument as error:
        raise InvalidArgument(f"{config} names a base model, but {error}", "model") from None
    if _is_adapter(base):
        raise InvalidArgument(f"The base of {folder} is itself an adapter, {name}. Merge that one first.", "model")
    return base


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def _first(folder: Path, names: tuple[str, ...]) -> Path:
    return next((folder / name for name in names if (folder / name).is_file()), folder / names[0])


def _inside(name: Any, source: Path) -> str:
    if not isinstance(name, str) or os.path.isabs(name) or ".." in Path(name).parts:
        raise InvalidArgument(f"{source} names {name!r}, which is not a file in the model's folder.", "model")
    return name


# ---- The hub


def _fetch_small_files(name: str, revision: str | None, download_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]

    where: dict[str, Any] = {"revision": revision, "cache_dir": download_dir and os.path.expanduser(download_dir)}
    try:
        return Path(
            snapshot_download(
                name, allow_patterns=SMALL_FILES, ignore_patterns=OTHER_FOLDERS, tqdm_class=NoBar, **where
            )
        )
    except Exception as error:
        # Offline, a cache that another program filled may lack small files that nobody needs.
        if partial := getattr(error, "snapshot_path", None):
            log.warning("Using what is cached of %s. %s", name, _reason(error))
            return Path(partial)
        raise InvalidArgument(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face hub ({_reason(error)}). "
            f"Check the name{' and the revision' if revision else ''}; a private or gated model needs HF_TOKEN.",
            "model",
        ) from None


def _fetch_first(folder: Path, names: tuple[str, ...]) -> None:
    """Make sure of the first of these files that the model has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    for name in names:
        if (folder / name).is_file():
            return
        try:
            if _is_snapshot(folder):
                hf_hub_download(filename=name, **_source(folder))
                return
        except LocalEntryNotFoundError as error:  # The hub did not say whether there is such a file.
            if not any((folder / other).is_file() for other in names):
                raise _failed(name, error) from None
        except EntryNotFoundError:
            continue
        except Exception as error:
            raise _failed(name, error) from None
    message = f"{folder} has no {' or '.join(names)}. load_format='dummy' needs no weights. {NO_GGUF}"
    raise InvalidArgument(message, "model")


def _fetch_all(folder: Path, missing: list[Path]) -> None:
    if missing and _is_snapshot(folder):
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(
                allow_patterns=[file.relative_to(folder).as_posix() for file in missing], **_source(folder)
            )
        except Exception as error:
            raise _failed(missing[0].name, error) from None
    for file in missing:
        if not file.is_file():
            raise InvalidArgument(f"{folder} has no {file.name}, which its index names. Fetch it again.", "model")


def _is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def _source(snapshot: Path) -> dict[str, Any]:
    repository = snapshot.parent.parent
    name = repository.name.removeprefix("models--").replace("--", "/")
    return {"repo_id": name, "revision": snapshot.name, "cache_dir": repository.parent}


def _failed(name: str, error: Exception) -> InvalidArgument:
    message = f"{name} could not be fetched from the Hugging Face hub ({_reason(error)})."
    return InvalidArgument(f"{message} Check the network and the disk; a gated model needs HF_TOKEN.", "model")


def _reason(error: BaseException) -> str:
    """The library wraps what the hub answered in advice of its own."""
    cause = error.__cause__ if hasattr(error.__cause__, "response") and not hasattr(error, "response") else error
    return " ".join(str(cause).split())[:600]
