"""A request in progress, and the one handle on it. The engine's thread writes to it, and the caller's thread reads."""

import threading
from collections.abc import Callable, Generator
from typing import Any, cast

import numpy as np

from minidist.common.errors import EngineError
from minidist.common.outputs import Delta, RequestOutput
from minidist.common.sampling_params import SamplingParams
from minidist.common.sequence import Sequence
from minidist.text.chat.reply import ReplyFormat
from minidist.text.choice import ChoiceWriter, PackedLogprobs, unpack
from minidist.text.detokenizer import Detokenizer, ending
from minidist.text.grammar.constraints import Constraint
from minidist.text.tokenizer import Tokenizer

INTERRUPT_SECONDS = 0.25  # On Windows, Ctrl-C is noticed only between waits.


class Request:
    def __init__(
        self, output: RequestOutput, params: SamplingParams, tokenizer: Tokenizer, form: ReplyFormat | None
    ) -> None:
        self.output, self.params, self.form, self._tokenizer = output, params, form, tokenizer
        self.sequences: list[Sequence] = []  # One for each choice. Admission adds them.
        self.on_update: Callable[[Request], object] | None = None  # `LLM.submit` sets it.
        self.fits: Callable[[str], bool] | None = None  # Set along with a grammar.
        self.layers: dict[int, int] = {}  # Each of `hidden_states` as it was asked for, to its number from 0.

        self.hidden_ids = hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if form:
            markers = form.markers
            self.hidden_ids = hidden = frozenset(i for i in hidden if tokenizer.special_names[i] not in markers)
        before = ending(output.prompt_token_ids, hidden)
        self._writers = [ChoiceWriter(i, params, Detokenizer(tokenizer, hidden, before), form) for i in range(params.n)]
        output.outputs = [writer.choice for writer in self._writers]

        self._lock = threading.Lock()
        self._done = threading.Event()
        self._failure: EngineError | None = None
        self._unread: set[int] = set()

    # ---- The engine's side

    def on_token(self, seq: Sequence, token_id: int, logprobs: bytes | None) -> bool:
        """Returns whether the choice must end here."""
        if isinstance(seq.constraint, Constraint):
            seq.error = seq.constraint.advance(token_id)
        with self._lock:
            self._note(seq)
            stopped = self._writers[seq.index].add(token_id, logprobs, token_id in seq.stop_ids)
        self._tell()
        return stopped or seq.error is not None

    def on_finish(self, seq: Sequence) -> None:
        seq.constraint = None  # A grammar's matcher can be large.
        with self._lock:
            self._note(seq)
            if seq.readout and self.params.hidden_states:
                arrays = {
                    layer: np.stack([np.frombuffer(row, np.float32) for row in rows])
                    for layer, rows in seq.readout.hidden_states.items()
                }
                as_asked = {asked: arrays[layer] for asked, layer in self.layers.items() if layer in arrays}
                self.output.outputs[seq.index].hidden_states, seq.readout.hidden_states = as_asked, {}
            self._writers[seq.index].finish(seq.finish_reason, seq.error, self.fits)
            if all(choice.finish_reason for choice in self.output.outputs):
                self.output.finished, self.fits = True, None
                self._done.set()
        self._tell()

    def on_failure(self, error: EngineError) -> None:
        if not self.done:
            self._failure = error
            self._done.set()
            self._tell()

    def _note(self, seq: Sequence) -> None:
        """This choice has news. The first choice's first news is also that of the prompt."""
        self._unread.add(seq.index)
        if seq.index == 0 and not self.output.outputs[0].token_ids:
            self.output.num_cached_tokens = seq.num_cached_tokens or 0
            if seq.readout and self.params.prompt_logprobs is not None:
                scores = [None, *seq.readout.prompt_logprobs]
                self.output.prompt_logprobs = PackedLogprobs(self._tokenizer.piece, scores)

    def _tell(self) -> None:
        if self.on_update:
            self.on_update(self)

    # ---- The caller's side

    @property
    def done(self) -> bool:
        return self._done.is_set()

    @property
    def embedding(self) -> list[float]:
        readout = self.sequences[0].readout
        return (readout and readout.embedding) or []

    @property
    def max_output_tokens(self) -> int:
        return self.sequences[0].max_len - self.sequences[0].num_prompt_tokens

    def wait(self, timeout: float | None = None) -> bool:
        return self._done.wait(timeout)

    def result(self) -> RequestOutput:
        while not self.wait(INTERRUPT_SECONDS):
            pass
        if self._failure:
            raise EngineError(str(self._failure))
        return self.output

    def poll(self) -> list[Delta]:
        """What is new. Each choice gives one delta however far behind the reader is, so a slow one costs no memory."""
        with self._lock:
            # The first choice scores the prompt, and a reader may want those scores before any choice's text.
            if self.params.prompt_logprobs is not None and self.output.prompt_logprobs is None:
                return []
            unread, self._unread = sorted(self._unread), set()
            return [self._writers[index].delta() for index in unread]

    def stream(self, llm: Any) -> Generator[Delta, None, None]:
        """Submits it to an `LLM` now. Closing the iterator aborts it."""
        deltas = self._deltas(llm)
        next(deltas)  # Enter the generator, or closing it unread would skip its clean-up.
        return cast(Generator[Delta, None, None], deltas)

    def _deltas(self, llm: Any) -> Generator[Delta | None, None, None]:
        changed, done = threading.Event(), False
        llm.submit([self], lambda _: changed.set())
        try:
            yield None
            while not done:
                llm.health()  # Raises in a forked process, where nothing would ever come.
                changed.wait(INTERRUPT_SECONDS)
                changed.clear()
                done = self.done
                for delta in self.poll():
                    unpack(delta)
                    yield delta
            self.result()  # Raises if the engine has failed.
        finally:
            llm.abort([self])
