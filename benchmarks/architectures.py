"""Tries every causal architecture in the installed transformers as a tiny model. Each must be exact or refused.

Each has its default config with small sizes, which need not be the shape in which its checkpoints are published.
An engine that starts then gets new weights in each of the ways that a trainer has, and must follow or refuse each.

python -m benchmarks.architectures [MODEL_TYPE ...]
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from minidist import LLM, SamplingParams

VOCAB, MOST_PARAMETERS, TOLERANCE = 259, 30_000_000, 1e-3
LENGTHS = (3, 41, 70)  # Past every window, and in several chunks.
WAYS = ("start", "named_parameters", "folder", "state_dict", "adapter")
OUTCOMES = ("exact", "refused", "not built", "WRONG")
SMALL = {  # A value, and the names that configs have for it.
    VOCAB: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim",
    48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp d_inner dff",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank mamba_d_ssm mamba_chunk_size chunk_size",
    16: "head_dim v_head_dim kv_channels global_head_dim swa_head_dim hidden_size_per_layer_input",
    8: "sliding_window attention_chunk_size qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk "
    "mamba_d_state mamba_n_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k max_window_layers",
    1: "n_shared_experts n_group topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
    512: "max_position_embeddings n_positions",
}
SMALL_FIELDS = {name: value for value, names in SMALL.items() for name in names.split()}

SPECIAL_FIELDS: dict[str, dict[str, Any]] = {  # What some configs need, to be whole and consistent at this size.
    "bamba": {"attn_layer_indices": [2]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"ffn_hidden_size": 48, "hidden_size": 64, "moe_num_experts": 4},
    },
    # This one divides its learned scales by initializer_range, so that must be what `build` uses.
    "dory": {"initializer_range": 0.15, "n_input_layers": 1, "n_output_layers": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4, "window_size": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_head_dim": 8},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(config: Any) -> dict[str, Any]:
    """Small values for those fields that this config has, and for the configs inside it."""
    present = vars(config)
    fields: dict[str, Any] = {name: value for name, value in SMALL_FIELDS.items() if name in present}
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if present.get(name):  # Low, so that leaving it out would show.
            fields[name] = 3.0
    if "kv_lora_rank" in fields:  # Latent attention has a key for each head, and derives its head size.
        fields |= {"num_key_value_heads": 4, "head_dim": 8}
    if "is_decoder" in present:
        fields["is_decoder"] = True
    for name, inner in present.items():
        if isinstance(inner, transformers.PreTrainedConfig):
            fields[name] = shrink(inner) | {"model_type": inner.model_type}
    return fields


def build(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**shrink(kind()) | SPECIAL_FIELDS.get(model_type, {}))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


def randomize(model: Any) -> Any:
    """Every parameter is large, so that a mistake moves the numbers."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            parameter.data.normal_(float(parameter.ndim == 1 and name.endswith("weight")), 0.15)
    return model


@torch.inference_mode()
def logprobs(model: Any, token_ids: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def compare(llm: LLM, reference: Any) -> tuple[str, str]:
    prompts = [torch.randint(3, VOCAB, (length,)).tolist() for length in LENGTHS]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5, prompt_logprobs=5)
    differences = []
    for result in llm.generate(prompts, params, use_tqdm=False):
        (choice,) = result.outputs
        if choice.error:
            return "WRONG", choice.error
        expected = logprobs(reference, result.prompt_token_ids + choice.token_ids)
        for position, entries in enumerate([*result.prompt_logprobs[1:], *choice.logprobs]):
            differences += [entry.logprob - expected[position, token].item() for token, entry in entries.items()]
    largest = torch.tensor(differences).abs().max().item()
    return "exact" if largest < TOLERANCE else "WRONG", f"{largest:.1e}"


def trained(way: str, model: Any, folder: str) -> tuple[Any, Any]:
    """Changes the model. Returns it, and the update that should make an engine agree with it."""
    if way == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=linear_layers(model), r=2, lora_alpha=2))
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data.normal_(0, 0.15)
    else:
        randomize(model)
    if way in ("state_dict", "named_parameters"):
        return model, getattr(model, way)()
    model.save_pretrained(f"{folder}/{way}")
    return model.eval(), f"{folder}/{way}"


def linear_layers(model: Any) -> str:
    """A pattern for all, the head too. peft refuses a Mamba's out_proj, and takes an MLP's to mean the experts' too."""
    names = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    skipped = ["mixer.out_proj", "mamba.out_proj"]
    skipped += ["router.classifier"]  # LongCat only reads its weight, so no training reaches its adapter.
    if any(".experts." in name for name in model.state_dict()):
        skipped += ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate"]
    return "|".join(name for name in names if not name.endswith(tuple(skipped)))


def attempt(model_type: str, folder: str) -> Iterator[tuple[str, str]]:
    """The outcome and a remark, for the start and then for each way to update."""
    try:
        build(model_type).save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        assert logprobs(model, [5] * max(LENGTHS)).isfinite().all(), "its own forward pass is not finite"
    except Exception as error:
        yield "not built", f"{type(error).__name__}: {error}"
        return
    pools = {"block_size": 16, "num_device_blocks": 16, "swap_space": 0, "max_num_batched_tokens": 32}
    try:
        llm = LLM(folder, device="cpu", dtype="float32", generation_config="none", **pools)
    except ValueError as error:
        yield "refused", str(error)
        return
    with llm:
        yield compare(llm, model)
        for way in WAYS[1:]:
            try:
                model, weights = trained(way, model, folder)
            except Exception as error:
                yield "not built", f"{type(error).__name__}: {error}"
                continue
            try:
                llm.update_weights(weights)
            except ValueError as error:
                yield "refused", str(error)
            else:
                yield compare(llm, model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    outcomes = defaultdict(list)
    for model_type in arguments.model_types:
        results = []
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                results.extend(attempt(model_type, folder))
            except Exception as error:  # Neither an answer nor a refusal.
                results.append(("WRONG", f"{type(error).__name__}: {error}"))
        for way, (outcome, remark) in zip(WAYS, results, strict=False):
            outcomes[way, outcome].append(model_type)
            print(f"{model_type:28}{way:18}{outcome:11}{' '.join(remark.split())[:240]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for way in WAYS:
        print(f"{way}: " + ", ".join(f"{len(outcomes[way, outcome])} {outcome}" for outcome in OUTCOMES))
    return 1 if any(outcomes[way, "WRONG"] for way in WAYS) else 0


if __name__ == "__main__":
    sys.exit(main())
