"""Reading reasoning and tool calls out of an answer, however the answer is cut into pieces."""

import dataclasses
import json

import pytest

from minidist import CompletionOutput
from minidist.text.chat.formats import (
    GEMMA,
    HERMES,
    LLAMA,
    MISTRAL_ARGS,
    MISTRAL_LIST,
    QWEN_XML,
    REASONING_FORMATS,
    THINK,
)
from minidist.text.chat.messages import Conversation
from minidist.text.chat.reply import ReplyFormat, ReplyParser
from tests.text.chatting import ADD, ASK, WEATHER, calls, tool

OSLO, ONE = ("weather", '{"city": "Oslo"}'), ("add", '{"a": 1}')
SPACED = "\n  a </parameter> or </function></tool_call>\n"
TRICKY = '{"city": "</tool_call> } \\" [TOOL_CALLS] 猫", "deep": {"name": [{"id": null}, -1.5]}}'
KINDS = {
    "trees": "array",
    "plot": "object",
    "age": "integer",
    "height": ["number", "null"],
    "note": ["string", "array"],
}
PLANT = tool("plant", **{name: {"type": kind} for name, kind in KINDS.items()})
CHANNEL = REASONING_FORMATS["gemma4"]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(name, **texts):
    return QWEN_XML.write([{"name": name, "arguments": texts}])


def read(pieces, form, reasoning=THINK, parallel=True):
    tools = Conversation(messages=ASK, tools=[WEATHER, ADD, PLANT], parallel_tool_calls=parallel).chosen_tools()
    parser = ReplyParser(ReplyFormat(reasoning, tools, form), choice := CompletionOutput(0))
    for piece in pieces:
        parser.add(piece)
    parser.parse(is_final=True)
    return choice.reasoning, choice.text, calls(choice)


def cuttings(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, " a < b <tool \n", (None, " a < b <tool \n", [])),
        (HERMES, f"Wait.\n{hermes(*OSLO)}\n{hermes(*ONE)}\n", (None, "Wait.", [OSLO, ONE])),
        (HERMES, f"a\n{hermes(*ONE)}\nb", (None, "a\nb", [ONE])),
        (HERMES, hermes("weather", TRICKY), (None, "", [("weather", TRICKY)])),
        (HERMES, '<tool_call>{"arguments": "{\\"a\\":1}", "name": "add"}</tool_call>', (None, "", [ONE])),
        (HERMES, f"<think>\nSo {hermes(*ONE)}?\n</think>\n\n{hermes(*OSLO)}", (f"So {hermes(*ONE)}?", "", [OSLO])),
        (HERMES, "<think>a\n\nb</think>c <think>d</think>", ("a\n\nbd", "c ", [])),
        (HERMES, f"<think>hm\n{hermes(*ONE)}\n{hermes(*OSLO)}\n", ("hm", "", [ONE, OSLO])),
        (HERMES, f"<think>{hermes(*ONE)} or", (f"{hermes(*ONE)} or", "", [])),
        (MISTRAL_ARGS, '<think>hm[TOOL_CALLS]add[ARGS]{"a":1}', ("hm", "", [ONE])),
        (QWEN_XML, f"Wait.\n\n{xml('weather', city='Oslo')}\n{xml('add', a='1')}", (None, "Wait.", [OSLO, ONE])),
        (QWEN_XML, f"<think>hm{xml('add')}", ("hm", "", [("add", "{}")])),
        (QWEN_XML, xml("weather", city="1"), (None, "", [("weather", '{"city": "1"}')])),
        (QWEN_XML, xml("weather", city=SPACED), (None, "", [("weather", json.dumps({"city": SPACED}))])),
        (QWEN_XML, "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>", (None, "", [ONE])),
        (
            GEMMA,
            'a<|tool_call>call:add{ a : 1 }<tool_call|><|tool_call>call:add{"a":1}<tool_call|>',
            (None, "a", [ONE, ONE]),
        ),
        (
            GEMMA,
            '<|tool_call>call:add{a b:[None,{c:<|"|>"}\n,d:<tool_call|>\\<|"|>}]}<tool_call|>',
            (None, "", [("add", json.dumps({"a b": [None, {"c": '"}\n,d:<tool_call|>\\'}]}))]),
        ),
        (HERMES, "<think>cut </thi", ("cut </thi", "", [])),
        (HERMES, "<think>\n\n</think>\n\nHi", (None, "Hi", [])),
        (HERMES, f"<tool_call>oops</tool_call>{hermes(*ONE)}", (None, "<tool_call>oops</tool_call>", [ONE])),
        (LLAMA, '{"name": "add", "parameters": {"a": 1}}', (None, "", [ONE])),
        (LLAMA, f'<|python_tag|>{{"name": "weather", "parameters": {TRICKY}}}', (None, "", [("weather", TRICKY)])),
        (LLAMA, '{"name": "add", "parameters": {"a": 1}}; {"name": "add"}', (None, "", [ONE, ("add", "{}")])),
        (LLAMA, '<think>a</think>\n\n{"name": "add", "parameters": {"a": 1}}', ("a", "", [ONE])),
        (LLAMA, 'Say {"name": "add"}.', (None, 'Say {"name": "add"}.', [])),
        (MISTRAL_LIST, MISTRAL_LIST.write([{"name": "add", "arguments": {"a": 1}}] * 2), (None, "", [ONE, ONE])),
        (
            MISTRAL_LIST,
            f'Hm.[TOOL_CALLS] [{{"name": "weather", "arguments": {TRICKY}}}]',
            (None, "Hm.", [("weather", TRICKY)]),
        ),
        (
            MISTRAL_ARGS,
            f'[TOOL_CALLS]add[ARGS]{{"a":1}}[TOOL_CALLS]weather[ARGS]{TRICKY}',
            (None, "", [ONE, ("weather", TRICKY)]),
        ),
    ],
    ids=lambda value: "" if not isinstance(value, str) else ascii(value[:24]),
)
def test_an_answer_reads_the_same_cut_at_every_character(form, text, expected):
    for pieces in cuttings(text):
        assert read(pieces, form) == expected, pieces


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, " " + hermes("nobody", "{}") + "\n"),
        (HERMES, hermes("add", "[1]")),
        (HERMES, hermes("add", '{"a": 1,}')),
        (HERMES, hermes("add", '{"a": 1e999}')),
        (HERMES, '<tool_call>{"name": 5}</tool_call>'),
        (LLAMA, '{"name": "add", "age": 5}'),
        (MISTRAL_LIST, '[TOOL_CALLS][{"name": "add", "arguments": {}}, {"name": "nobody"}]'),
        (MISTRAL_ARGS, "[TOOL_CALLS]add[ARGS]{a}"),
        (QWEN_XML, xml("nobody", a="1")),
        (QWEN_XML, xml("add", a="one")),
        (QWEN_XML, xml("add", a="[1]")),
        (QWEN_XML, xml("plant", trees="oak, elm")),
        (QWEN_XML, xml("plant", trees="['oak', elm]")),
        (QWEN_XML, xml("plant", plot="{'oak', 'elm'}")),
        (QWEN_XML, xml("add", a="1", b="2").replace("</parameter>\n", "", 1)),
        (GEMMA, "<|tool_call>call:add{a:one}<tool_call|>"),
    ],
)
def test_a_malformed_call_comes_back_as_text(form, text):
    for pieces in cuttings(text):
        assert read(pieces, form) == (None, text, [])


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL_LIST, MISTRAL_ARGS, QWEN_XML, GEMMA])
def test_a_call_that_is_cut_short_anywhere_comes_back_as_text(form):
    text = form.write([{"name": "add", "arguments": {"a": 1}}])
    assert read(text, form) == (None, "", [ONE])
    for end in range(len(text)):
        lacks_only_closer = form in (HERMES, QWEN_XML) and text[end:].strip() == "</tool_call>"
        assert read(text[:end], form) == ((None, "", [ONE]) if lacks_only_closer else (None, text[:end], []))


def test_a_long_call_is_not_read_again_for_every_piece(monkeypatch):
    arguments, feed, feeds = json.dumps({"city": ["Oslo"] * 2000}), ReplyParser.parse, []
    monkeypatch.setattr(ReplyParser, "parse", lambda parser, is_final: feeds.append(None) or feed(parser, is_final))
    assert read(hermes("weather", arguments) + " Done.", HERMES) == (None, " Done.", [("weather", arguments)])
    assert len(feeds) < 400


def test_reasoning_that_the_prompt_opened_needs_no_opener():
    for pieces in cuttings("Hm.\n</think>\n\nYes."):
        assert read(pieces, HERMES, dataclasses.replace(THINK, begun=True)) == ("Hm.", "Yes.", [])


def test_without_parallel_calls_the_answer_ends_with_the_first():
    for pieces in cuttings(f"{hermes(*OSLO)}\n{hermes(*ONE)} and"):
        assert read(pieces, HERMES, parallel=False) == (None, "", [OSLO])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"trees": "['oak', 'elm']"}, {"trees": ["oak", "elm"]}),
        (
            {"plot": """{'wet': True, 'at': (1, 2.5), "it's": None}"""},
            {"plot": {"wet": True, "at": [1, 2.5], "it's": None}},
        ),
        ({"age": "", "height": " ", "trees": "", "note": ""}, {"height": None, "note": ""}),
        ({"age": " 3 ", "height": "None"}, {"age": 3, "height": None}),
        ({"note": "['a']"}, {"note": ["a"]}),
        ({"note": "1, 2"}, {"note": "1, 2"}),
        ({"note": "[see above]", "unlisted": "5"}, {"note": "[see above]", "unlisted": "5"}),
    ],
)
def test_an_xml_argument_gets_the_type_that_its_schema_gives(texts, expected):
    assert read(xml("plant", **texts), QWEN_XML) == (None, "", [("plant", json.dumps(expected))])


GEMMA_ONE = "<|tool_call>call:add{a:1}<tool_call|>"


@pytest.mark.parametrize(
    ("form", "reasoning", "text", "expected"),
    [
        (GEMMA, CHANNEL, f"Looking.<channel|>{GEMMA_ONE}", (None, "Looking.", [ONE])),
        (GEMMA, CHANNEL, f"{GEMMA_ONE}<tool_call|>a<|channel>thought\nHm.<channel|>b<channel|>", ("Hm.", "ab", [ONE])),
        (GEMMA, CHANNEL, 'a<|channel>the<|"|>b', (None, "atheb", [])),
        (HERMES, THINK, "</think>\n\nHi", (None, "Hi", [])),
        (HERMES, THINK, "a\n</think>\n\nb</think>\n\nc", (None, "a\nb\n\nc", [])),
        (HERMES, THINK, f"{hermes(*ONE)}</tool_call>", (None, "", [ONE])),
        (HERMES, dataclasses.replace(THINK, begun=True), "<think>\nHm.</think>Yes.", ("Hm.", "Yes.", [])),
        (HERMES, THINK, 'Use `<think>` and "</think>"', (None, 'Use `<think>` and "</think>"', [])),
        (HERMES, THINK, 'Say "hi"</think> now', (None, 'Say "hi" now', [])),
        (
            HERMES,
            THINK,
            hermes("weather", '{"city": "a <think> b </think>"}'),
            (None, "", [("weather", '{"city": "a <think> b </think>"}')]),
        ),
    ],
)
def test_a_marker_is_in_no_answer_unless_it_is_quoted_or_in_an_argument(form, reasoning, text, expected):
    for pieces in cuttings(text):
        assert read(pieces, form, reasoning) == expected, pieces
