"""The loop on a thread of its own. That thread owns all scheduling state, and every other thread posts to its inbox."""

import math
import os
import threading
import time
from concurrent import futures
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Protocol
from weakref import WeakSet

from minidist.common.errors import EngineError
from minidist.common.options import EngineOptions
from minidist.common.outputs import ReplicaStats, Stats, WorkerInfo
from minidist.common.plans import Inbox, Rank, UpdateWeights
from minidist.common.sequence import Sequence, State
from minidist.engine.loop import Abort, LiftBarrier, Loop, RaiseBarrier, Stop, Submit
from minidist.engine.scheduler import Scheduler
from minidist.platform.host import release_team
from minidist.platform.logs import background_logger

if TYPE_CHECKING:
    from minidist.cluster.cluster import Cluster
    from minidist.engine.local import LocalExecutor

log = background_logger(__name__)
Health = Literal["serving", "restarting", "ended"]
FORKED = (
    "This process is a fork of the one that made the engine, and a fork has no engine thread. Make the LLM after "
    "the fork (with gunicorn, drop --preload), or share one among threads."
)


class Submission(Protocol):
    sequences: list[Sequence]

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended."""

    def on_failure(self, error: EngineError) -> None:
        """The engine has ended. If the request has not, it never will."""


class Engine:
    def __init__(self, executor: "LocalExecutor | Cluster", inbox: Inbox, options: EngineOptions) -> None:
        self.executor, self.options, self._inbox = executor, options, inbox
        self._loop = Loop(executor, options, time.monotonic)
        self.observers, self.router = self._loop.observers, self._loop.router
        self.failure: EngineError | None = None  # Set once the engine has ended for good.
        self._num_submitted = 0  # Sequences.
        self._requests: WeakSet[Submission] = WeakSet()  # To be told if the engine ends.
        self._lock = threading.Lock()  # Between submitting and ending, so that no request falls in between.
        self._closing = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="minidist-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Submission]) -> None:
        self._check_process()
        release_team()  # The caller may have used torch, and its idle threads would slow ours.
        with self._lock:
            self.check_running()
            self._num_submitted += sum(len(request.sequences) for request in requests)
            self._inbox.put(Submit([request.sequences for request in requests]))
            self._requests.update(requests)  # Only now can they be aborted.

    def abort(self, requests: list[Submission], wait: bool) -> None:
        """One that is in a step ends when the step returns."""
        if os.getpid() != self._pid:
            return
        # No lock: the garbage collector may call this, by closing a stream, on a thread that holds it.
        requests = [request for request in requests if request in self._requests]
        self._inbox.put(Abort([seq for request in requests for seq in request.sequences]))
        if wait and threading.current_thread() is not self._thread:
            deadline = time.monotonic() + self.options.step_timeout
            for request in requests:
                request.wait(max(0, deadline - time.monotonic()))

    def raise_barrier(self) -> None:
        """Later requests wait until it is lifted. In between, call `update_weights` at most once."""
        self.check_running()
        self._inbox.put(RaiseBarrier())

    def update_weights(self, updates: tuple[str, ...]) -> str | None:
        """Waits until it has ended. Returns the reason, if the old weights stay."""
        done: futures.Future[str | None] = futures.Future()
        self._inbox.put(UpdateWeights(updates, done))
        while not futures.wait([done], timeout=0.1).done:
            self.check_running()
        return done.result()

    def lift_barrier(self) -> None:
        self._inbox.put(LiftBarrier())

    def close(self) -> None:
        if os.getpid() != self._pid:  # The workers are the parent's.
            return
        self._closing = True
        self.executor.interrupt()
        self._inbox.put(Stop())
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def check_running(self) -> None:
        self._check_process()
        if self.failure:
            raise EngineError(str(self.failure))

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError(FORKED)

    # ---- The engine's thread

    def _run(self) -> None:
        failure = EngineError("The engine was closed.")
        try:
            self.executor.start()
            self._loop.run()
        except BaseException as error:
            if not self._closing:
                known = isinstance(error, EngineError)
                failure = EngineError(str(error) if known else f"The engine failed: {type(error).__name__}: {error}")
                failure.__cause__ = error
                if self.executor.serving:  # Before that, start-up raises it.
                    log.error("%s", failure, exc_info=error.__cause__ if known else error)
        try:
            self.executor.close()
            for observer in self.observers.all:
                observer.on_close()
        finally:
            self.router.schedulers.clear()
            self.router.ranks.clear()
            with self._lock:
                self.failure = failure
                requests = list(self._requests)
            for request in requests:
                request.on_failure(failure)

    # ---- How it is doing. Any thread may ask: these only read, and copy what they iterate over.

    def ranks(self) -> list[Rank]:
        """Of the replicas that are up."""
        return [rank for _, ranks in sorted(self.router.ranks.items()) for rank in ranks]

    def health(self) -> Health:
        """It is serving if a request that came now could run: each role has a replica that is up."""
        self._check_process()
        if self.failure:
            return "ended"
        roles_up = {scheduler.role for scheduler in list(self.router.schedulers.values())}
        return "serving" if roles_up == {layout.role for layout in self.options.replicas()} else "restarting"

    def stats(self) -> Stats:
        self._check_process()
        num_finished = self.observers.num_finished
        replicas = [_replica_stats(scheduler) for _, scheduler in sorted(self.router.schedulers.items())]
        names = vars(Stats()).keys() & ReplicaStats.__annotations__.keys()
        totals = {name: sum(getattr(replica, name) for replica in replicas) for name in names}
        # Some that wait are in no replica's queue: they are still in the inbox, or no replica is up.
        num_live = 0 if self.failure else self._num_submitted - num_finished
        totals["waiting"] = max(0, num_live - totals["running"] - totals["swapped"])
        workers = [
            WorkerInfo(rank.assignment.replica, rank.assignment.layout.role, rank.assignment.rank, rank.host, rank.pid)
            for rank in self.ranks()
        ]
        return replace(self.router.counters, **totals, replicas=replicas, workers=workers)


def _replica_stats(scheduler: Scheduler) -> ReplicaStats:
    queued = scheduler.waiting.copy()
    swapped = sum(seq.state is State.SWAPPED for seq in queued)
    queues = len(scheduler.running), len(queued) - swapped, swapped
    # A block of all attention layers is the unit, so each group's blocks count by its share of those.
    blocks, states, total_width = [0, 0, 0, 0], [0, 0, 0, 0], 0
    for group in scheduler.cache.groups:
        counts = [len(group.device.ref_counts), group.device.size, len(group.host.ref_counts), group.host.size]
        if group.kind.recurrent:
            states = counts
        else:
            blocks = [so_far + count * group.kind.width for so_far, count in zip(blocks, counts, strict=True)]
            total_width += group.kind.width
    blocks = [math.ceil(count / total_width) for count in blocks]
    return ReplicaStats(scheduler.replica, scheduler.role, *queues, *blocks, *states[:2])
