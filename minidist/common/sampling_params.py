"""How a request chooses its tokens, what shape they must have, and when it ends."""

import json
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, Strict

from minidist.common import vllm_names
from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json, builtin, option, plain_json, refuse, validated

MAX_CHOICES = 128
MAX_LOGPROBS = 100
MAX_STOPS = 256
MAX_ENTRIES = 1024  # In logit_bias, stop_token_ids and bad_words. Every step pays for them.
MAX_ALLOWED_TOKENS = 2**19
MAX_ARGUMENT_BYTES = 2**16
MAX_HOOK_ARGUMENT_BYTES = 2**20  # Room for a few steering vectors.
MAX_GRAMMAR_BYTES = 2**18

Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Word = Annotated[str, Field(min_length=1, max_length=128)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[Annotated[int, Strict(False)], Bias], Field(max_length=MAX_ENTRIES)]  # JSON's keys are text.


@validated("field of structured_outputs", frozen=False)
class StructuredOutputsParams:
    """The shape that an output must have. Give exactly one."""

    json: Any = option(None, "A JSON schema, as a dict or as text; or a pydantic class.")
    regex: str | None = option(None, "A regular expression.")
    choice: list[str] | None = option(None, "The texts to choose among.")
    grammar: str | None = option(None, "A grammar in Lark or GBNF.")
    json_object: bool | None = option(None, "Any JSON object.")

    def __post_init__(self) -> None:
        if len(self.asked) != 1 or self.choice == []:
            raise refuse(
                "structured_outputs", "exactly one of json, regex, choice, grammar and json_object", self.asked
            )
        ((kind, value),) = self.asked.items()
        value = _schema(value) if kind == "json" else value
        setattr(self, kind, plain_json("structured_outputs", value, MAX_GRAMMAR_BYTES))

    @property
    def asked(self) -> dict[str, Any]:
        """The field that was given, with its value."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {kind: value for kind, value in values.items() if value is not None and value is not False}


def _schema(schema: Any) -> Any:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        try:
            schema = json.loads(plain_json("structured_outputs", schema, MAX_GRAMMAR_BYTES))
        except (json.JSONDecodeError, RecursionError) as error:
            message = f"The schema in structured_outputs is not valid JSON: {error}."
            raise InvalidArgument(message, "structured_outputs") from None
    if not isinstance(schema, dict):
        raise refuse("structured_outputs", "given a JSON schema or a pydantic class as json", schema)
    return schema


def _structured(given: Any) -> StructuredOutputsParams:
    """Always a new one, so that a request shares nothing with its caller."""
    given = given.asked if isinstance(given, StructuredOutputsParams) else given
    if not isinstance(given, dict):
        raise refuse("structured_outputs", "a StructuredOutputsParams, or a mapping with one of its fields", given)
    return StructuredOutputsParams(**{str(kind): value for kind, value in given.items()})


@validated("sampling parameter", vllm_names.sampling_options, frozen=False)
class SamplingParams:
    """Biases and penalties apply first, then temperature, `min_p`, `top_k` and `top_p`, in that order."""

    n: int = option(1, "Choices to generate.", ge=1, le=MAX_CHOICES)
    max_tokens: int | None = option(16, "Most tokens to generate. None runs to the context's end; 0 only scores.", ge=0)
    min_tokens: int = option(0, "Tokens to generate before anything may stop the choice.", ge=0)
    temperature: float = option(1.0, "Divides the logits. 0 is greedy.", ge=0)
    top_p: float = option(1.0, "Keep the likeliest tokens that together reach this probability.", ge=0, le=1)
    top_k: int = option(0, "Keep this many of the likeliest tokens. 0 and -1 keep all.", ge=-1)
    min_p: float = option(0.0, "Drop tokens less likely than this share of the likeliest.", ge=0, le=1)
    seed: int | None = option(None, "Makes sampling repeatable.")
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = option(
        None, "Text that ends a choice and is left out of it."
    )
    stop_token_ids: TokenIds | None = option(None, "Tokens that end a choice.", max_length=MAX_ENTRIES)
    include_stop_str_in_output: bool = option(False, "Keep the stop string, or the stop token, in the text.")
    ignore_eos: bool = option(False, "Go on past the model's end-of-sequence tokens.")
    presence_penalty: float = option(0.0, "Subtracted from tokens already generated.", ge=-2, le=2)
    frequency_penalty: float = option(0.0, "Subtracted from a token for each time that it was generated.", ge=-2, le=2)
    repetition_penalty: float = option(1.0, "Scales down tokens in the prompt or output.", ge=0.001, le=1000)
    logit_bias: Biases | None = option(None, "Token id to a number, -100 to 100, added to its logit.")
    logprobs: int | None = option(
        None,
        "Return each new token's log-probability and this many of the likeliest tokens'.",
        ge=0,
        le=MAX_LOGPROBS,
    )
    prompt_logprobs: int | None = option(
        None,
        "Return each prompt token's log-probability and this many of the likeliest tokens'.",
        ge=0,
        le=MAX_LOGPROBS,
    )
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")
    logits_processors: dict[str, Any] | None = option(
        None, f"A plugin's logits processor to its argument: at most {MAX_ARGUMENT_BYTES:,} bytes in all."
    )
    structured_outputs: Annotated[StructuredOutputsParams | dict[str, Any], BeforeValidator(_structured)] | None = (
        option(
            None,
            "The shape that the output must have: one of json, json_object, regex, choice and grammar, "
            f"of at most {MAX_GRAMMAR_BYTES:,} bytes.",
        )
    )
    allowed_token_ids: TokenIds | None = option(
        None, "Sample only from these tokens.", min_length=1, max_length=MAX_ALLOWED_TOKENS
    )
    bad_words: list[Word] | None = option(
        None, "Words whose tokens may not be generated in a row.", max_length=MAX_ENTRIES
    )
    truncate_prompt_tokens: int | None = option(
        None, "Keep only this many of the prompt's last tokens. -1 keeps what leaves room for the output.", ge=-1
    )
    layer_hooks: dict[str, Any] | None = option(None, "A plugin's layer hook to its argument.")
    hidden_states: list[int] | None = option(
        None, "Return the outputs of these layers, where -1 is the last. Python only.", exclude=True
    )

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}). Raise max_tokens."
            raise InvalidArgument(message, "min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise refuse("truncate_prompt_tokens", "at least 1, or -1", 0)
        # A list that is left out is empty, so that a caller can add to it.
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids, self.bad_words = self.stop_token_ids or [], self.bad_words or []
        self.logit_bias = self.logit_bias or {}
        self.logits_processors = _plugin_arguments("logits_processors", self.logits_processors, MAX_ARGUMENT_BYTES)
        self.layer_hooks = _plugin_arguments("layer_hooks", self.layer_hooks, MAX_HOOK_ARGUMENT_BYTES)

    def clone(self) -> "SamplingParams":
        """A checked copy, of builtin types only. Each request takes one, so later changes do not reach it."""
        return SamplingParams(**{field.name: getattr(self, field.name) for field in fields(SamplingParams)})

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def with_defaults(defaults: Json, given: Json) -> SamplingParams:
    """A checkpoint's defaults fill in what a caller left out. Its suppressed tokens join the caller's biases."""
    params = SamplingParams(**defaults | given)
    params.logit_bias = (params.logit_bias or {}) | defaults.get("logit_bias", {})
    return params


def _plugin_arguments(name: str, arguments: dict[str, Any] | None, max_bytes: int) -> dict[str, Any]:
    """They travel to other processes, so they must be small, and of no class that a worker might not know."""

    def copy(value: Any) -> Any:
        value = builtin(value)
        if isinstance(value, dict):
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(copy, value))
        return json.loads(json.dumps(value))

    return dict(copy(arguments)) if arguments and plain_json(name, arguments, max_bytes, allow_nan=True) else {}
