"""Structured output: llguidance follows a grammar through the output, and says which tokens may come next.

The matcher lives in the driver, and only its mask goes to the worker that samples. So swap, a KV transfer and a
worker's death need not know of it.

Copies of a matcher share its lexer, and when one of them overworks that, all of them fail. So each request compiles its
own, and only its choices share it.
"""

import re
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

from minidist.common.errors import InvalidArgument
from minidist.text.chat.formats import MARKERS
from minidist.text.grammar import trial
from minidist.text.grammar.lark import Source, schema_grammar
from minidist.text.grammar.schema import NESTING, Schema
from minidist.text.tokenizer import Tokenizer

SMALL = 2**13  # Characters. A grammar this short cannot nest deeply enough to need a trial.
TOO_LARGE = "it is nested too deeply, or too large, to compile. Simplify it"
REWORDED = {  # Where llguidance's errors speak of its insides, or advise options that would loosen the schema.
    r"\. Enable 'coerce_one_of'.*": " here. Use anyOf",
    r"Resource (.*) is not present in a registry.*": r"$ref \1 is outside it, and is never fetched",
    "NoExtensionBias": "no text can satisfy it",
    "<non-verbose/>": "",
}


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        hf = tokenizer.require()
        if not hf.is_fast or not tokenizer.eos_ids:
            raise InvalidArgument("A grammar needs a tokenizer.json, and an end-of-sequence token to end with.")
        size, eos_ids = max(vocab_size, len(hf)), sorted(tokenizer.eos_ids)
        try:
            theirs = LLTokenizer(hf.backend_tokenizer.to_str(), size, eos_ids, slices=[])
        except ValueError as error:
            raise InvalidArgument(f"A grammar cannot be followed with this tokenizer: {error}") from None
        # llguidance takes every added token in angle brackets for special. To a grammar, text is what an output shows.
        hidden = {i for i, name in tokenizer.special_names.items() if name not in MARKERS} | tokenizer.eos_ids
        text = set(hf.added_tokens_decoder) - hidden
        tokens = [tokenizer.piece_bytes(i) if i in text else theirs.decode_bytes([i]) for i in range(size)]
        special = [i for i in range(size) if theirs.is_special_token(i) and i not in text]
        self.special_text_ids = text & tokenizer.special_ids
        self._bytes = trial.Vocabulary(tokens, special, eos_ids)
        self.vocabulary = self._bytes.indexed()
        self._survives = lru_cache(maxsize=32)(lambda text: len(text) <= SMALL or trial.survives(self._bytes, text))
        self._problem = lru_cache(maxsize=32)(lambda text: self._compile(text)[1])

    def grammar(self, source: Source, now: bool) -> "Grammar":
        """Refuses a bad one. Unless `now`, a good one is compiled when its request first runs, so waiting is free."""
        compiled, problem = self._compile(source.text) if now else (None, self._problem(source.text))
        if problem:
            raise self._refusal(source, problem)
        return Grammar(self.vocabulary, source.text, compiled)

    def _compile(self, text: str) -> tuple[LLMatcher | None, str]:
        matcher = trial.first_step(self.vocabulary, text) if self._survives(text) else None
        return matcher, TOO_LARGE if matcher is None else _reason(matcher)

    def _refusal(self, source: Source, problem: str) -> InvalidArgument:
        """llguidance does not say where the fault is. So each schema is tried alone, and then each of its parts."""
        for subject, root in source.schemas.items() if problem != TOO_LARGE else ():
            if own := self._compile(schema_grammar(root))[1]:
                schema = Schema(root, subject)
                for path, part in schema.parts().items():
                    alone = {keyword: part[keyword] for keyword in part.keys() - NESTING - {"$ref", "$defs"}}
                    if (reason := self._compile(schema_grammar(alone))[1]) and own.startswith(reason):
                        return schema.refusal(path, reason)
                return schema.refusal("#", own)
        return InvalidArgument(f"The grammar cannot be enforced: {problem}.")


class Grammar:
    """One request's."""

    def __init__(self, vocabulary: LLTokenizer, text: str, compiled: LLMatcher | None) -> None:
        self._vocabulary, self._text, self._compiled = vocabulary, text, compiled
        self.can_roll_back = not re.search(r"\b(max_tokens|stop)\s*=", text)  # Two options of llguidance's Lark.

    def start(self) -> LLMatcher:
        self._compiled = self._compiled or trial.first_step(self._vocabulary, self._text)
        return self._compiled.deep_copy()

    def fits(self, text: str) -> bool:
        matcher = self.start()
        return matcher.consume_tokens(self._vocabulary.greedy_tokenize(text)) and matcher.is_accepting()


class GrammarRule:
    """One choice's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._started: LLMatcher | None = None

    @property
    def _matcher(self) -> LLMatcher:
        self._started = self._started or self._grammar.start()
        return self._started

    def allowed(self) -> int:
        return int.from_bytes(self._matcher.compute_bitmask(), "little")

    def advance(self, token_id: int) -> str | None:
        # A matcher that has failed raises nothing. It allows EOS and takes it, which would pass for a proper ending.
        self._matcher.consume_token(token_id)
        reason = _reason(self._matcher)
        return f"The grammar could not be followed any further: {reason}" if reason else None

    def rollback(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)


def _reason(matcher: LLMatcher) -> str:
    if not matcher.is_error():
        return ""
    reason = matcher.get_error()
    for theirs, ours in REWORDED.items():
        reason = re.sub(theirs, ours, reason)
    return " ".join(reason.split())[:500]
