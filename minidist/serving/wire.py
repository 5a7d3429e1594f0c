"""What goes over the wire: JSON and server-sent events, encoded in pieces, and errors in OpenAI's shape.

An answer with log-probabilities can run to hundreds of megabytes. Built whole, it would take ten times that in Python
objects, and one call to the encoder would hold the interpreter for seconds. So wherever a long array belongs, an
answer may hold an iterator instead, whose items are made, encoded and dropped one at a time.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from minidist.common.errors import EngineError, InvalidArgument, PromptTooLong
from minidist.common.validation import Json

WRITE_SIZE = 2**16
FLUSH = ""  # A piece that says: nothing more is ready, so send what there is.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def json_pieces(value: Any) -> Iterator[str]:
    try:
        yield _encode(value)
    except TypeError:  # There is an iterator in it.
        yield from _object_pieces(value) if isinstance(value, dict) else _array_pieces(value)


def event_pieces(data: Json, name: str | None = None) -> Iterator[str]:
    yield f"event: {name}\ndata: " if name else "data: "
    yield from json_pieces(data)
    yield "\n\n"


def writes(pieces: Iterable[str]) -> Iterator[bytes]:
    """Join pieces until they are worth a write, or FLUSH comes, or they end."""
    pending, size = [], 0
    for piece in pieces:
        pending.append(piece)
        size += len(piece)
        if size >= WRITE_SIZE or (size and piece == FLUSH):
            yield "".join(pending).encode()
            pending, size = [], 0
    if size:
        yield "".join(pending).encode()


def _object_pieces(fields: Json) -> Iterator[str]:
    yield "{"
    for number, (name, value) in enumerate(fields.items()):
        yield f"{',' if number else ''}{_encode(name)}:"
        yield from json_pieces(value)
    yield "}"


def _array_pieces(items: Iterable[Any]) -> Iterator[str]:
    yield "["
    for number, item in enumerate(items):
        if number:
            yield ","
        yield from json_pieces(item)
    yield "]"


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLong):  # By this code, agent frameworks know to shorten their history.
            return cls(400, str(error), error.field, "context_length_exceeded")
        if isinstance(error, InvalidArgument):
            return cls(400, str(error), error.field)
        if isinstance(error, EngineError):
            return cls(503, str(error), code="engine_unavailable")
        return cls(500, f"The server failed with {type(error).__name__}. Its log has the details.")

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, usual)
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
