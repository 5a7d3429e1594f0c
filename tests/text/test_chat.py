"""Conversations, tools and reasoning, through an engine."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from minidist import SamplingParams
from tests import tiny
from tests.text.chatting import ADD, ASK, TEMPLATES, WEATHER, calls, saying, tool

THREE_ROLES = (
    "{% for m in messages %}{% if m.role in ('system', 'user', 'assistant') %}{{ m.role }}: {{ m.content }}|"
    "{% endif %}{% endfor %}{{ greeting }}"
)
SAID = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
    "llama": '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}',
    "mistral": '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]',
    "mistral-args": '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    "xml": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    "gemma": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    "ignores tools": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
}
PAST_CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
EXCHANGE = [
    *ASK,
    {"role": "assistant", "content": None, "tool_calls": [PAST_CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Snow."},
    {"role": "assistant", "content": "It snows.", "tool_calls": []},
    *ASK,
]


def answer(llm, params, messages=ASK, **options):
    return llm.chat(messages, params, use_tqdm=False, **options)[0].outputs[0]


def test_a_developer_message_is_a_system_message(llm):
    messages = [{"role": "developer", "content": "Be brief."}, *ASK]
    (result,) = llm.chat(messages, chat_template=THREE_ROLES, chat_template_kwargs={"greeting": "Well,"})
    assert result.prompt == "system: Be brief.|user: Hi|Well,"


def test_a_message_that_the_template_would_drop_is_refused(llm):
    messages = [{"role": "critic", "content": "No."}, *ASK]
    assert "critic: No." in llm.render_chat(messages)
    with pytest.raises(ValueError, match="would drop a message whose role is 'critic'"):
        llm.chat(messages, chat_template=THREE_ROLES)


ALTERNATES = (
    "{% set turns = messages[1:] if messages[0].role == 'system' and system else messages %}{% for m in turns %}"
    "{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% endfor %}"
)
STRICT_TEMPLATES = {
    "alternates": ALTERNATES + tiny.TEMPLATE,
    "alternates after one system turn": "{% set system = true %}" + ALTERNATES + TEMPLATES["hermes"],
    "drops later system turns": THREE_ROLES.replace("m.role in ('system',", "loop.first or m.role in ("),
    "drops the text beside a call": TEMPLATES["llama"].replace("m.content", "'' if 'tool_calls' in m else m.content"),
}


@pytest.mark.parametrize("style", STRICT_TEMPLATES)
def test_any_order_of_turns_reaches_the_model_whole_and_in_order(llm, style):
    rng = random.Random(0)
    for _ in range(60):
        messages, texts = [], (f"text{number}." for number in itertools.count())
        for role in rng.choices(["system", "developer", "user", "assistant", "tool"], k=rng.randint(1, 6)):
            messages.append({"role": role, "content": next(texts)})
            for _ in range(rng.randint(0, 2) if role == "assistant" else 0):
                call = {"id": "a", "function": {"name": "add", "arguments": {"a": next(texts)}}}
                messages[-1].setdefault("tool_calls", []).append(call)
        prompt = llm.render_chat(messages, tools=[ADD], chat_template=STRICT_TEMPLATES[style])
        assert re.findall(r"text\d+\.", prompt) == re.findall(r"text\d+\.", json.dumps(messages))
        assert '"maximum": 9' in prompt


def test_a_conversation_is_made_no_plainer_than_its_template_needs(llm):
    messages = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *ASK]
    assert llm.render_chat(messages).startswith("<s>system: A<eot>system: B<eot>user: Hi")
    one_system = llm.render_chat(messages, chat_template=STRICT_TEMPLATES["alternates after one system turn"])
    assert one_system.startswith("system: A\n\nB<eot>user: Hi")


def test_a_template_may_keep_only_the_last_turn(llm):
    messages = [*ASK, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Bye"}]
    assert llm.render_chat(messages, chat_template="{{ messages[-1].content }}") == "Bye"
    assert llm.render_chat(messages, chat_template="{{ messages[-1].content | upper }}") == "BYE"
    for template in ("{{ messages[0].content }}", "{{ messages[-1].text }}"):
        with pytest.raises(ValueError, match="would drop a message"):
            llm.render_chat(messages, chat_template=template)


READS_PARTS = {
    "selects": "{{ m.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join }}",
    "takes the first": "{{ '' + m.content[0]['text'] }}",
    "raises": "{% for p in m.content %}{{ p.text if p.type == 'text' else raise_exception('No.') }}{% endfor %}",
    "only the user's": "{% if m.role == 'user' %}{% for p in m.content %}{{ p.text }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}",
    "either": "{{ m.content if m.content is string else 'parts' }}",
}


@pytest.mark.parametrize("way", READS_PARTS)
@pytest.mark.parametrize("style", ["hermes", "xml"])
def test_a_template_that_reads_content_as_parts_shows_the_same_as_one_that_reads_text(llm, style, way):
    template = TEMPLATES[style].replace("{{ m.content }}", READS_PARTS[way])
    parts = {"role": "user", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]}
    begun = [{"role": "system", "content": "Be brief."}, parts, {"role": "assistant", "content": "Once"}]
    for messages, options in ((ASK, {}), (EXCHANGE, {"tools": [ADD]}), (begun, {"continue_final_message": True})):
        expected = llm.render_chat(messages, chat_template=TEMPLATES[style], **options)
        assert (
            llm.render_chat(messages, chat_template=template, chat_template_content_format="openai", **options)
            == expected
        )


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "Os", '{"city": "Os\\ud83d"}'])
@pytest.mark.parametrize("style", ["hermes", "ignores tools"])
def test_a_models_earlier_mistake_does_not_end_the_conversation(llm, style, arguments):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": None}]
    (result,) = llm.chat(messages, chat_template=TEMPLATES[style])
    assert json.dumps(arguments) in result.prompt and "None" not in result.prompt


def test_a_tools_result_changes_nothing_before_it_and_adds_no_advice(llm):
    first, second = (llm.render_chat(EXCHANGE[:end], tools=[WEATHER]) for end in (1, 3))
    assert second == f"{first}{SAID['hermes']}<eot>user: <tool_response>\nSnow.\n</tool_response><eot>assistant: "


def test_the_last_message_can_be_continued(llm):
    messages = [*ASK, {"role": "assistant", "content": "Once upon"}]
    assert llm.chat(messages, continue_final_message=True)[0].prompt.endswith("<eot>assistant: Once upon")
    assert llm.chat(messages, add_generation_prompt=False)[0].prompt.endswith("Once upon<eot>")


def test_the_engines_template_is_a_file_however_it_was_saved(start, tmp_path):
    (tmp_path / "chat.jinja").write_bytes("\ufeffé\r\n{{ messages[0].content }}".encode())
    with start(chat_template=str(tmp_path / "chat.jinja")) as llm:
        assert llm.chat(ASK)[0].prompt == "é\nHi"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "no/such.jinja"}, "neither a Jinja template nor a readable file"),
        ({"chat_template": "{% for %}"}, "chat_template is not valid Jinja"),
        ({"tool_call_parser": "herms"}, "Did you mean 'hermes'"),
        ({"reasoning_parser": "x"}, "qwen3"),
    ],
)
def test_a_bad_chat_option_of_the_engine_is_refused(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "own variables, not 'chat_template'"),
        ({"chat_template_kwargs": {"tokenize": True}}, "own variables"),
        ({"chat_template": "chat.jinja"}, "Jinja template"),
        ({"chat_template": "{{ raise_exception('Never.') }}"}, "Never."),
        ({"continue_final_message": True, "add_generation_prompt": True}, "Turn one off"),
        ({"tols": []}, "Did you mean 'tools'"),
        ({"tools": WEATHER}, "a valid list"),
        ({"tools": [WEATHER["function"]]}, "tools.0.type"),
        ({"tools": [WEATHER, WEATHER]}, "Two tools are named 'weather'"),
        ({"tools": [tool('a"b')]}, "letters, digits"),
        ({"tools": [tool("big", x={"description": "x" * 2**20})]}, "limit is 1,048,576"),
        (
            {"tools": [tool("f", x={"type": "array", "uniqueItems": True})], "tool_choice": "required"},
            "tool 'f'.* at #/properties/x: .*uniqueItems",
        ),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": [WEATHER], "tool_choice": "weather"}, "tool_choice must be 'none', 'auto' or 'required', not 'w"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "wether"}}}, "'weather'"),
    ],
)
def test_a_bad_chat_option_is_refused(marked, options, message):
    with pytest.raises(ValueError, match=message):
        marked.chat(ASK, **options)


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_format_is_found_from_the_template_and_a_stream_adds_up_to_the_whole(either, style):
    params = saying(either, "<think>\nSo.\n</think>\n\n" + SAID[style])
    options = {"tools": [WEATHER, ADD], "chat_template": TEMPLATES[style]}
    whole, deltas = answer(either, params, **options), list(either.stream(ASK, params, **options))
    expected = ("So.", "", [("weather", '{"city": "Oslo"}')], "stop")
    assert (whole.reasoning, whole.text, calls(whole), whole.finish_reason) == expected
    streamed = ["".join(delta.reasoning or "" for delta in deltas), "".join(delta.text for delta in deltas)]
    assert (*streamed, [call for delta in deltas for call in calls(delta)], deltas[-1].finish_reason) == expected


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_model_sees_its_tools_its_past_calls_and_their_results(llm, style):
    prompt = llm.render_chat(EXCHANGE, tools=[ADD], chat_template=TEMPLATES[style])
    assert prompt.count('"name": "add"') == 1 and "Oslo" in prompt and "Snow." in prompt
    assert "None" not in prompt and ("<tools>" in prompt) == (style == "ignores tools")


def test_a_template_with_no_system_role_hears_of_the_tools_from_the_user(llm):
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('No.') }}{% endif %}" + tiny.TEMPLATE
    assert llm.render_chat(ASK, tools=[ADD], chat_template=strict).startswith("<s>user: You can call functions")


@pytest.mark.parametrize("how", ["auto", "strict", "required"])
def test_a_call_that_ends_unclosed_reasoning_is_a_call(either, how):
    tools = [tool("weather", strict=how == "strict", city={"type": "string"})]
    options = {"tools": tools, "tool_choice": "required" if how == "required" else "auto"}
    choice = answer(either, saying(either, "<think>hm" + SAID["hermes"]), **options)
    assert (choice.reasoning, choice.text, calls(choice)) == ("hm", "", [("weather", '{"city": "Oslo"}')])
    drafted = answer(either, saying(either, f"<think>{SAID['hermes']}?</think>{SAID['hermes']}"), **options)
    assert (drafted.reasoning, len(drafted.tool_calls)) == (SAID["hermes"] + "?", 1)


def test_with_tool_choice_none_a_call_is_text(marked):
    (result,) = marked.chat(ASK, saying(marked, SAID["hermes"]), tools=[WEATHER], tool_choice="none")
    assert "weather" not in result.prompt
    assert (result.outputs[0].text, result.outputs[0].tool_calls) == (SAID["hermes"], [])


def test_a_call_cut_by_max_tokens_is_text_with_its_special_tokens(marked):
    said = SAID["mistral-args"][:-3]
    choice = answer(marked, saying(marked, said, end=()), tools=[WEATHER], chat_template=TEMPLATES["mistral-args"])
    assert (choice.text, choice.tool_calls, choice.finish_reason) == (said, [], "length")


def test_without_parallel_calls_generation_ends_at_the_first(marked):
    params = saying(marked, SAID["hermes"] * 3)
    assert [call.index for call in answer(marked, params, tools=[WEATHER]).tool_calls] == [0, 1, 2]
    choice = answer(marked, params, tools=[WEATHER], parallel_tool_calls=False)
    assert (len(choice.tool_calls), choice.text, choice.finish_reason) == (1, "", "stop")
    assert len(choice.token_ids) < params.max_tokens / 2


@pytest.mark.parametrize(
    ("engine", "style"), [*(("marked", style) for style in list(TEMPLATES)[:6]), ("spelled", "hermes")]
)
def test_a_random_model_that_must_call_does_so_within_the_schema(request, engine, style):
    llm = request.getfixturevalue(engine)
    options = {"tools": [WEATHER, ADD], "chat_template": TEMPLATES[style] + "</think>"}
    params = SamplingParams(n=3, seed=0, max_tokens=400, temperature=100, logit_bias={tiny.EOS: 100})
    schemas = {entry["function"]["name"]: entry["function"]["parameters"] for entry in options["tools"]}
    for tool_choice in ("required", {"type": "function", "function": {"name": "add"}}):
        for choice in llm.chat(ASK, params, tool_choice=tool_choice, **options)[0].outputs:
            assert (choice.text, choice.finish_reason) == ("", "stop") and choice.tool_calls
            for name, arguments in calls(choice):
                jsonschema.validate(json.loads(arguments), schemas[name])
            assert tool_choice == "required" or [call.name for call in choice.tool_calls] == ["add"]


def test_a_required_call_that_cannot_be_read_is_an_error(marked):
    params = saying(marked, SAID["hermes"].replace('"Oslo"', "1e999"))
    choice = answer(marked, params, tools=[tool("weather", city={"type": "number"})], tool_choice="required")
    assert (choice.finish_reason, choice.tool_calls) == ("error", [])


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("opened", ["", "<|channel>thought\n"])
def test_gemmas_reasoning_has_markers_of_its_own(gemma, opened, tool_choice):
    params = saying(gemma, f"<|channel>thought\nSo.\n<channel|>{SAID['gemma'] * 2}".removeprefix(opened))
    options = {"tools": [WEATHER], "tool_choice": tool_choice, "chat_template_kwargs": {"opened": opened}}
    whole, deltas = answer(gemma, params, **options), list(gemma.stream(ASK, params, **options))
    assert (whole.reasoning, whole.text, calls(whole)) == ("So.", "", [("weather", '{"city": "Oslo"}')] * 2)
    assert "".join(delta.reasoning or "" for delta in deltas) == "So."
    assert [call for delta in deltas for call in calls(delta)] == calls(whole)


IMAGE = {"url": "data:image/png;base64,AAAA"}


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "text", "text": "See."}, {"type": "image_url", "image_url": IMAGE}]},
        {"content": [{"type": "image", "image": object(), "text": "A caption."}]},
        {"content": [{"type": "text", "text": "See.", "image_url": IMAGE}]},
        {"content": [{"text": "See.", "image": "cat.png"}]},
        {"content": "See.", "images": ["AAAA"]},
        {"role": "tool", "content": [{"type": "image_url", "image_url": IMAGE}]},
        {"role": "assistant", "audio": {"id": "a"}},
    ],
)
def test_an_image_in_a_message_is_refused_and_never_dropped(llm, message):
    for call in (llm.chat, llm.stream):
        with pytest.raises(ValueError, match="reads only text"):
            call([{"role": "user"} | message])


def test_a_required_call_has_no_argument_that_its_function_does_not_name(marked):
    loose = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    params = saying(marked, '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>', end=[tiny.EOS] * 20)
    assert calls(answer(marked, params, tools=[loose], tool_choice="required", parallel_tool_calls=False)) == [
        ("f", "{}")
    ]


@pytest.mark.parametrize("style", ["hermes", "llama", "mistral-args", "xml", "gemma"])
def test_a_strict_tool_leaves_the_model_free_until_it_begins_a_call(either, style):
    options = {"tools": [tool("weather", strict=True, city={"const": "Lima"})], "chat_template": TEMPLATES[style]}
    assert answer(either, saying(either, "No need."), **options).text == "No need."
    params = saying(either, SAID[style].removeprefix("<|python_tag|>"), end=[tiny.EOS] * 9, seed=0)
    assert [json.loads(call.arguments) for call in answer(either, params, **options).tool_calls] == [{"city": "Lima"}]


def test_with_tools_and_a_schema_the_answer_is_a_call_or_fits_the_schema(either):
    shape = {"structured_outputs": {"choice": ["yes"]}}
    assert answer(either, saying(either, SAID["hermes"], **shape), tools=[WEATHER]).tool_calls
    assert answer(either, saying(either, "yup", **shape), tools=[WEATHER]).text == "yes"


@pytest.mark.parametrize(("opened", "said"), [("", "<think>Maybe {\n</think>\n\n"), ("<think>\n", "Maybe {</think>")])
def test_a_schema_applies_only_after_the_reasoning(either, opened, said):
    params = saying(either, said + "nah", end=[tiny.EOS] * 3, structured_outputs={"choice": ["no"]})
    choice = answer(
        either, params, chat_template=tiny.TEMPLATE + "{{ opened }}", chat_template_kwargs={"opened": opened}
    )
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Maybe {", "no", "stop")


def test_reasoning_stays_in_the_text_of_a_plain_prompt_and_of_a_model_that_has_none(llm, marked):
    said = "<think>a</think>b"
    assert marked.generate("x", saying(marked, said))[0].outputs[0].text == said
    assert (answer(llm, saying(llm, said)).text, answer(marked, saying(marked, said)).text) == (said, "b")


@pytest.mark.parametrize("opened", ["", "<|channel>thought\n<channel|>"])
def test_a_stray_marker_is_in_no_answer_whether_or_not_the_prompt_closed_the_reasoning(gemma, opened):
    options = {"tools": [WEATHER], "chat_template_kwargs": {"opened": opened}}
    choice = answer(
        gemma, saying(gemma, f"<|channel>thought\nSo.<channel|>Looking.<channel|>{SAID['gemma']}"), **options
    )
    assert (choice.reasoning, choice.text, calls(choice)) == ("So.", "Looking.", [("weather", '{"city": "Oslo"}')])


@pytest.mark.parametrize("closed", ["", "</think>"])
def test_what_looks_like_a_marker_stays_in_an_answer_that_has_a_shape(either, closed):
    said = '"a <think> b </think> </tool_call>"'
    params = saying(either, said, structured_outputs={"json": {"type": "string"}})
    assert answer(either, params, tools=[ADD], chat_template=tiny.TEMPLATE + closed).text == said
