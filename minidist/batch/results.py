"""Where results go: to a stream, or to a file that is also the record from which a killed or mended run goes on.

A file's results are appended as they finish. Each names its settings and its row's content, by digests, so a later run
knows an answer wherever its row has moved. An index says where each row's line is, and at the end a copy in input
order replaces the file in one step. So a kill at any moment loses nothing.
"""

import itertools
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
from tqdm import tqdm

from minidist.batch.settings import Contexts, Migration
from minidist.batch.tasks import Task, database
from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json, check_writable
from minidist.platform.terminal import escaped

log = logging.getLogger(__name__)
LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # To some readers.
FORMAT = 3
OPENING = b'{"id": '  # Of every result.
SETTINGS = {  # Their names in a result's source, and what it means if one has changed.
    "settings": "a different template, sampling flag, or option that changes answers",
    "model": "the model's weights, config, tokenizer, chat template or plugins have changed",
    "engine": "the model ran in another --dtype, or on other hosts' weights",
}
INDEX = """
    CREATE TABLE earlier (start INTEGER PRIMARY KEY, size, key, least, most);  -- Lines that no row has claimed yet.
    CREATE INDEX by_key ON earlier (key);
    CREATE TABLE placed (position INTEGER PRIMARY KEY, start, size, changes);
"""
WAYS_OUT = "It was left as it is. Choose another --output, or add --overwrite to discard its answers."


def encode(result: Json) -> bytes:
    """One line of JSON. What could be taken for a line break is escaped, as are lone surrogates."""
    text = LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(result, ensure_ascii=False))
    return text.encode(errors="backslashreplace") + b"\n"


class ResultStream:
    """Writes each result as soon as all before it are written. It stands in for a `ResultFile`, but has no past."""

    def __init__(self, stream: BinaryIO | None) -> None:
        """With no stream, results are shown for a person to read."""
        self._stream, self._next = stream, 0
        self._early: dict[int, bytes | str] = {}

    def require(self, name: str, value: Callable[[], str]) -> None:
        """No earlier answer could disagree."""

    def reuse(self, task: Task, context: int) -> None:
        return None

    def add(self, task: Task, result: Json, contexts: Contexts) -> None:
        self._early[task.position] = encode(result) if self._stream else _readable(task, result)
        while self._next in self._early:
            text, self._next = self._early.pop(self._next), self._next + 1
            if isinstance(text, str):
                tqdm.write(text)
            elif self._stream:
                self._stream.write(text)
                self._stream.flush()

    def finish(self) -> None:
        """Everything is written."""

    def after_interrupt(self) -> str:
        return "A run that has a file as its --output can be resumed."

    def close(self) -> None:
        """Nothing is held open."""


def _readable(task: Task, result: Json) -> str:
    lines = [f"> {task.row.fields['prompt']}"]
    for choice in (result, *result.get("choices", ())):
        lines += [f"reasoning: {choice['reasoning']}"] if "reasoning" in choice else []
        lines.append(f"[{choice['error']}]" if "error" in choice else choice["text"])
    lines += [f"{key}: {json.dumps(result[key])}" for key in ("prompt_logprobs", "logprobs") if key in result]
    return escaped("\n".join([*lines, ""]))


class ResultFile:
    def __init__(self, name: str, overwrite: bool, migration: Callable[[], Migration]) -> None:
        """`migration` is called only if the file has answers of an older format."""
        check_writable("--output", name)
        self._name, self._path, self._overwrite, self._migration = name, Path(name).resolve(), overwrite, migration
        self._settings: dict[str, str] = {}
        self._earlier_settings: dict[str, set[str]] = defaultdict(set)
        self._cut_at: int | None = None  # Done only once there is a new result: the run may yet be refused.
        self._finished = False
        self._saved = 0  # Answers in the file.
        with ExitStack() as stack:
            stack.enter_context(_only_writer(self._path, name))
            self._created = not self._path.exists()
            self._file = stack.enter_context(self._path.open("a+b", buffering=0))
            self._stat = os.fstat(self._file.fileno())
            self._index = stack.enter_context(closing(database(INDEX)))
            self._read_earlier_results()
            self._resources = stack.pop_all()

    def require(self, name: str, value: Callable[[], str]) -> None:
        """Notes one of the `SETTINGS`, and stops the run if an earlier answer was made with another."""
        self._settings[name] = value()
        if self._earlier_settings[name] - {self._settings[name]}:
            raise InvalidArgument(f"{self._name} holds the results of other settings: {SETTINGS[name]}. {WAYS_OUT}")

    def reuse(self, task: Task, context: int) -> Json | None:
        """The answer that an earlier run gave this row, if it would get the same in this context."""
        query = "SELECT start, size, least, most FROM earlier WHERE key = ?1 AND ?2 BETWEEN least AND IFNULL(most, ?2)"
        found = self._index.execute(query, [task.key, context]).fetchone()
        if found is None or task.error:
            return None
        start, size, least, most = found
        result: Json = json.loads(self._line(start, size))
        current = task.identity | self._source(task, (least, most))
        changes = {name: value for name, value in current.items() if result.get(name) != value}
        self._index.execute("DELETE FROM earlier WHERE start = ?", [start])
        self._place(task, start, size, json.dumps(changes) if changes else None)
        return result

    def add(self, task: Task, result: Json, contexts: Contexts) -> None:
        if self._cut_at is not None:
            self._file.truncate(self._cut_at)
            self._cut_at = None
        start, line = self._size(), encode(result | self._source(task, contexts))
        try:
            self._append(line)
        except OSError as error:
            advice = f"The results so far are in it. {remedy(error, self._overwrite)}"
            raise OSError(f"Cannot write {self._name}: {error.strerror}. {advice}") from None
        self._saved += not result.get("error")
        self._place(task, start, len(line))

    def finish(self) -> None:
        """Every row has its result: put them in order, and move the answers that no row claimed aside."""
        self._finished = True
        try:
            if not self._is_in_order() or not self._is_at_its_path():
                self._replace(self._placed_lines(), stale=self._unclaimed_lines())
        except OSError as error:
            state = "are whole but unsorted" if self._is_at_its_path() else "were deleted during the run"
            advice = remedy(error, self._overwrite)
            raise OSError(f"The results in {self._name} {state}: {error.strerror}. {advice}") from None
        self._file.close()

    def after_interrupt(self) -> str:
        if not self._saved:
            return "No answer was saved."
        saved = "1 answer is" if self._saved == 1 else f"{self._saved:,} answers are"
        return f"{saved} saved in {self._name}. To resume, {_again(self._overwrite)}."

    def close(self) -> None:
        with self._resources:
            if self._finished:
                return
            if not self._size():
                if self._created and self._is_at_its_path():
                    self._file.close()
                    self._path.unlink()
            elif not self._is_at_its_path():
                self._replace(self._all_lines(), stale=[])

    def _read_earlier_results(self) -> None:
        """Indexes the answers. Rows that failed are tried again, and a last line that a kill tore is dropped."""
        end, line, follows_results = 0, b"\n", False
        for number, line in enumerate(self._all_lines(), 1):
            start, end, is_ended = end, end + len(line), line.endswith(b"\n")
            if found := _result_at_end_of(line):
                size, result = found
                follows_results = True
                if not result.get("error") and not self._overwrite:
                    self._note_earlier(end - size, size + (not is_ended), *self._key_and_contexts(result))
                    self._saved += 1
            elif not is_ended and not _is_json(line) and (follows_results or OPENING.startswith(line[: len(OPENING)])):
                self._cut_at = start
            elif follows_results and line.startswith(b"{") and not _is_json(line):
                self._note_earlier(start, len(line), "", (0, None))  # Torn, or broken by an edit. It is set aside.
            elif line.strip():
                advice = "It was left as it is. Choose another --output, or delete it."
                raise InvalidArgument(f"Line {number} of {self._name} is not a result of ours. {advice}")
        if self._overwrite:
            self._cut_at = 0
        elif self._cut_at is None and not line.endswith(b"\n"):
            self._append(b"\n")

    def _key_and_contexts(self, result: Json) -> tuple[str, Contexts]:
        source = result["source"]
        if source["format"] == FORMAT:
            for name in SETTINGS:
                self._earlier_settings[name].add(str(source.get(name)))
            return source["input"], source.get("context", (0, 0))
        if source["format"] not in range(FORMAT):
            raise InvalidArgument(f"{self._name} is from a newer minidist, in format {source['format']}. {WAYS_OUT}")
        if migrated := self._migration()(result):
            return migrated
        changed = "a different input, model or sampling flags, or another option that changes answers"
        raise InvalidArgument(f"{self._name} holds the results of other settings: {changed}. {WAYS_OUT}")

    def _source(self, task: Task, contexts: Contexts) -> Json:
        row = {"context": list(contexts), "input": task.key, "row": task.position}
        return {"source": {"format": FORMAT} | self._settings | row}

    def _note_earlier(self, start: int, size: int, key: str, contexts: Contexts) -> None:
        self._index.execute("INSERT INTO earlier VALUES (?, ?, ?, ?, ?)", [start, size, key, *contexts])

    def _place(self, task: Task, start: int, size: int, changes: str | None = None) -> None:
        self._index.execute("INSERT INTO placed VALUES (?, ?, ?, ?)", [task.position, start, size, changes])

    def _is_in_order(self) -> bool:
        end = 0
        for start, size, changes in self._index.execute("SELECT start, size, changes FROM placed ORDER BY position"):
            if start != end or changes:
                return False
            end += size
        return end == self._size()

    def _replace(self, lines: Iterable[bytes], stale: Iterable[bytes]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        copy = self._path.with_name(f".{self._path.name}.sorting")  # Always the same, so that kills leave no pile.
        try:
            write_lines(copy, "wb", lines)
            copy.chmod(self._stat.st_mode)
            self._set_aside(stale)
            if self._path.exists() and not self._is_at_its_path():  # Somebody has put another file there.
                with self._path.open("rb") as other:
                    self._set_aside(other)
            self._file.close()  # Windows replaces no file that is open.
            copy.replace(self._path)
        finally:
            copy.unlink(missing_ok=True)

    def _set_aside(self, lines: Iterable[bytes]) -> None:
        lines, path = iter(lines), self._path.with_name(f"{self._path.name}.stale")
        if first := next(lines, None):
            write_lines(path, "ab", itertools.chain([first], lines))
            log.warning("Answers that no longer suit any row of the input were moved to %s.stale.", self._name)

    def _placed_lines(self) -> Iterator[bytes]:
        for start, size, changes in self._index.execute("SELECT start, size, changes FROM placed ORDER BY position"):
            line = self._line(start, size)
            yield line if changes is None else encode(json.loads(line) | json.loads(changes))

    def _unclaimed_lines(self) -> Iterator[bytes]:
        for start, size in self._index.execute("SELECT start, size FROM earlier ORDER BY start"):
            yield self._line(start, size)

    def _all_lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def _line(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)

    def _append(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _is_at_its_path(self) -> bool:
        return self._path.exists() and os.path.samestat(self._path.stat(), self._stat)


def remedy(error: OSError, overwrite: bool) -> str:
    """Windows refuses to replace a file that another program has open."""
    first = "Close any program that has it open, such as Excel" if isinstance(error, PermissionError) else "Make room"
    return f"{first}, and {_again(overwrite)}."


def _again(overwrite: bool) -> str:
    return "run the same command again" + (", but without --overwrite" if overwrite else "")


@contextmanager
def _only_writer(path: Path, name: str) -> Iterator[None]:
    """The lock is on a file of its own, since on Windows a lock on the results would keep their readers out too."""
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InvalidArgument(f"Another run is writing {name}. Wait, or choose another --output.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses, and there the release removes it.
            os.unlink(lock.lock_file)
        lock.release()


def read_results(name: str) -> Iterator[Json]:
    with open(name, "rb") as file:
        yield from (result for _, result in filter(None, map(_result_at_end_of, file)))


def _result_at_end_of(line: bytes) -> tuple[int, Json] | None:
    """A result and its size. It is the whole line, unless it was appended to a torn one."""
    starts = (match.start() for match in re.finditer(re.escape(OPENING), line))
    for start in itertools.chain([0], itertools.islice(starts, 100)):
        with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            result = json.loads(line[start:])
            if "id" in result and result["source"].keys() >= {"format", "input", "row"}:
                return len(line) - start, result
    return None


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def write_lines(path: Path, mode: str, lines: Iterable[bytes]) -> None:
    """All of the lines, or none if the disk fills."""
    size_before = path.stat().st_size if path.exists() else 0
    try:
        with path.open(mode) as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            os.truncate(path, size_before)
        raise
