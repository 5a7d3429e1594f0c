"""Flags made from declared options, so that the command line and the Python API cannot drift apart."""

import argparse
import contextlib
import copy
import difflib
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from minidist.common import vllm_names
from minidist.common.errors import InvalidArgument
from minidist.common.options import DEFAULT_MODEL, EngineOptions
from minidist.common.validation import check_names, declared, parse_json

SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
}
TEXT_MARK = "\0"  # No word of a command line can hold it.


class Parser(argparse.ArgumentParser):
    """The word after a flag that takes `text` is that text, even if it begins with a dash or with a flag's name."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        text_flags = {name for action in self._actions if action.type is text for name in action.option_strings}
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            words.append(TEXT_MARK + word if words and words[-1] in text_flags else word)
        namespace, unknown = super().parse_known_args(words, namespace)
        known = [name for action in self._actions if action.help != argparse.SUPPRESS for name in action.option_strings]
        for word in unknown:
            if close := difflib.get_close_matches(word.partition("=")[0], known, n=1, cutoff=0.75):
                raise InvalidArgument(f"Unknown flag {word!r}. Did you mean {close[0]}?")
        return namespace, unknown


def text(word: str) -> str:
    return word.removeprefix(TEXT_MARK)


class EngineArgs:
    """As in vLLM's examples: `EngineArgs.add_cli_args(parser)`, then `LLM(**vars(parser.parse_args()))`."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_engine_flags(parser)
        return parser


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """`cli.parse` moves its value to `model`."""
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --model.")


def add_engine_flags(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="A hub name or a folder. Default: %(default)s.")
    add_declared(parser, EngineOptions, "engine options", names)


def add_declared(parser: argparse.ArgumentParser, owner: type, title: str, names: Collection[str] | None) -> None:
    """A flag that is not given stays out of the namespace, and so the declared default applies."""
    group = parser.add_argument_group(title)
    for name, field in declared(owner).items():
        if names is None or name in names:
            default = "" if field.default in (None, ()) else f" Default: {field.default}."
            how = _how_to_read(name, list(_parts(field.annotation)))
            group.add_argument(flag(name), default=argparse.SUPPRESS, help=f"{field.description}{default}", **how)


def given(arguments: argparse.Namespace, owner: type) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in declared(owner)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices(annotation: Any) -> list[str]:
    return [part for part in _parts(annotation) if isinstance(part, str)]


def _parts(annotation: Any) -> Iterator[Any]:
    """All that a type mentions. Of `list[int] | None`, that is list, int and NoneType."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    yield origin or annotation
    for argument in arguments[:1] if origin is Annotated else arguments:
        yield from _parts(argument)


def _how_to_read(name: str, parts: list[Any]) -> dict[str, Any]:
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    if dict in parts:
        return {"type": _json, "metavar": "JSON"}
    if list in parts or name == "plugins":
        return {"action": "extend", "nargs": "+", "type": int if int in parts else text}
    if Literal in parts:
        return {"type": partial(_respelled, name, str), "choices": [part for part in parts if isinstance(part, str)]}
    if str in parts:
        return {"type": text} if name == "chat_template" else {}
    return {"type": partial(_respelled, name, _integer_or_none if int in parts else float), "metavar": "N"}


def _respelled(name: str, convert: Callable[[str], Any], word: str) -> Any:
    """The value, which may be in vLLM's spelling: `--dtype half`, or `--max-model-len 4k`."""
    try:
        return convert(str(vllm_names.engine_options({name: word}).get(name)))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _integer_or_none(word: str) -> int | None:
    return None if word.lower() == "none" else int(word)


def _json(word: str) -> Any:
    """JSON as it is, or @FILE for the JSON in a file."""
    try:
        return parse_json(Path(word[1:]).read_bytes() if word.startswith("@") else word)
    except (InvalidArgument, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


# ---- vLLM's launch lines


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Its own flags, its short ones, and underscores for dashes. Call it last. None of them shows in the help."""
    for name in {name for rule in vllm_names.ENGINE for name in rule.names} - declared(EngineOptions).keys():
        rules = [rule for rule in vllm_names.ENGINE if name in rule.names]
        is_switch = name.startswith("enable_") or any(rule.is_switch for rule in rules)
        flags = [flag(name), flag(f"no_{name}")] if is_switch else [flag(name)]
        how: dict[str, Any] = {"nargs": 0 if is_switch else "?", "const": True, "default": argparse.SUPPRESS}
        parser.add_argument(*flags, action=_VllmFlag, help=argparse.SUPPRESS, **how)
    for action in list(parser._actions):
        underscored = [re.sub(r"(?<=\w)(?<!--no)-", "_", name) for name in action.option_strings]
        alias = copy.copy(action)
        alias.option_strings = [*set(underscored) - set(action.option_strings), *SHORT_FLAGS.get(action.dest, ())]
        alias.help = argparse.SUPPRESS
        if alias.option_strings:
            parser._add_action(alias)


class _VllmFlag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        if self.nargs == 0:
            value = not str(option_string).startswith("--no-")
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            value = json.loads(value)
        options = vllm_names.engine_options({self.dest: value})
        check_names(options, declared(EngineOptions), "option")
        vars(namespace).update(options)
