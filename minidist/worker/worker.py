"""One rank at work: copy, forward, sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.messages import Chunk, ChunkResult, StepPlan, StepResult
from minidist.model.decoder import Decoder
from minidist.ops.attention.plain import Geometry, PagedAttention
from minidist.ops.collectives import Group
from minidist.ops.hardware import upload
from minidist.worker.batch import build_batch, filler
from minidist.worker.graphs import DecodeGraphs
from minidist.worker.kv_pool import KVPool
from minidist.worker.sampler import NOT_FINITE, sample, score

SCORE_ROWS = 128  # A prompt's logits are made this many rows at a time: all at once they could take gigabytes.


@dataclass
class Worker:
    model: Decoder
    pool: KVPool
    geometry: Geometry
    attention: type[PagedAttention]
    pipeline: Group  # The ranks at this one's place in every stage.
    graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def execute(self, plan: StepPlan) -> StepResult | None:
        """One rank of the replica returns the result: the first of the last stage."""
        self.pool.copy(plan.copies)
        if not plan.chunks:
            return None
        hidden = self._forward(plan.chunks)
        if not self.model.shard.is_last:
            self.pipeline.send(hidden, self.pipeline.rank + 1)
            return None
        results = self._read_out(plan.chunks, hidden)
        return StepResult(results) if self.model.tp.rank == 0 else None

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        graphs = self.graphs if all(len(chunk.token_ids) == 1 for chunk in chunks) else None
        chunks = chunks + filler(chunks, self.attention, self.geometry, for_graph=graphs is not None)
        self.pool.zero_new_blocks(chunks, self.geometry.block_size)
        batch = build_batch(chunks, self.attention, self.geometry)
        if graphs:
            return graphs(batch)
        incoming = None
        if not self.model.shard.is_first:
            shape = len(batch.token_ids), self.model.shard.spec.hidden_size
            buffer = torch.empty(shape, dtype=self.geometry.dtype, device=self.geometry.device)
            incoming = self.pipeline.receive(buffer, self.pipeline.rank - 1)
        return self.model.forward(batch, self.pool.layers, incoming)

    def _read_out(self, chunks: Sequence[Chunk], hidden: Tensor) -> list[ChunkResult]:
        """Logits are computed only for the rows that something reads."""
        results = [ChunkResult() for _ in chunks]
        sampled, end = [], 0
        for chunk, result in zip(chunks, results, strict=True):
            start, end = end, end + len(chunk.token_ids)
            if chunk.targets:
                self._score_prompt(chunk, hidden[start : start + len(chunk.targets)], result)
            if chunk.embed:
                state = F.normalize(self.model.final_states(hidden[end - 1 : end]).float())[0]
                result.embedding = state.tolist()
                result.error = None if state.isfinite().all() else NOT_FINITE
            if chunk.draw:
                sampled.append((end - 1, chunk.draw, chunk.end, result))
        if sampled:
            rows, draws, positions, outcomes = zip(*sampled, strict=True)
            logits = self.model.logits(self.model.final_states(hidden.index_select(0, upload(rows, hidden.device))))
            if logits is not None:
                sample(logits, draws, positions, outcomes)
        return results

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, result: ChunkResult) -> None:
        targets = upload(list(chunk.targets), hidden.device)
        for states, tokens in zip(hidden.split(SCORE_ROWS), targets.split(SCORE_ROWS), strict=True):
            logits = self.model.logits(self.model.final_states(states))
            if logits is not None:
                result.prompt_logprobs += score(logits, tokens, [chunk.num_rivals] * len(tokens))
                result.error = result.error or (None if logits.amax().isfinite() else NOT_FINITE)
