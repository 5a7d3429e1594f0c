"""Input files as people really save them, and what their rows ask for. No model is loaded."""

import csv
import io
import json
import random
import tracemalloc

import pytest

from minidist.batch.rows import PIECE, SEPARATORS, read_rows
from minidist.batch.tasks import TaskMaker
from minidist.common.errors import InvalidArgument

ROWS = [
    {"prompt": "one\u2028two é"},
    {"id": "b", "prompt": list(range(300)), "max_tokens": 3},
    {"messages": [{"role": "user", "content": "hi"}]},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
JSON_FILES = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-bom.jsonl": LINES.encode("utf-16-be"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.jsonl": ("\n" + LINES.replace("\n", "\n \n")).rstrip(),
    "UPPER.JSONL": LINES,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "crlf-array.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "cr-array.json": json.dumps(ROWS, indent=2).replace("\n", "\r"),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "no-extension": LINES,
    "array-with-no-extension": "\n" + json.dumps(ROWS, indent=1),
}

HEADER = ["id", "review text", "stars"]
CELLS = [["007", 'Café, "fine"; {stars}\nsecond line', "1.50"], ["1e3", "NA", ""], ["", "a\tb | c", "TRUE"]]
TEMPLATE = "Rate: {review text}"


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


CLEAN = saved([HEADER, *CELLS])
TABLES = {
    "clean.csv": CLEAN,
    "bom.CSV": CLEAN.encode("utf-8-sig"),
    "crlf.csv": saved([HEADER, *CELLS], lineterminator="\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r").replace("\rsecond", "\nsecond"),
    "no-last-newline.csv": CLEAN.rstrip("\n"),
    "semicolons.csv": saved([HEADER, *CELLS], delimiter=";"),
    "tabs.csv": saved([HEADER, *CELLS], delimiter="\t"),
    "tabs.tsv": saved([HEADER, *CELLS], delimiter="\t"),
    "unicode-text.txt": saved([HEADER, *CELLS], delimiter="\t").encode("utf-16"),
    "no-extension": CLEAN,
    "all-quoted.csv": saved([HEADER, *CELLS], quoting=csv.QUOTE_ALL),
    "spaces-after-commas.csv": saved([HEADER, *CELLS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "empty-rows.csv": saved([[], HEADER, CELLS[0], ["", "", ""], [], ["  "], *CELLS[1:], ["", "", ""]]),
    "empty-last-column.csv": saved([*row, ""] for row in [HEADER, *CELLS]),
    "title.csv": saved([["Review text", "", ""], ["Exported on", "Monday"], [], HEADER, *CELLS]),
    "sep-line.csv": "sep=;\n" + saved([HEADER, *CELLS], delimiter=";"),
    "capitals.csv": saved([["ID", "Review Text ", "STARS"], *CELLS]),
}


@pytest.fixture
def save(tmp_path):
    def save(content, name):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


@pytest.fixture
def tasks(save):
    def tasks(content, name="in.csv", **flags):
        make = TaskMaker(**flags)
        return list(make.tasks(make.checked(read_rows(save(content, name), make.columns()))))

    return tasks


@pytest.mark.parametrize("name", JSON_FILES)
def test_json_reads_alike_however_it_was_saved(save, name):
    assert [row.fields for row in read_rows(save(JSON_FILES[name], name))] == ROWS


def test_a_broken_item_of_an_array_is_reported_by_its_line_and_the_others_are_read(save):
    rows = list(read_rows(save('[\n{"prompt": "a"},\n{"prompt": oops},\n{"prompt": "c"},\n', "in.json")))
    assert [(row.line, row.fields.get("prompt")) for row in rows] == [(2, "a"), (3, None), (4, "c")]
    assert "not valid JSON" in rows[1].error


def test_a_text_file_has_one_prompt_a_line(save):
    rows = read_rows(save('{"not": "json"}\r\n\r\n a\u2028b\r\n'.encode("utf-16"), "a.TXT"))
    assert [(row.line, row.fields["prompt"]) for row in rows] == [(1, '{"not": "json"}'), (3, " a\u2028b")]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_reads_alike_however_it_was_saved(tasks, name):
    read = tasks(TABLES[name], name, template=TEMPLATE, id_column="id")
    assert [list(task.input.values()) for task in read] == CELLS
    assert [name.lower() for name in read[0].input] == HEADER
    assert [(task.id, task.fields) for task in read] == [(row[0], {"prompt": f"Rate: {row[1]}"}) for row in CELLS]


PARTS = [*"a ,;|\"'\t\n\r\\{}é\x00\x1a\x1f\x85\u2028\ufeff😀", "\r\n", '""', "text", "; text; ", ",id,text"]


@pytest.mark.parametrize("separator", SEPARATORS)
def test_whatever_csv_writer_writes_is_read_back_as_it_was(save, separator):
    rng = random.Random(0)
    for _ in range(300):
        header = rng.sample(
            ["text", *rng.sample(["id", "a, b", "c;d;e", "f|g\nh"], width := rng.randrange(3))], width + 1
        )
        rows = [["".join(rng.choices(PARTS, k=rng.randrange(6))) for _ in header] for _ in range(rng.randint(1, 6))]
        rows = [cells for cells in rows if "".join(cells).strip(" \t\r\n\ufeff\x1a")] or [header]  # Not the empty ones.
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        text = saved([header, *rows], delimiter=separator, lineterminator="\r\n", quoting=quoting)
        for row, cells in zip(read_rows(save(text, "in.csv"), ["text"]), rows, strict=True):
            if row.error and separator == "\t" and is_also_unquoted_rows(cells):
                assert "quote closes on line" in row.error
            else:
                assert row.fields == dict(zip(header, cells, strict=True)), text


def is_also_unquoted_rows(cells):
    """A writer that never quotes could have written the very same bytes, for several whole rows."""
    lines = [line for line in saved([cells], delimiter="\t").split("\r\n") if line.strip()]
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 for line in lines)


@pytest.mark.parametrize("header", [["id", "text"], ["text"]])
@pytest.mark.parametrize("place", [0, 1, 20])
def test_a_first_line_that_names_the_columns_is_the_header(tasks, header, place):
    texts = ["I tried to call; text; email. No reply" if row == place else "Fine; thanks; bye" for row in range(100)]
    read = tasks(saved([header, *([row, text][-len(header) :] for row, text in enumerate(texts))]), template="{text}")
    assert [task.fields["prompt"] for task in read] == texts


def test_a_cell_that_mentions_a_missing_column_is_no_header(tasks):
    with pytest.raises(InvalidArgument, match="Its columns are: 'id', 'review'"):
        tasks("id,review\n1,Call; text; email\n2,Fine\n3,Good\n", template="{text}")


def test_a_title_that_is_a_columns_name_is_told_by_the_empty_row_below_it(tasks, caplog):
    assert [task.input for task in tasks("Prompt,\n,\nid,prompt\n1,a\n")] == [{"id": "1", "prompt": "a"}]
    assert len(tasks("Prompt\nid,prompt\n1,a\n")) == 2 and "If line 2" in caplog.text


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_quotes_that_would_join_whole_rows_of_a_tsv_are_named(tasks, end):
    joined, last = tasks(end.join(["id\tprompt", '1\t"Best ever', "2\tb", "", "3\tc", '4\t12"', "5\te"]), "in.tsv")
    assert joined.row.line == 2 and "quote closes on line 6" in joined.error and last.fields == {"prompt": "e"}


def test_quotes_that_could_not_be_one_cell_of_a_tsv_are_text(tasks):
    read = tasks('prompt\tsize\n"Best ever\t1\nb\t2\nc\t12"\n', "in.tsv")
    assert [list(task.input.values()) for task in read] == [['"Best ever', "1"], ["b", "2"], ["c", '12"']]


def test_indented_code_in_a_tsv_is_one_cell(tasks):
    (task,) = tasks(saved([["id", "prompt"], [1, code := "def f():\n\treturn 1"]], delimiter="\t"), "in.tsv")
    assert task.fields == {"prompt": code}


def test_lines_are_counted_right_where_a_crlf_straddles_two_pieces(save):
    lines = ["x" * (PIECE - 1), "y" * (PIECE - 1), "z"]
    rows = read_rows(save("\r\n".join(lines), "in.txt"))
    assert [(row.line, row.fields["prompt"]) for row in rows] == list(enumerate(lines, 1))


def test_a_bad_row_of_a_table_costs_only_itself(tasks):
    rows = b'id,prompt\n1,"never closed\n2,fine\n3,one,too many\n4\n5,caf\xe9\n6,"two\nlines"\n7,"the end'
    read = tasks(rows)
    assert [(task.row.line, task.fields["prompt"]) for task in read if not task.error] == [
        (3, "fine"),
        (7, "two\nlines"),
    ]
    reasons = {2: "stray quote", 4: "this row has 3", 5: "this row has 1", 6: "UTF-8", 9: "stray quote"}
    assert [task.row.line for task in read if task.error] == list(reasons)
    assert all(reasons[task.row.line] in task.error for task in read if task.error)
    assert [task.id for task in read] == ["1", "2", "3", 3, "5", "6", "7"]  # A lone cell may be of any column.


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", b"text,key\ncaf\xe9,007\nfine,008"),
        ("in.jsonl", b'{"text": "caf\xe9", "key": "007"}\n{"text": "fine", "key": "008"}'),
    ],
)
def test_a_row_that_fails_to_decode_keeps_its_id_and_its_other_cells(tasks, name, content):
    bad, _ = tasks(content, name, template="{text}", id_column="key")
    assert (bad.id, bad.input) == ("007", {"text": "caf\ufffd", "key": "007"}) and "not UTF-8" in bad.error


def test_quotes_in_a_tsv_that_was_written_without_quoting_are_text(tasks):
    read = tasks('id\tprompt\n1\t"Great" value\n2\t"never closed\n3\t5" wide\n', "in.tsv")
    assert [task.fields["prompt"] for task in read] == ['"Great" value', '"never closed', '5" wide']


def test_a_row_of_totals_is_noticed_with_a_template_or_without(tasks):
    for flags in ({"chat": True}, {"template": "Rate: {prompt}"}):
        assert [task.is_blank for task in tasks("id,prompt,price\n1,a,2\nTotal,,2\n", **flags)] == [False, True]


def test_a_single_column_needs_no_quotes(tasks):
    assert [task.fields["prompt"] for task in tasks('Prompt\nYes, or no\n"a; ""b"""\n')] == ["Yes, or no", 'a; "b"']


def test_columns_with_no_name_or_the_same_name_lose_nothing(tasks):
    (task,) = tasks(",prompt,note,note\n0,hi,a,b\n")
    assert task.input == {"column 1": "0", "prompt": "hi", "note": "a", "column 4": "b"}


def test_with_no_template_a_table_has_the_fields_of_a_json_row(tasks):
    first, second = tasks("ID,prompt,Max Tokens,stop,ignore_eos,note\n007,hi,3,10,TRUE,x\n008,ho,,,,y\n")
    assert (first.id, first.fields) == ("007", {"prompt": "hi", "max_tokens": 3, "stop": "10", "ignore_eos": True})
    assert (second.fields, second.input["note"]) == ({"prompt": "ho"}, "y")


def test_with_a_template_every_column_is_data(tasks):
    row = {"id": "x", "temperature": 30, "body": "b", "tags": ["é", 1], "gone": None}
    (task,) = tasks(json.dumps(row), "in.jsonl", template="{temperature} {Body} {tags}{gone}")
    assert (task.id, task.fields, task.input) == (0, {"prompt": '30 b ["é", 1]'}, row)


def test_a_template_names_columns_and_evaluates_nothing(tasks):
    (task,) = tasks("a,a.__class__,0\n{0},x,y\n", template='{{"k": {a}}} {a.__class__} {0} %s $a }')
    assert task.fields["prompt"] == '{"k": {0}} x y %s $a }'


def test_a_system_message_goes_before_any_row_that_has_none(tasks):
    system, own, user = (
        {"role": role, "content": text} for role, text in (("system", "S"), ("system", "own"), ("user", "u"))
    )
    rows = [{"prompt": "u"}, {"messages": [user]}, {"messages": [own, user]}]
    rows += [{"custom_id": "a", "body": {"messages": [user]}}, {"custom_id": "b", "body": {"prompt": "u"}}]
    *chats, completion = tasks("\n".join(map(json.dumps, rows)), "in.jsonl", system="S")
    assert [task.fields["messages"][0] for task in chats] == [system, system, own, system]
    assert "--system needs a chat" in completion.error


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        (
            "in.csv",
            CLEAN,
            {"template": "{reviews}"},
            "no column 'reviews'. Its columns are: 'id', 'review text', 'stars'",
        ),
        ("in.csv", "a;b\n1;w, x, y, z\n2;v\n", {"template": "{c}"}, "Its columns are: 'a', 'b'"),
        ("in.csv", CLEAN, {}, "no column 'prompt'.*--prompt-template"),
        ("in.csv", CLEAN, {"template": TEMPLATE, "id_column": "key"}, "no column 'key'"),
        ("in.csv", CLEAN, {"template": '{"label": "x"} {stars}'}, "written twice"),
        ("in.csv", CLEAN, {"template": "Rate it."}, "names no column"),
        ("in.csv", "prompt,prompt\na,b\n", {}, "more than one column"),
        ("in.csv", "prompt\n", {}, "holds no prompts"),
        ("in.csv", "", {}, "holds no prompts"),
        ("in.csv", b"PK\x03\x04\x00\x00\x08\xff", {}, "save the file as UTF-8"),
        ("in.jsonl", '{"text": "a"}\n', {"template": "{review}"}, "no column 'review'. Its columns are: 'text'"),
        ("in.jsonl", '{"title": "a", "body": "b"}\n', {}, "--prompt-template"),
        ("in.txt", "a\nb".encode("utf-16")[:-1], {}, "Save it as UTF-8"),
        ("in.xlsx", "", {}, r"Use \.txt.*\.csv"),
    ],
)
def test_a_file_that_does_not_suit_the_command_is_refused_with_the_cause(tasks, name, content, flags, message):
    with pytest.raises(InvalidArgument, match=message):
        tasks(content, name, **flags)


@pytest.mark.parametrize("name", ["in.txt", "in.csv", "in.jsonl", "in.json"])
def test_reading_holds_only_a_little_of_the_file(save, name):
    rows = [{"prompt": "x" * 2000}] * 2000
    lines = map(json.dumps, rows) if name == "in.jsonl" else ["prompt", *(row["prompt"] for row in rows)]
    path = save(json.dumps(rows) if name == "in.json" else "\n".join(lines), name)
    tracemalloc.start()
    try:
        count = sum(row.fields == rows[0] for row in read_rows(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000 and peak < 2**20
