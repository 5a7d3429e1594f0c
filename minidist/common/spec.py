"""An architecture as plain data: a row of settings for the one decoder, and a map of weight names."""

import math
import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Where a checkpoint keeps each module, without ".weight" or ".bias". The defaults are Llama's."""

    prefix: str = "model."  # Before every name but the head's. Some checkpoints leave it out.
    embedding: str = "embed_tokens"
    positions: str = "embed_positions"
    project_in: str = "project_in"
    project_out: str = "project_out"
    final_norm: str = "norm"
    head: str = "lm_head"
    layer: str = "layers.{}."  # Before each of the names below.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or one fused module.
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    attention_out: str = "self_attn.o_proj"
    attention_output_norm: str = "post_attention_layernorm"  # Only with `output_norms`, like `mlp_output_norm`.
    delta: str = "linear_attn."  # Before the parts of a gated delta layer.
    mlp_norm: str = "post_attention_layernorm"
    mlp_output_norm: str = "post_feedforward_layernorm"
    mlp: str = "mlp."  # Before gate, up and down.
    gate: str = "gate_proj"
    up: str = "up_proj"
    gate_up: str | None = None  # One module with the gate's rows and then up's, in place of those two.
    down: str = "down_proj"
    mixtures: tuple[str, ...] = ("mlp.",)  # The names that a layer's mixture of experts may be under.
    expert_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    transposed: bool = False  # The layers' matrices are stored as [in, out].
    renames: tuple[tuple[str, str], ...] = ()  # Other ways in which a stored name may begin, each with ours.
    unused: tuple[str, ...] = ()  # A tensor whose name has one of these in it has no bearing on text.

    def canonical(self, stored: str) -> str:
        """Our name for a stored tensor."""
        for theirs, ours in self.renames:
            if stored.startswith(theirs):
                return ours + stored.removeprefix(theirs)
        for other in self.mixtures[:-1]:
            stored = re.sub(rf"{re.escape(other)}(?=experts\.|gate\.|shared_expert)", self.mixtures[-1], stored)
        return stored if stored.startswith((self.root, self.head + ".")) else self.root + stored

    def is_used(self, stored: str) -> bool:
        return not any(part in stored for part in self.unused)

    @property
    def root(self) -> str:
        """The prefix's first part, which a model saved without its head lacks: "h.0.", not "transformer.h.0."."""
        return self.prefix[: self.prefix.find(".") + 1]


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    active: int  # For each token.
    width: int
    layers: frozenset[int]  # The other layers have an ordinary MLP.
    normalize: bool = True  # The active experts' shares are scaled to sum to 1.
    shared_width: int = 0  # Of an expert that every token goes through.


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """Recurrent layers that follow the gated delta rule, in attention's place."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # Tokens that the convolution sees.

    @property
    def values_per_key_head(self) -> int:
        return self.value_heads // self.key_heads * self.value_dim

    @property
    def state_per_key_head(self) -> int:
        """The convolution's last inputs, and a matrix for each value head."""
        values = self.values_per_key_head
        return (self.kernel - 1) * (2 * self.key_dim + values) + self.key_dim * values


class CacheKind(NamedTuple):
    """What the layers of one cache group keep, and for how long."""

    heads: int
    kv_heads: int
    head_dim: int  # For a recurrent state, the numbers that each KV head keeps.
    window: int | None = None  # Keys that are older than this many tokens are forgotten.
    recurrent: bool = False
    layers: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return len(self.layers) * self.kv_heads * self.head_dim

    def first_block(self, position: int, block_size: int) -> int:
        """The first place in a block table that a token at `position` reads."""
        return max(0, position - self.window + 1) // block_size if self.window else 0

    def span(self, block_size: int) -> int:
        """The most blocks that one token can read."""
        if self.recurrent:
            return 1
        return math.ceil((self.window - 1) / block_size) + 1 if self.window else sys.maxsize


class Traced(NamedTuple):
    """What a model that runs through transformers' code was seen to need. A layer here is whatever keeps a cache."""

    kinds: tuple[CacheKind, ...]  # Of each layer.
    calls: tuple[int, ...]  # The layer of each call that a step makes. A call may read an earlier layer's keys.
    states: dict[int, dict[Any, tuple[int, ...]]]  # For each recurrent layer, the shapes of its state's parts.
    num_parameters: int
    num_hookable: int  # The model's own count of its layers; or 0, if their outputs are not plain hidden states.


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that the decoder needs to know about a model. The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_size: int
    max_positions: int
    names: WeightNames = field(default_factory=WeightNames)

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    norm_first: bool = True  # Normalize before attention and the MLP, not after them.
    norm_offset: float = 0.0  # Added to each norm's stored weights.
    output_norms: bool = False  # Also normalize what attention and the MLP give, before it is added.
    final_norm: bool = True
    qk_norm: bool = False  # Normalize each head's query and key.
    rope: dict[str, Any] | None = None  # transformers' `rope_parameters`. None means learned positions.
    ropes: tuple[dict[str, Any] | None, ...] = ()  # Each layer's, if they differ. None here means no rotation.
    position_offset: int = 0  # The row of learned position 0.
    attention_scale: float | None = None  # None is head_dim ** -0.5.
    windows: tuple[int | None, ...] = ()  # Each layer's sliding window. Empty means none.
    attention_gate: bool = False  # Each head's query is stored beside a gate, which scales that head's output.
    delta: DeltaSpec | None = None
    activation: str = "silu"
    gated_mlp: bool = True
    experts: ExpertsSpec | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    embedding_size: int | None = None  # Set when embeddings are narrower than the layers, and projected in and out.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # Of what attention and the MLP add to a token's state.
    logit_scale: float = 1.0

    # These are filled in for every architecture, so a plugin leaves them alone.
    saved_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None
    has_head: bool = True  # Without one, a model can embed but not generate.
    has_adapter: bool = False
    context_note: str = ""  # Why `max_positions` is less than the config says.
    embedding_refusal: str = ""  # Why `embed` would not give what the checkpoint's authors meant.
    traced: Traced | None = None  # Set if transformers' code runs it. The settings above then describe no layer.
    keeps_all_keys: bool = False  # Even those that a window has passed.

    @cached_property
    def cache_groups(self) -> list[CacheKind]:
        """Layers that keep the same kind of cache. Full attention comes first, then windows, then recurrent states."""
        layers = defaultdict(list)
        for layer in range(self.num_layers):
            layers[self._cache_kind(layer)].append(layer)
        groups = [kind._replace(layers=tuple(members)) for kind, members in layers.items()]
        return sorted(groups, key=lambda kind: (kind.recurrent, kind.window is not None))

    def group_of(self, layer: int) -> int:
        return next(group for group, kind in enumerate(self.cache_groups) if layer in kind.layers)

    def _cache_kind(self, layer: int) -> CacheKind:
        if self.delta and layer in self.delta.layers:
            return CacheKind(
                self.delta.value_heads, self.delta.key_heads, self.delta.state_per_key_head, recurrent=True
            )
        kind = self.traced.kinds[layer] if self.traced else CacheKind(self.num_heads, self.num_kv_heads, self.head_dim)
        window = self.window(layer)
        return kind._replace(
            window=window if window and window < self.max_positions and not self.keeps_all_keys else None
        )

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def layer_rope(self, layer: int) -> dict[str, Any] | None:
        return self.ropes[layer] if self.ropes else self.rope

    def layer_parameters(self, layer: int, active_only: bool = False) -> int:
        """Entries in a layer's matrices. With `active_only`, those that one token meets."""
        mixer = ((2 + self.attention_gate) * self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        if self.delta and layer in self.delta.layers:
            mixer = self.delta.key_heads * (2 * self.delta.key_dim + 3 * self.delta.values_per_key_head)
        width, experts = self.mlp_size, self.experts
        if experts and layer in experts.layers:
            width = (experts.active if active_only else experts.count) * experts.width + experts.shared_width
        return self.hidden_size * (mixer + (3 if self.gated_mlp else 2) * width)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * (self.embedding_size or self.hidden_size)
