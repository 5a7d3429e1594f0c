"""The draft model's part of a step: it proposes the draft tokens for which the scheduler has left room."""

import time
from collections.abc import Callable
from itertools import accumulate

import torch
import torch.nn.functional as F

from minidist.common.plans import Chunk, ChunkResult
from minidist.platform.devices import upload
from minidist.worker.runner import ModelRunner
from minidist.worker.sampler import row_after, sample


def draft_then_run(
    chunks: list[Chunk],
    draft: ModelRunner | None,
    target: ModelRunner,
    run: Callable[[list[Chunk]], list[ChunkResult] | None],
) -> list[ChunkResult] | None:
    """Both halves are timed for the scheduler. Each ends by reading tokens, so on a GPU too the clock sees it all."""
    began = time.perf_counter()
    chunks = fill_in_draft_tokens(chunks, draft, target)
    drafted = time.perf_counter()
    results = run(chunks)
    share = (drafted - began) / (time.perf_counter() - drafted)
    for result in results or ():
        result.draft_share = share
    return results


def fill_in_draft_tokens(chunks: list[Chunk], draft: ModelRunner | None, target: ModelRunner) -> list[Chunk]:
    places = [place for place, chunk in enumerate(chunks) if chunk.draft_input]
    asking, tp = [chunks[place] for place in places], target.model.tp
    proposed = [[0] * chunk.num_drafts for chunk in asking]
    if draft:
        proposed = _propose(asking, draft, target.model.shard.spec.vocab_size)
    if tp.size > 1:  # Only the first rank has the draft model. The others have zeros, so the sum is its tokens.
        flat = tp.all_reduce(upload([token for own in proposed for token in own], target.device))
        proposed = [own.tolist() for own in flat.split([len(own) for own in proposed])]
    chunks = chunks.copy()
    for place, chunk, own in zip(places, asking, proposed, strict=True):
        chunks[place] = chunk._replace(token_ids=[*chunk.token_ids[: chunk.num_known], *own])
    return chunks


def _propose(chunks: list[Chunk], draft: ModelRunner, vocab_size: int) -> list[list[int]]:
    """It samples with each request's own seed, so it agrees with the model far more often than by chance."""
    model, last_id = draft.model, draft.model.shard.spec.vocab_size - 1  # One tokenizer's tables may differ in padding.
    proposed: list[list[int]] = [[] for _ in chunks]
    inputs = {i: chunk.draft_input for i, chunk in enumerate(chunks) if chunk.draft_input}
    while inputs:
        step = [
            Chunk([min(token, last_id) for token in new.token_ids], new.start, chunks[i].tables[:1] * len(draft.groups))
            for i, new in inputs.items()
        ]
        hidden = draft.forward(step)
        ends = dict(zip(inputs, accumulate(len(chunk.token_ids) for chunk in step), strict=True))
        rows = {i: row_after(chunks[i], proposed[i]) for i in inputs if chunks[i].num_drafts}
        if not rows:  # It only had to catch up.
            break
        assert hidden is not None
        logits = model.logits(model.final_states(hidden[upload([ends[i] - 1 for i in rows], hidden.device)]))
        assert logits is not None
        logits = F.pad(logits, (0, vocab_size - logits.shape[1]), value=-torch.inf)
        inputs = {}
        for (i, row), token in zip(rows.items(), sample(logits, list(rows.values())), strict=True):
            proposed[i].append(0 if token.error else token.token_id)
            if len(proposed[i]) < chunks[i].num_drafts:
                inputs[i] = Chunk(proposed[i][-1:], row.position, tables=[])
    return proposed
