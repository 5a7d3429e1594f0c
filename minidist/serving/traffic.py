"""The requests in progress: how many may be, and how they end when their client leaves or the server stops."""

import json
import threading
from collections.abc import Callable, Iterator

from minidist.engine.engine import Engine
from minidist.errors import EngineError
from minidist.serving.calls import Call, Json, TextCall
from minidist.serving.errors import ApiError

PATIENCE = 0.25  # Seconds between looks at whether a waiting client is still there.


class Traffic:
    def __init__(self, engine: Engine, limit: int) -> None:
        self.limit = limit
        self.draining = False
        self._engine = engine
        self._calls: dict[object, Call | None] = {}
        self._changed = threading.Condition()

    def enter(self) -> object:
        """Take a seat, before any work is spent on the request. Each must be given back with `leave`."""
        with self._changed:
            if self.draining:
                raise ApiError(503, "The server is shutting down.", code="shutting_down")
            if len(self._calls) >= self.limit:
                raise ApiError(429, f"{self.limit} requests are in progress already. Retry shortly.", code="overloaded")
            seat = object()
            self._calls[seat] = None
            return seat

    def submit(self, seat: object, call: Call) -> None:
        for generation in call.generations:
            generation.changed = call.generations[0].changed  # One signal for all of a call's prompts.
        self._calls[seat] = call
        self._engine.submit(call.generations)

    def leave(self, seat: object) -> None:
        """Aborts whatever the seat's call has not finished."""
        with self._changed:
            call = self._calls.pop(seat)
            self._changed.notify_all()
        self._engine.abort(call.generations if call else (), wait=False)

    def drain(self, grace: float) -> None:
        """Refuse new work, let what runs finish for `grace` seconds, and then end the rest."""
        with self._changed:
            self.draining = True
            self._changed.wait_for(lambda: not self._calls, grace)
            self._engine.abort([g for call in self._calls.values() if call for g in call.generations], wait=False)
            self._changed.wait_for(lambda: not self._calls, 5)


def whole(call: Call, client_left: Callable[[], bool]) -> Json:
    for generation in call.generations:
        while not generation.wait(PATIENCE):
            if client_left():
                raise ApiError(499, "The client closed the connection.")
    return call.response()


def events(call: TextCall, client_left: Callable[[], bool]) -> Iterator[bytes]:
    """Server-sent events. All that piled up while the client was slow goes out as one write."""
    changed, done = call.generations[0].changed, False
    try:
        while not done:
            changed.wait(PATIENCE)
            changed.clear()
            if client_left():
                return
            done = all(generation.done for generation in call.generations)
            if chunks := call.new_chunks():
                yield b"".join(map(_event, chunks))
        for generation in call.generations:
            generation.result()  # Raises if the engine failed.
        last = call.last_chunks()
    except (ApiError, EngineError) as error:
        last = [ApiError.of(error).body]
    yield b"".join(map(_event, last)) + b"data: [DONE]\n\n"


def _event(chunk: Json) -> bytes:
    return b"data: " + json.dumps(chunk, separators=(",", ":")).encode() + b"\n\n"
