"""One rank on a real card, with tiny models, against transformers on the CPU."""

import warnings

import pytest
import torch

from minidist import SamplingParams
from minidist.ops.attention.flash import kernel_takes_tables
from minidist.worker import startup
from tests.tiny import assert_matches, greedy, make_model, prompts, save_model, seeded, tokens

pytestmark = pytest.mark.gpu
BATCH = prompts(3, 41, 50)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3-moe", "qwen3.5"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.1)])
def test_a_family_matches_the_reference_through_swap(start, tmp_path, family, dtype, tolerance):
    # With every expert active, no routing flips. A narrow window would need so few blocks that nothing swaps.
    changes = {"qwen3-moe": {"num_experts_per_tok": 4}, "qwen2": {"sliding_window": 40}}
    folder, params = save_model(tmp_path, family, **changes.get(family, {})), greedy(30, prompt_logprobs=1)
    blocks = 5 if family == "qwen2" else 9
    with start(folder, dtype=dtype, num_device_blocks=blocks) as llm:
        assert_matches(folder, llm.generate(BATCH, params), tolerance, params)
        assert llm.stats().swap_outs


def test_the_default_back_end_is_the_fastest_and_is_exact_across_pages_and_swap(start, model, has_flash):
    pool = {"block_size": None, "num_device_blocks": 3 if kernel_takes_tables() else 33, "num_cpu_blocks": 64}
    with start(dtype="float16", **pool) as llm:
        assert llm.ranks()[0].ready.attention == ("PagedFlashAttention" if kernel_takes_tables() else "FlashAttention")
        assert_matches(model, llm.generate(prompts(250, 240), greedy(40)), tolerance=0.1)
        assert llm.stats().swap_outs


@pytest.mark.parametrize("source", ["ngram", "draft"])
def test_speculation_changes_no_token(start, model, source):
    config = {"num_speculative_tokens": 3} | ({"method": "ngram"} if source == "ngram" else {"model": model})
    params = [greedy(40), greedy(40, logit_bias={5: 100}), seeded(40)]  # The second repeats itself.
    with start(speculative_config=config) as speculating, start() as plain:
        assert tokens(speculating.generate(BATCH, params)) == tokens(plain.generate(BATCH, params))
        assert speculating.stats().accepted_tokens


def test_draft_tokens_are_right_in_graphs_with_long_contexts(start, model):
    config = {"method": "ngram", "num_speculative_tokens": 3}
    with start(dtype="float16", block_size=None, num_device_blocks=64, speculative_config=config) as llm:
        assert_matches(model, llm.generate([list(range(256)) + list(range(100))] * 2, greedy(60)), tolerance=0.1)
        assert llm.stats().draft_tokens


@pytest.mark.parametrize("eager", [True, False])
def test_a_step_synchronises_once(start, eager):
    params = SamplingParams(max_tokens=5, top_p=0.9, repetition_penalty=1.2, ignore_eos=True)
    with start(dtype="float16", enforce_eager=eager) as llm, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            llm.generate(prompts(20), params)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 5


def test_a_recurrent_prompt_that_ends_one_token_past_a_chunk_is_exact(start, tmp_path):
    folder = save_model(tmp_path, "qwen3.5")
    with start(folder, num_device_blocks=32, max_num_batched_tokens=256, enable_prefix_caching=False) as llm:
        assert_matches(folder, llm.generate(prompts(65, 129), greedy()))


def test_a_model_through_transformers_matches_and_passes_the_check_against_the_cpu(start, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "TRIED_DEVICES", ("cpu",))
    folder = save_model(tmp_path, "gemma4")
    with start(folder, dtype="float16", num_device_blocks=32) as llm:
        assert_matches(folder, llm.generate(BATCH, greedy()), tolerance=0.1)


def test_an_update_beside_a_trainer_on_the_same_card_gives_the_trainer_s_processed_logprobs(start):
    with start(gpu_memory_utilization=0.05, logprobs_mode="processed_logprobs") as llm:
        activations = torch.empty(torch.cuda.mem_get_info()[1] // 10, dtype=torch.uint8, device="cuda")
        trainer = make_model(seed=1).cuda()
        llm.update_weights(trainer.state_dict())
        (choice,) = llm.generate(BATCH[:1], SamplingParams(temperature=0.7, logprobs=0, ignore_eos=True))[0].outputs
    del activations
    logits = trainer(torch.tensor([BATCH[0] + choice.token_ids], device="cuda")).logits[0, len(BATCH[0]) - 1 : -1]
    expected = (logits / 0.7).log_softmax(-1)[range(len(logits)), choice.token_ids]
    found = [top[token].logprob for token, top in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)
