"""The engine's one loop: hear what has happened, then give every replica its next step.

The loop never waits for a particular step. A plan goes out, and its result comes back later as an event, among new
requests and news of workers. So the same code drives one rank in this process, many in others, and a simulation.
In this process, the step runs as its plan is sent.

An update of the weights is a *barrier* in the order of arrivals. The router holds back every request that came after
it, and the loop starts the update only once every request that came before it has ended. So no request is on any
replica while the weights change, whichever replicas fail meanwhile.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from minidist.common.options import EngineOptions
from minidist.common.plans import Order, PieceDone, ReplicaDown, ReplicaUp, StepDone, UpdateWeights
from minidist.common.sequence import Sequence
from minidist.engine.observer import Observers
from minidist.engine.policy import priority_of
from minidist.engine.router import Router
from minidist.engine.scheduler import Scheduler
from minidist.parallel.split import Split


class Submit(NamedTuple):
    requests: list[list[Sequence]]  # Each request's choices.


class Abort(NamedTuple):
    sequences: list[Sequence]


class RaiseBarrier(NamedTuple):
    """An update has been asked for. Its weights follow as `UpdateWeights`, unless they are refused at once."""


class LiftBarrier(NamedTuple):
    """The oldest update has ended, on the new weights or on the old."""


class Stop(NamedTuple):
    """Ends the loop."""


class Executor(Protocol):
    """Runs what the loop decides: `LocalExecutor`, `Cluster` or `Simulator`."""

    def wait(self, has_requests: bool) -> Iterable[Any]:
        """The events since the last call, the callers' own among them. If there is none, it waits a moment."""

    def send(self, replica: int, order: Order) -> None:
        """To every rank of the replica. They carry out their orders in turn."""

    def update_weights(self, update: UpdateWeights) -> None:
        """On every rank or on none. Each replica then comes up anew, with an empty cache, and `update.done` is set."""


class Loop:
    def __init__(self, executor: Executor, options: EngineOptions, clock: Callable[[], float]) -> None:
        self.executor, self.options, self.observers = executor, options, Observers(clock)
        self.router = Router(options, self.observers)
        self.split = Split(self.router, executor.send)
        self._ids = itertools.count()
        self._update: UpdateWeights | None = None

    def run(self) -> None:
        while True:
            for event in self.executor.wait(self.observers.num_queued > self.observers.num_finished):
                if isinstance(event, Stop):
                    return
                self.handle(event)
            for scheduler in self.router.schedulers.values():
                self.start_steps(scheduler)
            if self._update and self.router.is_drained():
                self.executor.update_weights(self._update)
                self._update = None

    def start_steps(self, scheduler: Scheduler) -> None:
        """Schedule until the replica is busy. That takes one step, or one for each stage of a pipeline."""
        while True:
            step = scheduler.schedule()
            if step.chunks or step.copies:
                self.executor.send(scheduler.replica, step.plan)
            for seq, missing in step.transfers:  # After the plan, whose copies may have to empty these blocks first.
                self.split.start_transfer(seq, missing)
            if not (step.chunks or step.transfers) or scheduler.is_busy:
                return

    def handle(self, event: Any) -> None:
        match event:
            case StepDone(replica, results):
                for seq in self.router.schedulers[replica].update(results):
                    self.split.leave_prefill(seq)
            case Submit(requests):
                for choices in requests:
                    self._arrive(choices)
            case Abort(sequences):
                for seq in sequences:
                    self.router.finish(seq, "abort")
            case PieceDone(transfer_id, error):
                self.split.on_piece(transfer_id, error)
            case ReplicaUp(replica, ranks):
                self.router.add_replica(replica, ranks)
            case ReplicaDown(replica, cause):
                self.split.on_replica_down(replica)
                self.router.remove_replica(replica, cause)
            case RaiseBarrier():
                self.router.barriers.append(next(self._ids))
            case UpdateWeights():
                self._update = event
            case LiftBarrier():
                self.router.barriers.popleft()
                self.router.deal_again()

    def _arrive(self, choices: list[Sequence]) -> None:
        for seq in choices:
            seq.id = next(self._ids)
            seq.priority = priority_of(seq, self.options.scheduling_policy)
            self.observers.record(seq, "queued")
        self.router.place(*choices)
        for seq in choices:
            if seq.error:  # A plugin's policy failed on it.
                self.router.finish(seq, "error")
