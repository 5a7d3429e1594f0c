"""A plugin's scheduling policy. It gives each sequence a priority, and the scheduler orders by that before age."""

import math
from typing import TYPE_CHECKING

from minidist.common.plugins import SCHEDULING_POLICIES
from minidist.common.sequence import IN_ORDER, Sequence, State

if TYPE_CHECKING:
    from minidist.engine.scheduler import Scheduler


def priority_of(seq: Sequence, policy: str) -> float:
    """A bug in a plugin's policy ends that sequence only, by setting its error."""
    if policy == "fcfs":
        return 0
    try:
        priority = float(SCHEDULING_POLICIES[policy].priority(seq))
        if math.isnan(priority):
            raise ValueError("it returned NaN")
    except Exception as error:
        seq.error = f"The scheduling policy {policy!r} failed: {type(error).__name__}: {error}"
        return 0
    return priority


def rank_again(scheduler: "Scheduler") -> None:
    """If the policy asks for it, sequences change places as they advance, and those that wait may then preempt."""
    name = scheduler.options.scheduling_policy
    if name == "fcfs" or not (every := SCHEDULING_POLICIES[name].every):
        return
    due = [seq for seq in scheduler.running if seq.num_output_tokens >= seq.ranked_at + every]
    for seq in due:
        seq.priority, seq.ranked_at = priority_of(seq, name), seq.num_output_tokens
    scheduler.running = sorted(scheduler.running, key=IN_ORDER)
    for seq in due:
        if seq.error:
            scheduler.finish(seq, "error")
    while scheduler.running and _should_yield(scheduler, scheduler.running[-1]):
        scheduler.preempt(scheduler.running[-1])


def _should_yield(scheduler: "Scheduler", worst: Sequence) -> bool:
    """Whether better sequences wait for want of a place in the batch, or of blocks."""
    most = scheduler.options.max_num_seqs
    better = [seq for seq in scheduler.waiting[:most] if IN_ORDER(seq) < IN_ORDER(worst)]
    if not better or worst.state is State.BUSY:
        return False
    lack_a_place = len(scheduler.running) + len(better) > most
    return lack_a_place or not scheduler.cache.has_room(better[0], scheduler.start_of(better[0]))
