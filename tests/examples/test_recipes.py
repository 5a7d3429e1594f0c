"""The recipes for research, on a tiny model."""

import json
import statistics

import pytest
import torch

from examples.recipes import logit_lens, policy_gradient, steering
from minidist import LLM
from minidist.cli import main
from tests import tiny
from tests.serving.running import serving_here
from tests.tiny import greedy, tokens


@pytest.fixture(autouse=True)
def in_float32(start, monkeypatch):
    """The recipes leave the device and the number type to the engine."""
    for recipe in (logit_lens, policy_gradient, steering):
        monkeypatch.setattr(recipe, "LLM", start)


def test_the_policy_gradient_raises_the_reward_of_what_the_engine_samples(model):
    rewards = policy_gradient.main(model, learning_rate=3e-2)
    assert statistics.mean(rewards[:2]) < 0.3 and statistics.mean(rewards[-2:]) > 0.8


def test_the_policy_gradient_stops_if_the_sampler_is_not_the_trainers_policy(model, monkeypatch):
    monkeypatch.setattr(LLM, "update_weights", lambda llm, weights: None)
    with pytest.raises(AssertionError, match="nats from the trainer"):
        policy_gradient.main(model, steps=2)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.processes)])
@torch.no_grad()
def test_steering_gives_the_tokens_of_transformers_with_the_same_direction_added(model, ranks):
    results = steering.main(model, layer=1, strengths=(-8, 0, 8), tensor_parallel_size=ranks)
    reference, prompt = tiny.reference(model), torch.tensor([results[0].prompt_token_ids])

    def mean_state(texts):
        outputs = [reference(torch.tensor([[tiny.BOS, *text.encode()]]), output_hidden_states=True) for text in texts]
        return torch.stack([output.hidden_states[2][0, 1:].mean(0) for output in outputs]).mean(0)

    def steered(vector):
        def add(module, inputs, hidden):
            hidden[:, 1:] += vector

        with reference.model.layers[1].register_forward_hook(add):
            return reference.generate(prompt, max_new_tokens=20, use_cache=False)[0, prompt.shape[1] :].tolist()

    direction = mean_state(steering.HAPPY) - mean_state(steering.SAD)
    assert tokens(results) == [steered(strength * direction) for strength in (-8, 0, 8)]
    assert len(set(map(tuple, tokens(results)))) == 3


@torch.no_grad()
def test_the_lens_shows_each_layers_prediction_and_ends_at_the_models_own(model):
    reference = tiny.reference(model)
    output = reference(torch.tensor([[tiny.BOS, *logit_lens.PROMPT.encode()]]), output_hidden_states=True)
    early = [reference.lm_head(reference.model.norm(states[0, -1])) for states in output.hidden_states[1:-1]]
    expected = torch.stack([*early, output.logits[0, -1]]).log_softmax(-1)
    assert torch.allclose(logit_lens.main(model).log(), expected, atol=1e-3)


@pytest.fixture(scope="module")
def hooked(start):
    """An engine with the steering plugin, a row that asks for it, and that row's text."""
    hooks = {"add_vector": {"layer": 1, "vector": [channel % 7 - 3.0 for channel in range(48)]}}
    with start(plugins=["examples.plugins.add_vector"]) as llm:
        steered, plain = (llm.generate("hello", greedy(layer_hooks=each))[0].outputs[0].text for each in (hooks, None))
        assert steered != plain
        yield llm, {"prompt": "hello", "max_tokens": 8, "temperature": 0, "layer_hooks": hooks}, steered


def test_the_server_takes_layer_hooks_and_refuses_hidden_states(hooked):
    llm, row, steered = hooked
    with serving_here(llm) as server:
        assert server.call("/v1/completions", row)[1]["choices"][0]["text"] == steered
        status, answer = server.call("/v1/completions", row | {"hidden_states": [0]})
    assert status == 400 and "hidden_states: This field is not supported" in answer["error"]["message"]


def test_a_file_of_rows_may_ask_for_layer_hooks_but_not_for_hidden_states(model, hooked, tmp_path):
    _, row, steered = hooked
    rows, results = tmp_path / "rows.jsonl", tmp_path / "results.jsonl"
    lines = [row, row | {"layer_hooks": None}, row | {"hidden_states": [0]}]
    rows.write_text("".join(json.dumps(line) + "\n" for line in lines))
    flags = ["--device", "cpu", "--dtype", "float32", "--plugins", "examples.plugins.add_vector"]
    flags += ["--layer-hooks", json.dumps(row["layer_hooks"])]
    main(["run", "--model", model, "--input", str(rows), "--output", str(results), *flags])
    by_field, by_flag, refused = map(json.loads, results.read_bytes().splitlines())
    assert by_field["text"] == by_flag["text"] == steered and "only in Python" in refused["error"]
