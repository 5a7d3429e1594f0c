"""run_offline.py, on files as people really save them."""

import io
import json
import subprocess
import sys
import zipfile

import pytest

from minidist.cli.main import main
from minidist.cli.rows import read_rows
from tests.processes import ROOT, python, started, wait_until
from tests.tiny import greedy, tokens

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
        return status, [json.loads(line) for line in output.read_text().splitlines()] if status != 2 else None

    return run


def test_results_come_in_input_order_with_ids(run, llm):
    status, results = run(LINES)
    assert (status, [result["id"] for result in results]) == (0, [0, "b", 2])
    expected = llm.generate([ROWS[0]["prompt"], [1, 2, 3]], [greedy(), greedy(3)]) + llm.chat(
        ROWS[2]["messages"], greedy()
    )
    assert [result["token_ids"] for result in results] == tokens(expected)


VARIANTS = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-bom.jsonl": LINES.encode("utf-16-be"),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "blank.jsonl": ("\n" + LINES.replace("\n", "\n \n")).rstrip().encode(),
    "UPPER.JSONL": LINES.encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "no-extension": LINES.encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_file(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert [row.fields for row in read_rows(str(tmp_path / name))] == ROWS


def test_a_text_file_has_one_prompt_a_line(tmp_path):
    (tmp_path / "a.TXT").write_bytes('{"not": "json"}\r\n\r\n a\u2028b\r\n'.encode("utf-16"))
    assert [(row.line, row.fields["prompt"]) for row in read_rows(str(tmp_path / "a.TXT"))] == [
        (1, '{"not": "json"}'),
        (3, " a\u2028b"),
    ]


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
        b'{"prompt": "a", "max_tokens": "4"}': "max_tokens must be an integer",
        b'{"id": 7}': '"prompt" or "messages"',
        b'{"prompt": "' + b"x" * 600 + b'"}': "context is 512",
        b'{"prompt": "' + b"x" * 2**24 + b'"}': "16 MiB",
    }
    status, results = run(b"\n".join([*bad, b'{"prompt": "fine", "n": 2.0, "seed": null}']))
    assert status == 1 and len(results[-1]["choices"]) == 1
    for line, (result, reason) in enumerate(zip(results, bad.values(), strict=False), 1):
        assert result["error"].startswith(f"line {line}: ") and reason in result["error"]


def test_a_second_run_does_only_what_is_missing_and_survives_a_torn_line(run, tmp_path):
    _, whole = run(LINES)
    kept = whole[2] | {"text": "left as it was"}
    (tmp_path / "out.jsonl").write_text(json.dumps(kept) + "\n" + json.dumps(whole[0])[:25])
    assert run(LINES) == (0, [*whole[:2], kept])


def test_results_of_format_1_are_still_recognised(tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    source = {"format": 1, "input": "cbb2af6cb0557cb6", "row": 0}
    stored = json.dumps({"id": 0, "text": "b", "token_ids": [98], "finish_reason": "stop", "source": source}) + "\n"
    (tmp_path / "out.jsonl").write_text(stored)
    assert (
        main(
            [
                "run",
                "--model",
                "never/loaded",
                "--input",
                str(tmp_path / "in.txt"),
                "--output",
                str(tmp_path / "out.jsonl"),
            ]
        )
        == 0
    )
    assert (tmp_path / "out.jsonl").read_text() == stored


@pytest.mark.parametrize("foreign", [None, "my notes", '{"id": 0, "prompt": "a"}', "notes\nmore\n"])
def test_other_results_are_never_overwritten(run, tmp_path, capsys, foreign):
    output = tmp_path / "out.jsonl"
    output.write_text(foreign) if foreign else run('{"prompt": "another"}')
    before = output.read_bytes()
    assert run(LINES)[0] == 2 and output.read_bytes() == before
    assert "Choose another --output" in capsys.readouterr().err


@pytest.mark.processes
def test_a_killed_run_resumes_to_the_same_results(run, model, tmp_path):
    content, output = "".join(f"prompt {i}\n" for i in range(60)), tmp_path / "out.jsonl"
    more = ["--max-num-seqs", "1", "--max-tokens", "40", "--temperature", "1", "--seed", "3"]
    _, expected = run(content, *more, name="in.txt")
    output.unlink()
    with started(
        python("run_offline.py", "--model", model, "--input", tmp_path / "in.txt", "--output", output, *FLAGS, *more)
    ):
        wait_until(lambda: output.exists() and output.stat().st_size)
    assert 0 < output.read_bytes().count(b"\n") < 60
    assert run(content, *more, name="in.txt") == (0, expected)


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


def test_a_terminal_gets_no_control_characters(model, capsys):
    assert main(["run", "--model", model, "--prompt", "a\x1b[2J", "--logit-bias", '{"27": 100}', *FLAGS]) == 0
    assert capsys.readouterr().out == "> a\\x1b[2J\n" + "\\x1b" * 8 + "\n\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input", "missing.txt"], "No such file"),
        (["--input", "sheet.csv"], "Use .txt"),
        (["--model", "./no/such/folder"], "is not a folder"),
        (["--output", "/no/such/folder/out.jsonl"], "cannot write"),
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
    subprocess.run(
        ["cp", "-r", *(ROOT / n for n in ("minidist", "setup.cfg", "pyproject.toml", "README.md")), source], check=True
    )
    subprocess.run(
        python("-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source), check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wanted = {str(f.relative_to(ROOT)) for f in (ROOT / "minidist").rglob("*") if f.suffix in (".py", ".html")}
        assert wanted <= set(wheel.namelist())
        assert b"minidist = minidist.cli.main:main" in wheel.read(
            next(n for n in wheel.namelist() if n.endswith("entry_points.txt"))
        )
