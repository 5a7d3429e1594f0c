"""Reads input files as people really save them, a row at a time: text, JSON and tables.

A row that cannot be read comes back with an error and its line's number, so that it costs no other row. It keeps
what could be read of it, and so its id.
"""

import csv
import io
import itertools
import json
import logging
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from minidist.common.errors import InvalidArgument
from minidist.common.validation import MAX_BYTES, TOO_LARGE, parse_json

log = logging.getLogger(__name__)
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
BLANK = " \t\r\n\u00a0\ufeff\x1a"  # Joined files bring more byte-order marks, and old editors an end-of-file mark.
LINE_ENDS = ("\r", "\n")  # And no others: U+2028 may stand inside a prompt.
PIECE = 4096  # Characters. A line is read in pieces, since a whole JSON array may stand on one.
UNDECODED = re.compile("[\udc80-\udcff]")
NOT_UTF_8 = "It is not UTF-8 text. Save the file as UTF-8."
ARRAY_START = re.compile(r'\s*\[\s*[{"]')


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    error: str | None = None
    in_table: bool = False


def read_rows(name: str, columns: Sequence[str] = ("prompt",)) -> Iterator[Row]:
    """`name` is a path, or "-" for standard input. `columns` are those that a table must have."""
    suffix, label = Path(name).suffix.lower(), "Standard input" if name == "-" else name
    if suffix not in ("", ".txt", *JSON_SUFFIXES, *TABLE_SUFFIXES):
        raise InvalidArgument(f"Cannot read {suffix} files. Use .txt, a prompt on each line, .csv, .tsv or .jsonl.")
    try:
        # A buffer of our own: Python cannot exit while a thread waits inside that of sys.stdin.
        stream: Any = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if name == "-" else io.FileIO(name)
        with io.BufferedReader(stream) as file:
            rows = _read(lines := Lines(file), suffix, columns, label)
            first = next(rows, None)
            if first is None:
                raise InvalidArgument(f"{label} holds no prompts.", "input")
            yield first
            yield from rows
    except OSError as error:
        raise InvalidArgument(f"Cannot read {name}: {error.strerror}.", "input") from None
    except UnicodeError as error:
        raise InvalidArgument(f"{label} is damaged near line {lines.number} ({error}). Save it as UTF-8.") from None


def _read(lines: "Lines", suffix: str, columns: Sequence[str], label: str) -> Iterator[Row]:
    """With no extension, the first character tells JSON from text. Text that must have columns is a table."""
    start = ""
    while start.strip() in ("", "[") and len(start) < PIECE and (piece := lines.read_piece()):
        start += piece
    lines.put_back(start)
    is_array = bool(ARRAY_START.match(start))
    if suffix in JSON_SUFFIXES or (not suffix and (is_array or start.lstrip().startswith("{"))):
        if is_array:
            yield from _array_items(lines)
        yield from _json_lines(lines)
    elif suffix in TABLE_SUFFIXES or any(column.lower() != "prompt" for column in columns):
        yield from _table_rows(lines, columns, label)
    else:
        yield from (_row(number, line, is_json=False) for number, line in enumerate(lines, 1) if line.strip(BLANK))


class Lines:
    """A file's text, with its line ends as they are. A reader may look ahead, and put back what it saw."""

    def __init__(self, file: "io.BufferedReader[Any]") -> None:
        encoding = json.detect_encoding(file.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"  # Then a bad byte fails one row only.
        self.number = 1  # Of the line that is read next.
        self._file = io.TextIOWrapper(file, encoding, errors, newline="")
        self._put_back: list[str] = []  # Pieces, the next one last.

    def __iter__(self) -> Iterator[str]:
        return iter(self.read_line, "")

    def read_piece(self) -> str:
        piece = self._put_back.pop() if self._put_back else self._file.readline(PIECE)
        if len(piece) == PIECE and piece.endswith("\r") and not self._put_back:  # It may be half of a CRLF.
            piece, *self._put_back = io.StringIO(piece + self._file.readline(PIECE), newline="")
        self.number += piece.endswith(LINE_ENDS)
        return piece

    def read_line(self) -> str:
        """Of a line that is far past the limit, only enough is kept for `_check_size` to refuse it."""
        line = ""
        while not line.endswith(LINE_ENDS) and (piece := self.read_piece()):
            line += piece if len(line) <= MAX_BYTES else piece[len(piece.rstrip("\r\n")) :]
        return line

    def put_back(self, text: str) -> None:
        pieces = list(io.StringIO(text, newline=""))
        self._put_back += reversed(pieces)
        self.number -= sum(piece.endswith(LINE_ENDS) for piece in pieces)


def _check_size(text: str) -> None:
    if len(text) > MAX_BYTES:
        raise InvalidArgument(TOO_LARGE)


def _check_text(text: str) -> None:
    _check_size(text)
    if "\x00" in text:
        raise InvalidArgument("It holds a NUL character. Remove that, and save the file as UTF-8 text.")
    if UNDECODED.search(text):
        raise InvalidArgument(NOT_UTF_8)


def _decoded(text: str) -> tuple[str, str | None]:
    """The text with a replacement character for each bad byte, and the error if there were any."""
    text, count = UNDECODED.subn("\ufffd", text)
    return text, NOT_UTF_8 if count else None


# ---- Text and JSON


def _row(line: int, text: str, is_json: bool) -> Row:
    text, undecoded = _decoded(text)
    try:
        _check_text(text)
        value = parse_json(text.strip(BLANK).removesuffix(",")) if is_json else text.lstrip("\ufeff").rstrip("\r\n")
        if not isinstance(value, str | dict):
            raise InvalidArgument('It is not a JSON object such as {"prompt": "Hello"}.')
    except InvalidArgument as error:
        return Row(line, {}, undecoded or str(error))
    return Row(line, {"prompt": value} if isinstance(value, str) else value, undecoded)


def _json_lines(lines: Lines) -> Iterator[Row]:
    """One value on each line; but a line that is only "{" opens an object that was written over several."""
    number = lines.number
    for text in lines:
        if text.strip() == "{":
            lines.put_back(text.lstrip())
            text = _read_value(lines) + lines.read_line()
        if text.strip(BLANK):
            yield _row(number, text, is_json=True)
        number = lines.number


def _array_items(lines: Lines) -> Iterator[Row]:
    """Stops at the array's end, or at an item that is broken. What follows is then read by the line."""
    _skip(lines, "[")
    while _skip(lines, ",") != "]":
        number = lines.number
        if not (item := _read_value(lines)):
            return
        yield _row(number, item, is_json=True)
    _skip(lines, "]")


def _skip(lines: Lines, mark: str) -> str:
    """Passes over blanks and that mark, and returns the character that is next."""
    rest = ""
    while not rest and (piece := lines.read_piece()):
        rest = piece.lstrip(BLANK + mark)
    lines.put_back(rest)
    return rest[:1]


def _read_value(lines: Lines) -> str:
    """The JSON value that comes next. If there is none, nothing is consumed."""
    text, end, count = "", 0, 1
    while not end and len(text) <= MAX_BYTES and (more := "".join(lines.read_piece() for _ in range(count))):
        text, count = text + more, 2 * count
        try:
            end = json.JSONDecoder().raw_decode(text)[1]
        except (ValueError, RecursionError) as error:
            # No token spans lines, so only a fault on the last line may be where we stopped reading.
            if not isinstance(error, json.JSONDecodeError) or re.search("[\r\n]", text[error.pos :]):
                break
    lines.put_back(text[end:])
    return text[:end]


# ---- CSV and TSV. The columns that are asked for tell which line is the header, and so also what the separator is.

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\ud800"  # No text holds it. For a single column, in which any of the others may stand unquoted.
HEADER_WITHIN = 30  # Lines.


class Header(NamedTuple):
    cells: list[str]
    separator: str
    lines: range
    fits_rows_below: bool = False

    @property
    def names(self) -> list[str]:
        return [name for cell in self.cells if (name := cell.strip(BLANK))]

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each separator. If not, a space at a cell's start is part of it."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, or else the one whose name differs only in letter case or spacing."""
    alike = [column for column in columns if _fold(column) == _fold(name)]
    return name if name in alike else next(iter(alike), None)


@lru_cache(maxsize=4096)
def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def listed(columns: Iterable[str]) -> str:
    return ", ".join(repr(column[:60]) for column in itertools.islice(columns, 50)) or "none"


def no_such_column(label: str, name: str, columns: Iterable[str]) -> InvalidArgument:
    advice = "Name the ones to use in --prompt-template, as {column}."
    if name != "prompt":
        advice = "Use one of them. In a template, a brace that is only text is written twice."
    return InvalidArgument(f"{label} has no column {name!r}. Its columns are: {listed(columns)}. {advice}")


def _table_rows(lines: Lines, wanted: Sequence[str], label: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(top).strip(BLANK + SEPARATORS):
        return
    header = _find_header(top, wanted, label)
    lines.put_back("".join(top[header.lines.stop :]))
    if "".join(top[: header.lines.start]).strip(BLANK + SEPARATORS):
        log.warning("The header of %s is on line %d. What stands above it is left out.", label, header.lines.start + 1)
    has_long_rows = False
    for line in lines:
        number = lines.number - line.endswith(LINE_ENDS)
        try:
            cells = _read_cells(line, lines, header)
            if lines.number > number + 1 and not has_long_rows:
                has_long_rows = True
                log.info("A cell in quotes may span lines, as the one does whose quote opens on line %d.", number)
            if "".join(cells).strip(BLANK):
                yield _table_row(number, _named(cells, header))
        except InvalidArgument as error:
            yield _table_row(number, _first_cell(line, header), str(error))


def _table_row(line: int, cells: dict[str, str], error: str | None = None) -> Row:
    if UNDECODED.search("".join(cells.values())):
        cells, error = {name: _decoded(cell)[0] for name, cell in cells.items()}, error or NOT_UTF_8
    return Row(line, cells, error, in_table=True)


def _first_cell(line: str, header: Header) -> dict[str, str]:
    """Of a row that does not divide into the header's cells, only the first is surely under its own name."""
    first, *others = next(csv.reader([line[:PIECE]], delimiter=header.separator))
    return {header.cells[0].strip(BLANK): first} if others and header.cells[0].strip(BLANK) else {}


def _find_header(top: list[str], wanted: Sequence[str], label: str) -> Header:
    """The first row that names every wanted column. Under a title, it must also be as wide as the rows below it."""
    rows = [row for separator in SEPARATORS for row in _as_headers(top, separator)]
    rows.sort(key=lambda row: (row.lines.start, -len(row.cells)))
    named = [row for row in rows if all(find_column(name, row.names) for name in wanted)]
    named = [row for row in named if row.fits_rows_below or row.lines.start == rows[0].lines.start]
    # If there is none, the likeliest serves to say what the columns are.
    header, *later = named or [max(rows, key=lambda row: (row.fits_rows_below, len(row.names)))]
    if wider := next((row for row in later if len(header.names) == 1 < len(row.names)), None):
        if top[wider.lines.start - 1].strip(BLANK + SEPARATORS):
            log.warning("If line %d of %s is its header, delete the lines above it.", wider.lines.start + 1, label)
        else:  # One word, set off from a table by an empty row, is its title.
            header = wider
    try:
        _check_text("".join(header.cells))
    except InvalidArgument as error:
        raise InvalidArgument(f"{label}, line {header.lines.start + 1}: {error}") from None
    for name in wanted:
        column = find_column(name, header.names)
        if column is None:
            raise no_such_column(label, name, header.names)
        if header.names.count(column) > 1:
            raise InvalidArgument(f"{label} has more than one column {column!r}. Rename the others.")
    return header if len(header.cells) > 1 else header._replace(separator=NO_SEPARATOR)


def _as_headers(top: list[str], separator: str) -> Iterator[Header]:
    """Each of the first rows that is not empty, as if it were the header."""
    top = [line[: MAX_BYTES // HEADER_WITHIN] for line in top]  # So that no cell is past the reader's limit.
    plain, unpadded = (csv.reader(top, delimiter=separator, skipinitialspace=skip) for skip in (False, True))
    rows, start = [], 0
    for cells, bare_cells in zip(plain, unpadded, strict=False):
        row, start = Header(cells, separator, range(start, plain.line_num)), plain.line_num
        if row.is_padded:  # Only the second reader sees the quotes in: a, "b"
            row = row._replace(cells=[" " + cell for cell in bare_cells])
        if "".join(cells).strip(BLANK + SEPARATORS):
            rows.append(row)
    for place, row in enumerate(rows, 1):
        fits = [len(below.cells) == len(row.cells) for below in rows[place:]]
        yield row._replace(fits_rows_below=2 * sum(fits) >= len(fits) > 0)


def _read_cells(first: str, lines: Lines, header: Header) -> list[str]:
    """The row that `first` begins. A stray quote costs its own line only, and not all those up to the next quote."""
    second, consumed = lines.number, []

    def recorded() -> Iterator[str]:
        for line in itertools.chain([first], lines):
            consumed.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=header.separator, skipinitialspace=header.is_padded, strict=True)
    try:
        cells = next(reader)
        if len(consumed) > 1 and not _fits(cells, header):
            raise csv.Error
    except csv.Error:
        lines.put_back("".join(consumed[1:]))
        _check_size(consumed[0])
        if header.separator == "\t":  # Many programs that write TSV never quote, so that a quote is only text.
            return consumed[0].rstrip("\r\n").split("\t")
        raise InvalidArgument('It has a stray quote. Put the cell in quotes, and write each " in it as "".') from None
    _check_size("".join(consumed))
    if header.separator == "\t" and _could_be_unquoted_rows(consumed, header):
        raise InvalidArgument(
            f"Its quote closes on line {second + len(consumed) - 2}, so these lines may be one row or {len(consumed)}. "
            'If the quotes are text, put each such cell in quotes, and write its " as "". If not, separate by commas.'
        )
    return cells


def _could_be_unquoted_rows(lines: list[str], header: Header) -> bool:
    """Whether the lines of one row, which quotes hold together, also read as whole rows that were never quoted."""
    rows = [line.split("\t") for line in lines if line.strip(BLANK)]
    are_whole = all(len(cells) == len(header.cells) for cells in rows)
    is_indented = not any(cells[0] for cells in rows[1:])  # As code is.
    # A writer that quotes gives itself away by a doubled or a lone quote, or by CRLF after rows but LF inside cells.
    has_writers_quotes = any('""' in cell or cell.strip() == '"' for cells in rows for cell in cells)
    line_ends = {line[len(line.rstrip("\r\n")) :] for line in lines} - {""}
    return are_whole and not is_indented and not has_writers_quotes and len(line_ends) == 1


def _fits(cells: list[str], header: Header) -> bool:
    """Empty cells at the end do not count."""
    return not "".join(header.cells[len(cells) :] + cells[len(header.cells) :]).strip(BLANK)


def _named(cells: list[str], header: Header) -> dict[str, str]:
    if not _fits(cells, header):
        raise InvalidArgument(
            f"The header has {len(header.cells)} cells, but this row has {len(cells)}. "
            f"A cell that holds {header.separator!r} or a line break must be in quotes."
        )
    fields: dict[str, str] = {}
    for number, (title, cell) in enumerate(zip(header.cells, cells, strict=False), 1):
        name = title.strip(BLANK)
        if name and name not in fields:
            fields[name] = cell
        elif name or cell.strip(BLANK):
            fields[f"column {number}"] = cell
    return fields
