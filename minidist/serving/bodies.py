"""Request bodies, but for that of /v1/responses.

A client such as a coding agent cannot leave a field out when we ask it to. So whatever OpenAI takes is taken here too
if it is only a hint, bookkeeping, or a value that asks for nothing. A feature that we lack is refused by name.
"""

import copy
import json
import reprlib
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, create_model, field_validator

from minidist.common.errors import InvalidArgument
from minidist.common.sampling_params import MAX_GRAMMAR_BYTES, MAX_LOGPROBS, SamplingParams
from minidist.common.validation import Json, declared
from minidist.text.chat.messages import Conversation, Message, Part

MAX_PROMPTS = 2048
MAX_MESSAGES = 10_000
MAX_TOKENIZE_CHARACTERS = 2**21
MAX_DETOKENIZE_TOKENS = 2**20

NoEffect = Annotated[Any, Field(description="Accepted. It has no effect on the answer.")]
CacheSalt = Annotated[str | None, Field(description="Only requests with the same salt share cached prefixes.")]
# Without fail_fast, a list of a million wrong items would make a million errors.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Several = Field(max_length=MAX_PROMPTS, fail_fast=True)
Prompts = str | TokenIds | Annotated[list[str], Several] | Annotated[list[TokenIds], Several]


def only(value: Any, why: str) -> Any:
    """For a feature that we lack, whose field may still be sent with the value that asks for nothing."""

    def check(given: Any) -> Any:
        if given and given != value:
            raise ValueError(f"{reprlib.repr(given)} is not supported. {why}")
        return given

    field = Field(value, description=f"Only {json.dumps(value)}. {why}")
    field.metadata.append(BeforeValidator(check))
    return field


def example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class Body(Part):
    model: str | None = Field(None, description="One of the served names. Default: the first.")
    user: NoEffect = None


# ---- What every kind of generation takes


def sampling_fields(*but: str) -> dict[str, Any]:
    """The fields of `SamplingParams`, with their declared defaults and limits."""
    fields: dict[str, Any] = {name: (f.annotation, copy.copy(f)) for name, f in declared(SamplingParams).items()}
    fields["structured_outputs"] = (Json | None, Field(None, description=fields["structured_outputs"][1].description))
    return {name: field for name, field in fields.items() if name not in but}


class StreamOptions(Part):
    include_usage: bool = Field(default=False, description="End with an event that holds the usage.")
    continuous_usage_stats: bool = Field(
        default=False, description="With include_usage, put the usage so far in every event."
    )
    include_obfuscation: NoEffect = None


class JsonSchema(Part):
    schema_: Json = Field(
        {"type": "object"},
        alias="schema",
        description=f"What the answer will fit: at most {MAX_GRAMMAR_BYTES:,} bytes.",
    )
    name: NoEffect = "answer"
    description: str | None = Field(None, description="The model is not shown it: say it in the prompt.")
    strict: bool = Field(True, description="The schema is enforced either way.")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = Field(description="Free text, any JSON object, or a schema.")
    json_schema: JsonSchema | None = Field(None, description="Needed with the type json_schema, and only then.")

    def structured_outputs(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidArgument("response_format: Give json_schema with that type, and only then.", "response_format")
        if self.json_schema:
            return {"json": self.json_schema.schema_}
        return {"json_object": True} if self.type == "json_object" else None


class Generation(Body):
    advice: ClassVar[dict[str, str]] = {
        **{f"guided_{k}": f'Send structured_outputs: {{"{k}": ...}}.' for k in ("json", "regex", "choice", "grammar")},
        "chat_template": "A template is a program, so the server runs only its own: start it with --chat-template.",
        **dict.fromkeys(["n_predict", "num_predict"], "Send max_tokens."),  # llama.cpp's name, and ollama's.
    }

    stream: bool = Field(False, description="Answer with server-sent events.")
    stream_options: StreamOptions = Field(default_factory=StreamOptions, description="They matter only with stream.")
    cache_salt: CacheSalt = None
    # OpenAI's service uses these for its records, its billing and its routing.
    store: NoEffect = None
    metadata: NoEffect = None
    client_metadata: NoEffect = None
    safety_identifier: NoEffect = None
    service_tier: NoEffect = None
    prompt_cache_key: NoEffect = None
    prompt_cache_retention: NoEffect = None
    prompt_cache_options: NoEffect = None

    @field_validator("stop", mode="before", check_fields=False)
    @classmethod
    def _without_empty_stops(cls, stop: Any) -> Any:
        return [text for text in stop if text != ""] if isinstance(stop, list) else None if stop == "" else stop


SAMPLING_FIELDS = sampling_fields("logprobs")
Sampled: Any = create_model("Sampled", __base__=Generation, **SAMPLING_FIELDS)


class Choices(Sampled):  # type: ignore[misc]
    max_completion_tokens: int | None = Field(None, ge=0, description="Another name for max_tokens.")
    response_format: ResponseFormat | None = Field(None, description="OpenAI's way to ask for structured_outputs.")
    return_token_ids: bool = Field(False, description="Also return prompt_token_ids, and each choice's token_ids.")


class CompletionBody(Choices):
    model_config = example(prompt="The capital of France is", max_tokens=8)

    prompt: Prompts = Field(description="Text or token ids, or a list of either.")
    max_tokens: int = Field(16, ge=0, description="Most tokens to generate. 0 only scores the prompt.")
    echo: bool = Field(False, description="Put the prompt, and its log-probabilities, before the completion.")
    logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="Return each token's log-probability, and this many of the likeliest."
    )
    best_of: int | None = Field(None, description="Only equal to n.")
    suffix: str = only("", "The model cannot fill in the middle of a text.")
    add_special_tokens: bool = Field(True, description="Let the tokenizer add its BOS to a text prompt.")


# ---- Conversations


class OpenAIMessage(Message):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"] = Field(description="Who speaks.")


class Templated(Conversation):
    messages: list[OpenAIMessage] = Field(  # type: ignore[assignment]
        min_length=1, max_length=MAX_MESSAGES, fail_fast=True, description="The conversation so far."
    )
    reasoning_effort: str | None = Field(None, description='Given to the chat template. "none" turns thinking off.')

    @property
    def variables(self) -> Json:
        effort = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        return (effort if self.reasoning_effort else {}) | self.chat_template_kwargs


class ChatBody(Choices, Templated):
    model_config = example(messages=[{"role": "user", "content": "Hello"}], max_tokens=32)

    max_tokens: int | None = Field(None, ge=0, description="Most tokens to generate. Default: to the context's end.")
    logprobs: bool = Field(False, description="Return each new token's log-probability.")
    top_logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="With logprobs, this many of the likeliest too."
    )
    add_special_tokens: bool = Field(False, description="Let the tokenizer add a BOS. Most templates write their own.")
    modalities: list[str] = only(["text"], "The model writes only text.")
    functions: list[Json] = only([], "This is the older form. Send tools.")
    function_call: Literal["none", "auto"] = Field("none", description="To choose a tool, send tool_choice.")
    verbosity: NoEffect = None
    prediction: NoEffect = None


# ---- The other routes


class EmbeddingBody(Body):
    model_config = example(input=["A cat", "A dog"])

    input: Prompts = Field(description="Text or token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] = Field("float", description="base64 is of float32 bytes.")
    dimensions: int | None = Field(None, description="Only the model's own.")
    truncate_prompt_tokens: int | None = SAMPLING_FIELDS["truncate_prompt_tokens"][1]
    add_special_tokens: bool = Field(True, description="Let the tokenizer add its BOS to a text.")
    cache_salt: CacheSalt = None


class TokenizeBody(Body, Templated):
    model_config = example(prompt="Hello")
    advice: ClassVar[dict[str, str]] = Generation.advice

    prompt: str | None = Field(None, description=f"Text, of at most {MAX_TOKENIZE_CHARACTERS:,} characters.")
    messages: list[OpenAIMessage] = Field(
        [], max_length=MAX_MESSAGES, fail_fast=True, description="In place of prompt, a conversation as in chat."
    )
    add_special_tokens: bool | None = Field(None, description="Default: true for a prompt, false for messages.")


class DetokenizeBody(Body):
    model_config = example(tokens=[100, 101])

    tokens: TokenIds = Field(max_length=MAX_DETOKENIZE_TOKENS, description="Token ids.")
