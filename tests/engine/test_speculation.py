"""Speculation changes no token and no log-probability."""

import shutil
from array import array
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from minidist import SamplingParams
from minidist.engine.speculation import look_up
from minidist.worker.runner import ModelRunner
from tests import tiny
from tests.tiny import (
    assert_idle,
    assert_matches,
    edit_config,
    edit_weights,
    greedy,
    prompts,
    save_model,
    seeded,
    tokens,
)

FEW_TOKENS = dict.fromkeys(b"abc", 30)  # A random model repeats itself only if it has few tokens to choose from.
TIGHT = {"num_device_blocks": 8, "num_cpu_blocks": 4, "max_num_batched_tokens": 24, "plugins": ["tests.faults"]}


@pytest.fixture(scope="module")
def draft(model, tmp_path_factory):
    """The model with a little noise, and a shorter context."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("draft"), dirs_exist_ok=True)
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    edit_weights(folder, lambda weights: {name: each + 0.01 * noise(each.shape) for name, each in weights.items()})
    edit_config(folder, max_position_embeddings=80)
    return str(folder)


@pytest.fixture(scope="module", params=["ngram", "draft"])
def config(request, draft):
    return {"num_speculative_tokens": 4} | ({"method": "ngram"} if request.param == "ngram" else {"model": draft})


@pytest.fixture(scope="module")
def speculating(start, config):
    with start(speculative_config=config, **TIGHT) as llm:
        yield llm


@pytest.fixture(scope="module")
def llm(start):
    with start(speculative_config={"method": "none"}, plugins=["tests.faults"]) as llm:
        yield llm
        assert not llm.stats().draft_tokens


def answers(llm, batch, params):
    return [(c.token_ids, c.text, c.finish_reason) for r in llm.generate(batch, params, False) for c in r.outputs]


@pytest.mark.parametrize(
    "params",
    [
        greedy(60, logit_bias=FEW_TOKENS),
        seeded(60, logit_bias=FEW_TOKENS, n=2),
        seeded(60, logit_bias=FEW_TOKENS, temperature=0.6, top_k=2, stop=["abab", "cccc"]),
        seeded(60, logit_bias=FEW_TOKENS, min_tokens=30, stop_token_ids=[ord("c")]),
        seeded(60, structured_outputs={"regex": "(ab[cd]){12}"}, ignore_eos=False),
    ],
    ids=["greedy", "penalties", "stop strings", "min_tokens", "grammar"],
)
def test_draft_tokens_change_no_token_under_memory_pressure(speculating, llm, params):
    batch, before = prompts(5, 33, 40, 47), speculating.stats()
    assert answers(speculating, batch, params) == answers(llm, batch, params)
    after = speculating.stats()
    assert 0 < after.accepted_tokens - before.accepted_tokens < after.draft_tokens - before.draft_tokens
    assert after.swap_outs + after.recomputes > before.swap_outs + before.recomputes
    assert_idle(after)


def test_log_probabilities_are_the_references_and_a_rejected_draft_token_is_never_cached(speculating, model):
    (first,) = speculating.generate([[7, 8, 9] * 8], greedy(70))
    (again,) = speculating.generate([first.prompt_token_ids + first.outputs[0].token_ids], greedy())
    assert again.num_cached_tokens == 80
    assert_matches(model, [first, again])


def test_a_plugin_that_fails_after_a_wrong_draft_token_fails_nothing(speculating):
    script = list(b"abcabcabdabcabxab")
    params = SamplingParams(max_tokens=len(script), logits_processors={"script-or-raise": script})
    assert tokens(speculating.generate("abcabc", params)) == [script]


@pytest.mark.processes
def test_draft_tokens_change_no_token_in_a_split_with_a_worker_killed(start, llm, config):
    layout = {"prefill": "tp=1", "decode": "tp=2" if "model" in config else "pp=2"}
    params, batch = seeded(70, logit_bias=FEW_TOKENS), prompts(5, 20, 33)
    with start(speculative_config=config, **layout, **TIGHT) as split:
        streams = [split.stream(prompt, params) for prompt in batch]
        first = next(streams[0]).token_ids
        psutil.Process(split.stats().workers[-1].pid).kill()
        streamed = [[token for delta in stream for token in delta.token_ids] for stream in streams]
        assert [first + streamed[0], *streamed[1:]] == tokens(llm.generate(batch, params))
        stats = split.stats()
    assert stats.restarts == 1 and 0 < stats.accepted_tokens < stats.draft_tokens


def test_a_draft_that_is_the_model_is_always_right_also_when_sampling_after_a_prefix_hit(start, model):
    with start(speculative_config={"model": model, "num_speculative_tokens": 3}) as llm:
        for seed in range(2):
            llm.generate(prompts(70), seeded(41, seed=seed))
        assert llm.stats().accepted_tokens == llm.stats().draft_tokens > 50


def test_a_draft_model_is_asked_less_once_it_has_proved_dear(start, model, monkeypatch):
    def draft_tokens(price):
        """The clock moves by one for a pass of the model, and by `price` for a pass of the draft model."""
        now, forward = [0.0], ModelRunner.forward

        def timed(runner, chunks):
            now[0] += 1 if chunks[0].sampling else price
            return forward(runner, chunks)

        with start(speculative_config={"model": model}) as llm, monkeypatch.context() as patch:
            patch.setattr("minidist.engine.speculation.COST_WEIGHT", 0.3)
            patch.setattr("minidist.worker.draft.time", SimpleNamespace(perf_counter=lambda: now[0]))
            patch.setattr(ModelRunner, "forward", timed)
            llm.generate(prompts(5), seeded(150))
            return llm.stats().draft_tokens

    assert 0 < draft_tokens(price=2) < 0.7 * draft_tokens(price=0.05)


def test_a_lookup_that_finds_something_spares_the_draft_model(start, draft, monkeypatch):
    with start(speculative_config={"model": draft}) as llm:
        monkeypatch.setattr("minidist.worker.draft.fill_in_draft_tokens", None)
        llm.generate([[7] * 9], greedy(20, logit_bias={7: 100}))
        assert llm.stats().accepted_tokens > 10


@pytest.mark.parametrize(("family", "is_on"), [("llama", True), ("qwen3.5", False)])
def test_lookup_is_the_default_except_with_recurrent_layers(start, tmp_path, family, is_on):
    with start(save_model(tmp_path, family)) as llm:
        llm.generate([[7] * 9], greedy(20, logit_bias={7: 100}))
        assert (llm.stats().accepted_tokens > 10) == is_on == bool(llm.stats().draft_tokens)


def test_a_full_step_makes_no_draft_tokens(start, draft):
    with start(speculative_config={"model": draft}) as llm:
        llm.generate(prompts(*[4] * 48), greedy(8))
        assert llm.stats().draft_tokens == 0


def test_a_draft_with_another_vocabulary_is_refused(start, tmp_path):
    folder, tokenizer = save_model(tmp_path), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<other>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(ValueError, match="another vocabulary"):
        start(speculative_config={"model": folder})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {}}, "either the method ngram or a draft model"),
        ({"speculative_config": {"method": "eagle"}}, "'ngram', 'draft_model' or 'none'"),
        ({"speculative_config": {"method": "ngram", "num_speculative_token": 3}}, "Did you mean"),
        ({"speculative_config": "ngram"}, "dictionary"),
        ({"speculative_config": {"model": "x"}, "pipeline_parallel_size": 2}, "pipeline parallelism"),
    ],
)
def test_a_bad_config_is_refused_with_the_fix(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(**options)


@pytest.mark.parametrize(
    ("history", "draft_tokens"),
    [
        ([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [4, 9, 2]),  # The longest run wins over the latest.
        ([7, 8, 7, 8], [7, 8, 7]),
        ([1, 2, 3], []),
        ([256, 512, 0, 9, 1, 2], []),  # The bytes of 1, 2 appear, but across tokens.
    ],
)
def test_lookup_continues_the_longest_match(history, draft_tokens):
    assert look_up(array("i", history), longest=3, shortest=2, count=3) == draft_tokens
