"""Plans on their way to other processes, less what those have been sent before.

A chunk refers to its sequence's settings, history and block tables. Sent whole, they would make each step's message
grow with the history. So both ends remember the sequences of the last few plans, and only what is new travels.
"""

from array import array
from collections import ChainMap
from typing import Any, NamedTuple

from minidist.common.plans import Chunk, Copy, StepPlan

# Every field travels in every step, but for these, which cannot change; and the tables and the output, which only grow.
SENT_ONCE = {"sampling": ("params", "prompt_ids"), "extras": ("hooks",)}


class Failure(NamedTuple):
    """A worker's last word."""

    cause: str
    bad_argument: bool = False


class ChunkDelta(NamedTuple):
    chunk: Chunk  # Its tables and its history hold only what is new. After the first time it has no settings.
    num_known_blocks: list[int]  # In each table.


class PlanDelta(NamedTuple):
    copies: list[Copy]
    chunks: list[ChunkDelta]


class Recent:
    """Each sequence's last chunk that sampled. Both ends see the same plans, and so forget alike."""

    def __init__(self, stages: int) -> None:
        self.chunks: ChainMap[int, Any] = ChainMap(*({} for _ in range(stages + 2)))

    def begin_plan(self) -> None:
        self.chunks.maps = [{}, *self.chunks.maps[:-1]]


class PlanEncoder(Recent):
    def encode(self, plan: StepPlan) -> PlanDelta:
        self.begin_plan()
        return PlanDelta(plan.copies, [self._encode(chunk) for chunk in plan.chunks])

    def _encode(self, chunk: Chunk) -> ChunkDelta:
        if not (sampling := chunk.sampling):
            return ChunkDelta(chunk, [])
        before = self.chunks.get(chunk.seq_id)
        self.chunks[chunk.seq_id] = chunk.tables, len(sampling.output_ids)
        if not (sampling.params.has_penalties or sampling.params.logits_processors):  # Nothing reads the history.
            sampling = sampling._replace(prompt_ids=(), output_ids=())
        if before is None:
            return ChunkDelta(chunk._replace(sampling=sampling), [])
        old_tables, num_sent = before
        known = [len(old) * (new[: len(old)] == old) for old, new in zip(old_tables, chunk.tables, strict=True)]
        tables = [table[count:] for table, count in zip(chunk.tables, known, strict=True)]
        chunk = chunk._replace(tables=tables, sampling=sampling._replace(output_ids=sampling.output_ids[num_sent:]))
        return ChunkDelta(_with_constants_of(None, chunk), known)


class PlanDecoder(Recent):
    def decode(self, plan: PlanDelta) -> StepPlan:
        self.begin_plan()
        return StepPlan(plan.copies, [self._decode(*delta) for delta in plan.chunks])

    def _decode(self, chunk: Chunk, known: list[int]) -> Chunk:
        if chunk.sampling and known:
            before = self.chunks[chunk.seq_id]
            tables = [old[:count] + new for old, count, new in zip(before.tables, known, chunk.tables, strict=True)]
            output_ids = array("i", before.sampling.output_ids) + array("i", chunk.sampling.output_ids)
            chunk = chunk._replace(tables=tables, sampling=chunk.sampling._replace(output_ids=output_ids))
            chunk = _with_constants_of(before, chunk)
        if chunk.sampling:
            self.chunks[chunk.seq_id] = chunk
        return chunk


def _with_constants_of(source: Chunk | None, chunk: Chunk) -> Chunk:
    """`chunk`, with the fields that are sent once taken from `source`, or left out if there is none."""
    for part, names in SENT_ONCE.items():
        if own := getattr(chunk, part):
            constants = {name: getattr(getattr(source, part, None), name, None) for name in names}
            chunk = chunk._replace(**{part: own._replace(**constants)})
    return chunk
