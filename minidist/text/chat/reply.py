"""Splits what a chat model writes into reasoning, text and tool calls, as it arrives.

A search for partial matches holds back the text that may yet begin a marker or a call. A whole call is a single
pattern. So one that is cut short or malformed never matches, and stays in the text with nothing lost. Any other
marker is left out, wherever the model puts it.
"""

import ast
import json
import secrets
from collections.abc import Callable, Iterable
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
GEMMA_TOKEN = regex.compile(rf'{QUOTED}|{STRING}|(?P<key>[^\s{{}}\[\],:"<][^{{}}\[\],:"<]*?)\s*(?=:)|\w+', regex.DOTALL)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates write these, so models do.


@dataclass(frozen=True)
class ReplyFormat:
    """What an answer may hold beside its text."""

    reasoning: ReasoningFormat | None
    tools: Tools | None
    calls: CallFormat
    is_shaped: bool = False  # The text is held to a schema or the like, so what looks like a marker is part of it.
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
        self._patterns = _patterns(form.reasoning, form.calls if form.tools else None, form.is_shaped)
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
            patterns = self._patterns[self._in_reasoning]
            matches = (pattern.search(self._text, self._num_read, partial=not is_final) for pattern in patterns)
            found = min(filter(None, matches), key=lambda match: match.start(), default=None)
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
            elif found.lastgroup == "of_call":  # It stays if it belongs to a call that could not be read.
                choice.text += found[0] if self._form.calls.opener in choice.text else ""
            elif found.lastgroup != "stray":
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
def _patterns(reasoning: ReasoningFormat | None, calls: CallFormat | None, is_shaped: bool) -> list[list[Any]]:
    """What to search for outside the reasoning, and inside it. They are searched apart, since one pattern would prefer
    a whole marker to the unfinished call around it."""
    outside, inside = [], []
    if reasoning:
        opener, closer = regex.escape(reasoning.opener), regex.escape(reasoning.closer)
        outside.append(rf"\A{GAP}{opener}\n{{0,2}}")
        inside.append(rf"\n{{0,2}}{closer}\n{{0,2}}")
        inside.append(rf"(?P<stray>{_unquoted([reasoning.opener])}\n{{0,2}})")
    if reasoning and not is_shaped:
        outside.append(rf"{_unquoted([reasoning.opener])}\n{{0,2}}")
        outside.append(rf"(?P<stray>(?<![^\n]){closer}\n{{0,2}}|{_unquoted(reasoning.markers)})")
    if calls:
        outside.append(rf"(?P<call>{calls.pattern}(?:{GAP}\Z)?)")
    if calls and calls.opener:
        # A model may forget the closer. Whole calls with nothing after them then end the reasoning.
        inside[:1] = [rf"{closing}|(?P<last_calls>(?:{calls.pattern})++\s*\Z)" for closing in inside[:1]]
    if calls and calls.opener and not is_shaped:
        outside.append(rf"(?P<of_call>{_unquoted(set(calls.markers) - {calls.opener})})")
    return [[regex.compile(pattern, regex.DOTALL) for pattern in patterns] for patterns in (outside, inside)]


def _unquoted(markers: Iterable[str]) -> str:
    """Between quotes or backticks, a marker is what the model is talking about."""
    either = f"(?:{'|'.join(map(regex.escape, markers))})"
    return rf"""(?:(?<![`'"]){either}|{either}(?![`'"]))"""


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
        key, written = found["key"], found["value"]
        types, value = schema.types_of_property(key) or {"string"}, _literal(written.strip())
        if TYPES[type(value)] in types - {"string"}:
            arguments[key] = value
        elif "string" in types:
            arguments[key] = written
        elif written.strip():
            raise ValueError(f"{key} has no type that its schema allows.")
        elif "null" in types:  # Otherwise an empty tag is an argument that is left out.
            arguments[key] = None
    return arguments


def _literal(text: str) -> Any:
    """Its value as JSON, or as the Python that templates print. If it is neither, the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(PYTHON_WORDS.get(text, text), parse_constant=str)
    with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text))) if text.startswith(("[", "{")) else text
    return text


def _as_json(token: Any) -> str:
    text = token["quoted"] if token["quoted"] is not None else token["key"]
    return PYTHON_WORDS.get(token[0], token[0]) if text is None else json.dumps(text)


def custom_input(arguments: str) -> str:
    """A custom tool takes one text. If the model wrote other arguments than that, they are the text."""
    values = list(json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
