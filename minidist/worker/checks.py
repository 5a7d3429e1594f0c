"""What is checked before a rank serves: that its weights will fit, and that an untried device computes rightly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from minidist.common.errors import InvalidArgument
from minidist.common.options import format_size
from minidist.common.plans import Assignment, Chunk
from minidist.model.decoder import Decoder
from minidist.model.loading.load import expected_weight_bytes
from minidist.platform.devices import device_type, pick_dtype
from minidist.platform.host import host_memory
from minidist.worker.runner import ModelRunner

USABLE = 0.8  # Of the free memory, by weights that we recommend. Loading and the KV cache need the rest.
LARGEST_ERROR = 0.2  # Rounding to 16 bits or fewer gives a few percent. A faulty kernel gives about 1.


def check_fit(ranks: Sequence[Assignment], device: torch.device, dtype: torch.dtype, free: int, what: str) -> None:
    """Refuses weights that take more than `free` bytes, and names the first quantization that would fit."""

    def size(rounding: Any) -> int:
        options = replace(ranks[0].options, quantization=rounding) if rounding else ranks[0].options
        return sum(expected_weight_bytes(replace(rank, options=options), device, dtype) for rank in ranks)

    if size(None) <= free:
        return
    advice = "Use a smaller model, or more devices with tensor_parallel_size."
    if rounding := next((name for name in ("int8", "int4") if size(name) <= USABLE * free), None):
        advice = f"With quantization={rounding!r} (--quantization {rounding}) they take {format_size(size(rounding))}."
    shortage = f"{what} take {format_size(size(None))}, but {format_size(free)} is free on {device}."
    raise InvalidArgument(f"{shortage} {advice}")


def check_fit_before_download(base: Assignment) -> None:
    """In the driver, for all of its ranks together. It asks a GPU only for its size, since more would open it."""
    options, device = base.options, torch.device(device_type(base.options.device))
    ranks = [replace(base, layout=layout, rank=rank) for layout in options.replicas() for rank in range(layout.size)]
    free = host_memory()[0]
    if device.type == "cuda":
        cards = range(min(len(ranks), torch.cuda.device_count()))
        total = sum(torch.cuda.get_device_properties(card).total_memory for card in cards)
        free = int(total * options.gpu_memory_utilization)
    dtype = pick_dtype(options.dtype, device, base.spec.saved_dtype)
    check_fit(ranks, device, dtype, free, "Nothing was downloaded. The model's weights")


def small_steps(model: Decoder, device: torch.device) -> torch.Tensor:
    """What the model makes of a short prompt, and then of one more token, which reads the cache."""
    groups, tokens = len(model.shard.spec.cache_groups), range(min(12, model.shard.spec.max_positions - 1))
    runner = ModelRunner(model, device, model.dtype, 16, [1] * groups, [0] * groups)
    for chunk in (Chunk(tokens, 0, [[0]] * groups), Chunk([0], len(tokens), [[0]] * groups)):
        hidden = runner.forward([chunk])
    assert hidden is not None
    states = model.final_states(hidden)
    logits = model.logits(states) if model.shard.spec.has_head else None
    return (states if logits is None else logits).float().cpu()


def check_against_cpu(model: Decoder, device: torch.device, on_cpu: torch.Tensor) -> None:
    """A faulty kernel raises nothing, and would only give wrong answers. `on_cpu` is what `small_steps` gave there."""
    error = (small_steps(model, device) - on_cpu).norm() / on_cpu.norm()
    if not error <= LARGEST_ERROR:  # A NaN fails this too.
        raise InvalidArgument(
            f"On {device}, with torch {torch.__version__}, a small step of this model is off by {error:.0%} from the "
            "CPU's. Use device='cpu', or try dtype='float32' or another version of torch.",
            "device",
        )
