"""The real `openai` client against a real server."""

import json
import time
import tracemalloc

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from minidist import SamplingParams, __version__
from minidist.serving import create_app
from minidist.serving.bodies import ChatBody, CompletionBody
from minidist.serving.responses_body import ResponsesBody
from tests import tiny
from tests.processes import wait_until
from tests.serving.running import serving_here

MESSAGES = [{"role": "user", "content": "hello"}]
SAMPLING = {
    "n": 2,
    "seed": 5,
    "max_tokens": 30,
    "top_p": 0.9,
    "frequency_penalty": 0.3,
    "logit_bias": {"97": 4},
    "stop": ["aa"],
}


@pytest.fixture(params=["server", pytest.param("split_server", marks=pytest.mark.processes)])
def either(request):
    return request.getfixturevalue(request.param)


def joined(chunks, read):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + read(choice)
    return [texts[index] for index in sorted(texts)]


def test_completions_streamed_and_whole_equal_llm(either, llm):
    request = {"model": "tiny", "prompt": ["one", "two"], **SAMPLING}
    expected = [c for result in llm.generate(request["prompt"], SamplingParams(**SAMPLING)) for c in result.outputs]
    whole = either.client.completions.create(**request)
    assert [(c.text, c.finish_reason) for c in whole.choices] == [(c.text, c.finish_reason) for c in expected]
    chunks = list(either.client.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert joined(chunks, lambda choice: choice.text) == [choice.text for choice in expected]
    assert chunks[-1].choices == [] and chunks[-1].usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, sum(len(c.token_ids) for c in expected))


def test_chat_streamed_and_whole_equal_llm(either, llm):
    request = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **SAMPLING}
    expected = llm.chat(MESSAGES, SamplingParams(logprobs=2, **SAMPLING))[0].outputs
    whole = either.client.chat.completions.create(**request)
    assert [choice.message.content for choice in whole.choices] == [choice.text for choice in expected]
    for entry, token, logprobs in zip(
        whole.choices[0].logprobs.content, expected[0].token_ids, expected[0].logprobs, strict=True
    ):
        assert entry.logprob == pytest.approx(logprobs[token].logprob, abs=1e-3) and len(entry.top_logprobs) == 2
        assert entry.bytes == ([token] if token < 256 else list(entry.token.encode()))
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(either.client.chat.completions.create(**request, stream=True, stream_options=options))
    assert joined(chunks, lambda choice: choice.delta.content) == [choice.text for choice in expected]
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[0].usage.completion_tokens > 0
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 16


@pytest.mark.parametrize("bias", [None, {str(tiny.EOS): 100}])
def test_echo_scores_every_token_as_an_evaluation_harness_needs(either, model, bias):
    prompts = tiny.prompts(20, 35)
    answer = either.client.completions.create(
        model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, logit_bias=bias
    )
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        scores, expected = choice.logprobs, tiny.reference_logprobs(model, prompt)
        assert len(scores.token_logprobs) == len(prompt) + 1 and scores.token_logprobs[0] is None
        assert scores.token_logprobs[1:-1] == pytest.approx(
            [expected[i, t].item() for i, t in enumerate(prompt[1:])], abs=1e-3
        )
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(
            expected.amax(-1).tolist(), abs=1e-3
        )


@pytest.mark.parametrize("how", [{}, {"encoding_format": "float"}])
def test_embeddings_equal_llm(either, llm, how):
    answer = either.client.embeddings.create(model="tiny", input=["a", "b c"], **how)
    assert [item.embedding for item in answer.data] == [pytest.approx(v, abs=1e-4) for v in llm.embed(["a", "b c"])]


@pytest.mark.processes
def test_a_worker_killed_in_mid_stream_is_only_a_pause(split_server, llm):
    restarts, victim = split_server.stats()["restarts"], split_server.stats()["workers"][-1]["pid"]
    stream = split_server.client.completions.create(
        model="tiny", prompt="hi", max_tokens=450, seed=1, stream=True, extra_body={"ignore_eos": True}
    )
    first = next(stream)
    psutil.Process(victim).kill()
    wait_until(lambda: split_server.call("/health")[0] == 503)
    expected = llm.generate("hi", SamplingParams(max_tokens=450, seed=1, ignore_eos=True))[0].outputs[0].text
    assert joined([first, *stream], lambda choice: choice.text) == [expected]
    assert (
        wait_until(lambda: split_server.call("/health")[0] == 200) and split_server.stats()["restarts"] == restarts + 1
    )


def test_the_small_routes(server):
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    assert server.call("/tokenize", {"prompt": "hi"})[1] == {
        "count": 3,
        "max_model_len": 512,
        "tokens": [tiny.BOS, 104, 105],
    }
    assert server.call("/tokenize", {"messages": MESSAGES})[1]["tokens"].count(tiny.BOS) == 1
    assert server.call("/detokenize", {"tokens": [104, 105]})[1] == {"prompt": "hi"}
    assert server.call("/tokenizer_info")[1].items() >= {"eos_token": "</s>", "chat_template": tiny.TEMPLATE}.items()
    assert server.call("/version")[1] == {"version": __version__}


def test_metrics_count_what_was_served_and_the_log_holds_no_prompt(server, caplog):
    caplog.set_level("INFO", "minidist")

    def metrics():
        samples = [s for family in text_string_to_metric_families(server.call("/metrics")[1]) for s in family.samples]
        return {s.name.removeprefix("minidist:"): s.value for s in samples}

    before = metrics()
    answer = server.client.completions.create(
        model="tiny", prompt="my secret", max_tokens=5, extra_body={"ignore_eos": True}
    )
    wait_until(lambda: answer.id in caplog.text)
    gained = {name: value - before[name] for name, value in metrics().items()}
    assert (gained["prompt_tokens_total"], gained["generation_tokens_total"], gained["request_success_total"]) == (
        10,
        5,
        1,
    )
    assert (gained["time_to_first_token_seconds_count"], gained["inter_token_latency_seconds_count"]) == (1, 4)
    assert (gained["request_queue_time_seconds_count"], gained["e2e_request_latency_seconds_count"]) == (1, 1)
    parts = gained["time_to_first_token_seconds_sum"] + gained["inter_token_latency_seconds_sum"]
    assert parts <= gained["e2e_request_latency_seconds_sum"]
    if time.get_clock_info("monotonic").resolution < 1e-3:  # Before Python 3.13, Windows' clock ticks every 16 ms.
        assert 0 < gained["request_queue_time_seconds_sum"] < parts
    assert server.call("/forged%0AERROR")[0] == 404
    wait_until(lambda: r"'/forged\nERROR' 404" in caplog.text)
    assert "my secret" not in caplog.text and "/metrics" not in caplog.text


CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD = [
    (COMPLETE, b'{"prompt": ', 400, None, "not valid JSON"),
    (COMPLETE, b"\xff\xfe\xfd", 400, None, "not valid JSON"),
    (COMPLETE, b"[]", 400, None, "JSON object"),
    (COMPLETE, b"[" * 100_000, 400, None, "nested deeper"),
    (COMPLETE, b" " * (2**24 + 1), 413, None, "16 MiB"),
    (COMPLETE, b'{"prompt": "a", "temperature": NaN}', 400, "temperature", "greater than or equal to 0"),
    (COMPLETE, {}, 400, "prompt", "required"),
    (COMPLETE, {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens", "integer"),
    (COMPLETE, {"prompt": "a", "model": "gpt-4"}, 404, "model", "tiny"),
    (COMPLETE, {"prompt": "a" * 600, "stream": True}, 400, "prompt", "maximum context length"),
    (COMPLETE, {"prompt": [999]}, 400, "prompt", "token ids"),
    (COMPLETE, {"prompt": "\ud800"}, 400, "prompt", "Unicode"),
    (COMPLETE, {"prompt": "a", "n": 129}, 400, "n", "128"),
    (COMPLETE, {"prompt": ["a"] * 2049}, 400, "prompt", "2048"),
    (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, 400, "n", "4,096"),
    (COMPLETE, {"prompt": "a", "n": 128, "logprobs": 100, "max_tokens": 500}, 400, "logprobs", "4,000,000"),
    (COMPLETE, {"prompt": "a", "suffix": "b"}, 400, "suffix", "not supported"),
    (COMPLETE, {"prompt": "a", "best_of": 3}, 400, "best_of", "equals n"),
    (COMPLETE, {"prompt": "a", "logits_processors": {"raise": 0}}, 422, None, "ZeroDivisionError"),
    (COMPLETE, b"{%s}" % b",".join(b'"%d":0' % i for i in range(100_001)), 400, None, "100,000 fields"),
    (COMPLETE, b'{"prompt":[%s[1]]}' % (b"[1]," * 2_000_000), 400, None, "1,000,000 arrays"),
    (COMPLETE, {"prompt": "a"} | dict.fromkeys(map(str, range(9000)), 0), 400, "0", "not supported"),
    (COMPLETE, {"prompt": "a", "guided_json": {}}, 400, "guided_json", "structured_outputs"),
    (CHAT, {"messages": MESSAGES, "chat_template": "{{ 1 }}"}, 400, "chat_template", "--chat-template"),
    (CHAT, {"messages": MESSAGES, "modalities": ["audio"]}, 400, "modalities", "['audio'] is not supported"),
    (CHAT, {"messages": MESSAGES, "stor": True}, 400, "stor", "not supported"),
    (CHAT, {"messages": MESSAGES, "repeat_penalty": 1.1}, 400, "repeat_penalty", "'repetition_penalty'"),
    (COMPLETE, {"prompt": "a", "n_predict": 5}, 400, "n_predict", "Send max_tokens."),
    (
        CHAT,
        {"messages": [{"role": "user", "content": 5}]},
        400,
        "messages",
        "messages.0.content must be a valid string",
    ),
    ("/api/chat", {}, 404, None, "not ollama's"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "messages", "content"),
    ("/tokenize", {"prompt": "a" * (2**21 + 1)}, 400, "prompt", "2,097,152 characters"),
    ("/chat/completions", {}, 404, None, "Did you mean /v1/chat/completions?"),
    ("/v1/responses/resp_1", None, 404, None, "stores nothing"),
    (CHAT, {"messages": IMAGE}, 400, "messages", "image_url"),
    (CHAT, {"messages": []}, 400, "messages", "at least 1"),
    ("/v1/embeddings", {"input": ""}, 400, "input", "empty"),
    ("/v1/embeddings", {"input": "a", "dimensions": 3}, 400, "dimensions", "not supported"),
    ("/detokenize", {"tokens": [2**70]}, 400, "tokens", "token ids"),
    (COMPLETE, None, 405, None, "not allowed"),
]


@pytest.mark.parametrize(
    ("path", "body", "status", "param", "message"), BAD, ids=[f"{case[3]}-{case[4]}" for case in BAD]
)
def test_a_bad_request_gets_an_error_that_names_the_field(server, path, body, status, param, message):
    answered, content = server.call(path, body)
    assert (answered, content["error"]["param"]) == (status, param) and message in content["error"]["message"]
    assert set(content["error"]) == {"message", "type", "param", "code"}


def test_null_means_absent_and_messages_may_carry_extra_keys(server):
    body = {
        "messages": [MESSAGES[0] | {"name": "x", "tool_calls": None}],
        "stop": None,
        "tools": None,
        "max_completion_tokens": 0,
    }
    status, answer = server.call(CHAT, body)
    assert (status, answer["usage"]["completion_tokens"]) == (200, 0)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)

BRIEF = {"logit_bias": {tiny.EOS: 6}}  # In case the limit on tokens is drawn as null.
VALID = [
    (COMPLETE, CompletionBody, {"prompt": "a", "max_tokens": 2} | BRIEF),
    (CHAT, ChatBody, {"messages": MESSAGES, "max_tokens": 2} | BRIEF),
    ("/v1/responses", ResponsesBody, {"input": "a", "max_output_tokens": 2} | BRIEF),
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_no_body_causes_a_500(server, data):
    path, schema, body = data.draw(st.sampled_from(VALID))
    fields = data.draw(st.dictionaries(st.sampled_from(sorted(schema.model_fields)), ANY_JSON, max_size=2))
    assert server.call(path, body | fields)[0] < 500


def test_the_app_can_be_mounted_and_says_when_a_model_has_no_template(start, tmp_path):
    with start(tiny.save_model(tmp_path, "gpt2", template=None)) as llm:
        client = Client(DispatcherMiddleware(None, {"/llm": create_app(llm)}))
        assert client.post("/llm" + COMPLETE, json={"prompt": "a"}).status_code == 200
        refused = client.post("/llm" + CHAT, data=json.dumps({"messages": MESSAGES}))
        assert refused.status_code == 400 and "no chat template" in refused.json["error"]["message"]


def test_an_overflow_has_the_code_and_words_that_frameworks_look_for(server):
    long = "a" * 600
    bodies = {COMPLETE: {"prompt": long}, CHAT: {"messages": [{"role": "user", "content": long}]}}
    for path, body in (bodies | {"/v1/responses": {"input": long}, "/v1/embeddings": {"input": long}}).items():
        error = server.call(path, body)[1]["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", *body)
        assert "maximum context length" in error["message"]


def test_the_fields_that_vllm_adds_are_honoured(server):
    script = {"logits_processors": {"script": list(b"abcdef")}, "max_tokens": 6, "return_token_ids": True}
    body = script | {"prompt": "12345", "truncate_prompt_tokens": 2, "stop": "cd", "include_stop_str_in_output": True}
    (choice,) = server.call(COMPLETE, body)[1]["choices"]
    assert (choice["text"], choice["stop_reason"], choice["token_ids"]) == ("abcd", "cd", list(b"abcd"))
    assert choice["prompt_token_ids"] == list(b"45")

    answer = server.call(CHAT, script | {"messages": MESSAGES, "add_special_tokens": True, "prompt_logprobs": 0})[1]
    assert answer["prompt_token_ids"][:3] == [tiny.BOS, tiny.BOS, ord("u")]
    assert [int(*position) for position in answer["prompt_logprobs"][1:]] == answer["prompt_token_ids"][1:]

    def cached(salt):
        body = {"prompt": "a salted prompt of more than a block", "max_tokens": 1, "cache_salt": salt}
        return server.call(COMPLETE, body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("one", "one", "two", None)] == [0, 32, 0, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_text_offsets_point_into_the_text(server, stream):
    script = {"logits_processors": {"script": list("é!".encode())}}
    answer = server.client.completions.create(
        model="tiny", prompt="a猫b", echo=True, logprobs=0, max_tokens=3, stream=stream, extra_body=script
    )
    choices = [part.choices[0] for part in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == "a猫bé!"
    assert [offset for choice in choices for offset in choice.logprobs.text_offset] == [0, 0, 1, 1, 1, 2, 3, 3, 4]


def test_a_large_answer_is_never_held_whole(llm):
    body = {"messages": MESSAGES, "n": 8, "max_tokens": 40, "ignore_eos": True, "logprobs": True, "top_logprobs": 100}
    with create_app(llm).test_client().post(CHAT, json=body, buffered=False) as response:
        tracemalloc.start()
        entries = sum(piece.count(b'"logprob":') for piece in response.response)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert entries == 8 * 40 * 101 and peak < entries * 20  # An entry takes about 55 bytes as JSON.


def test_the_checkpoints_sampling_defaults_fill_in_what_a_body_leaves_out(start, tmp_path):
    settings = tmp_path / "generation_config.json"
    tiny.save_model(tmp_path)
    settings.write_text(json.dumps(json.loads(settings.read_text("utf-8")) | {"do_sample": True, "top_k": 1}))
    with start(tmp_path) as llm, serving_here(llm) as server:

        def num_answers(**more):
            answers = [server.call(COMPLETE, {"prompt": "a", "seed": seed} | more)[1] for seed in range(4)]
            return len({answer["choices"][0]["text"] for answer in answers})

        assert (num_answers(), num_answers(top_k=None), num_answers(top_k=0)) == (1, 1, 4)
        assert (
            server.call("/openapi.json")[1]["components"]["schemas"]["ChatBody"]["properties"]["top_k"]["default"] == 1
        )


def test_a_model_answers_under_each_of_its_names(llm):
    with serving_here(llm, served_model_name=["one", "two"]) as server:
        assert [card.id for card in server.client.models.list()] == ["one", "two"]
        answers = [
            server.call(COMPLETE, {"prompt": "a", "max_tokens": 1, "model": name}) for name in (None, "two", "3")
        ]
    assert [answer.get("model", status) for status, answer in answers] == ["one", "two", 404]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/v1/messages", "/v1/messages/count_tokens"])
def test_a_client_of_anthropics_protocol_hears_what_works_though_it_sends_no_bearer_token(server, path):
    status, answer = server.call(path, {"messages": MESSAGES}, key="")
    assert status == 404 and f"OpenAI client, such as the openai package, with the base URL {server.url}/v1." in str(
        answer
    )


def test_the_tokens_that_a_checkpoint_suppresses_stay_so_beside_a_bodys_own_biases(start, tmp_path):
    settings = tmp_path / "generation_config.json"
    tiny.save_model(tmp_path)
    settings.write_text(json.dumps(json.loads(settings.read_text("utf-8")) | {"suppress_tokens": [97]}))
    with start(tmp_path) as llm, serving_here(llm) as server:
        body = {"prompt": "a", "max_tokens": 40, "seed": 0, "temperature": 2, "allowed_token_ids": [97, 98, 99]}
        for bias, expected in (({}, "bc"), ({"98": 100}, "b"), ({"97": 100}, "bc")):
            assert set(server.call(COMPLETE, body | {"logit_bias": bias})[1]["choices"][0]["text"]) == set(expected)


def test_a_token_that_was_ruled_out_has_a_log_probability_that_json_can_hold(start):
    only = {"allowed_token_ids": [97], "max_tokens": 1}
    with start(logprobs_mode="processed_logprobs") as llm, serving_here(llm) as server:
        completion = server.call(COMPLETE, only | {"prompt": "a", "logprobs": 3})[1]["choices"][0]["logprobs"]
        chat = server.call(CHAT, only | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3})[1]["choices"][0]
    assert set(completion["top_logprobs"][0].values()) == {0, -9999}
    assert [entry["logprob"] for entry in chat["logprobs"]["content"][0]["top_logprobs"]] == [0, -9999, -9999]
