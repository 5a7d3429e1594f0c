"""Rewrites the parts of the manual that come from the code. Run `make docs`; a test fails while they are stale."""

import argparse
from pathlib import Path

from docs.vllm_tables import vllm_tables
from minidist import SamplingParams
from minidist.cli import COMMANDS
from minidist.common.flags import choices, flag
from minidist.common.options import EngineOptions, SpeculativeConfig
from minidist.common.validation import declared

ROOT = Path(__file__).parents[1]
CORE = ("engine", "kv", "model", "parallel", "worker")


def table(header: list[str], rows: list[list[object]]) -> str:
    return "".join("| " + " | ".join(map(str, row)) + " |\n" for row in (header, ["---"] * len(header), *rows))


def options(owner: type) -> str:
    rows: list[list[object]] = []
    for name, field in declared(owner, python_only=True).items():
        allowed = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
        rows.append([f"`{name}`", f"`{field.default!r}`", field.description + (allowed and f" One of {allowed}.")])
    return table(["Name", "Default", "Meaning"], rows)


def flags(command: str) -> str:
    def name(action: argparse.Action) -> str:
        return action.option_strings[0] if action.option_strings else str(action.metavar or action.dest)

    COMMANDS[command].add_flags(parser := argparse.ArgumentParser(add_help=False))
    shared = [flag(name) for name in declared(EngineOptions) | declared(SamplingParams)]
    own = [action for action in parser._actions if name(action) not in shared]
    return table(["Flag", "Meaning"], [[f"`{name(action)}`", (action.help or "") % vars(action)] for action in own])


def line_summary() -> str:
    def count(*rooms: str) -> str:
        files = [file for room in rooms for file in (ROOT / "minidist" / room).rglob("*.py")]
        return f"{round(sum(len(file.read_bytes().splitlines()) for file in files), -2):,}"

    rooms = ", ".join(f"`{room}/`" for room in CORE)
    return f"The five core folders ({rooms}) have {count(*CORE)} lines of Python, and the whole package {count('.')}.\n"


def pages() -> dict[Path, str]:
    """Each page's text, with what lies between `<!-- name -->` and `<!-- end -->` made anew."""
    parts = {"engine options": options(EngineOptions), "sampling options": options(SamplingParams)}
    parts |= {f"{command} flags": flags(command) for command in ("run", "serve")}
    parts |= {"line summary": line_summary()}
    parts |= {"speculative options": options(SpeculativeConfig)} | vllm_tables()
    texts = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
    for name, content in parts.items():
        (page,) = (page for page, text in texts.items() if f"<!-- {name} -->\n" in text)
        before, marker, rest = texts[page].partition(f"<!-- {name} -->\n")
        texts[page] = before + marker + content + rest[rest.index("<!-- end -->") :]
    return texts


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8", newline="\n")
