"""`minidist chat` and `minidist run`, as a person at a terminal or a program on a pipe meets them."""

import io
import os
import re
import select
import subprocess
import sys
from contextlib import contextmanager

import pytest

from minidist.cli import main, parse
from minidist.common.errors import InvalidArgument
from minidist.tools import chat as command
from tests import tiny
from tests.processes import posix_only, python, started, wait_until
from tests.talker import FLAGS

FIGURES = r"(\d+) tokens at [\d,.]+ tokens/s(.*); (\d+) of (\d+) prompt tokens came from the cache\."


@pytest.fixture
def chat(model, monkeypatch, capsys):
    """Returns the exit status, the answers, standard error, and the turns that each answered prompt held."""

    def chat(lines, *flags):
        prompts, figures = [], command._figures
        monkeypatch.setattr(command, "_figures", lambda r, *more: prompts.append(r.output.prompt) or figures(r, *more))
        data = lines.encode() if isinstance(lines, str) else lines
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "cp1252"))
        status = main(["chat", model, *FLAGS, *flags])
        out, err = capsys.readouterr()
        return status, out.splitlines(), err, [re.findall(r": (.*?)<eot>", prompt) for prompt in prompts]

    return chat


def test_each_line_is_a_turn_and_the_history_comes_from_the_cache(chat):
    lines = "\ufeffcafé\r\n\r\nthink\r\nlast"
    status, answers, err, turns = chat(lines, "--system-prompt", "Be brief.", "--reasoning-parser", "qwen3")
    assert (status, answers) == (0, ["café!", "Yes.", "last!"]) and "Hmm.\n" in err and "\x1b" not in err
    assert turns[-1] == ["Be brief.", "café", "café!", "think", "Yes.", "last"]
    first, second, _ = re.findall(FIGURES, err)
    assert first[:3] == ("7", "", "0") and int(second[2]) == (int(first[3]) + 6) // 16 * 16 > 0


def test_the_oldest_turns_make_room_and_a_turn_that_cannot_be_answered_costs_no_history(chat):
    lines = b"one\ntwo\n" + b"x" * 200 + b"\ncaf\xe9\nfail\nthree\nfour\n"
    status, answers, err, turns = chat(lines, "--system-prompt", "S", "--max-model-len", "128")
    assert (status, [answer for answer in answers if answer]) == (1, ["one!", "two!", "three!", "four!"])
    assert turns[2] == ["S", "one", "one!", "two", "two!", "three"]
    assert turns[3] == ["S", "two", "two!", "three", "three!", "four"]
    assert err.count("This turn was left out") == 3 and "maximum context length is 128" in err
    assert err.count("dropped") == 1 and "The oldest turn was dropped, to fit the context of 128 tokens." in err


def test_an_answer_that_is_cut_short_says_by_what(chat):
    err = chat(f"longer\n{'x' * 42} ab\n", "--max-tokens", "3", "--max-model-len", "66")[2]
    endings = [ending for _, ending, _, _ in re.findall(FIGURES, err)]
    assert endings == [", cut short by --max-tokens", ", cut short by the end of the context"]


def test_on_a_pipe_two_answers_stopped_in_a_row_end_the_chat(chat):
    status, answers, _, turns = chat("interrupt\na\ninterrupt\ninterrupt\nnever\n")
    assert status == 130 and len(answers) == 4 and turns[1][1].startswith("zzzzz")


def test_a_model_with_no_chat_template_is_told_to_use_run_before_it_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "LLM", None)
    assert main(["chat", tiny.save_model(tmp_path, template=None)]) == 2
    assert "use `minidist run`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["chat", "run", "serve", "bench", "plan"])
def test_a_command_takes_its_model_as_an_argument_but_not_two_models(name):
    assert parse([name, "--dtype", "float32", "a/b"]).model == parse([name, "--model", "a/b"]).model == "a/b"
    with pytest.raises(InvalidArgument, match="named twice"):
        parse([name, "a/b", "--model", "c/d"])


@pytest.mark.processes
def test_through_a_real_pipe_ctrl_c_stops_an_answer_and_the_chat_goes_on(model):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    code_page = os.environ | {"PYTHONIOENCODING": "cp1252"}
    with started(python("-m", "minidist", "chat", model, *FLAGS), env=code_page, **pipes) as process:
        out, err = process.communicate("interrupt\n日本\n", timeout=300)
    assert process.returncode == 0 and re.fullmatch("z{5,200}\n日本!\n", out)
    assert [ending for _, ending, _, _ in re.findall(FIGURES, err)] == [", stopped", ""]


@contextmanager
def at_a_terminal(*words):
    """Yields the process, and a function that types some keys and returns what is shown, up to a pattern."""
    ours, theirs = os.openpty()

    def press(keys, until):
        os.write(ours, keys.encode())
        shown = bytearray()

        def has_come():
            shown.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
            return re.search(until, shown.decode(errors="replace"), re.DOTALL)

        wait_until(has_come, 180)
        return shown.decode().replace("\r\n", "\n")

    how = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    try:
        with started(python("-m", "minidist", *words), preexec_fn=lambda: os.login_tty(0), **how) as process:
            yield process, press
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.processes
@posix_only("pseudo-terminals")
def test_at_a_terminal_answers_stream_reasoning_is_dim_ctrl_c_stops_and_ctrl_d_leaves(model):
    with at_a_terminal("chat", model, *FLAGS, "--reasoning-parser", "qwen3") as (process, press):
        press("", "leaves.*> ")
        shown = press("think\r", "cache.*> ")
        dim = "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", shown, re.DOTALL))
        assert re.fullmatch(f"Hmm.{FIGURES}\n", dim) and "Yes.\n" in shown
        assert "cache" not in press("endless\r", "zzz")  # It is shown before it has ended.
        assert ", stopped;" in press("\x03", "cache.*> ")
        press("half a line", "line")
        press("\x03", "leaves.*> ")
        assert "\\x1b[2J\n" in press("escape\r", "cache.*> ")
        press("\x04", "\n")
        assert process.wait(60) == 0


@pytest.mark.processes
@posix_only("pseudo-terminals")
def test_at_a_terminal_run_streams_one_prompt(model):
    with at_a_terminal("run", model, *FLAGS, "--chat", "--prompt", "endless") as (process, press):
        assert "> endless\nzzz" in press("", "zzz")
        press("\x03", "Interrupted")
        assert process.wait(60) == 130
