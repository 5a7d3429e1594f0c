"""Each family and each checkpoint format, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import FAMILIES, assert_matches, greedy, prompts, save_model, tokens

FUSED = {"saving": {"save_original_format": False}}
OLD_CONTEXT = {"original_max_position_embeddings": 64, "factor": 8.0}
ROPES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | OLD_CONTEXT,
    {"rope_type": "yarn"} | OLD_CONTEXT,
    {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.3, "truncate": False, "beta_fast": 8} | OLD_CONTEXT,
]


def check(start, folder, **options):
    with start(folder, max_num_batched_tokens=32, **options) as llm:
        assert_matches(folder, llm.generate(prompts(3, 41, 70), greedy(prompt_logprobs=1)))


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    config = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def edit_weights(folder, change):
    file = Path(folder, "model.safetensors")
    save_file(change(load_file(file)), file, {"format": "pt"})


@pytest.mark.parametrize("plain", ["0", "1"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_on_the_tuned_path_and_the_plain_one(start, tmp_path, monkeypatch, family, plain):
    monkeypatch.setenv("MINIDIST_PLAIN_OPS", plain)
    check(start, save_model(tmp_path, family))


@pytest.mark.processes
@pytest.mark.parametrize(("family", "how"), [*((f, {}) for f in FAMILIES if f != "llama"), ("mixtral", FUSED)], ids=str)
def test_a_family_matches_on_a_split_with_tp_and_pp(start, tmp_path, family, how):
    check(start, save_model(tmp_path, family, **how), prefill="tp=2", decode="pp=2")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"head_dim": 20, "num_key_value_heads": 6}),
        ("llama", {"saving": {"max_shard_size": "50KB"}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3-moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 8}),
        ("mixtral", FUSED),
        ("qwen2-moe", FUSED),
        ("qwen3-moe", FUSED),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    ],
    ids=str,
)
def test_a_variant_matches(start, tmp_path, family, settings):
    check(start, save_model(tmp_path, family, **settings))


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_scaled_rope_matches(start, tmp_path, rope, old_spelling):
    folder = save_model(tmp_path, head_dim=16, rope_parameters=rope | {"rope_theta": 500.0})
    if old_spelling:
        scaling = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
        edit_config(folder, rope_parameters=..., rope_scaling=scaling, rope_theta=500.0)
    check(start, folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*LlamaForCausalLM"),
        ({"architectures": ["NewForCausalLM"], "model_type": "new"}, "NewForCausalLM.*Qwen3"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic.*yarn"),
        ({"hidden_act": "mish"}, "mish.*silu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*compressed-tensors"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "weight_block_size"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "pack-quantized"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \[80, 48\]"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(start, tmp_path, changes, message):
    edit_config(save_model(tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        start(tmp_path)


def test_a_truncated_or_missing_file_is_named(start, tmp_path):
    file = Path(save_model(tmp_path), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model.safetensors is damaged"):
        start(tmp_path)
    file.unlink()
    with pytest.raises(ValueError, match=r"no model.safetensors"):
        start(tmp_path)
    with start(tmp_path, load_format="dummy") as llm:
        assert len(tokens(llm.generate("a", greedy()))[0]) == 8


def test_a_nan_fails_its_own_request_and_never_a_later_owner_of_its_blocks(start, tmp_path):
    def poison(weights):
        weights["model.embed_tokens.weight"][258] = torch.nan
        return weights

    folder = save_model(tmp_path)
    edit_weights(folder, poison)
    with start(folder, num_device_blocks=3) as llm:
        for params in (greedy(), greedy(temperature=1, top_p=0.5, top_k=5), greedy(0, prompt_logprobs=0)):
            assert llm.generate([[258] * 40], params)[0].outputs[0].finish_reason == "error"
        assert_matches(folder, llm.generate(prompts(3, 20), greedy()))


def compressed(form, kind, strategy):
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": strategy}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": weights}}}


FP8 = torch.float8_e4m3fn
FORMATS = {  # The config, the stored type, the scale's name and its shape.
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, FP8, "weight_scale", ()),
    "fp8-inv": ({"quant_method": "fp8", "weight_block_size": None}, FP8, "weight_scale_inv", ()),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, FP8, "weight_scale", (-1, 1)),
    "ct-fp8-tensor": (compressed("float-quantized", "float", "tensor"), FP8, "weight_scale", (1,)),
    "ct-fp8-channel": (compressed("float-quantized", "float", "channel"), FP8, "weight_scale", (-1, 1)),
    "ct-int8-tensor": (compressed("int-quantized", "int", "tensor"), torch.int8, "weight_scale", (1,)),
    "ct-int8-channel": (compressed("int-quantized", "int", "channel"), torch.int8, "weight_scale", (-1, 1)),
}


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.processes)])
@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_matches_its_dequantized_reference(start, tmp_path, name, tp):
    config, dtype, scale_name, scale_shape = FORMATS[name]
    quantized, dequantized = (save_model(tmp_path / part, attention_bias=True) for part in ("quantized", "dequantized"))
    stored, widened = {}, {}
    for key, weight in load_file(Path(quantized, "model.safetensors")).items():
        if key.endswith("_proj.weight") and "1.self_attn.v" not in key:  # One module is left out, as "ignore" can.
            peak = weight.abs().amax(1, keepdim=True) if len(scale_shape) == 2 else weight.abs().max().view(scale_shape)
            scale = peak / (127 if dtype == torch.int8 else 448)
            data = (weight / scale).round().to(dtype) if dtype == torch.int8 else (weight / scale).to(dtype)
            module = key.removesuffix("weight")
            stored |= {key: data, module + scale_name: scale, module + "input_scale": torch.ones(1)}
            widened[key] = data.float() * scale
    edit_weights(quantized, lambda weights: weights | stored)
    edit_weights(dequantized, lambda weights: weights | widened)
    edit_config(quantized, quantization_config=config)
    with start(quantized, tensor_parallel_size=tp) as llm:
        assert_matches(dequantized, llm.generate(prompts(3, 41), greedy(prompt_logprobs=1)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2-moe"])
@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.08), ("fp8", 0.25)])
def test_quantizing_while_loading_stays_close_and_saves_memory(start, tmp_path, family, dtype, quantization, tolerance):
    def run(**options):
        with start(folder, dtype=dtype, **options) as llm:
            (result,) = llm.generate(prompts(100), greedy(prompt_logprobs=0))
            scores = [next(iter(position.values())).logprob for position in result.prompt_logprobs[1:]]
            return torch.tensor(scores), llm.engine.workers.members()[0].ready.weight_bytes

    folder = save_model(tmp_path, family)
    (full, full_bytes), (narrow, narrow_bytes) = run(), run(quantization=quantization)
    assert 0 < (full - narrow).abs().median() < tolerance
    assert narrow_bytes < 0.65 * full_bytes


def test_an_fp8_cache_holds_twice_the_tokens_and_survives_swap(start, model):
    def blocks(**options):
        with start(dtype="bfloat16", kv_cache_size="96KiB", **options) as llm:
            return llm.stats().device_blocks_total

    assert blocks(kv_cache_dtype="fp8") == 2 * blocks()
    with start(kv_cache_dtype="fp8") as roomy, start(kv_cache_dtype="fp8", num_device_blocks=8) as tight:
        results = [llm.generate(prompts(48, 48) * 2, greedy(40)) for llm in (roomy, tight)]
        assert tight.stats().swap_outs and tight.stats().prefix_hit_tokens
    assert tokens(results[0]) == tokens(results[1])
    assert_matches(model, results[1], tolerance=1.0)
