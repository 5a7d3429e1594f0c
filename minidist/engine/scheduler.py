"""One replica's scheduler: continuous batching and chunked prefill, first come, first served.

Each step spends a budget of tokens on the oldest sequences first. When blocks run out the newest yields, and it
returns before anything newer starts. The oldest always fits by itself, so there is always progress.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from minidist.common.options import EngineOptions, Role
from minidist.common.outputs import FinishReason, Stats
from minidist.common.plans import Chunk, ChunkResult, Copy, StepPlan, Tables
from minidist.common.sequence import IN_ORDER, Sequence, State
from minidist.engine.observer import Observers
from minidist.engine.policy import rank_again
from minidist.kv.cache import KVCache
from minidist.kv.swap import swap_in, swap_out

if TYPE_CHECKING:
    from minidist.engine.speculation import Speculator


@dataclass(eq=False)
class Step:
    budget: int  # Tokens left to spend.
    max_num_seqs: int
    suspect: Sequence | None  # It was running when a worker died. It runs alone, so a second death is its own doing.
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    transfers: list[tuple[Sequence, Tables]] = field(default_factory=list)  # For `Split.start_transfer`.
    short_of_blocks: bool = False
    num_draft_tokens: int = 0
    num_accepted: int = 0

    @property
    def plan(self) -> StepPlan:
        return StepPlan(self.copies, self.chunks)

    def has_room_for(self, seq: Sequence) -> bool:
        return self.budget > 0 and len(self.chunks) < self.max_num_seqs and self.suspect in (None, seq)


@dataclass(eq=False)
class Scheduler:
    cache: KVCache
    options: EngineOptions
    observers: Observers
    counters: Stats
    replica: int = 0
    role: Role = "both"
    stages: int = 1  # Of its pipeline. Each can work on a step of its own.
    speculator: "Speculator | None" = None

    waiting: list[Sequence] = field(default_factory=list)  # New and preempted alike, oldest first.
    running: list[Sequence] = field(default_factory=list)  # Those that hold device blocks, in the same order.
    in_flight: deque[Step] = field(default_factory=deque)

    @property
    def is_busy(self) -> bool:
        return len(self.in_flight) == self.stages

    def add(self, seq: Sequence) -> None:
        seq.replica = self.replica
        insort(self.waiting, seq, key=IN_ORDER)

    # ---- Before a step: who runs

    def schedule(self) -> Step:
        """Spend one step's token budget, oldest sequence first."""
        rank_again(self)  # Only a plugin's policy changes the order.
        step = self._empty_step()
        self._continue_running(step)
        if not step.short_of_blocks:  # Admitting now would only evict again.
            self._admit_waiting(step)
        if self.speculator:
            self.speculator.add_draft_tokens(step)
        step.copies = self.cache.take_copies()
        if step.chunks:
            self.in_flight.append(step)
            for observer in self.observers.all:
                observer.on_step_begin(self, step, self.observers.clock())
        return step

    def _empty_step(self) -> Step:
        budget = 0 if self.is_busy else self.options.max_num_batched_tokens
        # A pipeline is full only if the sequences are spread over as many steps as it has stages.
        num_sequences = min(len(self.running) + len(self.waiting), self.options.max_num_seqs)
        suspect = next((seq for seq in self.running if seq.crashes), None)
        return Step(budget, math.ceil(num_sequences / self.stages), suspect)

    def _continue_running(self, step: Step) -> None:
        for seq in self.running.copy():
            if seq.state is not State.RUNNING or not step.has_room_for(seq):
                continue
            while not self._add_chunk(seq, step):
                step.short_of_blocks = True
                newest = self.running[-1]
                if newest.state is State.BUSY:  # It can yield once its step returns.
                    return
                self.preempt(newest)
                if newest is seq:
                    return

    def _add_chunk(self, seq: Sequence, step: Step) -> bool:
        """Give `seq` as much of the step as it needs and has blocks for. False if it has none for its next token."""
        end = self.cache.grow(seq, min(seq.num_tokens, seq.num_computed + step.budget))
        if end == seq.num_computed:
            return False
        step.sequences.append(seq)
        step.chunks.append(seq.chunk_to(end))
        step.budget -= end - seq.num_computed
        seq.state = State.BUSY
        return True

    def preempt(self, seq: Sequence) -> None:
        self.running.remove(seq)
        if swap_out(self.cache, seq):
            seq.state = State.SWAPPED
            self.counters.swap_outs += 1
            self.observers.record(seq, "swap_out")
        else:
            self.cache.free(seq)
            seq.state = State.WAITING
            self.counters.recomputes += 1
            self.observers.record(seq, "preempted")
        self.add(seq)

    def _admit_waiting(self, step: Step) -> None:
        # One that waits for a block is passed over, but still counts towards `max_num_seqs`, so nobody starves.
        candidates = self.waiting[: self.options.max_num_seqs - len(self.running)]
        for seq in candidates:
            if not seq.remote_kv and not step.has_room_for(seq):  # A KV transfer costs the step nothing.
                return
            start = self.start_of(seq)
            if self.cache.next_block_is_coming(seq, start, self.running):
                continue
            if not self.cache.has_room(seq, start):
                return
            self.waiting.remove(seq)
            insort(self.running, seq, key=IN_ORDER)
            if seq.remote_kv:
                self._admit_for_transfer(seq, start, step)
                continue
            self.cache.plan_snapshots(seq, start, candidates)
            self._begin_running(seq, start)
            if not (seq.crashes and step.chunks):  # Otherwise it gets the next step to itself.
                self._add_chunk(seq, step)
            if seq.crashes:
                step.suspect = seq

    def start_of(self, seq: Sequence) -> int:
        """The position from which a waiting sequence would go on."""
        if seq.remote_kv:  # A prefill replica has computed all but the token that it sampled.
            return seq.num_tokens - 1
        return seq.num_computed if seq.state is State.SWAPPED else self.cache.match(seq)

    def _admit_for_transfer(self, seq: Sequence, start: int, step: Step) -> None:
        """In a split, it gets its blocks now, and is busy until `Split` has filled those that this cache lacks."""
        missing = self.cache.allocate(seq, start)
        step.transfers.append((seq, missing))
        seq.state = State.BUSY

    def _begin_running(self, seq: Sequence, start: int) -> None:
        if seq.state is State.SWAPPED:
            swap_in(self.cache, seq)
            self.observers.record(seq, "swap_in")
        elif seq.num_cached_tokens is not None:  # It has run before.
            self.cache.allocate(seq, start)
            self.observers.record(seq, "recompute")
        else:
            if seq.index == 0:
                self.counters.prefix_query_tokens += seq.num_prompt_tokens
                self.counters.prefix_hit_tokens += start
                self.counters.cpu_hit_tokens += self.cache.num_on_host(seq, start)
            seq.num_cached_tokens = start
            self.cache.allocate(seq, start)
            self.observers.record(seq, "prefill_begin")
        seq.state = State.RUNNING

    # ---- After a step: what came of it

    def update(self, results: list[ChunkResult]) -> list[Sequence]:
        """Take in the result of the oldest step in flight. Returns the sequences that leave for a decode replica."""
        step, leaving = self.in_flight.popleft(), []
        for seq, chunk, result in zip(step.sequences, step.chunks, results, strict=True):
            seq.state = State.RUNNING
            had_output = bool(seq.output_ids)
            if reason := seq.finish_reason or self._advance(seq, chunk, result):
                self.finish(seq, reason)
            elif seq.output_ids and self.role == "prefill":
                self.running.remove(seq)
                leaving.append(seq)
            elif seq.output_ids and not had_output:
                self.observers.record(seq, "decode_begin")
        if self.speculator:
            self.speculator.update(step, results)
        for observer in self.observers.all:
            observer.on_step_end(self, step, self.observers.clock())
        return leaving

    def _advance(self, seq: Sequence, chunk: Chunk, result: ChunkResult) -> FinishReason | None:
        """Returns the reason if this ends the sequence."""
        if result.error:
            seq.error = result.error
            return "error"
        if seq.readout:
            seq.readout.collect(chunk, result)
        self.cache.mark_computed(seq, chunk.start + chunk.num_known)
        if seq.num_computed < seq.num_tokens:
            return None
        seq.crashes = 0
        if not seq.output_ids:
            self.observers.record(seq, "prefill_end")
        for token_id, logprobs, error in result.tokens:
            if error:
                seq.error = error
                return "error"
            if seq.num_computed < seq.num_tokens:  # The token before this one was a draft token, and right.
                self.cache.accept_draft_token(seq)
            seq.output_ids.append(token_id)
            self.counters.generated_tokens += 1
            for observer in self.observers.all:
                observer.on_token(seq, self.observers.clock())
            if seq.listener.on_token(seq, token_id, logprobs) or token_id in seq.stop_ids:
                return "error" if seq.error else "stop"
        return "length" if seq.num_tokens >= seq.max_len else None

    def finish(self, seq: Sequence, reason: FinishReason) -> None:
        seq.finish_reason = seq.finish_reason or reason
        if seq.state in (State.BUSY, State.FINISHED):  # A busy one comes here again when its work returns.
            return
        queue = self.running if seq.state is State.RUNNING else self.waiting
        del queue[bisect_left(queue, IN_ORDER(seq), key=IN_ORDER)]
        self.cache.free(seq)
        seq.release_remote_kv()
        seq.state = State.FINISHED
        self.observers.record(seq, "finished")
        seq.listener.on_finish(seq)
        del seq.listener  # Or the two would keep each other alive until the garbage collector came.
