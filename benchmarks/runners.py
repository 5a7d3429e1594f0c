"""One engine in a process of its own. It reads workloads from standard input, and answers with the tokens generated.

This file runs under a peer's own Python too, so it imports nothing of ours at the top.
"""

import gc
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Requests = list[tuple[list[int], int]]
Generate = Callable[[Requests], int]  # Returns the number of tokens that it generated.


def minidist(model: str, sampling: dict[str, Any] | None = None, touch: bool = False, **options: Any) -> Generate:
    """`touch` brings the whole pool into memory first, as vLLM does at start-up, and as time does in a server."""
    import torch

    from minidist import LLM, SamplingParams

    llm = LLM(model, **options)
    if touch:
        with torch.inference_mode():  # Found by its type, so that this works on another checkout too.
            for pool in [item for item in gc.get_objects() if type(item).__name__ == "KVPool"]:
                pool.blocks.zero_()
    return _vllm_like(llm, SamplingParams, sampling, lambda ids: ids)


def vllm(model: str, **options: Any) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(model, max_model_len=2400, enable_prefix_caching=True, **options)
    return _vllm_like(llm, SamplingParams, None, lambda ids: {"prompt_token_ids": ids})


def _vllm_like(llm: Any, params: type, sampling: dict[str, Any] | None, wrap: Callable[[list[int]], Any]) -> Generate:
    def generate(requests: Requests) -> int:
        each = [params(max_tokens=n, ignore_eos=True, **(sampling or {"temperature": 0})) for _, n in requests]
        results = llm.generate([wrap(ids) for ids, _ in requests], each, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return generate


def transformers(model: str, dtype: str, device: str = "cpu", batch_size: int = 16, dummy: bool = False) -> Generate:
    """Its best case: left-padded batches, sorted by output length."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        if dummy:
            network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=getattr(torch, dtype))
        else:
            network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    network.eval().generation_config.eos_token_id = None

    def generate(requests: Requests) -> int:
        ordered, total = sorted(requests, key=lambda request: request[1]), 0
        for start in range(0, len(ordered), batch_size):
            batch = ordered[start : start + batch_size]
            width = max(len(ids) for ids, _ in batch)
            inputs = torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in batch], device=device)
            mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in batch], device=device)
            out = network.generate(
                inputs, attention_mask=mask, max_new_tokens=batch[-1][1], do_sample=False, pad_token_id=0
            )
            total += sum(min(count, out.cpu().shape[1] - width) for _, count in batch)
        return total

    return generate


def spawn(command: list[str]) -> tuple[str, subprocess.Popen[bytes]]:
    """Starts a server on a free loopback port, and returns once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)])
    while True:
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
            return f"http://127.0.0.1:{port}", process
        except OSError:
            if process.poll() is not None:
                raise
            time.sleep(0.1)


def _all_at_once(complete: Callable[[list[int], int], int]) -> Generate:
    def generate(requests: Requests) -> int:
        with ThreadPoolExecutor(len(requests)) as pool:
            return sum(pool.map(lambda request: complete(*request), requests))

    return generate


def minidist_server(model: str, speculative_config: dict[str, Any]) -> Generate:
    flags = "--model", model, "--speculative-config", json.dumps(speculative_config)
    url, _ = spawn([sys.executable, "-m", "minidist", "serve", *flags])

    def complete(prompt: list[int], count: int) -> int:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
            chunks = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
        return int(chunks[-1]["usage"]["completion_tokens"])

    return _all_at_once(complete)


def llama_cpp(server: str, gguf: str, slots: int, context: int) -> Generate:
    flags = f"-t {os.cpu_count()} -fa on -kvu -np {slots} -c {context}".split()
    url, _ = spawn([server, "-m", gguf, *flags])

    def complete(prompt: list[int], count: int) -> int:
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "ignore_eos": True}
        with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as reply:
            return int(json.load(reply)["tokens_predicted"])

    return _all_at_once(complete)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some peers log to standard output.
    run = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    for line in sys.stdin:
        print(run(json.loads(line)), file=answers)
