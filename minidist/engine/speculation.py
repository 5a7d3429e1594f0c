"""Speculative decoding: propose a sequence's next few tokens cheaply, and check these *draft tokens* in one step.

Sampling is a function of seed and position. So a draft token is right if it equals the token that the model samples
there, with no rejection sampling, and the output is the same with and without speculation. The worker does that check.

This is the scheduler's half: once a step is planned, it spends what is left of the budget on draft tokens. They are
never a sequence's own tokens, so nothing has to be taken back. The slots that a wrong one wrote lie past
`num_computed`, where nobody reads them and no block is published.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from minidist.common.options import SpeculativeConfig
from minidist.common.outputs import Stats
from minidist.common.plans import Chunk, ChunkResult, Ready
from minidist.common.sequence import Sequence
from minidist.engine.scheduler import Step
from minidist.kv.cache import KVCache

LOOKUP_PRIOR, DRAFT_PRIOR = 0.5, 0.7  # The chance that a draft token is right, until a sequence has shown otherwise.
PRIOR_WEIGHT = 2  # In draft tokens.
MEMORY = 0.9  # What a step's evidence still counts for in the next.
COST_PRIOR = 0.15  # What one pass of the draft model costs, as a share of a step, until that has been measured.
COST_WEIGHT = 0.1  # How far one measurement moves the estimate.


@dataclass
class Acceptance:
    """How the draft tokens from one source have fared lately, in one sequence."""

    prior: float
    right: float = 0
    checked: float = 0

    def next_chance(self) -> float:
        self.right *= MEMORY
        self.checked *= MEMORY
        return (self.right + self.prior * PRIOR_WEIGHT) / (self.checked + PRIOR_WEIGHT)


@dataclass
class History:
    of_lookup: Acceptance = field(default_factory=lambda: Acceptance(LOOKUP_PRIOR))
    of_draft_model: Acceptance = field(default_factory=lambda: Acceptance(DRAFT_PRIOR))
    num_drafted: int = 0  # How far the draft model has computed the sequence.
    drafted_blocks: list[int] = field(default_factory=list)  # Its block table at that time.


class Speculator:
    def __init__(
        self, config: SpeculativeConfig, cache: KVCache, counters: Stats, ready: Ready, draft_context: int
    ) -> None:
        """`draft_context` is the draft model's, or 0 if there is none."""
        self._config, self._cache, self._counters, self._draft_context = config, cache, counters, draft_context
        self._ready = ready
        self._draft_cost = COST_PRIOR
        self._histories: WeakKeyDictionary[Sequence, History] = WeakKeyDictionary()
        self._drafted_keys: dict[int, bytes] = {}  # What the draft model's pool holds in each block.

    def add_draft_tokens(self, step: Step) -> None:
        token_cost = self._token_cost(step)
        for place, (seq, chunk) in enumerate(zip(step.sequences, step.chunks, strict=True)):
            # A hook must never see a token that turns out wrong.
            if chunk.watches_layers or not (chunk.sampling and seq.output_ids and step.budget):
                continue
            history = self._histories.setdefault(seq, History())
            chunk = self._look_up(seq, chunk, history, token_cost, step)  # That costs nothing, so it goes first.
            # A grammar's masks are made here, before the step, so it cannot wait for the draft model's tokens.
            if self._draft_context and not chunk.num_drafts and not seq.constraint:
                chunk = self._ask_draft_model(seq, chunk, history, token_cost, step)
            step.chunks[place] = chunk
            step.num_draft_tokens += chunk.num_drafts

    def _token_cost(self, step: Step) -> float:
        """What one more token for every sequence would add to this step's time, as a share of it.

        A step reads the weights once. Each of its tokens adds some arithmetic, and reads its own keys and values.
        """
        ready, reads = self._ready, len(step.chunks) / self._ready.tokens_per_read
        for pool in ready.pools:
            span = pool.kind.span(ready.block_size)
            blocks = sum(min(chunk.end / ready.block_size, span) for chunk in step.chunks)
            reads += blocks * pool.block_bytes / max(ready.weight_bytes, 1)
        return reads / (1 + reads)

    def update(self, step: Step, results: list[ChunkResult]) -> None:
        for seq, chunk, result in zip(step.sequences, step.chunks, results, strict=True):
            if not (chunk.num_drafts and result.tokens):
                continue
            history, num_right = self._histories[seq], len(result.tokens) - 1
            source = history.of_draft_model if chunk.draft_input else history.of_lookup
            source.right += num_right
            source.checked += min(num_right + 1, chunk.num_drafts)  # Those after a wrong one tell nothing.
            history.num_drafted = min(history.num_drafted, seq.num_tokens - 1)
            step.num_accepted += num_right
        self._counters.draft_tokens += step.num_draft_tokens
        self._counters.accepted_tokens += step.num_accepted
        self._learn_draft_cost(step, results)

    def _learn_draft_cost(self, step: Step, results: list[ChunkResult]) -> None:
        """The draft model makes one pass for each draft token of the chunk that has the most."""
        asked = [(chunk, chunk.draft_input) for chunk in step.chunks if chunk.draft_input]
        passes = max((chunk.num_drafts for chunk, _ in asked), default=0)
        if not passes:  # The estimate fades, so that a draft model that once seemed too dear gets another try.
            self._draft_cost += COST_WEIGHT / 10 * (COST_PRIOR - self._draft_cost)
        elif all(len(new.token_ids) <= 2 for _, new in asked):  # Catching up on more would count as a pass's cost.
            self._draft_cost += COST_WEIGHT * (min(results[0].draft_share / passes, 1) - self._draft_cost)

    def _look_up(self, seq: Sequence, chunk: Chunk, history: History, token_cost: float, step: Step) -> Chunk:
        config = self._config
        count = self._num_worth_drafting(history.of_lookup, token_cost)
        if not count:
            return chunk
        token_ids = look_up(seq.tokens(0, seq.num_tokens), config.prompt_lookup_max, config.prompt_lookup_min, count)
        masks = seq.constraint.masks(token_ids)[1:] if seq.constraint and token_ids else [None] * len(token_ids)
        count = self._make_room(seq, len(masks), step)
        return _with_drafts(seq, chunk, token_ids[:count], masks[:count])

    def _ask_draft_model(self, seq: Sequence, chunk: Chunk, history: History, token_cost: float, step: Step) -> Chunk:
        """The draft model computes a sequence only when it is to propose, so it may first have to catch up."""
        count = self._num_worth_drafting(history.of_draft_model, token_cost + self._draft_cost)
        count = min(count, min(self._draft_context, seq.max_len - 1) - seq.num_tokens)
        if count <= 0:
            return chunk
        start = self._num_drafted(seq, history)
        end = min(seq.num_tokens, start + step.budget)
        step.budget -= end - start - 1
        count = self._make_room(seq, count, step) if end == seq.num_tokens else 0
        self._note_drafted(seq, start, end)
        history.num_drafted, history.drafted_blocks = end + max(count - 1, 0), seq.tables[0]
        chunk = _with_drafts(seq, chunk, [0] * count, [None] * count)  # The ranks fill them in.
        return chunk._replace(draft_input=Chunk(seq.tokens(start, end), start, tables=[]))

    def _num_worth_drafting(self, source: Acceptance, cost: float) -> int:
        """One more draft token is worth it while it yields more tokens for its time than the step does so far."""
        chance = source.next_chance()
        tokens = time = 1.0
        for count in range(self._config.num_speculative_tokens):
            gain = chance ** (count + 1)
            if gain / cost <= tokens / time:
                return count
            tokens += gain
            time += cost
        return self._config.num_speculative_tokens

    def _make_room(self, seq: Sequence, count: int, step: Step) -> int:
        """How many of `count` draft tokens fit. They take only blocks that are free, and preempt nobody."""
        count = min(count, step.budget, seq.max_len - seq.num_tokens - 1)
        if (until_stops := seq.params.min_tokens - len(seq.output_ids)) > 0:
            count = min(count, until_stops - 1)  # The same tokens are banned all through a chunk.
        count = max(0, self._cache.grow(seq, seq.num_tokens + count) - seq.num_tokens)
        step.budget -= count
        return count

    # The draft model's pool has the block numbers of the first cache group, but is never swapped or transferred. An
    # error in these records could only make its draft tokens worse.

    def _num_drafted(self, seq: Sequence, history: History) -> int:
        table, size = seq.tables[0], self._cache.block_size
        if history.num_drafted and table[: len(history.drafted_blocks)] == history.drafted_blocks:
            return history.num_drafted
        keys = seq.block_keys((seq.num_tokens - 1) // size * size, size)
        found = (self._drafted_keys.get(block) == key for block, key in zip(table, keys, strict=False))
        return [*found, False].index(False) * size

    def _note_drafted(self, seq: Sequence, start: int, end: int) -> None:
        table, size = seq.tables[0], self._cache.block_size
        keys = seq.block_keys(end // size * size, size)
        for place in range(max(start // size - 1, 0), len(table)):
            self._drafted_keys[table[place]] = keys[place] if place < len(keys) else b""


def _with_drafts(seq: Sequence, chunk: Chunk, drafts: list[int], masks: Iterable[bytes | None]) -> Chunk:
    assert chunk.sampling
    return chunk._replace(
        token_ids=[*chunk.token_ids, *drafts],
        num_drafts=len(drafts),
        tables=seq.tables.copy(),
        sampling=chunk.sampling._replace(draft_masks=list(masks)),
    )


def look_up(tokens: "array[int]", longest: int, shortest: int, count: int) -> list[int]:
    """N-gram lookup: if the last few tokens appeared before, propose the `count` tokens that followed them then."""
    data, width = tokens.tobytes(), tokens.itemsize
    for length in range(min(longest, len(tokens) - 1), min(shortest, longest) - 1, -1):
        run = data[-length * width :]
        found = data.rfind(run, 0, len(data) - width)
        while found > 0 and found % width:  # These bytes match, but they straddle tokens.
            found = data.rfind(run, 0, found + len(run) - 1)
        if found >= 0:
            following = tokens[found // width + length :][:count]
            return list(islice(cycle(following), count))  # If they reach the end, the text is repeating itself.
    return []
