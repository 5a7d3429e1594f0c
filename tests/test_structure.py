"""Imports point down only, and the parts that decide never touch a tensor."""

import ast
import subprocess

import pytest

from tests.processes import ROOT, python

LEVELS = [
    {"__main__", "__init__"},
    {"cli"},
    {"serving", "planning"},
    {"llm"},
    {"admission", "progress", "tracing"},
    {"generation"},
    {"engine", "text"},
    {"scheduling", "worker"},
    {"model"},
    {"ops"},
]  # Below them all lies plain data: every other module, and `model.spec`.
NO_TORCH = ["cli", "serving", "llm", "admission", "generation", "text", "tracing", "scheduling"]


def part(module):
    return "spec" if module == "minidist.model.spec" else module.split(".")[1]


def level(module):
    return next((number for number, names in enumerate(LEVELS) if part(module) in names), len(LEVELS))


def imports():
    for file in (ROOT / "minidist").rglob("*.py"):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield module, node.module
            elif isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)


def test_imports_point_down():
    ours = [(a, b) for a, b in imports() if b.startswith("minidist.") and part(a) != part(b)]
    assert len(ours) > 100
    assert [(a, b) for a, b in ours if level(b) <= level(a) and level(b) < len(LEVELS)] == []


def test_those_who_decide_import_no_torch_and_the_scheduler_no_clock():
    assert [(a, b) for a, b in imports() if part(a) in NO_TORCH and b.split(".")[0] == "torch"] == []
    assert [
        (a, b) for a, b in imports() if part(a) == "scheduling" and b in ("time", "os", "logging", "threading")
    ] == []


@pytest.mark.processes
@pytest.mark.parametrize(
    ("module", "heavy"), [("cli.main", "torch"), ("worker.startup", "transformers"), ("cli.main", "flask")]
)
def test_a_module_does_not_pull_in_what_it_does_not_need(module, heavy):
    assert (
        subprocess.run(python("-c", f"import sys, minidist.{module}; sys.exit({heavy!r} in sys.modules)")).returncode
        == 0
    )
