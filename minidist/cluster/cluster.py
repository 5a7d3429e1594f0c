"""The executor for ranks in other processes, here or on other hosts. It starts them, watches them, and restarts them.

A replica lives and dies whole, since one lost rank breaks its process groups for good. The loop hears of that as
`ReplicaDown` and `ReplicaUp`. All of this runs on the engine's thread, and the links' threads only post to its inbox.
"""

import secrets
import socket
import time
from collections import Counter
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from minidist.cluster.handshake import Dismiss, Join, Listener
from minidist.cluster.launcher import Launcher
from minidist.cluster.link import Link
from minidist.cluster.replica import RankProcess, Replica, Slot, place
from minidist.cluster.update import ClusterUpdate
from minidist.cluster.wire import Failure, PlanEncoder
from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.plans import (
    Assignment,
    Inbox,
    Order,
    PieceDone,
    Ready,
    ReplicaDown,
    ReplicaUp,
    StepDone,
    UpdateWeights,
    WeightsLoaded,
)
from minidist.model.loading.files import ModelFiles
from minidist.platform.heartbeat import Heartbeat
from minidist.platform.logs import background_logger

log = background_logger(__name__)
MAX_FAILED_RESTARTS = 3
RETRY_SECONDS = 0.5  # After a failed restart. Its cause may be a shortage that passes.
REMINDER_SECONDS = 5.0
SETTLE_SECONDS = 1.0  # After enough workers have joined, wait this long for more: they may allow a better placement.


class Received(NamedTuple):
    link: Link
    message: Any  # None once the link has ended.


class Cluster:
    def __init__(self, base: Assignment, files: ModelFiles, inbox: Inbox) -> None:
        self.serving = False  # Until then any failure is final: it would only happen again.
        self._base, self._options, self._inbox = base, base.options, inbox
        self._listener = Listener(base.model, files, base.options)
        self._replicas = [Replica(index, layout) for index, layout in enumerate(base.options.replicas())]
        self._size = sum(replica.layout.size for replica in self._replicas)
        self._slots: list[Slot] = []
        self._events: list[Any] = []  # For the loop.
        self._update: ClusterUpdate | None = None
        self._rank_of_link: dict[Link, RankProcess] = {}
        self._first_ready: dict[tuple[int, int], Ready] = {}  # By replica and rank.
        self._first_digest: dict[tuple[int, int, int], int] = {}  # By the part of the model that a rank holds.
        # These are on a clock that stops while the driver is held up.
        self._now = self._joined_at = self._reminded_at = self._idle_at = 0.0
        self._watched_at = time.monotonic()

    def start(self) -> None:
        """Only makes the slots. `wait` launches a process in each, at first just as after a failure."""
        listener = self._listener
        self._base = replace(self._base, store_port=listener.open_store())
        listener.open(lambda link, message: self._inbox.put(Received(link, message)))
        if self._options.listen:
            log.info("Start %d workers with: python -m minidist.worker --join %s", self._size, self._options.listen)
            return
        for index in range(self._size):
            launcher = Launcher(listener.host, listener.port, listener.key, self._base.model)
            self._slots.append(Slot(socket.gethostname(), index, launcher))

    def wait(self, has_requests: bool) -> list[Any]:
        for posted in self._inbox.take():
            if isinstance(posted, Received):
                self._on_message(*posted)
            else:
                self._events.append(posted)
        self._watch(has_requests)  # It also launches every replica that has no processes.
        if self._update and self._update.advance(self._now):
            self._update = None
        events, self._events = self._events, []
        return events

    def send(self, replica: int, order: Order) -> None:
        if self._replicas[replica].state == "up":  # If not, the loop is about to hear so.
            self._replicas[replica].send(order)

    def update_weights(self, update: UpdateWeights) -> None:
        def commit() -> None:
            """From here on, a rank that restarts loads the new weights too."""
            self._base = replace(self._base, updates=update.updates)
            self._first_digest.clear()

        self._update = ClusterUpdate(update, self._replicas, commit, self._now, self._options.step_timeout)

    def interrupt(self) -> None:
        """The engine's thread loads nothing, so it is never busy for long."""

    def close(self) -> None:
        for slot in self._slots:
            if isinstance(slot.keeper, Link):
                slot.keeper.send(Dismiss())
            else:
                slot.keeper.kill()
        for slot in self._slots:
            if isinstance(slot.keeper, Launcher):
                slot.keeper.close()
        self._listener.close()

    @property
    def _ranks(self) -> list[RankProcess]:
        return [rank for replica in self._replicas for rank in replica.ranks]

    # ---- Messages

    def _on_message(self, link: Link, message: Any) -> None:
        if isinstance(message, Join):
            self._on_join(link, message)
        elif rank := self._rank_of_link.get(link):
            self._on_rank_message(rank, self._replicas[rank.assignment.replica], message)
        elif slot := next((slot for slot in self._slots if slot.keeper is link), None):
            self._slots.remove(slot)  # All that a supervisor's link ever says is that it has ended.
            log.warning("Lost a worker's supervisor on %s.", slot.host)
            for rank in [rank for rank in self._ranks if rank.slot is slot]:
                self._fail(self._replicas[rank.assignment.replica], f"{rank} lost its link to the driver")

    def _on_rank_message(self, rank: RankProcess, replica: Replica, message: Any) -> None:
        rank.heard_at = self._now
        if isinstance(message, StepDone):
            replica.steps_in_flight, replica.moved_at = replica.steps_in_flight - 1, self._now
            self._events.append(message)
        elif isinstance(message, PieceDone):
            if message.error and not self.serving:
                raise EngineError(f"The engine could not start: a KV transfer failed on {rank}: {message.error}")
            self._events.append(message)
        elif isinstance(message, Heartbeat):
            replica.on_heartbeat(rank, message, self._now)
        elif isinstance(message, WeightsLoaded) and self._update:
            self._update.on_loaded(rank, message.error)
        elif isinstance(message, Ready):
            self._on_ready(rank, replica, message)
        elif isinstance(message, Failure):
            self._fail(replica, f"{rank} failed: {message.cause}", message.bad_argument)
        else:
            self._fail(replica, f"{rank} {rank.slot.exit_cause() or 'died, or lost its link to the driver'}")

    # ---- Starting

    def _on_join(self, link: Link, join: Join) -> None:
        if join.ticket is None:
            taken = {slot.index for slot in self._slots if slot.host == link.peer_host}
            self._slots.append(Slot(link.peer_host, next(i for i in count() if i not in taken), link))
            self._joined_at = self._now
            log.info("A worker on %s joined (%d here, %d needed).", link.peer_host, len(self._slots), self._size)
        elif rank := next((rank for rank in self._ranks if rank.ticket == join.ticket), None):
            rank.link, rank.pid = link, join.pid
            self._rank_of_link[link] = rank
            link.send(rank.assignment)
        else:
            link.close()  # It was launched for an epoch that has since failed.

    def _launch_unplaced(self) -> None:
        unplaced = [replica for replica in self._replicas if replica.state == "unplaced"]
        if self.serving:  # Each goes as soon as there are slots for it.
            for replica in unplaced:
                if self._now >= replica.moved_at + RETRY_SECONDS * replica.failed_starts:
                    self._place([replica])
        elif unplaced and (not self._options.listen or self._now >= self._joined_at + SETTLE_SECONDS):
            self._place(unplaced)

    def _place(self, replicas: list[Replica]) -> None:
        used = [rank.slot for rank in self._ranks]
        free = [slot for slot in self._slots if slot not in used]
        if len(free) < sum(replica.layout.size for replica in replicas):
            return
        placement = place([replica.layout for replica in replicas], free)
        ranks_on_host = Counter(slot.host for slots in (used, *placement) for slot in slots)
        for replica, slots in zip(replicas, placement, strict=True):
            self._launch(replica, slots, ranks_on_host)

    def _launch(self, replica: Replica, slots: list[Slot], ranks_on_host: Counter[str]) -> None:
        replica.state, replica.moved_at = "starting", self._now
        replica.epoch += 1
        replica.encoder, replica.steps_in_flight = PlanEncoder(replica.layout.pp), 0
        group = f"{replica.index}/{replica.epoch}"
        base = replace(self._base, replica=replica.index, layout=replica.layout, group=group)
        if replica.layout.role == "prefill":  # It never speculates.
            base = replace(base, draft=None)
        for number, slot in enumerate(slots):
            assignment = replace(base, rank=number, local_rank=slot.index, local_size=ranks_on_host[slot.host])
            if first := self._first_ready.get((replica.index, number)):
                assignment = replace(assignment, device_blocks=[pool.device_blocks for pool in first.pools])
            ticket = secrets.token_hex(8)
            replica.ranks.append(RankProcess(assignment, slot.host, slot=slot, ticket=ticket, heard_at=self._now))
            slot.launch(ticket)

    def _on_ready(self, rank: RankProcess, replica: Replica, ready: Ready) -> None:
        if mismatch := self._mismatch(rank, ready):
            self._fail(replica, f"{rank} {mismatch}", bad_argument=True)
            return
        rank.ready, rank.is_ready = ready, True
        self._first_ready.setdefault((replica.index, rank.assignment.rank), ready)
        if all(rank.is_ready for rank in replica.ranks):
            if self.serving and replica.state == "starting":
                log.info("Replica %d is back.", replica.index)
            replica.state, replica.failed_starts, replica.moved_at = "up", 0, self._now
            self._events.append(ReplicaUp(replica.index, replica.ranks))

    def _mismatch(self, rank: RankProcess, ready: Ready) -> str | None:
        """Every rank, now and after any restart, must run the same weights, and mean the same by a tensor."""
        layout = rank.assignment.layout
        part = layout.tp, layout.pp, rank.assignment.rank
        if self._first_digest.setdefault(part, ready.weights_digest) != ready.weights_digest:
            return "read other weights than the engine started with. Put the checkpoint back, or start a new engine"
        other = next(iter(self._first_ready.values()), ready)
        if (ready.runs_as, ready.block_size) != (other.runs_as, other.block_size):
            return f"runs as '{ready.runs_as}', but another rank as '{other.runs_as}'. Name one device and one dtype"
        return None

    # ---- Watching

    def _watch(self, has_requests: bool) -> None:
        before, self._watched_at = self._watched_at, time.monotonic()
        self._now += min(self._watched_at - before, 0.5)  # A longer gap is the driver's fault, and no rank's.
        for replica in self._replicas:
            if replica.ranks and (cause := replica.diagnose(self._now, self._options.step_timeout)):
                self._fail(replica, cause)
        self._launch_unplaced()
        if self.serving:
            self._check_every_role_can_return(has_requests)
        elif self._now > self._options.join_timeout and not self._replicas[0].ranks:
            raise EngineError(f"Waited {self._options.join_timeout:g} s (join_timeout) for {self._awaited()}.")
        elif self._now > self._reminded_at + REMINDER_SECONDS and any(r.state != "up" for r in self._replicas):
            log.info("Waiting for %s.", self._awaited())
            self._reminded_at = self._now

    def _awaited(self) -> str:
        if late := [str(rank) for rank in self._ranks if not rank.is_ready]:
            return f"{', '.join(late)} to load"
        hosts = ", ".join(f"{number} on {host}" for host, number in Counter(s.host for s in self._slots).items())
        missing = max(0, self._size - len(self._slots))
        return f"{missing} more of {self._size} workers to join (so far: {hosts or 'none'})"

    def _fail(self, replica: Replica, cause: str, bad_argument: bool = False) -> None:
        if not self.serving:
            raise (InvalidArgument if bad_argument else EngineError)(f"The engine could not start: {cause}")
        if self._update:
            self._update.on_failure(cause)
        if replica.state in ("up", "updating"):
            self._events.append(ReplicaDown(replica.index, cause))
        else:
            replica.failed_starts += 1
        replica.state = "abandoned" if replica.failed_starts >= MAX_FAILED_RESTARTS else "unplaced"
        replica.last_failure, replica.moved_at = cause, self._now
        action = "Restarting" if replica.state == "unplaced" else "Giving up on"
        log.error("%s. %s replica %d.", cause, action, replica.index)
        ranks, replica.ranks = replica.ranks, []
        for rank in ranks:
            rank.slot.kill()
            if rank.link:
                del self._rank_of_link[rank.link]
                rank.link.close()

    def _check_every_role_can_return(self, has_requests: bool) -> None:
        """The engine ends once prefill or decode has no replica left, nor one on its way back."""
        if not has_requests:
            self._idle_at = self._now
        for role in {replica.layout.role for replica in self._replicas}:
            peers = [replica for replica in self._replicas if replica.layout.role == role]
            last = max(peers, key=lambda replica: replica.moved_at)
            if all(replica.state == "abandoned" for replica in peers):
                raise EngineError(f"Restarting failed {MAX_FAILED_RESTARTS} times in a row. Last: {last.last_failure}")
            retry_at = last.moved_at + RETRY_SECONDS * last.failed_starts
            requests_waited = self._now - max(retry_at, self._idle_at)
            if requests_waited > self._options.step_timeout and not any(replica.ranks for replica in peers):
                raise EngineError(f"{last.last_failure}, and no worker has joined in its place.")
