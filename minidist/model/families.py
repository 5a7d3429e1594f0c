"""The model families. Each is a function from a Hugging Face config to a `ModelSpec`; none has model code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.plugins import ARCHITECTURES, BUILT_IN
from minidist.common.spec import DeltaSpec, ExpertsSpec, ModelSpec, WeightNames
from minidist.common.validation import Json
from minidist.model.support import (
    TRY_TRANSFORMERS,
    check_fields_honoured,
    check_layer_kinds,
    check_spec,
    check_whole_heads_rotate,
    limit_context,
    unsupported,
)


def llama(config: Json) -> ModelSpec:
    heads, rope = config["num_attention_heads"], _rope(config)
    stretched = rope["original_max_position_embeddings"] * rope["factor"] if rope["rope_type"] == "yarn" else 0
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        mlp_size=config["intermediate_size"],
        max_positions=max(config["max_position_embeddings"], int(stretched)),
        norm_eps=config["rms_norm_eps"],
        rope=rope,
        activation=config.get("hidden_act", "silu"),
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        tied_embeddings=config.get("tie_word_embeddings", False),
    )


def mistral(config: Json) -> ModelSpec:
    windows = _windows(config, config.get("layer_types"))
    return replace(llama(config), windows=windows, qkv_bias=False, out_bias=False, mlp_bias=False)


def qwen2(config: Json) -> ModelSpec:
    return replace(mistral(config), qkv_bias=True)


def qwen3(config: Json) -> ModelSpec:
    bias = config.get("attention_bias", False)
    return replace(mistral(config), qk_norm=True, qkv_bias=bias, out_bias=bias)


def granite(config: Json) -> ModelSpec:
    return replace(
        llama(config),
        embedding_scale=config["embedding_multiplier"],
        attention_scale=config["attention_multiplier"],
        residual_scale=config["residual_multiplier"],
        logit_scale=1 / config["logits_scaling"],
    )


def smollm3(config: Json) -> ModelSpec:
    spec = llama(config)
    ropes = tuple(spec.rope if rotates else None for rotates in config["no_rope_layers"])  # Despite the field's name.
    return replace(spec, ropes=ropes, windows=_windows(config, config["layer_types"]))


def phi3(config: Json) -> ModelSpec:
    names = WeightNames(qkv=("self_attn.qkv_proj",), gate_up="gate_up_proj")
    return replace(mistral(config), windows=_windows(config), names=names)


def gemma3(config: Json) -> ModelSpec:
    ropes = tuple(_rope(config, config["rope_parameters"][kind]) for kind in config["layer_types"])
    return replace(
        llama(config),
        rope=ropes[0],
        ropes=ropes,
        windows=_windows(config, config["layer_types"]),
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        embedding_scale=config["hidden_size"] ** 0.5,
        activation=config["hidden_activation"],
        mlp_bias=False,
        norm_offset=1.0,
        output_norms=True,
        qk_norm=True,
        names=WeightNames(mlp_norm="pre_feedforward_layernorm"),
    )


def mixtral(config: Json) -> ModelSpec:
    experts = ExpertsSpec(
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"])),
    )
    names = WeightNames(mixtures=("block_sparse_moe.", "mlp."), expert_parts=("w1", "w3", "w2"))
    return replace(mistral(config), windows=_windows(config), experts=experts, names=names)


def qwen2_moe(config: Json) -> ModelSpec:
    experts = _qwen_experts(config, config["shared_expert_intermediate_size"])
    return replace(mistral(config), qkv_bias=config.get("qkv_bias", True), experts=experts)


def qwen3_moe(config: Json) -> ModelSpec:
    return replace(qwen3(config), windows=_windows(config), experts=_qwen_experts(config, shared_width=0))


def qwen3_5(config: Json) -> ModelSpec:
    kinds = config["layer_types"]
    check_layer_kinds(kinds, ("full_attention", "linear_attention"))
    if config["hidden_act"] != "silu":
        raise unsupported("activation", config["hidden_act"], ["silu"], TRY_TRANSFORMERS)
    delta = DeltaSpec(
        layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention"),
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        kernel=config["linear_conv_kernel_dim"],
    )
    names = WeightNames(unused=("mtp.",))  # A further layer, which was trained to propose draft tokens.
    spec = replace(llama(config), qk_norm=True, attention_gate=True, norm_offset=1.0, mlp_bias=False, names=names)
    return replace(spec, delta=delta if delta.layers else None)


def qwen3_5_moe(config: Json) -> ModelSpec:
    experts = _qwen_experts(config, config["shared_expert_intermediate_size"])
    return replace(qwen3_5(config | {"intermediate_size": 0}), experts=experts)


def _qwen_experts(config: Json, shared_width: int) -> ExpertsSpec:
    step = config.get("decoder_sparse_step", 1)
    return ExpertsSpec(
        count=config.get("num_experts") or config["num_local_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=frozenset(range(step - 1, config["num_hidden_layers"], step)) - set(config.get("mlp_only_layers") or ()),
        normalize=config.get("norm_topk_prob", True),
        shared_width=shared_width,
    )


def gpt2(config: Json) -> ModelSpec:
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["n_embd"],
        num_layers=config["n_layer"],
        num_heads=config["n_head"],
        num_kv_heads=config["n_head"],
        head_dim=config["n_embd"] // config["n_head"],
        mlp_size=config["n_inner"] or 4 * config["n_embd"],
        max_positions=config["n_positions"],
        norm="layer",
        norm_eps=config["layer_norm_epsilon"],
        attention_scale=None if config["scale_attn_weights"] else 1.0,
        activation=config["activation_function"],
        gated_mlp=False,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied_embeddings=config.get("tie_word_embeddings", True),
        names=WeightNames(
            prefix="transformer.",
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layer="h.{}.",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            up="c_fc",
            down="c_proj",
            transposed=True,
        ),
    )


def opt(config: Json) -> ModelSpec:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=hidden,
        num_layers=config["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        mlp_size=config["ffn_dim"],
        max_positions=config["max_position_embeddings"],
        norm="layer",
        norm_first=config["do_layer_norm_before"],
        final_norm=config["do_layer_norm_before"] and not config.get("_remove_final_layer_norm"),
        position_offset=2,
        activation=config["activation_function"],
        gated_mlp=False,
        qkv_bias=config["enable_bias"],
        out_bias=config["enable_bias"],
        mlp_bias=config["enable_bias"],
        tied_embeddings=config.get("tie_word_embeddings", True),
        embedding_size=config["word_embed_proj_dim"] if config["word_embed_proj_dim"] != hidden else None,
        names=WeightNames(
            prefix="model.decoder.",
            final_norm="final_layer_norm",
            attention_norm="self_attn_layer_norm",
            attention_out="self_attn.out_proj",
            mlp_norm="final_layer_norm",
            mlp="",
            up="fc1",
            down="fc2",
        ),
    )


FAMILIES = {  # By model type: the name of transformers' class, and our description of it.
    "gemma3_text": ("Gemma3ForCausalLM", gemma3),
    "gpt2": ("GPT2LMHeadModel", gpt2),
    "granite": ("GraniteForCausalLM", granite),
    "llama": ("LlamaForCausalLM", llama),
    "mistral": ("MistralForCausalLM", mistral),
    "mixtral": ("MixtralForCausalLM", mixtral),
    "opt": ("OPTForCausalLM", opt),
    "phi3": ("Phi3ForCausalLM", phi3),
    "qwen2": ("Qwen2ForCausalLM", qwen2),
    "qwen2_moe": ("Qwen2MoeForCausalLM", qwen2_moe),
    "qwen3": ("Qwen3ForCausalLM", qwen3),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", qwen3_5),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen3_5_moe),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen3_moe),
    "qwen3_vl_text": ("Qwen3VLTextModel", qwen3),  # For text, its three kinds of position are all the same.
    "smollm3": ("SmolLM3ForCausalLM", smollm3),
}
BUILT_IN.update(FAMILIES.values(), Gemma3ForConditionalGeneration=gemma3)
ARCHITECTURES.update(BUILT_IN | ARCHITECTURES)  # A plugin may have been imported first.
PARTLY_ROTATED = (phi3, qwen3_5, qwen3_5_moe)

# Multimodal wrappers that add nothing to their text model's arithmetic. Any other runs through transformers' code.
PLAIN_WRAPPERS = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl")
WRAPPED_NAMES = (
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("language_model.", "model."),
)
NOT_TEXT = ("vision_tower.", "multi_modal_projector.", "visual.")


def family(config: Json) -> Callable[[Json], ModelSpec] | None:
    """A plugin's goes by the class that the config lists. Ours go by the model type, as transformers' classes do."""
    listed = config.get("architectures") or []
    registered = next((ARCHITECTURES[name] for name in listed if name in ARCHITECTURES), None)
    if "auto_classes" not in config or (registered and registered not in BUILT_IN.values()):
        return registered
    # A class that the model type does not have is a classifier, or code from the repository.
    if not registered and not set(listed) & set(config["auto_classes"]):
        return None
    kind = config["text_config"]["model_type"] if config["model_type"] in PLAIN_WRAPPERS else config["model_type"]
    return ARCHITECTURES[FAMILIES[kind][0]] if kind in FAMILIES else None


def describe(config: Json) -> ModelSpec:
    """The spec for a config, or an error that names what is not supported."""
    read = family(config)
    if read is None:
        listed = config.get("architectures") or [config.get("model_type")]
        raise unsupported("architecture", listed[0], sorted(ARCHITECTURES), "A plugin can add another.")
    try:
        spec = read(config)
    except KeyError as missing:
        raise InvalidArgument(f"The model's config.json has no {missing}, which its family needs.", "model") from None
    check_spec(spec)
    if read in BUILT_IN.values():  # A plugin's turn comes after loading, when unread tensors say more about a mistake.
        check_fields_honoured(config, spec)
        if read not in PARTLY_ROTATED:
            check_whole_heads_rotate(spec)
    names = replace(spec.names, renames=spec.names.renames + WRAPPED_NAMES)
    if config.get("text_config"):
        names = replace(names, unused=names.unused + NOT_TEXT)
    return replace(limit_context(spec, [spec.rope, *spec.ropes]), names=names)


def _rope(config: Json, settings: Json | None = None) -> dict[str, Any]:
    """`rope_parameters` in full, also from the older spellings."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope["partial_rotary_factor"] = config.get("partial_rotary_factor") or 1.0
    rope |= settings or config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    rope["factor"] = rope.get("factor") or config["max_position_embeddings"] / rope["original_max_position_embeddings"]
    return rope


def _windows(config: Json, kinds: list[str] | None = None) -> tuple[int | None, ...]:
    """Each layer's window. Unless their kinds are given, every layer slides."""
    window = config.get("sliding_window") or None  # A window that is off may be None or 0.
    kinds = kinds or ["sliding_attention"] * config["num_hidden_layers"]
    check_layer_kinds(kinds, ("full_attention", "sliding_attention"))
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
