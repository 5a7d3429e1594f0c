"""A server on loopback, under many mixed requests, under greedy callers, and at each limit that the manual names.

The model has two narrow layers: this is a test of the server and the scheduler, at a rate that a real one cannot give.
A server that passes the memory cap is killed, and the run fails.
"""

import argparse
import http.client
import json
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import machine, shrunken_model, table
from benchmarks.runners import spawn
from benchmarks.soak_cases import CONTEXT, SCHEMA, TOOL, Case, cases

MEMORY_CAP_MIB = 2560
MAX_DELAY_SECONDS = 2
MAX_COST_MIB = 1024
MAX_GROWTH_MIB = 4  # Over the second half of the mixed requests.
MAX_WORKER_GROWTH = 0.02
MAX_WORDS_MIB = 100
SYSTEM = [f"You are assistant number {number}. " + "Answer briefly and politely. " * 5 for number in range(6)]


def own_mib(process: psutil.Process) -> int:
    """Without the pages of files. Linux takes those back when it likes, which would hide growth."""
    memory = process.memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) >> 20


class Server:
    def __init__(self, url: str, pid: int) -> None:
        self.address, self.process = url.removeprefix("http://"), psutil.Process(pid)
        self.peak_mib = 0
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def mib(self) -> int:
        return own_mib(self.process)

    def send(self, path: str, body: bytes | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address, timeout=600)
        connection.request("GET" if body is None else "POST", path, body)
        return connection

    def get(self, path: str) -> Any:
        with closing(self.send(path)) as connection:
            return json.load(connection.getresponse())

    def wait_for_requests(self, count: int) -> None:
        deadline = time.monotonic() + 120
        while sum(map(self.get("/stats").get, ("running", "waiting", "swapped"))) > count:
            if time.monotonic() > deadline:
                raise SystemExit("Requests whose clients have left are still in the engine.")
            time.sleep(0.1)

    def _watch_memory(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while (mib := self.mib()) <= MEMORY_CAP_MIB:
                self.peak_mib = max(self.peak_mib, mib)
                time.sleep(0.02)
            print(f"The server passed the cap of {MEMORY_CAP_MIB} MiB.", file=sys.stderr)
            self.process.kill()


@contextmanager
def serving(model: str, *flags: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "minidist", "serve", model, "--load-format", "dummy", "--shutdown-grace", "0"]
    url, process = spawn([*command, *map(str, flags)])
    try:
        yield Server(url, process.pid)
    finally:
        process.terminate()
        process.wait()


# ---- Many requests, a fifth of them abandoned, under swap and prefix reuse


def one_request(server: Server, seed: int, stream: bool | None = None) -> str:
    rng = random.Random(seed)
    text = f"{rng.choice(SYSTEM)} Question {rng.random()} on {''.join(rng.choices('abcdefgh', k=6))}"
    text += " And more." * int(rng.expovariate(1 / 30) % 250)  # Kernels are compiled for each shape, so lengths vary.
    length, streamed = rng.randint(1, 8), {"stream": stream or rng.random() < 0.6}
    common = streamed | {"max_tokens": length, "n": rng.choice([1, 1, 2])}
    chat = common | {"messages": [{"role": "user", "content": text}]}
    weighted = [
        (6, "completions", common | {"prompt": text, "logprobs": rng.choice([None, 1])}),
        (4, "chat/completions", chat | {"top_k": 20, "stop": ["ing"]}),
        (1, "chat/completions", chat | {"structured_outputs": {"json": SCHEMA}}),
        (1, "chat/completions", chat | {"tools": [TOOL], "tool_choice": "required"}),
        (2, "responses", streamed | {"input": text, "max_output_tokens": length}),
        (0 if stream else 4, "embeddings", {"input": [text, "another"]}),
    ]
    ((_, path, body),) = rng.choices(weighted, [weight for weight, _, _ in weighted])
    with closing(server.send(f"/v1/{path}", json.dumps(body).encode())) as connection:
        if not stream and rng.random() < 0.2:
            time.sleep(rng.random() / 4)
            return "abandoned"
        response = connection.getresponse()
        answer = response.read()
    is_whole = not body.get("stream") or answer.endswith(b"data: [DONE]\n\n") or b'"usage":{' in answer
    return "answered" if response.status == 200 and is_whole and b'"error":{' not in answer else "failed"


def mixed(model: str, count: int) -> bool:
    with serving(model, "--block-size", 8, "--num-device-blocks", 256, "--num-cpu-blocks", 256) as server:
        (worker,) = (psutil.Process(worker["pid"]) for worker in server.get("/stats")["workers"])
        with ThreadPoolExecutor(256) as threads:
            burst = Counter(threads.map(partial(one_request, server, stream=True), range(-256, 0)))
        outcomes, memory = Counter[str](), []
        with ThreadPoolExecutor(48) as threads:
            for part in range(6):
                seeds = range(part * count // 6, (part + 1) * count // 6)
                outcomes.update(threads.map(partial(one_request, server), seeds))
                memory.append((f"{seeds.stop:,}", server.mib(), own_mib(worker)))
        server.wait_for_requests(0)
        stats = server.get("/stats")
    held = stats["device_blocks_used"] + stats["cpu_blocks_used"]
    print(f"256 streams at once: {dict(burst)}\n{count:,} mixed requests: {dict(outcomes)}")
    print(f"{stats['swap_outs']} swap-outs, {stats['prefix_hit_tokens']} tokens of prefix hits, {held} blocks held\n")
    table(["After requests", "Server, MiB", "Worker, MiB"], memory)
    (_, server_before, worker_before), (_, server_after, worker_after) = memory[2], memory[-1]
    is_level = server_after - server_before <= MAX_GROWTH_MIB and worker_after / worker_before < 1 + MAX_WORKER_GROWTH
    return is_level and not (held or burst["failed"] or outcomes["failed"])


# ---- Callers who could cost the others time or memory


def post(server: Server, path: str, body: dict[str, Any]) -> float:
    """Returns the seconds that it took."""
    began = time.monotonic()
    with closing(server.send(path, json.dumps(body).encode())) as connection:
        response = connection.getresponse()
        if response.status != 200 or not response.read():
            raise SystemExit(f"{path} answered {response.status}.")
    return time.monotonic() - began


def neighbours(model: str) -> bool:
    def with_a_schema_of_its_own(number: int) -> float:
        fields = {f"caller{number}_field{place}": {"type": "integer"} for place in range(240)}
        shape = {"json": {"type": "object", "properties": fields}}
        return post(server, "/v1/completions", {"prompt": "a", "max_tokens": 1, "structured_outputs": shape})

    def with_new_words(seed: int) -> float:
        letters = "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=50_000))
        return post(server, "/tokenize", {"prompt": " ".join(letters[i : i + 240] for i in range(0, 50_000, 240))})

    with serving(model) as server, ThreadPoolExecutor(24) as threads:
        callers, waits = [threads.submit(with_a_schema_of_its_own, number) for number in range(24)], []
        while not all(caller.done() for caller in callers):
            waits.append(post(server, "/v1/completions", {"prompt": "a", "max_tokens": 1}))
        slowest, before = max(caller.result() for caller in callers), server.mib()
        list(threads.map(with_new_words, range(360)))
        growth = server.mib() - before
    print(f"24 callers, each with another schema of 9 KB, took up to {slowest:.1f} s.")
    print(f"A plain request beside them took at most {max(waits):.2f} s.")
    print(f"360 /tokenize calls with 50 KB of new long words each grew the server by {growth} MiB.\n")
    return max(waits) < MAX_DELAY_SECONDS and growth < MAX_WORDS_MIB


# ---- One request at or past each limit, while somebody else streams


class Bystander(threading.Thread):
    """Does one small thing again and again, and keeps the longest time between two."""

    def __init__(self, steps: Iterator[object]) -> None:
        super().__init__(daemon=True)
        self._steps, self._leaving = steps, False
        next(steps)
        self._last, self._longest = time.monotonic(), 0.0
        self.start()

    def run(self) -> None:
        for _ in self._steps:
            previous, self._last = self._last, time.monotonic()
            self._longest = max(self._longest, self._last - previous)
            if self._leaving:
                return
        self._longest = float("inf")  # It was cut off.

    def leave(self) -> float:
        self._leaving = True
        self.join()
        return max(self._longest, time.monotonic() - self._last)


def health_checks(server: Server) -> Iterator[None]:
    while server.get("/health") == {"status": "ok"}:
        yield time.sleep(0.02)


def send_case(server: Server, case: Case, body: bytes) -> int | None:
    with closing(server.send(case.path, body)) as connection:
        if case.status is None:
            time.sleep(case.leave_after)
            return None
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return response.status


def run_case(server: Server, case: Case, idle_mib: int) -> tuple[list[object], bool]:
    body = case.encoded()
    endless = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True, "stream": True, "temperature": 0}
    with closing(server.send("/v1/completions", json.dumps(endless).encode())) as stream:
        bystanders = [Bystander(iter(stream.getresponse())), Bystander(health_checks(server))]
        server.peak_mib, began = 0, time.monotonic()
        with ThreadPoolExecutor(case.copies) as threads:
            statuses = set(threads.map(lambda _: send_case(server, case, body), range(case.copies)))
        server.wait_for_requests(1)
        seconds, delays = time.monotonic() - began, [bystander.leave() for bystander in bystanders]
    cost = server.peak_mib - idle_mib
    passed = statuses == {case.status} and max(delays) < MAX_DELAY_SECONDS and cost < MAX_COST_MIB
    answer = ", ".join(str(status or "abandoned") for status in statuses)
    row = [case.name + ("" if passed else " (FAILED)"), answer, f"{seconds:.1f}", *(f"{d:.2f}" for d in delays), cost]
    print(*row, file=sys.stderr)
    return row, passed


def limits(model: str, words: list[str]) -> bool:
    config = Path(model, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
    chosen = [case for case in cases() if not words or any(word in case.name for word in words)]
    with serving(model, "--block-size", 16, "--num-device-blocks", CONTEXT // 4) as server:
        idle_mib = server.mib()
        rows, passes = zip(*(run_case(server, case, idle_mib) for case in chosen), strict=True)
    header = [
        "Request",
        "Answer",
        "Took, s",
        "Longest pause of another stream, s",
        "Of /health, s",
        "Peak over idle, MiB",
    ]
    table(header, rows)
    return all(passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--only", choices=["mixed", "neighbours", "limits"])
    parser.add_argument("--cases", nargs="+", default=[], help="Only the limits whose names hold one of these words.")
    arguments = parser.parse_args()
    os.environ["MINIDIST_LOG_LEVEL"] = "WARNING"
    print(f"On {machine()}\n")
    with shrunken_model() as model:
        parts = {
            "mixed": partial(mixed, model, arguments.requests),
            "neighbours": partial(neighbours, model),
            "limits": partial(limits, model, arguments.cases),
        }
        failed = [name for name, run in parts.items() if arguments.only in (None, name) and not run()]
    raise SystemExit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
