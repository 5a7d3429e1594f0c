"""The default executor: one rank, on the engine's own thread, so that a breakpoint in the model works."""

import os
import socket
from typing import Any

from minidist.common.errors import EngineError
from minidist.common.plans import Assignment, Inbox, Order, Rank, ReplicaUp, StepDone, StepPlan, UpdateWeights
from minidist.platform.heartbeat import Heartbeat
from minidist.platform.host import release_team
from minidist.worker.startup import StartedRank, start_rank


class LocalExecutor:
    def __init__(self, assignment: Assignment, inbox: Inbox) -> None:
        self.serving = False
        self._rank, self._inbox = Rank(assignment, socket.gethostname(), os.getpid()), inbox
        self._heartbeat = Heartbeat()
        self._started: StartedRank | None = None
        self._done: list[Any] = []

    def start(self) -> None:
        self._started = start_rank(self._rank.assignment, self._heartbeat)
        self._rank.ready = self._started.ready
        self._done.append(ReplicaUp(0, [self._rank]))

    def wait(self, has_requests: bool) -> list[Any]:
        events, self._done = self._done + self._inbox.take(wait=not self._done), []
        if not events:
            release_team()  # Our idle threads would slow the caller's, or another engine's.
        return events

    def update_weights(self, update: UpdateWeights) -> None:
        assert self._started
        error = self._started.reloader.load(update.updates)
        self._rank.ready = self._started.reloader.switch(to_new=not error)
        self._done.append(ReplicaUp(0, [self._rank]))
        update.done.set_result(error)

    def send(self, replica: int, order: Order) -> None:
        assert self._started and isinstance(order, StepPlan)  # One rank has nobody to transfer to.
        try:
            results = self._started.worker.execute(order)
        except Exception as error:
            raise EngineError(f"{self._rank} failed: {type(error).__name__}: {error}") from error
        if results:
            self._done.append(StepDone(replica, results))

    def interrupt(self) -> None:
        """From another thread: stop loading."""
        self._heartbeat.cancelled = True

    def close(self) -> None:
        started, self._started = self._started, None
        if started:
            started.worker.close()
