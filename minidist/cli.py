"""The `minidist` command. Exit status: 0 done, 1 some or all of the work failed, 2 bad usage."""

import argparse
import io
import os
import sqlite3
import sys
from collections.abc import Sequence

from minidist.batch import run
from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.flags import Parser, add_vllm_flags
from minidist.common.options import DEFAULT_MODEL
from minidist.common.version import VERSION
from minidist.platform.logs import BackgroundStream, flush, show_logs
from minidist.serving import serve
from minidist.tools import bench, chat, check, plan

COMMANDS = {"chat": chat, "run": run, "serve": serve, "bench": bench, "plan": plan, "check": check}


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="minidist", description="An LLM inference engine in plain PyTorch.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_flags(command)
        add_vllm_flags(command)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    arguments = build_parser().parse_args(words)
    if model := getattr(arguments, "model_argument", None):
        if arguments.model is not DEFAULT_MODEL and arguments.model != model:
            raise InvalidArgument("The model is named twice, as an argument and by --model. Leave one out.")
        if arguments.command == "run" and " " in model and not os.path.exists(model):
            raise InvalidArgument(f"There is no model {model!r}. If that is a prompt, put --prompt before it.")
        arguments.model = model
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if sys.stderr is None:  # After 2>&-, a result file could be given that number, and with it the workers' logs.
        _discard(2)
        sys.stderr = open(2, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # On Windows, a pipe or a file would get the code page.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        arguments = parse(words)
        show_logs()
        return int(COMMANDS[arguments.command].main(arguments))
    except BrokenPipeError:  # As in `minidist run | head`.
        _discard(sys.stdout.fileno())
        return 1
    except (InvalidArgument, EngineError, OSError, sqlite3.OperationalError) as error:
        BackgroundStream().write(f"minidist {words[0]}: {error}\n")  # After the logs that are on their way.
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        if flush():
            _check_stderr()


def _check_stderr() -> None:
    """If its reader has left, what is stuck in its buffer would turn the exit status into 120."""
    try:
        sys.stderr.flush()
    except OSError:
        _discard(sys.stderr.fileno())


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    os.set_inheritable(descriptor, True)
