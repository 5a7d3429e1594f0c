"""Adapters written by peft, against its own forward pass."""

import shutil

import peft
import pytest
import torch
import transformers

from minidist import SamplingParams
from minidist.common.options import EngineOptions
from minidist.model.loading.files import find_model
from tests.model.ranks import load_ranks
from tests.tiny import BOS, END_OF_TURN, edit_config, edit_json, generate_and_compare, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice on tied weights.
ALL = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
TIED = {"tie_word_embeddings": True}


def save_adapter(base, folder, config, seed=0, **saving):
    """Returns the model as it was trained."""
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32"), config)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator) * 0.1
    model.save_pretrained(folder, **saving)
    return model.eval()


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)


@pytest.mark.parametrize("model_impl", ["minidist", "transformers"])
@pytest.mark.parametrize(
    ("family", "base_settings", "settings"),
    [
        ("llama", {}, ALL | {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp.*": 20}}),
        ("llama", {}, ENDS),
        ("llama", TIED, ENDS),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("gpt2", {}, {"target_modules": ["lm_head", "c_fc"]}),
        ("qwen3.5", {}, ALL),
        ("llama", TIED, {"modules_to_save": ["lm_head", "norm"], "layers_to_transform": [1]}),
        ("qwen2", {}, {"bias": "all"}),
        ("gpt2", {}, ALL),
        ("phi3", {}, ALL),
        ("gemma3-multimodal", {}, {"target_modules": ["q_proj", "down_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_gives_what_peft_gives(start, tmp_path, family, base_settings, settings, model_impl):
    base = save_model(tmp_path / "base", family, **base_settings)
    trained = save_adapter(base, tmp_path / "adapter", lora(**settings))
    with start(tmp_path / "adapter", model_impl=model_impl) as llm:
        generate_and_compare(llm, trained, lengths=[20])


def test_an_adapter_in_a_pickle_takes_the_tokenizer_and_the_stop_tokens_of_its_base(start, model, tmp_path):
    trained = save_adapter(model, tmp_path, lora(), safe_serialization=False)
    with start(tmp_path) as llm:
        generate_and_compare(llm, trained, lengths=[20])
        (result,) = llm.generate("ab", SamplingParams(logit_bias={END_OF_TURN: 100}))
    assert (result.prompt_token_ids, result.outputs[0].finish_reason) == ([BOS, *b"ab"], "stop")


@pytest.mark.processes
def test_an_adapter_is_merged_into_each_slice_of_a_split(start, tmp_path):
    base = save_model(tmp_path / "base", "phi3", **TIED)
    modules = ["embed_tokens", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    trained = save_adapter(base, tmp_path / "adapter", lora(target_modules=modules))
    with start(tmp_path / "adapter", prefill="tp=2", decode="pp=2") as llm:
        generate_and_compare(llm, trained)


def test_another_adapter_or_scale_changes_the_digest_and_the_fingerprint(model, tmp_path):
    seen = []
    for seed, alpha in [(0, 6), (1, 6), (0, 7)]:
        save_adapter(model, tmp_path, lora(lora_alpha=alpha), seed)
        seen.append((next(load_ranks(tmp_path)).digest, find_model(str(tmp_path), EngineOptions()).fingerprint()))
    assert [len(set(values)) for values in zip(*seen, strict=True)] == [3, 3]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora(use_dora=True), "use_dora"),
        (lora(init_lora_weights="pissa"), "init_lora_weights = 'pissa'"),
        (lora(lora_bias=True), "lora_bias"),
        (lora(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_of_another_kind_is_refused_before_its_weights_are_needed(start, model, tmp_path, config, message):
    config.base_model_name_or_path = model
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{message}.*merge_and_unload"):
        start(tmp_path)


@pytest.mark.parametrize("model_impl", ["minidist", "transformers"])
@pytest.mark.parametrize("other", [{"hidden_size": 36}, {"num_hidden_layers": 2}, {"family": "gpt2"}], ids=str)
def test_an_adapter_for_another_base_is_refused(start, model, tmp_path, other, model_impl):
    save_adapter(model, tmp_path, lora())
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=save_model(tmp_path / "other", **other))
    with pytest.raises(ValueError, match=r"lora_A.*another base model"):
        start(tmp_path, model_impl=model_impl)


def test_an_adapter_on_quantized_weights_is_refused(start, tmp_path):
    base = save_model(tmp_path / "base")
    save_adapter(base, tmp_path, lora())
    edit_config(base, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match="cannot be merged into quantized weights"):
        start(tmp_path)


def test_a_relative_base_is_the_one_above_the_adapter_wherever_the_engine_starts(start, model, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "project/base")
    save_model(tmp_path / "elsewhere/base", seed=1)
    monkeypatch.chdir(tmp_path / "project")
    adapter = tmp_path / "project/runs/adapter"
    trained = save_adapter("base", adapter, lora())
    monkeypatch.chdir(tmp_path)
    with start(adapter) as llm:
        generate_and_compare(llm, trained, lengths=[9])
    monkeypatch.chdir(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match=r"elsewhere[/\\]base or .*project[/\\]base"):
        start(adapter)
    with pytest.raises(ValueError, match=r"could be .*elsewhere[/\\]base.*whole path"):
        start(shutil.copytree(adapter, tmp_path / "moved"))


def test_weights_that_lie_beside_an_adapter_are_refused_by_name(start, model, tmp_path):
    save_adapter(model, tmp_path, lora())
    (tmp_path / "non_lora_trainables.bin").touch()
    with pytest.raises(ValueError, match="non_lora_trainables"):
        start(tmp_path)
