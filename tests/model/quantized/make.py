"""Writes the checkpoints beside this file, each with its format's own tool. It imports nothing of minidist.

A reference.json holds transformers' log-probabilities, in fp32, for the weights as that tool dequantizes them.
In an environment of its own: pip install compressed-tensors auto-round, and auto-gptq with --no-deps.
The files here are from compressed-tensors 0.21.0, auto-round 0.16.1, auto-gptq 0.7.1 and transformers 5.27.

    python make.py [NAME ...]
"""

import importlib.util
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

VOCAB = 40
PROMPT = torch.randint(VOCAB, (1, 48), generator=torch.Generator().manual_seed(0))


# The top level of auto_gptq needs an old transformers, so it is skipped. Its quantizer waits for a GPU.
sys.modules["auto_gptq"] = importlib.util.module_from_spec(importlib.util.find_spec("auto_gptq"))
torch.cuda.synchronize = lambda: None


def tiny_model(**changes):
    """At TP 2, the MLP is cut inside a group or a block."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(
        vocab_size=VOCAB, num_hidden_layers=1, tie_word_embeddings=True, **sizes | changes
    )
    config.architectures = ["Qwen2ForCausalLM"]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.1)
        if "proj.weight" in name:  # Every group gets a scale of its own.
            parameter.data *= torch.rand(len(parameter), 1) + torch.rand(parameter.shape[1] // 32).repeat_interleave(32)
    return model.eval()


def matrices(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def gptq_layer(*sizes, bias):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    return QuantLinear(*sizes, bias)


def auto_round(model, folder, form, **scheme):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    shapes = {name: module.weight.shape for name, module in matrices(model).items()}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    with tempfile.TemporaryDirectory() as scratch:
        AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **scheme).quantize_and_save(scratch, format=form)
        for name in ("config.json", "model.safetensors"):
            shutil.copy(next(Path(scratch).rglob(name)), folder)
    stored = load_file(folder / "model.safetensors")

    def dequantized(name):
        parts = {part: stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")}
        if form == "auto_awq":
            return dequantize_gemm(
                parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, scheme["group_size"]
            ).T
        outputs, inputs = shapes[name]
        layer = gptq_layer(scheme["bits"], scheme["group_size"], inputs, outputs, bias=False).float()
        layer.load_state_dict(parts | {"g_idx": stored[f"{name}.g_idx"]})
        return layer(torch.eye(inputs)).T

    return {name: dequantized(name) for name in shapes}


def auto_gptq(model, folder):
    """With act-order."""
    from auto_gptq.quantization import GPTQ

    solvers = {name: GPTQ(module) for name, module in matrices(model).items()}
    for solver in solvers.values():
        solver.quantizer.configure(4, perchannel=True, sym=False)
        solver.layer.register_forward_hook(lambda _, inputs, output, to=solver: to.add_batch(inputs[0], output))
    model(torch.randint(VOCAB, (1, 512)))
    weights = {}
    for name, solver in solvers.items():
        layer = gptq_layer(4, 64, solver.columns, solver.rows, bias=True)  # Zeros if there is none, as it saves them.
        layer.pack(solver.layer, *solver.fasterquant(group_size=64, actorder=True))
        model.set_submodule(name, layer)
        weights[name] = (layer.float()(torch.eye(solver.columns)) - layer.bias).T
    model.config.quantization_config = transformers.GPTQConfig(4, group_size=64, desc_act=True, sym=False).to_dict()
    model.half().save_pretrained(folder)
    return weights


def compressed_tensors(model, folder, preset, **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in matrices(model).values():
        rows, columns = scheme.weights.block_structure or (1, scheme.weights.group_size or module.in_features)
        pool = partial(torch.nn.functional.max_pool2d, kernel_size=(rows, columns), ceil_mode=True)
        weight = module.weight[None].float()
        scale, zero = calculate_qparams(-pool(-weight)[0], pool(weight)[0], scheme.weights)
        module.weight_scale.copy_(scale)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for module in matrices(model).values():
        module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)
    return {name: module.weight for name, module in matrices(model).items()}


def block_fp8(model, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(128, 128))
    model.config.quantization_config = config.to_dict()
    model.config.save_pretrained(folder)
    stored = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    stored |= quantizer.convert({f"{name}.weight": module.weight for name, module in matrices(model).items()})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)  # A CPU dequantizes it.
    return {name: module.weight for name, module in matrices(loaded).items()}


CHECKPOINTS = {  # The writer, and how the model differs.
    "awq": (partial(auto_round, form="auto_awq", bits=4, group_size=64, sym=False), {}),
    "gptq": (partial(auto_round, form="auto_gptq", bits=4, group_size=128, sym=True), {}),
    "gptq-8bit": (partial(auto_round, form="auto_gptq", bits=8, group_size=64, sym=True), {}),
    "gptq-act-order": (auto_gptq, {}),
    "w4a16": (partial(compressed_tensors, preset="W4A16", group_size=64), {}),
    "w4a16-asym": (partial(compressed_tensors, preset="W4A16_ASYM", group_size=64), {}),
    "w8a16": (partial(compressed_tensors, preset="W8A16", group_size=64), {}),
    "fp8-block": (block_fp8, {"intermediate_size": 384, "head_dim": 64}),
    "fp8-block-compressed": (partial(compressed_tensors, preset="FP8_BLOCK"), {}),
}


def write(name):
    writer, changes = CHECKPOINTS[name]
    folder = Path(__file__).with_name(name)
    folder.mkdir(exist_ok=True)
    weights = writer(tiny_model(**changes), folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    reference = tiny_model(**changes).float()
    for key, module in matrices(reference).items():
        module.weight.copy_(weights[key])
    logprobs = reference(PROMPT).logits[0, :-1].log_softmax(-1).gather(1, PROMPT[0, 1:, None]).flatten()
    expected = {"prompt": PROMPT[0].tolist(), "logprobs": [round(value, 6) for value in logprobs.tolist()]}
    (folder / "reference.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CHECKPOINTS:
        write(name)
