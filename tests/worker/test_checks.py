"""What start-up checks: that the weights fit, that float16 holds the model, and that an untried device is right."""

import re
import shutil

import huggingface_hub.constants
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minidist import LLM, EngineError
from minidist.model.loading.files import ModelFiles
from minidist.ops.linear import ACTIVATIONS
from minidist.platform import devices
from minidist.worker import checks, startup
from minidist.worker.worker import Worker
from tests import stand_in_gpu, tiny
from tests.processes import ROOT
from tests.tiny import assert_matches, greedy, prompts

gpu = stand_in_gpu.gpu  # The fixture.
ON_GPU = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 16, "swap_space": 0, "enforce_eager": True}


@pytest.mark.parametrize(
    ("gib", "options", "advice"),
    [
        (12, {}, r"--quantization int8\) they take [78]\.\d GiB"),
        (8, {}, r"--quantization int4\) they take [45]\.\d GiB"),
        (8, {"quantization": "int8", "data_parallel_size": 2}, "a smaller model"),
        (3, {}, "a smaller model"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_its_download_with_what_would_fit(
    tmp_path, monkeypatch, gib, options, advice
):
    repository = tmp_path / "models--tests--large"
    shutil.copytree(ROOT / "examples/models/llama-3.1-8b", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(checks, "host_memory", lambda: (gib * 2**30, 16 * 2**30))
    monkeypatch.setattr(ModelFiles, "fetch_weights", lambda files: pytest.fail("The download began."))
    with pytest.raises(ValueError, match=rf"Nothing was downloaded.*{gib}\.0 GiB is free.*{advice}"):
        LLM("tests/large", download_dir=str(tmp_path), device="cpu", dtype="bfloat16", **options)


def test_start_up_says_what_is_in_use_and_what_is_only_reserved(start, caplog):
    with start(kv_cache_size="1GiB") as llm:
        resident = llm.ranks()[0].ready.resident_bytes
    assert resident > 100 * 2**20  # torch alone takes that.
    assert re.search(r"in use now: [\d.]+ [MG]iB\. The pools are only reserved", caplog.text)


def test_a_card_without_bfloat16_runs_a_model_that_overflows_float16_in_float32(gpu, start, model, tmp_path):
    gpu.capability, folder = (7, 5), tiny.save_model(tmp_path, "gemma3")
    name = "model.layers.0.post_feedforward_layernorm.weight"  # In Gemma 3 these make the residual stream so large.
    tiny.edit_weights(folder, lambda weights: weights | {name: weights[name].sign() * 60_000})
    for each, dtype in [(model, "float16"), (folder, "float32")]:
        with start(each, dtype="auto", **ON_GPU) as llm:
            assert llm.ranks()[0].ready.dtype == dtype
            assert_matches(each, llm.generate(prompts(9), greedy(3)), tolerance=0.1)
    with pytest.raises(EngineError, match=r"overflowed.*dtype='float32'"):
        start(folder, dtype="float16", **ON_GPU)
    with pytest.raises(ValueError, match=r"no bfloat16.*float32"):
        start(folder, dtype="bfloat16", **ON_GPU)


def test_a_trainer_on_the_same_card_is_not_charged_to_an_update(gpu, start):
    new = tiny.make_model(seed=1)
    with start(gpu_memory_utilization=0.3, **ON_GPU) as llm:
        trainer = torch.empty(32 * stand_in_gpu.MIB, dtype=torch.uint8, device="cuda")
        llm.update_weights(new.state_dict())
        assert_matches(new, llm.generate(prompts(9), greedy(3)))
    assert trainer.is_cuda


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_an_untried_device_starts_only_if_a_small_step_agrees_with_the_cpu(gpu, start, tmp_path, monkeypatch, family):
    folder, silu = tiny.save_model(tmp_path, family), torch.nn.functional.silu
    monkeypatch.setattr(startup, "TRIED_DEVICES", ("cpu",))
    with start(folder, dtype="bfloat16", **ON_GPU) as llm:
        assert len(llm.generate(prompts(9), greedy(3))[0].outputs[0].token_ids) == 3
    monkeypatch.setitem(ACTIVATIONS, "silu", lambda x: -silu(x) if x.is_cuda else silu(x))
    with pytest.raises(ValueError, match=r"On cuda:0.*off by \d+%.*device='cpu'"):
        start(folder, dtype="bfloat16", **ON_GPU)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "one rank"),
        ({"decode": "tp=1"}, "one rank"),
        ({"kv_cache_dtype": "fp8"}, "no fp8"),
    ],
)
def test_what_a_mac_s_gpu_lacks_is_refused_by_name(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(device="mps", **options)


def test_mps_is_refused_where_there_is_none_and_auto_never_chooses_it(start, monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match=r"device='mps'.*needs a Mac"):
        start(device="mps")
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert devices.pick_device("mps", 0).type == "mps" != devices.pick_device("auto", 0).type


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3.5"])
def test_no_step_makes_the_outer_product_that_torch_hands_to_triton(start, tmp_path, monkeypatch, family):
    inner_sizes, execute = set(), Worker.execute

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.__name__.startswith(("bmm.", "matmul.")):
                inner_sizes.add(args[0].shape[-1])
            inner_sizes.add(0)
            return op(*args, **kwargs or {})

    def recorded(*arguments):
        with Recording():
            return execute(*arguments)

    monkeypatch.setattr(Worker, "execute", recorded)
    with start(tiny.save_model(tmp_path, family), dtype="float16", enable_prefix_caching=False) as llm:
        for prompt in prompts(1, 2, 65, 129):  # In float16, a CPU takes the padded attention, as an older GPU does.
            llm.generate([prompt], tiny.seeded(2, logprobs=1))
    assert 1 not in inner_sizes and len(inner_sizes) > (family == "qwen3.5")


@pytest.mark.filterwarnings("ignore:Warning only once")  # From turning them on.
def test_taking_a_card_turns_off_every_kernel_that_torch_would_compile(gpu):
    """That covers transformers' classes too, whose RoPE is such an outer product."""
    registry = pytest.importorskip("torch._native.registry", reason="This torch compiles no kernel by itself.")
    torch.backends.python_native.enable_dispatch_keys("CUDA")
    assert "CUDA" not in registry._filter_state._dispatch_keys
    devices.claim_gpu(0)
    assert "CUDA" in registry._filter_state._dispatch_keys
