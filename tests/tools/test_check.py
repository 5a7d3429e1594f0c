"""`minidist check` passes what is right, and fails what is wrong."""

import re
from dataclasses import replace

import pytest

from minidist.cli import main
from minidist.common.plugins import ARCHITECTURES
from minidist.model.families import llama
from tests.tiny import save_model


def check(capsys, *arguments):
    status = main(["check", *arguments, "--device", "cpu", "--length", "40"])
    output = capsys.readouterr().out
    assert ("Verdict: FAIL" if status else "Verdict: PASS") in output
    return status, float(re.search(r"Largest difference: (\S+),", output)[1])


def test_a_model_that_matches_passes(capsys, model):
    status, largest = check(capsys, model)
    assert status == 0 and 0 < largest < 1e-3
    assert check(capsys, "--model", model, "--dtype", "bfloat16", "--prompt", "Hello")[0] == 0


def test_a_mistake_in_a_plugin_fails(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "MistralForCausalLM", lambda config: replace(llama(config), windows=()))
    status, largest = check(capsys, save_model(tmp_path, "mistral"))
    assert status == 1 and largest > 0.1


def test_the_options_are_applied_and_a_tolerance_can_allow_for_them(capsys, model):
    assert check(capsys, model, "--quantization", "int8")[0] == 1
    assert check(capsys, model, "--quantization", "int8", "--tolerance", "2")[0] == 0


@pytest.mark.parametrize("flags", [["--load-format", "dummy"], ["--length", "0"], ["--tolerance", "nan"]])
def test_a_check_that_could_say_nothing_is_refused(model, flags):
    assert main(["check", model, *flags]) == 2
