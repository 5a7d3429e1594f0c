"""Random engines under random traffic give what a plain engine gives for one request at a time."""

import os
import random
import time
from functools import cache

import psutil
import pytest

from minidist import SamplingParams
from tests import tiny

FAMILIES = ["llama", "gemma3", "qwen3.5", "mistral"]
LAYOUTS = [
    {"data_parallel_size": 2},
    {"tensor_parallel_size": 2},
    {"pipeline_parallel_size": 2},
    {"prefill": "tp=2", "decode": "pp=2"},
    {"prefill": "dp=2", "decode": "tp=1"},
]
SHAPES = [{"regex": "[a-f]{3,12}(, [0-9]+)*"}, {"choice": ["yes", "no", "not yet"]}, {"json_object": True}]
EXTRA_SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", 0))  # For a longer search than the suite has time for.


@pytest.fixture(scope="module")
def plain(start, tmp_path_factory):
    """Each family's folder, and an engine that caches nothing and has room for everything."""
    engines = []

    @cache
    def of(family):
        folder = tiny.save_model(tmp_path_factory.mktemp("model"), family)
        engines.append(start(folder, enable_prefix_caching=False, speculative_config={"method": "none"}))
        return folder, engines[-1]

    yield of
    for engine in engines:
        engine.close()


def random_settings(rng, draft):
    block_size = rng.choice([4, 8, 16])
    speculation = [
        None,
        {"method": "none"},
        {"method": "ngram", "prompt_lookup_min": 1},
        *[{"model": draft}] * bool(draft),
    ]
    return {
        "block_size": block_size,
        "num_device_blocks": rng.randint(96, 200) // block_size,
        "num_cpu_blocks": rng.choice([0, 64, 256]) // block_size,
        "max_num_seqs": rng.choice([2, 5, 64]),
        "max_num_batched_tokens": rng.choice([5, 24, 100]),
        "enable_prefix_caching": rng.random() < 0.8,
        "scheduling_policy": rng.choice(["fcfs", "fcfs", "least-attained-service"]),
        "plugins": ["examples.plugins.least_attained_service"],
        "speculative_config": rng.choice(speculation),
    }


def random_request(rng, stems):
    def sometimes(**fields):
        return fields if rng.random() < 0.25 else {}

    prompt = rng.choice(stems)[: rng.randint(1, 50)] + [rng.randrange(97, 101) for _ in range(rng.randint(0, 10))]
    settings = {"seed": rng.randrange(100), "max_tokens": rng.randint(4, 30), "temperature": rng.choice([0, 0.7, 1])}
    settings |= sometimes(n=3) | sometimes(top_p=0.8, top_k=40) | sometimes(logprobs=1) | sometimes(prompt_logprobs=0)
    settings |= sometimes(repetition_penalty=1.3, frequency_penalty=-0.5) | sometimes(stop=["a", "bc"], min_tokens=2)
    settings |= sometimes(allowed_token_ids=range(97, 101))  # So few tokens repeat, and the lookup finds them.
    if shape := sometimes(structured_outputs=rng.choice(SHAPES)):
        settings |= shape | {"allowed_token_ids": None, "min_tokens": 0}
    return {"prompt_token_ids": prompt} | sometimes(cache_salt=rng.choice("ab")), SamplingParams(**settings)


def summary(result):
    """All that must be equal, and the log-probabilities, which must be close."""
    positions = [*(result.prompt_logprobs or [])[1:], *(p for choice in result.outputs for p in choice.logprobs or [])]
    choices = [(c.token_ids, c.text, c.finish_reason, c.stop_reason) for c in result.outputs]
    return choices, [next(iter(position.values())).logprob for position in positions]


def compare(start, plain, seed, layout):
    rng = random.Random(seed)
    folder, reference = plain(FAMILIES[seed % len(FAMILIES)])
    draft = None if "pp" in str(layout) or "pipeline" in str(layout) else plain("llama")[0]
    settings, stems = random_settings(rng, draft) | layout, tiny.prompts(50, 50, seed=seed)
    asked = [random_request(rng, stems) for _ in range(16)]
    expected = [summary(reference.generate(*request, use_tqdm=False)[0]) for request in asked]
    with start(folder, **settings) as llm:
        requests, aborted = [llm.prepare(*request) for request in asked], rng.sample(range(len(asked)), 3)
        for place, request in enumerate(requests):
            llm.submit([request])
            time.sleep(rng.choice([0, 0, 0.01]))
            if place - 1 in aborted:
                llm.abort([requests[place - 1]], wait=False)
            if layout and place == 10:
                psutil.Process(rng.choice(llm.stats().workers).pid).kill()
        for place, (request, (choices, logprobs)) in enumerate(zip(requests, expected, strict=True)):
            result = request.result()
            if place in aborted:
                pairs = zip(result.outputs, choices, strict=True)
                assert all(ours.token_ids == whole[: len(ours.token_ids)] for ours, (whole, *_) in pairs), settings
            else:
                assert summary(result) == (choices, pytest.approx(logprobs, abs=1e-3)), (settings, asked[place])
        tiny.assert_idle(llm.stats())


@pytest.mark.parametrize("seed", range(12 + EXTRA_SEEDS))
def test_one_process_changes_nothing(start, plain, seed):
    compare(start, plain, seed, {})


@pytest.mark.processes
@pytest.mark.parametrize("seed", range(100, 105 + EXTRA_SEEDS // 4))
def test_a_layout_with_a_worker_killed_changes_nothing(start, plain, seed):
    compare(start, plain, seed, LAYOUTS[seed % len(LAYOUTS)])
