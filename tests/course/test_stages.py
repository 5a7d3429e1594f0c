"""The solution passes every stage. An empty or a plausibly wrong stage does not, and is told why."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from course import report, solution, working_copy
from course.stages import STAGES

SOLUTION = Path(solution.__file__).read_text("utf-8")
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
    (
        3,
        "for chunk in chunks for position in range(chunk.start, chunk.end)",
        "for chunk in chunks for position in range(chunk.start, len(chunk.seq.tokens))",
        "a position for each token",
    ),
    (4, "math.ceil(num_tokens / self.block_size)", "num_tokens // self.block_size + 1", "grow(seq, 4)"),
    (4, "[self.take_block() for", "[self.free_blocks.pop(0) for", "from self.take_block()"),
    (4, "seq.blocks[position // size] * size", "position // size * size", "2 * 4 + 2"),
    (4, "keys[slots[chunk.start :]], values", "keys[slots][chunk.start :], values", "makes a copy"),
    (5, "left -= len(chunks[-1].tokens)", "pass", "for the whole step"),
    (5, "if left > 0:", "if left >= 0:", "no chunk is empty"),
    (5, "if chunk.end < len(chunk.seq.tokens):", "if False:", "Only the chunk that reaches"),
    (5, "chunk.end < len(chunk.seq.tokens)", "chunk.end < chunk.seq.num_prompt_tokens", "not of the prompt"),
    (6, "grow(seq, len(seq.tokens))", "grow(seq, seq.num_prompt_tokens)", "all of seq.tokens"),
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
    (
        7,
        "grow(seq, len(seq.tokens)):\n            return",
        "grow(seq, seq.num_computed):\n            return",
        "needs a slot",
    ),
    (7, "if not self.grow(seq, len(seq.tokens)):", "if not self.grow(seq, seq.num_computed - 3):", "swap_in (line"),
    (7, "if not self.grow(seq, len(seq.tokens)):", "if not self.grow(seq, seq.max_len):", "swap_in with room"),
    (
        7,
        "insert(0, seq)",
        "insert(sum(bool(other.output) for other in self.waiting), seq)",
        "the older must wait in front",
    ),
    (8, "(logits / params.temperature).softmax(-1)", "(logits.softmax(-1) / params.temperature)", "then softmax"),
    (8, "(logits / params.temperature)", "logits.div_(params.temperature)", "caller's logits"),
    (8, "torch.zeros_like(probs).scatter(0, order, probs / probs.sum())", "probs / probs.sum()", "in its own place"),
    (8, "order, probs / probs.sum()", "order, probs", "add up to 1"),
    (8, "probs.cumsum(0) - probs", "probs.cumsum(0)", "the token that crosses it"),
    (8, "params.top_p * probs.sum()", "params.top_p", "what top_k leaves"),
    (8, "torch.Generator().manual_seed(", "torch.manual_seed(", "global generator"),
    (8, "int(digest((seed, position))[:15], 16)", "seed", "Each position needs new noise"),
    (8, "int(digest((seed, position))[:15], 16)", "seed + position", "one token earlier"),
    (8, "-torch.rand(size, generator=generator).log()", "torch.rand(size, generator=generator)", "-log(u)"),
    (8, "(logits, params) / noise", "(logits, params) * noise", "Divide the result of `probabilities`"),
    (8, "(probabilities(logits, params) / noise", "(logits.softmax(-1) / noise", "top_k=3"),
    (8, "seq.params, len(seq.tokens))", "seq.params, chunk.end - 1)", "its index in seq.tokens"),
    (8, "seq.params, len(seq.tokens))", "seq.params, len(seq.output))", "its index in seq.tokens"),
    (8, "        self.publish(seq)\n", "", "ends with self.publish"),
    (9, "range(len(tokens) - 1, 1, -1)", "range(2, len(tokens))", "the latest place"),
    (9, "sample(logits[-1], seq.params, len(tokens))", "int(logits[-1].argmax())", "Call sample with seq.params"),
    (9, "seq.params, len(tokens))", "seq.params, len(seq.tokens))", "the draft token would stand"),
    (9, "seq.tokens.copy()", "seq.tokens", "Append to a copy"),
    (9, "self.budget - sum(len(chunk.tokens) for chunk in chunks)", "self.budget", "The real tokens take 5"),
    (9, "left -= len(draft_tokens)", "left -= self.num_draft_tokens", "fewer tokens than you ask for"),
    (9, "chunk.start == len(chunk.seq.tokens) - 1", "chunk.end == len(chunk.seq.tokens)", "a longer chunk gets none"),
    (9, "if self.grow(chunk.seq, chunk.end + len(draft_tokens)):", "if True:", "Grow it to the end"),
    (9, "chunk.tokens += draft_tokens", "chunk.seq.tokens += draft_tokens", "into the chunk only"),
    (9, "if seq.tokens[-1] != draft_token or seq.done:", "if seq.done:", "after a wrong draft token"),
    (9, " != draft_token or seq.done:", " != draft_token:", "as soon as seq.done"),
    (9, "seq.num_computed = len(seq.tokens) - 1", "seq.num_computed += len(logits)", "rejected draft tokens"),
    (9, "sample(row, seq.params, len(seq.tokens))", "int(row.argmax())", "That is the likeliest token"),
    (
        9,
        "sample(row, seq.params, len(seq.tokens))",
        "sample(row, seq.params, seq.num_computed + 1)",
        "its own position",
    ),
    (
        10,
        "column_parallel(weight.T, num_units, rank, size).T",
        "column_parallel(weight, num_units, rank, size)",
        "stores the transpose",
    ),
    (
        10,
        "torch.unflatten(weight, 0, (num_units, -1)).tensor_split(size)[rank].flatten(0, 1)",
        "weight.chunk(size)[rank]",
        "A unit is 2 wide",
    ),
    (
        10,
        "column_parallel(layer[name], num_kv_heads",
        "column_parallel(layer[name], len(layer[name]) // self.head_dim",
        "the key/value head that it reads",
    ),
    (10, "column_parallel(layer[name], num_channels", "row_parallel(layer[name], 2", "needs the finished sum"),
    (10, 'row_parallel(layer["o_proj"]', 'column_parallel(layer["o_proj"]', "only some of its inputs"),
    (10, '"gate_proj", "up_proj":', '["gate_proj"]:', "the whole matrix"),
    (10, "        self.all_reduce(partial)\n", "", "one term of a sum"),
    (10, "self.all_reduce(partial)", "partial = self.all_reduce(partial)", "should be a tensor, but is None"),
    (10, "self.all_reduce(partial)", "self.rank or self.all_reduce(partial)", "another rank never called it"),
    (10, "self.all_reduce(logits)", "self.all_reduce(part)", "tensors of one shape"),
    (10, "logits[:, my_tokens]", "logits[:, my_tokens - my_tokens[0] + self.rank * 21]", "22, 21 and 21"),
    (11, "if seq.output:", "if seq.output and not seq.done:", "One that is done counts too"),
    (11, "if seq.output:", "if True:", "Offer each that has its first token"),
    (11, "self.running.remove(seq)", "pass", "leaves self.running"),
    (11, "self.running.remove(seq)", "self.running.remove(seq); self.swap_out(seq)", "until decode pulls them"),
    (11, "0, seq.num_computed)]))", "0, len(seq.tokens))]))", "no keys and values yet"),
    (11, "        self.free(seq)\n", "", "free for the next prompt"),
    (11, "seq.blocks = []", "pass", "numbers in prefill's pool"),
    (11, "if not seq.done:\n            self.offered", "if True:\n            self.offered", "must not be queued"),
    (11, " and not self.waiting", "", "must not overtake a preempted sequence"),
    (11, " + len(self.incoming) <", " <", "count together"),
    (11, "self.grow(seq, len(seq.tokens))", "self.grow(seq, seq.num_computed)", "the first generated one too"),
    (11, "self.grow(seq, len(seq.tokens))", "self.allocate(seq)", "self.allocate does, so use self.grow"),
    (11, "self.running.append(seq)", "self.waiting.append(seq)", "straight from self.incoming"),
]
SEED = "int(digest((seed, position))[:15], 16)"
MISTAKES += [  # Noise that differs between processes, or is shared between seeds.
    (8, SEED, 'hash(f"{seed}-{position}")', "In another process"),
    (8, SEED, "hash(digest((seed, position)))", "ranks of stage 10 would disagree"),
    (8, SEED, 'hash(("noise", seed, position))', "hash of a string differs"),
    (8, SEED, "vars(noise).setdefault((seed, position), torch.Generator().seed())", "keep nothing between calls"),
    (8, SEED, "1000 * seed + position", "seed 0 at position 1000"),
    (8, SEED, 'int(digest(f"{seed}{position}")[:15], 16)', "Keep the two numbers apart"),
]
GROW = "if not self.grow(seq, len(seq.tokens)):"
TAKE = """if (missing := math.ceil(len(seq.tokens) / self.block_size)) <= len(self.free_blocks):
            seq.blocks = [self.free_blocks.pop(0) for _ in range(missing)]
            COUNT
        else:"""
MISTAKES += [  # One request can read another's KV.
    (6, "tokens[end - self.block_size : end]", "sorted(tokens[end - self.block_size : end])", "[1, 2] and [2, 1]"),
    (6, "tokens[end - self.block_size : end]", "''.join(map(str, tokens[:end]))", "[1, 23] and [12, 3]"),
    (
        7,
        "copies.\n        self.free(seq)",
        "copies.\n        self.free_blocks += seq.blocks\n        seq.blocks = []",
        "only through self.free",
    ),
    (7, GROW, TAKE.replace("COUNT", "pass"), "only through self.grow"),
    (7, GROW, TAKE.replace("COUNT", "self.ref_counts.update(seq.blocks)"), "tokens that it does not hold"),
    (11, "seq.blocks = []", "self.free(seq)", "somebody else's blocks"),
]
OTHER_RIGHT_ANSWERS = [
    (8, SEED, "hash((seed, position))"),  # Python hashes integers alike in every process.
    (8, SEED, "1_000_003 * seed + position"),
    (11, "seq.blocks = []", "seq.blocks.clear()"),
    (8, "-torch.rand(size, generator=generator).log()", "torch.empty(size).exponential_(generator=generator)"),
    (8, "noise(params.seed, position, len(logits))", "noise(size=len(logits), position=position, seed=params.seed)"),
    (8, "sample(logits[-1], seq.params, len(seq.tokens))", "sample(logits[-1], position=chunk.end, params=seq.params)"),
    (9, "min(self.num_draft_tokens, left)", "min(self.num_draft_tokens, left, chunk.seq.max_len - chunk.end - 1)"),
    (9, "chunk.start == len(chunk.seq.tokens) - 1", "len(chunk.tokens) == 1"),
    (11, "self.pool[:, :, self.slots(seq, 0, seq.num_computed)] = kv", "self.swap_in(seq, kv)"),
]


def changed(number, old, new):
    """The solution, with one piece of this stage replaced."""
    before, heading, rest = SOLUTION.partition(f"# ---- Stage {number}:")
    assert old in rest.partition("# ---- ")[0]
    return before + heading + rest.replace(old, new, 1)


def problem(file, source, number):
    file.write_text(source)
    return report.problem(working_copy.load(file), STAGES[number - 1], file)


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.title)
def test_a_stage_passes_with_no_other_written_if_the_earlier_are_skipped_and_fails_when_it_is_unwritten(file, stage):
    file.write_text(working_copy.unfilled([other for other in STAGES if other is not stage]))
    module = working_copy.load(file)
    for earlier in STAGES[: stage.number - 1]:
        working_copy.borrow(module, earlier)
    assert report.problem(module, stage, file) is None
    assert "is not written yet" in problem(file, working_copy.unfilled(STAGES[stage.number - 1 :]), stage.number)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "name"), FUNCTIONS, ids=[name for _, name in FUNCTIONS])
def test_every_function_has_its_task_in_a_docstring_and_is_missed_when_it_alone_is_unwritten(file, stage, name):
    source = working_copy.unfilled([replace(stage, functions=(name,))])
    node = working_copy.functions(SOLUTION)[name]
    assert ast.get_docstring(node)
    line = node.body[0].end_lineno + 1
    assert len(source.splitlines()) == len(SOLUTION.splitlines()) - (node.end_lineno - line)  # Only the raise is left.
    expected = f"{name} is not written yet. Replace the `raise` at my_engine.py:{line} with your code."
    assert problem(file, source, stage.number) == expected


@pytest.mark.parametrize(("number", "right", "wrong", "advice"), MISTAKES, ids=[f"{m[0]}: {m[3]}" for m in MISTAKES])
def test_a_plausible_mistake_fails_its_own_stage_with_advice(file, number, right, wrong, advice):
    assert advice in problem(file, changed(number, right, wrong), number)


@pytest.mark.parametrize(("number", "ours", "theirs"), OTHER_RIGHT_ANSWERS)
def test_another_right_answer_passes(file, number, ours, theirs):
    assert problem(file, changed(number, ours, theirs), number) is None


def test_the_first_run_makes_the_copy_and_no_later_run_writes_to_it(file, run):
    said = run()
    assert "Made my_engine.py" in said and "attention is not written yet" in said and STAGES[0].chapter in said
    assert file.read_text() == working_copy.unfilled()

    work = working_copy.unfilled(STAGES[2:]) + "# my notes\n"
    file.write_text(work)
    said = run()
    assert said.count("passes") == 2 and "Stage  3" in said and "Made" not in said
    run("--stage", "7")
    assert file.read_text() == work


def test_a_learner_can_skip_to_the_last_stage_and_pass_it_with_no_other_written(file, run):
    file.write_text(working_copy.unfilled(STAGES[:-1]))
    said = run("--stage", str(len(STAGES)))
    assert said.count("the solution stands in") == len(STAGES) - 1 and said.count("passes") == 1


def test_skipping_gets_past_a_wrong_attempt_but_does_not_solve_the_stage_asked_for(file, run):
    file.write_text(working_copy.unfilled(STAGES[1:]).replace(" / math.sqrt(q.shape[2])", ""))
    said = run("--stage", "2")
    assert "cached_attention is not written yet" in said and "Check:  make course STAGE=2" in said


def test_a_learner_who_did_not_come_by_make_is_given_commands_without_it(file, run, monkeypatch):
    monkeypatch.delenv("MAKELEVEL")
    said = run("--stage", "2")
    assert "make " not in said and "python -m course --stage 2\n" in said and "python -m course --lab 1\n" in said
    assert 'Check:  python -m course --file "other.py"' in run("--file", "other.py")


def test_a_finished_file_is_told_so_also_when_saved_by_a_windows_editor(file, run):
    file.write_text(SOLUTION, encoding="utf-8-sig", newline="\r\n")
    assert "Your engine is finished" in run()


def test_a_crash_and_a_syntax_error_point_at_the_learners_line(file, run):
    line = SOLUTION[: SOLUTION.index("    group = q.shape")].count("\n") + 1
    file.write_text(SOLUTION.replace("group = q.shape[1]", "group = q.shape[7]"))
    said = run()
    assert f'"my_engine.py", line {line}, in attention' in said and "IndexError" in said and "checks.py" not in said
    file.write_text(SOLUTION.replace("group = q.shape[1]", "group = = q.shape[1]"))
    assert f'"my_engine.py", line {line}' in run(status=1)


def test_a_crash_inside_an_earlier_stage_sends_the_learner_back_to_this_one(file):
    said = problem(
        file,
        SOLUTION.replace(
            "self.grow(seq, len(seq.tokens)):\n            return", "self.grow(seq, seq.tokens):\n            return"
        ),
        7,
    )
    assert "in swap_in" in said and "PagedEngine.grow passed stage 4. So look first at what this stage's" in said


def test_ctrl_c_during_a_check_still_ends_it(file):
    with pytest.raises(KeyboardInterrupt):
        problem(
            file, changed(1, "    group =", "    import signal; signal.raise_signal(signal.SIGINT)\n    group ="), 1
        )


def test_a_loop_that_never_ends_is_stopped_and_shown(file, monkeypatch):
    monkeypatch.setattr(report, "CPU_SECONDS", 0.5)
    said = problem(file, SOLUTION.replace("    group = q.shape", "    while True: len(q)\n    group = q.shape"), 1)
    assert "while True" in said and "Does a loop here never end?" in said


def test_damage_to_the_given_code_is_named_when_the_solution_cannot_stand_in(file, run):
    file.write_text(working_copy.unfilled().replace("x = x + self.project_back(att", "x = self.project_back(att"))
    assert "Did the given code change?" in run("--stage", "3", status=1)
