"""Turns a caller's prompt into a request, or refuses it. Whatever gets past here can finish."""

import hashlib
import itertools
import logging
import math
import secrets
from array import array
from collections import abc
from collections.abc import Mapping
from functools import partial
from typing import Any

from minidist.common.errors import InvalidArgument, PromptTooLong
from minidist.common.options import EngineOptions, format_size
from minidist.common.outputs import RequestOutput
from minidist.common.plugins import LAYER_HOOKS, LOGITS_PROCESSORS
from minidist.common.readout import readout_for
from minidist.common.sampling_params import SamplingParams
from minidist.common.sequence import Sequence
from minidist.common.spec import ModelSpec
from minidist.common.validation import builtin, check_names, refuse
from minidist.engine.startup import ContextLimit
from minidist.text.chat.reply import ReplyFormat
from minidist.text.grammar.constraints import Constraints
from minidist.text.request import Request
from minidist.text.tokenizer import Tokenizer

Prompt = str | abc.Sequence[int] | Mapping[str, Any]
Messages = abc.Sequence[Mapping[str, Any]]
MAX_HIDDEN_STATE_BYTES = 2**31  # Of one request.
NO_HEAD = "This checkpoint has no output head, so it can only embed. To generate, use its causal language model's."
EMBEDDING_ADVICE = (
    "A model that was trained to chat or to continue text makes poor embeddings. For search, load one that was trained "
    "to embed from its last token, or use sentence-transformers."
)
log = logging.getLogger(__name__)


class Admission:
    def __init__(self, tokenizer: Tokenizer, options: EngineOptions, spec: ModelSpec, limit: ContextLimit) -> None:
        self._tokenizer, self._options, self._spec = tokenizer, options, spec
        self._context, self._limit_reason = limit
        self.constraints = Constraints(tokenizer, spec.vocab_size)
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._ids = itertools.count()
        self._should_advise = spec.has_head and not tokenizer.is_for_embedding
        self.cache_epoch = 0  # It goes into every block's key, so after it is raised no older block is found.

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        embed: bool = False,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        form: ReplyFormat | None = None,
        with_grammar: bool = True,
    ) -> Request:
        """A grammar can take seconds to compile. Without `with_grammar`, the caller calls `add_grammar` itself."""
        if not isinstance(params, SamplingParams):
            raise refuse("sampling_params", "a SamplingParams", params)
        params = params.clone()
        self._check_params(params, embed)
        if not isinstance(prompt, str):
            prompt, cache_salt = unwrap(prompt, cache_salt)
        text, ids = self._tokens(prompt, params, add_special_tokens)

        request_id = next(self._ids)
        request = Request(RequestOutput(str(request_id), text, list(ids), []), params, self._tokenizer, form)
        request.layers = self._layers(params)
        params.hidden_states = sorted(set(request.layers.values())) or None
        self._add_sequences(request, ids, embed, cache_salt)
        self.constraints.add_lists(request, params.allowed_token_ids, params.bad_words)
        if with_grammar:
            self.constraints.add_grammar([request], params.structured_outputs)
        params.structured_outputs = params.allowed_token_ids = params.bad_words = None  # Workers get only the masks.
        return request

    def check_ids(self, name: str, token_ids: abc.Iterable[Any]) -> None:
        for token in token_ids:
            if isinstance(token, bool) or not hasattr(token, "__index__") or not 0 <= token < self._spec.vocab_size:
                raise refuse(name, f"made of token ids from 0 to {self._spec.vocab_size - 1:,}", token)

    def _check_params(self, params: SamplingParams, embed: bool) -> None:
        if not embed and not self._spec.has_head:
            raise InvalidArgument(NO_HEAD, "model")
        if embed and self._spec.embedding_refusal:
            raise InvalidArgument(f"{self._spec.embedding_refusal} Embed with sentence-transformers itself.", "model")
        if embed and self._should_advise:
            self._should_advise = False
            log.info(EMBEDDING_ADVICE)
        self.check_ids("logit_bias", params.logit_bias or ())
        self.check_ids("allowed_token_ids", [max(params.allowed_token_ids or [0])])
        self.check_ids("stop_token_ids", params.stop_token_ids or ())
        check_names(params.logits_processors or (), LOGITS_PROCESSORS, "logits processor")
        check_names(params.layer_hooks or (), LAYER_HOOKS, "layer hook")
        if params.stop:
            self._tokenizer.require()

    def _layers(self, params: SamplingParams) -> dict[int, int]:
        """Each of `hidden_states`, to its number from 0."""
        count = self._spec.traced.num_hookable if self._spec.traced else self._spec.num_layers
        if not count and (params.layer_hooks or params.hidden_states):
            raise InvalidArgument("This model's layers give no plain hidden states, to return or to hook.", "model")
        if not all(-count <= layer < count for layer in params.hidden_states or ()):
            wanted = f"layers from 0 to {count - 1}, or from -1 to {-count} to count from the end"
            raise refuse("hidden_states", wanted, params.hidden_states)
        return {layer: layer % count for layer in params.hidden_states or ()}

    def _tokens(self, prompt: Any, params: SamplingParams, add_special: bool) -> "tuple[str | None, array[int]]":
        """The prompt's text, if it came as text and is whole, and its tokens."""
        text = prompt if isinstance(prompt, str) else None
        limit = math.inf if params.truncate_prompt_tokens else 2 * self._context  # Past that, nobody needs the count.
        ids = self._tokenizer.encode(text, add_special, limit) if text else prompt
        if (keep := params.truncate_prompt_tokens) == -1:  # As many as leave room for the output.
            keep = self._context - (
                1 if params.max_tokens is None or params.max_tokens >= self._context else params.max_tokens
            )
        if keep and len(ids) > keep:
            text, ids = None, ids[-keep:]
        if not ids:
            raise InvalidArgument("The prompt is empty. Give at least one token.", "prompt")
        if len(ids) + (params.max_tokens != 0) > self._context:
            size = f"at least {len(ids):,} tokens" if text and len(ids) > limit else f"{len(ids):,} tokens"
            size += " and needs room for one more" if len(ids) == self._context else ""
            most = f"This model's maximum context length is {self._context} tokens."  # Frameworks look for these words.
            raise PromptTooLong(f"The prompt has {size}, but {self._limit_reason}. {most}", "prompt")
        self.check_ids("prompt", ids)
        return text, array("i", ids)

    def _add_sequences(self, request: Request, ids: "array[int]", embed: bool, cache_salt: str | None) -> None:
        params, request_id = request.params, request.output.request_id
        seed = (self._seed, int(request_id)) if params.seed is None else params.seed
        eos_ids = () if params.ignore_eos else self._tokenizer.eos_ids
        stop_ids = tuple({*eos_ids, *(params.stop_token_ids or ())})
        max_len = self._context if params.max_tokens is None else min(len(ids) + params.max_tokens, self._context)
        size = params.n * len(params.hidden_states or ()) * max_len * self._spec.hidden_size * 4
        if size > MAX_HIDDEN_STATE_BYTES:
            sizes = f"{format_size(size)}, and the limit is {format_size(MAX_HIDDEN_STATE_BYTES)}"
            raise InvalidArgument(f"hidden_states could take {sizes}. Ask for fewer layers or tokens.", "hidden_states")
        # A hook changes the keys and values, so its request shares none. A request's own choices always do.
        shares = self._options.enable_prefix_caching and not params.layer_hooks
        salt = _digest((self.cache_epoch, cache_salt) if shares else request_id, 32)
        choice = partial(Sequence, request, request_id, ids, params, max_len, stop_ids=stop_ids, salt=salt, keys=[])
        for index in range(params.n):  # Each samples from a stream of its own.
            own_seed = int.from_bytes(_digest((seed, index), 8))
            request.sequences.append(choice(index, seed=own_seed, readout=readout_for(params, ids, index, embed)))
        request.output.events = request.sequences[0].events


def _digest(value: object, size: int) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=size).digest()


# ---- The forms in which callers give prompts, other than one string


def listed(prompts: Any) -> list[Any]:
    """A list of prompts. A string, a mapping or a flat list of token ids is one prompt."""
    prompts = builtin(prompts)
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if not isinstance(prompts, abc.Sequence) or isinstance(prompts, bytes):
        raise refuse("prompts", "a string, or a list of strings or of token-id lists", prompts)
    return [prompts] if prompts and isinstance(builtin(prompts[0]), int) else list(prompts)


def listed_conversations(messages: Any) -> list[Any]:
    messages = builtin(messages)
    several = isinstance(messages, list | tuple) and all(isinstance(builtin(item), list | tuple) for item in messages)
    return [builtin(item) for item in messages] if several and messages else [messages]


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def unwrap(prompt: Any, cache_salt: str | None) -> tuple[str | abc.Sequence[int], str | None]:
    """A prompt as text or as token ids, and the cache salt that goes with it."""
    if isinstance(prompt, Mapping):
        given = {str(name): value for name, value in prompt.items() if value is not None}
        check_names(given, ("prompt", "prompt_token_ids", "cache_salt"), "field of a prompt")
        cache_salt = given.get("cache_salt", cache_salt)
        if not isinstance(cache_salt, str | None):
            raise refuse("cache_salt", "a string", cache_salt)
        prompt = given.get("prompt_token_ids", given.get("prompt"))
    prompt = builtin(prompt)
    if not isinstance(prompt, str | list | tuple | range | array):
        raise refuse("prompt", "a string or a list of token ids", prompt)
    return prompt, cache_salt
