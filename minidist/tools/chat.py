"""Talk to a model in the terminal."""

import argparse
import sys
import time

from minidist.common.errors import InvalidArgument, PromptTooLong
from minidist.common.flags import add_declared, add_engine_flags, add_model_argument, given, text
from minidist.common.options import EngineOptions
from minidist.common.plugins import load_plugins
from minidist.common.sampling_params import SamplingParams, with_defaults
from minidist.common.validation import Json, declared
from minidist.llm import LLM
from minidist.model.resolve import resolve
from minidist.platform.logs import flush
from minidist.platform.terminal import read_line, set_up_input, show, show_answer
from minidist.text.request import Request
from minidist.text.tokenizer import Tokenizer

# A chat shows one answer's text and fits its own history. The other two flags are added elsewhere.
LEFT_OUT = {"n", "logprobs", "prompt_logprobs", "truncate_prompt_tokens", "max_tokens", "seed"}
ANSWER_SHARE = 1 / 4  # Of the context. The history gives way before an answer has less room than this.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_argument(parser)
    add("--system-prompt", "--system", type=text, metavar="TEXT", help="A system message, which always stays.")
    add("--max-tokens", type=int, metavar="N", help="Most tokens in an answer. Default: up to the context's end.")
    add_declared(parser, SamplingParams, "sampling options", declared(SamplingParams).keys() - LEFT_OUT)
    add_engine_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    options, sampling = given(arguments, EngineOptions), given(arguments, SamplingParams)
    SamplingParams(**sampling)  # Like a missing template, a bad flag is refused before the weights are fetched.
    _check_template(arguments.model, EngineOptions(**options))
    with LLM(arguments.model, **options) as llm:
        session = Session(llm, with_defaults(llm.sampling_defaults, sampling), arguments.system_prompt)
        llm.prepare([0], session.params)  # A bad schema would fail every turn.
        flush()
        set_up_input()
        return _at_a_terminal(session) if sys.stdin.isatty() else _from_a_pipe(session)


def _check_template(model: str, options: EngineOptions) -> None:
    load_plugins(options)
    tokenizer = Tokenizer(resolve(model, options), options)
    if options.chat_template is None and not getattr(tokenizer.hf, "chat_template", None):
        advice = "To have it continue a text, use `minidist run` with --prompt. Or give --chat-template."
        raise InvalidArgument(f"{model} has no chat template, so it cannot hold a conversation. {advice}")


def _at_a_terminal(session: "Session") -> int:
    _note("Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            session.answer(read_line())
        except KeyboardInterrupt:
            _note("\nCtrl-D leaves.")
        except EOFError:
            show("\n", sys.stderr)
            return 0


def _from_a_pipe(session: "Session") -> int:
    """Nobody can press Ctrl-D here, so a Ctrl-C that follows a stopped answer leaves."""
    while session.stopped_in_a_row < 2:
        try:
            session.answer(read_line())
        except EOFError:
            return int(session.has_failed)
    raise KeyboardInterrupt


class Session:
    """Each turn sends the whole history again. The prefix cache makes that cheap."""

    def __init__(self, llm: LLM, params: SamplingParams, system: str | None) -> None:
        self.params, self.has_failed, self.stopped_in_a_row = params, False, 0
        self._llm = llm
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[Json] = []  # A question, its answer, and so on.

    def answer(self, line: str) -> None:
        if not line.strip():
            return
        question = {"role": "user", "content": line}
        try:
            request = self._fitted(question)
        except InvalidArgument as error:
            self._fail(str(error))
            return
        began = time.perf_counter()
        try:
            show_answer(request.stream(self._llm))
            self.stopped_in_a_row = 0
        except KeyboardInterrupt:
            self.stopped_in_a_row += 1
        (choice,) = request.output.outputs
        if choice.error:
            self._fail(choice.error)
            return
        if choice.text:
            self._history += [question, {"role": "assistant", "content": choice.text}]
        _note(_figures(request, time.perf_counter() - began))

    def _fitted(self, question: Json) -> Request:
        """The request with the most history that leaves room for an answer. If none fits, the history stays."""
        room = min(self.params.max_tokens or sys.maxsize, self._llm.max_model_len * ANSWER_SHARE)
        for start in range(0, len(self._history) + 1, 2):
            kept = self._history[start:]
            try:
                request: Request = self._llm.prepare_chat([*self._system, *kept, question], self.params)
            except PromptTooLong:
                if not kept:
                    raise
            else:
                if request.max_output_tokens >= room:
                    break
        if start:
            turns = "turn was" if start == 2 else f"{start // 2} turns were"
            _note(f"The oldest {turns} dropped, to fit the context of {self._llm.max_model_len:,} tokens.")
        self._history = kept
        return request

    def _fail(self, reason: str) -> None:
        self.has_failed = True
        show(f"This turn was left out: {reason}\n", sys.stderr)


def _figures(request: Request, seconds: float) -> str:
    output, (choice,) = request.output, request.output.outputs
    count = len(choice.token_ids)
    limit = "--max-tokens" if count == request.params.max_tokens else "the end of the context"
    ending = {"stop": "", "length": f", cut short by {limit}"}.get(str(choice.finish_reason), ", stopped")
    cached = f"{output.num_cached_tokens:,} of {len(output.prompt_token_ids):,} prompt tokens came from the cache"
    return f"{count:,} tokens at {count / seconds:,.1f} tokens/s{ending}; {cached}."


def _note(line: str) -> None:
    show(line + "\n", sys.stderr, dim=True)
