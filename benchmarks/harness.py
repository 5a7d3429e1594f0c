"""Times engines in short turns. Each has its own POSIX session id, and is frozen during the others' turns.

A shared host's speed drifts from minute to minute. With turns, engines that are compared meet the same drift.
"""

import contextlib
import json
import os
import platform
import select
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TURN = 0.5  # Seconds: far longer than it takes to fill the processor's caches again.


class Runner:
    def __init__(
        self, kind: str, python: str = sys.executable, env: dict[str, str] | None = None, **options: Any
    ) -> None:
        self._log = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-P", str(Path(__file__).with_name("runners.py")), kind, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | (env or {}),
            text=True,
            start_new_session=True,
        )

    def turns(self, requests: list[Request]) -> Iterator[float]:
        """Works on the requests a turn at a time, and yields the seconds of each turn."""
        assert self._process.stdin and self._process.stdout
        began = self._thaw()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(requests), file=self._process.stdin, flush=True)
        while not select.select([self._process.stdout], [], [], TURN)[0]:
            yield self._freeze() - began
            began = self._thaw()
        answer = self._process.stdout.readline()
        if not answer:
            self._log.seek(0)
            raise RuntimeError(f"An engine failed:\n{self._log.read()[-3000:]}")
        if int(answer) != sum(request.max_tokens for request in requests):
            raise RuntimeError(f"An engine generated {int(answer)} tokens, which is not what the workload asks for.")
        yield self._freeze() - began

    def seconds(self, requests: list[Request]) -> float:
        return sum(self.turns(requests))

    def peak_bytes(self) -> int:
        """The most memory that the engine's first process has held. Linux only."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def close(self) -> None:
        if self._process.returncode is None:  # Once it has been waited for, its id may be another process's.
            self._signal(signal.SIGKILL)
        self._process.wait()

    def _thaw(self) -> float:
        self._signal(signal.SIGCONT)
        return time.perf_counter()

    def _freeze(self) -> float:
        self._signal(signal.SIGSTOP)
        return time.perf_counter()

    def _signal(self, number: int) -> None:
        """To every process with our child's session id, since workers have process groups of their own."""
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == self._process.pid:
                    os.kill(pid, number)


def compare(runners: dict[str, Runner], name: str, seed: int, rounds: int) -> dict[str, list[float]]:
    """Output tokens a second in each round. A round has a seed of its own, and all engines get the same requests."""
    for label, runner in runners.items():
        runner.seconds(workloads.warm_up(name)[: 2 if label == "transformers" else None])  # It compiles nothing.
    rates: dict[str, list[float]] = {label: [] for label in runners}
    for round_ in range(rounds):
        requests = workloads.make(name, seed * 100 + round_, real_text=True)
        laps = list(zip_longest(*(runner.turns(requests) for runner in runners.values()), fillvalue=0.0))
        seconds = {label: sum(lap[place] for lap in laps) for place, label in enumerate(runners)}
        for label in runners:
            rates[label].append(sum(request.max_tokens for request in requests) / seconds[label])
            print(f"{name}, round {round_ + 1}, {label}: {rates[label][-1]:.2f} tokens/s", file=sys.stderr)
    return rates


def ratio(ours: list[float], theirs: list[float]) -> float:
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


@contextlib.contextmanager
def shrunken_model() -> Iterator[str]:
    """The default model's config and tokenizer with two narrow layers, to load with `load_format="dummy"`."""
    from minidist.common.options import EngineOptions
    from minidist.model.loading.files import find_model

    with tempfile.TemporaryDirectory() as folder:
        for file in find_model(MODEL, EngineOptions()).folder.glob("*.json"):
            shutil.copy(file, folder)
        config = json.loads(Path(folder, "config.json").read_bytes())
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
        Path(folder, "config.json").write_text(json.dumps(config | sizes | {"num_hidden_layers": 2, "head_dim": 16}))
        yield folder


def default_dtype() -> str:
    """The name of the number type in which minidist computes on this CPU."""
    import torch

    from minidist.platform.devices import pick_dtype

    return str(pick_dtype("auto", torch.device("cpu"), None)).removeprefix("torch.")


def machine() -> str:
    import torch

    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = dict(map(str.strip, line.split(":", 1)) for line in info.splitlines() if ":" in line)
    cpu = f"{fields['model name']} (family {fields['cpu family']})" if "cpu family" in fields else platform.machine()
    return f"{cpu}, {torch.get_num_threads()} cores, torch.{default_dtype()}, torch {torch.__version__}"


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
