"""Several ranks, in processes of their own."""

import os

import pytest

from tests.tiny import assert_idle, assert_matches, greedy, prompts, seeded, tokens

pytestmark = pytest.mark.gpu
BATCH = prompts(3, 41, 50)


def test_a_split_shares_one_card(start, model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    with start(dtype="float16", prefill="tp=1", decode="tp=1", block_size=None, num_device_blocks=64) as llm:
        assert_matches(model, llm.generate([*BATCH, *prompts(300)], greedy(30)), tolerance=0.1)
        assert llm.stats().migrations and not llm.stats().recomputes


@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 2}, {"prefill": "tp=2", "decode": "pp=2"}], ids=str)
def test_every_layout_runs_without_peer_to_peer_access(start, model, monkeypatch, layout):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with start(**layout) as many, start() as one:
        assert_matches(model, many.generate(BATCH, greedy(30)))
        assert tokens(many.generate(BATCH, seeded())) == tokens(one.generate(BATCH, seeded()))
        assert_idle(many.stats())


def test_a_hook_that_spoils_the_cuda_context_of_a_worker_ends_only_its_own_request(start, model):
    with start(worker_processes=True, plugins=["tests.faults"]) as llm:
        failing, plain = llm.generate(BATCH[:2], [greedy(layer_hooks={"out-of-range": None}), greedy()])
        assert failing.outputs[0].finish_reason == "error" and llm.stats().restarts
        assert_matches(model, [plain])
