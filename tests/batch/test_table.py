"""A table in, a table out."""

import csv
import json
import os
import shutil
from pathlib import Path

import pandas
import pytest

from minidist.batch import run as command
from minidist.batch.rows import read_rows
from minidist.batch.table import MOST_FIELDS, Table
from minidist.cli import main
from tests.processes import ROOT
from tests.talker import FLAGS

HEADER = ["id", "note", "prompt"]
CELLS = [["007", 'Café, "fine";\nsecond\tline', "naïve"], ["1e3", "-1,5", "日本"]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("in.csv", [HEADER, *CELLS])


def save(name, rows):
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def cells(name="out.csv"):
    table = pandas.read_csv(name, sep="\t" if name.lower().endswith("tsv") else ",", dtype=str, keep_default_na=False)
    return [table.columns.tolist(), *table.to_numpy().tolist()]


@pytest.fixture
def run(model, capsys):
    def run(*flags):
        return main(["run", model, "--input", "in.csv", "--output", "out.csv", *FLAGS, *flags]), capsys.readouterr().err

    return run


def table_of(*results, name="out.csv"):
    source = {"format": 3, "input": "", "row": 0}
    table = Table(name, overwrite=False)
    Path(table.record).write_text("".join(json.dumps({"id": 0, **r, "source": source}) + "\n" for r in results))
    table.write()
    return cells(name)


@pytest.mark.parametrize("name", ["out.csv", "OUT.TSV"])
def test_every_cell_comes_back_beside_its_answer_and_the_table_reads_as_an_input(run, name):
    with open("in.csv", "ab") as file:
        file.write(b"009,caf\xe9,a\r\n010,one,too,many\r\n")
    assert run("--output", name)[0] == 1
    header, *answered, undecoded, ragged = table = cells(name)
    assert (header, answered) == ([*HEADER, "answer", "error"], [[*row, f"{row[2]}!", ""] for row in CELLS])
    assert undecoded[:4] == ["009", "caf\ufffd", "a", ""] and "line 5: It is not UTF-8" in undecoded[4]
    assert ragged[:4] == ["010", "", "", ""] and "this row has 4" in ragged[4]
    assert Path(name).read_bytes().startswith(b"\xef\xbb\xbfid")  # Excel needs the mark.
    assert [list(row.fields.values()) for row in read_rows(name)] == table[1:]
    assert sorted(os.listdir()) == sorted(["in.csv", name, f"{name}.jsonl"])


def test_rows_of_any_format_are_shown_beside_their_answers(run):
    Path("in.jsonl").write_text('{"prompt": "a"}\n{"id": 7, "prompt": [98], "max_tokens": 1}\n')
    assert run("--input", "in.jsonl")[0] == 0
    assert cells() == [
        ["prompt", "id", "max_tokens", "answer", "finish_reason", "error"],
        ["a", "", "", "a!", "", ""],
        ["[98]", "7", "1", "b", "length", ""],
    ]


def test_an_objects_fields_get_columns_that_take_no_name_from_the_input():
    row, whole = {"Label": "gold", "error": "old"}, {"text": "{...}", "finish_reason": "stop"}
    assert table_of(
        {"input": row, "error": "line 2: bad"},
        {"input": row, **whole, "parsed": {"label": "a", "tags": ["é", 1], "sure": True, "why": None}},
        {"input": row, "text": '{"la', "parsed": None, "finish_reason": "length"},
        {"input": row, **whole, "parsed": "plain", "choices": [whole | {"parsed": {"label": "b"}}]},
    ) == [
        ["Label", "error", "label_2", "tags", "sure", "why", "label_3", "answer", "finish_reason", "error_2"],
        ["gold", "old", "", "", "", "", "", "", "", "line 2: bad"],
        ["gold", "old", "a", '["é", 1]', "true", "", "", "", "", ""],
        ["gold", "old", "", "", "", "", "", '{"la', "length", ""],
        ["gold", "old", "", "", "", "", "b", "plain", "", ""],
    ]


def test_answers_that_make_up_their_own_keys_stay_in_one_column():
    table = table_of(*({"text": "", "parsed": {f"k{n}": n}} for n in range(MOST_FIELDS + 1)))
    assert table[:2] == [["answer", "error"], ['{"k0": 0}', ""]]


def test_text_that_would_start_a_formula_stays_text_and_a_number_stays_a_number():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r\n=1", " =1", "- a point", "+44 20 7946 0000"]
    others = ["-5", "+1.5e-3", "-1,000.50", "-7%", "-", " -5", "a=b", "'=1"]
    header, *rows = table_of(*({"input": {"=title": text}, "text": text} for text in formulas + others))
    assert header[0] == "'=title"
    assert [row[:2] for row in rows] == [[text] * 2 for text in [*(f"'{text}" for text in formulas), *others]]


def test_a_second_run_replaces_the_table_but_keeps_one_that_was_edited(run, caplog):
    run()
    save("in.csv", [HEADER, *CELLS, ["3", "", "new"]])
    assert "1 answered, 2 reused" in run()[1] and len(whole := cells()) == 4
    assert sorted(os.listdir()) == ["in.csv", "out.csv", "out.csv.jsonl"]
    for number in (1, 2):
        save("out.csv", edited := [["corrected"], [str(number)]])
        assert "0 answered, 3 reused" in run()[1] and f"kept as out.old{number}.csv" in caplog.text
        assert (cells(), cells(f"out.old{number}.csv")) == (whole, edited)


def test_a_table_that_is_locked_loses_no_answer(run, monkeypatch):
    run()
    before, replace = cells(), os.replace

    def as_on_windows(source, target):
        if Path(target).name == "out.csv":
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    save("in.csv", [HEADER, *CELLS, ["3", "", "new"]])
    with open("out.csv", "rb"), monkeypatch.context() as patch:
        if os.name != "nt":  # There, having it open is enough.
            patch.setattr(os, "replace", as_on_windows)
        status, err = run()
    assert status == 1 and "saved in out.csv.jsonl. Close any program that has it open" in err and cells() == before
    status, err = run()
    assert status == 0 and "0 answered, 3 reused" in err and cells()[:3] == before and cells()[3][3] == "new!"


def test_ctrl_c_says_what_is_saved_and_the_same_command_goes_on(run):
    save("in.csv", [HEADER, *CELLS, ["3", "", "interrupt"]])
    status, err = run("--max-tokens", "100", "--max-num-seqs", "1", "--overwrite")
    assert status == 130
    assert err.endswith(
        "2 answers are saved in out.csv.jsonl. To resume, run the same command again, but without --overwrite.\n"
    )
    save("in.csv", [HEADER, *CELLS, ["3", "", "new"]])
    assert "1 answered, 2 reused" in run("--max-tokens", "100")[1]


@pytest.mark.parametrize("released", ["results.jsonl", "results-2.jsonl"])
def test_json_lines_that_an_earlier_release_wrote_under_a_tables_name_resume(model, released, capsys):
    shutil.copytree(model, "tiny")
    lines = (ROOT / "tests/released" / released).read_bytes().splitlines(keepends=True)
    rows = (ROOT / "tests/released/rows.jsonl").read_bytes().splitlines(keepends=True)
    Path("rows.jsonl").write_bytes(b"".join(rows))
    Path("out.csv").write_bytes(killed := lines[1] + lines[0] + lines[2][:30])
    flags = "run tiny --input rows.jsonl --output out.csv --max-tokens 4 --stop END --dtype float32 --seed"
    assert main([*flags.split(), "8"]) == 2 and Path("out.csv").read_bytes() == killed
    assert main([*flags.split(), "7"]) == 1 and "2 answered, 2 reused, 1 failed" in capsys.readouterr().err
    table = [row.fields for row in read_rows("out.csv")]
    assert [row["answer"].lstrip("'") for row in table[:2]] == [json.loads(line)["text"] for line in lines[:2]]
    assert table[0]["prompt"] == json.loads(rows[0])["prompt"] and "Use a .jsonl --output" in table[3]["error"]
    assert sorted(os.listdir()) == ["in.csv", "out.csv", "out.csv.jsonl", "rows.jsonl", "tiny"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output out.xlsx", "Cannot write .xlsx files. Use .csv"),
        ("--output mine.txt", "rename it to one of these"),
        ("--output mine.csv --overwrite", "not a table of ours"),
        ("--output in.csv", "is the input"),
        ("--input batch.jsonl", "Use a .jsonl --output"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_any_work(run, monkeypatch, flags, message):
    monkeypatch.setattr(command, "LLM", None)
    for name in ("mine.txt", "mine.csv", "batch.jsonl"):
        Path(name).write_text('{"custom_id": "a", "body": {}}' if "batch" in name else "my notes")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    status, err = run(*flags.split())
    assert status == 2 and message in err and before == {file: file.read_bytes() for file in Path().iterdir()}
