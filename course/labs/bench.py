"""What the labs share: the learner's engine on a real model, a clock, and the two speeds of this machine."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F

from course import solution
from course.checks.expect import watched
from course.stages import Stage

MB = 1e6
# The processor's time leaves out what other programs take. Windows counts it in steps of 16 ms, which is too coarse.
clock = time.perf_counter if sys.platform == "win32" else time.process_time
load = cache(solution.load)


class Refused(Exception):
    """The lab cannot run as it was asked to. The message says what to change."""


def ms(work: Callable[..., object], *arguments: Any, tries: int = 1) -> float:
    """The milliseconds that work(*arguments) takes, at best."""
    times = []
    for _ in range(tries):
        start = clock()
        work(*arguments)
        times.append(clock() - start)
    return 1e3 * max(min(times), 1e-9)


@contextmanager
def stopwatch(owner: Any, name: str, only: object = None) -> Iterator[list[float]]:
    """Lists the milliseconds of each call to owner.name, or of each that has `only` among its arguments."""
    work, times = getattr(owner, name), []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        start = clock()
        result = work(*arguments, **keywords)
        if only is None or any(argument is only for argument in arguments):
            times.append(1e3 * (clock() - start))
        return result

    with patch.object(owner, name, timed):
        yield times


def drain(engine: Any) -> None:
    while engine.waiting or engine.running:
        engine.step()


def num_computed(model: Any) -> int:
    return sum(map(len, model.passes))


@dataclass(frozen=True)
class Roofline:
    """The least time that a pass can take: it must read the weights, and it must do the arithmetic."""

    bytes_per_ms: float
    read_ms: float  # The guide's R.
    token_ms: float  # The guide's A.

    def pass_ms(self, num_tokens: int) -> float:
        return max(self.read_ms, num_tokens * self.token_ms)


class Bench:
    def __init__(self, mine: Any, path: Path, borrowed: list[Stage], model_name: str) -> None:
        """`mine` is the learner's module, from `path`, in which the solution stands in for the `borrowed` stages."""
        self.mine, self.path, self.borrowed, self.model_name = mine, path, borrowed, model_name
        try:
            config, self.weights, self.tokenizer = load(model_name)
        except Exception as error:
            raise Refused(
                f"{model_name} did not load. A lab needs a folder that holds a Llama, or the network to download one "
                f"the first time.\n{error}"
            ) from error
        self.config = config | {"eos_token_id": -1}  # No answer stops early, so that its length is known beforehand.
        model = self.model()
        self.slot_bytes: int = model.empty_kv(1).nbytes
        self.matrices = [w for layer in model.layers for w in layer.values() if w.dim() == 2] + [model.head]
        self.weight_bytes: int = sum(matrix.nbytes for matrix in self.matrices)

    def model(self) -> Any:
        return watched(self.mine.Model(self.config, self.weights))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)

    def prompt(self, length: int, seed: int = 0) -> list[int]:
        """Random tokens, which take as long as any others."""
        return random.Random(seed).choices(range(self.config["vocab_size"]), k=length)

    def roofline(self) -> Roofline:
        """Measure the machine, with no engine: a sum of the weights for its memory, a product for its arithmetic."""
        read_ms = ms(lambda: [matrix.sum() for matrix in self.matrices], tries=5)
        square = torch.ones(2 * [min(1024, 2 * self.config["hidden_size"])])
        operations_per_ms = 2 * len(square) ** 3 / ms(F.linear, square, square, tries=5)
        token_ms = 2 * sum(matrix.numel() for matrix in self.matrices) / operations_per_ms
        bytes_per_ms = self.weight_bytes / read_ms
        print(
            f"One core here reads {bytes_per_ms / 1e6:.1f} GB a second, or does {operations_per_ms / 1e6:.0f} billion "
            f"operations a second.\nSo reading the {self.weight_bytes / MB:.0f} MB of weights takes "
            f"R = {read_ms:.0f} ms, and one token's arithmetic A = {token_ms:.1f} ms.\n"
        )
        return Roofline(bytes_per_ms, read_ms, token_ms)
