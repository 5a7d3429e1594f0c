"""Random weights in real shapes, with pools that fill the card."""

import pytest
import torch

from minidist import LLM, SamplingParams
from minidist.common.errors import InvalidArgument
from tests.processes import ROOT
from tests.tiny import greedy, prompts

pytestmark = pytest.mark.gpu


def start_shape(shape="llama-3.2-1b", **options):
    if torch.cuda.mem_get_info()[1] < (22 if "8b" in shape else 8) * 2**30:
        pytest.skip("The card is too small for this shape.")
    return LLM(ROOT / "examples/models" / shape, load_format="dummy", **{"max_model_len": 8192} | options)


@pytest.mark.parametrize("shape", ["llama-3.2-1b", "llama-3.1-8b"])
def test_graphs_agree_with_eager_and_a_closed_engine_leaves_room_for_the_next(shape):
    def run(eager):
        with start_shape(shape, enforce_eager=eager, max_num_seqs=64) as llm:
            results = llm.generate(prompts(20, 300, 2000), greedy(8, logit_bias={5: 100}))
        assert torch.cuda.memory_reserved() < 2**30
        return [position[5].logprob for result in results for position in result.outputs[0].logprobs]

    assert run(eager=False) == pytest.approx(run(eager=True), abs=0.3)


def test_the_heaviest_load_stays_within_the_engine_s_share():
    """Every sequence samples with log-probabilities at the end of a long shared prompt."""
    share, shared = 0.5, prompts(8000)[0]
    params = SamplingParams(max_tokens=16, top_p=0.9, logprobs=5, ignore_eos=True)
    with start_shape(gpu_memory_utilization=share) as llm:
        held_before = torch.cuda.memory_allocated()
        results = llm.generate([[*shared, token] for token in range(256)], params)
        assert held_before < torch.cuda.max_memory_allocated() <= share * torch.cuda.mem_get_info()[1]
    assert {result.outputs[0].finish_reason for result in results} == {"length"}


def test_a_step_too_large_for_the_card_is_refused_with_the_option_to_lower():
    with pytest.raises(InvalidArgument, match="max_num_batched_tokens"):
        start_shape(max_model_len=256, max_num_seqs=60_000, max_num_batched_tokens=60_000, enforce_eager=True)
