"""New weights in a running engine."""

import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import quantized, tiny
from tests.model.test_lora import lora, save_adapter
from tests.processes import wait_until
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


def test_one_tensor_under_two_names_is_refused_where_transformers_would_choose(start, tmp_path):
    new = make_model("mixtral", seed=1)
    with start(tiny.save_model(tmp_path, "mixtral"), model_impl="transformers") as llm:
        llm.update_weights(new.state_dict())
        with pytest.raises(ValueError, match="as an earlier update did"):
            llm.update_weights({"model.layers.0.block_sparse_moe.gate.weight": torch.zeros(4, 48)})
        llm.update_weights({NORM: new.state_dict()[NORM]})
        assert_matches(new, llm.generate(BATCH, greedy()))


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
        for worker in llm.stats().workers[::3]:
            os.kill(worker.pid, signal.SIGKILL)
        assert_matches(new, llm.generate(BATCH, greedy(40)))
        assert llm.stats().restarts == 3  # The one that died while loading counts too.
