"""The solution passes every stage. An empty or a plausibly wrong stage does not, and is told why."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from course import report, solution, working_copy
from course.__main__ import main
from course.stages import STAGES

SOLUTION = Path(solution.__file__).read_text()
FUNCTIONS = [(stage, name) for stage in STAGES for name in stage.functions]

# The stage, a piece of the solution, the mistake that replaces it, and what the learner must be told.
MISTAKES = [
    (1, "scores.masked_fill(in_the_future, -math.inf)", "scores", "Every query sees every key"),
    (1, " / math.sqrt(q.shape[2])", "", "not divided by sqrt(D)"),
    (1, "v.repeat_interleave(group, dim=1)", "v.repeat(1, group, 1)", "0, 0, 1, 1, 2, 2"),
    (1, "> start + torch.arange", "> torch.arange", "With start=3"),
    (1, "    tokens = prompt.copy()", "    tokens = prompt", "the caller's prompt"),
    (1, "return tokens[len(prompt) :]", "return tokens", "only the new tokens"),
    (1, "if tokens[-1] == model.stop_token:", "if False:", "stop token is the last"),
    (2, "keys[:end], values[:end], start", "keys[:end], values[:end], 0", "pass `start` on"),
    (2, "list(range(start, len(tokens)))", "list(range(len(tokens) - start))", "index in the whole sequence"),
    (2, "        start = len(tokens)\n", "", "should be [[0, 1, 2], [3], [4]]"),
    (3, "len(self.running) < self.max_num_seqs", "len(self.running) <= self.max_num_seqs", "max_num_seqs=2"),
    (3, "in range(chunk.start, chunk.end)]", "in range(len(chunk.tokens))]", "begin at chunk.start"),
    (3, "num_computed = chunk.end", "num_computed = len(chunk.tokens)", "from the sequence's beginning"),
    (3, "seq.tokens.append(int(logits[-1].argmax()))", "seq.tokens.append(logits[-1].argmax())", "an int"),
    (
        3,
        "self.attend(chunk, layer, *qkv)",
        "cached_attention(self.caches[chunk.seq], layer, *qkv, chunk.start)",
        "through self.attend",
    ),
    (4, "math.ceil(num_tokens / self.block_size)", "num_tokens // self.block_size + 1", "grow(seq, 4)"),
    (4, "[self.take_block() for", "[self.free_blocks.pop(0) for", "from self.take_block()"),
    (4, "seq.blocks[position // size] * size", "position // size * size", "2 * 4 + 2"),
    (4, "keys[slots[chunk.start :]], values", "keys[slots][chunk.start :], values", "makes a copy"),
    (5, "left -= len(chunks[-1].tokens)", "pass", "for the whole step"),
    (5, "if left > 0:", "if left >= 0:", "no chunk is empty"),
    (5, "if chunk.end < len(chunk.seq.tokens):", "if False:", "Only the chunk that reaches"),
    (6, "digest((parent, tokens", "digest((end, tokens", "every token before it"),
    (6, "if block in self.key_of:", "if False:", "has the key 'old'"),
    (
        6,
        "        if self.ref_counts[block] == 0:\n            super()",
        "        if True:\n            super()",
        "2 holding",
    ),
    (6, "seq.tokens[: seq.num_computed])", "seq.tokens)", "full of computed tokens"),
    (6, "self.block_keys(seq.tokens[:-1])", "self.block_keys(seq.tokens)", "Leave the last token"),
    (6, "self.free_blocks.remove(block)", "pass", "no longer free"),
    (
        6,
        "self.block_of:\n                break",
        "self.block_of:\n                continue",
        "first key that is missing",
    ),
    (7, "self.waiting.insert(0, seq)", "self.waiting.append(seq)", "front of self.waiting"),
    (7, "            seq.num_computed = 0\n", "", "swap=False"),
    (7, "self.preempt(self.running[-1])", "self.preempt(seq)", "The newest yields"),
    (7, "        seq.saved_kv = None\n", "", "swap_in with room"),
    (8, "range(len(tokens) - 1, 1, -1)", "range(2, len(tokens))", "should be [4]"),
    (8, "if choice != guess or seq.done:", "if seq.done:", "after a wrong guess"),
    (8, "if choice != guess or seq.done:", "if choice != guess:", "as soon as seq.done"),
    (8, "seq.num_computed = len(seq.tokens) - 1", "seq.num_computed += len(logits)", "rejected guesses"),
    (9, "{name: my_heads(layer[name])", "{name: layer[name].tensor_split(size)[rank]", "The shape of q_proj"),
    (9, "        self.all_reduce(partial)\n", "", "one term of a sum"),
    (9, "self.all_reduce(partial)", "partial = self.all_reduce(partial)", "should be a tensor, but is None"),
    (10, "engine.swap_out(chunk.seq)", "engine.free(chunk.seq)", "take its keys and values along"),
    (10, "if chunk.seq.output:", "if chunk.seq.output and not chunk.seq.done:", "yielded 4 of 5"),
    (10, "[seq for seq in arrivals if not seq.done]", "arrivals", "must not be queued"),
]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("my_engine.py")


def problem(file, source, number):
    file.write_text(source)
    return report.problem(working_copy.load(file), STAGES[number - 1], file)


def run(capsys, *arguments, status=0):
    assert main(list(arguments)) == status
    return capsys.readouterr().out


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.title)
def test_a_stage_passes_with_every_later_one_unwritten_and_fails_when_it_is_unwritten_itself(file, stage):
    assert problem(file, working_copy.unfilled(STAGES[stage.number :]), stage.number) is None
    assert "is not written yet" in problem(file, working_copy.unfilled(STAGES[stage.number - 1 :]), stage.number)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "name"), FUNCTIONS, ids=[name for _, name in FUNCTIONS])
def test_every_function_has_its_task_in_a_docstring_and_is_missed_when_it_alone_is_unwritten(file, stage, name):
    source = working_copy.unfilled([replace(stage, functions=(name,))])
    node = dict(working_copy.functions(source))[name]
    assert ast.get_docstring(node) and len(node.body) == 2
    expected = f"{name} is not written yet. Replace the `raise` at my_engine.py:{node.end_lineno} with your code."
    assert problem(file, source, stage.number) == expected


@pytest.mark.parametrize(("number", "right", "wrong", "advice"), MISTAKES, ids=[f"{m[0]}: {m[3]}" for m in MISTAKES])
def test_a_plausible_mistake_fails_its_own_stage_with_advice(file, number, right, wrong, advice):
    before, heading, rest = SOLUTION.partition(f"# ---- Stage {number}:")
    assert right in rest.partition("# ---- ")[0]
    assert advice in problem(file, before + heading + rest.replace(right, wrong, 1), number)


def test_the_first_run_makes_the_copy_and_no_later_run_writes_to_it(file, capsys):
    said = run(capsys)
    assert "Made my_engine.py" in said and "attention is not written yet" in said and STAGES[0].chapter in said
    assert file.read_text() == working_copy.unfilled()

    work = working_copy.unfilled(STAGES[2:]) + "# my notes\n"
    file.write_text(work)
    said = run(capsys)
    assert said.count("passes") == 2 and "Stage  3" in said and "Made" not in said
    run(capsys, "--stage", "7")
    assert file.read_text() == work


@pytest.mark.parametrize("stage", STAGES[1:], ids=lambda stage: stage.title)
def test_a_learner_can_skip_to_any_stage_and_pass_it_with_no_other_written(file, capsys, stage):
    file.write_text(working_copy.unfilled([other for other in STAGES if other is not stage]))
    said = run(capsys, "--stage", str(stage.number))
    assert said.count("the solution stands in") == stage.number - 1 and said.count("passes") == 1


def test_skipping_gets_past_a_wrong_attempt_but_does_not_solve_the_stage_asked_for(file, capsys):
    file.write_text(working_copy.unfilled(STAGES[1:]).replace(" / math.sqrt(q.shape[2])", ""))
    said = run(capsys, "--stage", "2")
    assert "cached_attention is not written yet" in said and "Check:  make course STAGE=2" in said


def test_a_finished_file_is_told_so_also_when_saved_by_a_windows_editor(file, capsys):
    file.write_text(SOLUTION, encoding="utf-8-sig", newline="\r\n")
    assert "Your engine is finished" in run(capsys)


def test_a_crash_and_a_syntax_error_point_at_the_learners_line(file, capsys):
    line = SOLUTION[: SOLUTION.index("    group = q.shape")].count("\n") + 1
    file.write_text(SOLUTION.replace("group = q.shape[1]", "group = q.shape[7]"))
    said = run(capsys)
    assert f'"my_engine.py", line {line}, in attention' in said and "IndexError" in said and "checks.py" not in said
    file.write_text(SOLUTION.replace("group = q.shape[1]", "group = = q.shape[1]"))
    assert f'"my_engine.py", line {line}' in run(capsys, status=1)


def test_a_loop_that_never_ends_is_stopped_and_shown(file, monkeypatch):
    monkeypatch.setattr(report, "CPU_SECONDS", 0.5)
    said = problem(file, SOLUTION.replace("    group = q.shape", "    while True: len(q)\n    group = q.shape"), 1)
    assert "while True" in said and "Does a loop here never end?" in said


def test_damage_to_the_given_code_is_named_when_the_solution_cannot_stand_in(file, capsys):
    file.write_text(working_copy.unfilled().replace("x = x + self.project_back(att", "x = self.project_back(att"))
    assert "Did the given code change?" in run(capsys, "--stage", "3", status=1)
