"""Which tokens a choice may sample next. Grammars, `allowed_token_ids` and `bad_words` all come down to one bit mask.

A set of tokens is a Python integer here, with bit n for token n, so rules combine with `&`.
"""

import operator
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any, Protocol, cast

from minidist.common.errors import InvalidArgument
from minidist.common.sampling_params import StructuredOutputsParams
from minidist.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from minidist.text.grammar.matcher import GrammarCompiler
    from minidist.text.request import Request

Trie = dict[int, "Trie | None"]  # Words as tokens. None is where one ends.


class Rule(Protocol):
    def allowed(self) -> int: ...

    def advance(self, token_id: int) -> str | None:
        """Take the token that was sampled. Returns why the choice cannot go on, if it cannot."""

    def rollback(self, num_tokens: int) -> None: ...


@dataclass
class Constraint:
    """All the rules of one choice."""

    rules: list[Rule]
    always: int  # No other token is ever allowed.
    num_bytes: int  # Of a mask.
    final: int = 0  # Tokens that a rule cannot take back.

    def masks(self, draft_tokens: Sequence[int]) -> list[bytes | None]:
        """The mask of the next token, then the mask after each draft token, as far as those are allowed."""
        allowed = [self._allowed()]
        for token_id in draft_tokens:
            if not (allowed[-1] & ~self.final) >> token_id & 1:
                break
            self.advance(token_id)
            allowed.append(self._allowed())
        for rule in self.rules if len(allowed) > 1 else ():
            rule.rollback(len(allowed) - 1)
        return [tokens.to_bytes(self.num_bytes, "little") for tokens in allowed]

    def advance(self, token_id: int) -> str | None:
        return next(filter(None, [rule.advance(token_id) for rule in self.rules]), None)

    def _allowed(self) -> int:
        return reduce(operator.and_, [rule.allowed() for rule in self.rules], self.always)


class BadWordsRule:
    """Bans a word's last token wherever the output ends in the tokens before it."""

    def __init__(self, words: Trie) -> None:
        self._words = words
        self._begun = [[words]]  # After each token, a node for each ending of the output that begins some word.

    def allowed(self) -> int:
        return ~_bits(token for node in self._begun[-1] for token, rest in node.items() if rest is None)

    def advance(self, token_id: int) -> None:
        self._begun.append([self._words, *(rest for node in self._begun[-1] if (rest := node.get(token_id)))])

    def rollback(self, num_tokens: int) -> None:
        del self._begun[-num_tokens:]


class Constraints:
    """Makes the constraints of one engine's requests."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compiler: GrammarCompiler | None = None
        self._making_compiler = threading.Lock()
        # The prompts of one call all ask for the same, and so do many calls.
        self._token_set, self._trie = lru_cache(maxsize=4)(_bits), lru_cache(maxsize=4)(self._make_trie)

    def add_lists(self, request: "Request", allowed_token_ids: list[int] | None, bad_words: list[str] | None) -> None:
        allowed = self._token_set(tuple(allowed_token_ids)) if allowed_token_ids else -1
        words = self._trie(tuple(bad_words)) if bad_words else None
        for constraint in self._of(request) if allowed_token_ids or bad_words else ():
            constraint.always &= allowed
            constraint.rules += [BadWordsRule(words)] if words else []

    def add_grammar(self, requests: list["Request"], shape: Any, now: bool = False) -> None:
        """Holds requests to `shape`, their `structured_outputs`, and to their tools. They must ask for the same, and
        they fail together. With `now` the grammar is compiled on this thread, and otherwise on the engine's."""
        if shape is not None or (requests[0].form and requests[0].form.needs_grammar):
            try:
                self._add_grammar(requests, shape, now)
            except InvalidArgument as error:
                of_tool = shape is None or str(error).startswith("The tool")
                raise InvalidArgument(str(error), "tools" if of_tool else "structured_outputs") from None

    def _add_grammar(self, requests: list["Request"], shape: StructuredOutputsParams | None, now: bool) -> None:
        from minidist.text.grammar.lark import answer_grammar  # Here, since they import llguidance.
        from minidist.text.grammar.matcher import GrammarCompiler, GrammarRule

        with self._making_compiler:
            compiler = self._compiler = self._compiler or GrammarCompiler(self._tokenizer, self._vocab_size)
        form = requests[0].form
        grammar = compiler.grammar(answer_grammar(shape.asked if shape else None, form), now)
        if form and form.tools:
            for name, definition in form.tools.input_grammars.items():
                form.input_fits[name] = compiler.grammar(answer_grammar({"grammar": definition}), now).fits
        eos = _bits(self._tokenizer.eos_ids)
        # A marker is text to the grammar. Where this request's text would leave it out, it must not count as such.
        shown = ~_bits(requests[0].hidden_ids & compiler.special_text_ids)
        for request in requests:
            request.fits = grammar.fits
            for constraint in self._of(request):
                constraint.rules.append(GrammarRule(grammar))
                constraint.always &= shown
                constraint.final = eos if grammar.can_roll_back else -1

    def _of(self, request: "Request") -> list[Constraint]:
        for seq in request.sequences:
            seq.constraint = seq.constraint or Constraint([], (1 << self._vocab_size) - 1, (self._vocab_size + 7) // 8)
        return [cast(Constraint, seq.constraint) for seq in request.sequences]

    def _make_trie(self, words: tuple[str, ...]) -> Trie:
        """A word has other tokens after a space than at the start of a line, and both are banned."""
        spellings = {spelling for word in words for spelling in (word, word.lstrip(" "), " " + word.lstrip(" "))}
        tokenized = [self._tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings]
        root: Trie = {}
        for *before, last in sorted(filter(None, tokenized), key=len, reverse=True):  # A shorter word overrules.
            node: Any = root
            for token in before:
                node = node.setdefault(token, {})
            node[last] = None
        return root


def _bits(token_ids: Iterable[int]) -> int:
    token_ids = list(token_ids)
    packed = bytearray(max(token_ids, default=0) // 8 + 1)
    for token in token_ids:
        packed[token // 8] |= 1 << token % 8
    return int.from_bytes(packed, "little")
