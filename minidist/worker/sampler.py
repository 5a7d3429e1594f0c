"""From logits to tokens and log-probabilities, for a batch in which every row has settings of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minidist.messages import ChunkResult, Draw
from minidist.ops import sampling
from minidist.ops.hardware import upload
from minidist.outputs import Logprob, Logprobs
from minidist.plugins import LOGITS_PROCESSORS

COLDEST = 1e-5  # A lower temperature is greedy: dividing by it could overflow.
NO_TOKEN = -1
NOT_FINITE = "No token has a finite logit: the model overflowed, its weights are damaged, or every token is banned."


def sample(raw: Tensor, draws: Sequence[Draw], positions: Sequence[int], results: Sequence[ChunkResult]) -> None:
    """Fill in each result from its row of raw [B, V]. A row that fails gets an error, and the others their tokens."""
    logits = sampling.padded(raw)
    _penalize(logits, draws)
    _bias(logits, draws)
    _run_processors(logits[:, : raw.shape[1]], draws, results)

    peaks, tokens = sampling.likeliest(logits)
    if rows := [row for row, draw in enumerate(draws) if draw.params.temperature >= COLDEST and draw.params.top_k != 1]:
        index = upload(rows, raw.device)
        below_peak = logits.sub_(peaks[:, None])
        chosen = below_peak if len(rows) == len(draws) else below_peak[index]
        drawn = _draw(chosen, [draws[row] for row in rows], [positions[row] for row in rows])
        tokens[index] = drawn.clamp_max_(raw.shape[1] - 1)  # A row of NaN may point anywhere.

    for result, token in zip(results, tokens.masked_fill(~peaks.isfinite(), NO_TOKEN).tolist(), strict=True):
        result.token_id = token
        if token == NO_TOKEN:
            result.error = result.error or NOT_FINITE
    if rows := [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]:
        index, rivals = upload(rows, raw.device), [draws[row].params.logprobs or 0 for row in rows]
        for row, logprobs in zip(rows, score(raw[index], tokens[index], rivals), strict=True):
            results[row].logprobs = logprobs


def score(raw: Tensor, tokens: Tensor, num_rivals: Sequence[int]) -> list[Logprobs]:
    """For each row of raw [B, V], the log-probabilities of its token and of its likeliest few."""
    logprobs = raw.log_softmax(-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > own).sum(-1, dtype=torch.int32) + 1
    top = logprobs.topk(min(max(num_rivals), raw.shape[1]))
    columns = (tensor.tolist() for tensor in (tokens, own[:, 0], ranks, top.indices, top.values))
    scored = []
    for count, token, logprob, rank, top_ids, top_values in zip(num_rivals, *columns, strict=True):
        rivals = {
            i: Logprob(value, place + 1)
            for place, (i, value) in enumerate(zip(top_ids[:count], top_values, strict=False))
        }
        scored.append({token: Logprob(logprob, rank)} | rivals)
    return scored


def _draw(logits: Tensor, draws: list[Draw], positions: list[int]) -> Tensor:
    """logits: [B, V], with each row's maximum at 0, so that its likeliest token gets weight 1."""
    params, device, vocab = [draw.params for draw in draws], logits.device, logits.shape[1]
    settings = upload([(min(p.temperature, 1e30), p.min_p, p.top_p) for p in params], device, torch.float32)
    temperature, min_p, top_p = settings.T
    weights = logits.div_(temperature[:, None]).exp_()

    floor = min_p[:, None]
    top_k = [p.top_k if 0 < p.top_k < vocab else 0 for p in params]
    if any(top_k):
        k = upload(top_k, device)[:, None]
        floor = torch.maximum(floor, weights.topk(max(top_k)).values.gather(1, (k - 1).clamp_min(0)) * (k > 0))
    if any(top_k) or any(p.min_p for p in params):
        weights.masked_fill_(weights < floor, 0)

    keys = sampling.draw_keys([draw.seed for draw in draws], positions)
    if all(p.top_p == 1 for p in params):
        return sampling.draw(weights, keys)
    return sampling.draw_top_p(weights, top_p.masked_fill(top_p == 1, torch.inf), keys)


def _penalize(logits: Tensor, draws: Sequence[Draw]) -> None:
    """Touches only the tokens that have appeared, never a whole row."""
    penalized = [(row, draw) for row, draw in enumerate(draws) if draw.params.has_penalties]
    if not penalized:
        return
    width = logits.shape[1]
    histories = [np.asarray(draw.history, np.int64) + row * width for row, draw in penalized]
    outputs = [history[draw.num_prompt_tokens :] for history, (_, draw) in zip(histories, penalized, strict=True)]
    seen = np.unique_counts(np.concatenate(histories)).values
    counts = np.bincount(seen.searchsorted(np.concatenate(outputs)), minlength=len(seen))
    settings = [(d.params.repetition_penalty, d.params.presence_penalty, d.params.frequency_penalty) for d in draws]
    repetition, presence, frequency = np.array(settings)[seen // width].T

    index = upload(seen, logits.device)
    costs = presence * (counts > 0) + frequency * counts
    factor, cost = upload(np.stack([repetition, costs]), logits.device, torch.float32)
    values = logits.view(-1)[index]
    logits.view(-1)[index] = torch.where(values > 0, values / factor, values * factor) - cost


def _bias(logits: Tensor, draws: Sequence[Draw]) -> None:
    biases: dict[int, float] = {}
    for row, draw in enumerate(draws):
        if draw.params.logit_bias or draw.banned:
            own = {**(draw.params.logit_bias or {}), **dict.fromkeys(draw.banned, -torch.inf)}
            biases |= {row * logits.shape[1] + token: bias for token, bias in own.items()}
    if biases:
        values = upload(list(biases.values()), logits.device, torch.float32)
        logits.view(-1).index_add_(0, upload(list(biases), logits.device), values)


def _run_processors(logits: Tensor, draws: Sequence[Draw], results: Sequence[ChunkResult]) -> None:
    for row, draw in enumerate(draws):
        for name, argument in (draw.params.logits_processors or {}).items():
            history, cut = list(draw.history or ()), draw.num_prompt_tokens
            try:
                LOGITS_PROCESSORS[name](logits[row], history[:cut], history[cut:], argument)
            except Exception as error:  # A plugin's bug ends its own request only.
                results[row].error = f"The logits processor {name!r} failed: {type(error).__name__}: {error}"
