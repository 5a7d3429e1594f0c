"""Resident memory of worker processes, beyond that of one with a tiny model. Linux only."""

import re
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import LARGER_MODEL, MODEL, machine, shrunken_model, table
from benchmarks.scaling import generate
from minidist import LLM
from minidist.common.options import ReplicaLayout
from minidist.parallel.tensor import Shard


def resident(llm: LLM, field: str) -> int:
    """The most among the ranks. VmRSS is now, and VmHWM is the peak so far."""
    texts = [Path(f"/proc/{worker.pid}/status").read_text() for worker in llm.stats().workers]
    return max(int(re.findall(rf"{field}:\s+(\d+)", text)[0]) for text in texts) * 1024


def empty_worker() -> int:
    with shrunken_model() as small, LLM(small, load_format="dummy", worker_processes=True) as llm:
        return resident(llm, "VmRSS")


def whole_size(llm: LLM) -> int:
    rank = llm.ranks()[0]
    whole = Shard(rank.assignment.spec, ReplicaLayout(), 0)
    return whole.num_parameters * (4 if rank.ready.dtype == "float32" else 2)


def main() -> None:
    empty = empty_worker()
    print(f"On {machine()}. A worker with a tiny model takes {empty / 2**20:.0f} MiB.\n")
    rows = []
    for model, label, options in [
        (MODEL, "one rank", {}),
        (MODEL, "int8", {"quantization": "int8"}),
        (LARGER_MODEL, "one rank", {}),
        (LARGER_MODEL, "int8", {"quantization": "int8"}),
        (LARGER_MODEL, "TP 2", {"tensor_parallel_size": 2}),
        (LARGER_MODEL, "PP 2", {"pipeline_parallel_size": 2}),
    ]:
        with LLM(model, worker_processes=True, **options) as llm:
            shares = [f"{(resident(llm, field) - empty) / whole_size(llm):.2f}x" for field in ("VmRSS", "VmHWM")]
        rows.append([f"{model.split('/')[-1]}, {label}", *shares])
    table(["Against the whole model's weights", "Loaded", "Peak while loading"], rows)

    with LLM(MODEL, worker_processes=True) as llm:
        generate(llm, workloads.make("chat", 0) + workloads.make("long", 0)[:2])
        (blocks,) = llm._engine.router.schedulers[0].cache.groups
        ready = llm.ranks()[0].ready
        beyond = resident(llm, "VmHWM") - ready.weight_bytes - len(blocks.device.cached) * ready.pools[0].block_bytes
    print(f"Peak on chat and long together, beyond the weights and the cached blocks: {beyond / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
