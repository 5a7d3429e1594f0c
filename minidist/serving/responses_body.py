"""The body of /v1/responses, and the chat body that means the same."""

import json
import re
from collections import Counter
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, create_model, model_validator

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json, check_names
from minidist.serving.bodies import (
    MAX_MESSAGES,
    ChatBody,
    Generation,
    JsonSchema,
    NoEffect,
    example,
    only,
    sampling_fields,
)
from minidist.text.chat.messages import CITY, MAX_TOOLS, Conversation, OpenPart, Part, Text, refuse_media

# A response has one choice and no log-probabilities, and has its own name for max_tokens.
SHARED_FIELDS: Json = sampling_fields("n", "logprobs", "prompt_logprobs", "max_tokens") | {
    name: (Conversation.model_fields[name].annotation, Conversation.model_fields[name])
    for name in ("parallel_tool_calls", "chat_template_kwargs")
}
NO_STATE = "The server stores nothing, so send the whole conversation as input."
# The tools that are built into OpenAI's service or models, and the items that their use has left in a conversation.
HOSTED = re.compile(
    r"(web_search|file_search|tool_search|code_interpreter|computer|image_generation|video|mcp|(local_)?shell|apply_patch"
    r"|program(matic_tool_calling)?|clock|current_time|reasoning_deadline|additional_tools)(_\w+)?"
)
CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
NAMED_TOOL: Json = {"type": "function", "name": "weather"}
TOOL_HINTS = ("async", "allowed_callers", "defer_loading", "output_schema")


class FlatTool(OpenPart):
    type: str = Field(description="function, custom or namespace. A hosted tool is not offered to the model.")
    name: str = Field("", description="What the model calls it by.")
    description: str = Field("", description="Shown to the model.")
    parameters: Json | None = Field(None, description="Of a function: the JSON schema of its arguments.")
    strict: bool | None = Field(None, description="As in chat.")
    format: Json | None = Field(None, description="Of a custom tool: a grammar for its input.")
    tools: list[Json] = Field([], max_length=MAX_TOOLS, description="Of a namespace: its functions and custom tools.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.is_hosted:
            check_names([self.type], ["function", "custom", "namespace"], "type of tool")
            check_names(self.model_extra or (), [*FlatTool.model_fields, *TOOL_HINTS], "field of a tool")
        return self

    @property
    def is_hosted(self) -> bool:
        return HOSTED.fullmatch(self.type) is not None


class Item(OpenPart):
    type: str = Field("message", description="message, reasoning, a tool's call, or a call's output.")
    role: Literal["system", "developer", "user", "assistant"] | None = Field(None, description="Of a message.")
    content: Text | None = Field(None, description="Of a message, or of reasoning: text, or text parts.")
    call_id: str | None = Field(None, description="Joins a call to its output.")
    name: str = Field("", description="Of a call.")
    namespace: str = Field("", description="Of a call to a tool that is in one.")
    arguments: Any = Field(None, description="Of a function_call, as JSON.")
    input: str | None = Field(None, description="Of a custom_tool_call.")
    output: Any = Field(None, description="Of a call's output: text, or text parts.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse_media(self.model_extra or {})
        if HOSTED.fullmatch(self.type):
            if re.search(r'"type": "(image|computer_screenshot|input_(?!text)|video)', json.dumps(self.model_dump())):
                raise ValueError(f"This {self.type} has an image or other media, and the model reads only text.")
        elif self.type not in ("message", "reasoning", *CALLS, *RESULTS):
            raise ValueError(f"{self.type[:60]!r} is not supported. {NO_STATE}")
        for name in {"message": ("role", "content"), **dict.fromkeys(CALLS, ("name",))}.get(self.type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"A {self.type} needs {name}.")
        return self


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = Field(description="Free text, any JSON object, or a schema.")


class TextOptions(Part):
    format: TextFormat | None = Field(default=None, description="What the answer's text must be.")
    verbosity: NoEffect = None


class ReasoningOptions(Part):
    effort: str | None = Field(default=None, description="As chat's reasoning_effort.")
    summary: NoEffect = None
    generate_summary: NoEffect = None
    context: NoEffect = None
    mode: NoEffect = None
    experimental: NoEffect = None


Shared: Any = create_model("Shared", __base__=Generation, **SHARED_FIELDS)
WHEN_TOO_LONG = "Accepted, but nothing is ever cut or compacted: input that does not fit is refused."


class ResponsesBody(Shared):  # type: ignore[misc]
    model_config = example(input="Hello", max_output_tokens=32)
    advice: ClassVar[dict[str, str]] = Generation.advice | dict.fromkeys(
        ("previous_response_id", "conversation", "prompt"), NO_STATE
    )

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field(
        description="The user's message, or the whole conversation so far."
    )
    instructions: str | None = Field(None, description="A system message, put before the input.")
    max_output_tokens: int | None = Field(None, ge=0, description="Default: to the context's end.")
    text: TextOptions = Field(default_factory=TextOptions, description="Asks for structured output.")
    tools: list[FlatTool] = Field(
        [],
        max_length=MAX_TOOLS,
        fail_fast=True,
        description="What the model may call.",
        examples=[[NAMED_TOOL | {"parameters": CITY}]],
    )
    tool_choice: Literal["none", "auto", "required"] | Json = Field(
        "auto",
        description=Conversation.model_fields["tool_choice"].description,
        examples=[NAMED_TOOL, {"type": "allowed_tools", "mode": "auto", "tools": [NAMED_TOOL]}],
    )
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions, description="For a model that reasons.")
    include: list[str] = Field([], fail_fast=True, description="Anything but log-probabilities. It has no effect.")
    top_logprobs: int = only(0, "For log-probabilities, use chat.")
    background: bool = only(False, NO_STATE)
    truncation: Literal["disabled", "auto"] = Field("disabled", description=WHEN_TOO_LONG)
    context_management: Any = Field(None, description=WHEN_TOO_LONG)
    max_tool_calls: NoEffect = None  # It counts only calls of hosted tools.
    access_programs: NoEffect = None
    background_options: NoEffect = None
    storage_routing: NoEffect = None
    image: Annotated[dict[Literal["context_compression"], Any] | None, Field(description="No effect.")] = None

    def as_chat(self) -> ChatBody:
        if "message.output_text.logprobs" in self.include:
            raise InvalidArgument("include: Log-probabilities are not supported on this route. Use chat.", "include")
        same = {*SHARED_FIELDS, "model", "stream", "cache_salt"} & self.model_fields_set
        translated = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "response_format": self._response_format(),
            "tools": [_nested(name, *placed) for name, placed in self.callable_tools.items()],
            "tool_choice": self._tool_choice(),
            "reasoning_effort": self.reasoning.effort,
        }
        return ChatBody.parse({name: getattr(self, name) for name in same} | translated)

    @cached_property
    def callable_tools(self) -> dict[str, tuple[FlatTool | None, FlatTool]]:
        """Each with its namespace, by the name that the model sees. That has the namespace only where names clash."""
        tools = list(self.tools)
        for item in self.input if isinstance(self.input, list) else ():
            if item.type in ("additional_tools", "tool_search_output"):
                tools += FlatTools.parse({"tools": getattr(item, "tools", [])}).tools
        placed: list[tuple[FlatTool | None, FlatTool]] = [(None, tool) for tool in tools if tool.type != "namespace"]
        for space in (tool for tool in tools if tool.type == "namespace"):
            placed += [(space, tool) for tool in FlatTools.parse({"tools": space.tools}).tools]
        # Of two with the same name and namespace, the later stands.
        latest = {(space and space.name, tool.name): (space, tool) for space, tool in placed if not tool.is_hosted}
        uses = Counter(name for _, name in latest)
        return {f"{space}.{name}" if space and uses[name] > 1 else name: both for (space, name), both in latest.items()}

    @cached_property
    def _shown_names(self) -> dict[tuple[str, str], str]:
        return {(space.name if space else "", t.name): shown for shown, (space, t) in self.callable_tools.items()}

    def _messages(self) -> list[Json]:
        """Chat has one message for an assistant's turn, where a response has items: reasoning, text and calls."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
            if item.type in RESULTS:
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.type in CALLS:
                if turn is None:
                    messages.append(turn := {"role": "assistant"})
                name = self._shown_names.get((item.namespace, item.name), item.name)
                called = {"name": name, "arguments": item.arguments, "input": item.input}
                turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": called})
            elif item.type == "reasoning":
                messages += [{"role": "assistant", "reasoning": item.content}] if item.content else []
            elif item.role == "assistant" and turn is not None and "content" not in turn:
                turn["content"] = item.content
            elif item.type == "message":
                messages.append({"role": item.role, "content": item.content})
            elif not hasattr(item, "tools"):  # What a hosted tool did elsewhere is shown as it is.
                text = json.dumps(item.model_dump(exclude_unset=True), ensure_ascii=False)
                messages.append({"role": "assistant" if item.type.endswith("_call") else "user", "content": text})
        return messages

    def _response_format(self) -> Json | None:
        wanted = self.text.format
        if wanted and wanted.type == "json_schema":
            return {"type": "json_schema", "json_schema": {"schema": wanted.schema_}}
        if wanted and "schema_" in wanted.model_fields_set:
            raise InvalidArgument("text.format: A schema needs the type json_schema.", "text")
        return {"type": wanted.type} if wanted else None

    def _tool_choice(self) -> str | Json:
        match self.tool_choice:
            case str(mode):
                return mode
            case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
                allowed = [chosen for tool in tools for chosen in self._chosen(tool)]
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        if len(chosen := self._chosen(self.tool_choice)) != 1:
            raise InvalidArgument("tool_choice: The server runs no hosted tool. Name a function.", "tool_choice")
        return chosen[0]

    def _chosen(self, tool: Any) -> list[Json]:
        match tool:
            case {"type": "function" | "custom", "name": str(name)}:
                names = [self._shown_names.get((str(tool.get("namespace") or ""), name), name)]
            case {"type": "namespace", "name": str(name)}:
                names = [shown for (space, _), shown in self._shown_names.items() if space == name]
            case {"type": str(kind)} if HOSTED.fullmatch(kind):
                names = []
            case _:
                raise InvalidArgument('tool_choice: Name a tool as {"type": "function", "name": NAME}.', "tool_choice")
        return [{"type": "function", "function": {"name": name}} for name in names]


class FlatTools(Part):
    tools: list[FlatTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


def _nested(name: str, space: FlatTool | None, tool: FlatTool) -> Json:
    fields = tool.model_dump(include={"name", "description", "parameters", "strict", "format"}, exclude_unset=True)
    if space:
        fields["description"] = f"{tool.description}\nPart of {space.name}: {space.description}".strip()
    return {"type": tool.type, tool.type: fields | {"name": name}}
