"""One replica's scheduler: continuous batching and chunked prefill, first come, first served.

Each step spends a budget of tokens on the oldest sequences first. When blocks run out the newest yields, and it
returns before anything newer starts. The oldest always fits by itself, so there is always progress.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from minidist.messages import Chunk, Copy, StepPlan
from minidist.outputs import Stats
from minidist.scheduling.cache import KVCache
from minidist.scheduling.sequence import Sequence

BY_PRIORITY = attrgetter("priority")


@dataclass
class Step:
    budget: int  # Tokens left to spend.
    seats: int  # Sequences that may still join.
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    pulls: list[Sequence] = field(default_factory=list)  # Admitted, and waiting for KV from a prefill replica.
    short_of_blocks: bool = False
    began: float = 0.0  # The dispatcher notes both times.
    ended: float = 0.0

    @property
    def full(self) -> bool:
        return self.budget == 0 or self.seats == 0

    @property
    def plan(self) -> StepPlan:
        return StepPlan(self.copies, self.chunks)

    def add(self, seq: Sequence) -> None:
        chunk = seq.next_chunk(self.budget)
        self.sequences.append(seq)
        self.chunks.append(chunk)
        self.budget -= len(chunk.token_ids)
        self.seats -= 1
        seq.busy = True


@dataclass
class Scheduler:
    cache: KVCache
    max_num_seqs: int
    max_num_batched_tokens: int
    depth: int = 1  # Steps that may be in flight: one for each pipeline stage.
    counters: Stats = field(default_factory=Stats)
    record: Callable[[Sequence, str], None] = lambda seq, event: None

    waiting: list[Sequence] = field(default_factory=list)  # New and preempted alike, in order of priority.
    running: list[Sequence] = field(default_factory=list)  # Those that hold device blocks, in the same order.
    in_flight: deque[Step] = field(default_factory=deque)

    def add(self, seq: Sequence) -> None:
        insort(self.waiting, seq, key=BY_PRIORITY)

    def remove(self, seq: Sequence) -> None:
        """Forget a sequence that is not busy, and free what it holds."""
        (self.running if seq.blocks else self.waiting).remove(seq)
        self.cache.free(seq)

    def park(self, seq: Sequence) -> list[int]:
        """Let a sequence go but keep its blocks held, for a decode replica to pull. The caller releases them."""
        self.running.remove(seq)
        blocks, seq.blocks, seq.num_computed = seq.blocks, [], 0
        return blocks

    def schedule(self) -> Step:
        """Spend one step's token budget, oldest sequence first."""
        budget = self.max_num_batched_tokens if len(self.in_flight) < self.depth else 0
        # A pipeline is full only if the sequences are spread over as many steps as it has stages.
        num_sequences = min(len(self.running) + len(self.waiting), self.max_num_seqs)
        step = Step(budget, seats=math.ceil(num_sequences / self.depth))
        # A sequence that was running when a worker died runs alone, so that a second death can be blamed on it.
        suspects = [seq for seq in self.running if seq.strikes]
        self._continue(suspects[:1] or self.running[:], step)
        if not step.short_of_blocks and not suspects:
            self._admit(step)
        step.copies = self.cache.take_copies()
        if step.chunks:
            self.in_flight.append(step)
        return step

    def complete(self) -> Step:
        """The oldest step in flight has returned."""
        step = self.in_flight.popleft()
        for seq, chunk in zip(step.sequences, step.chunks, strict=True):
            seq.busy = False
            self.cache.mark_computed(seq, chunk.end)
        return step

    def _continue(self, sequences: list[Sequence], step: Step) -> None:
        for seq in sequences:
            if step.full or not seq.blocks:  # With no blocks it was just preempted, and so was everything after it.
                return
            if seq.busy:
                continue
            while not self.cache.grow(seq):
                step.short_of_blocks = True
                newest = self.running[-1]
                if newest.busy:  # It can yield once its step returns.
                    return
                self._preempt(newest)
                if newest is seq:
                    return
            step.add(seq)

    def _preempt(self, seq: Sequence) -> None:
        self.running.remove(seq)
        if self.cache.swap_out(seq):
            self.counters.swap_outs += 1
            self.record(seq, "swap_out")
        else:
            self.cache.free(seq)
            self.counters.recomputes += 1
            self.record(seq, "preempted")
        self.add(seq)

    def _admit(self, step: Step) -> None:
        while self.waiting and len(self.running) < self.max_num_seqs:
            seq = self.waiting[0]
            if step.full and not seq.parked:  # A pull costs no tokens, and goes on beside running steps.
                return
            keys, swapped = self.cache.match(seq), bool(seq.host_blocks)
            if self._next_block_is_coming(seq, len(keys)):
                return
            blocks_from_host = self.cache.admit(seq, keys)
            if blocks_from_host is None:
                return
            insort(self.running, self.waiting.pop(0), key=BY_PRIORITY)
            self._note_admission(seq, swapped, blocks_from_host)
            if seq.parked:
                seq.busy = True
                step.pulls.append(seq)
            elif seq.strikes:  # A suspect runs alone: now if the step is empty, or else in a later one.
                if not step.chunks:
                    step.add(seq)
                return
            else:
                step.add(seq)

    def _next_block_is_coming(self, seq: Sequence, num_matched: int) -> bool:
        """Whether a running sequence is about to compute the first block that `seq` lacks.

        Waiting is then cheaper than computing it twice. This is how a burst of requests shares one system prompt,
        and how the choices of one request share theirs.
        """
        size = self.cache.block_size
        end = (num_matched + 1) * size
        if end > seq.num_reusable:
            return False
        wanted = seq.block_keys(end, size)[-1]
        about_to_pass = (other for other in self.running if other.num_computed < end <= len(other.token_ids))
        return any(other.block_keys(end, size)[-1] == wanted for other in about_to_pass)

    def _note_admission(self, seq: Sequence, swapped: bool, blocks_from_host: int) -> None:
        if seq.parked:
            self.record(seq, "migration_begin")
        elif seq.num_cached_tokens is not None:  # It has run before.
            self.record(seq, "swap_in" if swapped else "recompute")
        else:
            self.record(seq, "prefill_begin")
            seq.num_cached_tokens = seq.num_computed
            if seq.index == 0:
                self.counters.prefix_query_tokens += seq.num_prompt_tokens
                self.counters.prefix_hit_tokens += seq.num_computed
                self.counters.cpu_hit_tokens += blocks_from_host * self.cache.block_size
