"""Sampling tokens, with randomness that is a pure function of (seed, position).

A sample is a Gumbel-max: the largest of probability / exponential noise. Unlike walking a cumulative sum, it hardly
ever changes when the logits move by a rounding error. It goes in two levels, first a group of tokens and then a token
in it, so that a row needs a few hundred random numbers and not one for each token.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from minidist.platform import tuned
from minidist.platform.devices import upload

GROUP = 256
Keys = NDArray[np.uint64]  # [B] one for each row's sample


class Filters(NamedTuple):
    temperature: float
    min_p: float
    top_k: int
    top_p: float


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`logits.max(-1)`. A CPU finds a maximum far faster than its index, so look for the index in one group only."""
    if not tuned():
        peak, index = logits.max(-1)
        return peak, index
    groups = _in_whole_groups(logits, -torch.inf).view(len(logits), -1, GROUP)
    peak, group = groups.amax(-1).max(-1)
    return peak, group * GROUP + _pick(groups, group).argmax(-1)


def sample_filtered(logits: Tensor, filters: list[Filters], keys: Keys) -> Tensor:
    """logits: [B, V], which this uses up. Each row's maximum is 0, so that its likeliest token gets weight 1."""
    weights, top_p = _weights(logits, filters)
    if all(f.top_p == 1 for f in filters):
        tokens = gumbel_max(weights, keys)
    elif weights.is_cpu:
        tokens = sample_by_rejection(weights, weights.sum(-1) * top_p, keys)
    else:  # A GPU sorts quickly, and must not wait to look at a result.
        tokens = gumbel_max(weights * (weights >= lightest_kept(weights, top_p)), keys)
    return tokens.clamp_max_(logits.shape[1] - 1)  # A row of NaN may point anywhere.


def filtered_logprobs(logits: Tensor, filters: list[Filters], tokens: Tensor) -> Tensor:
    """[B, V]: the logarithm of the distribution from which `sample_filtered` drew `tokens` [B]."""
    logits = logits - logits.amax(-1, keepdim=True)
    scaled = logits / upload([min(f.temperature, 1e30) for f in filters], logits.device, torch.float32)[:, None]
    if all(f.top_p == 1 and f.top_k <= 0 and not f.min_p for f in filters):
        return scaled.log_softmax(-1)
    weights, top_p = _weights(logits, filters)
    # At the very edge of top_p a sum's rounding decides, and the token that was drawn is inside.
    lightest = torch.minimum(lightest_kept(weights, top_p), weights.gather(1, tokens[:, None]))
    is_kept = (weights >= lightest) & (weights > 0)
    return scaled.masked_fill_(~is_kept[:, : scaled.shape[1]], -torch.inf).log_softmax(-1)


def _weights(logits: Tensor, filters: list[Filters]) -> tuple[Tensor, Tensor]:
    """Each token's weight after temperature, min_p and top_k; and each row's top_p, which is infinite if it is off."""
    device, vocab = logits.device, logits.shape[1]
    settings = [(min(f.temperature, 1e30), f.min_p, f.top_p if f.top_p < 1 else math.inf) for f in filters]
    temperature, min_p, top_p = upload(settings, device, torch.float32).T
    weights = _in_whole_groups(logits.div_(temperature[:, None]).exp_(), 0)

    floor = min_p[:, None]
    top_k = [f.top_k if 0 < f.top_k < vocab else 0 for f in filters]
    if any(top_k):
        k = upload(top_k, device)[:, None]
        kth_weight = weights.topk(max(top_k)).values.gather(1, (k - 1).clamp_min(0))
        floor = torch.maximum(floor, kth_weight * (k > 0))
    if any(top_k) or any(f.min_p for f in filters):
        weights.masked_fill_(weights < floor, 0)
    return weights, top_p


def noise_keys(seeds: list[int], positions: list[int]) -> Keys:
    return _mix(np.array(seeds, np.uint64) + _mix(np.array(positions, np.uint64)))


def gumbel_max(weights: Tensor, keys: Keys) -> Tensor:
    """One token for each row of weights [B, V], which need not sum to 1."""
    groups = weights.view(len(weights), -1, GROUP)
    bits = _mix(keys[:, None] + _mix(np.arange(GROUP + groups.shape[1], dtype=np.uint64)))
    noise = upload(-np.log(((bits >> np.uint64(12)) + 0.5) / 2**52), weights.device, torch.float32)
    group = (groups.sum(-1) / noise[:, GROUP:]).argmax(-1)
    return group * GROUP + (_pick(groups, group) / noise[:, :GROUP]).argmax(-1)


def lightest_kept(weights: Tensor, top_p: Tensor) -> Tensor:
    """[B, 1]. A token is kept if its betters together weigh no more than `top_p` [B] of the row."""
    ranked, limit = weights.sort(descending=True).values, weights.sum(-1) * top_p
    return ranked.masked_fill(ranked.cumsum(-1) - ranked > limit[:, None], torch.inf).amin(-1, keepdim=True)


def sample_by_rejection(weights: Tensor, limit: Tensor, keys: Keys) -> Tensor:
    """top_p with no sort: sample, and if the token's betters weigh more than `limit` [B], try again among them."""
    tokens = gumbel_max(weights, keys)
    betters = torch.sub(weights, weights.gather(1, tokens[:, None])).sign_().relu_().mul_(weights)
    outside = (betters.sum(-1) > limit).nonzero()[:, 0]
    if len(outside):
        tokens[outside] = sample_by_rejection(betters[outside], limit[outside], _mix(keys[outside.numpy()]))
    return tokens


def _in_whole_groups(rows: Tensor, filler: float) -> Tensor:
    missing = -rows.shape[1] % GROUP
    return F.pad(rows, (0, missing), value=filler) if missing else rows


def _pick(groups: Tensor, group: Tensor) -> Tensor:
    return groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]


def _mix(x: Keys) -> Keys:
    """SplitMix64: every input bit changes about half of the output bits."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
