"""Mixed requests against a server on loopback, a fifth of them abandoned, under swap and prefix reuse.

The model has two narrow layers: this is a test of the server and the scheduler, at a rate that a real one cannot give.
"""

import argparse
import http.client
import json
import os
import random
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil

from benchmarks.harness import machine, shrunken_model
from benchmarks.runners import spawn

SYSTEM = [f"You are assistant number {number}. " + "Answer briefly and politely. " * 5 for number in range(6)]


def one_request(url: str, seed: int, stream: bool | None = None) -> str:
    rng = random.Random(seed)
    text = f"{rng.choice(SYSTEM)} Question {rng.random()}"
    common = {"max_tokens": rng.randint(1, 48), "stream": stream or rng.random() < 0.6, "n": rng.choice([1, 1, 2])}
    path, body = rng.choice(
        [
            ("completions", common | {"prompt": text, "logprobs": rng.choice([None, 1])}),
            (
                "chat/completions",
                common | {"messages": [{"role": "user", "content": text}], "top_p": 0.9, "stop": ["ing"]},
            ),
            *([] if stream else [("embeddings", {"input": [text, "another"]})]),
        ]
    )
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)) as connection:
        connection.request("POST", f"/v1/{path}", json.dumps(body))
        if not stream and rng.random() < 0.2:
            time.sleep(rng.random() / 4)
            return "abandoned"
        response = connection.getresponse()
        answer = response.read()
    is_whole = answer.endswith(b"data: [DONE]\n\n") or not body.get("stream")
    return "answered" if response.status == 200 and is_whole and b'{"error":{' not in answer else "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    count = parser.parse_args().requests
    os.environ["MINIDIST_LOG_LEVEL"] = "WARNING"
    flags = ["--load-format", "dummy", "--block-size", "8", "--num-device-blocks", "128", "--num-cpu-blocks", "128"]
    with shrunken_model() as model:
        url, process = spawn([sys.executable, "-m", "minidist", "serve", "--model", model, *flags])
        try:
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
            with ThreadPoolExecutor(256) as threads:
                burst = Counter(threads.map(partial(one_request, url, stream=True), range(-256, 0)))
            outcomes, memory = Counter[str](), []
            with ThreadPoolExecutor(48) as threads:
                for part in range(5):
                    outcomes.update(
                        threads.map(partial(one_request, url), range(part * count // 5, (part + 1) * count // 5))
                    )
                    memory.append(tuple(member.memory_info().rss >> 20 for member in family))
            time.sleep(2)
            stats = json.load(urllib.request.urlopen(f"{url}/stats"))
        finally:
            process.terminate()
            process.wait()
    held = stats["device_blocks_used"] + stats["cpu_blocks_used"]
    print(f"On {machine()}\n256 streams at once: {dict(burst)}\n{count} mixed requests: {dict(outcomes)}")
    print(
        f"{stats['swap_outs']} swap-outs, {stats['prefix_hit_tokens']} tokens of prefix hits, {held} blocks still held"
    )
    print(f"Server and worker after each fifth: {memory} MiB")
    raise SystemExit(bool(held or burst["failed"] or outcomes["failed"]))


if __name__ == "__main__":
    main()
