"""From logits to tokens and their log-probabilities, for a batch in which every row has settings of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minidist.common.plans import NOT_FINITE, Chunk, Sampled, Sampling
from minidist.ops.sampling import Filters, filtered_logprobs, likeliest, noise_keys, sample_filtered
from minidist.platform.devices import upload
from minidist.worker.logits_processors import process_logits

COLDEST = 1e-5  # A lower temperature is greedy: dividing by it could overflow.
NO_TOKEN = -1


class Row(NamedTuple):
    position: int  # Of the token to be sampled.
    sampling: Sampling


def row_after(chunk: Chunk, drafts: Sequence[int]) -> Row:
    """How the sequence would sample if these draft tokens were its next. Usually there are none."""
    sampling = chunk.sampling
    assert sampling
    if drafts:
        sampling = sampling._replace(
            mask=sampling.draft_masks[len(drafts) - 1], output_ids=[*sampling.output_ids, *drafts]
        )
    return Row(chunk.start + chunk.num_known + len(drafts), sampling)


def sample(logits: Tensor, rows: Sequence[Row], processed_logprobs: bool = False) -> list[Sampled]:
    """logits: [B, V], which this uses up. A row that fails gets an error, and the others their tokens."""
    logits = logits.float().contiguous()
    settings = [row.sampling for row in rows]
    top_counts = {i: each.params.logprobs for i, each in enumerate(settings) if each.params.logprobs is not None}
    scored = upload(list(top_counts), logits.device) if top_counts else None
    if top_counts and not processed_logprobs:  # Raw ones are the model's own, from before anything changes the logits.
        kept = logits[scored]
    errors = process_logits(logits, settings) if any(map(_changes_logits, settings)) else {}
    if top_counts and processed_logprobs:
        kept = logits[scored]

    peaks, tokens = likeliest(logits)
    if random := [i for i, each in enumerate(settings) if not _is_greedy(each)]:
        index = upload(random, logits.device)
        logits.sub_(peaks[:, None])
        tokens[index] = _at_random(logits if len(random) == len(rows) else logits[index], [rows[i] for i in random])

    packed = {}
    if top_counts:
        if processed_logprobs:
            logprobs = filtered_logprobs(kept, [_filters(settings[i]) for i in top_counts], tokens[scored])
        else:
            logprobs = kept.log_softmax(-1)
        packed = dict(zip(top_counts, pack_logprobs(logprobs, tokens[scored], list(top_counts.values())), strict=True))
    token_ids = tokens.masked_fill(~peaks.isfinite(), NO_TOKEN).tolist()
    return [
        Sampled(token_id, packed.get(i), errors.get(i, NOT_FINITE if token_id == NO_TOKEN else None))
        for i, token_id in enumerate(token_ids)
    ]


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.params.temperature < COLDEST or sampling.params.top_k == 1


def _changes_logits(sampling: Sampling) -> bool:
    params = sampling.params
    return bool(
        sampling.mask or sampling.banned or params.logit_bias or params.logits_processors or params.has_penalties
    )


def _filters(sampling: Sampling) -> Filters:
    """At temperature 0 nothing is drawn. As in vLLM, its processed log-probabilities are then left unfiltered."""
    params = sampling.params
    if params.temperature < COLDEST:
        return Filters(temperature=1, min_p=0, top_k=0, top_p=1)
    return Filters(params.temperature, params.min_p, params.top_k, params.top_p)


def _at_random(logits: Tensor, rows: list[Row]) -> Tensor:
    """logits: [B, V], with each row's maximum at 0."""
    keys = noise_keys([row.sampling.seed for row in rows], [row.position for row in rows])
    return sample_filtered(logits, [_filters(row.sampling) for row in rows], keys)


def pack_logprobs(logprobs: Tensor, tokens: Tensor, top_counts: Sequence[int]) -> list[bytes]:
    """For each row of logprobs [B, V]: its token's rank, then (id, log-probability) of its token and its likeliest."""
    own = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > own).sum(-1, keepdim=True, dtype=torch.int32) + 1
    top = logprobs.topk(min(max(top_counts), logprobs.shape[1]))
    ids = torch.cat([tokens[:, None], top.indices], 1).int()
    values = torch.cat([own, top.values], 1).view(torch.int32)
    words = torch.cat([ranks, torch.stack([ids, values], -1).flatten(1)], 1).cpu().numpy()
    return [row[: 3 + 2 * count].tobytes() for row, count in zip(words, top_counts, strict=True)]
