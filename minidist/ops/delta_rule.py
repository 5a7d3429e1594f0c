"""The gated delta rule. A head's state is a matrix S that maps keys to values, and each token does three things:

    S = decay * S                       forget a little
    S = S + k (beta (v - S^T k))^T      move what S returns for this key towards this value
    output = S^T q                      look the query up

For B sequences of N tokens, q and k are [B, N, G, Dk], v is [B, N, G, R, Dv], and beta and log_decay are [B, N, G, R].
Each sequence's state is [G, R, Dk, Dv], and changes in place. The result is shaped as v is. All are float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from minidist.platform import tuned

DeltaRule = Callable[[list[Tensor], Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
CHUNK = 64  # Tokens.


def pick_delta_rule() -> DeltaRule:
    return fast_delta_rule if tuned() else reference_delta_rule


def reference_delta_rule(
    states: list[Tensor], q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    output = torch.empty_like(v)
    for b, state in enumerate(states):
        for t in range(q.shape[1]):
            state *= log_decay[b, t].exp()[..., None, None]
            recalled = torch.einsum("grkv,gk->grv", state, k[b, t])
            state += torch.einsum("gk,grv->grkv", k[b, t], beta[b, t, ..., None] * (v[b, t] - recalled))
            output[b, t] = torch.einsum("grkv,gk->grv", state, q[b, t])
    return output


def fast_delta_rule(states: list[Tensor], q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    if q.shape[1] == 1:
        return _one_token(states, *(part[:, 0] for part in (q, k, v, beta, log_decay)))[:, None]
    output = torch.empty_like(v)
    for b, state in enumerate(states):
        for start in range(0, q.shape[1], CHUNK):
            rows = slice(start, start + CHUNK)
            parts = [part[b, rows] for part in (q, k, v, beta, log_decay)]
            output[b, rows] = _one_token([state], *parts) if len(parts[0]) == 1 else _chunk(state, *parts)
    return output


def _one_token(states: list[Tensor], q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """A state is large, so it is read once for both the key and the query, and never copied."""
    decay = log_decay.exp()[..., None, None]  # [B, G, R, 1, 1]
    probes = torch.stack([k, q], dim=2)[:, :, None]  # [B, G, 1, 2, Dk]
    read = torch.stack([own @ state for own, state in zip(probes, states, strict=True)]).mul_(decay)
    written = beta[..., None] * (v - read[..., 0, :])  # [B, G, R, Dv]
    for state, factor, key, value in zip(states, decay, k[:, :, None, :, None], written[..., None, :], strict=True):
        state.mul_(factor).addcmul_(key, value)
    return read[..., 1, :].addcmul_((q * k).sum(-1)[..., None, None], written)


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """Many tokens in a few matrix products.

    What token i writes is u_i = beta_i (v_i - what the state returns for k_i). That state is the first one, decayed,
    plus each earlier write k_j u_j^T, decayed since j. So all the u together solve one triangular system.
    """
    q, k = q.transpose(0, 1)[:, None], k.transpose(0, 1)[:, None]  # [G, 1, N, Dk]
    v, beta = v.movedim(0, 2), beta.movedim(0, 2)[..., None]  # [G, R, N, Dv] and [G, R, N, 1]
    total = log_decay.movedim(0, 2).cumsum(-1)[..., None]
    # Tiny factors change nothing, and their products would be denormal numbers, on which a CPU is very slow.
    since_start = total.clamp(min=-30).exp()
    between = (total - total.mT).clamp_(-30, 0).exp_().tril_()  # [G, R, N, N]: the decay from token j to token i.

    system = between * (k @ k.mT) * beta  # Its diagonal is taken to be 1.
    written = torch.linalg.solve_triangular(
        system, beta * (v - since_start * (k @ state)), upper=False, unitriangular=True
    )
    output: Tensor = since_start * (q @ state) + (between * (q @ k.mT)) @ written
    state.mul_(since_start[..., -1:, :]).add_(k.mT @ (between[..., -1, :, None] * written))
    return output.movedim(2, 0)
