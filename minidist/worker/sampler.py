"""From logits to tokens and their log-probabilities, for a batch in which every row has settings of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minidist.common.plans import Chunk, ChunkResult, Sampled, Sampling
from minidist.model.decoder import Decoder
from minidist.ops.sampling import Filters, likeliest, noise_keys, sample_filtered
from minidist.platform.devices import upload
from minidist.worker.logits_processors import process_logits

COLDEST = 1e-5  # A lower temperature is greedy: dividing by it could overflow.
NO_TOKEN = -1
SCORE_ROWS = 128  # A prompt's logits are made this many rows at a time: all at once they could take gigabytes.
NOT_FINITE = "No token has a finite logit: the model overflowed, its weights are damaged, or every token is banned."


class Row(NamedTuple):
    position: int  # Of the token to be sampled.
    sampling: Sampling


def row_after(chunk: Chunk, drafts: Sequence[int]) -> Row:
    """How the sequence would sample if these draft tokens were its next. Usually there are none."""
    sampling = chunk.sampling
    assert sampling
    if drafts:
        sampling = sampling._replace(
            mask=chunk.draft_masks[len(drafts) - 1], output_ids=[*sampling.output_ids, *drafts]
        )
    return Row(chunk.start + chunk.num_known + len(drafts), sampling)


def sample(logits: Tensor, rows: Sequence[Row]) -> list[Sampled]:
    """logits: [B, V], which this uses up. A row that fails gets an error, and the others their tokens."""
    logits = logits.float().contiguous()
    settings = [row.sampling for row in rows]
    # Log-probabilities are the model's own, so they are taken before anything changes the logits.
    top_counts = {i: each.params.logprobs for i, each in enumerate(settings) if each.params.logprobs is not None}
    if top_counts:
        scored = upload(list(top_counts), logits.device)
        logprobs = logits[scored].log_softmax(-1)
    errors = process_logits(logits, settings) if any(map(_changes_logits, settings)) else {}

    peaks, tokens = likeliest(logits)
    if random := [i for i, each in enumerate(settings) if not _is_greedy(each)]:
        index = upload(random, logits.device)
        logits.sub_(peaks[:, None])
        tokens[index] = _at_random(logits if len(random) == len(rows) else logits[index], [rows[i] for i in random])

    packed = {}
    if top_counts:
        packed = dict(zip(top_counts, _pack(logprobs, tokens[scored], list(top_counts.values())), strict=True))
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


def _at_random(logits: Tensor, rows: list[Row]) -> Tensor:
    """logits: [B, V], with each row's maximum at 0."""
    params = [row.sampling.params for row in rows]
    filters = [Filters(p.temperature, p.min_p, p.top_k, p.top_p) for p in params]
    return sample_filtered(
        logits, filters, noise_keys([row.sampling.seed for row in rows], [row.position for row in rows])
    )


def score_prompt(model: Decoder, chunk: Chunk, hidden: Tensor, result: ChunkResult) -> None:
    """hidden: the chunk's own [tokens, E]. A prompt's last token has no target."""
    targets = upload(list(chunk.targets), hidden.device)
    for states, tokens in zip(hidden[: len(targets)].split(SCORE_ROWS), targets.split(SCORE_ROWS), strict=True):
        logits = model.logits(model.final_states(states))
        if logits is None:
            continue
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        result.prompt_logprobs += _pack(logprobs, tokens, [chunk.num_top_logprobs] * len(tokens))
        if not logits.amax().isfinite():
            result.error = NOT_FINITE


def _pack(logprobs: Tensor, tokens: Tensor, top_counts: Sequence[int]) -> list[bytes]:
    """For each row of logprobs [B, V]: its token's rank, then (id, log-probability) of its token and its likeliest."""
    own = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > own).sum(-1, keepdim=True, dtype=torch.int32) + 1
    top = logprobs.topk(min(max(top_counts), logprobs.shape[1]))
    ids = torch.cat([tokens[:, None], top.indices], 1).int()
    values = torch.cat([own, top.values], 1).view(torch.int32)
    words = torch.cat([ranks, torch.stack([ids, values], -1).flatten(1)], 1).cpu().numpy()
    return [row[: 3 + 2 * count].tobytes() for row, count in zip(words, top_counts, strict=True)]
