"""The machine's memory bandwidth and arithmetic rate, and the least time that they allow a workload."""

import time
from collections.abc import Callable

import torch

from benchmarks.workloads import Request
from minidist.common.spec import ModelSpec


def measure(dtype: torch.dtype, device: str = "cpu") -> tuple[float, float]:
    """Bytes read a second, and floating-point operations a second."""
    side = 2048 if device == "cpu" else 8192
    memory, square = torch.ones(2**28, device=device), torch.randn(side, side, device=device).to(dtype)
    return memory.nbytes / _best(lambda: memory.sum().item()), 2 * side**3 / _best(
        lambda: (square @ square)[0, 0].item()
    )


def least_seconds(spec: ModelSpec, requests: list[Request], width: int, bandwidth: float, flops: float) -> float:
    """All prompts in one pass, a common prefix once; then each decode step at its memory or arithmetic bound."""
    layers = sum(spec.layer_parameters(layer, active_only=True) for layer in range(spec.num_layers))
    weights = layers + spec.embedding_parameters
    per_key = 4 * spec.num_layers * spec.num_heads * spec.head_dim
    kv_bytes = 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim * width
    columns = zip(*(request.prompt for request in requests), strict=False)
    shared = next((i for i, column in enumerate(columns) if len(set(column)) > 1), 0)

    spans = [(0, shared), *((shared, len(request.prompt)) for request in requests)]
    seconds = sum(2 * layers * (end - start) + per_key * (end**2 - start**2) / 2 for start, end in spans) / flops
    for step in range(1, max(request.max_tokens for request in requests)):
        contexts = [len(request.prompt) + step for request in requests if request.max_tokens > step]
        read = weights * width + kv_bytes * (shared + sum(context - shared for context in contexts))
        seconds += max(read / bandwidth, (2 * weights * len(contexts) + per_key * sum(contexts)) / flops)
    return seconds


def _best(run: Callable[[], object]) -> float:
    times = []
    for _ in range(10):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)
