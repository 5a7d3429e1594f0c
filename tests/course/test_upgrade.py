"""A learner's file from the course of ten stages keeps its work. ten_stages.txt is that course's solution."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest

from course import report, solution, working_copy
from course.stages import STAGE_OF, STAGES

OLD_SOLUTION = Path(__file__).with_name("ten_stages.txt").read_text("utf-8")
OLD_TASKS = {name: number for name, number in STAGE_OF.items() if number <= 7}
OLD_TASKS |= {"guess_by_lookup": 8, "SpeculatingEngine.verify": 8, "ShardedModel.shard": 9}
OLD_TASKS |= {"ShardedModel.project_back": 9, "prefill": 10, "decode_step": 10}


def old_file(solved):
    return working_copy.emptied(OLD_SOLUTION, {name: stage for name, stage in OLD_TASKS.items() if stage > solved})


def bodies(source):
    lines = source.splitlines()
    return {
        name: lines[node.body[0].end_lineno : node.end_lineno] for name, node in working_copy.functions(source).items()
    }


def test_checking_an_old_file_says_what_is_new_checks_what_it_can_and_writes_nothing(file, run):
    file.write_text(old_file(10))
    said = run()
    assert "is new: sampling" in said and said.count("passes") == 7 and "Add it: make course UPGRADE=1" in said
    file.write_text(old_file(1))
    said = run()
    assert "is new: sampling" in said and "cached_attention is not written yet" in said
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("my_engine.py", old_file(1))]


@pytest.mark.parametrize("solved", [0, 7])
def test_a_file_that_had_not_reached_the_late_stages_becomes_a_fresh_one_with_its_work_in_it(file, run, solved):
    file.write_text(old_file(solved))
    run("--upgrade")
    assert file.read_text().replace("Callable, Iterator", "Callable") == working_copy.unfilled(STAGES[solved:])
    assert Path("my_engine.old.py").read_text() == old_file(solved)


@pytest.mark.parametrize("solved", [8, 9, 10])
def test_late_work_is_kept_and_only_the_new_tasks_are_empty(file, run, solved):
    file.write_text(old_file(solved))
    run("--upgrade")
    before, after = bodies(old_file(solved)), bodies(file.read_text())
    written = {name.replace("guess_by", "draft_by"): name for name, stage in OLD_TASKS.items() if stage <= solved}
    assert {new: after[new] for new in written} == {new: before[old] for new, old in written.items()}
    assert set(re.findall(r'NotImplementedError\("Stage \d+: (.*)"', file.read_text())) == set(STAGE_OF) - set(written)


def test_old_answers_pass_where_the_task_is_the_same_and_a_greedy_verify_is_told_to_sample(file, run):
    file.write_text(old_file(10))
    run("--upgrade")
    module = working_copy.load(file)
    for stage in STAGES:
        missing = tuple(name for name in stage.functions if f'Stage {stage.number}: {name}"' in file.read_text())
        working_copy.borrow(module, replace(stage, functions=missing))
    assert "Choose from each row with sample" in report.problem(module, STAGES[8], file)
    assert [report.problem(module, STAGES[number - 1], file) for number in (8, 10, 11)] == [None] * 3
    docstrings = [
        ast.get_docstring(working_copy.functions(path.read_text())["SpeculatingEngine.verify"])
        for path in (file, Path(solution.__file__))
    ]
    assert docstrings[0] == docstrings[1]


NOTES = {  # A piece of the old file, and what a learner made of it.
    "import math\n": "import math\nimport itertools as mine\n",
    "        heads = (len(tokens)": "        print('in given code', end='')\n        heads = (len(tokens)",
    "def guess_by_lookup(": "def helper():\n    return 'naïve'\n\n\ndef guess_by_lookup(",
    "    def verify(": "    def my_method(self):\n        return 1\n\n    # Above verify.\n    def verify(",
    '        raise NotImplementedError("Stage 9: ShardedModel.shard")\n': "        half = 1\n        # And then?\n",
    '    raise NotImplementedError("Stage 10: prefill")': "    # A plan.\n    raise NotImplementedError",
    "    main()\n": "    main()\n# The end.",
}


@pytest.mark.parametrize(("indent", "encoding", "newline"), [("    ", "utf-8-sig", "\r\n"), ("\t", "utf-8", "\n")])
def test_notes_helpers_and_half_done_work_survive_however_the_file_was_saved(file, run, indent, encoding, newline):
    source = old_file(7)
    for given, theirs in NOTES.items():
        assert given in source
        source = source.replace(given, theirs, 1)
    file.write_text(source.replace("    ", indent), encoding=encoding, newline=newline)
    before = file.read_bytes()
    Path("my_engine.old.py").write_text("something else")
    assert "saved it as it was in my_engine.old1.py" in run("--upgrade")
    assert (Path("my_engine.old.py").read_text(), Path("my_engine.old1.py").read_bytes()) == ("something else", before)

    after = file.read_bytes().decode().split(newline)
    added = {line for given, theirs in NOTES.items() for line in theirs.splitlines() if line not in given}
    assert {line.replace("    ", indent) for line in added} <= set(after) and len(added) > 10
    assert "probabilities is not written yet" in report.problem(working_copy.load(file), STAGES[7], file)


def test_a_second_upgrade_and_one_of_a_file_that_does_not_load_change_nothing(file, run):
    file.write_text(old_file(0) + "oops(")
    assert "does not load" in run("--upgrade", status=1) and file.read_text() == old_file(0) + "oops("
    file.write_text(old_file(0))
    run("--upgrade")
    upgraded = file.read_text()
    assert "is up to date" in run("--upgrade") and "What is new" not in run()
    assert file.read_text() == upgraded and len(list(Path().iterdir())) == 2
