"""Downloaded checkpoints, against transformers."""

import json
import subprocess

import pytest
import torch

from minidist import LLM
from minidist.common.options import DEFAULT_MODEL
from tests.processes import ROOT, python
from tests.tiny import assert_matches, greedy, reference_logprobs

pytestmark = pytest.mark.hub
TEXTS = [
    "The history of the printing press begins in the fifteenth century, when a goldsmith in Mainz found a way to cast",
    "def fibonacci(n):\n    '''Return the nth number of the sequence, counting from zero.'''\n    if n < 2:\n",
    "Water boils at a lower temperature on a mountain than at the sea, because the pressure of the air around it is",
]


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "openai-community/gpt2"])
def test_every_path_gives_the_reference_in_fp32(name):
    options = {
        "device": "cpu",
        "dtype": "float32",
        "block_size": 8,
        "num_device_blocks": 10,
        "max_num_batched_tokens": 16,
    }
    with LLM(name, **options) as llm:
        alone, again = (llm.generate(TEXTS[0], greedy(6))[0] for _ in range(2))
        assert again.num_cached_tokens and not llm.stats().cpu_hit_tokens
        results = [alone, again, *llm.generate(TEXTS, greedy(30, prompt_logprobs=1))]
        assert llm.stats().swap_outs
        results += llm.generate(TEXTS[0], greedy(6))
        assert llm.stats().cpu_hit_tokens
    with LLM(name, swap_space=0, **options) as llm:
        results += llm.generate(TEXTS, greedy(30))
        assert llm.stats().recomputes
    assert_matches(name, results)
    assert all(result.prompt_logprobs for result in results[2:5])


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "openai-community/gpt2"])
def test_bf16_is_within_twice_the_error_of_transformers_own(name):
    with LLM(name, device="cpu", dtype="bfloat16") as llm:
        results = llm.generate(TEXTS, greedy(32, logprobs=5, prompt_logprobs=5)) + llm.generate(
            TEXTS[0], greedy(32, logprobs=5)
        )
    ours, theirs = [], []
    for result in results:
        ids = result.prompt_token_ids + result.outputs[0].token_ids
        exact, narrow = (reference_logprobs(name, ids, dtype) for dtype in ("float32", "bfloat16"))
        returned = (result.prompt_logprobs or [None] * len(result.prompt_token_ids)) + result.outputs[0].logprobs
        for position, entries in enumerate(returned[1:]):
            for token, entry in (entries or {}).items():
                ours.append(entry.logprob - exact[position, token])
                theirs.append(narrow[position, token] - exact[position, token])
    ours, theirs = (torch.tensor(errors).abs().mean() for errors in (ours, theirs))
    print(f"mean error of a log-probability: ours {ours:.4f}, transformers {theirs:.4f}")
    assert ours < 2 * theirs


@pytest.mark.processes
def test_pythia_answers_through_transformers_on_a_split():
    """Its float32 rounding is so large that only float64 is a reference, and transformers' own error the measure."""
    name, params = "EleutherAI/pythia-160m", greedy(8)
    with LLM(name, device="cpu", dtype="float32", prefill="dp=1", decode="dp=1", num_device_blocks=8) as llm:
        results = llm.generate(TEXTS, params)
    ours, theirs = [], []
    for result in results:
        start, (choice,) = len(result.prompt_token_ids), result.outputs
        ids = result.prompt_token_ids + choice.token_ids
        exact, narrow = (reference_logprobs(name, ids, dtype)[start - 1 :] for dtype in ("float64", "float32"))
        for position, entries in enumerate(choice.logprobs):
            ours += [abs(entry.logprob - exact[position, token]) for token, entry in entries.items()]
            theirs += [abs(narrow[position, token] - exact[position, token]) for token in entries]
    print(f"largest error of a log-probability: ours {max(ours):.4f}, transformers {max(theirs):.4f}")
    assert len(ours) >= 48 and max(ours) < 3 * max(theirs)


@pytest.mark.processes
def test_run_offline_answers_through_a_split():
    flags = ["--prefill", "tp=2", "--decode", "pp=2", "--chat", "--temperature", "0", "--output", "-"]
    run = subprocess.run(
        python(ROOT / "run_offline.py", *flags, "--prompt", "What is the capital of France?"), capture_output=True
    )
    assert run.returncode == 0, run.stderr
    assert "Paris" in json.loads(run.stdout)["text"]
