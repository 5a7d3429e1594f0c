"""The recurrent mixer of Qwen3.5: a short convolution over the tokens, and then the gated delta rule.

In place of every earlier key and value, a head keeps one matrix that maps keys to values, so its cache never grows.
`ops/delta_rule.py` has the rule itself. G counts the key heads here, and each serves R value heads.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.common.spec import DeltaSpec
from minidist.model.batch import Batch
from minidist.model.decoder import Op
from minidist.ops.delta_rule import DeltaRule


@dataclass
class GatedDelta:
    layer: int
    spec: DeltaSpec
    project: Op  # For each key head in turn: its query, its key, its values and their output gates.
    rates: Op  # For each key head in turn: how fast each of its value heads writes, and then how fast it forgets.
    convolution: Tensor  # [kernel, G, channels]
    decay_scale: Tensor  # [G, R]
    decay_bias: Tensor  # [G, R]
    rule: DeltaRule
    norm: Op
    out: Op

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        _, key_heads, channels = self.convolution.shape
        projected = self.project(x).view(len(x), key_heads, -1)
        write, forget = self.rates(x).view(len(x), key_heads, 2, -1).float().unbind(2)  # [T, G, R]
        log_decay = self.decay_scale * F.softplus(forget + self.decay_bias)
        recurrence, cache = batch.caches[self.layer]
        mixed = recurrence.run(self._advance, cache, projected[..., :channels], write.sigmoid(), log_decay)
        gate = projected[..., channels:].view(mixed.shape)
        return self.out((self.norm(mixed.to(x.dtype)) * F.silu(gate)).flatten(1))

    def _advance(self, states: list[Tensor], qkv: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
        """B sequences go on by N tokens. qkv: [B, N, G, channels]. Their states, each [G, numbers], change in place."""
        spec, (kernel, key_heads, channels), length = self.spec, self.convolution.shape, qkv.shape[1]
        split = (kernel - 1) * channels
        recent = [state[:, :split].view(key_heads, kernel - 1, channels).transpose(0, 1) for state in states]
        matrices = [state[:, split:].view(key_heads, -1, spec.key_dim, spec.value_dim) for state in states]

        inputs = torch.cat([torch.stack(recent), qkv], dim=1)  # In float32, as the states are.
        torch._foreach_copy_(recent, inputs[:, length:].unbind())
        convolved = inputs[:, :length] * self.convolution[0]
        for shift in range(1, kernel):
            convolved.addcmul_(inputs[:, shift : shift + length], self.convolution[shift])

        q, k, v = F.silu(convolved).split_with_sizes([spec.key_dim, spec.key_dim, spec.values_per_key_head], -1)
        q, k = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
        return self.rule(matrices, q * spec.key_dim**-0.5, k, v.unflatten(-1, (-1, spec.value_dim)), beta, log_decay)
