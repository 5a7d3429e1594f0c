"""Writes one choice of a request, a token at a time.

A token becomes text, the text goes through the search for stop strings, and then through the parser of reasoning and
tool calls. Each of the three may hold text back, and the last two may end the choice. A stream is cut from the whole
answer as that grows, so its deltas always add up to the whole.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from minidist.common.outputs import CompletionOutput, Delta, FinishReason, Logprob, Logprobs, RequestOutput
from minidist.common.sampling_params import SamplingParams
from minidist.text.chat.reply import ReplyFormat, ReplyParser
from minidist.text.detokenizer import Detokenizer, StopStrings


class ChoiceWriter:
    def __init__(self, index: int, params: SamplingParams, detokenizer: Detokenizer, form: ReplyFormat | None) -> None:
        self.choice = choice = CompletionOutput(index)
        self._params, self._detokenizer, self._tokenizer = params, detokenizer, detokenizer.tokenizer
        self._parser = ReplyParser(form, choice) if form else None
        self._stops = None
        if params.stop:
            names = frozenset(self._tokenizer.special_names.values())
            self._stops = StopStrings(params.stop, names, params.include_stop_str_in_output)
        if params.logprobs is not None:
            choice.logprobs, choice.cumulative_logprob = PackedLogprobs(self._tokenizer.piece), 0.0
            choice.text_offsets = None if form else []  # A parsed answer is no longer one text.
        self._num_decoded = 0  # Characters, with those that are held back.
        self._streamed = 0, 0, 0, 0  # How much of the tokens, the text, the reasoning and the calls.

    def add(self, token_id: int, logprobs: bytes | None, is_stop_token: bool) -> bool:
        """Returns whether the choice must end here."""
        choice, params = self.choice, self._params
        text = "" if is_stop_token and not params.include_stop_str_in_output else self._detokenizer.add(token_id)
        choice.token_ids.append(token_id)
        if is_stop_token and token_id in (params.stop_token_ids or ()):
            choice.stop_reason = token_id
        if logprobs is not None and isinstance(choice.logprobs, PackedLogprobs):
            choice.logprobs.positions.append(logprobs)
            choice.cumulative_logprob += struct.unpack_from("iif", logprobs)[2]
        if choice.text_offsets is not None:
            choice.text_offsets.append(self._num_decoded)
            self._num_decoded += len(text)
        if self._stops:
            hidden_name = self._tokenizer.special_names[token_id] if token_id in self._detokenizer.hidden else ""
            text = self._stops.add(text, hidden_name, may_stop=len(choice.token_ids) > params.min_tokens)
            choice.stop_reason = self._stops.found or choice.stop_reason
        self._write(text)
        return choice.stop_reason is not None or (self._parser is not None and self._parser.complete)

    def finish(self, reason: FinishReason | None, error: str | None, fits: Callable[[str], bool] | None) -> None:
        """`fits` says whether a text has the shape that the request asked for, if it asked for one."""
        choice = self.choice
        if self._stops:
            self._write(self._stops.flush())
        if self._parser:
            self._parser.parse(is_final=True)
            error = error or self._parser.error
        if choice.text_offsets:  # The tokens of a stop string that was cut off begin where the text ends.
            choice.text_offsets = [min(offset, len(choice.text)) for offset in choice.text_offsets]
        # "stop" promises the shape. Where the caller's own stop has cut into it, the output is only a beginning.
        if fits and choice.stop_reason is not None and not fits(self._parser.whole if self._parser else choice.text):
            reason = "length"
        if reason == "stop" and self._parser and self._parser.lacks_required_call:
            error = error or "The model's call could not be read, as when it holds a number too large for a float."
        choice.finish_reason, choice.error = "error" if error else reason, error

    def delta(self) -> Delta:
        """What is new since the last call."""
        choice, (tokens, text, reasoning, calls) = self.choice, self._streamed
        # A token whose text is held back waits with it: if a stop string cuts that text, its offset moves.
        offsets = choice.text_offsets
        end = len(choice.token_ids) if offsets is None else bisect_right(offsets, len(choice.text))
        self._streamed = end, len(choice.text), len(choice.reasoning or ""), len(choice.tool_calls)
        delta = Delta(**vars(choice))
        delta.text, delta.reasoning = choice.text[text:], (choice.reasoning or "")[reasoning:] or None
        delta.token_ids, delta.tool_calls = choice.token_ids[tokens:end], choice.tool_calls[calls:]
        delta.logprobs = None if choice.logprobs is None else choice.logprobs[tokens:end]
        delta.text_offsets = None if offsets is None else offsets[tokens:end]
        return delta

    def _write(self, text: str) -> None:
        if self._parser:
            self._parser.add(text)
        else:
            self.choice.text += text


# ---- Log-probabilities stay packed until they are read: as Python objects, a large answer's would take gigabytes.
#
# A position is the rank of the token that stands there, then (id, log-probability) for that token and for each of the
# likeliest, all as 32-bit numbers.


class PackedLogprobs(Sequence[Any]):
    """Reads as a list with a `Logprobs` for each position, or None where the position has none."""

    def __init__(self, piece: Callable[[int], str], positions: Sequence[bytes | None] = ()) -> None:
        self._piece = piece
        self.positions = list(positions)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return PackedLogprobs(self._piece, self.positions[index])
        packed = self.positions[index]
        return packed and self._unpack(packed)

    def _unpack(self, packed: bytes) -> Logprobs:
        (rank,) = struct.unpack_from("i", packed)
        (token_id, logprob), *likeliest = struct.iter_unpack("if", packed[4:])
        top = {token: Logprob(value, place, self._piece(token)) for place, (token, value) in enumerate(likeliest, 1)}
        return {token_id: Logprob(logprob, rank, self._piece(token_id))} | top


def unpack(output: RequestOutput | CompletionOutput) -> None:
    """Turn an output's log-probabilities into plain lists, for a caller of the public API."""
    if isinstance(output, RequestOutput) and output.prompt_logprobs is not None:
        output.prompt_logprobs = list(output.prompt_logprobs)
    for choice in output.outputs if isinstance(output, RequestOutput) else [output]:
        if choice.logprobs is not None:
            choice.logprobs = list(choice.logprobs)
