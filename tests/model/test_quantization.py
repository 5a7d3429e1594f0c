"""Quantized checkpoints against their own tools' dequantized weights, and rounding while loading."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from minidist.common.errors import InvalidArgument
from minidist.model.loading.matrices import WeightReader
from minidist.model.loading.quantization_config import check_quantization
from minidist.ops.weight import FP8, widen
from minidist.parallel.tensor import Cut
from tests.quantized import CHECKPOINTS, ROUNDED, folder, largest_error, mean_error, open_checkpoint, weight_bytes
from tests.tiny import assert_matches, edit_config, edit_weights, greedy, prompts, save_model, tokens

DOWN = "model.layers.0.mlp.down_proj"


def edit(place, weights=None, **scheme):
    """Changes a saved model's tensors by a function, and its quantization_config."""
    if weights:
        edit_weights(place, weights)
    if scheme:
        config = json.loads(Path(place, "config.json").read_bytes())
        edit_config(place, quantization_config=config.get("quantization_config", {}) | scheme)
    return str(place)


def copy(name, tmp_path):
    return shutil.copytree(folder(name), tmp_path / name)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_its_dequantized_references_logprobs(start, name):
    with start(folder(name)) as llm:
        assert largest_error(llm, name) < 1e-3
    with start(folder(name), dtype="auto") as llm:  # The fast kernels, which may round.
        assert largest_error(llm, name) < 0.25


@pytest.mark.processes
def test_two_ranks_give_them_too_although_every_group_is_cut(start):
    with start(folder("gptq-act-order"), tensor_parallel_size=2) as llm:
        assert largest_error(llm, "gptq-act-order") < 1e-3


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_any_part_of_a_matrix_is_that_part_of_the_whole_and_stays_small(name):
    config = json.loads(Path(folder(name), "config.json").read_bytes())
    reader = WeightReader(
        open_checkpoint(name), torch.float32, torch.device("cpu"), None, config["quantization_config"]
    )
    shape = config["hidden_size"], config["intermediate_size"]
    whole = reader.matrix(DOWN, shape)
    assert whole.nbytes < shape[0] * shape[1] * (1.2 if "8" in name else 0.66)
    expected = widen(whole, slice(None), torch.float32)
    for rows, columns in [(slice(128), slice(96)), (slice(3, 70), slice(96, 192)), (slice(64, 128), slice(61, 130))]:
        part = reader.matrix(DOWN, shape, Cut(rows, columns))
        assert part.data.dtype == whole.data.dtype
        assert torch.equal(widen(part, slice(None), torch.float32), expected[rows][:, columns])


def test_an_fp8_checkpoint_is_refused_on_apples_gpu_before_it_reaches_the_device():
    reader = WeightReader(open_checkpoint("fp8-block"), torch.float16, torch.device("mps"), None)
    with pytest.raises(InvalidArgument, match="fp8, which the device mps lacks"):
        reader.matrix(DOWN, tuple(reader.checkpoint.read(f"{DOWN}.weight", None).shape))


def test_gptqs_second_version_stores_the_zeros_themselves(start, tmp_path):
    def convert(weights):
        return {key: value + 0x11111111 if key.endswith("qzeros") else value for key, value in weights.items()}

    with start(edit(copy("gptq", tmp_path), convert, checkpoint_format="gptq_v2")) as llm:
        assert largest_error(llm, "gptq") < 1e-3


@pytest.mark.parametrize(("stored", "form"), [(0x88888888 - 2**32, "gptq"), (0x77777777, "gptq_v2")])
def test_symmetric_gptq_is_right_though_its_zeros_are_stored_as_the_other_version_would(start, tmp_path, stored, form):
    def with_zeros(word):
        return lambda weights: {k: torch.full_like(v, word) if k.endswith("qzeros") else v for k, v in weights.items()}

    usual = edit(copy("gptq", tmp_path / "usual"), with_zeros(0x77777777), sym=True)
    odd = edit(copy("gptq", tmp_path / "odd"), with_zeros(stored), sym=True, checkpoint_format=form)
    with start(usual) as first, start(odd) as second:
        assert tokens(second.generate([[1, 2, 3]], greedy())) == tokens(first.generate([[1, 2, 3]], greedy()))


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "NVFP4"])
def test_a_compressed_tensors_group_may_be_the_name_of_a_preset(start, tmp_path, preset):
    name = "fp8-block-compressed"
    place = edit(copy(name, tmp_path), config_groups={preset: ["Linear"]})
    if preset == "NVFP4":
        with pytest.raises(ValueError, match="preset 'NVFP4'"):
            start(place)
        return
    with start(place) as llm:
        assert largest_error(llm, name) < 1e-3


@pytest.mark.parametrize("name", ROUNDED)
def test_each_formats_tolerance_on_a_gpu_is_above_its_true_error_and_catches_a_scaled_head(
    start, model, tmp_path, name
):
    options, tolerance = ROUNDED[name]
    scaled = edit(
        shutil.copytree(model, tmp_path / "scaled"), lambda w: w | {"lm_head.weight": 1.5 * w["lm_head.weight"]}
    )
    with start(dtype="bfloat16", **options) as right, start(scaled, dtype="bfloat16", **options) as wrong:
        assert mean_error(right, model) < tolerance < mean_error(wrong, model)


def test_compressed_tensors_may_list_each_inputs_group(start, tmp_path):
    def reverse_the_groups(weights):
        return weights | {
            f"{DOWN}.weight_scale": weights[f"{DOWN}.weight_scale"].flip(1),
            f"{DOWN}.weight_g_idx": 2 - torch.arange(192, dtype=torch.int32) // 64,
        }

    with start(edit(copy("w4a16", tmp_path), reverse_the_groups)) as llm:
        assert largest_error(llm, "w4a16") < 1e-3


@pytest.mark.parametrize("name", ["awq", "fp8-block"])
def test_a_quantized_checkpoint_can_be_rounded_to_int8_or_run_on_dummy_weights(start, name):
    with start(folder(name), quantization="int8") as llm:
        assert largest_error(llm, name) < 0.25
    with start(folder(name)) as real, start(folder(name), load_format="dummy") as dummy:
        assert 0.6 < weight_bytes(dummy) / weight_bytes(real) < 1.1


def compressed(form, **weights):
    weights = {"num_bits": 8, "symmetric": True, "strategy": "channel"} | weights
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": weights}}}


BY_ROW_OR_TENSOR = {  # The config, the stored type, the scale's name and its shape.
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, FP8, "weight_scale", ()),
    "fp8-inv": ({"quant_method": "fp8", "weight_block_size": None}, FP8, "weight_scale_inv", ()),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, FP8, "weight_scale", (-1, 1)),
    "ct-fp8-tensor": (compressed("float-quantized", strategy="tensor"), FP8, "weight_scale", (1,)),
    "ct-preset": (compressed("float-quantized") | {"config_groups": {"FP8": ["Linear"]}}, FP8, "weight_scale", (1,)),
    "ct-fp8-channel": (compressed("float-quantized"), FP8, "weight_scale", (-1, 1)),
    "ct-int8-tensor": (compressed("int-quantized", strategy="tensor"), torch.int8, "weight_scale", (1,)),
    "ct-int8-channel": (compressed("int-quantized"), torch.int8, "weight_scale", (-1, 1)),
}


@pytest.mark.parametrize("name", BY_ROW_OR_TENSOR)
def test_8_bits_with_a_scale_for_each_row_or_tensor_match_their_dequantized_reference(start, tmp_path, name):
    config, dtype, scale_name, scale_shape = BY_ROW_OR_TENSOR[name]
    quantized = save_model(tmp_path / "quantized", attention_bias=True)
    dequantized = shutil.copytree(quantized, tmp_path / "dequantized")
    stored, widened = {}, {}
    for key, weight in load(Path(quantized, "model.safetensors").read_bytes()).items():  # Not mapped, for Windows.
        if key.endswith("_proj.weight") and "1.self_attn.v" not in key:  # One module is left out, as "ignore" can.
            peak = weight.abs().amax(1, keepdim=True) if len(scale_shape) == 2 else weight.abs().max().view(scale_shape)
            scale = peak / (127 if dtype == torch.int8 else 448)
            data = (weight / scale).round().to(dtype) if dtype == torch.int8 else (weight / scale).to(dtype)
            module = key.removesuffix("weight")
            stored |= {key: data, module + scale_name: scale, module + "input_scale": torch.ones(1)}
            widened[key] = data.float() * scale
    with start(edit(quantized, lambda weights: weights | stored, **config)) as llm:
        results = llm.generate(prompts(3, 41), greedy(prompt_logprobs=1))
    assert_matches(edit(dequantized, lambda weights: weights | widened), results)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2-moe"])
def test_quantizing_while_loading_stays_close_and_saves_memory(start, tmp_path, family, dtype):
    def run(**options):
        with start(model, dtype=dtype, **options) as llm:
            (result,) = llm.generate(prompts(100), greedy(1, prompt_logprobs=0))
            scores = [next(iter(position.values())).logprob for position in result.prompt_logprobs[1:]]
            return torch.tensor(scores), weight_bytes(llm)

    model = save_model(tmp_path, family)
    full, full_bytes = run()
    for quantization, tolerance in [("int8", 0.1), ("fp8", 0.25)]:
        narrow, narrow_bytes = run(quantization=quantization)
        assert 0 < (full - narrow).abs().median() < tolerance
        assert narrow_bytes < 0.7 * full_bytes  # GPT-2's position table stays wide, and its tied head is a second copy.


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes.*awq"),
        ({"load_in_8bit": True}, "quant_method None"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version 'gemv'.*gemm"),
        ({"quant_method": "awq", "bits": 4, "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3.*4, 8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        (compressed("nvfp4-pack-quantized", num_bits=4), "nvfp4"),
        (compressed("pack-quantized", num_bits=2), "num_bits 2"),
        (compressed("float-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed("int-quantized") | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_a_scheme_that_cannot_be_read_is_refused_by_name_with_what_to_try(config, cause):
    with pytest.raises(InvalidArgument, match=f"{cause}.*quantization='int8'"):
        check_quantization(config)


def test_the_refusal_comes_before_any_weight_is_needed(start, tmp_path):
    place = edit(copy("awq", tmp_path), quant_method="bitsandbytes")
    Path(place, "model.safetensors").unlink()
    with pytest.raises(InvalidArgument, match="bitsandbytes"):
        start(place)


def test_a_method_that_is_named_must_be_the_checkpoints(start, tmp_path):
    with start(folder("awq"), quantization="awq_marlin") as llm:
        assert largest_error(llm, "awq") < 1e-3
    with pytest.raises(InvalidArgument, match="quantization is gptq, but the checkpoint is awq"):
        start(folder("awq"), quantization="gptq")
    config = copy("awq", tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"quantization_config": None}))
    with pytest.raises(InvalidArgument, match="quantization is awq, but the checkpoint is not quantized"):
        start(config.parent, quantization="awq")


def without(suffix):
    return lambda weights: {key: value for key, value in weights.items() if not key.endswith(suffix)}


def changed(key, change):
    return lambda weights: weights | {key: change(weights[key]).contiguous()}


@pytest.mark.parametrize(
    ("name", "weights", "scheme", "cause"),
    [
        ("awq", None, {"group_size": 32}, r"scales.*do not fit"),
        ("awq", None, {"quant_method": "gptq"}, r"qweight has shape"),
        ("awq", None, {"quant_method": "fp8"}, r"qweight is quantized by awq or gptq"),
        ("awq", changed(f"{DOWN}.qzeros", lambda zeros: zeros[:2]), {}, r"down_proj.scales.*zeros"),
        ("gptq", changed(f"{DOWN}.qzeros", lambda zeros: zeros[:, :8]), {}, r"down_proj.qzeros.*4 or 8 bits"),
        ("gptq", changed(f"{DOWN}.g_idx", lambda groups: groups + 1), {}, r"down_proj.g_idx names groups beyond"),
        ("gptq-act-order", without("down_proj.g_idx"), {}, r"down_proj.g_idx"),
        ("w4a16-asym", without("down_proj.weight_zero_point"), {}, r"down_proj.weight_zero_point"),
        ("fp8-block", None, {"weight_block_size": [64, 64]}, r"weight_scale_inv.*do not fit"),
        ("fp8-block", without("down_proj.weight_scale_inv"), {}, r"down_proj.weight_scale"),
    ],
)
def test_tensors_that_do_not_fit_their_config_are_named(start, tmp_path, name, weights, scheme, cause):
    with pytest.raises(InvalidArgument, match=cause):
        start(edit(copy(name, tmp_path), weights, **scheme))
