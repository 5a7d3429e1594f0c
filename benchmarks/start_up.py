"""Seconds from a new process to its first token, with the checkpoint already in the page cache."""

import argparse
import statistics
import time
from contextlib import closing

import torch

from benchmarks.harness import MODEL, Runner, machine, ratio, table
from benchmarks.workloads import Request
from minidist.ops.hardware import pick_dtype

OUR_DTYPE = str(pick_dtype("auto", torch.device("cpu"), None)).removeprefix("torch.")
ENGINES = {
    "transformers": ("transformers", {"dtype": "auto"}),  # It only maps the file.
    "transformers, in our number type": ("transformers", {"dtype": OUR_DTYPE}),
    "minidist": ("minidist", {}),
    "with int8": ("minidist", {"quantization": "int8"}),
}


def seconds(model: str, kind: str, options: dict[str, str]) -> float:
    began = time.perf_counter()
    with closing(Runner(kind, model=model, **options)) as runner:
        runner.seconds([Request([1000] * 8, 1)])
        return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    seconds(arguments.model, *ENGINES["transformers"])
    rounds = [[seconds(arguments.model, *engine) for engine in ENGINES.values()] for _ in range(arguments.rounds)]
    times = dict(zip(ENGINES, map(list, zip(*rounds, strict=True)), strict=True))
    rows = [
        [name, f"{statistics.median(own):.1f}", f"{ratio(own, times['transformers']):.2f}x"]
        for name, own in times.items()
    ]
    print(f"{arguments.model} on {machine()}\n")
    table(["Start-up", "Seconds", "Against transformers"], rows)
