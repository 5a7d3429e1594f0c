"""Schemas, tools, reasoning and the Responses API, through the `openai` client and against its own types."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from minidist.serving.batch import batch_job
from tests import tiny
from tests.serving.running import serving_here

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
TEMPLATE = (
    "{{ greeting }}{{ reasoning_effort }}{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
QUESTION = [{"role": "user", "content": "Weather?"}]
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": PLACE}
TOOLS, FLAT_TOOLS = [{"type": "function", "function": FUNCTION}], [{"type": "function", **FUNCTION}]
CALLS = "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in ("Oslo", "Lima")
)
EVERYTHING = f"<think>Hm, 猫.</think>Wait.{CALLS}"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    sunny: bool


@pytest.fixture(scope="module")
def engine(start, tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("thinker"), template=TEMPLATE, max_position_embeddings=2048)
    with start(folder, plugins=["tests.faults"]) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(engine):
    with serving_here(engine) as server:
        yield server


def saying(text):
    return {"logits_processors": {"script": [*text.encode(), tiny.EOS]}}


def events(server, path, body):
    status, text = server.call(path, body | {"stream": True})
    assert status == 200, text
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def prompt_of(server, **body):
    return server.call(
        "/detokenize",
        {"tokens": server.call(CHAT, body | {"max_tokens": 0, "return_token_ids": True})[1]["prompt_token_ids"]},
    )[1]["prompt"]


def test_a_schema_holds_for_every_choice_and_route(server):
    request = {"model": "tiny", "extra_body": NO_THINKING}
    answer = server.client.chat.completions.parse(**request, messages=QUESTION, response_format=Place, n=3)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Place] * 3
    assert isinstance(server.client.responses.parse(**request, input="Sunny?", text_format=Place).output_parsed, Place)
    body = {"prompt": "a", "structured_outputs": {"choice": ["yes", "no"]}}
    assert server.call("/v1/completions", body)[1]["choices"][0]["text"] in ("yes", "no")
    body = {"prompt": "a", "response_format": {"type": "json_object"}, "max_tokens": 1}
    (cut,) = server.call("/v1/completions", body)[1]["choices"]
    assert (cut["text"], cut["finish_reason"]) == ("{", "length")


def test_reasoning_text_and_calls_come_apart_whole_and_streamed(server):
    body = {"messages": QUESTION, "tools": TOOLS} | saying(EVERYTHING)
    (whole,) = ChatCompletion.model_validate(server.call(CHAT, body)[1]).choices
    assert (whole.message.reasoning, whole.message.content, whole.finish_reason) == ("Hm, 猫.", "Wait.", "tool_calls")
    calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls]
    assert [(name, json.loads(text)["city"]) for name, text in calls] == [("weather", "Oslo"), ("weather", "Lima")]

    choices = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in events(server, CHAT, body)]
    assert "".join(getattr(choice.delta, "reasoning", "") for choice in choices) == "Hm, 猫."
    assert "".join(choice.delta.content for choice in choices) == "Wait."
    streamed = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [(call.function.name, call.function.arguments) for call in streamed] == calls
    assert [call.index for call in streamed] == [0, 1] and len({call.id for call in streamed}) == 2
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]


def test_a_named_call_fits_its_schema_and_goes_back_with_its_result(server):
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = server.client.chat.completions.create(
        model="tiny", messages=QUESTION, tools=TOOLS, tool_choice=named, reasoning_effort="none"
    ).choices
    (call,) = choice.message.tool_calls
    city = json.loads(call.function.arguments)["city"]
    assert choice.message.content is None and city in ("Oslo", "Lima")
    result = {"role": "tool", "tool_call_id": call.id, "content": "It rains."}
    prompt = prompt_of(server, messages=[*QUESTION, choice.message.model_dump(), result])
    assert prompt.index(city) < prompt.index("It rains.")


def test_a_malformed_or_cut_call_comes_back_as_text(server):
    for text, limit, reason in ((CALLS[:30] + "oops", 99, "stop"), (CALLS[:40], 40, "length")):
        body = {"messages": QUESTION, "tools": TOOLS, "max_tokens": limit} | saying(text)
        (choice,) = server.call(CHAT, body)[1]["choices"]
        assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": text}, reason)


def test_a_client_steers_the_template_and_tokenize_agrees(server):
    begun = [*QUESTION, {"role": "assistant", "content": "It is", "tool_calls": []}]
    for body, expected in (
        ({"messages": QUESTION, "chat_template_kwargs": {"greeting": "Hi "}}, "Hi user: Weather?<eot>assistant: "),
        ({"messages": QUESTION, "reasoning_effort": "none"}, "noneuser: Weather?<eot>assistant: <think></think>"),
        ({"messages": begun, "continue_final_message": True}, "user: Weather?<eot>assistant: It is"),
    ):
        assert prompt_of(server, **body) == expected
        assert (
            server.call("/detokenize", {"tokens": server.call("/tokenize", body)[1]["tokens"]})[1]["prompt"] == expected
        )


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]


@pytest.mark.parametrize(
    ("text", "limit", "status", "types"),
    [
        (EVERYTHING + "More.", 500, "completed", ["reasoning", "message", "function_call", "function_call"]),
        (CALLS, 500, "completed", ["function_call", "function_call"]),
        ("", 500, "completed", ["message"]),
        ("Too long", 3, "incomplete", ["message"]),
    ],
)
def test_a_streamed_response_adds_up_to_the_whole_one(server, text, limit, status, types):
    body = {"input": "Weather?", "tools": FLAT_TOOLS, "max_output_tokens": limit} | saying(text)
    whole = server.call(RESPONSES, body)[1]
    assert (Response.model_validate(whole).status, [item["type"] for item in whole["output"]]) == (status, types)
    assert whole["usage"]["output_tokens"] == min(limit, len(text.encode()) + 1)

    stream = events(server, RESPONSES, body)
    assert [EVENT.validate_python(event).sequence_number for event in stream] == list(range(len(stream)))
    assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", f"response.{status}")
    items = stream[-1]["response"]["output"]
    assert without_ids(items) == without_ids(whole["output"])
    assert [event["item"] for event in stream if event["type"] == "response.output_item.done"] == items
    for item in items:
        deltas = [event["delta"] for event in stream if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_a_response_goes_back_as_input_and_reads_as_the_same_chat(server):
    with server.client.responses.stream(
        model="tiny", input="Weather?", tools=FLAT_TOOLS, extra_body=saying(EVERYTHING)
    ) as stream:
        first = stream.get_final_response()
    assert first.output_text == "Wait." and first.usage.output_tokens_details.reasoning_tokens == len(
        "Hm, 猫.".encode()
    )
    calls = first.output[2:]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain."} for call in calls]
    items = [*QUESTION, *(item.to_dict() for item in first.output), *results]
    sampling = {"seed": 3, "ignore_eos": True}
    second = server.client.responses.create(
        model="tiny", instructions="Be brief.", input=items, max_output_tokens=12, extra_body=sampling
    )

    worded = [
        {"id": c.call_id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    messages.append({"role": "assistant", "content": "Wait.", "tool_calls": worded})
    messages += [{"role": "tool", "tool_call_id": call.call_id, "content": "Rain."} for call in calls]
    chat = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=12, extra_body=sampling)
    assert (second.output_text, second.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


def test_a_response_that_fails_in_mid_stream_says_so(server):
    body = {"input": "a", "logits_processors": {"script": list(b"ab")}}
    last = EVENT.validate_python(events(server, RESPONSES, body)[-1])
    assert last.type == "response.failed" and "IndexError" in last.response.error.message
    with pytest.raises(openai.UnprocessableEntityError):
        server.client.responses.create(model="tiny", extra_body=body)


def test_a_batch_file_may_ask_for_responses(engine):
    row = {"custom_id": "a", "url": RESPONSES, "body": {"input": "Hi"} | saying("Hello")}
    requests, answer = batch_job(engine, row, {"max_tokens": 4}, 0, 1)
    engine.submit(requests)
    assert Response.model_validate(answer()["response"]["body"]).output_text == "Hell"


UNIQUE = {"type": "array", "uniqueItems": True}
BAD = [
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}}, "uniqueItems"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "Give json_schema"),
    (CHAT, {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "not both"),
    (CHAT, {"structured_outputs": {"json": {"$ref": "elsewhere.json"}}}, "$ref"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools.0.function"),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "wether"}}, "tools": TOOLS}, "'weather'"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "own variables"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
    (RESPONSES, {"conversation": "conv_1"}, "stores nothing"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "'item_reference' is not supported"),
    (RESPONSES, {"input": [{"type": "function_call", "call_id": "a"}]}, "needs name"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image' is not supported"),
    (RESPONSES, {"tools": [{"type": "funtion"}]}, "Did you mean 'function'"),
    (RESPONSES, {"tools": [{"type": "function", "name": "f", "paramters": {}}]}, "Did you mean 'parameters'"),
    (RESPONSES, {"tool_choice": {"type": "web_search"}, "tools": [{"type": "web_search"}]}, "no hosted tool"),
    (RESPONSES, {"tool_choice": "required", "tools": [{"type": "web_search"}]}, "no tool to call"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "Use chat"),
    (CHAT, {"functions": [FUNCTION]}, "Send tools"),
    (CHAT, {"messages": [{"role": "usr", "content": "a"}]}, "not 'usr'"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": UNIQUE}}}, "uniqueItems"),
]


@pytest.mark.parametrize(("path", "fields", "words"), BAD, ids=[words for _, _, words in BAD])
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, words):
    status, answer = server.call(path, ({"messages": QUESTION} if path == CHAT else {"input": "a"}) | fields)
    assert (status, answer["error"]["param"]) == (400, next(iter(fields))) and words in answer["error"]["message"]
