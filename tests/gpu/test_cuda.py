"""`make test-gpu`: random weights only, so it needs no network, and nothing here imports Flask."""

import warnings

import pytest
import torch

from minidist import LLM
from minidist.messages import Chunk, Draw, StepPlan
from tests.processes import ROOT
from tests.tiny import assert_idle, assert_matches, greedy, prompts, save_model, seeded, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")]
TIGHT = {"device": "cuda", "num_device_blocks": 9, "num_cpu_blocks": 16, "max_num_batched_tokens": 32}
BATCH = prompts(3, 41, 50)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3-moe"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.1)])
def test_a_family_matches_the_reference_through_swap(start, tmp_path, family, dtype, tolerance):
    folder = save_model(tmp_path, family, **{"num_experts_per_tok": 4} if "moe" in family else {})  # No routing flips.
    with start(folder, dtype=dtype, **TIGHT) as llm:
        assert_matches(folder, llm.generate(BATCH, greedy(30, prompt_logprobs=1)), tolerance)
        assert llm.stats().swap_outs


@pytest.mark.parametrize(
    "options", [{"quantization": "int8"}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=str
)
def test_8_bits_stay_close(start, model, options):
    with start(dtype="auto", **TIGHT | options) as llm:
        assert_matches(model, llm.generate(BATCH, greedy(30)), tolerance=1.5)


def test_grouped_experts_stay_close(start, tmp_path):
    folder = save_model(tmp_path, "mixtral", num_experts_per_tok=4)
    with start(folder, dtype="auto", **TIGHT) as llm:
        assert_matches(folder, llm.generate(BATCH, greedy(30)), tolerance=0.5)


@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 2}, {"prefill": "tp=2", "decode": "pp=2"}], ids=str)
def test_every_layout_runs_without_peer_to_peer_access(start, model, monkeypatch, layout):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with start(**TIGHT | layout) as many, start(**TIGHT) as one:
        assert_matches(model, many.generate(BATCH, greedy(30)))
        assert tokens(many.generate(BATCH, seeded())) == tokens(one.generate(BATCH, seeded()))
        assert_idle(many.stats())


def test_a_step_synchronises_once(start):
    with start(dtype="float16", enforce_eager=True, **TIGHT) as llm, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            llm.engine.workers.worker.execute(
                StepPlan([], [Chunk([1] * 20, 0, [0, 1], Draw(seeded(repetition_penalty=1, frequency_penalty=0), 0))])
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("shape", ["llama-3.2-1b", "llama-3.1-8b"])
def test_graphs_agree_with_eager_on_a_real_shape_with_a_measured_pool(shape):
    def first_logprobs(eager):
        with LLM(ROOT / "examples/models" / shape, load_format="dummy", enforce_eager=eager, max_model_len=4096) as llm:
            results = llm.generate(prompts(20, 300, 2000), greedy(8, logit_bias={5: 100}))
        return [position[5].logprob for result in results for position in result.outputs[0].logprobs]

    if torch.cuda.mem_get_info()[1] < (20 if "8b" in shape else 6) * 2**30:
        pytest.skip("The card is too small for this shape.")
    assert first_logprobs(eager=False) == pytest.approx(first_logprobs(eager=True), abs=0.3)
