"""A checkpoint's `quantization_config`: which schemes we can read, and what they imply. No tensor is touched here."""

from collections.abc import Collection
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json

METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq")
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
PRESETS: dict[str, Json] = {  # compressed-tensors' names for its usual schemes.
    "UNQUANTIZED": {},
    "FP8": {"strategy": "tensor"},
    "FP8_BLOCK": {"strategy": "block", "block_structure": [128, 128]},
    **{name: {"strategy": "channel"} for name in ("FP8_DYNAMIC", "INT8", "W8A8")},
    "W8A16": {"strategy": "group", "group_size": 128},
    "W4A16": {"strategy": "group", "group_size": 128, "num_bits": 4},
    "W4A16_ASYM": {"strategy": "group", "group_size": 128, "num_bits": 4, "symmetric": False},
}

# A shape that the config gives too, and how another engine would round activations and the KV cache.
UNUSED_TENSORS = (
    "weight_shape",
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
)
NOT_INTO_QUANTIZED = (
    "An adapter cannot be merged into quantized weights. Use the unquantized model as its base; "
    "quantization='int8' then applies after the merge."
)


def check_quantization(config: Json | None) -> None:
    """Accept the schemes in which weight = (stored number - zero) * scale. Refuse the others by name."""
    if not config:
        return
    method = config.get("quant_method")
    _require("quant_method", method, METHODS)
    if method == "awq":
        _require("bits", stored_bits(config), [4])
        _require("version", str(config.get("version") or config.get("format") or "gemm").lower(), ["gemm"])
        if config.get("backend") == "llm-awq":  # Another layout, under the same version.
            _require("backend", "llm-awq", ["autoawq"])
    elif method == "gptq":
        _require("bits", stored_bits(config), [4, 8])
        _require("checkpoint_format", gptq_format(config), ["gptq", "gptq_v2"])
        _require("pack_dtype", config.get("pack_dtype") or "int32", ["int32"])
        _require("is_marlin_format", bool(config.get("is_marlin_format")), [False])
    elif method == "compressed-tensors":
        _check_compressed_tensors(config)
    else:
        _require("scale_fmt", config.get("scale_fmt") or "float", ["float", "ue8m0"])


def _check_compressed_tensors(config: Json) -> None:
    _require("sparsity format", (config.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    _require("transform_config", (config.get("transform_config") or {}).get("config_groups") or None, [None])
    for group in _weight_groups(config):
        weights, form = group["weights"], group.get("format") or config.get("format")
        _require("format", form, COMPRESSED_FORMATS)
        _require("num_bits", weights.get("num_bits", 8), [4, 8] if form == "pack-quantized" else [8])
        _require("strategy", weights.get("strategy") or "tensor", ["tensor", "channel", "group", "block"])
    if not _weight_groups(config):
        _require("format", config.get("format"), [*COMPRESSED_FORMATS, "dense"])


def stored_bits(config: Json) -> int:
    """The width of the narrowest matrices."""
    if config["quant_method"] == "compressed-tensors":
        return int(min((group["weights"].get("num_bits", 8) for group in _weight_groups(config)), default=16))
    return int(config.get("bits") or config.get("w_bit") or (4 if config["quant_method"] in ("awq", "gptq") else 8))


def bytes_per_weight(config: Json | None, quantization: str | None, dtype_bytes: int) -> float:
    """About what a weight takes once loaded. `quantization` is the engine's option."""
    if quantization:
        return 0.6 if quantization == "int4" else 1  # Its groups are small, and its outliers stay in 16 bits.
    return {4: 0.55, 8: 1}.get(stored_bits(config) if config else 16, dtype_bytes)  # A group has a scale and a zero.


def block_sizes(config: Json, axis: int) -> list[int]:
    """How many rows (axis 0) or columns (axis 1) the config lets share a scale. Modules may differ."""
    schemes = [config, *(config.get("dynamic") or {}).values(), *(group["weights"] for group in _weight_groups(config))]
    sizes = []
    for scheme in schemes:
        group_size = scheme.get("group_size") or scheme.get("q_group_size") or -1  # That is a whole row.
        sizes.append((scheme.get("weight_block_size") or scheme.get("block_structure") or (1, group_size))[axis])
    return [size for size in sizes if size > 0]


def needs_zeros(config: Json) -> bool:
    """Whether every compressed-tensors matrix must come with its zero points."""
    groups = _weight_groups(config)
    return bool(groups) and not any(group["weights"].get("symmetric", True) for group in groups)


def gptq_format(config: Json) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def _weight_groups(config: Json) -> list[Json]:
    """A group may be only the name of a preset, with a list of its modules."""
    groups = []
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            _require("preset", name.upper(), PRESETS)
            group = {"weights": PRESETS[name.upper()]}
        groups += [group] if group.get("weights") else []
    return groups


def _require(setting: str, value: Any, supported: Collection[Any]) -> None:
    if value not in supported:
        raise InvalidArgument(
            f"The model's quantization_config has {setting} {value!r}, which is not supported. "
            f"These work: {', '.join(map(str, supported))}. Use such a checkpoint of this model, "
            "or the unquantized one with quantization='int8'.",
            "model",
        )
