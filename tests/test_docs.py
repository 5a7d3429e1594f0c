"""The manual cannot go stale: its links lead to code that exists, its tables are current, and the guide runs."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import pages
from tests.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]
CHAPTERS = sorted((ROOT / "docs/guide").glob("[0-9]*.md"))


def defines(file, dotted):
    body = ast.parse(file.read_text()).body
    for name in dotted.split("."):
        body = next((node.body for node in body if getattr(node, "name", None) == name), None)
        if body is None:
            return False
    return True


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_headings_and_definitions_that_exist(page):
    for label, path, heading in re.findall(r"\[([^\[\]]+)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        if target.suffix == ".py" and label.startswith("`"):
            assert defines(target, label.strip("`")), label


def test_generated_tables_are_current():
    assert [page.name for page, text in pages().items() if page.read_text() != text] == [], "Run `make docs`."


@pytest.mark.hub
@pytest.mark.processes
@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.stem)
def test_a_chapters_commands_run(chapter, tmp_path):
    for folder in ("examples", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands = "".join(re.findall(r"```sh\n(.*?)```", chapter.read_text(), re.DOTALL)).splitlines()
    assert commands
    for command in commands:
        run = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert run.returncode == 0 and run.stdout.strip(), (command, run.stderr)
