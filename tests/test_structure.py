"""Imports point down only, and the parts that decide never touch a tensor."""

import ast
import re
import subprocess

import pytest

from tests.processes import ROOT, python

LEVELS = [
    {"cli"},
    {"tools"},
    {"batch"},
    {"serving"},
    {"llm"},
    {"trace"},
    {"text"},
    {"engine"},
    {"cluster"},
    {"worker"},
    {"model", "kv"},
    {"parallel"},
    {"ops"},
    {"platform"},
    {"common"},
]
NO_TORCH = ["cli", "batch", "serving", "llm", "text", "trace", "engine", "common"]


def part(module):
    return module.split(".")[1]


def level(module):
    (number,) = (number for number, names in enumerate(LEVELS) if part(module) in names)
    return number


def imports():
    """What runs on import. A `__main__.py` is a program that nothing imports, and the top `__init__.py` is the API."""
    for file in (ROOT / "minidist").rglob("*.py"):
        if file.name == "__main__.py" or file == ROOT / "minidist/__init__.py":
            continue
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        at_run_time = re.sub(r"\nif TYPE_CHECKING:\n(    .*\n)+", "", file.read_text())
        for node in ast.walk(ast.parse(at_run_time)):
            if isinstance(node, ast.ImportFrom):
                yield module, node.module
            elif isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)


def test_imports_point_down():
    ours = [(a, b) for a, b in imports() if b.startswith("minidist.") and part(a) != part(b)]
    assert len(ours) > 100
    assert [(a, b) for a, b in ours if level(b) <= level(a)] == []


def test_those_who_decide_import_no_torch_and_the_scheduler_no_clock():
    with_torch = {a for a, b in imports() if part(a) in NO_TORCH and b.split(".")[0] == "torch"}
    assert with_torch <= {"minidist.engine.weight_updates"}  # It is handed a trainer's tensors.
    assert [
        (a, b)
        for a, b in imports()
        if a in ("minidist.engine.scheduler", "minidist.kv.cache") and b in ("time", "os", "logging", "threading")
    ] == []


def test_ops_see_no_requests_and_the_tools_nothing_behind_the_handle():
    requests = ("minidist.common.plans", "minidist.common.sampling_params")
    assert [(a, b) for a, b in imports() if part(a) == "ops" and b in requests] == []
    tools = [file for room in ("batch", "serving", "tools") for file in (ROOT / "minidist" / room).glob("*.py")]
    assert [file.name for file in tools if re.search(r"llm\._|\._engine\b", file.read_text())] == []


@pytest.mark.processes
@pytest.mark.parametrize(("module", "heavy"), [("cli", "torch"), ("worker.startup", "transformers"), ("cli", "flask")])
def test_a_module_does_not_pull_in_what_it_does_not_need(module, heavy):
    assert (
        subprocess.run(python("-c", f"import sys, minidist.{module}; sys.exit({heavy!r} in sys.modules)")).returncode
        == 0
    )
