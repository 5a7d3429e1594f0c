import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from minidist import SamplingParams
from minidist.common.plans import Sampling
from minidist.common.plugins import LOGITS_PROCESSORS
from minidist.text.choice import PackedLogprobs
from minidist.worker.sampler import Row, sample

LOGITS = 3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))


def run(logits, rows, positions=None):
    positions = positions or [0] * len(rows)
    return sample(logits.clone(), [Row(*pair) for pair in zip(positions, rows, strict=True)])


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        ({"top_k": 20, "top_p": 0.7}, [TopKLogitsWarper(20), TopPLogitsWarper(0.7)]),
    ],
    ids=["plain", "top_p", "top_k", "min_p", "top_k and top_p"],
)
def test_samples_follow_transformers_distribution(settings, warpers):
    count, expected = 8000, LOGITS / 1.3
    for warper in warpers:
        expected = warper(None, expected)
    expected = expected.softmax(-1)[0]
    params = SamplingParams(temperature=1.3, **settings)
    rows = [Sampling(params, seed=i % 80) for i in range(count)]
    results = run(LOGITS.expand(count, -1), rows, positions=[i // 80 for i in range(count)])
    seen = torch.tensor([result.token_id for result in results]).bincount(minlength=600) / count
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 5 * (expected / count).sqrt() + 2 / count).all()


def test_a_rejected_draw_does_not_skew_the_distribution_towards_its_group():
    weights = torch.zeros(1, 512)
    weights[0, [0, 256, 1, 2]] = torch.tensor([0.3, 0.3, 0.2, 0.2])  # Both tokens outside the top 50% are in group 0.
    rows = [Sampling(SamplingParams(top_p=0.5), seed) for seed in range(8000)]
    drawn = [result.token_id for result in run(weights.log().expand(8000, -1), rows)]
    assert set(drawn) == {0, 256} and drawn.count(0) / 8000 == pytest.approx(0.5, abs=0.025)


def test_a_draw_does_not_depend_on_its_neighbours():
    settings = [{}, {"top_p": 0.3}, {"temperature": 0}, {"top_k": 7}, {"min_p": 0.2}, {"temperature": 1e300 / 2}] * 10
    rows = [Sampling(SamplingParams(**each), seed) for seed, each in enumerate(settings)]
    together = [result.token_id for result in run(LOGITS.expand(60, -1), rows)]
    assert together == [run(LOGITS, [draw])[0].token_id for draw in rows]


def test_penalties_and_bias_change_the_choice_but_not_the_logprobs(monkeypatch):
    seen = []
    monkeypatch.setitem(LOGITS_PROCESSORS, "spy", lambda logits, *_: seen.append(logits.clone()))
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    params = SamplingParams(temperature=0, logit_bias={9: 100}, logprobs=3, logits_processors={"spy": 0}, **penalties)
    history = [1, 2, 3, 3, 4, 4, 4]
    _, result = run(
        LOGITS.expand(2, -1), [Sampling(SamplingParams(), 0), Sampling(params, 0, (), None, history[:3], history[3:])]
    )

    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([history]), LOGITS)[0]
    expected[[3, 4, 9]] += torch.tensor([-0.75, -1.25, 100])
    torch.testing.assert_close(seen[0], expected)
    (logprobs,) = PackedLogprobs(str, [result.logprobs])
    assert list(logprobs) == [9, *LOGITS[0].topk(3).indices.tolist()]
    assert logprobs[9].logprob == pytest.approx(LOGITS.log_softmax(-1)[0, 9].item())
    assert logprobs[9].rank == (LOGITS[0] >= LOGITS[0, 9]).sum()


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: row[None], lambda row: row.double().numpy()])
def test_a_row_that_a_logits_processor_returns_is_used(monkeypatch, wrap):
    monkeypatch.setitem(LOGITS_PROCESSORS, "invert", lambda logits, *_: wrap(-logits))
    (result,) = run(LOGITS, [Sampling(SamplingParams(temperature=0, logits_processors={"invert": 0}), 0)])
    assert result.token_id == LOGITS.argmin()


@pytest.mark.parametrize("vocab", [600, 599])
def test_only_what_a_mask_allows_is_drawn_whatever_the_bias(vocab):
    allowed = np.isin(np.arange(vocab), [3, 8, vocab - 1])
    mask, params = np.packbits(allowed, bitorder="little").tobytes(), SamplingParams(temperature=9, logit_bias={5: 100})
    rows = [Sampling(params, seed, mask=mask if seed else None) for seed in range(200)]
    free, *masked = run(LOGITS[:, :vocab].expand(200, -1) * 0.1, rows)
    assert {result.token_id for result in masked} == {3, 8, vocab - 1} and free.token_id == 5


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"temperature": 0, "top_k": 2}, []),
        ({"temperature": 0.7}, [TemperatureLogitsWarper(0.7)]),
        ({"top_k": 1}, [TopKLogitsWarper(1)]),
        ({"temperature": 2.0, "min_p": 0.1}, [TemperatureLogitsWarper(2.0), MinPLogitsWarper(0.1)]),
        ({"top_k": 20, "top_p": 0.7}, [TopKLogitsWarper(20), TopPLogitsWarper(0.7)]),
    ],
)
def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(settings, warpers):
    history = LOGITS[0].topk(2).indices.tolist()
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([history]), LOGITS)
    for warper in warpers:
        expected = warper(None, expected)
    params = SamplingParams(logprobs=30, repetition_penalty=1.5, **settings)
    rows = [Row(0, Sampling(params, seed, prompt_ids=history)) for seed in range(20)]
    neighbour = Row(0, Sampling(SamplingParams(top_p=0.2, logprobs=0), 0))
    *results, _ = sample(LOGITS.expand(21, -1).clone(), [*rows, neighbour], processed_logprobs=True)
    for result in results:
        (logprobs,) = PackedLogprobs(str, [result.logprobs])
        found = {token: entry.logprob for token, entry in logprobs.items()}
        assert found == pytest.approx({token: expected.log_softmax(-1)[0, token].item() for token in found}, abs=1e-5)
        assert found[result.token_id] > -torch.inf


def test_the_reference_ops_draw_the_same_tokens(monkeypatch):
    rows = [Sampling(SamplingParams(top_p=0.5), seed) for seed in range(200)]
    tuned = run(LOGITS.expand(200, -1), rows)
    monkeypatch.setenv("MINIDIST_PLAIN_OPS", "1")
    assert run(LOGITS.expand(200, -1), rows) == tuned
