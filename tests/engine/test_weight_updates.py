"""New weights in a running engine."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import peft
import psutil
import pytest
import torch

from tests import quantized, tiny
from tests.model.test_lora import lora, save_adapter
from tests.processes import posix_only, wait_until
from tests.tiny import assert_matches, generate_and_compare, greedy, make_model, prompts, tokens

BATCH = prompts(40, 50)
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where the engine's temporary files go."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return lambda: list((tmp_path / "scratch").glob("minidist-*/*"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "gpt2", "mixtral", "qwen3.5-moe", "gemma3-multimodal", "lfm2")),
        ("mixtral", {"model_impl": "transformers"}),
        ("llava", {}),
        ("qwen3", {"load_format": "dummy"}),
        ("qwen3", {"load_format": "dummy", "model_impl": "transformers"}),
    ],
    ids=str,
)
def test_a_state_dict_and_then_a_folder_replace_all_that_a_warm_cache_held(start, tmp_path, family, options):
    new = make_model(family, seed=1)
    with start(tiny.save_model(tmp_path / "old", family), **options) as llm:
        llm.generate(BATCH, greedy())
        llm.update_weights(new.state_dict())
        assert_matches(new, llm.generate(BATCH, greedy()))
        newer = tiny.save_model(tmp_path / "newer", family, seed=2)
        llm.update_weights(newer)
        assert_matches(newer, llm.generate(BATCH, greedy()))


@pytest.mark.parametrize("options", [{}, {"model_impl": "transformers"}], ids=str)
def test_a_tensor_that_is_not_given_keeps_its_value_and_no_files_pile_up(start, tmp_path, scratch, options):
    expected, folder = make_model("qwen3"), tiny.save_model(tmp_path / "old", "qwen3")  # Its head is tied.
    parameters = dict(expected.named_parameters())
    with start(folder, **options) as llm:
        for name in [NORM, UP, "model.embed_tokens.weight"] * 2:
            parameters[name].data *= 1.2
            llm.update_weights([(name, parameters[name])])
            assert_matches(expected, llm.generate(BATCH, greedy(2)))
        assert len(scratch()) == 3
        llm.update_weights(expected.named_parameters())
        assert len(scratch()) == 1
    assert not scratch()


def test_adapters_and_tensors_in_turn_pile_up_no_files(start, model, tmp_path, scratch):
    trained = save_adapter(model, tmp_path / "adapter", lora())
    with start(load_format="dummy") as llm:  # So an adapter cannot do without the tensors that came before it.
        for weights in [model, tmp_path / "adapter"] * 3:
            llm.update_weights(weights)
            assert len(scratch()) <= 3
        assert_matches(trained, llm.generate(BATCH, greedy(2)))
        assert len(scratch()) == 2


def test_an_adapter_that_cannot_be_merged_is_refused_and_the_earlier_one_stays(start, model, tmp_path):
    trained = save_adapter(model, tmp_path / "good", lora())
    save_adapter(model, tmp_path / "dora", lora(use_dora=True))
    save_adapter(tiny.save_model(tmp_path / "wide", hidden_size=60), tmp_path / "other", lora())
    lora().save_pretrained(tmp_path / "empty")
    with start() as llm:
        llm.update_weights(tmp_path / "good")
        for weights, message in [
            (tmp_path / "dora", "use_dora.*merge_and_unload"),
            (tmp_path / "other", r"another base model.*other.adapter_config\.json"),
            (tmp_path / "empty", "a folder with"),
            (trained.state_dict(), r"peft.*save_pretrained\(folder\)"),
            (trained.get_base_model().named_parameters(), r"peft.*save_pretrained\(folder\)"),
            (peft.get_peft_model_state_dict(trained), r"peft.*save_pretrained\(folder\)"),
        ]:
            with pytest.raises(ValueError, match=message):
                llm.update_weights(weights)
        assert_matches(trained, llm.generate(BATCH, greedy(2)))
    for name in ("awq", "fp8-block"):
        with start(quantized.folder(name)) as llm, pytest.raises(ValueError, match="merged into quantized weights"):
            llm.update_weights(tmp_path / "good")


def test_a_folder_whose_config_means_other_arithmetic_is_refused(start, model, tmp_path):
    with start() as llm:
        for changes in [{"rope_parameters": {"rope_theta": 77.0}}, {"rms_norm_eps": 0.1}, {"hidden_act": "relu"}]:
            with pytest.raises(ValueError, match=f"{next(iter(changes))} = .*start a new engine"):
                llm.update_weights(tiny.save_model(tmp_path, seed=1, **changes))
        # What a trainer changes, or spells in an older way, means nothing here.
        new = tiny.save_model(tmp_path / "new", seed=1, use_cache=False, pad_token_id=0, attention_dropout=0.1)
        tiny.edit_config(new, rope_parameters=..., rope_theta=10000, rope_scaling=None)
        llm.update_weights(new)
        assert_matches(new, llm.generate(BATCH, greedy(2)))
    second = shutil.copytree(quantized.folder("gptq"), tmp_path / "v2")
    tiny.edit_config(second, quantization_config={"quant_method": "gptq", "checkpoint_format": "gptq_v2"})
    with start(quantized.folder("gptq")) as llm, pytest.raises(ValueError, match="checkpoint_format"):
        llm.update_weights(second)


@posix_only("limit on the size of a file")
def test_an_update_with_no_room_on_the_disk_is_refused_and_the_next_one_works(start, model, tmp_path, scratch):
    import resource

    new, before = make_model(seed=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    save_adapter(model, tmp_path / "adapter", lora(r=64, target_modules="all-linear"))
    with start() as llm:
        for weights in (new.state_dict(), tmp_path / "adapter"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
            try:
                with pytest.raises(ValueError, match=r"old ones stay.*TMPDIR"):
                    llm.update_weights(weights)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert not scratch()
        assert_matches(model, llm.generate(BATCH, greedy(2)))
        llm.update_weights(new.state_dict())
        assert_matches(new, llm.generate(BATCH, greedy(2)))


def test_new_weights_are_rounded_as_a_fresh_engines_are(start, tmp_path):
    new = tiny.save_model(tmp_path, seed=1)
    with start(quantization="int8") as llm, start(new, quantization="int8") as fresh:
        llm.update_weights(new)
        assert tokens(llm.generate(BATCH, greedy())) == tokens(fresh.generate(BATCH, greedy()))


def test_they_take_the_place_of_a_quantized_checkpoints_and_of_an_adapters(start, model, tmp_path):
    config = tiny.transformers.AutoConfig.from_pretrained(quantized.folder("awq"))
    del config.quantization_config
    wide = tiny.transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with start(quantized.folder("awq")) as llm:
        llm.update_weights(wide.state_dict())
        assert_matches(wide, llm.generate([[1, 2, 3]], greedy()))
    save_adapter(model, tmp_path, lora())
    with start(tmp_path) as llm:
        llm.update_weights(model)
        generate_and_compare(llm, model)


def test_earlier_requests_end_on_the_old_weights_and_later_ones_get_only_the_new(start, model):
    new = make_model(seed=1)
    with start() as llm, ThreadPoolExecutor(1) as thread:
        before = llm.prepare(BATCH[0], greedy(300))
        llm.submit([before])
        after = llm.prepare(BATCH[0], greedy())
        updating = thread.submit(llm.update_weights, new.state_dict())
        wait_until(lambda: llm._engine.router.barriers or updating.done())
        llm.submit([after])
        assert_matches(model, [before.result()])
        assert_matches(new, [after.result()])
        updating.result()


@pytest.mark.parametrize("options", [{}, {"model_impl": "transformers"}], ids=str)
def test_bad_weights_are_refused_and_the_engine_goes_on_with_the_old(start, model, tmp_path, scratch, options):
    good = {NORM: torch.zeros(48)}
    with start(**options) as llm:
        for weights, message in [
            (good | {"model.layers.9.mlp.up_proj.weight": torch.ones(80, 48)}, r"layers\.9"),
            (good | {UP: torch.ones(80, 47)}, r"up_proj\.weight.*shape"),
            ({NORM: [1.0] * 48}, "names and tensors"),
            ({NORM: torch.ones(48, device="meta")}, "not all here"),
            (None, "names and tensors"),
            (tmp_path / "nowhere", "a folder with"),
        ]:
            with pytest.raises(ValueError, match=message):
                llm.update_weights(weights)
            assert_matches(model, llm.generate(BATCH, greedy(2)))
        assert not scratch()


def test_a_checkpoint_that_has_changed_on_disk_does_not_slip_in_with_a_partial_update(start, model, tmp_path):
    with start(shutil.copytree(model, tmp_path / "model")) as llm:
        make_model(seed=1).save_pretrained(tmp_path / "model")
        with pytest.raises(ValueError, match="its file has changed"):
            llm.update_weights({NORM: torch.zeros(48)})
        assert_matches(model, llm.generate(BATCH, greedy(2)))
        llm.update_weights(tmp_path / "model")
        assert_matches(str(tmp_path / "model"), llm.generate(BATCH, greedy(2)))


@pytest.mark.processes
def test_on_a_split_all_ranks_switch_or_none_and_a_restarted_one_has_the_new_weights(
    start, model, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAULTS", str(tmp_path))
    new = make_model(seed=1)
    with start(prefill="tp=2", decode="pp=2", plugins=["tests.faults"]) as llm:
        llm.generate(BATCH, greedy())
        with pytest.raises(ValueError, match="shape"):  # Only the last stage reads it.
            llm.update_weights(new.state_dict() | {NORM: torch.ones(3)})
        (tmp_path / f"die-loading-{llm.stats().workers[-1].pid}").touch()
        with pytest.raises(ValueError, match=r"old ones stay.*rank 1 of decode"):
            llm.update_weights(new.state_dict())
        assert_matches(model, llm.generate(BATCH, greedy()))

        new.save_pretrained(tmp_path / "new")
        llm.update_weights(tmp_path / "new")
        shutil.rmtree(tmp_path / "new")
        assert_matches(new, llm.generate(BATCH, greedy()))
        new.save_pretrained(tmp_path / "base")
        for seed, modules in enumerate(["all-linear", ["embed_tokens", "o_proj", "up_proj"]]):
            trained = save_adapter(tmp_path / "base", tmp_path / "adapter", lora(target_modules=modules), seed)
            llm.update_weights(tmp_path / "adapter")
            shutil.rmtree(tmp_path / "adapter")
            assert_matches(trained, llm.generate(BATCH, greedy()))
        for worker in llm.stats().workers[::3]:
            psutil.Process(worker.pid).kill()
        assert_matches(trained, llm.generate(BATCH, greedy(40)))
        assert llm.stats().restarts == 3  # The one that died while loading counts too.
