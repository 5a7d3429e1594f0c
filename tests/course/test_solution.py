"""The checks take the solution as their reference, so here it is held to transformers and to minidist."""

import ast
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from course import solution
from course.checks import expect, split
from minidist import LLM, SamplingParams
from tests import tiny

PROMPTS = ["The capital of France is", "red, green, blue, red, green, blue, red,"]


def test_the_solution_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse(Path(solution.__file__).read_text("utf-8"))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert "torch" in modules
    assert not {module.split(".")[0] for module in modules} & {"minidist", "course", "transformers"}


def test_the_solutions_logits_are_transformers(model):
    config, weights, _ = solution.load(model)
    (tokens,) = tiny.prompts(30)
    logits = solution.Model(config, weights).forward(
        tokens, list(range(30)), lambda _, q, k, v: solution.attention(q, k, v, 0)
    )
    assert (logits.log_softmax(-1) - tiny.reference_logprobs(model, tokens)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 64, 1.0), (0.5, 10, 1.0), (2.0, 64, 0.7), (1.3, 20, 0.9)]
)
def test_the_solutions_probabilities_are_transformers(temperature, top_k, top_p):
    logits = wanted = 2 * expect.randn(8, 64)
    for warper in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p):
        wanted = warper(None, wanted)
    got = [solution.probabilities(row, solution.SamplingParams(temperature, top_k, top_p)) for row in logits]
    assert torch.allclose(torch.stack(got), wanted.softmax(-1), atol=1e-6)


def test_tokens_are_sampled_in_proportion_to_their_probabilities():
    chances = [0.15, 0.5, 0.05, 0.3]
    logits = torch.tensor(chances).log()
    counts = Counter(solution.sample(logits, solution.SamplingParams(1.0, seed=n % 50), n // 50) for n in range(2500))
    assert [counts[token] / 2500 for token in range(4)] == pytest.approx(chances, abs=0.03)


def test_another_family_and_a_request_that_could_never_finish_are_refused(tmp_path):
    with pytest.raises(ValueError, match="not a Llama"):
        solution.load(tiny.save_model(tmp_path, "qwen3"))
    engine = solution.SpeculatingEngine(expect.tiny(solution), num_blocks=2, block_size=4)
    with pytest.raises(ValueError, match="may reach 9 tokens, but the pool holds 8"):
        engine.add([1, 2, 3], 6)
    with pytest.raises(ValueError, match="at least one token"):
        engine.add([], 6)
    with pytest.raises(ValueError, match="Raise decode's num_blocks"):
        split.decode_engine(solution, num_blocks=1).receive(solution.Offer(split.arrival(solution, 0, 20)))
    with pytest.raises(ValueError, match="0 < top_p <= 1"):
        solution.SamplingParams(top_p=0)


@pytest.mark.parametrize("seed", range(25))
def test_all_stages_together_never_change_an_answer_or_lose_a_block(seed):
    rng = random.Random(seed)
    block_size = rng.randint(1, 5)
    engine = solution.SpeculatingEngine(
        expect.tiny(solution),
        max_num_seqs=rng.randint(2, 5),
        block_size=block_size,
        num_blocks=24 // block_size + rng.randint(1, 3),
        budget=rng.randint(1, 12),
        swap=rng.random() < 0.5,
    )
    prompts = [[1, 2, 3] * rng.randrange(4) + expect.prompt(rng.randint(1, 3)) for _ in range(6)]
    requests = [(prompt, rng.randint(1, 12)) for prompt in prompts]
    if seed % 2:
        expect.serve(engine, requests, "")
    else:
        expect.serve_sampled(solution, engine, requests, "")
    assert not +engine.ref_counts


@pytest.mark.parametrize("seed", range(8))
def test_a_split_with_tight_pools_and_slow_messages_never_changes_an_answer_or_gets_stuck(seed):
    rng = random.Random(seed)
    prefill = split.prefill_engine(solution, num_blocks=6, block_size=4, budget=rng.randint(2, 12))
    decode = split.decode_engine(solution, num_blocks=rng.randint(7, 9), block_size=3, swap=seed % 2)
    prompts = [[1, 2, 3] * rng.randrange(3) + expect.prompt(rng.randint(1, 3)) for _ in range(5)]
    requests = [(prompt, rng.randint(1, 12), solution.SamplingParams(seed % 3, seed=seed)) for prompt in prompts]
    for request in requests:
        prefill.add(*request)
    for _ in range(500):
        engine, other = rng.sample([prefill, decode], 2)
        if engine.send and rng.random() < 0.3:
            other.receive(engine.send.popleft())
        else:
            engine.step()
    wanted = [expect.sampled_answer(solution, *request) for request in requests]
    assert [seq.output for seq in decode.sequences] == wanted
    assert not +prefill.ref_counts and not +decode.ref_counts


@pytest.fixture(scope="module")
def minidists_tokens():
    with LLM(solution.MODEL, device="cpu", dtype="float32", max_model_len=256) as llm:
        return tiny.tokens(llm.generate(PROMPTS, SamplingParams(max_tokens=8, temperature=0), use_tqdm=False))


@pytest.mark.hub
@pytest.mark.processes
@pytest.mark.parametrize("layout", [[], ["--tp", "2"], ["--split"]], ids=["one process", "two ranks", "a split"])
def test_the_finished_engine_gives_minidists_greedy_tokens_on_smollm2(minidists_tokens, layout, capfd):
    solution.main([*PROMPTS, "--max-tokens", "8", *layout])
    printed = [json.loads(line) for line in capfd.readouterr().out.splitlines() if line.startswith("  [")]
    assert printed == minidists_tokens
