"""A chat template turns a conversation into a prompt.

Templates know less than OpenAI's protocol does. Some raise at a second system message or at two user turns in a row,
and others drop tools, past calls or a whole role in silence. So a conversation is put in ever plainer forms, until
the template takes one and shows it in full. To see what it shows, each text is swapped for a numbered mark.

Templates for models that see images may read a content only as a list of parts. A sample conversation shows which do.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.validation import Json, refuse
from minidist.text.chat.formats import CALL_FORMATS, HERMES, REASONING_FORMATS, CallFormat, ReasoningFormat
from minidist.text.chat.messages import Conversation, Tools

MARK, MARKS = "mark{}mark", re.compile(r"mark(\d+)mark", re.IGNORECASE)
QUESTION = {"role": "user", "content": "Why?"}
SAMPLE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}
SAMPLE_FUNCTION = {"name": "sample_tool", "description": MARK.format(0), "parameters": SAMPLE_PARAMETERS}
SAMPLE_TOOLS = [{"type": "function", "function": SAMPLE_FUNCTION}]
SAMPLE_CALL = {"id": "123456789", "type": "function", "function": {"name": "sample_tool", "arguments": {"x": 1}}}
SAMPLE_EXCHANGE: list[Json] = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]},
    {"role": "tool", "content": "Because.", "tool_call_id": "123456789"},
]
SAMPLE_OF_ROLE: dict[str, list[Json]] = {  # Each has only the roles before it, and one marked turn of its own.
    "user": [{"role": "user", "content": MARK.format(1)}],
    "assistant": [QUESTION, {"role": "assistant", "content": MARK.format(1)}],
    "system": [{"role": "system", "content": MARK.format(1)}, QUESTION],
    "tool": [*SAMPLE_EXCHANGE[:2], SAMPLE_EXCHANGE[2] | {"content": MARK.format(1)}],
}


def is_jinja(text: Any) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)


def read_template(given: str) -> str:
    """The engine's `chat_template` is a file, or the template itself."""
    try:
        return given if is_jinja(given) else Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        message = f"chat_template is neither a Jinja template nor a readable file: {error}"
        raise InvalidArgument(message, "chat_template") from None


class Template:
    def __init__(self, hf: Any, source: str, options: EngineOptions) -> None:
        from jinja2 import TemplateSyntaxError

        self._hf, self._source, self._options = hf, source, options
        self._reserved = {"messages", "conversations", *inspect.signature(hf.apply_chat_template).parameters}
        self._reserved -= {"documents", "kwargs"}
        try:
            hf.apply_chat_template([QUESTION], chat_template=source, tokenize=False)
        except TemplateSyntaxError as error:
            message = f"chat_template is not valid Jinja, on line {error.lineno}: {error}"
            raise InvalidArgument(message, "chat_template") from None
        except Exception:  # It may well refuse this conversation.
            pass

    def prompt(self, conversation: Conversation, tools: Tools | None) -> str:
        continues = conversation.continue_final_message
        if continues and conversation.add_generation_prompt:
            message = "continue_final_message goes on with the last turn, and add_generation_prompt begins a new one."
            raise InvalidArgument(f"{message} Turn one off.", "continue_final_message")
        # These would steer transformers, and one of them would run the caller's own template.
        if reserved := self._reserved & conversation.variables.keys():
            raise refuse("chat_template_kwargs", "the template's own variables", min(reserved))
        begins_turn = conversation.add_generation_prompt is not False and not continues
        render = partial(self._render, add_generation_prompt=begins_turn, **conversation.variables)

        failure, shortened = "", None
        for turns, offered in self._forms([message.for_template() for message in conversation.messages], tools):
            try:
                marked, roles = _marked(turns)
                shown = set(map(int, MARKS.findall(render(marked, offered and SAMPLE_TOOLS))))
                dropped = {role for mark, role in enumerate(roles) if mark not in shown and (mark or offered)}
                if not dropped:
                    return render(turns, offered, continue_final_message=continues)
                if dropped <= {"user", "assistant"} and len(roles) - 1 in shown:  # Never the last turn.
                    shortened = shortened or render(turns, offered, continue_final_message=continues)
                fix = "Give another template." if "user" in dropped else "Put its text in a 'user' message."
                failure = f"would drop a message whose role is {min(dropped)[:60]!r}. {fix}"
            except Exception as error:  # A template is a program, and may raise anything.
                failure = f"refused these messages: {error!s:.500}"
        if shortened is None:
            raise InvalidArgument(f"The chat template {failure}", "messages")
        return shortened  # No form helps, so this template means to keep only some turns, such as the last few.

    def _forms(self, messages: list[Json], tools: Tools | None) -> Iterator[tuple[list[Json], list[Json] | None]]:
        """Turns, and the tools to give beside them: first as they came, and last as plain turns that alternate."""
        offered, worded = tools.offered if tools else None, calls_in_words(messages, self.call_format)
        versions = [(messages, offered), (worded, offered)] if self._own_call_format else []
        versions.append((with_instructions(worded, tools, self.call_format) if tools else worded, None))
        for turns, offered in (version for place, version in enumerate(versions) if version not in versions[:place]):
            yield turns, offered
            yield alternating(turns, keep_system=True), offered
            yield alternating(turns, keep_system=False), offered

    def _render(self, turns: list[Json], tools: list[Json] | None, /, **more: Any) -> str:
        return self._apply(in_parts(turns, self._roles_in_parts), tools, **more)

    def _apply(self, turns: list[Json], tools: list[Json] | None, /, **more: Any) -> str:
        return str(self._hf.apply_chat_template(turns, tools=tools, chat_template=self._source, tokenize=False, **more))

    @cached_property
    def _roles_in_parts(self) -> set[str]:
        """Those whose words the template shows only if they come as a part."""

        def shows(turns: list[Json], roles: set[str]) -> bool:
            try:
                return MARKS.search(self._apply(in_parts(turns, roles), None)) is not None
            except Exception:
                return False

        found: set[str] = set()
        for role, turns in SAMPLE_OF_ROLE.items():
            if not shows(turns, found) and shows(turns, found | {role}):
                found.add(role)
        return found

    # ---- How the model writes

    def reasoning_after(self, prompt: str, continued: str, is_held: bool) -> ReasoningFormat | None:
        """How the answer's reasoning reads. The prompt may have opened it, or closed it. A model may reason even after
        that, unless its answer `is_held` to a grammar."""
        form = self._reasoning_format
        if form is None:
            return None
        is_closed = prompt.rstrip().endswith(form.closer) or form.closer in continued
        if not is_closed and (prompt.rstrip().endswith(form.opener) or continued.lstrip().startswith(form.opener)):
            return dataclasses.replace(form, begun=True)
        return None if is_held and (is_closed or continued) else form

    @property
    def call_format(self) -> CallFormat:
        return self._own_call_format or HERMES  # The one that most models have seen.

    @cached_property
    def _own_call_format(self) -> CallFormat | None:
        """None if the template knows no tools, or asks for calls in a format that we cannot read."""
        named = CALL_FORMATS.get(self._options.tool_call_parser)
        candidates = named or [form for forms in CALL_FORMATS.values() for form in forms]
        text = self._sample([QUESTION]) + self._sample(SAMPLE_EXCHANGE)
        matching = [form for form in candidates if all(sign in text for sign in form.signs)]
        return next(iter(matching or named or ()), None)

    @cached_property
    def _reasoning_format(self) -> ReasoningFormat | None:
        if self._options.reasoning_parser != "auto":
            return REASONING_FORMATS.get(self._options.reasoning_parser)
        known = self._source + "".join(self._hf.get_added_vocab())
        return next((f for f in REASONING_FORMATS.values() if f.opener in known or f.closer in known), None)

    def _sample(self, turns: Any) -> str:
        try:
            return self._render(turns, SAMPLE_TOOLS, add_generation_prompt=True)
        except Exception:
            return ""


def _marked(turns: list[Json]) -> tuple[list[Json], list[str]]:
    """The turns with a mark for each text and each call's arguments, and whose each mark is. The tools have 0."""
    roles = ["tools"]

    def mark(role: str) -> str:
        roles.append(role)
        return MARK.format(len(roles) - 1)

    marked: list[Json] = []
    for turn in turns:
        marked.append(turn | {"content": turn["content"].strip() and mark(turn["role"])})
        if calls := turn.get("tool_calls"):
            marks = [call | {"function": call["function"] | {"arguments": {"x": mark("tool")}}} for call in calls]
            marked[-1]["tool_calls"] = marks
    return marked, roles


def in_parts(turns: list[Json], roles: set[str]) -> list[Json]:
    return [
        turn | {"content": [{"type": "text", "text": turn["content"]}]} if turn["role"] in roles else turn
        for turn in turns
    ]


# ---- Plainer forms of a conversation


def calls_in_words(messages: list[Json], form: CallFormat) -> list[Json]:
    """Past calls become the assistant's text, and their results the user's."""
    turns: list[Json] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        result = f"<tool_response>\n{message['content']}\n</tool_response>" if message["role"] == "tool" else None
        if calls := message.get("tool_calls"):
            written = form.write([call["function"] for call in calls])
            turns.append({"role": "assistant", "content": f"{message['content']}\n{written}".lstrip()})
        elif result and previous.get("role") == "tool":
            turns[-1]["content"] += "\n" + result
        else:
            turns.append({"role": "user", "content": result} if result else message)
    return turns


def with_instructions(turns: list[Json], tools: Tools, form: CallFormat) -> list[Json]:
    """The tools become part of the system message."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools.offered)
    example = form.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
    text = (
        "You can call functions to help with the user's request. These are their signatures:\n"
        f"<tools>\n{listing}\n</tools>\n\n"
        f"To call a function, answer with its name and its arguments in exactly this form:\n{example}"
    )
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def alternating(messages: list[Json], keep_system: bool) -> list[Json]:
    """At most one system message, and then the user. Any later one becomes the user's, and neighbours are joined."""
    runs: list[list[Json]] = []
    for message in messages:
        if message["role"] == "system" and not (keep_system and all(run[0]["role"] == "system" for run in runs)):
            message = message | {"role": "user"}
        last = runs[-1][-1] if runs else {"role": "system", "tool_calls": []}
        if last["role"] == "system" and message["role"] == "assistant":
            runs.append([{"role": "user", "content": ""}])
        if last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        elif message["content"] or message["role"] != "assistant" or message.keys() - {"role", "content"}:
            runs.append([message])
    joined = ["\n\n".join(filter(None, (message["content"] for message in run))) for run in runs]
    return [run[0] | run[-1] | {"content": text} for run, text in zip(runs, joined, strict=True)]
