"""All that decides an answer, other than its row. A run reuses an answer only if a fresh run would give the same.

The flags, the model's files and the engine's number type hold for a whole result file. The context is kept with each
answer instead: it follows the memory that happens to be free, and most answers never come near its end.
"""

import argparse
import dataclasses
import hashlib
import json
import logging
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from minidist.batch.tasks import COMPLETION_TOKENS, Task, digest
from minidist.common.errors import InvalidArgument
from minidist.common.flags import given
from minidist.common.options import EngineOptions
from minidist.common.plugins import load_plugins
from minidist.common.sampling_params import SamplingParams
from minidist.common.validation import Json
from minidist.llm import LLM
from minidist.model.loading.files import ADAPTER_CONFIG, read_json
from minidist.model.resolve import resolve
from minidist.text.chat.template import read_template
from minidist.text.request import Request

log = logging.getLogger(__name__)
Contexts = tuple[int, int | None]  # The least and the most that give the same answer. None is no limit.
# Where and how fast the model runs. Every other option, one that is added later too, is taken to change answers.
MAY_DIFFER_ON_RESUME = {
    *("device", "download_dir", "enforce_eager", "speculative_config", "trace"),
    *("max_num_seqs", "max_num_batched_tokens", "scheduling_policy", "enable_prefix_caching", "block_size"),
    *("gpu_memory_utilization", "kv_cache_size", "num_device_blocks", "swap_space", "num_cpu_blocks"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "prefill", "decode"),
    *("listen", "join_timeout", "step_timeout", "worker_processes", "threads_per_rank"),
}
KNOWN_BY_CONTENT = {"revision", "tokenizer", "chat_template", "plugins", "dtype"}  # What they lead to counts instead.
# What is read of a model's folder besides its weights. A README or a trainer's state beside them is not.
SMALL_FILES = (
    *("*config.json", "config_*.json", "*.index.json", "modules.json", "[0-9]_*/*"),
    *("*token*.json", "*.model", "*.model.*", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*"),
)


def flags_digest(arguments: argparse.Namespace) -> str:
    options = {name: value for name, value in _options(arguments).items() if name not in KNOWN_BY_CONTENT}
    return digest([_prompting(arguments), sorted(given(arguments, SamplingParams).items()), sorted(options.items())])


def _prompting(arguments: argparse.Namespace) -> tuple[bool, str | None, str | None]:
    return arguments.chat or arguments.system is not None, arguments.system, arguments.prompt_template


def _options(arguments: argparse.Namespace) -> Json:
    """The engine's options that can change an answer. Defaults are left out, so a new option changes no digest."""
    engine = EngineOptions(**given(arguments, EngineOptions))
    fields = [field for field in dataclasses.fields(engine) if field.name not in MAY_DIFFER_ON_RESUME]
    return {field.name: getattr(engine, field.name) for field in fields if getattr(engine, field.name) != field.default}


def model_digest(model: str, options: EngineOptions) -> str:
    """Of every byte that is read for the model, and of no name or path."""
    paths = [path for path in _plugin_files(tuple(options.plugins)) + _model_files(model, options) if path.is_file()]
    with ThreadPoolExecutor(8) as threads:
        contents = list(dict.fromkeys(threads.map(_file_digest, paths)))  # A copy of a file adds nothing.
    return digest([contents, options.chat_template and read_template(options.chat_template)])


def _model_files(name: str, options: EngineOptions) -> list[Path]:
    model = resolve(name, options)  # First, so that a model that we cannot run is refused before it is downloaded.
    folders = model.files.folder, model.files.base, model.tokenizer_folder
    small = [path for folder in folders for pattern in SMALL_FILES for path in sorted(folder.glob(pattern))]
    if options.load_format == "dummy":
        return small
    if not options.listen:
        model.files.fetch_weights()
    return small + model.files.weights() + ([model.files.adapter_weights] if model.files.adapter_config else [])


@cache  # A module is imported only once.
def _plugin_files(plugins: tuple[str, ...]) -> list[Path]:
    """The plugins, and the modules that they import, other than libraries and our own."""
    before, packages = set(sys.modules), {name.partition(".")[0] for name in plugins}
    load_plugins(EngineOptions(plugins=plugins))
    paths = []
    for name in [*plugins, *sorted(sys.modules.keys() - before)]:
        path, package = Path(getattr(sys.modules[name], "__file__", None) or ""), name.partition(".")[0]
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if package in packages or not (is_installed or package == "minidist" or package in sys.stdlib_module_names):
            paths.append(path)
    return paths


def _file_digest(path: Path) -> str:
    if path.name == ADAPTER_CONFIG:
        return digest(read_json(path) | {"base_model_name_or_path": None, "revision": None})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def engine_identity(llm: LLM) -> str:
    """What only a running engine knows: the type that dtype="auto" came to, and weights that only other hosts have."""
    ranks = [rank.ready for rank in llm.ranks()]
    dtype = ranks[0].dtype
    if llm.options.listen and not all(path.is_file() for path in _model_files(llm.model, llm.options)):
        return f"{dtype} {digest(sorted({rank.weights_digest for rank in ranks}))}"
    return dtype


def contexts_for(requests: Sequence[Request], context: int) -> Contexts:
    """An answer that reached the context's end holds for that context alone, and any other for all that it fits."""

    def tokens(request: Request) -> int:
        generated = max(len(choice.token_ids) for choice in request.output.outputs)
        leaves_room = request.params.truncate_prompt_tokens == -1  # The prompt was cut so that max_tokens would fit.
        return len(request.output.prompt_token_ids) + (request.max_output_tokens if leaves_room else generated)

    least = max(map(tokens, requests), default=0)
    return least, (context if least >= context else None)


class Migration:
    """Reads the `source` of an answer of format 1 or 2, which no other code knows about.

    Both know the model only by its name. Format 2 has a digest of that and the flags, and a key for each row. Format 1
    has one digest of the name, some flags and all the rows, so rows may have been added, but only at the end.
    """

    def __init__(self, arguments: argparse.Namespace, tasks: list[Task]) -> None:
        self._arguments, self._tasks, self._by_key = arguments, tasks, {task.key: task for task in tasks}
        sampling = given(arguments, SamplingParams)
        self._digests = self._old_digests(sampling)
        if sampling.get("max_tokens") == COMPLETION_TOKENS:  # That was the default for every row.
            self._digests |= self._old_digests({name: sampling[name] for name in sampling.keys() - {"max_tokens"}})
        takes_default = (task for task in tasks if "max_tokens" not in sampling | task.fields)
        self._default_has_changed = any("max_tokens" in task.defaults for task in takes_default)
        log.warning("%s is from an older minidist, which noted the model's name but not its weights.", arguments.output)

    def __call__(self, result: Json) -> tuple[str, Contexts] | None:
        """The answer's key and contexts. None if it was made with other settings."""
        source = result["source"]
        if str(source.get("settings", source["input"])) not in self._digests:
            return None
        if self._default_has_changed:
            raise InvalidArgument(
                f"{self._arguments.output} is from an older minidist, in which chats and structured outputs also ended "
                f"after {COMPLETION_TOKENS} tokens. To resume it, add --max-tokens {COMPLETION_TOKENS}. "
                "To get whole answers in place of those, add --overwrite."
            )
        if source["format"] == 1:
            task: Task | None = self._tasks[source["row"]]
        else:
            with_position = f"{source['input'].partition('.')[0]}@{source['row']}"
            task = self._by_key.get(with_position) or self._by_key.get(source["input"])
        if task is None or task.error:
            return "", (0, None)
        # The context is not on record, so an answer that depended on it is computed again.
        met_context = task.cut_by(result) == "context" or task.options.get("truncate_prompt_tokens") == -1
        return task.key, (0, 0 if met_context else None)

    def _old_digests(self, sampling: Json) -> set[str]:
        arguments, options = self._arguments, _options(self._arguments)
        if os.path.isfile(options.get("chat_template", "")):
            options["chat_template"] = Path(options["chat_template"]).read_text("utf-8", "replace")
        name = os.path.normpath(arguments.model)
        digests = {digest([name, _prompting(arguments), sorted(sampling.items()), sorted(options.items())])}
        if arguments.system is None and arguments.prompt_template is None:  # Format 1 had neither.
            opening = json.dumps([arguments.model, arguments.chat, sampling, []], sort_keys=True).removesuffix("]]")
            so_far = hashlib.sha256(opening.encode())
            for task in self._tasks:
                so_far.update((", " * bool(task.position) + json.dumps(task.row.fields, sort_keys=True)).encode())
                (ending_here := so_far.copy()).update(b"]]")
                digests.add(ending_here.hexdigest()[:16])
        return digests
