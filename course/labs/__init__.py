"""The labs. Each varies one setting of the learner's engine, and prints a formula's prediction beside the measurement.

A lab takes a `Bench` and the setting's values, says what it does, and yields a row of its table for each value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from course.labs import generation, memory, parallel, race, sampling, split
from course.labs.bench import Bench, Refused
from course.labs.table import Row, plot, print_rows


@dataclass(frozen=True)
class Lab:
    rows: Callable[..., Iterator[Row]]
    setting: str
    values: tuple[float, ...]
    least: float
    most: float

    def parse(self, texts: list[str]) -> list[float]:
        kind = type(self.values[0])
        try:
            values = [kind(text) for text in texts]
            if all(self.least <= value <= self.most for value in values):
                return values or list(self.values)
        except ValueError:
            pass
        numbers = "whole numbers" if kind is int else "numbers"
        raise Refused(
            f"This lab varies {self.setting}. It takes {numbers} from {self.least} to {self.most}, with spaces between "
            f"them, such as {' '.join(map(str, self.values))}. It was given {' '.join(texts)}."
        )


LABS = {
    "1": Lab(generation.naive, "the length of the answer", (2, 4, 8, 16), 1, 256),
    "2": Lab(generation.kv_cache, "the length of the context", (16, 256, 1024, 4096), 1, 16384),
    "3": Lab(generation.batching, "max_num_seqs", (1, 2, 4, 8, 16), 1, 16),
    "4": Lab(memory.pages, "block_size", (1, 4, 16, 64, 256), 1, 1024),
    "5": Lab(memory.chunked_prefill, "the budget", (16, 32, 64, 128, 512), 2, 4096),
    "6": Lab(memory.prefix_caching, "the length of the shared prefix", (0, 60, 120, 180, 192), 0, 192),
    "7": Lab(memory.swap, "the length of the preempted sequence", (4, 16, 64, 256), 1, 2048),
    "8": Lab(sampling.sampling, "top_p", (0.5, 0.7, 0.9, 1.0), 0.001, 1),
    "9": Lab(sampling.speculation, "num_draft_tokens", (0, 1, 2, 4, 8), 0, 64),
    "10": Lab(parallel.tensor_parallelism, "the number of ranks", (1, 2, 3), 1, 8),
    "11": Lab(split.split, "the length of the prompts", (128, 384), 1, 2048),
    "race": Lab(race.race, "the number of requests", (12,), 1, 64),
}


def run(name: str, bench: Bench, values: list[float]) -> None:
    rows = print_rows(LABS[name].rows(bench, values))
    print(f"\n{plot(rows, Path(f'lab-{name}.png'))}")
