"""Every lab runs on a tiny model, and counts what its formula says. Times are never held to anything."""

import importlib.util
from pathlib import Path

import pytest

from course import labs, solution, working_copy
from course.labs import memory, sampling, table
from course.stages import STAGES

SOLUTION = Path(solution.__file__).read_text("utf-8")
SLOT_MB = 3 * 2 * 2 * 8 * 4 / 1e6  # Layers, keys and values, KV heads, channels, bytes.
HEAD_MB = 259 * 48 * 4 / 1e6
WEIGHTS_MB = 3 * 48 * (48 + 16 + 16 + 48 + 3 * 80) * 4 / 1e6 + HEAD_MB


@pytest.fixture
def lab(file, run, model, monkeypatch):
    """Runs a lab on the solution. Returns its table by column, with what it printed under "said"."""

    def lab(name, *values, source=SOLUTION, checked=False):
        rows = []
        monkeypatch.setattr(labs, "plot", lambda printed, file: rows.extend(printed))
        if not checked:  # The checks take longer than a lab on this model.
            monkeypatch.setattr("course.__main__.problem", lambda *_: None)
        file.write_text(source, "utf-8")
        said = run("--lab", str(name), "--model", model, "--values", *map(str, values))
        return {column: [row[column] for row in rows] for column in rows[0]} | {"said": said}

    return lab


def measured(pairs):
    return [pair.measured for pair in pairs]


def test_every_stage_has_a_lab():
    assert list(labs.LABS) == [*(str(stage.number) for stage in STAGES), "race"]


def test_naive_generation_computes_the_whole_text_for_each_token(lab):
    assert lab(1, 1, 3)["tokens computed"] == [(98, 98), (98 + 99 + 100,) * 2]


def test_a_decode_reads_the_weights_and_its_context(lab):
    got = lab(2, 1, 100)
    assert got["to read, MB"] == pytest.approx([WEIGHTS_MB + SLOT_MB, WEIGHTS_MB + 100 * SLOT_MB])
    assert "generate_naive computes 812 tokens" in got["said"] and "generate_cached computes 105 tokens" in got["said"]


def test_a_batch_cannot_end_before_its_longest_answer(lab):
    assert lab(3, 1, 4, 16)["steps"] == [(80, 80), (20, 26), (5, 12)]


def test_blocks_waste_less_than_one_each(lab):
    got = lab(4, 1, 256)
    assert got["empty slots each"] == [(0, 0), (127.5, 256 - got["table entries"][0] / 16)]
    assert got["table entries"][1] == 16 and got["held, MB"][1].measured == pytest.approx(16 * 256 * SLOT_MB)


def test_the_stream_takes_one_token_of_each_steps_budget(lab):
    assert lab(5, 64, 256, 257)["steps"] == [(5, 5), (2, 2), (1, 1)]


def test_only_whole_blocks_are_shared_and_never_the_last_token(lab):
    assert lab(6, 0, 15, 16, 192)["tokens computed"] == [(192, 192), (177, 192), (176, 176), (0, 16)]


def test_swap_copies_every_computed_token_and_recompute_does_them_all_again(lab):
    got = lab(7, 1, 40)
    assert got["KV, MB"] == pytest.approx([SLOT_MB, 40 * SLOT_MB]) and got["recomputed"] == [1, 40]


def test_top_p_keeps_from_one_token_to_all(lab):
    got = lab(8, 0.001, 0.5, 1)
    assert got["tokens kept"][::2] == [1, 259] and got["the likeliest wins"][0] == (sampling.SEEDS, sampling.SEEDS)
    assert 0.5 <= got["they hold"][1] < 0.6 and "in chunks: True" in got["said"]


def test_right_draft_tokens_save_steps_and_change_no_text(lab):
    """This engine repeats one token. Lookup is right from the fourth on, so 38 of the 40 could be drafted."""
    got = lab(9, 0, 1, source=SOLUTION.replace("return int(logits.argmax())", "return 7"))
    assert got["tokens a step"] == [(1, 1), (1 + 38 / 40, 40 / (2 + 38 / 2))] and got["same text"] == [True, True]


@pytest.mark.processes
def test_two_real_ranks_sum_twice_a_layer_and_once_more_also_when_the_solution_stands_in(lab):
    got = lab(10, 1, 2, source=working_copy.unfilled(), checked=True)
    assert got["all-reduces"] == [(0, 0), (7, 7)] and got["said"].count("the solution stands in") == 10
    assert measured(got["rank 0's weights, MB"]) == pytest.approx([WEIGHTS_MB, WEIGHTS_MB / 2 + HEAD_MB / 259 / 2])


def test_only_the_split_moves_kv_and_it_moves_both_prompts(lab):
    got = lab(11, 1, 70)
    assert got["engines"] == ["whole prompts", "chunks", "split"] * 2
    assert got["KV moved, MB"] == pytest.approx([0, 0, 2 * SLOT_MB, 0, 0, 140 * SLOT_MB])


@pytest.mark.slow
def test_the_race_gives_the_same_answers_three_times(lab):
    got = lab("race", 2)
    assert got["engine"] == ["transformers", "yours", "minidist"] and got["same answers"] == [2, 2, 2]
    padded, mine, minidists = got["tokens computed"]
    assert minidists < min(padded, mine) and "the output matrix" in got["said"]


def test_the_race_has_to_be_earned(file, run):
    file.write_text(working_copy.unfilled(STAGES[1:]), "utf-8")
    said = run("--lab", "race", status=1)
    assert "cached_attention is not written yet" in said and "for a finished engine" in said


@pytest.mark.parametrize("value", ["1", "9999", "2.5", "many", "16,32", "nan"])
def test_a_value_that_a_lab_cannot_take_is_refused_before_anything_runs(file, run, value):
    assert "whole numbers from 2 to 4096" in run("--lab", "5", "--values", value, status=1) and not file.exists()


def test_more_ranks_than_heads_and_a_folder_with_no_model_are_refused(file, run, model, monkeypatch):
    monkeypatch.setattr("course.__main__.problem", lambda *_: None)
    assert "Use at most 2 ranks" in run("--lab", "10", "--model", model, status=1)
    assert "did not load" in run("--lab", "1", "--model", ".", status=1)


@pytest.mark.slow
def test_a_lab_is_drawn_where_matplotlib_is_there(file, run, model, monkeypatch):
    monkeypatch.setattr(memory, "LONG_PROMPT", 8)
    assert "The plot is in lab-5.png" in run("--lab", "5", "--model", model)
    assert Path("lab-5.png").read_bytes().startswith(b"\x89PNG")
    assert "is in" in table.plot([{"engine": "a", "tokens": 1}], Path("plain.png"))
    assert "could not be saved" in table.plot([{"engine": "a", "tokens": 1}], Path("nowhere/plain.png"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install matplotlib" in table.plot([], Path("none.png"))
