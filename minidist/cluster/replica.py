"""The driver's record of one replica's processes: where each runs, and how their heartbeats show which has failed."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from minidist.cluster.handshake import Kill, Launch
from minidist.cluster.launcher import Launcher
from minidist.cluster.link import Link
from minidist.cluster.wire import PlanEncoder
from minidist.common.options import ReplicaLayout
from minidist.common.plans import Rank, StepPlan
from minidist.platform.heartbeat import Heartbeat

# While starting, importing torch can silence a rank, and one read from a slow disk can stall it.
LEAST_STARTUP_SILENCE = 30.0
LEAST_STARTUP_STALL = 600.0


@dataclass(eq=False)
class Slot:
    """A place where a rank can run."""

    host: str
    index: int  # Among its host's slots. It picks the GPU.
    keeper: Launcher | Link  # Our own launcher, or the link to a supervisor that has one.

    def launch(self, ticket: str) -> None:
        if isinstance(self.keeper, Launcher):
            self.keeper.launch(ticket)
        else:
            self.keeper.send(Launch(ticket))

    def kill(self) -> None:
        if isinstance(self.keeper, Launcher):
            self.keeper.kill()
        else:
            self.keeper.send(Kill())

    def exit_cause(self) -> str | None:
        return self.keeper.exit_cause() if isinstance(self.keeper, Launcher) else None


def place(layouts: list[ReplicaLayout], slots: list[Slot]) -> list[list[Slot]]:
    """Each replica's slots, in rank order. A TP group talks twice a layer, so it gets one host if it can."""
    free: dict[str, list[Slot]] = defaultdict(list)
    for slot in sorted(slots, key=lambda slot: slot.index):
        free[slot.host].append(slot)
    placed: list[list[Slot]] = [[] for _ in layouts]
    for replica, layout in sorted(enumerate(layouts), key=lambda entry: -entry[1].tp):  # The hardest to fit go first.
        for _ in range(layout.pp):
            missing = layout.tp
            while missing:
                roomy = [spare for spare in free.values() if len(spare) >= missing]
                spare = min(roomy, key=len) if roomy else max(free.values(), key=len)
                taken, spare[:] = spare[:missing], spare[missing:]
                placed[replica] += taken
                missing -= len(taken)
    return placed


@dataclass(eq=False, kw_only=True)
class RankProcess(Rank):
    slot: Slot
    ticket: str  # By this the process shows, when it joins, that it was launched for this rank.
    heard_at: float
    link: Link | None = None
    beat: Heartbeat = field(default_factory=Heartbeat)
    is_ready: bool = False


@dataclass
class Replica:
    index: int
    layout: ReplicaLayout
    state: Literal["unplaced", "starting", "up", "updating", "abandoned"] = "unplaced"
    ranks: list[RankProcess] = field(default_factory=list)
    epoch: int = 0  # Counts its launches. Process groups are named by it, so no old message can reach a new rank.
    moved_at: float = 0.0  # When it last made progress, had nothing to do, or changed state.
    steps_in_flight: int = 0
    failed_starts: int = 0
    last_failure: str = ""
    encoder: PlanEncoder = field(init=False)  # New at each launch.

    def send(self, order: object) -> None:
        message = order
        if isinstance(order, StepPlan):
            message = self.encoder.encode(order)
            self.steps_in_flight += bool(order.chunks)
        for rank in self.ranks:
            assert rank.link
            rank.link.send(message)

    def on_heartbeat(self, rank: RankProcess, beat: Heartbeat, now: float) -> None:
        if beat.progress != rank.beat.progress or (self.state != "up" and beat != rank.beat):
            self.moved_at = now
        rank.beat = beat

    def diagnose(self, now: float, timeout: float) -> str | None:
        """What is wrong with it, if anything. A slow step is not a fault, as long as layers keep finishing."""
        silence = stall = timeout
        if self.state != "up":  # It is loading weights.
            silence = max(timeout, LEAST_STARTUP_SILENCE)
            stall = silence if all(rank.beat.waiting for rank in self.ranks) else max(timeout, LEAST_STARTUP_STALL)
        elif not self.steps_in_flight:
            self.moved_at = now
        for rank in self.ranks:
            if cause := rank.slot.exit_cause():
                return f"{rank} {cause}"
        quietest = min(self.ranks, key=lambda rank: rank.heard_at)
        stalled = now - self.moved_at > stall
        if now - quietest.heard_at > (min(silence, 1.0) if stalled else silence):
            return f"{quietest} has been silent for {now - quietest.heard_at:.1f} s: it is stopped or cut off"
        if stalled:  # Its peers wait for the stuck rank, and it waits for nobody.
            behind = min(self.ranks, key=lambda rank: (rank.beat.waiting, rank.beat.progress))
            return f"{behind} is stuck: it has made no progress for {stall:g} s"
        return None
