"""What the decoder can compute. Anything else that a config asks for is refused by name, and never ignored."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.spec import ModelSpec
from minidist.common.validation import Json

ROPE_KINDS = ("default", "linear", "llama3", "longrope", "yarn")
ACTIVATIONS = ("silu", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh")
TRY_TRANSFORMERS = "model_impl='transformers' may run it."
WRAPPERS_OWN = (
    *("model_type", "architectures", "text_config", "tie_word_embeddings", "eos_token_id"),
    *("dtype", "quantization_config", "compression_config"),
)

# Fields that change the arithmetic and leave no tensor to show it: the value at which each does nothing, and the
# setting of a `ModelSpec` that would honour it.
ARITHMETIC: dict[str, tuple[Any, str | None]] = {
    "attention_multiplier": (None, "attention_scale"),
    "query_pre_attn_scalar": (None, "attention_scale"),
    "embedding_multiplier": (1, "embedding_scale"),
    "residual_multiplier": (1, "residual_scale"),
    "logits_scaling": (1, "logit_scale"),
    "logit_scale": (1, "logit_scale"),
    "no_rope_layers": ([], "ropes"),
    "is_causal": (True, None),
    "use_bidirectional_attention": (False, None),
    "add_cross_attention": (False, None),
    "alibi": (False, None),
    "attention_chunk_size": (None, None),
    "attn_logit_softcapping": (None, None),
    "final_logit_softcapping": (None, None),
    "clip_qkv": (None, None),
    "use_parallel_residual": (False, None),
    "scale_attn_by_inverse_layer_idx": (False, None),
    "layer_norm_elementwise_affine": (True, None),
    "per_layer_config": ({}, None),
}


def text_fields(config: Json) -> Json:
    """A multimodal wrapper builds its text model from `text_config` alone, and decides only a few things itself."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    return text | {name: config[name] for name in WRAPPERS_OWN if config.get(name) is not None}


def check_fields_honoured(config: Json, spec: ModelSpec) -> None:
    for name, (neutral, setting) in ARITHMETIC.items():
        honoured = setting and getattr(spec, setting) != getattr(ModelSpec, setting)
        if config.get(name) not in (None, neutral) and not honoured:
            message = f"The model's config.json has {name} = {config[name]!r}, which its family here does not apply."
            raise InvalidArgument(f"{message} {TRY_TRANSFORMERS}", "model")


def check_spec(spec: ModelSpec) -> None:
    if spec.activation not in ACTIVATIONS:
        raise unsupported("activation", spec.activation, ACTIVATIONS, TRY_TRANSFORMERS)
    for rope in filter(None, [spec.rope, *spec.ropes]):
        if rope["rope_type"] not in ROPE_KINDS:
            raise unsupported("RoPE kind", rope["rope_type"], ROPE_KINDS, TRY_TRANSFORMERS)


def check_whole_heads_rotate(spec: ModelSpec) -> None:
    """For families whose classes in transformers give a partial rotation no consistent meaning."""
    for rope in filter(None, [spec.rope, *spec.ropes]):
        if rope["partial_rotary_factor"] not in (None, 1):
            raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"], [1.0], TRY_TRANSFORMERS)


def check_layer_kinds(kinds: Iterable[str], supported: Collection[str]) -> None:
    for kind in kinds:
        if kind not in supported:
            raise unsupported("kind of layer", kind, supported, "Run it with transformers itself.")


def limit_context(spec: ModelSpec, ropes: Iterable[Json | None]) -> ModelSpec:
    """LongRoPE changes its frequencies when a sequence outgrows the original context, so we stop there."""
    for rope in ropes:
        if rope and rope.get("rope_type") == "longrope":
            limit = rope["original_max_position_embeddings"]
            note = f"Past {limit:,} tokens its LongRoPE would change the keys that are already cached."
            if limit < spec.max_positions:
                spec = replace(spec, max_positions=limit, context_note=note)
    return spec


def unsupported(what: str, value: Any, supported: Iterable[Any], advice: str) -> InvalidArgument:
    working = ", ".join(map(str, supported))
    return InvalidArgument(f"The model's {what} {value!r} is not supported. These work: {working}. {advice}", "model")
