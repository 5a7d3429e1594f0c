"""Tries a large grammar in a process of its own, before the driver compiles it.

llguidance compiles by recursion, so a long chain of references overflows its stack, which ends the process. Other
grammars take it minutes. This file is that process too, and imports nothing of ours, so that it starts at once.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, cast

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Seconds of CPU, bytes of memory, and how many may run at once. Nearly every grammar passes the first trial, and so
# never waits behind one that needs the second.
TRIALS = [(0.5, 2**28, threading.Semaphore(2)), (5, 2**30, threading.Semaphore(1))]
MAX_ALTERNATIVES = 20_000  # At one place in the output. Each optional property makes about four.
STACK = 2**21  # A quarter of what a thread usually has.


@dataclass
class Vocabulary:
    """The bytes of each token, in the form that llguidance takes from Python."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_ids: list[int]

    def indexed(self) -> LLTokenizer:
        self.eos_token_id, self.bos_token_id, self.is_tokenizer_wrapper = self.eos_ids[0], None, True
        return LLTokenizer(cast(Any, self), None, self.eos_ids)

    def __call__(self, text: str) -> list[int]:
        return []  # llguidance tokenizes only the text that it forces, and we let it force none.


def first_step(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher that has made its first mask, since some faults of a grammar show only then."""
    work = max(50_000, 20 * vocabulary.vocab_size)  # For one mask. A grammar may be stepped through every token.
    limits = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, step_max_items=work, verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def survives(vocabulary: Vocabulary, grammar: str) -> bool:
    """Single bytes and special tokens are all that it takes to compile, and they are quick to index."""
    special = set(vocabulary.special_token_ids)
    tokens = [token if len(token) == 1 or i in special else b"" for i, token in enumerate(vocabulary.tokens)]
    for seconds, memory, turn in TRIALS:
        given = pickle.dumps((seconds, memory, grammar, tokens, vocabulary.special_token_ids, vocabulary.eos_ids))
        with turn:
            if subprocess.run([sys.executable, "-P", __file__], input=given, capture_output=True).returncode == 0:
                return True
    return False


def _main() -> None:
    seconds, memory, grammar, *vocabulary = pickle.load(sys.stdin.buffer)
    process = psutil.Process()
    if hasattr(process, "rlimit"):  # An overflow is an answer here, and no reason to leave a core file.
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK)
    compiling = threading.Thread(target=first_step, args=(Vocabulary(*vocabulary).indexed(), grammar))
    deadline = time.process_time() + seconds
    compiling.start()
    while compiling.is_alive():  # llguidance releases the interpreter's lock as it works.
        if time.process_time() > deadline or process.memory_info().rss > memory:
            os._exit(1)
        compiling.join(0.005)


if __name__ == "__main__":
    _main()
