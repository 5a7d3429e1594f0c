"""A call is one API request: the engine's requests that it needs, and their output in OpenAI's words. No HTTP here."""

import base64
import time
import uuid
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar

from minidist.common.errors import InvalidArgument
from minidist.common.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from minidist.common.sampling_params import SamplingParams, with_defaults
from minidist.common.validation import Json
from minidist.llm import LLM
from minidist.serving.bodies import SAMPLING_FIELDS, Body, ChatBody, CompletionBody, EmbeddingBody
from minidist.serving.wire import ApiError, event_pieces
from minidist.text.admission import EMBEDDING_ADVICE
from minidist.text.chat.reply import custom_input
from minidist.text.detokenizer import echo
from minidist.text.request import Request
from minidist.text.tokenizer import Tokenizer

MAX_SEQUENCES = 4096  # Prompts times n.
MAX_LOGPROB_ENTRIES = 4_000_000  # Positions times entries at each.


class Call:
    path: ClassVar[str]
    schema: ClassVar[type[Body]]
    id_prefix: ClassVar[str]
    kind: ClassVar[str]  # The response's "object".
    field_names: ClassVar[dict[str, str]] = {}  # What this route calls a field, where the engine says otherwise.

    def __init__(self, llm: LLM, model: str, body: Any) -> None:
        self.llm, self.body = llm, body
        self.head: Json = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": model}
        self.completion_tokens = 0  # Those that the answer has covered so far.
        self._shape: Any = None  # Its `structured_outputs`, which wait for `add_grammar`.
        with self._own_field_names():
            self.requests = self._prepare()
        self.prompt_tokens = sum(len(request.output.prompt_token_ids) for request in self.requests)

    def add_grammar(self, now: bool) -> None:
        """Call it before the requests are submitted. All of them share the one grammar."""
        with self._own_field_names():
            self.llm.add_grammar(self.requests, self._shape, now)

    def response(self) -> Json:
        """The whole answer, once every request has ended. It may hold iterators: see `wire`."""
        raise NotImplementedError

    @property
    def usage(self) -> Json:
        cached = sum(request.output.num_cached_tokens for request in self.requests)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _prepare(self) -> list[Request]:
        raise NotImplementedError

    @property
    def _how(self) -> Json:
        """Keywords for `LLM.prepare`."""
        return {
            "add_special_tokens": self.body.add_special_tokens,
            "cache_salt": self.body.cache_salt,
            "with_grammar": False,
        }

    @contextmanager
    def _own_field_names(self) -> Iterator[None]:
        try:
            yield
        except InvalidArgument as error:
            if error.field == "structured_outputs" and getattr(self.body, "response_format", None):
                error.field = "response_format"
            error.field = self.field_names.get(error.field or "", error.field)
            raise

    def _results(self) -> list[RequestOutput]:
        """Raises for any choice that failed, while the answer can still have a status that says so."""
        results = [request.result() for request in self.requests]
        choices = [choice for result in results for choice in result.outputs]
        for choice in choices:
            _raise_if_cut_short(choice)
        self.completion_tokens = sum(len(choice.token_ids) for choice in choices)
        return results


class TextCall(Call):
    """What completions and chat have in common: choices, which can be streamed.

    A whole choice and a delta are worded by the same code, so a stream adds up to the whole answer.
    """

    chunk_kind: ClassVar[str]

    def __init__(self, llm: LLM, model: str, body: Any) -> None:
        super().__init__(llm, model, body)
        self._begun: set[int] = set()  # Choices of which something has been said.

    def response(self) -> Json:
        results = self._results()
        choices = (self._choice(number, choice) for number, result in enumerate(results) for choice in result.outputs)
        return self.head | {"object": self.kind, "choices": choices, "usage": self.usage} | self._opening()

    def new_events(self) -> Iterator[str]:
        """The stream's events, in pieces, for all that has happened since the last call."""
        options = self.body.stream_options
        for number, delta in self._deltas():
            chunk = self.head | {"object": self.chunk_kind} | ({} if self._begun else self._opening())
            chunk["choices"] = [self._choice(number, delta)]
            if options.include_usage:
                chunk["usage"] = self.usage if options.continuous_usage_stats else None
            yield from event_pieces(chunk)

    def last_events(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield from event_pieces(error.body)
        elif self.body.stream_options.include_usage:
            yield from event_pieces(self.head | {"object": self.chunk_kind, "choices": [], "usage": self.usage})
        yield "data: [DONE]\n\n"

    def _deltas(self) -> Iterator[tuple[int, CompletionOutput]]:
        for number, request in enumerate(self.requests):
            for delta in request.poll():
                _raise_if_cut_short(delta)
                self.completion_tokens += len(delta.token_ids)
                yield number, delta

    def _opening(self) -> Json:
        """Further fields at the top of a whole answer, or of a stream's first event."""
        return {}

    def _content(self, output: RequestOutput, choice: CompletionOutput, first: bool) -> Json:
        raise NotImplementedError

    def _choice(self, number: int, choice: CompletionOutput) -> Json:
        output = self.requests[number].output
        index = number * self.body.n + choice.index
        first = index not in self._begun
        self._begun.add(index)
        worded = {"index": index, "finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        worded |= self._content(output, choice, first)
        if self.body.return_token_ids:
            worded["token_ids"] = choice.token_ids
        return worded | (self._about_prompt(output) if first else {})

    def _about_prompt(self, output: RequestOutput) -> Json:
        """vLLM's fields, for those who ask."""
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = _logprobs_by_id(self.llm.tokenizer, output.prompt_logprobs or ())
        return fields

    def _params(self, **defaults: Any) -> SamplingParams:
        """What the body gives, then this route's defaults, then the checkpoint's."""
        body = self.body
        given = {name: getattr(body, name) for name in SAMPLING_FIELDS.keys() & body.model_fields_set}
        if body.max_completion_tokens is not None:
            given["max_tokens"] = body.max_completion_tokens
        if constraint := body.response_format and body.response_format.structured_outputs():
            if "structured_outputs" in given:
                raise InvalidArgument("Give response_format or structured_outputs, not both.", "response_format")
            given["structured_outputs"] = constraint
        params = with_defaults(self.llm.sampling_defaults, defaults | given)
        self._shape = params.structured_outputs
        return params

    def _within_logprob_limit(self, requests: Iterable[Request]) -> list[Request]:
        """Stops preparing at the first request that passes the limit."""
        prepared, entries = [], 0
        for request in requests:
            prepared.append(request)
            entries += _logprob_entries(request)
            if entries > MAX_LOGPROB_ENTRIES:
                message = f"The answer could hold more than {MAX_LOGPROB_ENTRIES:,} log-probabilities."
                raise InvalidArgument(f"{message} Lower max_tokens or logprobs.", "logprobs")
        return prepared


class CompletionCall(TextCall):
    """Continue one prompt or several."""

    path, schema = "/v1/completions", CompletionBody
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, llm: LLM, model: str, body: Any) -> None:
        super().__init__(llm, model, body)
        self._echoes: dict[str, tuple[str, list[int]]] = {}  # By request, since its choices share them.

    def _prepare(self) -> list[Request]:
        body = self.body
        params = self._params(logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None)
        params.structured_outputs = None  # Or each of the prompts would copy it.
        if body.best_of not in (None, params.n):
            raise InvalidArgument("best_of is supported only when it equals n.", "best_of")
        prompts = _prompts(body.prompt)
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise InvalidArgument(f"Prompts times n may be at most {MAX_SEQUENCES:,}. Send several requests.", "n")
        return self._within_logprob_limit(self.llm.prepare(prompt, params, **self._how) for prompt in prompts)

    def _content(self, output: RequestOutput, choice: CompletionOutput, first: bool) -> Json:
        prompt, prompt_offsets = self._echo(output) if self.body.echo else ("", [])
        text = prompt + choice.text if first else choice.text
        if choice.logprobs is None:
            return {"text": text, "logprobs": None}
        token_ids = choice.token_ids
        of_prompt: Sequence[Logprobs | None] = ()
        offsets = [len(prompt) + offset for offset in choice.text_offsets or ()]
        if first and self.body.echo:
            token_ids, offsets = output.prompt_token_ids + token_ids, prompt_offsets + offsets
            of_prompt = output.prompt_logprobs or ()
        scores = _completion_logprobs(self.llm.tokenizer, token_ids, offsets, of_prompt, choice.logprobs)
        return {"text": text, "logprobs": scores}

    def _echo(self, output: RequestOutput) -> tuple[str, list[int]]:
        if output.request_id not in self._echoes:
            text, offsets = echo(self.llm.tokenizer, output.prompt, output.prompt_token_ids)
            self._echoes[output.request_id] = text, offsets if self.body.logprobs is not None else []
        return self._echoes[output.request_id]


class ChatCall(TextCall):
    """Answer a conversation."""

    path = "/v1/chat/completions"
    schema: ClassVar[type[Body]] = ChatBody
    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, llm: LLM, model: str, body: Any) -> None:
        super().__init__(llm, model, body)
        self._calling: set[int] = set()  # Choices that have called a tool.

    def _prepare(self) -> list[Request]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise InvalidArgument("top_logprobs needs logprobs: true.", "top_logprobs")
        params = self._params(logprobs=(body.top_logprobs or 0) if body.logprobs else None, max_tokens=None)
        return self._within_logprob_limit([self.llm.prepare_chat(body, params, **self._how)])

    def _opening(self) -> Json:
        return self._about_prompt(self.requests[0].output)

    def _content(self, output: RequestOutput, choice: CompletionOutput, first: bool) -> Json:
        content: Json = {"delta" if self.body.stream else "message": self._message(choice, first), "logprobs": None}
        if choice.logprobs is not None:
            entries = _chat_logprobs(self.llm.tokenizer, choice.token_ids, choice.logprobs, self.body.top_logprobs or 0)
            content["logprobs"] = {"content": entries}
        if choice.tool_calls:
            self._calling.add(choice.index)
        if choice.finish_reason == "stop" and choice.index in self._calling:
            content["finish_reason"] = "tool_calls"
        return content

    def _message(self, choice: CompletionOutput, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = choice.text
        if choice.reasoning:  # Clients look for one name or the other.
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        for call in choice.tool_calls or ():
            worded = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            if any(tool.type == "custom" and tool.function.name == call.name for tool in self.body.tools):
                worded = {
                    "id": call.id,
                    "type": "custom",
                    "custom": {"name": call.name, "input": custom_input(call.arguments)},
                }
            message.setdefault("tool_calls", []).append(worded | ({"index": call.index} if self.body.stream else {}))
        if choice.tool_calls and not choice.text and not self.body.stream:
            message["content"] = None
        return message


class EmbeddingCall(Call):
    __doc__ = f"The last token's hidden state, at unit length. {EMBEDDING_ADVICE}"

    path, schema, id_prefix, kind = "/v1/embeddings", EmbeddingBody, "embd-", "list"
    field_names: ClassVar[dict[str, str]] = {"prompt": "input"}

    def _prepare(self) -> list[Request]:
        body = self.body
        params = SamplingParams(max_tokens=0, truncate_prompt_tokens=body.truncate_prompt_tokens)
        return [self.llm.prepare(prompt, params, embed=True, **self._how) for prompt in _prompts(body.input)]

    def response(self) -> Json:
        self._results()
        if self.body.dimensions not in (None, size := len(self.requests[0].embedding)):
            raise ApiError(400, f"dimensions: Other sizes than the model's {size} are not supported.", "dimensions")
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(request.embedding)}
            for index, request in enumerate(self.requests)
        )
        return self.head | {"object": self.kind, "data": data, "usage": self.usage}

    def _encoded(self, vector: Sequence[float]) -> str | list[float]:
        if self.body.encoding_format == "base64":
            return base64.b64encode(array("f", vector).tobytes()).decode()
        return list(vector)


def served_name(asked: str | None, names: Sequence[str]) -> str:
    """The name to answer under."""
    if asked is not None and asked not in names:
        message = f"The model {asked[:200]!r} is not served here. Use {' or '.join(map(repr, names))}."
        raise ApiError(404, message, "model", "model_not_found")
    return asked or names[0]


def _prompts(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else list(given)


def _raise_if_cut_short(choice: CompletionOutput) -> None:
    if choice.finish_reason == "abort":
        raise ApiError(503, "The server is shutting down, and ended this request early. Send it again.", code="aborted")
    if choice.error:  # The engine goes on, and the same request would fail again: a client must not retry it.
        raise ApiError(422, choice.error, code="generation_failed")


def _logprob_entries(request: Request) -> int:
    params, prompt_tokens = request.params, len(request.output.prompt_token_ids)
    prompt = 0 if params.prompt_logprobs is None else prompt_tokens * (params.prompt_logprobs + 1)
    output = 0 if params.logprobs is None else request.max_output_tokens * (params.logprobs + 1)
    return (prompt + output) * params.n


# ---- Log-probabilities in the three shapes that clients know. The long arrays are iterators: see `wire`.


def _finite(scored: Logprob) -> float:
    """JSON has no infinity, so a token that was ruled out gets the number that OpenAI gives it."""
    return max(scored.logprob, -9999.0)


def _completion_logprobs(
    tokenizer: Tokenizer,
    token_ids: list[int],
    offsets: list[int],
    of_prompt: Sequence[Logprobs | None],
    of_output: Sequence[Logprobs],
) -> Json:
    """Four parallel arrays. The prompt's first token has no log-probability, since nothing comes before it."""

    def by_text(position: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, entry in sorted(position.items(), key=lambda item: item[1].rank):
            top.setdefault(tokenizer.piece(token), _finite(entry))  # Of two that read the same, the likelier stands.
        return top

    pairs = zip(token_ids, chain(of_prompt, of_output), strict=True)
    return {
        "tokens": [tokenizer.piece(token) for token in token_ids],
        "token_logprobs": [_finite(position[token]) if position else None for token, position in pairs],
        "top_logprobs": (by_text(position) if position else None for position in chain(of_prompt, of_output)),
        "text_offset": offsets,
    }


def _chat_logprobs(
    tokenizer: Tokenizer, token_ids: list[int], positions: Iterable[Logprobs], num_top: int
) -> Iterator[Json]:
    def entry(token: int, scored: Logprob) -> Json:
        return {
            "token": tokenizer.piece(token),
            "logprob": _finite(scored),
            "bytes": list(tokenizer.piece_bytes(token)),
        }

    for token, position in zip(token_ids, positions, strict=True):
        likeliest = sorted(position.items(), key=lambda item: item[1].rank)[:num_top]
        top = [entry(other, scored) for other, scored in likeliest]
        yield entry(token, position[token]) | {"top_logprobs": top}


def _logprobs_by_id(tokenizer: Tokenizer, positions: Iterable[Logprobs | None]) -> Iterator[Json | None]:
    """vLLM's `prompt_logprobs`."""

    def entry(token: int, scored: Logprob) -> Json:
        return {"logprob": _finite(scored), "rank": scored.rank, "decoded_token": tokenizer.piece(token)}

    for position in positions:
        yield {str(token): entry(token, scored) for token, scored in position.items()} if position else None
