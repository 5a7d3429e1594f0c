"""A checkpoint means what it means to transformers, however it was saved. What we cannot match is refused."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minidist import EngineError, WeightNames, register_architecture
from minidist.common.options import EngineOptions
from minidist.common.plugins import ARCHITECTURES
from minidist.model.loading.checkpoint import checksum
from minidist.model.loading.files import find_model
from tests.model.ranks import load_ranks
from tests.tiny import edit_config, edit_json, edit_weights, generate_and_compare, greedy, make_model, prompts

HEAD, EMBEDDING, UP = "lm_head.weight", "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def state(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def one_file(model, folder):
    model.save_pretrained(folder)


def shards(model, folder):
    model.save_pretrained(folder, max_shard_size="60KB")


def in_bfloat16(model, folder):
    model.bfloat16().save_pretrained(folder)


def in_mixed_types(model, folder):
    types = [torch.float16, torch.float64, torch.bfloat16]
    model.save_pretrained(folder)
    edit_weights(folder, lambda weights: {key: weights[key].to(types[i % 3]) for i, key in enumerate(weights)})


def every_tensor_by_safetensors(model, folder):
    model.config.save_pretrained(folder)
    save_file(state(model), folder / "model.safetensors")


def without_the_prefix(model, folder):
    model.save_pretrained(folder)
    edit_weights(folder, lambda weights: {key.removeprefix("model."): tensor for key, tensor in weights.items()})


def with_old_buffers(model, folder):
    model.save_pretrained(folder)
    edit_weights(folder, lambda weights: weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})


def under_a_name_from_the_config(model, folder):
    model.config.save_pretrained(folder)
    save_file(state(model), folder / "final.safetensors")
    edit_config(folder, transformers_weights="final.safetensors")


def with_a_tensor_left_out_of_the_index(model, folder):
    shards(model, folder)
    weight_map = json.loads((folder / INDEX).read_bytes())["weight_map"]
    edit_json(folder / INDEX, weight_map={key: file for key, file in weight_map.items() if key != UP})


def pickled(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def pickled_in_the_old_format(model, folder):
    model.config.save_pretrained(folder)
    torch.save(dict(model.named_parameters()), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def pickled_in_shards(model, folder):
    model.config.save_pretrained(folder)
    weight_map = {key: f"pytorch_model-{i % 2}.bin" for i, key in enumerate(model.state_dict())}
    for name in set(weight_map.values()):
        torch.save({key: tensor for key, tensor in state(model).items() if weight_map[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def with_a_head_of_its_own(model, folder):
    model.save_pretrained(folder)
    edit_weights(folder, lambda weights: weights | {HEAD: weights[EMBEDDING].flip(0)})


def with_only_the_head(model, folder):
    model.save_pretrained(folder)
    edit_weights(folder, lambda weights: {HEAD if key == EMBEDDING else key: t for key, t in weights.items()})


def by_auto_model(model, folder):
    model.model.save_pretrained(folder)


LAYOUTS = [one_file, shards, pickled, pickled_in_shards, under_a_name_from_the_config]
WAYS = [*LAYOUTS, in_bfloat16, in_mixed_types, every_tensor_by_safetensors, without_the_prefix, with_old_buffers]
WAYS += [with_a_tensor_left_out_of_the_index, pickled_in_the_old_format]
TIED_WAYS = [one_file, shards, pickled, every_tensor_by_safetensors, with_a_head_of_its_own, with_only_the_head]
TIED_WAYS += [by_auto_model]


def compare(start, folder, reference=None, **options):
    reference = reference or transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    with start(folder, **options) as llm:
        generate_and_compare(llm, reference, lengths=[9])


@pytest.mark.parametrize(("save", "tied"), [*((way, False) for way in WAYS), *((way, True) for way in TIED_WAYS)])
def test_every_way_to_save_a_model_gives_the_numbers_of_from_pretrained(start, tmp_path, save, tied):
    save(make_model(tie_word_embeddings=tied), tmp_path)
    compare(start, tmp_path)
    assert len(list(load_ranks(tmp_path, tp=2, pp=2))) == 4  # The accounts hold on every rank too.


@pytest.mark.parametrize("later", LAYOUTS)
@pytest.mark.parametrize("earlier", LAYOUTS)
def test_a_save_over_an_earlier_one_gives_the_numbers_of_from_pretrained(start, tmp_path, earlier, later):
    earlier(make_model(seed=1), tmp_path)
    later(make_model(seed=2), tmp_path)
    compare(start, tmp_path)


@pytest.mark.parametrize("stale_shard", [0, -1])
def test_the_index_decides_between_two_copies_of_a_tensor(start, tmp_path, stale_shard):
    model, name = make_model(), "model.layers.1.mlp.up_proj.weight"
    shards(model, tmp_path)
    file = sorted(tmp_path.glob("model-*.safetensors"))[stale_shard]
    assert name not in load_file(file)
    edit_weights(tmp_path, lambda weights: weights | {name: torch.zeros(80, 48)}, file.name)
    compare(start, tmp_path, model)


def test_a_head_that_equals_the_embedding_shares_its_memory(tmp_path, monkeypatch):
    def weight_bytes(save):
        save(make_model(tie_word_embeddings=True), tmp_path)
        return next(load_ranks(tmp_path)).weight_bytes

    monkeypatch.setenv("MINIDIST_PLAIN_OPS", "1")
    assert weight_bytes(one_file) == weight_bytes(every_tensor_by_safetensors) < weight_bytes(with_a_head_of_its_own)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 3)])
@pytest.mark.parametrize(
    "extra",
    [
        "model.layers.1.self_attn.o_proj.bias",
        "model.layers.2.self_attn.sinks",
        "model.layers.10.mlp.up_proj.weight",
        "model.embed_tokens.scale",
        "model.norm.bias",
        "lm_head.bias",
        "model.gate.weight",
    ],
)
def test_a_tensor_that_no_rank_reads_is_named(tmp_path, extra, tp, pp):
    one_file(make_model(), tmp_path)
    edit_weights(tmp_path, lambda weights: weights | {extra: torch.ones(48)})
    with pytest.raises(ValueError, match=f"never reads: {extra}"):
        list(load_ranks(tmp_path, tp, pp))


@pytest.fixture
def as_llama():
    """Registers an architecture for one test."""
    before = dict(ARCHITECTURES)
    yield lambda name, **changes: register_architecture(
        name, lambda config, spec: replace(spec, **changes), like="LlamaForCausalLM"
    )
    ARCHITECTURES.clear()
    ARCHITECTURES.update(before)


def test_a_plugin_can_adjust_one_of_our_own_architectures(start, model, as_llama):
    as_llama("LlamaForCausalLM", max_positions=100)
    with start(model) as llm:
        assert llm.max_model_len == 100


def test_gemma_2_described_as_a_llama_is_refused_with_its_unread_norms(start, tmp_path, as_llama):
    one_file(make_model("Gemma2", head_dim=8), tmp_path)
    as_llama("Gemma2ForCausalLM")
    with pytest.raises(ValueError, match=r"post_feedforward_layernorm.*pre_feedforward_layernorm"):
        start(tmp_path)


def test_a_plugin_that_leaves_out_a_multiplier_is_refused_with_its_name(start, tmp_path, as_llama):
    one_file(make_model("granite"), tmp_path)
    as_llama("GraniteForCausalLM", embedding_scale=3.0, attention_scale=0.1, logit_scale=0.5)
    with pytest.raises(ValueError, match=r"residual_multiplier = 0\.4"):
        start(tmp_path)


def test_a_tensor_that_a_plugin_names_wrongly_comes_with_the_nearest_that_exists(start, tmp_path, as_llama):
    one_file(make_model(), tmp_path)
    edit_config(tmp_path, architectures=["NewForCausalLM"])
    as_llama("NewForCausalLM", names=WeightNames(attention_out="self_attn.out_proj"))
    with pytest.raises(ValueError, match=r"layers.0.self_attn.out_proj.weight.*nearest.*layers.0.self_attn.o_proj"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gemma3", {"final_logit_softcapping": 3.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
    ],
    ids=str,
)
def test_a_field_that_changes_the_arithmetic_and_is_not_applied_is_refused_by_name(start, tmp_path, family, changes):
    make_model(family).config.save_pretrained(tmp_path)  # No weights are needed to refuse it.
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=next(iter(changes))):
        start(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite", {"architectures": ["LlamaForCausalLM"]}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("llama", {"sliding_window": 4}),
        ("llama", {"architectures": ...}),
    ],
    ids=str,
)
def test_an_edited_config_means_what_it_means_to_transformers(start, tmp_path, family, changes):
    one_file(make_model(family), tmp_path)
    edit_config(tmp_path, **changes)
    compare(start, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3", {}), ("qwen3", {"architectures": ["Qwen3ForCausalLM"]}), ("Olmo2", {})], ids=str
)
def test_a_model_saved_without_a_head_embeds_and_refuses_to_generate(start, tmp_path, family, changes):
    body = make_model(family, tie_word_embeddings=False).model
    body.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    (prompt,) = prompts(12)
    expected = torch.nn.functional.normalize(body(torch.tensor([prompt])).last_hidden_state[0, -1], dim=0)
    with start(tmp_path) as llm:
        assert torch.allclose(torch.tensor(llm.embed([prompt])[0]), expected, atol=1e-4)
        for params in (greedy(), greedy(0, prompt_logprobs=1)):
            with pytest.raises(ValueError, match="head"):
                llm.generate([prompt], params)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("model_impl", ["minidist", "transformers"])
def test_a_pickle_of_anything_but_tensors_is_refused_and_never_run(start, tmp_path, model_impl):
    model = make_model()
    model.config.save_pretrained(tmp_path)
    for content in (state(model) | {"extra": MakesAFolder(tmp_path / "ran")}, {"model": state(model), "epoch": 3}):
        torch.save(content, tmp_path / "pytorch_model.bin")
        with pytest.raises(ValueError, match=r"pytorch_model\.bin holds something other than named tensors"):
            start(tmp_path, model_impl=model_impl)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("save", "name"), [(one_file, "model.safetensors"), (pickled, "pytorch_model.bin"), (shards, "model-00002-*")]
)
def test_a_truncated_or_missing_file_is_named(start, tmp_path, save, name):
    save(make_model(), tmp_path)
    (file,) = tmp_path.glob(name)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        start(tmp_path)
    file.unlink()
    with pytest.raises(ValueError, match=f"has no .*{file.name}"):
        start(tmp_path)
    with start(tmp_path, load_format="dummy") as llm:
        assert len(llm.generate(prompts(3), greedy())[0].outputs[0].token_ids) == 8


def test_an_index_cannot_name_a_file_outside_its_folder(start, tmp_path):
    shards(make_model(), tmp_path)
    edit_json(tmp_path / INDEX, weight_map={UP: "../other.safetensors"})
    with pytest.raises(ValueError, match="not a file in the model's folder"):
        start(tmp_path)


def test_gguf_is_refused_with_what_to_use_instead(start, tmp_path):
    Path(tmp_path, "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(ValueError, match="GGUF is not supported: use the model that it was converted from"):
            start(model)


def test_the_digest_and_the_fingerprint_follow_the_weights(tmp_path):
    def identity(seed, save):
        folder = tmp_path / f"{seed}{save.__name__}"
        save(make_model(seed=seed), folder)
        return next(load_ranks(folder)).digest, find_model(str(folder), EngineOptions()).fingerprint()[1]

    first, other, resaved = identity(0, pickled), identity(1, pickled), identity(0, shards)
    assert first[0] == resaved[0] != other[0]
    assert first[1] != other[1]


def test_the_checksum_sees_any_one_bit_and_any_reordering():
    tensor = torch.randn(37, 101, generator=torch.Generator().manual_seed(0))
    changed = [tensor.flip(0), tensor.flip(1), tensor.T.contiguous(), -tensor]
    for place in range(0, tensor.nbytes, 97):
        changed.append(tensor.clone())
        changed[-1].view(-1).view(torch.uint8)[place] ^= 1 << place % 8
    assert checksum(tensor, 0) not in {checksum(other, 0) for other in changed}


@pytest.mark.processes
def test_the_accounts_of_a_later_stage_reach_the_caller(start, tmp_path):
    one_file(make_model(), tmp_path)
    edit_weights(tmp_path, lambda weights: weights | {"model.layers.2.self_attn.o_proj.bias": torch.ones(48)})
    with pytest.raises((ValueError, EngineError), match=r"never reads: model\.layers\.2\.self_attn\.o_proj\.bias"):
        start(tmp_path, tensor_parallel_size=2, pipeline_parallel_size=2)
