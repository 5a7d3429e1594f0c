"""Hidden states and layer hooks, against transformers with hooks of its own."""

import numpy as np
import psutil
import pytest
import torch

from minidist import SamplingParams
from minidist.common.plugins import LAYER_HOOKS, LOGITS_PROCESSORS
from tests import tiny
from tests.faults import steer
from tests.tiny import assert_idle, assert_matches, greedy, prompts, tokens

STEERING = {"layer": 1, "vector": [channel % 7 - 3.0 for channel in range(48)]}
STEERED = {"layer_hooks": {"steer": STEERING}}
TIGHT = {"block_size": 4, "num_device_blocks": 24, "num_cpu_blocks": 8, "max_num_batched_tokens": 17}
TIGHT |= {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}, "plugins": ["tests.faults"]}
BATCH = prompts(40, 33, 5)


def check(folder, result, steered):
    """The choice's tokens, log-probabilities and hidden states are those of transformers."""
    model, outputs = tiny.reference(folder), {}

    def hook(module, inputs, hidden):
        layer = list(model.model.layers).index(module)
        edited = steer(hidden[0], layer, torch.arange(hidden.shape[1]), STEERING) if steered else None
        outputs[layer] = hidden[0] if edited is None else edited
        return outputs[layer][None]

    handles = [layer.register_forward_hook(hook) for layer in model.model.layers]
    try:
        assert_matches(model, [result])
    finally:
        for handle in handles:
            handle.remove()
    for choice in result.outputs:
        assert sorted(choice.hidden_states) == [0, 1, 2]
        for layer, states in choice.hidden_states.items():
            assert states.dtype == np.float32
            np.testing.assert_allclose(states, outputs[layer][:-1], atol=1e-3)


def run_mixed(llm, folder):
    """Twice, so that the cache is warm, with steered, watched and plain requests of the same prompts in one batch."""
    params = [greedy(20, hidden_states=[0, 1, 2], **STEERED), greedy(20, hidden_states=[2, 0, 1], n=2), greedy(20)]
    for _ in range(2):
        results = llm.generate([prompt for prompt in BATCH for _ in params], params * len(BATCH))
        for steered, watched, plain in zip(results[::3], results[1::3], results[2::3], strict=True):
            check(folder, steered, steered=True)
            check(folder, watched, steered=False)
            assert_matches(folder, [plain])
            assert plain.outputs[0].hidden_states is None and tokens([steered]) != tokens([plain])
    # Every token of these repeats, so the lookup always finds one. Only the plain request may draft it.
    repeating = [greedy(12, logit_bias={7: 100}, **more) for more in ({"hidden_states": [0]}, STEERED, {})]
    for each, drafts in zip(repeating, (False, False, True), strict=True):
        before = llm.stats().accepted_tokens
        llm.generate([[7] * 4], each)
        assert (llm.stats().accepted_tokens > before) == drafts
    stats = llm.stats()
    assert stats.swap_outs + stats.recomputes and stats.prefix_hit_tokens
    assert_idle(stats)


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "lfm2"])
def test_they_match_transformers_with_chunks_swap_speculation_and_a_warm_cache(start, tmp_path, family):
    with start(tiny.save_model(tmp_path, family), **TIGHT) as llm:
        run_mixed(llm, str(tmp_path))


@pytest.mark.processes
def test_they_match_on_a_split_with_tp_and_pp_and_after_a_workers_death(start, model):
    with start(prefill="pp=2", decode="tp=2,pp=2", **TIGHT) as llm:
        run_mixed(llm, model)
        request = llm.prepare(BATCH[0], greedy(50, hidden_states=[0, 1, 2], **STEERED))
        stream = request.stream(llm)
        next(stream), next(stream)
        psutil.Process(llm.stats().workers[-1].pid).kill()
        assert list(stream)[-1].hidden_states.keys() == {0, 1, 2} and llm.stats().restarts == 1
        check(model, request.result(), steered=True)

        failing, plain = llm.generate(BATCH[:2], [greedy(layer_hooks={"raise": 0}), greedy()])  # On the first stage.
        assert "ZeroDivisionError" in failing.outputs[0].error
        assert_matches(model, [plain])


@pytest.mark.parametrize(
    ("name", "error"),
    [("raise", "'raise' failed: ZeroDivisionError"), ("misshapen", "shape [5, 3]"), ("overflow", "finite")],
)
def test_a_bad_hook_fails_its_own_request_and_no_other(llm, model, name, error):
    first, failing, last = llm.generate([BATCH[2]] * 3, [greedy(), greedy(layer_hooks={name: 1}), greedy()])
    assert failing.outputs[0].finish_reason == "error" and error in failing.outputs[0].error
    assert_matches(model, [first, last])


@pytest.mark.processes
def test_what_only_the_driver_registered_fails_with_the_advice_to_make_it_a_plugin(start, monkeypatch):
    with start(worker_processes=True) as llm:
        for registry, field in [(LAYER_HOOKS, "layer_hooks"), (LOGITS_PROCESSORS, "logits_processors")]:
            monkeypatch.setitem(registry, "local", lambda *_: None)
            assert "the option plugins" in llm.generate("a", greedy(**{field: {"local": 1}}))[0].outputs[0].error


def test_a_prompt_that_is_only_read_gives_all_its_rows(llm):
    (result,) = llm.generate(BATCH[:1], SamplingParams(max_tokens=0, hidden_states=[1]))
    assert result.outputs[0].hidden_states[1].shape == (40, 48)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_states": [3]}, "to 2"),
        ({"layer_hooks": {"stear": 1}}, "Did you mean 'steer'"),
        ({"hidden_states": [0, 1], "n": 128, "max_tokens": None}, "could take 24.0 MiB"),
    ],
)
def test_what_cannot_be_given_is_refused_at_once(llm, monkeypatch, settings, message):
    monkeypatch.setattr("minidist.text.admission.MAX_HIDDEN_STATE_BYTES", 2**20)
    with pytest.raises(ValueError, match=message):
        llm.generate("a", SamplingParams(**settings))
