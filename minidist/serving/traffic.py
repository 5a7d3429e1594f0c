"""The requests in progress: how many may be, and how they end when their client leaves or the server stops."""

import math
import threading
import time
from collections.abc import Callable, Iterator

from minidist.common.errors import EngineError
from minidist.llm import LLM
from minidist.serving.calls import Call, TextCall
from minidist.serving.wire import FLUSH, ApiError, json_pieces

CLIENT_CHECK_SECONDS = 0.25  # Between looks at whether a waiting client is still there.
ABORT_SECONDS = 5  # For aborted requests to tell their clients.
SMALL_BODY = 2**16
PREPARED_AT_ONCE = {SMALL_BODY: 8, 2**20: 2, math.inf: 1}  # By the most bytes that a body may have.


class Slot:
    """One HTTP request's place among those in progress."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self.updated = threading.Event()  # Set whenever any of the call's requests has something new.


class Traffic:
    def __init__(self, llm: LLM, limit: int) -> None:
        self.limit = limit
        self.draining = False
        self._llm = llm
        self._slots: set[Slot] = set()
        self._lock = threading.Lock()
        self._turns = {size: threading.Semaphore(count) for size, count in PREPARED_AT_ONCE.items()}

    def acquire(self) -> Slot:
        """Call it before any work is spent on a request, and `release` the slot when the response has ended."""
        self._llm.health()  # Raises in a forked child, where the engine's thread does not exist.
        with self._lock:
            if self.draining:
                raise ApiError(503, "The server is shutting down.", code="shutting_down")
            if len(self._slots) >= self.limit:
                raise ApiError(429, f"{self.limit} requests are in progress already. Retry shortly.", code="overloaded")
            slot = Slot()
            self._slots.add(slot)
            return slot

    def turn(self, body_size: int) -> threading.Semaphore:
        """Hold it to parse and tokenize a body. That takes many times the body's size in memory, so large bodies take
        turns, and a body waits only behind others of its size."""
        return next(turn for size, turn in self._turns.items() if body_size <= size)

    def submit(self, slot: Slot, call: Call) -> None:
        updated = slot.updated  # Not the slot: the requests would then lead back to themselves, and outlive their call.
        self._llm.submit(call.requests, lambda request: updated.set())
        slot.call = call

    def release(self, slot: Slot) -> None:
        """Aborts whatever the slot's call has not finished."""
        with self._lock:
            self._slots.remove(slot)
        self._abort(slot)

    def drain(self, grace: float) -> None:
        """Refuse new work, let what runs finish for `grace` seconds, and then end the rest."""
        with self._lock:
            self.draining = True
        wait_until(lambda: not self._slots, grace)
        with self._lock:
            for slot in self._slots:
                self._abort(slot)
        wait_until(lambda: not self._slots, ABORT_SECONDS)

    def _abort(self, slot: Slot) -> None:
        if slot.call:
            self._llm.abort(slot.call.requests, wait=False)


def wait_until(condition: Callable[[], bool], seconds: float = math.inf) -> None:
    """For the main thread. It sleeps, because on Windows Ctrl-C does not interrupt the wait for a lock."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def whole(call: Call, client_left: Callable[[], bool]) -> Iterator[str]:
    """Waits for the answer, and returns its JSON in pieces."""
    for request in call.requests:
        while not request.wait(CLIENT_CHECK_SECONDS):
            if client_left():
                raise ApiError(499, "The client closed the connection.")
    return json_pieces(call.response())


def events(call: TextCall, updated: threading.Event, client_left: Callable[[], bool]) -> Iterator[str]:
    """Server-sent events, in pieces. All that piled up while the client was slow goes out together."""
    failure = None
    try:
        while True:
            updated.clear()
            done = all(request.done for request in call.requests)
            yield from call.new_events()
            if done:
                break
            yield FLUSH
            updated.wait(CLIENT_CHECK_SECONDS)
            if client_left():
                return
        for request in call.requests:
            request.result()  # Raises if the engine failed.
    except (ApiError, EngineError) as error:
        failure = ApiError.of(error)
    yield from call.last_events(failure)
