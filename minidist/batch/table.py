"""Results as a table for a spreadsheet: the input's columns, then the answer, then any error.

A spreadsheet program locks a table and rewrites its cells, so a run could not resume from one. The results therefore go
to an ordinary result file beside it, the record, and the table is made from that at the end.
"""

import codecs
import csv
import hashlib
import io
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from minidist.batch.results import read_results, remedy, write_lines
from minidist.batch.rows import find_column
from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json, check_writable

log = logging.getLogger(__name__)
FORMULA = re.compile(r"\s*[=+@-]")
SIGNED_NUMBER = re.compile(r"[+-][\d.,]*(e[+-]?\d+)?%?", re.IGNORECASE)  # Or a dash alone, which is no formula either.
MOST_FIELDS = 256  # Past this, the answers make up their own keys, and a column for each would be of no use.
INPUT, FIELD, ANSWER, DETAIL, ERROR = range(5)  # The parts of a row, from left to right.
Column = tuple[int, int, str]  # The part, the choice, and the name that it would like.


class Table:
    def __init__(self, name: str, overwrite: bool) -> None:
        check_writable("--output", name)
        self.record = self._beside = f"{name}.jsonl"
        self._name, self._path, self._overwrite = name, Path(name).resolve(), overwrite
        self._unedited = {_digest([])}  # What the table may hold without anything being lost when it is replaced.
        if not self._path.exists():
            return
        if _begins_like_json(self._path):  # Earlier releases wrote their results under any name.
            self.record = name
        elif os.path.isfile(self.record) and os.path.getsize(self.record):
            self._unedited.add(_digest(self._lines()))
        elif self._path.stat().st_size:
            advice = "It was left as it is. Choose another --output, or delete it."
            raise InvalidArgument(f"{name} is not a table of ours, or {self.record} is no longer beside it. {advice}")

    def write(self) -> None:
        """Call it once the record is whole and in order."""
        if self.record == self._name:
            if os.path.exists(self._beside):
                _keep_aside(Path(self._beside))
            self._path.replace(self._beside)
            self.record = self._beside
        copy = self._path.with_name(f".{self._path.name}.writing")
        try:
            write_lines(copy, "wb", self._lines())
            shutil.copymode(self._path if self._path.exists() else self.record, copy)
            if self._path.exists() and _file_digest(self._path) not in {*self._unedited, _file_digest(copy)}:
                _keep_aside(self._path)
            copy.replace(self._path)
        except OSError as error:
            advice = f"Every answer is saved in {self.record}. {remedy(error, self._overwrite)}"
            raise OSError(f"Cannot write {self._name}: {error.strerror}. {advice}") from None
        finally:
            copy.unlink(missing_ok=True)

    def _lines(self) -> Iterator[bytes]:
        """The record is read twice, since any row may bring a column of its own."""
        columns = self._columns(spread=True)
        if not (spread := sum(part == FIELD for part, _, _ in columns) <= MOST_FIELDS):
            columns = self._columns(spread=False)
        rows = (map(_cells(result, spread).get, columns) for result in read_results(self.record))
        yield codecs.BOM_UTF8  # Without it, Excel reads the file in the system's code page.
        for row in itertools.chain([_titles(columns)], rows):
            line = io.StringIO()
            csv.writer(line, "excel-tab" if self._name.lower().endswith(".tsv") else "excel").writerow(map(_text, row))
            yield line.getvalue().encode(errors="backslashreplace")

    def _columns(self, spread: bool) -> list[Column]:
        columns = dict.fromkeys(column for result in read_results(self.record) for column in _cells(result, spread))
        return sorted(columns, key=lambda column: column[:2])


def _cells(result: Json, spread: bool) -> dict[Column, Any]:
    """With `spread`, an answer that is a JSON object has a cell for each of its fields."""
    cells = {(INPUT, 0, name): value for name, value in result.get("input", {}).items()}
    for number, choice in enumerate([result, *result.get("choices", ())]):
        parsed = choice.get("parsed")
        if spread and parsed and isinstance(parsed, dict):
            cells |= {(FIELD, number, name): value for name, value in parsed.items()}
        elif "text" in choice:
            cells[ANSWER, number, "answer"] = choice["text"] if parsed is None else parsed
        for name in ("reasoning", "tool_calls", "logprobs", "prompt_logprobs", "finish_reason"):
            if name in choice and (name, choice[name]) != ("finish_reason", "stop"):
                cells[DETAIL, number, name] = choice[name]
    return cells | {(ERROR, 0, "error"): result.get("error")}


def _titles(columns: list[Column]) -> list[str]:
    """The input's columns keep their names. Any other whose name is taken gets a number."""
    titles: list[str] = []
    for part, _, name in columns:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        titles.append(next(title for title in names if part == INPUT or find_column(title, titles) is None))
    return titles


def _text(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if FORMULA.match(text) and not SIGNED_NUMBER.fullmatch(text.strip()) else text


def _begins_like_json(path: Path) -> bool:
    with suppress(PermissionError), path.open("rb") as file:  # A locked table must not stop the work.
        return file.read(1) == b"{"
    return False


def _keep_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}.old{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    log.warning("%s may have been edited, so it was kept as %s.", path.name, kept.name)


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return _digest(file)


def _digest(lines: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line)
    return digest.digest()
