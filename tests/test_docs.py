"""The manual cannot go stale: its links lead to code that exists, and its tables are current."""

import ast
import re

import pytest

from docs.generate import pages
from tests.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]


def defines(file, dotted):
    body = ast.parse(file.read_text("utf-8")).body
    for name in dotted.split("."):
        body = next((node.body for node in body if getattr(node, "name", None) == name), None)
        if body is None:
            return False
    return True


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_headings_and_definitions_that_exist(page):
    for label, path, heading in re.findall(r"\[([^\[\]]+)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        if target.suffix == ".py" and label.startswith("`"):
            assert path.endswith(label.strip("`")) or defines(target, label.strip("`")), label


def test_generated_tables_are_current():
    assert [page.name for page, text in pages().items() if page.read_text("utf-8") != text] == [], "Run `make docs`."
