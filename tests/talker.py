"""A plugin with which the tiny model says what a test needs. The last word of the prompt chooses the answer."""

import re
import signal
import time

from minidist import register_logits_processor
from tests.tiny import EOS

FLAGS = ["--plugins", "tests.talker", "--logits-processors", '{"talk": null}', "--device", "cpu", "--dtype", "float32"]
FLAGS += ["--temperature", "0", "--block-size", "16"]
ANSWERS = {"think": "<think>Hmm.</think>Yes.", "escape": "\x1b[2J", "blank": " ", "fail": None}
ENDLESS = ("endless", "interrupt")


def talk(logits, prompt, output, _):
    """Any word with no answer of its own is said back. `interrupt` presses Ctrl-C in the middle of its answer."""
    text = bytes(token for token in prompt if token < 256).decode().removesuffix("assistant: ")
    word = re.split(r"\s", text)[-1]
    if word in ENDLESS:
        time.sleep(0.05)
        if word == "interrupt" and len(output) == 10:  # Of which the last four may be draft tokens.
            signal.raise_signal(signal.SIGINT)
        logits[ord("z")] += 1e4
    else:
        logits[[*ANSWERS.get(word, f"{word}!").encode(), EOS][len(output)]] += 1e4


register_logits_processor("talk", talk)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
