"""Each of the guide's commands prints what its chapter says that it prints.

A chapter quotes some lines under each `$ command`. They must all appear, in that order, and `...` matches any text.
"""

import re
import runpy
import shlex
import sys
from itertools import chain

import pytest
import torch

import course.__main__
import minidist.cli
from benchmarks import step_profile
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
    for chapter in sorted(GUIDE.glob("[0-9]*.md")):
        text = "".join(re.findall(r"```console\n(.*?)```", chapter.read_text(), re.DOTALL))
        for number, session in enumerate(re.split(r"^\$ ", text, flags=re.MULTILINE)[1:], 1):
            command, *lines = session.splitlines()
            if "steps.py" in command:
                marks = []
            elif command.startswith("minidist plan"):
                marks = [pytest.mark.slow]
            else:
                marks = [pytest.mark.hub, pytest.mark.processes]
            yield pytest.param(command, lines, id=f"{chapter.stem}-{number}", marks=marks)


def run(words, monkeypatch):
    """In this process where that is possible, since starting Python with torch takes seconds."""
    match words:
        case ["make", "course", variable]:
            assert course.__main__.main(["--show", variable.removeprefix("SHOW=")]) == 0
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
    printed = (line.strip() for line in output.splitlines())
    for line in quoted:
        pattern = re.escape(line.strip())
        if not re.search(r"\.{4}|\|", line):  # Pictures are drawn with dots.
            pattern = pattern.replace(re.escape("..."), ".*")
        if not any(re.fullmatch(pattern, candidate) for candidate in printed):
            return line
    return None


@pytest.mark.parametrize(("command", "quoted"), list(quoted_commands()))
def test_a_command_prints_what_its_chapter_quotes(command, quoted, model, tmp_path, monkeypatch, capfd):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    words = shlex.split(command) + (["--model", model] if any(part in command for part in ANY_MODEL) else [])
    run(words, monkeypatch)
    output = capfd.readouterr().out
    assert first_missing(quoted, output) is None, output
    if not quoted:
        trace = words[words.index("--trace") + 1]
        assert f'["{BARS[trace]}",' in (tmp_path / trace).read_text()


def test_a_quotation_that_differs_or_is_out_of_order_is_noticed():
    output = "step 1\n  took 35 ms\n  A Pdd....\n"
    assert first_missing(["step 1", "took ... ms", "A Pdd...."], output) is None
    assert first_missing(["step 2"], output) == "step 2"
    assert first_missing(["took ... ms", "step 1"], output) == "step 1"
    assert first_missing(["A Pd....."], output) == "A Pd....."


def test_no_chapter_has_a_command_that_goes_unchecked():
    assert [chapter.name for chapter in GUIDE.glob("[0-9]*.md") if "```sh" in chapter.read_text()] == []


def test_every_chapter_ends_with_its_readings():
    for chapter in GUIDE.glob("[0-9]*.md"):
        last = chapter.read_text().rpartition("\n## ")[2]
        assert last.startswith("Reading\n") and "](https://" in last, chapter.name


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.chapter)
def test_a_stages_chapter_names_every_function_to_write_and_shows_the_result(stage):
    text = (GUIDE / stage.chapter).read_text()
    assert set(re.findall(r"\*\*`(\w+)`", text)) == {name.rpartition(".")[2] for name in stage.functions}
    assert f"$ make course SHOW={stage.number}\n" in text


def test_the_front_page_counts_the_functions_to_write():
    assert f" {sum(len(stage.functions) for stage in STAGES)} short functions" in (GUIDE / "README.md").read_text()


def test_the_answer_about_a_logits_processor_leaves_only_the_allowed_tokens(monkeypatch):
    monkeypatch.setattr(plugins, "LOGITS_PROCESSORS", {})
    exec(re.findall(r"```python\n(.*?)```", (GUIDE / "13-extending.md").read_text(), re.DOTALL)[-1], {})
    logits = torch.arange(4.0)
    plugins.LOGITS_PROCESSORS["only"](logits, [], [], [1, 2])
    assert logits.tolist() == [-torch.inf, 1, 2, -torch.inf]
