"""What a row asks for: its prompt, its options and its id. None of this needs the model."""

import contextlib
import difflib
import hashlib
import itertools
import json
import logging
import re
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from minidist.batch.rows import Row, find_column, listed, no_such_column
from minidist.common.errors import InvalidArgument
from minidist.common.sampling_params import SamplingParams
from minidist.common.validation import Json, declared, parse_json

log = logging.getLogger(__name__)
T = TypeVar("T")
OPTIONS = list(declared(SamplingParams))
CHAT_FIELDS = ["tools", "tool_choice", "chat_template_kwargs"]
FIELDS = ["id", "prompt", "messages", *CHAT_FIELDS, *OPTIONS]
BATCH_FIELDS = ["custom_id", "method", "url", "body"]  # A line of OpenAI's batch format.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
LOOK_AHEAD = 1000  # Rows. If none of so many fits, the fault is the command's and not a row's.
COMPLETION_TOKENS = 16  # The default max_tokens of a plain completion, which has no natural end.
ANSWER_TOKENS = 1024  # That of a chat, or of an output with a shape.


class Task(NamedTuple):
    position: int
    row: Row
    id: Any
    input: Json | None  # The row's data, which goes back beside the answer.
    fields: Json  # A prompt or messages, and the row's own options. Of a batch file's line, its body.
    defaults: Json  # The options that the command gives it.
    batch_line: Json | None = None
    error: str | None = None
    is_blank: bool = False  # All the cells that its prompt is made of are empty, as in a row of totals.
    key: str = ""  # What a later run knows its answer by.

    @property
    def identity(self) -> Json:
        """What a result says of its row."""
        return {"id": self.id} | ({} if self.input is None else {"input": self.input})

    @property
    def name(self) -> Any:
        """What its author calls the row."""
        return (self.batch_line or {}).get("custom_id") or self.id

    @property
    def options(self) -> Json:
        return self.defaults | {name: value for name, value in self.fields.items() if name in OPTIONS}

    @property
    def max_tokens(self) -> int | None:
        usual = COMPLETION_TOKENS if "prompt" in self.fields else None
        in_openais_words = self.fields.get("max_completion_tokens") or self.fields.get("max_output_tokens")
        limit: int | None = in_openais_words or self.options.get("max_tokens", usual)
        return limit

    @property
    def depends_on_position(self) -> bool:
        """Whether it samples with the seed that --seed gives to its position."""
        return "seed" in self.defaults and "seed" not in self.fields and self.options.get("temperature") != 0

    def to_request(self, from_prompt: Callable[[Any], T], from_chat: Callable[..., T]) -> T:
        """Hands the row to the one of the two that suits it."""
        if self.error:
            raise InvalidArgument(self.error)
        if "messages" not in self.fields:
            return from_prompt(self.fields.get("prompt"))
        chat_options = {name: self.fields[name] for name in CHAT_FIELDS if name in self.fields}
        return from_chat(self.fields["messages"], **chat_options)

    def cut_by(self, result: Json) -> str | None:
        """What cut this row's answer short, if anything did: "max_tokens" or "context"."""
        if self.batch_line:  # It tells only the tokens of all its choices together.
            body = result["response"]["body"]
            reasons = [body.get("status"), *(choice["finish_reason"] for choice in body.get("choices", ()))]
            cut = reasons.count("length") + reasons.count("incomplete")
            tokens = body["usage"].get("completion_tokens") or body["usage"].get("output_tokens", 0)
        else:
            choices = [choice for choice in (result, *result.get("choices", ())) if choice["finish_reason"] == "length"]
            cut, tokens = len(choices), sum(len(choice["token_ids"]) for choice in choices)
        if not cut or self.max_tokens == 0:  # With 0, the row was only to be scored.
            return None
        return "max_tokens" if self.max_tokens and tokens >= cut * self.max_tokens else "context"


@dataclass(frozen=True)
class TaskMaker:
    """Holds the flags that say how to read a row."""

    template: str | None = None
    id_column: str | None = None
    system: str | None = None
    chat: bool = False
    sampling: Json = field(default_factory=dict)
    for_table: bool = False  # The output shows every row beside its answer.

    def columns(self) -> list[str]:
        """Those that every row needs."""
        named = self._prompt_columns()
        if not named:
            raise InvalidArgument('--prompt-template names no column. Write one in braces: "Rate this: {review}".')
        return named + ([] if self.id_column is None else [self.id_column])

    def checked(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The same rows, unless their columns show that none could be answered. Reads up to the first that fits."""
        seen: list[Row] = []
        misfit = None
        for row in itertools.islice(rows, LOOK_AHEAD):
            seen.append(row)
            if row.error:
                continue
            try:
                self._check_columns(row)
            except InvalidArgument as error:
                misfit = misfit or InvalidArgument(f"No row can be answered. Line {row.line}: {error}")
            else:
                if row.in_table and self.template is None and (options := _option_columns(row)):
                    log.info("These columns are taken as sampling options: %s.", ", ".join(options.values()))
                return itertools.chain(seen, rows)
        if misfit:
            raise misfit
        return itertools.chain(seen, rows)

    def tasks(self, rows: Iterator[Row]) -> Iterator[Task]:
        """A task's key is its row's content, and a number that tells it from rows that are alike."""
        with contextlib.closing(Occurrences()) as contents:
            for position, row in enumerate(rows):
                task, content = self._task(position, row), digest(sorted(row.fields.items()))
                place = f"@{position}" if task.depends_on_position else f".{contents.add(content)}"
                yield task._replace(key=content + place)

    def defaults(self, position: int, fields: Json) -> Json:
        """The options that the command gives to a row with these fields."""
        defaults = {name: value for name, value in self.sampling.items() if name != "seed"}
        if self.sampling.get("seed") is not None:
            defaults["seed"] = self.sampling["seed"] + position
        has_an_end = self._is_chat(fields) or (defaults | fields).get("structured_outputs")
        if has_an_end and not _is_batch_line(fields):  # That gets the server's defaults.
            defaults.setdefault("max_tokens", ANSWER_TOKENS)
        return defaults

    def _task(self, position: int, row: Row) -> Task:
        has_data = row.in_table or self.template is not None
        task = Task(position, row, position, row.fields if has_data or self.for_table else None, {}, {})
        try:
            if not row.error and not has_data and _is_batch_line(row.fields):
                self._check_batch_line()
                task = task._replace(id=f"batch_req_{position}", defaults=self.defaults(position, row.fields))
                return self._from_batch_line(task)
            if (own_id := self._id(row)) is not None:
                task = task._replace(id=own_id)
            if row.error:
                raise InvalidArgument(row.error)
            fields = self._request(row)
        except InvalidArgument as error:
            return task._replace(error=row.error or str(error))
        fields = self._with_system(as_chat(fields)) if self._is_chat(fields) else fields
        is_blank = has_data and self._is_blank(row)
        return task._replace(fields=fields, defaults=self.defaults(position, fields), is_blank=is_blank)

    def _is_chat(self, fields: Json) -> bool:
        return self.chat or self.system is not None or not fields.keys().isdisjoint(["messages", *CHAT_FIELDS])

    def _check_columns(self, row: Row) -> None:
        self._id(row)
        if row.in_table or self.template is not None:
            for name in self.columns():
                _cell(row, name)
        elif _is_batch_line(row.fields):
            self._own_fields(row, BATCH_FIELDS)
            self._check_batch_line()
        else:
            self._own_fields(row, FIELDS)

    def _check_batch_line(self) -> None:
        if self.for_table:
            raise InvalidArgument("A line of OpenAI's batch format is answered in that format. Use a .jsonl --output.")

    def _id(self, row: Row) -> Any:
        if self.id_column is not None:
            return _cell(row, self.id_column)
        column = find_column("id", row.fields) if self.template is None else None
        return row.fields[column] if column else None

    def _request(self, row: Row) -> Json:
        if self.template is not None:
            return {"prompt": PLACEHOLDER.sub(lambda match: _fill(match, row), self.template)}
        if row.in_table:
            cells = {name: row.fields[column] for name, column in _option_columns(row).items()}
            options = {name: _option(name, cell) for name, cell in cells.items() if cell.strip()}
            return options | {"prompt": _cell(row, "prompt")}
        fields = self._own_fields(row, FIELDS)
        fields.pop("id", None)
        if ("prompt" in fields) == ("messages" in fields):
            raise InvalidArgument('A row needs either "prompt" or "messages".')
        return fields

    def _own_fields(self, row: Row, known: list[str]) -> Json:
        """A null is as good as left out, but for max_tokens, where it means no limit."""
        fields = {name: value for name, value in row.fields.items() if value is not None or name == "max_tokens"}
        if self.id_column is not None and (column := find_column(self.id_column, fields)) and column not in known:
            del fields[column]
        if "hidden_states" in fields:
            raise InvalidArgument("hidden_states is only in Python, since its arrays would not fit a line of results.")
        if unknown := [name[:60] for name in fields if name not in known]:
            hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(unknown[0], known, n=1))
            advice = f"If its columns ({listed(row.fields)}) are data, build the prompt with --prompt-template."
            raise InvalidArgument(f"Unknown field {unknown[0]!r}.{hint} {advice}")
        return fields

    def _from_batch_line(self, task: Task) -> Task:
        line = {name: value for name, value in task.row.fields.items() if value is not None}
        if not isinstance(line.get("body"), dict):
            return task._replace(batch_line=line)  # It will be refused for what it is.
        if self.system is not None and "messages" not in line["body"]:
            raise InvalidArgument("--system needs a chat, and this line has no messages.")
        body = self._with_system(line["body"])
        return task._replace(fields=body, batch_line=line | {"body": body})

    def _with_system(self, fields: Json) -> Json:
        """A conversation's own system message comes first, as a row's own options do."""
        messages = fields.get("messages")
        if self.system is None or not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
            return fields
        if messages[0].get("role") in ("system", "developer"):
            return fields
        return fields | {"messages": [{"role": "system", "content": self.system}, *messages]}

    def _is_blank(self, row: Row) -> bool:
        return all(_cell(row, name) in (None, "") for name in self._prompt_columns())

    def _prompt_columns(self) -> list[str]:
        template = "{prompt}" if self.template is None else self.template
        return [match[1] for match in PLACEHOLDER.finditer(template) if match[1] is not None]


def as_chat(fields: Json) -> Json:
    """The same request, with its prompt as a user's message."""
    if "messages" in fields:
        return fields
    others = {name: value for name, value in fields.items() if name != "prompt"}
    return others | {"messages": [{"role": "user", "content": fields["prompt"]}]}


def _is_batch_line(fields: Json) -> bool:
    return fields.get("custom_id") is not None or fields.get("body") is not None


def _cell(row: Row, name: str) -> Any:
    column = name if name in row.fields else find_column(name, row.fields)
    if column is None:
        raise no_such_column("It", name, row.fields)
    return row.fields[column]


def _fill(match: re.Match[str], row: Row) -> str:
    """What stands between braces is a column's name and nothing more, and a cell is never read as a template."""
    if match[1] is None:
        return match[0][0]
    value = _cell(row, match[1])
    if value is None:  # An empty cell, as a data frame writes it.
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _option_columns(row: Row) -> dict[str, str]:
    names = {column.lower().replace(" ", "_").replace("-", "_"): column for column in row.fields}
    return {name: column for name, column in names.items() if name in OPTIONS}


def _option(name: str, cell: str) -> Any:
    """A cell is text, so an option in it is read as JSON. What is not JSON is left for the option's check."""
    if name == "stop" and not cell.startswith("["):
        return cell
    with contextlib.suppress(InvalidArgument):
        return parse_json(cell.lower() if cell.isalpha() else cell)  # A spreadsheet writes TRUE.
    return cell


# ---- What a run must remember of every row goes in a temporary database, so that memory does not follow the input.


def database(schema: str) -> sqlite3.Connection:
    """With no name, SQLite keeps a small cache in memory, and the rest in a file that it has already unlinked."""
    connection = sqlite3.connect("", check_same_thread=False)  # The collector may close it on any thread.
    connection.executescript(f"PRAGMA journal_mode = OFF; {schema}")
    return connection


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class Occurrences:
    def __init__(self) -> None:
        self._database = database("CREATE TABLE seen (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID")

    def add(self, key: str) -> int:
        """How often it had been added before."""
        (before,) = self._database.execute("SELECT count FROM seen WHERE digest = ?", [key]).fetchone() or [0]
        self._database.execute("REPLACE INTO seen VALUES (?, ?)", [key, before + 1])
        return int(before)

    def close(self) -> None:
        self._database.close()
