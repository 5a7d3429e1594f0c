"""A conversation and its tools, in OpenAI's shapes. The same models check a call in Python and a body over HTTP.

A conversation is history, and a client cannot mend it. So whatever a model may have written earlier is taken, however
malformed. Only what we could not show to the model, such as an image, is refused.
"""

import difflib
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json, check_names, plain_json, refusal

MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
MEDIA = re.compile(r"(input_|experimental_)?(image|audio|video|file|attachment)(s|_urls?|_id|_data|_pil|_embeds)?")
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Part(BaseModel):
    """A JSON object from a caller. A null means absent, and an unknown field is refused, since it may be a slip."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)
    advice: ClassVar[dict[str, str]] = {}  # For fields that we lack, what to do instead.

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        present = {name: list(v) if isinstance(v, tuple) else v for name, v in data.items() if v is not None}
        if cls.model_config["extra"] == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for name in (str(name)[:60] for name in present if name not in known):
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
                advice = cls.advice.get(name, f"Did you mean {close[0]!r}?" if close else "Leave it out.")
                raise InvalidArgument(f"{name}: This field is not supported. {advice}", name)
        return present

    @classmethod
    def parse(cls, data: Any) -> Self:
        if not isinstance(data, dict):
            raise InvalidArgument("The request body must be a JSON object.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise refusal(error) from None


class OpenPart(Part):
    """One whose further fields are for the chat template, or are a client's bookkeeping."""

    model_config = ConfigDict(extra="allow")


# ---- Messages


def refuse_media(fields: Mapping[Any, Any]) -> None:
    for name in fields:
        if MEDIA.fullmatch(str(name)) and not (isinstance(fields[name], str | list | None) and not fields[name]):
            raise ValueError(f"{name!r} is not supported, since the model reads only text. Leave it out.")


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
        if kind not in TEXT_PARTS:
            raise ValueError(f"{str(kind)[:60]!r} is not supported, since the model reads only text. Send text parts.")
        if len(part) > 2 or "type" not in part:
            refuse_media(part)
        texts.append(part.get("refusal" if kind == "refusal" else "text"))
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("Each text part needs a string as its text.")
    return "\n".join(texts)


Text = Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[Json])]


class Called(OpenPart):
    name: str = Field(description="The tool's.")
    arguments: Any = Field(None, description="Of a function, as JSON. They may be malformed.")
    input: str | None = Field(None, description="Of a custom tool.")

    def for_template(self) -> Json:
        """The protocol sends arguments as text, and templates want an object."""
        given = {"input": self.input} if self.input is not None else self.arguments or {}
        with suppress(ValueError, TypeError, RecursionError):
            written = json.dumps(json.loads(given) if isinstance(given, str) else given, ensure_ascii=False)
            if isinstance(arguments := json.loads(written.encode()), dict):
                return {"name": self.name, "arguments": arguments}
        return {"name": self.name, "arguments": {"malformed_arguments": str(given)}}


class PastCall(OpenPart):
    id: str | int | None = Field(None, description="Joins the call to its result.")
    function: Called = Field(description="What was called. A custom tool's call has this under the name custom.")

    @model_validator(mode="before")
    @classmethod
    def _custom(cls, data: Any) -> Any:
        return {**data, "function": data["custom"]} if isinstance(data, Mapping) and data.get("custom") else data


class Message(OpenPart):
    role: str = Field(description="Who speaks.")
    content: Text | None = Field(None, description="Text, or text parts, which are joined by newlines.")
    refusal: str | None = Field(None, description="Stands for the content of an assistant that has none.")
    tool_calls: list[PastCall] = Field([], fail_fast=True, description="The assistant's calls, as they were returned.")
    function_call: Called | None = Field(None, description="The older form of one call.")
    tool_call_id: str | int | None = Field(None, description="The call that a tool's message answers.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse_media(self.model_extra or {})
        if not re.fullmatch("[a-z_]+", self.role):  # A template would copy "User" as it is, and confuse the model.
            raise ValueError(f"A role is in lower case, such as 'user', unlike {self.role[:60]!r}.")
        if self.content is None and self.role not in ("assistant", "tool", "function"):
            raise ValueError(f"A {self.role} message needs a content.")
        if (self.tool_calls or self.function_call) and self.role != "assistant":
            raise ValueError("Only the assistant makes tool calls.")
        return self

    def for_template(self) -> Json:
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        message = {"role": role, "content": self.content or self.refusal or "", **(self.model_extra or {})}
        calls = [(call.id, call.function) for call in self.tool_calls]
        calls += [(None, self.function_call)] if self.function_call else []
        if calls:  # Some templates take even an empty list for a call.
            message["tool_calls"] = [
                {"id": _short_id(call_id), "type": "function", "function": called.for_template()}
                for call_id, called in calls
            ]
        if role == "tool":
            message["tool_call_id"] = _short_id(self.tool_call_id)
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        return message


def _short_id(call_id: str | int | None) -> str:
    """Mistral's templates insist on nine letters and digits. The model only needs a call and its result to agree."""
    if isinstance(call_id, str) and re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


# ---- Tools


class Function(OpenPart):
    name: str = Field(description="1 to 128 letters, digits and any of _-.:/")
    description: str | None = Field(None, description="Shown to the model.")
    parameters: Json = Field({}, description="The JSON schema of a function's arguments.")
    strict: bool = Field(False, description="Hold the arguments to the schema, even where no call is required.")
    format: Json = Field({}, description="A grammar, in Lark or as a regex, for a custom tool's input.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(r"[\w.:/-]{1,128}", self.name, re.ASCII):
            raise ValueError(f"A name has 1 to 128 letters, digits and any of _-.:/, unlike {self.name[:60]!r}.")
        if self.parameters.get("type", "object") != "object":
            raise ValueError(f"The parameters of {self.name} must be the JSON schema of an object.")
        if self.grammar not in (("text", None), ("lark", str(self.grammar[1])), ("regex", str(self.grammar[1]))):
            raise ValueError(f"The format of {self.name} must be text, or a grammar with a syntax and a definition.")
        return self

    @property
    def grammar(self) -> tuple[Any, Any]:
        given = self.format["grammar"] if isinstance(self.format.get("grammar"), dict) else self.format
        return given.get("syntax", self.format.get("type", "text")), given.get("definition")


class Tool(OpenPart):
    """A function, or a custom tool, which the model sees as a function with one string, `input`."""

    type: Literal["function", "custom"] = Field(description="The server runs no tool itself.")
    function: Function = Field(description="A custom tool has this under the name custom.")
    for_template: SkipJsonSchema[Json] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_as_sent(cls, data: Any) -> Any:
        """Templates print a tool as JSON, so the order of its keys is part of the prompt."""
        if not isinstance(data, dict):
            return data
        return data | {"function": data.get(str(data.get("type"))), "for_template": data}

    @model_validator(mode="after")
    def _as_function(self) -> Self:
        if self.type == "custom":
            tool, (syntax, definition) = self.function, self.function.grammar
            text = {
                "type": "string",
                "description": f"Text in this {syntax} grammar:\n{definition}" if definition else "Text.",
            }
            tool.strict = syntax == "regex"
            text |= {"pattern": f"^(?:{definition})$"} if tool.strict else {}
            tool.parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
            shown = {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters}
            self.for_template = {"type": "function", "function": shown}
        return self


class Allowed(Part):
    mode: Literal["auto", "required"] = Field(description="Whether one must be called.")
    tools: list[Tool] = Field(fail_fast=True, description="Those that may be, each with just its name.")


class AllowedTools(Part):
    type: Literal["allowed_tools"] = Field(description="Only some of the tools may be called.")
    allowed_tools: Allowed = Field(description="Which.")


@dataclass(frozen=True)
class Tools:
    """What a request's tools and `tool_choice` come to."""

    offered: list[Json]  # For the prompt.
    allowed: dict[str, Function]  # Those that may be called now.
    required: bool  # The answer must be a call.
    parallel: bool  # It may be several.

    @property
    def enforced(self) -> bool:
        """Whether a grammar holds calls to their schemas. Otherwise the model writes as it likes."""
        return self.required or any(tool.strict for tool in self.allowed.values()) or bool(self.input_grammars)

    @property
    def input_grammars(self) -> dict[str, str]:
        return {name: tool.grammar[1] for name, tool in self.allowed.items() if tool.grammar[0] == "lark"}

    def schema(self, name: str) -> Json:
        """What the grammar holds this function's arguments to."""
        if not self.required and not self.allowed[name].strict:
            return {"type": "object"}
        schema: Json = (self.allowed[name].parameters or {"properties": {}}) | {"type": "object"}
        # JSON Schema allows further properties unless it says otherwise, but a function takes only those it names.
        match {"required": []} | schema:
            case {"properties": dict(named), "required": list(required)} if set(schema) <= PLAIN_KEYWORDS:
                return schema | {"additionalProperties": any(str(name) not in named for name in required)}
        return schema


# ---- The whole


CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
NAMED_TOOL = {"type": "function", "function": {"name": "weather"}}
WEATHER_TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def _copied(tools: Any) -> Any:
    return plain_json("tools", tools, MAX_TOOLS_BYTES)


class Conversation(Part):
    """The messages, and all else that decides how they read as a prompt. These are the keywords of `LLM.chat`."""

    messages: list[Message] = Field(min_length=1, fail_fast=True, description="The conversation so far.")
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(_copied)] = Field(
        [],
        description=f"What the model may call: at most {MAX_TOOLS_BYTES:,} bytes as JSON.",
        examples=[[WEATHER_TOOL]],
    )
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = Field(
        "auto",
        description="Whether the model may call a tool, or must. An object names one tool, or those allowed.",
        examples=[NAMED_TOOL, {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED_TOOL]}}],
    )
    parallel_tool_calls: bool = Field(True, description="Allow more than one call in an answer.")
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template, such as enable_thinking.")
    add_generation_prompt: bool | None = Field(
        None, description="End the prompt by opening the assistant's turn. Default: true, unless continuing."
    )
    continue_final_message: bool = Field(False, description="Go on with the last message, and open no new turn.")

    @property
    def variables(self) -> Json:
        return self.chat_template_kwargs

    def chosen_tools(self) -> Tools | None:
        """None if there is no tool that the model may call. It is then told of none."""
        functions: dict[str, Function] = {}
        for tool in self.tools:
            if functions.setdefault(tool.function.name, tool.function) is not tool.function:
                raise InvalidArgument(f"Two tools are named {tool.function.name!r}. Rename one.", "tools")
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, Tool):
            chosen, required, parallel = [choice], True, False
        elif isinstance(choice, AllowedTools):
            chosen, required = choice.allowed_tools.tools, choice.allowed_tools.mode == "required"
        else:
            chosen, required = [] if choice == "none" else self.tools, choice == "required"
        names = [tool.function.name for tool in chosen]
        try:
            check_names(names, functions, "tool")
        except InvalidArgument as error:
            raise InvalidArgument(f"tool_choice: {error}", "tool_choice") from None
        if required and not names:
            raise InvalidArgument("tool_choice requires a call, but there is no tool to call.", "tool_choice")
        offered = [tool.for_template for tool in self.tools]
        return Tools(offered, {name: functions[name] for name in names}, required, parallel) if names else None
