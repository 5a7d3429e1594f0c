"""Where the time of a step goes, on a CPU. Timers wrap the engine's own functions, and add about 1 µs a call."""

import argparse
import json
import time
from collections import Counter
from typing import Any

from benchmarks import workloads
from benchmarks.harness import MODEL, machine, table
from minidist import LLM, SamplingParams
from minidist.engine.scheduler import Scheduler
from minidist.ops.attention.reference import PagedAttention
from minidist.ops.linear import Linear
from minidist.text.request import Request
from minidist.worker import startup, worker  # noqa: F401  It brings in every kind of attention and of linear layer.
from minidist.worker.runner import ModelRunner
from minidist.worker.worker import Worker


def every_version(kind: type, method: str) -> list[tuple[type, str]]:
    """This class and those below it, where they define the method."""
    own = [(kind, method)] if method in vars(kind) else []
    return own + [place for child in kind.__subclasses__() for place in every_version(child, method)]


PARTS = {
    "linear layers": every_version(Linear, "__call__"),
    "attention": every_version(PagedAttention, "attend"),
    "batch building": [(ModelRunner, "make_batch")],
    "other ops": every_version(Worker, "execute"),
    "sampling": [(worker, "sample")],
    "scheduling": [(Scheduler, "schedule"), (Scheduler, "update")],
    "text": [(Request, "on_token")],
}


class Timers:
    """Each part's own time: that of a timed function, less the timed functions that it calls."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self._inner = 0.0
        for part, places in PARTS.items():
            for owner, name in places:
                setattr(owner, name, self._timed(part, getattr(owner, name)))

    def _timed(self, part: str, function: Any) -> Any:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            outer, self._inner, began = self._inner, 0.0, time.perf_counter()
            result = function(*arguments, **keywords)
            spent = time.perf_counter() - began
            self.seconds[part] += spent - self._inner
            self.calls[part] += 1
            self._inner = outer + spent
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.NAMES + workloads.FOR_LARGE_MODELS, default=workloads.NAMES
    )
    parser.add_argument("--quantization", choices=("int8", "fp8", "int4"))
    parser.add_argument("--speculative-config", type=json.loads)
    parser.add_argument("--max-num-batched-tokens", type=int, default=1024)
    parser.add_argument("--block-size", type=int)
    parser.add_argument("--temperature", type=float, default=0)
    options = vars(parser.parse_args())
    names, temperature = options.pop("workloads"), options.pop("temperature")
    sampling = (
        {"temperature": temperature, "top_p": 0.9, "repetition_penalty": 1.1} if temperature else {"temperature": 0}
    )

    timers, rows = Timers(), []
    with LLM(device="cpu", **options) as llm:
        for name in names:
            for requests in (workloads.warm_up(name), workloads.make(name, seed=0, real_text=True)):
                timers.seconds.clear()
                timers.calls.clear()
                params = [SamplingParams(max_tokens=r.max_tokens, ignore_eos=True, **sampling) for r in requests]
                began = time.perf_counter()
                llm.generate([request.prompt for request in requests], params, use_tqdm=False)
                total = time.perf_counter() - began
            steps, rate = timers.calls["scheduling"] // 2, sum(r.max_tokens for r in requests) / total
            shares = [f"{timers.seconds[part] / total:.1%}" for part in PARTS]
            rows.append([name, f"{rate:.1f}", steps, f"{total / steps * 1e3:.1f}", *shares])
    print(f"{options['model']} on {machine()}\n")
    table(["Workload", "tokens/s", "steps", "ms a step", *PARTS], rows)


if __name__ == "__main__":
    main()
