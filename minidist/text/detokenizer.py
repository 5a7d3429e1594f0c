"""Tokens to text, one at a time, such that text once released is never taken back.

A token's text depends on its neighbours: it may hold part of a character, or a space that is dropped at the start
of a text. So we decode a short window with and without the new tokens, and take the difference.
"""

from collections.abc import Callable, Sequence

CONTEXT = 6  # Tokens before the new ones. A character spans at most four.
UNFINISHED = "\ufffd"


class Detokenizer:
    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self._decode = decode
        self._stops = stops
        self._held = ""  # Text that may yet turn out to be the start of a stop string.
        # The window must not begin inside a character: some decoders would then spoil every byte that follows.
        tails = [list(prompt[-count:]) for count in range(CONTEXT, CONTEXT + 4)]
        self._restart(next((tail for tail in tails if not decode(tail).startswith(UNFINISHED)), tails[0]))

    def add(self, token_id: int, may_stop: bool = True) -> str:
        """The text that this token releases. At a stop string, that is the text before it, and `stopped` is set."""
        self._window.append(token_id)
        self._num_pending += 1
        text = self._decode(self._window)
        # Wait for the rest of a character; but a run of bytes that never makes one must not grow the window for ever.
        if text.endswith(UNFINISHED) and self._num_pending < 8 * CONTEXT:
            return ""
        new = self._new_part(text)
        self._restart(self._window[-self._num_pending :] if new else self._window[: self._num_context])
        return self._release(new, may_stop) if self._stops else new

    def flush(self, may_stop: bool = True) -> str:
        """Whatever is still held back, once the sequence has ended. A character that was cut short is dropped."""
        if self.stopped:
            return ""
        new = self._new_part(self._decode(self._window)).rstrip(UNFINISHED)
        return self._release(new, may_stop) + self._held

    def _restart(self, context: list[int]) -> None:
        self._window, self._num_context, self._num_pending = context, len(context), 0
        self._before = self._decode(context)

    def _new_part(self, text: str) -> str:
        if text.startswith(self._before):
            return text[len(self._before) :]
        # The new bytes changed the context: they ended a character that the prompt began, or spoiled a run of bytes.
        whole = self._before.rstrip(UNFINISHED)
        return text[len(whole) :] if text.startswith(whole) else self._decode(self._window[self._num_context :])

    def _release(self, new: str, may_stop: bool) -> str:
        text, old = self._held + new, len(self._held)
        starts = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops] if may_stop else []
        if any(start >= 0 for start in starts):
            self.stopped, self._held = True, ""
            return text[: min(start for start in starts if start >= 0)]
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
