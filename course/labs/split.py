"""Lab 11: three ways to use two devices, when two streams are decoding and two prompts arrive."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from course.checks.split import Link
from course.labs.bench import MB, Bench, Roofline, ms
from course.labs.memory import interrupted
from course.labs.table import Pair, Row

BUDGET = 64


@dataclass
class Device:
    """An engine with a clock of its own. Two take turns on one core, and are timed as if they ran side by side."""

    engine: Any
    now: float = 0
    inbox: deque[tuple[float, Any]] = field(default_factory=deque)  # Each message, with the time when it was sent.

    def turn(self, other: "Device") -> float:
        """Take in the messages that have come, and step. Returns how long that took."""
        chunks = []

        def work() -> None:
            while self.inbox and self.inbox[0][0] <= self.now:
                self.engine.receive(self.inbox.popleft()[1])
            chunks.extend(self.engine.step())

        took = ms(work)
        self.now += took
        while self.engine.send:
            other.inbox.append((self.now, self.engine.send.popleft()))
        if not chunks:
            self.now = math.nextafter(max(self.now, other.now), math.inf)
        return took


def on_a_split(bench: Bench, roofline: Roofline, length: int) -> Row:
    options = {"num_blocks": length // 2 + 16, "num_draft_tokens": 0}
    prefill = Device(bench.mine.PrefillEngine(bench.model(), send=Link("Offer", "Transfer"), budget=length, **options))
    decode = Device(bench.mine.DecodeEngine(bench.model(), send=Link("Pull"), **options))
    for seed in 0, 1:
        decode.engine.add(bench.prompt(1, seed), 2 * length + 8)
    decode.engine.step()
    prompts = [prefill.engine.add(bench.prompt(length, seed), 2) for seed in (2, 3)]
    waits, first_token, moved = [], 0.0, dict[int, int]()
    while sum(seq.done for seq in decode.engine.sequences) < 2:
        if decode.now < prefill.now:
            waits.append(decode.turn(prefill))
        else:
            is_owed, start = not prompts[-1].output, prefill.now
            took = prefill.turn(decode)
            first_token = start + took if is_owed else first_token
            moved |= {sent.request_id: sent.kv.nbytes for _, sent in decode.inbox if hasattr(sent, "kv")}
    return {
        "longest wait, ms": Pair(roofline.pass_ms(4), max(waits)),
        "first token, ms": Pair(2 * roofline.pass_ms(length), first_token),
        "KV moved, MB": sum(moved.values()) / MB,
    }


def split(bench: Bench, lengths: list[int]) -> Iterator[Row]:
    roofline = bench.roofline()
    print("Two devices have two streams to decode when two prompts arrive. Without the split, each takes one of each,")
    print(f"with whole prompts or a budget of {BUDGET}. The first token is that of the prompt which waits longer.")
    for length in lengths:
        for name, budget in ("whole prompts", length + 1), ("chunks", BUDGET):
            row = interrupted(bench, roofline, length, budget)  # The other device would do just the same.
            del row["steps"]
            yield {"prompt": length, "engines": name, **row, "KV moved, MB": 0.0}
        yield {"prompt": length, "engines": "split", **on_a_split(bench, roofline, length)}
