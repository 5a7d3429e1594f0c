"""`minidist run`, from the file that goes in to the file that comes out."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pandas
import pytest
import torch

from minidist.batch import run as command
from minidist.batch import settings
from minidist.batch.results import ResultFile
from minidist.batch.rows import read_rows
from minidist.cli import main
from minidist.common.options import EngineOptions
from minidist.common.validation import declared
from minidist.platform import devices
from tests import talker, tiny
from tests.processes import ROOT, posix_only, python, wait_until
from tests.tiny import edit_json, edit_weights, greedy, tokens

ROWS = [
    {"prompt": "one\u2028two é"},
    {"id": "b", "prompt": [1, 2, 3], "max_tokens": 3},
    {"messages": [{"role": "user", "content": "hi"}]},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FLAGS = ["--device", "cpu", "--dtype", "float32", "--temperature", "0", "--ignore-eos", "--max-tokens", "8"]


@pytest.fixture
def run(model, tmp_path):
    def run(content, *flags, name="in.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        output = tmp_path / "out.jsonl"
        status = main(
            ["run", "--model", model, "--input", str(tmp_path / name), "--output", str(output), *FLAGS, *flags]
        )
        return status, [json.loads(line) for line in output.read_text("utf-8").splitlines()] if status != 2 else None

    return run


@pytest.fixture
def no_model(monkeypatch):
    """After it is called, a run that loads the model fails the test."""
    return lambda: monkeypatch.setattr(command, "LLM", lambda *_, **__: pytest.fail("The model was loaded."))


def test_results_come_in_input_order_with_ids(run, llm):
    status, results = run(LINES)
    assert (status, [result["id"] for result in results]) == (0, [0, "b", 2])
    expected = llm.generate([ROWS[0]["prompt"], [1, 2, 3]], [greedy(), greedy(3)]) + llm.chat(
        ROWS[2]["messages"], greedy()
    )
    assert [result["token_ids"] for result in results] == tokens(expected)


def test_a_bad_row_gets_its_line_number_and_the_others_are_answered(run):
    bad = {
        b"[" * 100_000: "nested deeper",
        b'{"prompt": "cut': "not valid JSON",
        b"[1, 2]": "not a JSON object",
        b'{"promt": "a"}': "Did you mean 'prompt'",
        b'{"prompt": "a", "temperature": NaN}': "temperature",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"prompt": "\\ud800"}': "surrogate",
        b'{"messages": [{"role": "User", "content": "a"}]}': "lower case",
        b'{"prompt": "a", "max_tokens": "4"}': "max_tokens must be a valid integer",
        b'{"id": 7}': '"prompt" or "messages"',
        b'{"prompt": "' + b"x" * 600 + b'"}': "512",
        b'{"prompt": "' + b"x" * 2**24 + b'"}': "16 MiB",
    }
    status, results = run(b"\n".join([*bad, b'{"prompt": "fine", "n": 2.0, "seed": null}']))
    assert status == 1 and len(results[-1]["choices"]) == 1
    for line, (result, reason) in enumerate(zip(results[:-1], bad.values(), strict=True), 1):
        assert result["error"].startswith(f"line {line}: ") and reason in result["error"]


def test_a_second_run_does_only_what_is_missing_and_survives_a_torn_line(run, tmp_path):
    _, whole = run(LINES)
    kept = whole[2] | {"text": "left as it was"}
    (tmp_path / "out.jsonl").write_text(json.dumps(kept) + "\n" + json.dumps(whole[0])[:25])
    assert run(LINES) == (0, [*whole[:2], kept])


def closing_line(capsys):
    return capsys.readouterr().err.splitlines()[-1]


def lines_of(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def answers(results):
    return [{name: value for name, value in result.items() if name not in ("id", "source")} for result in results]


def test_only_a_row_that_was_mended_or_added_runs_again(run, capsys, tmp_path):
    a, b, bad = {"prompt": "a"}, {"id": "b", "prompt": "b"}, {"prompt": "c", "top_p": 2}
    status, first = run(lines_of(a, bad, b, a), "--temperature", "1")
    assert status == 1 and closing_line(capsys).startswith("3 answered, 0 reused, 1 failed;")
    status, second = run(lines_of(b, {"prompt": "new"}, a, a, bad | {"top_p": 1}), "--temperature", "1")
    assert status == 0 and closing_line(capsys).startswith("2 answered, 3 reused, 0 failed;")
    assert answers(second[i] for i in (0, 2, 3)) == answers(first[i] for i in (2, 0, 3))
    assert first[0]["token_ids"] != first[3]["token_ids"]  # Rows that are alike each keep their own sample.
    assert [(r["id"], r["source"]["row"]) for r in second] == [("b", 0), (1, 1), (2, 2), (3, 3), (4, 4)]
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


def test_an_answer_whose_row_is_gone_is_set_aside_and_can_be_brought_back(run, tmp_path, caplog, capsys):
    _, whole = run("a\nb\nc\n", name="in.txt")
    assert answers(run("c\na\n", name="in.txt")[1]) == answers([whole[2], whole[0]])
    stale = (tmp_path / "out.jsonl.stale").read_text("utf-8")
    assert json.loads(stale) == whole[1] and "out.jsonl.stale" in caplog.text
    with (tmp_path / "out.jsonl").open("a", encoding="utf-8") as output:
        output.write(stale.rstrip("\n"))
    assert run("a\nb\nc\n", name="in.txt") == (0, whole) and closing_line(capsys).startswith("0 answered, 3 reused")


@contextmanager
def room_for(size):
    """No file can grow past it, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix_only("limit on a file's size")
def test_a_disk_that_fills_while_answers_are_set_aside_tears_none(run, tmp_path, capsys):
    _, whole = run("a\nb\nc\n", name="in.txt")
    output, stale = tmp_path / "out.jsonl", tmp_path / "out.jsonl.stale"
    stale.write_text(padding := "\n" * 10**7)
    with room_for(len(padding) + 50):
        assert run("a\n", name="in.txt") == (1, whole)
    output.write_text(output.read_text("utf-8") + stale.read_text().lstrip())
    assert stale.read_text() == padding and run("a\nb\nc\n", name="in.txt") == (0, whole)


@pytest.mark.parametrize("layout", ["{a}{torn}{b}{c}", "{a}{torn}\n{b}{c}", "{torn}{a}{b}{c}", "{a}{b}{c}{torn}"])
def test_a_torn_line_anywhere_costs_no_whole_answer(run, tmp_path, capsys, layout):
    table = "id,prompt\n1,a\n2,b\n3,c\n"
    _, whole = run(table, name="in.csv")
    a, b, c = map(lines_of, whole)
    (tmp_path / "out.jsonl").write_text(layout.format(a=a, b=b, c=c, torn=b[:60]))
    assert run(table, name="in.csv") == (0, whole) and closing_line(capsys).startswith("0 answered, 3 reused")


def test_every_option_that_can_change_an_answer_is_a_setting_and_no_other_is(run, tmp_path, capsys, no_model):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    base = ["--chat-template", str(template)]
    _, whole = run('{"prompt": "a"}', *base)
    before = (tmp_path / "out.jsonl").read_bytes()
    free = "--max-num-seqs 3 --kv-cache-size 0.01 --load-format auto --no-enable-prefix-caching --block-size 8"
    assert run('{"prompt": "a"}', "--chat-template", template.read_text(), *free.split()) == (0, whole)
    assert closing_line(capsys).startswith("0 answered, 1 reused")
    no_model()
    changes = "--chat|--system S|--prompt-template {prompt}!|--max-tokens 9|--seed 1|--quantization int8"
    changes += "|--kv-cache-dtype fp8|--load-format dummy|--generation-config none|--max-model-len 64"
    changes += "|--plugins examples.plugins.no_repeat|--reasoning-parser qwen3|--logprobs-mode processed_logprobs"
    for flags in changes.split("|"):
        assert run('{"prompt": "a"}', *base, *flags.split())[0] == 2, flags
        assert "other settings" in closing_line(capsys)
    template.write_text("{{ messages[0].content }}!")
    assert run('{"prompt": "a"}', *base)[0] == 2 and (tmp_path / "out.jsonl").read_bytes() == before
    assert set(declared(EngineOptions)) > settings.MAY_DIFFER_ON_RESUME | settings.KNOWN_BY_CONTENT


def nudged(weights):
    """One number of one tensor is changed."""
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights[max(weights)].view(-1)[-3] += 1
    return weights


@pytest.fixture
def adapter(model, tmp_path):
    """A LoRA adapter in tmp_path/adapter, over a copy of the model in tmp_path/base."""
    base, folder = shutil.copytree(model, tmp_path / "base"), tmp_path / "adapter"
    folder.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    weights = {f"{module}.lora_A.weight": torch.ones(2, 48), f"{module}.lora_B.weight": torch.ones(48, 2)}
    tiny.save_file(weights, folder / "adapter_model.safetensors")
    return folder


def test_a_change_to_anything_that_is_read_for_the_model_stops_the_run(run, adapter, tmp_path, capsys, no_model):
    base, other = tmp_path / "base", shutil.copytree(tmp_path / "base", tmp_path / "tokenizer")
    flags = ["--model", str(adapter), "--tokenizer", str(other)]
    assert run(LINES, *flags)[0] == 0
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    no_model()
    for change in (
        lambda: edit_weights(base, nudged),
        lambda: edit_weights(adapter, nudged, "adapter_model.safetensors"),
        lambda: edit_json(adapter / "adapter_config.json", lora_alpha=4),
        lambda: edit_json(base / "config.json", rms_norm_eps=0.1),
        lambda: edit_json(base / "generation_config.json", eos_token_id=33),
        lambda: edit_json(other / "tokenizer.json", post_processor=None),
        lambda: edit_json(other / "tokenizer_config.json", eos_token="<eot>"),
        lambda: (other / "chat_template.jinja").write_text("{{ messages[0].content }}"),
    ):
        change()
        assert run(LINES, *flags)[0] == 2 and "have changed" in closing_line(capsys)
        assert (tmp_path / "out.jsonl").read_bytes() == before[tmp_path / "out.jsonl"]
        for file, content in before.items():
            file.write_bytes(content)


def test_a_model_that_has_only_moved_is_the_same_model(run, adapter, tmp_path, capsys):
    _, whole = run(LINES, "--model", str(adapter))
    moved, base = adapter.rename(tmp_path / "moved"), (tmp_path / "base").rename(tmp_path / "elsewhere")
    edit_json(moved / "adapter_config.json", base_model_name_or_path=str(base))
    for name in ("README.md", "trainer_state.json", "optimizer.pt"):
        (base / name).write_text("{}")
    assert run(LINES, "--model", str(moved), "--tokenizer", str(base)) == (0, whole)
    assert closing_line(capsys).startswith("0 answered, 3 reused")


@pytest.mark.parametrize("edited", ["plugin", "helper"])
def test_an_edit_to_a_plugin_or_to_a_module_that_it_imports_stops_the_run(run, tmp_path, monkeypatch, capsys, edited):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{edited}_plugin.py").write_text(f"from {edited}_helper import STRENGTH\n")
    (tmp_path / f"{edited}_helper.py").write_text("STRENGTH = 1\n")
    assert run(LINES, "--plugins", f"{edited}_plugin")[0] == 0
    (tmp_path / f"{edited}_{edited}.py").write_text("STRENGTH = 2\n")
    assert run(LINES, "--plugins", f"{edited}_plugin")[0] == 2 and "plugins have changed" in closing_line(capsys)


def test_the_type_that_auto_comes_to_is_a_setting(run, monkeypatch, capsys):
    monkeypatch.setattr(devices, "cpu_has", lambda feature: False)
    _, whole = run(LINES, "--dtype", "auto")
    assert run(LINES, "--dtype", "float32") == (0, whole) and closing_line(capsys).startswith("0 answered")
    monkeypatch.setattr(devices, "cpu_has", lambda feature: True)
    assert run(LINES, "--dtype", "auto")[0] == 2 and "another --dtype" in closing_line(capsys)


def test_an_answer_is_reused_only_in_a_context_that_would_give_the_same(run, capsys):
    rows = lines_of(
        {"prompt": "short"},
        {"prompt": "long", "max_tokens": 40},
        {
            "prompt": "x" * 40,
            "truncate_prompt_tokens": -1,
            "stop_token_ids": [33],
            "logit_bias": {"33": 100},
            "logprobs": 0,
        },
        {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "long", "max_tokens": 40}},
    )

    def with_blocks(count):
        _, results = run(rows, "--block-size", "16", "--num-device-blocks", str(count))
        return closing_line(capsys).partition(", 0 failed")[0], len(results[1]["token_ids"])

    assert with_blocks(2) == ("4 answered, 0 reused", 27)
    assert with_blocks(2) == ("0 answered, 4 reused", 27)
    assert with_blocks(8) == ("3 answered, 1 reused", 40)
    assert with_blocks(4) == ("0 answered, 4 reused", 40)
    assert with_blocks(2) == ("3 answered, 1 reused", 27)


def test_with_a_seed_an_edited_input_gets_the_samples_of_a_fresh_run(run, capsys):
    flags = ["--temperature", "1", "--seed", "1"]
    run("a\nb\nc\nd\ne\n" + "same\n" * 5, *flags, name="in.txt")
    _, edited = run("same\n" * 10, *flags, name="in.txt")
    assert closing_line(capsys).startswith("5 answered, 5 reused") and len({str(r["token_ids"]) for r in edited}) == 10
    assert run("same\n" * 10, *flags, "--overwrite", name="in.txt") == (0, edited)


def test_a_row_that_takes_no_seed_from_its_position_keeps_its_answer_when_it_moves(run, capsys):
    rows = [{"prompt": "greedy"}, {"prompt": "own", "temperature": 1, "seed": 5}]
    run(lines_of(*rows), "--seed", "1")
    assert run(lines_of(*rows[::-1]), "--seed", "1")[0] == 0 and closing_line(capsys).startswith("0 answered, 2 reused")


def test_a_chat_or_a_shaped_output_goes_on_to_its_end_and_a_completion_to_16_tokens(tmp_path, capsys):
    folder = tiny.save_model(tmp_path / "model", max_position_embeddings=2048, num_hidden_layers=1)
    long = {"structured_outputs": {"json": {"enum": ["x" * 40]}}}
    (tmp_path / "in.jsonl").write_text(lines_of({"prompt": "a", "ignore_eos": True}, {"prompt": "a"} | long))

    def results(*flags):
        assert main(["run", "--model", folder, "--input", str(tmp_path / "in.jsonl"), *FLAGS[:6], *flags]) == 0
        plain, shaped = map(json.loads, capsys.readouterr().out.splitlines())
        return len(plain["token_ids"]), shaped["parsed"]

    assert results() == (16, "x" * 40)
    assert results("--chat", "--min-tokens", "20") == (1024, "x" * 40)


def test_other_settings_replace_the_answers_only_when_asked_and_once_there_are_new_ones(run, tmp_path, capsys):
    run(LINES)
    before = (tmp_path / "out.jsonl").read_bytes()
    assert run(LINES, "--max-tokens", "2")[0] == 2 and "--overwrite" in closing_line(capsys)
    assert run(LINES, "--overwrite", "--model", "./no/such/folder")[0] == 2
    assert (tmp_path / "out.jsonl").read_bytes() == before
    assert [len(r["token_ids"]) for r in run(LINES, "--max-tokens", "2", "--overwrite")[1]] == [2, 3, 2]


@pytest.mark.parametrize("foreign", ["my notes", '{"id": 0, "prompt": "a"}', "notes\nmore\n", "\nnotes", "[1]\n"])
def test_a_file_that_is_not_ours_is_never_overwritten(run, tmp_path, capsys, foreign):
    (tmp_path / "out.jsonl").write_text(foreign)
    assert run(LINES, "--overwrite")[0] == 2 and (tmp_path / "out.jsonl").read_text() == foreign
    assert "Choose another --output" in closing_line(capsys)


def test_results_can_be_the_input_of_another_run_but_not_its_output_too(run, tmp_path, capsys):
    run(LINES)
    assert run("", "--input", str(tmp_path / "out.jsonl"), "--prompt-template", "{text}", "--overwrite")[0] == 2
    assert "is the input" in closing_line(capsys)


def test_two_runs_cannot_share_an_output(run, tmp_path, capsys):
    with closing(ResultFile(str(tmp_path / "out.jsonl"), overwrite=False, migration=None)):
        assert run(LINES)[0] == 2 and "Another run is writing" in closing_line(capsys)


def test_a_file_of_format_3_from_before_speculation_was_the_default_resumes_as_raw_logprobs(tmp_path, capsys):
    """Commit 4e9da79 wrote it, with these flags."""
    released = ROOT / "tests/released"
    output = shutil.copy(released / "results-3.jsonl", tmp_path)
    words = ["run", str(released / "model-3"), "--input", str(released / "rows.jsonl"), "--output", output]
    words += ["--max-tokens", "4", "--seed", "7", "--logprobs", "1", "--dtype", "float32", "--device", "cpu"]
    for flags in [], ["--speculative-config", '{"method": "none"}', "--logprobs-mode", "raw_logprobs"]:
        assert main([*words, *flags]) == 0 and closing_line(capsys).startswith("0 answered, 5 reused")
    assert main([*words, "--logprobs-mode", "processed_logprobs"]) == 2 and "other settings" in closing_line(capsys)
    assert (tmp_path / "results-3.jsonl").read_bytes() == (released / "results-3.jsonl").read_bytes()


def test_a_resumed_run_samples_what_an_unbroken_one_would(run, tmp_path, llm):
    flags = ["--temperature", "1", "--seed", "3"]
    _, whole = run("same\n" * 3, *flags, name="in.txt")
    assert [r["token_ids"] for r in whole] == tokens(
        llm.generate(["same"] * 3, [greedy(temperature=1, seed=seed) for seed in (3, 4, 5)])
    )
    (tmp_path / "out.jsonl").write_text(lines_of(whole[2]))
    assert run("same\n" * 3, *flags, name="in.txt") == (0, whole)


def test_rows_with_columns_of_their_own_get_one_message_before_the_model_loads(run, capsys, tmp_path, no_model):
    no_model()
    assert run(lines_of(*({"prompt": "a", "stars": n} for n in range(36))))[0] == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "--prompt-template" in message and "'prompt', 'stars'" in message
    assert not (tmp_path / "out.jsonl").exists()


def test_the_closing_line_counts_what_was_cut_short_and_repeated_ids_get_a_warning(run, capsys, caplog):
    rows = [
        {"id": "x", "prompt": "cut"},
        {"id": "x", "prompt": "cut too", "n": 2},
        {"prompt": "ends", "stop_token_ids": [33], "logit_bias": {"33": 100}, "include_stop_str_in_output": True},
        {"prompt": "only scored", "max_tokens": 0},
        {"prompt": "x" * 28},
    ]
    cut = "0 failed; 2 cut short by --max-tokens; 1 cut short by the end of the context; 1 with an id that an earlier"
    run(lines_of(*rows), "--max-model-len", "32")
    assert re.fullmatch(f"5 answered, 0 reused, {cut} row has; [1-9][0-9,]* tokens/s.", closing_line(capsys))
    assert 'Line 2 has the id "x"' in caplog.text
    run(lines_of(*rows), "--max-model-len", "32")
    assert closing_line(capsys) == f"0 answered, 5 reused, {cut} row has."


def test_a_table_comes_back_beside_its_answers(run, llm, capsys):
    flags = ["--prompt-template", "Rate: {text}", "--system", "Be brief.", "--id-column", "key"]
    _, results = run("key;Text;price\r\n007;{a};1,50\r\nTotal;;1,50\r\n", *flags, name="in.csv")
    assert "1 with nothing in the template's columns" in closing_line(capsys)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rate: {a}"}]
    assert [results[0]["token_ids"]] == tokens(llm.chat(messages, greedy()))
    assert (results[0]["id"], results[0]["input"]) == ("007", {"key": "007", "Text": "{a}", "price": "1,50"})


def test_structured_outputs_come_from_a_flag_or_a_row_and_json_is_also_parsed(run, tmp_path):
    (tmp_path / "flag.json").write_text('{"json": {"enum": [{"a": 1}]}}')
    rows = [
        {"prompt": "a"},
        {"prompt": "b", "structured_outputs": {"choice": ["yes"]}},
        {"prompt": "c", "max_tokens": 2},
    ]
    flags = ["--structured-outputs", f"@{tmp_path}/flag.json", "--max-tokens", "30", "--no-ignore-eos"]
    status, (flagged, own, cut) = run(lines_of(*rows), *flags)
    assert (status, flagged["parsed"], own["text"], "parsed" in own, cut["parsed"]) == (0, {"a": 1}, "yes", False, None)


def test_the_checkpoints_sampling_defaults_fill_in_what_flags_and_rows_leave_out(model, llm, tmp_path, capsys):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    (tmp_path / "in.jsonl").write_text(lines_of({"prompt": "a"}, {"prompt": "a", "top_k": 0}))

    def are_greedy(*flags):
        common = ["--dtype", "float32", "--seed", "1", "--ignore-eos", "--input", str(tmp_path / "in.jsonl")]
        assert main(["run", "--model", str(folder), *common, *flags]) == 0
        expected = tokens(llm.generate("a", greedy(16)))[0]
        return [json.loads(line)["token_ids"] == expected for line in capsys.readouterr().out.splitlines()]

    assert are_greedy() == [True, False]
    assert are_greedy("--generation-config", "vllm") == [False, False]


@posix_only("/dev/full")
@pytest.mark.parametrize(("flags", "advice"), [([], "again."), (["--overwrite"], "again, but without --overwrite.")])
def test_with_no_room_to_sort_the_results_are_whole_and_the_advice_keeps_them(run, tmp_path, capsys, flags, advice):
    (tmp_path / ".out.jsonl.sorting").symlink_to("/dev/full")
    status, unsorted = run(LINES, *flags)
    message = closing_line(capsys)
    assert status == 1 and "whole but unsorted: No space left" in message and message.endswith(advice)
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"] and unsorted[0]["id"] == "b"
    assert run(LINES) == (0, sorted(unsorted, key=lambda result: result["source"]["row"]))
    assert closing_line(capsys).startswith("0 answered, 3 reused")


@pytest.fixture
def feed(tmp_path):
    """Makes the input a pipe, whose writer does something once the first row's result is in the output."""
    os.mkfifo(tmp_path / "pipe")
    output = tmp_path / "out.jsonl"

    def write(meanwhile):
        with (tmp_path / "pipe").open("w") as pipe:
            print("first", file=pipe, flush=True)
            wait_until(lambda: output.exists() and output.stat().st_size)
            meanwhile(output)
            print("second", file=pipe)

    with ThreadPoolExecutor() as pool:
        yield lambda meanwhile: pool.submit(write, meanwhile)


@posix_only("way to delete an open file")
def test_an_output_that_is_deleted_in_mid_run_still_gets_every_result(run, feed, tmp_path):
    writer = feed(lambda output: output.unlink())
    status, results = run("", "--input", str(tmp_path / "pipe"))
    writer.result()  # It saw the first answer while the input was still open.
    assert (status, [result["id"] for result in results]) == (0, [0, 1])
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl", "pipe"]


def test_rows_are_read_only_as_they_are_needed(run, monkeypatch, tmp_path):
    read_ahead = []

    def counted(*arguments):
        for number, row in enumerate(read_rows(*arguments)):
            output = tmp_path / "out.jsonl"
            read_ahead.append(number - (output.read_bytes().count(b"\n") if output.exists() else 0))
            yield row

    monkeypatch.setattr(command, "read_rows", counted)
    assert run("a\n" * 60, "--max-num-seqs", "2", "--max-tokens", "1", name="in.txt")[0] == 0
    assert len(read_ahead) == 60 and max(read_ahead) < 10


def test_a_run_goes_on_when_the_reader_of_standard_error_has_left(run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        status, results = run(LINES)
    assert (status, len(results)) == (0, 3)


def labelling_command(page):
    return re.search(r"minidist (run --input examples/reviews.csv.*)", (ROOT / page).read_text("utf-8"))[1]


def test_the_readme_and_the_manual_show_the_same_command():
    assert labelling_command("README.md") == labelling_command("docs/offline.md")


@pytest.mark.processes
def test_the_readmes_command_labels_a_table_is_killed_and_resumes_after_a_row_is_mended(
    model, tmp_path, monkeypatch, capsys
):
    words = [*shlex.split(labelling_command("docs/offline.md")), "--model", model, "--dtype", "float32"]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    table, record = tmp_path / "examples/reviews.csv", tmp_path / "labels.csv.jsonl"
    reviews = table.read_text().splitlines(keepends=True)
    monkeypatch.chdir(tmp_path)

    # Six rows through a pipe that stays open, so the kill comes in mid-run. Standard error is closed, too.
    closed = ["sh", "-c", 'exec "$@" 2>&-', "sh"] if os.name == "posix" else []
    first = [*closed, *python(ROOT / "run_offline.py", *words[1:], "--input", "-")]
    with subprocess.Popen(first, stdin=subprocess.PIPE, bufsize=0) as killed:
        try:
            killed.stdin.write("".join([*reviews[:7], "\n" * 30]).encode())
            wait_until(lambda: killed.poll() is not None or (record.exists() and len(saved(record)) == 6), 180)
            assert killed.poll() is None
        finally:
            killed.kill()
    (unmended,) = (result for result in saved(record) if result["input"]["id"] == "002")

    table.write_text("".join(reviews).replace("broke after a week", "broke after a day"))
    assert main(words) == 0 and closing_line(capsys).startswith("5 answered, 5 reused, 0 failed; ")
    assert saved(tmp_path / "labels.csv.jsonl.stale") == [unmended]
    labels = pandas.read_csv("labels.csv", dtype=str)
    assert labels.drop(columns=["sentiment", "error"]).equals(pandas.read_csv(table, dtype=str))
    assert set(labels["sentiment"]) <= {"positive", "negative"} and labels["error"].isna().all()


def saved(record):
    return [json.loads(line) for line in record.read_bytes().split(b"\n")[:-1]]


def test_an_openai_batch_file_is_answered_in_openais_format(run, llm):
    bodies = [
        ("/v1/completions", {"prompt": "hi", "max_tokens": 3}),
        ("/v1/chat/completions", {"messages": ROWS[2]["messages"]}),
        ("/v1/embeddings", {"input": ["a", "b"]}),
        ("/v1/completions", {"prompt": "hi", "stream": True}),
        ("/v1/images", {}),
    ]
    rows = [{"custom_id": f"r{i}", "method": "POST", "url": url, "body": body} for i, (url, body) in enumerate(bodies)]
    status, results = run("\n".join(map(json.dumps, rows)))
    assert status == 1 and [r["custom_id"] for r in results] == ["r0", "r1", "r2", "r3", "r4"]
    assert [r["response"]["status_code"] for r in results] == [200, 200, 200, 400, 400]
    completion, chat, embeddings = (r["response"]["body"] for r in results[:3])
    assert completion["choices"][0]["text"] == llm.generate("hi", greedy(3))[0].outputs[0].text
    assert chat["usage"]["completion_tokens"] == 8 and len(embeddings["data"]) == 2


def test_the_logprobs_flag_applies_to_both_kinds_of_batch_row(run):
    bodies = {"/v1/completions": {"prompt": "hi"}, "/v1/chat/completions": {"messages": ROWS[2]["messages"]}}
    rows = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    status, results = run("\n".join(map(json.dumps, rows)), "--logprobs", "2")
    assert status == 0
    completion, chat = (result["response"]["body"]["choices"][0]["logprobs"] for result in results)
    assert len(completion["token_logprobs"]) == 8
    assert [len(entry["top_logprobs"]) for entry in chat["content"]] == [2] * 8


def test_standard_input_is_answered_on_standard_output(model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\nb\n")))
    assert main(["run", "--model", model, "--input", "-", *FLAGS]) == 0
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] == [0, 1]


def test_a_blank_completion_from_a_chat_model_suggests_chat(model, capsys):
    for flags, suggests in (["blank"], True), (["blank", "--chat"], False), (["word"], False):
        assert main(["run", model, *talker.FLAGS, "--prompt", *flags]) == 0
        assert ("1 blank, so try --chat" in closing_line(capsys)) == suggests


def test_a_token_that_could_not_be_sampled_has_a_log_probability_that_json_can_hold(run):
    flags = "--logprobs-mode processed_logprobs --logprobs 2 --temperature 1 --top-k 1 --max-tokens 1"
    _, (result,) = run('{"prompt": "a"}', *flags.split())
    assert sorted(result["logprobs"][0].values()) == [-9999, 0]


def test_a_checkpoints_suppressed_tokens_stay_so_beside_a_rows_biases(run, model, tmp_path):
    _, (plain,) = run('{"prompt": "a"}', "--max-tokens", "1")
    folder = shutil.copytree(model, tmp_path / "model")
    edit_json(folder / "generation_config.json", suppress_tokens=plain["token_ids"])
    _, (other,) = run('{"prompt": "a", "logit_bias": {"1": -1}}', "--model", str(folder), "--overwrite")
    assert plain["token_ids"][0] not in other["token_ids"]


@pytest.mark.parametrize("at_a_terminal", [False, True])
def test_with_no_prompt_three_questions_are_answered_and_the_next_steps_named(
    model, capsys, monkeypatch, at_a_terminal
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: at_a_terminal)
    assert main(["run", model, *talker.FLAGS]) == 0
    out, err = capsys.readouterr()
    assert out == "".join(f"> {question}\n{question.split()[-1]}!\n\n" for question in command.QUESTIONS)
    assert re.search("3 answered, 0 reused, 0 failed; .*minidist chat", err, re.DOTALL)


def test_a_prompt_in_the_models_place_is_told_of_the_flag(capsys):
    assert main(["run", "Why is the sky blue?"]) == 2 and "put --prompt before it" in closing_line(capsys)


def test_a_terminal_gets_no_control_characters(model, capsys):
    assert main(["run", "--model", model, "--prompt", "a\x1b[2J", "--logit-bias", '{"27": 100}', *FLAGS]) == 0
    assert capsys.readouterr().out == "> a\\x1b[2J\n" + "\\x1b" * 8 + "\n\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input", "missing.txt"], "No such file"),
        (["--input", "sheet.xlsx"], "Use .txt"),
        (["--structured-outputs", '{"json": {"type": "nothing"}}'], "nothing"),
        (["--model", "./no/such/folder"], "is not a folder"),
        (["--output", "/no/such/folder/out.jsonl"], "cannot write"),
        (["--repeat-penalty", "1.1"], "Did you mean --repetition-penalty?"),
        (["--temperature", "-1"], "temperature must be"),
        (["--kv-cache-size", "9000GiB"], "the memory has"),
    ],
)
def test_bad_usage_gets_a_short_message(model, capsys, flags, message):
    assert main(["run", "--model", model, *flags]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.processes
def test_the_wheel_holds_every_file_and_the_command(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    shutil.copytree(ROOT / "minidist", source / "minidist")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        python("-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source), check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wanted = {
            f.relative_to(ROOT).as_posix() for f in (ROOT / "minidist").rglob("*") if f.suffix in (".py", ".html")
        }
        assert wanted <= set(wheel.namelist())
        assert b"minidist = minidist.cli:main" in wheel.read(
            next(n for n in wheel.namelist() if n.endswith("entry_points.txt"))
        )
