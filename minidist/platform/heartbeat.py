"""A rank's sign of life. The model advances it, and a worker process sends it to the driver four times a second."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from minidist.common.errors import EngineError


@dataclass
class Heartbeat:
    progress: int = 0  # It grows with every layer that is loaded or run.
    waiting: bool = False  # For work, or for another rank. A stall is then not this rank's fault.
    cancelled: bool = False  # Stops a worker that runs in the driver's own process, and so cannot be killed.

    def tick(self) -> None:
        if self.cancelled:
            raise EngineError("The engine was closed.")
        self.progress += 1

    @contextmanager
    def waiting_for_peers(self) -> Iterator[None]:
        """An exception leaves `waiting` set. It means that a peer has died, and so the fault is not this rank's."""
        self.waiting = True
        yield
        self.waiting = False
