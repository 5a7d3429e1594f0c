"""The public API: text in, text out."""

import copy
import os
import queue
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, Self, cast

from minidist.common import vllm_names
from minidist.common.errors import EngineError
from minidist.common.options import DEFAULT_MODEL, EngineOptions
from minidist.common.outputs import Delta, RequestOutput, Stats
from minidist.common.plugins import load_plugins
from minidist.common.sampling_params import SamplingParams
from minidist.common.validation import check_names, refuse
from minidist.engine.engine import Health
from minidist.engine.startup import start_engine
from minidist.engine.weight_updates import WeightUpdates
from minidist.model.resolve import resolve
from minidist.platform.logs import Progress, show_logs
from minidist.text.admission import Admission, Messages, Prompt, is_conversation, listed, listed_conversations
from minidist.text.chat import Chat
from minidist.text.choice import unpack
from minidist.text.request import Request
from minidist.text.tokenizer import Tokenizer, read_sampling_defaults
from minidist.trace.recorder import Recorder

Prompts = Prompt | Sequence[Prompt]
Conversations = Messages | Sequence[Messages]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded and ready. The keywords are the fields of `EngineOptions`. Safe to share between threads."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self.model, self.options = os.fspath(model), EngineOptions(**options)
        show_logs()
        load_plugins(self.options)
        resolved = resolve(self.model, self.options)
        self.tokenizer = tokenizer = Tokenizer(resolved, self.options)
        self._callers_tokenizer = cache(lambda: copy.deepcopy(tokenizer.require()))
        self.sampling_defaults = read_sampling_defaults(resolved, self.options)
        chat = Chat(self.tokenizer, self.options)
        recorder = Recorder(self.options, self.tokenizer) if self.options.trace else None

        self._engine, limit = start_engine(resolved, self.options)
        weakref.finalize(self, self._engine.close)  # Also runs at exit.
        self._weight_updates = WeightUpdates(self._engine, resolved.config)
        self.max_model_len, self.vocab_size = limit.tokens, resolved.spec.vocab_size
        self.observers, self.ranks = self._engine.observers, self._engine.ranks
        if recorder:
            recorder.schedulers = self._engine.router.schedulers
            self.observers.add(recorder)
        self._admission = Admission(self.tokenizer, self.options, resolved.spec, limit)
        # `prepare` checks a prompt and makes it a `Request`, which `submit` then gives to the engine.
        self.prepare, self.check_ids = self._admission.prepare, self._admission.check_ids
        self.add_grammar = self._admission.constraints.add_grammar
        self.prepare_chat, self.render_chat = partial(chat.prepare, self.prepare), chat.render

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, use_tqdm: bool = True, **more: Any
    ) -> list[RequestOutput]:
        """Complete one prompt or a list of them. A prompt is text or token ids. Results are in input order."""
        if more:
            check_names(vllm_names.call_options(more), (), "argument")
        pairs = self._pair(listed(prompts), sampling_params)
        return self._run([self.prepare(prompt, params) for prompt, params in pairs], use_tqdm)

    def chat(
        self, messages: Conversations, sampling_params: Params = None, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them. The keywords, such as `tools`, are those of `Conversation`."""
        pairs = self._pair(listed_conversations(messages), sampling_params)
        return self._run([self.prepare_chat(turns, params, **options) for turns, params in pairs], use_tqdm)

    def stream(
        self, prompt: Prompt | Messages, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Generator[Delta, None, None]:
        """Start a request now, and yield its output as it comes. Closing the iterator aborts the request."""
        params = sampling_params or self.get_default_sampling_params()
        if is_conversation(prompt):
            return self.prepare_chat(prompt, params, **options).stream(self)
        check_names(vllm_names.call_options(options), (), "argument for a plain prompt")
        return self.prepare(cast(Prompt, prompt), params).stream(self)

    def embed(self, prompts: Prompts, use_tqdm: bool = False, **more: Any) -> list[list[float]]:
        """For each prompt, the final hidden state of its last token, scaled to unit length.

        A chat model was not trained to make these comparable, so for search use a model that was made for embeddings.
        """
        check_names(vllm_names.call_options(more), (), "argument")
        requests = [self.prepare(prompt, SamplingParams(max_tokens=0), embed=True) for prompt in listed(prompts)]
        for result in self._run(requests, use_tqdm):
            if result.outputs[0].error:
                raise EngineError(result.outputs[0].error)
        return [request.embedding for request in requests]

    def get_tokenizer(self) -> Any:
        """A copy of the engine's, since a call with `truncation=True` changes a tokenizer for good."""
        return self._callers_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        """Later requests reuse nothing that earlier ones computed."""
        self._admission.cache_epoch += 1
        return True

    def update_weights(self, weights: Any) -> None:
        """Take a checkpoint's folder, or names and tensors such as `model.state_dict()`. Other tensors stay.

        Requests that were submitted before it end on the old weights, and later ones get only the new.
        """
        self._weight_updates.apply(weights)

    def stats(self) -> Stats:
        return self._engine.stats()

    def close(self) -> None:
        """End the workers and free the model. Calls that are still waiting raise `EngineError`."""
        self._engine.close()
        self._weight_updates.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # ---- Internal from here on. The server, the batch runner and bench come in by `prepare` and `submit`, as we do.

    def submit(self, requests: Sequence[Request], on_update: Callable[[Request], object] | None = None) -> None:
        """`on_update` runs on the engine's thread whenever a request has news, and so must be quick."""
        for request in requests:
            request.on_update = on_update
        self._engine.submit(list(requests))

    def abort(self, requests: Sequence[Request], wait: bool = True) -> None:
        if unfinished := [request for request in requests if not request.done]:
            self._engine.abort(list(unfinished), wait)

    def health(self) -> Health:
        return self._engine.health()

    def _pair(self, prompts: list[Any], params: Any) -> Iterable[tuple[Any, Any]]:
        if not isinstance(params, list | tuple):
            params = [self.get_default_sampling_params() if params is None else params] * len(prompts)
        if len(params) != len(prompts):
            raise refuse(
                "sampling_params", f"one SamplingParams, or one for each of the {len(prompts)} prompts", params
            )
        return zip(prompts, params, strict=True)

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        finished: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self.submit(requests, (lambda request: finished.put(request) if request.done else None) if use_tqdm else None)
        counters = self._engine.router.counters
        try:
            if use_tqdm:
                with closing(Progress(lambda: counters.generated_tokens, len(requests))) as progress:
                    while progress.done < len(requests):
                        progress.advance(len(progress.take(finished)))
            results = [request.result() for request in requests]
        finally:  # On Ctrl-C, too.
            self.abort(requests)
        for result in results:
            if result.prompt_logprobs is not None or result.outputs[0].logprobs is not None:
                unpack(result)
        return results
