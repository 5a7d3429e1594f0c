"""The one way to watch the engine. The trace, the metrics and the planner's timings are all observers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from minidist.common.sequence import Sequence

if TYPE_CHECKING:
    from minidist.engine.scheduler import Scheduler, Step


class Observer:
    """Override what you need. Each method runs on the engine's thread, so it must be quick, and change nothing."""

    def on_event(self, seq: Sequence, event: str, now: float) -> None:
        """One of the events of `RequestOutput.events`, for any choice. It is in `seq.events` already."""

    def on_token(self, seq: Sequence, now: float) -> None: ...

    def on_step_begin(self, scheduler: "Scheduler", step: "Step", now: float) -> None: ...

    def on_step_end(self, scheduler: "Scheduler", step: "Step", now: float) -> None: ...

    def on_close(self) -> None: ...


class Observers:
    """Those who watch one engine, and the clock that they go by."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.num_queued = self.num_finished = 0  # Sequences.
        self.all: tuple[Observer, ...] = ()  # Replaced and never changed, so any thread may add or remove one.

    def add(self, observer: Observer) -> None:
        self.all = (*self.all, observer)

    def remove(self, observer: Observer) -> None:
        self.all = tuple(other for other in self.all if other is not observer)

    def record(self, seq: Sequence, event: str) -> None:
        if event == "finished" and "decode_begin" in dict(seq.events):
            self.record(seq, "decode_end")  # The log closes what it has opened.
        self.num_queued += event == "queued"
        self.num_finished += event == "finished"
        now = self.clock()
        seq.events.append((event, now))
        for observer in self.all:
            observer.on_event(seq, event, now)
