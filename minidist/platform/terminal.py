"""Text for a person at a terminal, and the lines that the person types."""

import contextlib
import io
import re
import sys
from collections.abc import Generator
from typing import TextIO

from minidist.common.outputs import Delta

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
CTRL_D = "\x04"  # A Windows console hands it over as a character.


def escaped(text: str) -> str:
    """A terminal must not be steered by a model's or a prompt's control characters."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def show(text: str, stream: TextIO, dim: bool = False) -> None:
    """A pipe or a file gets the text as it is."""
    if stream.isatty():
        text = f"\x1b[2m{escaped(text)}\x1b[0m" if dim else escaped(text)
    print(text, end="", file=stream, flush=True)


def show_answer(deltas: Generator[Delta, None, None]) -> None:
    """The text goes to standard output as it comes, and any reasoning, dimmed, to standard error."""
    after_reasoning = False
    try:
        for delta in deltas:
            if delta.reasoning:
                show(delta.reasoning, sys.stderr, dim=True)
                after_reasoning = True
            if delta.text and after_reasoning:
                show("\n\n", sys.stderr)
                after_reasoning = False
            show(delta.text, sys.stdout)
    finally:
        deltas.close()  # On Ctrl-C, this aborts the request.
        show("\n", sys.stdout)


def set_up_input() -> None:
    """A terminal gets line editing, and takes pasted lines as one. A pipe is UTF-8, whatever the code page."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself.
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")


def read_line() -> str:
    """Raises `EOFError` at the end of the input."""
    prompt = "> " if sys.stdin.isatty() else ""
    if not sys.stdout.isatty():  # `input` would write the prompt among the answers.
        show(prompt, sys.stderr)
        prompt = ""
    if (line := input(prompt)) == CTRL_D:
        raise EOFError
    return line
