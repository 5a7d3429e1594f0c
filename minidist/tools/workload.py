"""The load that `bench` sends and `plan` simulates, and the flags that describe it.

It is open-loop: requests arrive on a schedule, whether or not the earlier ones have been answered.
"""

import argparse
import json
import math
import random
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from minidist.batch.rows import read_rows
from minidist.batch.tasks import COMPLETION_TOKENS, Task, TaskMaker
from minidist.common.errors import InvalidArgument
from minidist.common.flags import given
from minidist.common.options import EngineOptions
from minidist.common.plugins import load_plugins
from minidist.common.validation import check_number, refuse
from minidist.model.resolve import resolve
from minidist.text.chat import Chat
from minidist.text.tokenizer import Tokenizer
from minidist.tools.goodput import Targets

Lengths = tuple[int, int]  # Tokens in, tokens out.

# The mean tokens in and out. Lengths are log-normal about these, and at most four times as long.
PRESETS: dict[str, Lengths] = {
    "short": (64, 16),
    "chat": (145, 115),
    "sharegpt": (755, 200),
    "summary": (1700, 90),
}
RESULT_FORMAT = 1  # Fields have only been added since the first release, so whatever read it then still does.
SAMPLED_LENGTHS = 4000  # In all, in the search for a typical sample.


class Arrival(NamedTuple):
    time: float
    prompt: list[int]
    max_tokens: int


def preset_lengths(means: Lengths, context: int) -> list[Lengths]:
    """A fixed population of 1,000 requests, each cut to fit the context."""
    rng, sigma = random.Random(0), 0.6
    sampled = [
        [min(4 * m, max(2, round(rng.lognormvariate(math.log(m) - sigma**2 / 2, sigma)))) for m in means]
        for _ in range(1000)
    ]
    return [(min(tokens_in, context - min(out, context // 2)), min(out, context // 2)) for tokens_in, out in sampled]


@dataclass(frozen=True)
class Load:
    lengths: list[Lengths]
    burstiness: float = 1.0  # The gaps' deviation over their mean: 1 is Poisson, more is bursty, and 0 is even.
    seed: int = 0

    @cached_property
    def mean_lengths(self) -> tuple[float, float]:
        return sum(i for i, _ in self.lengths) / len(self.lengths), sum(o for _, o in self.lengths) / len(self.lengths)

    def arrivals(self, rate: float, count: int) -> list[Arrival]:
        """The same seed gives the same lengths and pattern at every rate, so that rates compare fairly."""
        rng, spread = random.Random(self.seed), self.burstiness**2
        gaps = [rng.gammavariate(1 / spread, spread) if spread else 1.0 for _ in range(count)]
        unit = count / rate / (sum(gaps) or 1)  # Even a short run then has exactly the rate that was asked for.
        times = accumulate(gap * unit for gap in gaps)
        lengths = self._typical_lengths(count, rng)
        # The tokens are new each time, or a prefix cache would answer a second run. Any vocabulary has 256 ids.
        fresh = random.Random()
        return [Arrival(time, list(fresh.randbytes(i)), o) for time, (i, o) in zip(times, lengths, strict=True)]

    def _typical_lengths(self, count: int, rng: random.Random) -> list[Lengths]:
        """Of several samples, the one whose means are nearest the population's.

        By chance alone 60 requests can be a tenth more work than the next 60, and goodput moves by more than that.
        """
        population = self.lengths * math.ceil(count / len(self.lengths))

        def distance(sample: list[Lengths]) -> float:
            totals = map(sum, zip(*sample, strict=True))
            return max(abs(total / count / mean - 1) for total, mean in zip(totals, self.mean_lengths, strict=True))

        return min((rng.sample(population, count) for _ in range(math.ceil(SAMPLED_LENGTHS / count))), key=distance)


# ---- From flags to a load and its targets


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("load and targets")
    add, source = group.add_argument, group.add_mutually_exclusive_group().add_argument
    source("--workload", default="chat", help=f"{', '.join(PRESETS)}, or mean tokens IN:OUT. Default: %(default)s.")
    source("--input", metavar="FILE", help="Take the lengths from a file that `minidist run` reads.")
    add("--burstiness", type=float, default=1.0, help="Of arrivals: 1 is Poisson, 3 is bursty, 0 is even. Default: 1.")
    add("--ttft", type=float, default=2.0, help="Target seconds to the first token. Default: %(default)s.")
    add("--tpot", type=float, default=0.1, help="Target seconds for each later token. Default: %(default)s.")
    add("--attainment", type=float, default=0.9, help="Share of requests that must meet both. Default: %(default)s.")


def read_targets(arguments: argparse.Namespace) -> Targets:
    ttft, tpot = (check_number(f"--{name}", getattr(arguments, name), float, 1e-6) for name in ("ttft", "tpot"))
    return Targets(ttft, tpot, check_number("--attainment", arguments.attainment, float, 0.01, 1))


def save_result(arguments: argparse.Namespace, model: str | None, result: dict[str, Any]) -> None:
    """To --output, after the load and the targets that it is a result for."""
    load = {"workload": arguments.input or arguments.workload, "burstiness": arguments.burstiness}
    opening = {"format": RESULT_FORMAT, "model": model} | load | {"targets": asdict(read_targets(arguments))}
    Path(arguments.output).write_text(json.dumps(opening | result, indent=1) + "\n", "utf-8")


def read_load(arguments: argparse.Namespace) -> Callable[[int], Load]:
    """Checks the flags and reads the file now. The result takes the model's context, which may be known only later."""
    shape = check_number("--burstiness", arguments.burstiness, float, 0, 100), getattr(arguments, "seed", None) or 0
    if arguments.input:
        lengths = _file_lengths(arguments.input, arguments.model, EngineOptions(**given(arguments, EngineOptions)))
        return lambda context: Load(_fitted(lengths, context, arguments.input), *shape)
    match = re.fullmatch(r"([1-9]\d{0,6}):([1-9]\d{0,6})", arguments.workload)
    if not match and arguments.workload not in PRESETS:
        raise refuse("--workload", f"one of {', '.join(PRESETS)}, or mean lengths such as 512:128", arguments.workload)
    means = (int(match[1]), int(match[2])) if match else PRESETS[arguments.workload]
    return lambda context: Load(preset_lengths(means, context), *shape)


def _fitted(lengths: list[Lengths], context: int, name: str) -> list[Lengths]:
    if (longest := max(lengths)[0]) >= context:
        raise InvalidArgument(f"{name} has a prompt of {longest:,} tokens, but the context is {context:,}. Drop it.")
    return [(tokens_in, min(tokens_out, context - tokens_in)) for tokens_in, tokens_out in lengths]


def _file_lengths(name: str, model: str, options: EngineOptions) -> list[Lengths]:
    @cache
    def tokenizer() -> Tokenizer:
        load_plugins(options)
        return Tokenizer(resolve(model, options), options)

    @cache
    def chat() -> Chat:
        return Chat(tokenizer(), options)

    def prompt_tokens(prompt: Any) -> int:
        tokens = tokenizer().encode(prompt) if isinstance(prompt, str) else prompt
        if not tokens or not isinstance(tokens, list) or not isinstance(tokens[0], int):
            raise InvalidArgument('A row needs one "prompt" or "messages".')
        return len(tokens)

    def chat_tokens(messages: Any, **chat_options: Any) -> int:
        return len(tokenizer().encode(chat().render(messages, **chat_options), add_special_tokens=False))

    def lengths(task: Task) -> Lengths:
        # A row's own limit is taken for its length. The generous default of a chat says nothing about that.
        tokens_out = task._replace(defaults={}).max_tokens or COMPLETION_TOKENS
        try:
            return task.to_request(prompt_tokens, chat_tokens), check_number("max_tokens", tokens_out, int, 1)
        except InvalidArgument as error:  # Leaving the row out would change the load without saying so.
            raise InvalidArgument(f"{name}, line {task.row.line}: {error}") from None

    return list(map(lengths, TaskMaker().tasks(read_rows(name))))
