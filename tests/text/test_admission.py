"""What a caller may give as a prompt and its parameters, and what comes back."""

import enum
import gc
import json
import pickle
import shutil
import weakref
from collections import defaultdict, namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from minidist import SamplingParams, StructuredOutputsParams
from minidist.common.errors import PromptTooLong
from tests import tiny
from tests.text.chatting import ASK

ONE = SamplingParams(max_tokens=1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"prompt": "a"}, [[tiny.BOS, 97]]),
        ([{"prompt_token_ids": [5, 6]}, "a"], [[5, 6], [tiny.BOS, 97]]),
        (np.array(["a", "b"]), [[tiny.BOS, 97], [tiny.BOS, 98]]),
        (pd.Series(["a", "b"], index=[7, 3]), [[tiny.BOS, 97], [tiny.BOS, 98]]),
        (np.array([5, 6]), [[5, 6]]),
        ([np.int64(5), np.int64(6)], [[5, 6]]),
        ([np.array([5]), np.array([6, 7])], [[5], [6, 7]]),
    ],
    ids=range(7),
)
def test_prompts_come_in_many_forms(llm, given, expected):
    assert [result.prompt_token_ids for result in llm.generate(given, ONE, lora_request=None)] == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"promt": "a"}, "Did you mean 'prompt'"),
        ({}, "a string or a list of token ids"),
        (pd.Series(["a", None]), "a string or a list of token ids"),
        (pd.DataFrame({"prompt": ["a"]}), "prompts must be"),
        (b"bytes", "prompts must be"),
    ],
    ids=range(5),
)
def test_what_is_no_prompt_is_refused(llm, given, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(given)


def test_vllms_keywords_are_taken_or_refused_with_the_fix(llm):
    assert SamplingParams(best_of=1, guided_decoding={"regex": "a"}).structured_outputs.regex == "a"
    with pytest.raises(ValueError, match="cumulative_logprob"):
        SamplingParams(best_of=3)
    with pytest.raises(TypeError, match="temprature"):
        SamplingParams(temprature=0)
    with pytest.raises(ValueError, match="adapter as the model"):
        llm.generate("a", lora_request="adapter")
    with pytest.raises(ValueError, match="plain prompt 'tools'"):
        llm.stream("a", tools=[])


@pytest.mark.parametrize(
    "bad",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": [tiny.VOCAB]},
        {"allowed_token_ids": [-1]},
        {"allowed_token_ids": [True]},
        {"bad_words": [""]},
        {"bad_words": ["x" * 129]},
        {"truncate_prompt_tokens": 0},
    ],
)
def test_a_field_that_was_changed_to_something_bad_is_refused_on_submitting(llm, bad):
    params, ((name, value),) = SamplingParams(), bad.items()
    setattr(params, name, value)
    with pytest.raises(ValueError, match=name):
        llm.generate("a", params)


def test_neither_a_clone_nor_a_request_shares_anything_with_its_parameters(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]), stop=["!"])
    clone, stream = params.clone(), llm.stream("a", params)
    params.structured_outputs.choice[0] = "no"
    params.stop.append("e")
    assert (clone.structured_outputs.choice, clone.stop) == (["yes"], ["!"])
    assert "".join(delta.text for delta in stream) == "yes"
    assert llm.generate("a", params)[0].outputs[0].text == "no"


def test_a_clone_can_be_sent_to_a_worker_whatever_classes_the_caller_used():
    class Mine(SamplingParams):
        pass

    class Text(str):
        pass

    one, pair = enum.IntEnum("Number", "one").one, namedtuple("Pair", "a b")
    argument = defaultdict(lambda: 0, {one: pair(Text("x"), [one, 0.5, None])})
    sent = pickle.loads(pickle.dumps(Mine(stop=Text("!"), n=one, logits_processors={"p": argument}).clone()))
    assert sent == SamplingParams(stop=["!"], logits_processors={"p": {1: ("x", [1, 0.5, None])}})


def test_truncating_with_the_callers_tokenizer_leaves_the_engines_alone(llm):
    assert len(llm.get_tokenizer()("x" * 99, truncation=True, max_length=8).input_ids) == 8
    assert len(llm.tokenizer.encode("x" * 40_000)) == 40_001


def test_a_finished_request_is_freed_without_the_garbage_collector(llm):
    gc.disable()
    try:
        result = weakref.ref(llm.generate("a", ONE, use_tqdm=False)[0])
        llm.generate("b", ONE, use_tqdm=False)  # By now the engine's thread has let go of the first.
        assert result() is None
    finally:
        gc.enable()


def test_a_long_prompt_is_refused_in_the_words_that_frameworks_know_or_cut_on_request(llm):
    with pytest.raises(PromptTooLong, match=r"at least .* maximum context length is 512 tokens") as refusal:
        llm.chat([{"role": "user", "content": "x" * 10**7}])
    assert refusal.value.field == "messages"
    text = "x" * 600 + "end"
    few, most = llm.generate([text] * 2, [SamplingParams(max_tokens=2, truncate_prompt_tokens=k) for k in (3, -1)])
    assert (few.prompt, few.prompt_token_ids, len(most.prompt_token_ids)) == (None, [*b"end"], 510)


def test_a_salt_or_a_reset_keeps_a_prompt_from_what_others_cached(llm):
    def cached(salt=None):
        prompt = {"prompt_token_ids": tiny.prompts(20, seed=99)[0], "cache_salt": salt}
        return llm.generate(prompt, ONE)[0].num_cached_tokens

    assert [cached(), cached(), cached("mine"), cached("mine")] == [0, 16, 0, 16]
    assert llm.reset_prefix_cache()
    assert [cached(), cached("mine"), cached()] == [0, 0, 16]


def test_a_result_has_vllms_fields(llm):
    (result,) = llm.generate("a", tiny.greedy(3, allowed_token_ids=[98], prompt_logprobs=0))
    (choice,) = result.outputs
    assert result.finished and result.prompt_logprobs[1][97].decoded_token == "a"
    assert choice.cumulative_logprob == pytest.approx(sum(position[98].logprob for position in choice.logprobs))
    assert choice.logprobs[0][98].decoded_token == llm.get_tokenizer().decode([98]) == "b"


def test_the_checkpoints_sampling_defaults_fill_in_only_what_is_left_out(start, model, tmp_path):
    def num_answers(llm, params):
        return len({tuple(ids) for ids in tiny.tokens(llm.chat([ASK] * 4, params))})

    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 1, "temperature": 0.5, "top_p": None}))
    with start(tmp_path, seed=0) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(top_k=1, temperature=0.5)
        assert (num_answers(llm, None), num_answers(llm, SamplingParams())) == (1, 4)
    with start(tmp_path, seed=0, generation_config="vllm") as llm:
        assert num_answers(llm, None) == 4
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 7}))
    with pytest.raises(ValueError, match=r"generation config .* top_p must be"):
        start(tmp_path)


def test_a_model_with_no_head_embeds_but_does_not_generate(start, llm, model, tmp_path):
    transformers.AutoModel.from_pretrained(model).save_pretrained(tmp_path)
    with start(tmp_path) as headless:
        assert headless.embed([5, 6])[0] == pytest.approx(llm.embed([5, 6])[0], abs=1e-5)
        with pytest.raises(ValueError, match="no output head"):
            headless.generate([5, 6], SamplingParams(max_tokens=0, prompt_logprobs=0))


@pytest.mark.parametrize(
    "layers", [[-1, 2, 0, -2], np.array([-1, 0]), torch.tensor([-3]), range(-2, 0), {1: 0}.keys()], ids=str
)
def test_layers_count_from_either_end_and_come_back_as_they_were_asked_for(llm, layers):
    every, asked = (
        llm.generate("abc", tiny.greedy(2, hidden_states=some))[0].outputs[0].hidden_states
        for some in ([0, 1, 2], layers)
    )
    assert list(asked) == [int(layer) for layer in layers]
    assert all(np.array_equal(states, every[layer % 3]) for layer, states in asked.items())
    with pytest.raises(ValueError, match="from 0 to 2, or from -1 to -3"):
        llm.generate("abc", tiny.greedy(hidden_states=[-4]))


def test_a_hooks_argument_may_hold_arrays_and_tensors(llm):
    def steered(layer, vector):
        return tiny.tokens(llm.generate("abc", tiny.greedy(layer_hooks={"steer": {"layer": layer, "vector": vector}})))

    vector = [channel % 7 - 3.0 for channel in range(48)]
    expected = steered(1, vector)
    assert expected != tiny.tokens(llm.generate("abc", tiny.greedy()))
    assert steered(np.int64(1), np.array(vector, np.float32)) == expected
    assert steered(torch.tensor(1), torch.tensor(vector, dtype=torch.bfloat16, requires_grad=True)) == expected
    for wrong, words in ((np.zeros(2**19), "too large"), (np.array([1j]), "plain data"), (object(), "plain data")):
        with pytest.raises(ValueError, match=words):
            steered(1, wrong)


@pytest.mark.parametrize("is_for_embedding", [False, True])
def test_the_first_embedding_of_a_model_that_was_not_trained_for_it_brings_advice(
    start, model, tmp_path, caplog, is_for_embedding
):
    caplog.set_level("INFO", "minidist")
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    if is_for_embedding:
        (tmp_path / "modules.json").write_text("[]")
    with start(tmp_path) as llm:
        llm.embed(["a", "b"])
    assert caplog.text.count("makes poor embeddings") == (not is_for_embedding)
