"""Seconds from a new process to its first token, with the checkpoint in the page cache, and the peak of memory."""

import argparse
import statistics
import time
from contextlib import closing
from typing import Any

from benchmarks.harness import MODEL, Runner, machine, ratio, table
from benchmarks.workloads import Request

ENGINES: dict[str, tuple[str, dict[str, Any]]] = {
    "transformers": ("transformers", {"dtype": "auto"}),  # It only maps the file.
    "minidist": ("minidist", {}),
    "with int8": ("minidist", {"quantization": "int8"}),
    "with int4": ("minidist", {"quantization": "int4"}),
}


def measure(model: str, kind: str, options: dict[str, Any]) -> tuple[float, int]:
    began = time.perf_counter()
    with closing(Runner(kind, model=model, **options)) as runner:
        runner.seconds([Request([1000] * 8, 1)])
        return time.perf_counter() - began, runner.peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", help="The folder of another checkout of minidist, to time too.")
    arguments = parser.parse_args()
    engines = dict(ENGINES)
    for name in ("minidist", "with int8", "with int4") if arguments.baseline else ():
        engines[f"{name}, baseline"] = "minidist", ENGINES[name][1] | {"env": {"PYTHONPATH": arguments.baseline}}
    measure(arguments.model, *engines["transformers"])  # Fills the page cache.
    times: dict[str, list[float]] = {name: [] for name in engines}
    peaks = {}
    for _ in range(arguments.rounds):
        for name, engine in engines.items():
            seconds, peaks[name] = measure(arguments.model, *engine)
            times[name].append(seconds)
    rows = [
        [name, f"{statistics.median(own):.1f}", f"{ratio(own, times['transformers']):.2f}x", peaks[name] >> 20]
        for name, own in times.items()
    ]
    print(f"{arguments.model} on {machine()}\n")
    table(["Start-up", "Seconds", "Against transformers", "Peak memory, MiB"], rows)


if __name__ == "__main__":
    main()
