"""Times engines in turn. Each lives in its own process group, and is frozen while another one is timed."""

import contextlib
import json
import math
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Runner:
    def __init__(
        self, kind: str, python: str = sys.executable, env: dict[str, str] | None = None, **options: Any
    ) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-P", str(Path(__file__).with_name("runners.py")), kind, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | (env or {}),
            text=True,
            process_group=0,
        )

    def seconds(self, requests: list[Request]) -> float:
        assert self._process.stdin and self._process.stdout
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(requests), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            self._log.seek(0)
            raise RuntimeError(f"An engine failed:\n{self._log.read()[-3000:]}")
        self._signal(signal.SIGSTOP)
        tokens, seconds = json.loads(answer)
        if tokens != sum(request.max_tokens for request in requests):
            raise RuntimeError(f"An engine generated {tokens} tokens, which is not what the workload asks for.")
        return float(seconds)

    def rate(self, requests: list[Request]) -> float:
        return sum(request.max_tokens for request in requests) / self.seconds(requests)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number: int) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, number)


def compare(
    runners: dict[str, Runner], name: str, seed: int, rounds: int, patience: float = math.inf
) -> dict[str, list[float]]:
    """Output tokens a second in each round. A round has a seed of its own, and all engines get the same requests."""
    for label, runner in runners.items():
        runner.seconds(workloads.warm_up(name)[: 2 if label == "transformers" else None])  # It compiles nothing.
    rates: dict[str, list[float]] = {label: [] for label in runners}
    slow = set()
    for round_ in range(rounds):
        requests = workloads.make(name, seed * 100 + round_)
        for label in [label for label in runners if label not in slow]:
            rates[label].append(runners[label].rate(requests))
            if sum(request.max_tokens for request in requests) / rates[label][-1] > patience:
                slow.add(label)
            print(f"{name}, round {round_ + 1}, {label}: {rates[label][-1]:.1f} tokens/s", file=sys.stderr)
    return rates


def ratio(ours: list[float], theirs: list[float]) -> float:
    """The median of the ratios of the rounds that both ran."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=False))


@contextlib.contextmanager
def shrunken_model() -> Iterator[str]:
    """The default model's config and tokenizer with two narrow layers, to load with `load_format="dummy"`."""
    from minidist.model.files import locate

    with tempfile.TemporaryDirectory() as folder:
        for file in locate(MODEL, weights=False).glob("*.json"):
            shutil.copy(file, folder)
        config = json.loads(Path(folder, "config.json").read_text())
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
        Path(folder, "config.json").write_text(json.dumps(config | sizes | {"num_hidden_layers": 2, "head_dim": 16}))
        yield folder


def machine() -> str:
    import torch

    from minidist.ops.hardware import pick_dtype

    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = dict(map(str.strip, line.split(":", 1)) for line in info.splitlines() if ":" in line)
    cpu = f"{fields['model name']} (family {fields['cpu family']})" if "cpu family" in fields else platform.machine()
    dtype = pick_dtype("auto", torch.device("cpu"), None)
    return f"{cpu}, {torch.get_num_threads()} cores, {dtype}, torch {torch.__version__}"


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
