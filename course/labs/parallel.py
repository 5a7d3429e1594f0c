"""Lab 10: a decode step on real processes, one for each rank. They wait for each other, so this goes by the wall."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist

from course import solution, working_copy
from course.labs.bench import MB, Bench, Refused
from course.labs.table import Pair, Row
from course.stages import Stage

STEPS = 10


def wall_ms(work: Callable[[], object], tries: int) -> float:
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e3 * median(times)


def decode_ms(mine: Any, model: Any) -> float:
    model.stop_token = -1
    engine = mine.PagedEngine(model, num_blocks=1)
    engine.add([1], STEPS)
    return wall_ms(engine.step, STEPS)


def run_rank(rank: int, size: int, path: Path, borrowed: list[Stage], model_name: str, folder: str) -> None:
    torch.set_num_threads(1)
    mine = working_copy.load(path)
    for stage in borrowed:
        working_copy.borrow(mine, stage)
    config, weights, _ = solution.load(model_name)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=size)
    all_reduce = Mock(wraps=dist.all_reduce)
    model = mine.ShardedModel(config, weights, rank, size, all_reduce)
    del weights
    x = torch.zeros(1, config["hidden_size"])
    lone_ms = wall_ms(lambda: dist.all_reduce(x), 100)
    step_ms = decode_ms(mine, model)
    held = model.head.nbytes + sum(w.nbytes for layer in model.layers for w in layer.values() if w.dim() == 2)
    dist.destroy_process_group()
    if rank == 0:  # No rank holds more than the first.
        torch.save((held, all_reduce.call_count // STEPS, lone_ms, step_ms), f"{folder}/result")


def tensor_parallelism(bench: Bench, sizes: list[int]) -> Iterator[Row]:
    if max(sizes) > (heads := bench.config["num_key_value_heads"]):
        raise Refused(f"Each rank needs a key/value head, and this model has {heads}. Use at most {heads} ranks.")
    print("One sequence decodes. Each rank is a process with one thread, and takes some seconds to start.")
    alone_ms = decode_ms(bench.mine, bench.model())
    for size in sizes:
        held, count, lone_ms, step_ms = bench.weight_bytes, 0, 0.0, alone_ms
        if size > 1:
            with tempfile.TemporaryDirectory() as folder:
                shared = (size, bench.path, bench.borrowed, bench.model_name, folder)
                torch.multiprocessing.spawn(run_rank, shared, nprocs=size)
                held, count, lone_ms, step_ms = torch.load(f"{folder}/result")
        predicted = 2 * bench.config["num_hidden_layers"] + 1 if size > 1 else 0
        yield {
            "ranks": size,
            "rank 0's weights, MB": Pair(bench.weight_bytes / size / MB, held / MB),
            "all-reduces": Pair(predicted, count),
            "one alone, ms": lone_ms,
            "a step, ms": Pair(alone_ms / size + predicted * lone_ms, step_ms),
        }
