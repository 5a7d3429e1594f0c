"""Counts what a GPU would do in a step, with no GPU: the bytes that it moves, its launches and its waits.

The real worker runs on the meta device, whose tensors have shapes and no data. Each op counts as one launch that
reads its inputs and writes its outputs once. The floor is the weights and the live KV, each read once.
"""

import argparse
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from benchmarks.harness import table
from minidist import SamplingParams
from minidist.common.options import ReplicaLayout
from minidist.common.plans import Chunk, Sampling, StepPlan
from minidist.model.decoder import Decoder
from minidist.model.families import describe
from minidist.model.loading.builder import Builder
from minidist.model.loading.checkpoint import DummyCheckpoint
from minidist.model.loading.matrices import WeightReader
from minidist.model.loading.stored import Index
from minidist.model.resolve import read_config
from minidist.ops import pick_linear
from minidist.ops.attention.flash import PAGE_SIZE, FlashAttention, PagedFlashAttention, kernel_takes_tables
from minidist.ops.quantized_cuda import CudaFp8Linear, CudaInt4Linear, CudaInt8Linear
from minidist.parallel.tensor import Shard
from minidist.worker.runner import ModelRunner
from minidist.worker.worker import Worker

LLAMA_8B = Path(__file__).parents[1] / "examples/models/llama-3.1-8b"
META, CONTEXT = torch.device("meta"), 1000
READ_BY_INDEX = {"index", "index_select", "gather", "embedding"}
WRITE_BY_INDEX = {"index_copy_", "index_put_", "index_add_"}


@dataclass
class Count:
    moved: int = 0  # Bytes.
    launches: int = 0
    waits: int = 0  # The host stops until the device has caught up.
    floor: int = 0


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = Count()
        self._uploaded = WeakIdKeyDictionary()  # What a tensor held on the host. Flash's traffic depends on it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, arguments = op.overloadpacket.__name__, tree_leaves((args, kwargs))
        inputs = [each for each in arguments if isinstance(each, Tensor) and each.is_meta]
        if inputs and name in ("item", "is_nonzero", "_local_scalar_dense"):
            self.count.waits += 1
            return 0
        if inputs and name in ("to", "_to_copy") and any(str(each) == "cpu" for each in arguments):
            self.count.waits += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if name == "_weight_int4pack_mm":  # torch 2.13's own rule for its shape fails on a plain meta tensor.
            result = args[0].new_empty(len(args[0]), 8 * len(args[1]))
        else:
            result = op(*args, **kwargs or {})  # Any other op that needs data raises here.
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor) and each.is_meta]
        if outputs and not inputs and name in ("to", "_to_copy"):
            self._uploaded[result] = args[0]
            self.count.waits += not any(each is True for each in arguments)  # Unless it is `non_blocking`.
        is_view = not op._schema.is_mutable and all(_lies_in(output, inputs) for output in outputs)
        if outputs and not is_view and "empty" not in name:
            self.count.launches += 1
            self.count.moved += self._moved(name, inputs, outputs, kwargs)
        return result

    def _moved(self, name: str, inputs: list[Tensor], outputs: list[Tensor], kwargs: Any) -> int:
        if name == "_flash_attention_forward":  # Each entry reads the keys and values that it sees.
            q, keys = inputs[:2]
            tokens = int(self._uploaded[kwargs["seqused_k"]].sum())
            return 2 * q.nbytes + 2 * tokens * math.prod(keys.shape[-2:]) * keys.itemsize
        if name in READ_BY_INDEX:
            return 2 * outputs[0].nbytes
        if name in WRITE_BY_INDEX:
            return 2 * inputs[-1].nbytes
        if name == "index_fill_":  # Of whole blocks, in the pool's third dimension.
            return inputs[0].nbytes // inputs[0].shape[2] * len(inputs[1])
        read = inputs[1:] if name == "copy_" else inputs
        return sum(map(_distinct_bytes, read + outputs))


def _lies_in(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor.untyped_storage() is other.untyped_storage() for other in others)


def _distinct_bytes(tensor: Tensor) -> int:
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


class ShapesOnly(DummyCheckpoint):
    def read(self, name: str, shape: tuple[int, ...] | None, index: Index = ()) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=META)[index]


@cache
def _model(folder: Path, quantization: str | None) -> Decoder:
    spec = describe(read_config(folder))
    reader = WeightReader(ShapesOnly(spec, META), torch.bfloat16, META, quantization)
    layers = [CudaFp8Linear, CudaInt8Linear, CudaInt4Linear]  # The meta device stands for a card with every op.
    with patch.multiple(pick_linear, tuned_layers=lambda _: layers, works=lambda *_: True):
        model = Builder(Decoder(Shard(spec, ReplicaLayout(), 0), torch.bfloat16), reader).build()
    # A quantized layer uploads its constants at first use, which in an engine is the warm-up.
    with Counting():
        model.logits(torch.empty(1, spec.hidden_size, dtype=model.dtype, device=META))
    return model


@torch.inference_mode()
def count_step(
    lengths: list[int],
    folder: Path = LLAMA_8B,
    quantization: str | None = None,
    gather: bool = False,
    fp8_cache: bool = False,
) -> Count:
    """A greedy step, with a chunk of each of these lengths that brings its sequence to `CONTEXT` tokens."""
    model, paged = _model(folder, quantization), kernel_takes_tables() and not gather and not fp8_cache
    attention, size = (PagedFlashAttention, PAGE_SIZE) if paged else (FlashAttention, 16)
    shard, width = model.shard, math.ceil(CONTEXT / size)
    cache_dtype = torch.uint8 if fp8_cache else model.dtype
    with patch("minidist.worker.runner.pick_attention", return_value=attention):
        runner = ModelRunner(model, META, cache_dtype, size, [len(lengths) * width], [0])
    sampling = Sampling(SamplingParams(temperature=0), seed=0)
    chunks = [
        Chunk([0] * length, CONTEXT - length, [list(range(index * width, (index + 1) * width))], sampling)
        for index, length in enumerate(lengths)
    ]
    with Counting() as counting:
        Worker(runner).execute(StepPlan([], chunks))
    # Of the embedding table a step reads a few rows, unless the table is also the head.
    unread = 0 if shard.spec.tied_embeddings else model.embedding.nbytes
    live_kv = len(lengths) * CONTEXT * shard.kv_numbers_per_token * cache_dtype.itemsize
    counting.count.floor = model.weight_bytes - unread + live_kv
    return counting.count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=LLAMA_8B, help="A folder with a config.json.")
    folder = parser.parse_args().model
    steps: dict[str, tuple[list[int], dict[str, Any]]] = {}
    for label, lengths in (("1 decode", [1]), ("128 decodes", [1] * 128)):
        steps[label] = lengths, {}
        steps |= {f"{label}, {bits} weights": (lengths, {"quantization": bits}) for bits in ("int8", "fp8", "int4")}
    steps["128 decodes, gathered"] = [1] * 128, {"gather": True}
    steps["128 decodes, fp8 cache"] = [1] * 128, {"fp8_cache": True}
    steps["128 decodes and 512 tokens of a prompt"] = [1] * 128 + [512], {}
    steps["8 decodes with 3 draft tokens each"] = [4] * 8, {}
    counts = {label: count_step(lengths, folder, **options) for label, (lengths, options) in steps.items()}

    print(f"{folder.name} in bf16, contexts of {CONTEXT:,} tokens, torch {torch.__version__}. Counted, not timed.\n")
    table(
        ["Step", "GB moved", "Floor, GB", "Ratio", "Launches", "Synchronisations"],
        [
            [label, f"{c.moved / 1e9:.1f}", f"{c.floor / 1e9:.1f}", f"{c.moved / c.floor:.2f}", c.launches, c.waits]
            for label, c in counts.items()
        ],
    )
    ratio = counts["128 decodes"].moved / counts["128 decodes"].floor
    print(f"128 sequences of {CONTEXT:,} tokens, bytes moved over the weights and the live KV: {ratio:.2f}")


if __name__ == "__main__":
    main()
