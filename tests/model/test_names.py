"""A tensor has one name, however it arrives. So each one that is given is the one that is used, or it is refused."""

import json
import shutil
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tests import quantized
from tests.model.test_lora import ALL, ENDS, TIED, lora, save_adapter
from tests.tiny import assert_matches, edit_config, edit_weights, greedy, make_model, prompts, save_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")  # On tied heads and old keys.
either_decoder = pytest.mark.parametrize(
    "model_impl", ["minidist", pytest.param("transformers", marks=pytest.mark.slow)]
)
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"


def assert_runs(llm, model):
    assert_matches(model, llm.generate(prompts(12), greedy(2, prompt_logprobs=1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model_impl"),
    [("nemotron-h", "auto"), ("GPTNeoX", "auto"), ("llava", "auto"), ("mixtral", "transformers"), ("mixtral", "auto")],
)
def test_a_tensor_with_another_name_in_its_file_follows_every_kind_of_update(start, tmp_path, family, model_impl):
    with start(save_model(tmp_path / "old", family), model_impl=model_impl) as llm:
        new = make_model(family, seed=1)
        llm.update_weights(new.state_dict())
        assert_runs(llm, new)
        llm.update_weights(folder := save_model(tmp_path / "new", family, seed=2))
        assert_runs(llm, folder)
        new = make_model(family, seed=3)
        llm.update_weights(new.named_parameters())
        assert_runs(llm, new)


@either_decoder
def test_partial_updates_may_mix_the_two_spellings(start, tmp_path, model_impl):
    new, at = make_model("mixtral", seed=1), "model.layers.0.block_sparse_moe."
    with start(save_model(tmp_path, "mixtral"), model_impl=model_impl) as llm:
        llm.update_weights(new.state_dict())
        router, experts = new.model.layers[0].mlp.gate.weight.data, new.model.layers[0].mlp.experts.down_proj.data
        llm.update_weights({at + "gate.weight": router.neg_()})
        llm.update_weights({f"{at}experts.{i}.w2.weight": expert for i, expert in enumerate(experts.neg_())})
        assert_runs(llm, new)
        if model_impl == "transformers":
            with pytest.raises(ValueError, match=r"Give them all, or give model.layers.0.mlp.experts.gate_up_proj"):
                llm.update_weights({at + "experts.1.w1.weight": torch.zeros(80, 48)})


@either_decoder
def test_two_names_for_one_tensor_are_refused_if_their_values_differ(start, model, model_impl):
    with start(model_impl=model_impl) as llm, pytest.raises(ValueError, match="two names for one tensor"):
        llm.update_weights({NORM: torch.ones(48), "norm.weight": torch.zeros(48)})


@either_decoder
def test_the_names_of_a_wrapped_trainer_are_the_models_own(start, model_impl):
    compiled = partial(torch.compile, backend="eager")

    def compiled_by_layer(model):
        model.model.layers = nn.ModuleList(map(compiled, model.model.layers))
        return model

    def in_parallel(model):
        return nn.ModuleDict({"module": model})  # As DistributedDataParallel holds it, without the process group.

    wrappers = [compiled, in_parallel, compiled_by_layer, lambda model: compiled(in_parallel(model))]
    with start(model_impl=model_impl) as llm:
        for seed, wrap in enumerate(wrappers, 1):
            llm.update_weights(wrap(make_model(seed=seed)).state_dict())
            assert_runs(llm, make_model(seed=seed))


@either_decoder
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_tied_head_follows_the_embedding_though_the_file_holds_an_equal_one(start, tmp_path, model_impl, dtype):
    make_model(**TIED).bfloat16().save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda weights: weights | {HEAD: weights[EMBEDDING].to(dtype)})
    with start(tmp_path, model_impl=model_impl) as llm:
        llm.update_weights((new := make_model(seed=1, **TIED)).named_parameters())
        assert_runs(llm, new)


@either_decoder
def test_once_a_tied_head_has_parted_from_the_embedding_an_update_must_give_both(start, tmp_path, model_impl):
    edit_weights(save_model(tmp_path, **TIED), lambda weights: weights | {HEAD: weights[EMBEDDING].flip(0)})
    with start(tmp_path, model_impl=model_impl) as llm:
        with pytest.raises(ValueError, match=r"ties lm_head.*Give both"):
            llm.update_weights(make_model(seed=1, **TIED).named_parameters())
        llm.update_weights((apart := make_model(seed=2)).state_dict())
        assert_runs(llm, apart)
        llm.update_weights((tied := make_model(seed=3, **TIED)).state_dict())
        assert_runs(llm, tied)


@pytest.mark.parametrize("name", ["fp8-block", "gptq-8bit", "awq", "w4a16-asym"])
def test_a_quantized_checkpoint_over_dummy_weights_gives_the_numbers_of_an_ordinary_start(start, name):
    with start(quantized.folder(name), load_format="dummy") as llm:
        llm.update_weights(quantized.folder(name))
        assert quantized.largest_error(llm, name) < 1e-3


@pytest.mark.parametrize("nested", [False, True])
def test_compressed_tensors_older_key_is_read(start, tmp_path, nested):
    shutil.copytree(quantized.folder("w4a16"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"]
    edit_config(
        tmp_path, quantization_config=..., compression_config={"quantization_config": config} if nested else config
    )
    with start(tmp_path) as llm:
        assert quantized.largest_error(llm, "w4a16") < 1e-3
    edit_config(tmp_path, compression_config=...)
    with pytest.raises(ValueError, match=r"config\.json does not say how\. Add its quantization_config"):
        start(tmp_path)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("family", "outer"),
    [
        ("qwen3.5-multimodal", {"rope_scaling": YARN, "max_position_embeddings": 512}),
        ("qwen3-vl", {"rope_theta": 7.0, "rms_norm_eps": 0.5, "hidden_size": 8}),
        ("mistral3", {"sliding_window": 2, "partial_rotary_factor": 0.5, "hidden_act": "relu"}),
        ("gemma3-multimodal", {"query_pre_attn_scalar": 1, "final_logit_softcapping": 1.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_beside_text_config_mean_what_they_mean_to_transformers(start, tmp_path, family, outer):
    edit_config(folder := save_model(tmp_path, family), **outer)
    with start(folder) as llm:
        assert_runs(llm, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "modules", "older"),
    [
        ("nemotron-h", ["q_proj", "up_proj", "in_proj", "embeddings"], (".model.model.", ".model.backbone.")),
        ("GPTNeoX", ["query_key_value", "dense"], (".gpt_neox.", "._orig_mod.gpt_neox.")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_is_merged_under_either_of_a_tensors_names(start, tmp_path, family, modules, older):
    trained = save_adapter(save_model(tmp_path / "base", family), tmp_path / "adapter", lora(target_modules=modules))
    with start(tmp_path / "adapter") as llm:
        assert_runs(llm, trained)
        edit_weights(
            tmp_path / "adapter",
            lambda weights: {key.replace(*older): tensor for key, tensor in weights.items()},
            "adapter_model.safetensors",
        )
        llm.update_weights(tmp_path / "adapter")
        assert_runs(llm, trained)


@either_decoder
def test_an_adapter_takes_the_place_of_an_earlier_one_over_the_weights_without_it(start, tmp_path, model_impl):
    base, adapter = save_model(tmp_path / "base", **TIED), tmp_path / "adapter"
    save_adapter(base, tmp_path / "first", lora(**ALL, modules_to_save=["lm_head", "norm"]))
    with start(tmp_path / "first", model_impl=model_impl) as llm:
        for seed, settings in enumerate([ENDS, {"target_modules": ["up_proj"]}]):
            trained = save_adapter(base, adapter, lora(**settings), seed)
            llm.update_weights(adapter)
            assert_runs(llm, trained)
        llm.update_weights(newer := save_model(tmp_path / "newer", seed=1, **TIED))
        assert_runs(llm, newer)
        trained = save_adapter(newer, adapter, lora(**ALL))
        llm.update_weights(adapter)
        assert_runs(llm, trained)


def test_an_adapter_over_new_weights_is_rounded_as_at_a_start(start, model, tmp_path):
    save_adapter(model, tmp_path, lora(**ALL))
    with start(quantization="int8") as llm, start(tmp_path, quantization="int8") as fresh:
        llm.update_weights(tmp_path)
        assert tokens(llm.generate(prompts(9), greedy())) == tokens(fresh.generate(prompts(9), greedy()))


@either_decoder
def test_small_steps_from_a_16_bit_checkpoint_are_followed_in_float32(start, tmp_path, model_impl):
    """Each weight moves by under a millionth of the largest, but all in the direction that matters."""
    make_model().bfloat16().save_pretrained(tmp_path)
    trainer, (ids,) = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), prompts(40)
    before = trainer(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(39), ids[1:]].sum()
    before.backward()
    torch.optim.Adam(trainer.parameters(), lr=5e-7).step()
    moved = trainer(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(39), ids[1:]].sum() - before
    with start(tmp_path, model_impl=model_impl) as llm:
        llm.update_weights(trainer.state_dict())
        (result,) = llm.generate([ids], greedy(1, prompt_logprobs=0))
    after = sum(entries[token].logprob for token, entries in zip(ids[1:], result.prompt_logprobs[1:], strict=True))
    assert after - before.item() == pytest.approx(moved.item(), rel=0.02)
