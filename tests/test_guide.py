"""Each of the guide's commands prints what its chapter says that it prints.

A chapter quotes some lines under each `$ command`. They must all appear, in that order, and `...` matches any text.
"""

import re
import runpy
import shlex
import shutil
import sys
from itertools import chain

import pytest
import torch

import course.__main__
import minidist.cli
from benchmarks import step_profile
from course import solution
from course.stages import STAGES
from minidist.common import plugins
from minidist.tools import search
from tests import tiny
from tests.processes import ROOT

GUIDE = ROOT / "docs/guide"
# Nothing that is quoted of these depends on the model, so a tiny one saves time.
ANY_MODEL = ("minidist bench", "--prefill", "step_profile")
BARS = {"swap.html": "swapped", "split.html": "migration"}  # What the reader is told to look for in each trace.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), vocab_size=49152)  # The profile's token ids need that.


def quoted_commands():
    for chapter in [*sorted(GUIDE.glob("[0-9]*.md")), GUIDE / "race.md"]:
        text = "".join(re.findall(r"```console\n(.*?)```", chapter.read_text("utf-8"), re.DOTALL))
        for number, session in enumerate(re.split(r"^\$ ", text, flags=re.MULTILINE)[1:], 1):
            command, *lines = session.splitlines()
            if "steps.py" in command:
                marks = []
            elif command.startswith("minidist plan"):
                marks = [pytest.mark.slow]
            else:
                marks = [pytest.mark.hub, pytest.mark.processes]
            yield pytest.param(command, lines, id=f"{chapter.stem}-{number}", marks=marks)


def run(words, quoted, monkeypatch):
    """In this process where that is possible, since starting Python with torch takes seconds."""
    match words:
        case ["make", "course", variable]:  # Only the rows that are quoted, since a whole lab takes up to a minute.
            values = dict.fromkeys(line.split()[0] for line in quoted if re.match(r" *[\d.]+  ", line))
            lab = ["--lab", variable.removeprefix("LAB="), "--values", *values]
            assert course.__main__.main([*lab, "--file", solution.__file__]) == 0
        case ["minidist", "bench", *arguments]:
            assert minidist.cli.main(["bench", *arguments, "--no-worker-processes"]) == 0
        case ["minidist", "plan", *arguments]:  # Only the verdict is quoted, which the shortest simulation gives too.
            monkeypatch.setattr(search, "MOST_SIMULATED_REQUESTS", search.LEAST_SIMULATED_REQUESTS)
            assert minidist.cli.main(["plan", *arguments]) == 0
        case ["minidist", *arguments]:
            assert minidist.cli.main(arguments) == 0
        case ["python", "-m", "benchmarks.step_profile", *arguments]:
            for owner, name in chain(*step_profile.PARTS.values()):  # It wraps these in timers, which must go again.
                monkeypatch.setattr(owner, name, getattr(owner, name))
            monkeypatch.setattr(sys, "argv", ["step_profile", *arguments])
            step_profile.main()
        case ["python", script, *arguments]:
            monkeypatch.setattr(sys, "argv", [script, *arguments])
            runpy.run_path(script, run_name="__main__")
        case _:
            pytest.fail(f"This test cannot run {words}.")


def first_missing(quoted, output):
    printed = (" ".join(line.split()) for line in output.splitlines())
    for line in quoted:
        pattern = re.escape(" ".join(line.split())).replace(re.escape("..."), ".*")
        if not any(re.fullmatch(pattern, candidate) for candidate in printed):
            return line
    return None


@pytest.mark.parametrize(("command", "quoted"), list(quoted_commands()))
def test_a_command_prints_what_its_chapter_quotes(command, quoted, model, tmp_path, monkeypatch, capfd):
    shutil.copytree(ROOT / "examples/guide", tmp_path / "examples/guide")
    shutil.copytree(ROOT / "examples/models", tmp_path / "examples/models")
    monkeypatch.chdir(tmp_path)
    words = shlex.split(command) + (["--model", model] if any(part in command for part in ANY_MODEL) else [])
    run(words, quoted, monkeypatch)
    output = capfd.readouterr().out
    assert first_missing(quoted, output) is None, output
    if not quoted:
        trace = words[words.index("--trace") + 1]
        assert f'["{BARS[trace]}",' in (tmp_path / trace).read_text("utf-8")


def test_a_quotation_that_differs_or_is_out_of_order_is_noticed():
    output = "step 1\n  took   35 ms\n"
    assert first_missing(["step 1", "took ... ms"], output) is None
    assert first_missing(["step 2"], output) == "step 2"
    assert first_missing(["took ... ms", "step 1"], output) == "step 1"


def test_no_chapter_has_a_command_that_goes_unchecked():
    assert [chapter.name for chapter in GUIDE.glob("[0-9]*.md") if "```sh" in chapter.read_text("utf-8")] == []


def test_every_chapter_ends_with_its_readings():
    for chapter in GUIDE.glob("[0-9]*.md"):
        last = chapter.read_text("utf-8").rpartition("\n## ")[2]
        assert last.startswith("Reading\n") and "](https://" in last, chapter.name


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.chapter)
def test_a_stages_chapter_names_every_function_to_write_and_has_its_lab(stage):
    text = (GUIDE / stage.chapter).read_text("utf-8")
    assert set(re.findall(r"\*\*`(\w+)`", text)) == {name.rpartition(".")[2] for name in stage.functions}
    assert f"$ make course LAB={stage.number}\n" in text and "**Predict.**" in text


def test_the_front_page_counts_the_functions_to_write():
    assert f" {sum(len(stage.functions) for stage in STAGES)} short functions" in (GUIDE / "README.md").read_text(
        "utf-8"
    )


def test_the_answer_about_a_logits_processor_leaves_only_the_allowed_tokens(monkeypatch):
    monkeypatch.setattr(plugins, "LOGITS_PROCESSORS", {})
    exec(re.findall(r"```python\n(.*?)```", (GUIDE / "13-extending.md").read_text("utf-8"), re.DOTALL)[-1], {})
    logits = torch.arange(4.0)
    plugins.LOGITS_PROCESSORS["only"](logits, [], [], [1, 2])
    assert logits.tolist() == [-torch.inf, 1, 2, -torch.inf]
