"""Brings a learner's file from the ten-stage course up to date, when they ask for it.

Their file and a fresh copy are merged by the names of their definitions. Whatever they wrote stays where it is,
whatever is new goes where the fresh copy has it, and only given code that has changed is replaced.
"""

import ast
import re
import textwrap
import tokenize
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import ModuleType

from course import working_copy

FIRST_NEW_STAGE = 8
NEWS = """\
{path} is from the course of ten stages, which now has eleven. Your work still counts. What is new:
  Stages 1 to 7  have the same tasks. Their checks catch more, so one may show a mistake that used to pass.
  Stage 8        is new: sampling.
  Stage 9        is speculation, which was 8. You also write schedule and draft_by_model, and verify must now sample.
                 guess_by_lookup is now called draft_by_lookup.
  Stage 10       is tensor parallelism, which was 9. Your shard and project_back stay, and three functions join them.
  Stage 11       is the split, which was 10. Decode now pulls, and five methods take over from prefill and decode_step.
To get the new stages, run: {command}
That keeps every function that you wrote, and first saves a copy of the file as it is, which still runs.
"""
REWORDED = {
    r"^# ---- (Stage 9|Stage 10|The program): .*\n\n*": "",  # These headings come back with the new code.
    r"^# ---- Stage 8: ": "# ---- Stage 9: ",
    r"grown in ten stages": "grown in eleven stages",
    r"^import pickle\n": "import pickle\nimport sys\n",
    r'"config.json"\)\).read_text': '"config.json")).read_bytes',
    r"\bguess_by_lookup\b": "draft_by_lookup",
    r"\bnum_guesses\b": "num_draft_tokens",
    r"class SpeculatingEngine\(SwappingEngine": "class SpeculatingEngine(SamplingEngine",
}
# Given code that has changed, has gone, or has become a task.
REPLACED = ["SpeculatingEngine.guess", "SpeculatingEngine.schedule", "ShardedModel.__init__", "run_rank", "main"]
# Tasks that have moved or gone. One that is not yet begun gives way to what the fresh copy has.
MOVED = ["draft_by_lookup", "SpeculatingEngine.verify", "ShardedModel.shard", "ShardedModel.project_back"]
RETIRED = ["prefill", "decode_step"]
DOCSTRING = re.compile(r'""".*?"""', re.DOTALL)


@dataclass
class Definition:
    """A statement of the file or of a class."""

    name: str  # Empty for one that defines nothing.
    node: ast.stmt
    above: str  # The blank lines and comments before it.
    text: str


def is_outdated(module: ModuleType) -> bool:
    return hasattr(module, "guess_by_lookup") and not hasattr(module, "SamplingEngine")


def run(path: Path) -> str:
    """Upgrade the file, and say what was done."""
    with tokenize.open(path) as file:
        source, encoding, newline = file.read(), file.encoding, "\r\n" if file.newlines == "\r\n" else "\n"
    for old, new in REWORDED.items():
        source = re.sub(old, new, source, flags=re.MULTILINE)
    merged = merge(source.rstrip() + "\n", working_copy.unfilled())
    copies = (path.with_name(f"{path.stem}.old{number or ''}.py") for number in count())
    copy = next(copy for copy in copies if not copy.exists())
    copy.write_bytes(path.read_bytes())
    path.write_text(merged, encoding=encoding, newline=newline)
    return (
        f"Upgraded {path}, and saved it as it was in {copy}. Every function that you wrote is still there.\n"
        "The docstring of verify is new, and this given code was replaced, with any changes of yours to it:\n"
        f"  {', '.join(REPLACED)}"
    )


def merge(their_source: str, fresh_source: str, owner: str = "") -> str:
    """Two files as one. With an `owner` such as "Sequence.", the two sources are that class instead."""
    (theirs, rest), (fresh, _) = definitions(their_source, owner), definitions(fresh_source, owner)
    indent = theirs[0].text[: theirs[0].node.col_offset]
    for old in theirs:
        if old.name in REPLACED or (old.name in MOVED + RETIRED and is_not_begun(old)):
            old.text = ""
        elif old.name in RETIRED:
            old.above += "# Your work from the course of ten stages. Nothing calls it now.\n"

    place = 0  # The last of their definitions that the fresh copy has too. A new one goes after it.
    for new in (definition for definition in fresh if definition.name):
        new.text = textwrap.indent(textwrap.dedent(new.text), indent)
        names = [definition.name for definition in theirs]
        if new.name not in names:
            place += 1
            theirs.insert(place, new)
            continue
        place = names.index(new.name)
        old = theirs[place]
        if not old.text:
            old.text = new.text
        elif isinstance(old.node, ast.ClassDef):
            old.text = merge(old.text, new.text, f"{old.name}.")
        elif old.name == "SpeculatingEngine.verify":
            old.text = DOCSTRING.sub(DOCSTRING.findall(new.text)[0], old.text, count=1)
    return "".join(kept.above + kept.text for kept in theirs if kept.text or kept.above.strip()) + rest


def definitions(source: str, owner: str) -> tuple[list[Definition], str]:
    """The statements of a file or of a class, and the text that follows the last of them."""
    body = ast.parse(source).body
    if owner and isinstance(body[0], ast.ClassDef):
        body = body[0].body
    lines, found, end = re.findall(r".*\n", source), [], 0
    for node in body:
        first = max(end, min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1)
        above, end = "".join(lines[end:first]), node.end_lineno or end
        while end < len(lines) and re.match(rf"[ \t]{{{node.col_offset + 1},}}#", lines[end]):
            end += 1  # A comment at the end of its body belongs to it.
        name = getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "")
        found.append(Definition(name and owner + name, node, above, "".join(lines[first:end])))
    return found, "".join(lines[end:])


def is_not_begun(task: Definition) -> bool:
    """Whether it holds only its docstring and the `raise`, without so much as a comment."""
    body = getattr(task.node, "body", [])
    return len(body) == 2 and isinstance(body[1], ast.Raise) and "#" not in task.text
