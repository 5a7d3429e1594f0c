"""Tiny random checkpoints saved by transformers, and transformers as the reference for them."""

import copy
import json
import random
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from minidist import SamplingParams

VOCAB = 259  # 256 bytes and three special tokens. It divides by no TP size.
BOS, EOS, END_OF_TURN = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
OPT = {
    "hidden_size": 48,
    "ffn_dim": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "max_position_embeddings": 512,
}
SPECIAL = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}
PHI4 = {
    "tie_word_embeddings": True,
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.1, 1.5, 2.0],
        "long_factor": [2.0, 4.0, 8.0],
    },
}
GEMMA3 = LLAMA | {
    "head_dim": 16,
    "query_pre_attn_scalar": 200,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
QWEN3_5 = LLAMA | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 4},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
    },
}
QWEN3_5_MOE = {name: value for name, value in QWEN3_5.items() if name != "intermediate_size"} | MOE
QWEN3_5_MOE |= {"shared_expert_intermediate_size": 40}
QWEN3_VL = LLAMA | {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16}
GRANITE4 = LLAMA | GRANITE | MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 80}
GEMMA4 = LLAMA | {
    **{"head_dim": 8, "global_head_dim": 16, "sliding_window": 8, "num_hidden_layers": 4, "num_kv_shared_layers": 2},
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    **{"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 5.0},
}
THROUGH_TRANSFORMERS = {
    "lfm2": ("Lfm2", LLAMA | {"full_attn_idxs": [1]}),
    "granite4": ("GraniteMoeHybrid", GRANITE4 | {"layer_types": ["mamba", "attention", "mamba"]}),
    "granite4-attention": ("GraniteMoeHybrid", GRANITE4 | {"layer_types": ["attention"] * 3}),
    "nemotron-h": (
        "NemotronH",
        LLAMA
        | {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4, "head_dim": 8, "chunk_size": 16}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2},
    ),
    "gemma4": (
        "Gemma4",
        {
            "text_config": GEMMA4 | SPECIAL | {"pad_token_id": 0},
            "vision_config": VISION | {"num_key_value_heads": 1, "head_dim": 8},
        },
    ),
    "llava": ("Llava", {"text_config": LLAMA | SPECIAL, "vision_config": VISION | {"patch_size": 16}}),
}
FAMILIES = {
    "llama": ("Llama", LLAMA),
    "gpt2": ("GPT2", {"n_embd": 48, "n_layer": 3, "n_head": 3, "n_positions": 512}),
    "qwen2": ("Qwen2", LLAMA | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("Qwen3", LLAMA | {"head_dim": 16, "tie_word_embeddings": True}),
    "mistral": ("Mistral", LLAMA | {"sliding_window": 8}),
    "opt": ("OPT", OPT),
    "opt-350m": ("OPT", OPT | {"word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "mixtral": ("Mixtral", LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2-moe": ("Qwen2Moe", LLAMA | MOE | {"shared_expert_intermediate_size": 40, "mlp_only_layers": [1]}),
    "qwen3-moe": ("Qwen3Moe", LLAMA | MOE | {"norm_topk_prob": True}),
    "granite": ("Granite", LLAMA | GRANITE),
    "smollm3": ("SmolLM3", LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}),
    "phi3": ("Phi3", LLAMA | {"sliding_window": 8}),
    "phi4": ("Phi3", LLAMA | PHI4),
    "gemma3": ("Gemma3Text", GEMMA3),
    "qwen3.5": ("Qwen3_5Text", QWEN3_5),
    "qwen3.5-multimodal": (
        "Qwen3_5",
        {"text_config": QWEN3_5 | SPECIAL, "vision_config": QWEN_VISION, "tie_word_embeddings": True},
    ),
    "qwen3.5-moe": ("Qwen3_5Moe", {"text_config": QWEN3_5_MOE | SPECIAL, "vision_config": QWEN_VISION}),
    "qwen3-vl": ("Qwen3VL", {"text_config": QWEN3_VL | SPECIAL, "vision_config": QWEN_VISION}),
    "mistral3": ("Mistral3", {"text_config": LLAMA | SPECIAL | {"model_type": "mistral"}, "vision_config": VISION}),
    "gemma3-multimodal": (
        "Gemma3",
        {"text_config": GEMMA3 | SPECIAL, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
}


def auto_class(config):
    """A multimodal model is made, saved and loaded in its wrapper, as it is published."""
    is_wrapper = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def make_model(family="llama", seed=0, **overrides):
    """`family` is a key of FAMILIES, or the name of one of transformers' configs that takes Llama's fields.

    Every parameter is random, norms and biases too, or a wrong RoPE or a dropped bias would still pass.
    Recurrent states decay slowly, so that a stale one shows.
    """
    name, settings = (FAMILIES | THROUGH_TRANSFORMERS).get(family) or (family, LLAMA)
    config = getattr(transformers, name + "Config")(**copy.deepcopy(settings | SPECIAL | overrides))
    model = auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        parameter.data.normal_(-2.0 if key.endswith("A_log") else float(is_gain), 0.2, generator=generator)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    return model.eval()


def save_model(folder, family="llama", template=TEMPLATE, seed=0, saving=None, **overrides):
    make_model(family, seed, **overrides).save_pretrained(folder, **saving or {})
    byte_tokenizer(template).save_pretrained(folder)
    return str(folder)


def edit_json(file, **changes):
    """A value of ... removes the key."""
    content = json.loads(Path(file).read_bytes()) | changes
    Path(file).write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def edit_config(folder, **changes):
    edit_json(Path(folder, "config.json"), **changes)


def edit_weights(folder, change, name="model.safetensors"):
    file = Path(folder, name)
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}  # Windows replaces no mapped file.
    save_file({key: tensor.clone() for key, tensor in change(tensors).items()}, file, {"format": "pt"})


def byte_tokenizer(template=TEMPLATE):
    """Token n is byte n, and plain prompts get a BOS."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE({character: byte for byte, character in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<eot>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(256) for _ in range(length)] for length in lengths]


def greedy(max_tokens=8, **more):
    return SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 2} | more)


def seeded(max_tokens=12, **more):
    settings = {"seed": 7, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.1, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **settings | more)


def tokens(results):
    return [choice.token_ids for result in results for choice in result.outputs]


@cache
def reference(model, dtype="float32"):
    return auto_class(transformers.AutoConfig.from_pretrained(model)).from_pretrained(model, dtype=dtype).eval()


@torch.no_grad()
def reference_logprobs(model, token_ids, dtype="float32"):
    loaded = model if isinstance(model, torch.nn.Module) else reference(model, dtype)
    return loaded(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)


def assert_matches(model, results, tolerance=1e-3, params=None):
    """Each token is the reference's greedy one, and every log-probability that was returned is the reference's.

    `model` is a folder, a hub name or a loaded model. Give `params` if they asked for the prompt's log-probabilities.
    """
    assert results
    for result in results:
        if params and params.prompt_logprobs is not None:
            assert result.prompt_logprobs is not None
        if result.prompt_logprobs is not None:
            assert len(result.prompt_logprobs) == len(result.prompt_token_ids) and all(result.prompt_logprobs[1:])
        for choice in result.outputs:
            assert choice.finish_reason in ("length", "stop"), choice.error
            ids, start = result.prompt_token_ids + choice.token_ids, len(result.prompt_token_ids)
            expected = reference_logprobs(model, ids)
            assert len(choice.logprobs) == len(choice.token_ids) and all(choice.logprobs)
            for position, returned in enumerate([*(result.prompt_logprobs or [None] * start), *choice.logprobs]):
                for token, entry in (returned or {}).items():
                    assert abs(entry.logprob - expected[position - 1, token]) < tolerance, (position, token)
                assert returned is None or ids[position] in returned
                if position >= start:
                    assert expected[position - 1].max() - expected[position - 1, ids[position]] < tolerance


def generate_and_compare(llm, model, lengths=(3, 41, 70), tolerance=1e-3):
    """Prompts longer than the tiny models' windows, with their own log-probabilities."""
    params = greedy(prompt_logprobs=1)
    results = llm.generate(prompts(*lengths), params, use_tqdm=False)
    assert_matches(model, results, tolerance, params)
    return results


def assert_idle(stats):
    assert (stats.running, stats.waiting, stats.swapped, stats.device_blocks_used, stats.cpu_blocks_used) == (0,) * 5
    assert not stats.states_used
