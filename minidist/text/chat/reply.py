"""Splits what a chat model writes into reasoning, text and tool calls, as it arrives.

A search for partial matches holds back the text that may yet begin a marker or a call. A whole call is a single
pattern. So one that is cut short or malformed never matches, and stays in the text with nothing lost.
"""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import regex

from minidist.common.outputs import CompletionOutput, ToolCall
from minidist.text.chat.formats import GAP, PARAMETER, QUOTED, STRING, CallFormat, ReasoningFormat
from minidist.text.chat.messages import Tools
from minidist.text.grammar.schema import TYPES, Schema

LONG_CALL = 256  # Characters.
CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
NEVER = "(?!)"
GEMMA_TOKEN = regex.compile(rf'{QUOTED}|{STRING}|(?P<key>[^\s{{}}\[\],:"<][^{{}}\[\],:"<]*?)\s*(?=:)|\w+', regex.DOTALL)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates write these, so models do.


@dataclass(frozen=True)
class ReplyFormat:
    """What an answer may hold beside its text."""

    reasoning: ReasoningFormat | None
    tools: Tools | None
    calls: CallFormat
    # A Lark grammar cannot be followed inside a JSON string, so a custom tool's input is checked when it is whole.
    input_fits: dict[str, Callable[[str], bool]] = field(default_factory=dict)

    @property
    def needs_grammar(self) -> bool:
        return self.tools is not None and self.tools.enforced

    @property
    def markers(self) -> set[str]:
        """The parser must see these even where they are special tokens, which text leaves out."""
        return {*(self.reasoning.markers if self.reasoning else ()), *(self.calls.markers if self.tools else ())}


class ReplyParser:
    def __init__(self, form: ReplyFormat, choice: CompletionOutput) -> None:
        self.complete = False  # The answer must end here.
        self.error: str | None = None
        self._form, self._choice = form, choice
        self._patterns = _patterns(form.reasoning, form.calls if form.tools else None)
        self._text = self._opened = form.reasoning.opener if form.reasoning and form.reasoning.begun else ""
        self._num_read = self._num_searched = 0  # What lies between the two is held back.
        self._in_reasoning = False

    @property
    def whole(self) -> str:
        return self._text.removeprefix(self._opened)

    @property
    def lacks_required_call(self) -> bool:
        return bool(self._form.tools and self._form.tools.required and not self._choice.tool_calls)

    def add(self, text: str) -> None:
        self._text += text
        # Each search reads all that is held again. So in a long call we search ever more rarely.
        num_held = self._num_searched - self._num_read
        if num_held <= LONG_CALL or len(self._text) - self._num_searched >= num_held // 16:
            self.parse(is_final=False)

    def parse(self, is_final: bool) -> None:
        choice, self._num_searched = self._choice, len(self._text)
        while not self.complete:
            found = self._patterns[self._in_reasoning].search(self._text, self._num_read, partial=not is_final)
            before = self._text[self._num_read : found.start() if found else None]
            self._num_read += len(before)
            if not self._in_reasoning:
                choice.text += before
            elif before:
                choice.reasoning = (choice.reasoning or "") + before
            if not found or (found.end() == len(self._text) and not is_final):  # It may still grow, or fail.
                return
            self._num_read = found.start() if found.lastgroup == "last_calls" else found.end()
            if found.lastgroup == "call":
                self._add_calls(found)
            else:
                self._in_reasoning = not self._in_reasoning

    def _add_calls(self, found: Any) -> None:
        choice, tools = self._choice, self._form.tools
        assert tools
        calls = _read_calls(found.groupdict().get("name"), found["body"], self._form.calls.syntax, tools)
        if not (calls and all(name in tools.allowed for name, _ in calls)):
            choice.text += found[0]
            return
        for name, arguments in calls if tools.parallel else calls[:1]:
            if (fits := self._form.input_fits.get(name)) and not fits(custom_input(arguments)):
                self.error = f"The model's input for the tool {name!r} does not fit its grammar: {arguments:.200}"
                break
            choice.tool_calls.append(ToolCall(len(choice.tool_calls), f"call_{secrets.token_hex(12)}", name, arguments))
        self.complete = not tools.parallel or self.error is not None


@cache
def _patterns(reasoning: ReasoningFormat | None, calls: CallFormat | None) -> tuple[Any, Any]:
    """What to search for outside the reasoning, and inside it."""
    opener = rf"\A{GAP}{regex.escape(reasoning.opener)}\n{{0,2}}" if reasoning else NEVER
    closer = rf"\n{{0,2}}{regex.escape(reasoning.closer)}\n{{0,2}}" if reasoning else NEVER
    if calls:
        opener += rf"|(?P<call>{calls.pattern}(?:{GAP}\Z)?)"
        # A model may forget the closer. Whole calls with nothing after them then end the reasoning.
        closer += rf"|(?P<last_calls>(?:{calls.pattern})++\s*\Z)" if calls.opener else ""
    return regex.compile(opener, regex.DOTALL), regex.compile(closer, regex.DOTALL)


def _read_calls(name: str | None, text: str, syntax: str, tools: Tools) -> list[tuple[str, str]]:
    """Each call's name, and its arguments as JSON. None at all, unless every one is well formed."""
    try:
        if syntax == "xml":
            value = _from_xml(text, Schema(tools.allowed[name].parameters if name in tools.allowed else {}))
        else:
            value = json.loads(GEMMA_TOKEN.sub(_as_json, text) if syntax == "gemma" else text)
        value = {"name": name, "arguments": value} if name else value
        calls = []
        for call in value if isinstance(value, list) else [value]:
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):  # Some models copy the protocol, which sends them as a string.
                arguments = json.loads(arguments)
            if not (isinstance(call.get("name"), str) and isinstance(arguments, dict) and call.keys() <= CALL_KEYS):
                return []
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            calls.append((call["name"], written.encode(errors="backslashreplace").decode()))  # Half a surrogate pair.
        return calls
    except (ValueError, RecursionError):
        return []


def _from_xml(text: str, schema: Schema) -> Any:
    """Only the tool's schema can say whether 5 is a number or a string."""
    if text.startswith("{"):
        return json.loads(text.removesuffix("</function>"))
    arguments = {}
    for found in regex.finditer(PARAMETER, text, regex.DOTALL):
        arguments[found["key"]] = written = found["value"]
        with suppress(ValueError, RecursionError):
            value = json.loads(PYTHON_WORDS.get(written.strip(), written), parse_constant=str)
            if TYPES[type(value)] in schema.types_of_property(found["key"]) - {"string"}:
                arguments[found["key"]] = value
    return arguments


def _as_json(token: Any) -> str:
    text = token["quoted"] if token["quoted"] is not None else token["key"]
    return PYTHON_WORDS.get(token[0], token[0]) if text is None else json.dumps(text)


def custom_input(arguments: str) -> str:
    """A custom tool takes one text. If the model wrote other arguments than that, they are the text."""
    values = list(json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
