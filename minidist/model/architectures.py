"""The model families. Each is a function from a Hugging Face config to a `ModelSpec`; none has model code."""

from dataclasses import replace
from typing import Any

from minidist.errors import InvalidArgument
from minidist.model.spec import ExpertsSpec, ModelSpec, WeightNames
from minidist.plugins import ARCHITECTURES

Config = dict[str, Any]
ROPE_KINDS = ("default", "linear", "llama3", "yarn")
ACTIVATIONS = ("silu", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh")


def llama(config: Config) -> ModelSpec:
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


def mistral(config: Config) -> ModelSpec:
    kinds = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    window = config.get("sliding_window") or None  # A window that is off may be None or 0.
    return replace(llama(config), windows=tuple(window if kind == "sliding_attention" else None for kind in kinds))


def qwen2(config: Config) -> ModelSpec:
    return replace(mistral(config), qkv_bias=config.get("qkv_bias", True), out_bias=False)


def qwen3(config: Config) -> ModelSpec:
    return replace(mistral(config), qk_norm=True)


def mixtral(config: Config) -> ModelSpec:
    experts = ExpertsSpec(
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"])),
    )
    names = WeightNames(mixtures=("block_sparse_moe.", "mlp."), expert_parts=("w1", "w3", "w2"))
    return replace(mistral(config), experts=experts, names=names)


def qwen2_moe(config: Config) -> ModelSpec:
    return replace(qwen2(config), experts=_qwen_experts(config, config["shared_expert_intermediate_size"]))


def qwen3_moe(config: Config) -> ModelSpec:
    return replace(qwen3(config), experts=_qwen_experts(config, shared_width=0))


def _qwen_experts(config: Config, shared_width: int) -> ExpertsSpec:
    step = config["decoder_sparse_step"]
    return ExpertsSpec(
        count=config.get("num_experts") or config["num_local_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=frozenset(range(step - 1, config["num_hidden_layers"], step)) - set(config["mlp_only_layers"] or ()),
        normalize=config["norm_topk_prob"],
        shared_width=shared_width,
    )


def gpt2(config: Config) -> ModelSpec:
    _require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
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


def opt(config: Config) -> ModelSpec:
    _require(config, layer_norm_elementwise_affine=True)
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


for _name, _describe in {
    "GPT2LMHeadModel": gpt2,
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "MixtralForCausalLM": mixtral,
    "OPTForCausalLM": opt,
    "Qwen2ForCausalLM": qwen2,
    "Qwen2MoeForCausalLM": qwen2_moe,
    "Qwen3ForCausalLM": qwen3,
    "Qwen3MoeForCausalLM": qwen3_moe,
}.items():
    ARCHITECTURES.setdefault(_name, _describe)


def describe(config: Config) -> ModelSpec:
    """The spec for a config, or an error that names what is not supported."""
    names = config.get("architectures") or [config.get("model_type")]
    name = next((name for name in names if name in ARCHITECTURES), None)
    _check("architecture", name or names[0], sorted(ARCHITECTURES))
    try:
        spec: ModelSpec = ARCHITECTURES[str(name)](config)
    except KeyError as missing:
        raise InvalidArgument(f"The model's config.json has no {missing}, which {name} needs.", "model") from None
    _check("activation", spec.activation, ACTIVATIONS)
    _check_quantization(config.get("quantization_config") or {})
    return replace(spec, saved_dtype=config.get("dtype") or config.get("torch_dtype"))


def _rope(config: Config) -> dict[str, Any]:
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    rope["factor"] = rope.get("factor") or config["max_position_embeddings"] / rope["original_max_position_embeddings"]
    _check("RoPE kind", rope["rope_type"], ROPE_KINDS)
    _require(config | rope, partial_rotary_factor=1.0)
    return rope


def _check_quantization(scheme: Config) -> None:
    """Accept the formats in which weight = stored 8-bit number * one scale for its row or its tensor."""
    if not scheme:
        return
    _check("quantization scheme", scheme.get("quant_method"), ("fp8", "fbgemm_fp8", "compressed-tensors"))
    _require(scheme, weight_block_size=None)
    if scheme["quant_method"] == "compressed-tensors":
        _check(
            "compressed-tensors format", scheme.get("format"), ("float-quantized", "int-quantized", "naive-quantized")
        )
        _require(scheme.get("sparsity_config") or {}, format="dense")
        _require(scheme.get("transform_config") or {}, config_groups=None)
        for group in (scheme.get("config_groups") or {}).values():
            weights = group.get("weights") or {}
            _require(weights, num_bits=8, symmetric=True)
            _check("weight scale strategy", weights.get("strategy", "tensor"), ("tensor", "channel"))


def _require(config: Config, **supported: Any) -> None:
    for key, value in supported.items():
        if config.get(key) is not None:
            _check(f"setting {key} =", config[key], [value])


def _check(what: str, value: Any, supported: Any) -> None:
    if value not in supported:
        working = ", ".join(map(str, supported))
        raise InvalidArgument(f"The model's {what} {value!r} is not supported. These work: {working}.", "model")
