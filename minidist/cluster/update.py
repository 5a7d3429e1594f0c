"""An update of the weights on many ranks, as a two-phase commit.

Every rank loads the new weights beside its old ones. Only if all succeed are they told to switch, and otherwise all
keep the old. The loop's barrier has drained the replicas, so no step runs meanwhile.

It always ends. A rank that loads or starts is watched like any other, and a replica with no hosts has a deadline here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from minidist.cluster.replica import RankProcess, Replica
from minidist.common.plans import LoadWeights, SwitchWeights, UpdateWeights


@dataclass
class ClusterUpdate:
    asked: UpdateWeights
    replicas: list[Replica]
    commit: Callable[[], None]
    began: float
    timeout: float

    phase: Literal["waiting", "loading", "switching"] = "waiting"
    loading: set[RankProcess] = field(default_factory=set)
    error: str | None = None

    def advance(self, now: float) -> bool:
        """Returns whether it has ended."""
        if self.phase == "waiting":
            self._load_once_all_are_up(now)
        if self.phase != "switching" and (self.error or (self.phase == "loading" and not self.loading)):
            self._switch()
        # A replica that dies from here on restarts with the weights that were decided on, so nobody waits for it.
        if self.phase != "switching" or any(replica.state == "updating" for replica in self.replicas):
            return False
        self.asked.done.set_result(self.error)
        return True

    def on_loaded(self, rank: RankProcess, error: str | None) -> None:
        self.loading.discard(rank)
        if error:
            self.on_failure(error)

    def on_failure(self, cause: str) -> None:
        if self.phase == "loading":
            self.error = self.error or cause

    def _load_once_all_are_up(self, now: float) -> None:
        """One that is starting reads the old weights, so it must take part like the others."""
        replicas = [replica for replica in self.replicas if replica.state != "abandoned"]
        for replica in replicas:
            if replica.state == "unplaced" and now > max(self.began, replica.moved_at) + self.timeout:
                self.error = f"{replica.last_failure}, and no worker has joined in its place. Start one, and try again."
        if any(replica.state != "up" for replica in replicas):
            return
        self.phase = "loading"
        for replica in replicas:
            replica.state, replica.moved_at = "updating", now
            replica.send(LoadWeights(self.asked.updates))
            self.loading.update(replica.ranks)
            for rank in replica.ranks:
                rank.is_ready = False

    def _switch(self) -> None:
        self.phase = "switching"
        if not self.error:
            self.commit()
        for replica in self.replicas:
            if replica.state == "updating":
                replica.send(SwitchWeights(to_new=not self.error))
