"""Extension points. A plugin is a module that calls a `register_*` function when it is imported."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.validation import check_names, check_number


class Policy(NamedTuple):
    priority: Callable[..., Any]
    every: int | None = None


class RunByRanks(dict[str, Callable[..., Any]]):
    """The driver has checked the name. So if a rank lacks it, it was registered in the driver's process alone."""

    def __missing__(self, name: str) -> NoReturn:
        raise LookupError("the workers do not have it. Register it in a module, and name that in the option plugins.")


ARCHITECTURES: dict[str, Callable[..., Any]] = {}
BUILT_IN: dict[str, Callable[..., Any]] = {}  # Our own architectures, even those that a plugin has replaced.
LOGITS_PROCESSORS = RunByRanks()
LAYER_HOOKS = RunByRanks()
SCHEDULING_POLICIES: dict[str, Policy] = {}


def register_architecture(name: str, describe: Callable[..., Any], *, like: str | None = None) -> None:
    """Load checkpoints whose config.json lists `name` under "architectures".

    `describe(config)` takes the config as a dict and returns a `ModelSpec`. With `like`, the name of a known
    architecture, it is called as `describe(config, spec)`, where `spec` is how that one reads the same config.
    """
    known = BUILT_IN if like == name else ARCHITECTURES
    ARCHITECTURES[name] = (lambda config: describe(config, known[like](config))) if like else describe


def register_logits_processor(name: str, process: Callable[..., Any]) -> None:
    """Let requests ask for `SamplingParams(logits_processors={name: argument})`.

    `process(logits, prompt_ids, output_ids, argument)` edits one row of float32 logits in place, or returns a new
    row. It should keep no state: after a restart or a KV transfer, another process calls it.
    """
    LOGITS_PROCESSORS[name] = process


def register_layer_hook(name: str, hook: Callable[..., Any]) -> None:
    """Let requests ask for `SamplingParams(layer_hooks={name: argument})`.

    `hook(hidden, layer, positions, argument)` is called after every layer, with one request's rows of the step.
    It edits them in place, or returns new rows, or returns None. Like a logits processor, it should keep no state.
    """
    LAYER_HOOKS[name] = hook


def register_scheduling_policy(name: str, priority: Callable[..., Any], *, every: int | None = None) -> None:
    """Let an engine be started with `scheduling_policy=name`.

    `priority(sequence)` returns a number when a sequence arrives. The lowest is served first and preempted last. It
    may read the sequence's `num_prompt_tokens`, `num_output_tokens`, `max_len` and `params`.

    With `every`, it is asked again each time that a sequence has generated so many more tokens, and a waiting
    sequence preempts those that it then ranks above.
    """
    SCHEDULING_POLICIES[name] = Policy(priority, every if every is None else check_number("every", every, int, 1))


def load_plugins(options: EngineOptions) -> None:
    for name in options.plugins:
        if os.getcwd() not in sys.path:  # An installed command, unlike `python -m`, does not look here by itself.
            sys.path.append(os.getcwd())
        try:
            importlib.import_module(name)
        except Exception as error:
            message = f"The plugin {name!r} could not be imported: {type(error).__name__}: {error}"
            raise InvalidArgument(message, "plugins") from error
    check_names([options.scheduling_policy], ["fcfs", *SCHEDULING_POLICIES], "scheduling policy")
