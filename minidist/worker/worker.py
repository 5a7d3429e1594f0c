"""One rank at work: copy, forward, sample."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from minidist.common.plans import Chunk, ChunkResult, StepPlan
from minidist.parallel.pipeline import pass_results_on
from minidist.platform.devices import release_cached_memory, upload
from minidist.worker.draft import draft_then_run
from minidist.worker.extras import after_layer, read_extras
from minidist.worker.runner import ModelRunner
from minidist.worker.sampler import Row, row_after, sample


class Worker:
    def __init__(self, runner: ModelRunner, draft: ModelRunner | None = None, processed_logprobs: bool = False) -> None:
        """Under tensor parallelism only the first rank has the draft model, whole."""
        self.runner, self.draft, self._processed_logprobs = runner, draft, processed_logprobs

    @torch.inference_mode()
    def execute(self, plan: StepPlan) -> list[ChunkResult] | None:
        """A plan with no chunks has no result, and nor has a pipeline's stage before the last."""
        self.runner.copy(plan.copies)
        if any(chunk.draft_input for chunk in plan.chunks):
            return draft_then_run(plan.chunks, self.draft, self.runner, self._run)
        return self._run(plan.chunks) if plan.chunks else None

    def _run(self, chunks: list[Chunk]) -> list[ChunkResult] | None:
        results = [ChunkResult() for _ in chunks]
        if any(chunk.watches_layers for chunk in chunks):
            hidden = self.runner.forward(chunks, partial(after_layer, chunks, results))
            pass_results_on(results, self.runner.stages, self.runner.device)
        else:
            hidden = self.runner.forward(chunks)
        return None if hidden is None else self._read_out(chunks, hidden, results)

    def close(self) -> None:
        for runner in filter(None, (self.runner, self.draft)):
            runner.close()
        release_cached_memory()

    def _read_out(self, chunks: list[Chunk], hidden: Tensor, results: list[ChunkResult]) -> list[ChunkResult]:
        """hidden: [T, E]. Logits are computed only for the tokens whose logits something reads."""
        model = self.runner.model
        rows: list[Row] = []
        token_indices: list[int] = []
        for chunk, result, end in zip(chunks, results, accumulate(len(c.token_ids) for c in chunks), strict=True):
            if chunk.extras:
                read_extras(model, chunk.extras, hidden[end - len(chunk.token_ids) : end], result)
            if chunk.sampling:  # After the last known token, and after each draft token.
                drafts = chunk.token_ids[chunk.num_known :]
                rows += [row_after(chunk, drafts[:count]) for count in range(len(drafts) + 1)]
                token_indices += range(end - len(drafts) - 1, end)
        if not rows:
            return results
        logits = model.logits(model.final_states(hidden.index_select(0, upload(token_indices, hidden.device))))
        if logits is None:  # Under tensor parallelism only the first rank samples.
            return results
        sampled = iter(sample(logits, rows, self._processed_logprobs))
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.sampling:
                drafts = chunk.token_ids[chunk.num_known :]
                tokens = [next(sampled) for _ in range(len(drafts) + 1)]
                # The first token that differs from its draft token is still the model's own. Those after it are not.
                wrong = (place for place, draft in enumerate(drafts) if tokens[place].token_id != draft)
                result.tokens = tokens[: next(wrong, len(drafts)) + 1]
        return results
