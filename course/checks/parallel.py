"""Stage 10: tensor parallelism, with a thread for each rank. Its messages give reasons, and leave the cuts to find."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from course import solution
from course.checks.expect import (
    D,
    G,
    H,
    V,
    close,
    config,
    expect,
    expect_close,
    expect_equal,
    expect_shape,
    prompt,
    randn,
    serve,
    tiny,
    weights,
)

HEADS = (
    f"There are {H} query heads and {G} key/value heads, of {D} channels each. A head cannot be cut, and a query head\n"
    "must be on the same rank as the key/value head that it reads. What is the smallest unit, and how many are there?"
)
CHANNELS = "The MLP's channels do not depend on each other, so any one of them can be a unit."
UNITS = dict.fromkeys(["q_proj", "k_proj", "v_proj"], HEADS) | dict.fromkeys(["gate_proj", "up_proj"], CHANNELS)
UNITS["o_proj"] = "Its inputs are what this rank's query heads found, so it needs the same units as q_proj."
UNITS["down_proj"] = "Its inputs are this rank's channels of the MLP, so it needs the same units as up_proj."


def tensor_parallelism(mine: Any) -> None:
    cuts(mine)
    shard(mine)
    x, weight, logits = randn(2, 8), randn(5, 8, seed=1), randn(2, V)

    def model(rank: int, size: int, all_reduce: Any) -> Any:
        return mine.ShardedModel(config(), weights(), rank, size, all_reduce)

    def project(rank: int, all_reduce: Any) -> Any:
        return model(rank, 2, all_reduce).project_back(x.chunk(2, dim=1)[rank], weight.chunk(2, dim=1)[rank])

    for rank, result in enumerate(on_ranks(2, project)):
        hint = "Each rank's product is one term of a sum. self.all_reduce adds them up in place, and returns nothing."
        expect_close(f"project_back's result on rank {rank}", result, x @ weight.T, hint)

    def gather(rank: int, all_reduce: Any) -> Any:
        return model(rank, 3, all_reduce).gather_logits(logits.tensor_split(3, dim=1)[rank].clone())

    for rank, result in enumerate(on_ranks(3, gather)):
        hint = (
            f"The {V} tokens are dealt out to 3 ranks as column_parallel does it: 22, 21 and 21.\n"
            "A sum puts the parts side by side if each rank has zeros wherever another has logits."
        )
        expect_close(f"gather_logits' result on rank {rank}", result, logits, hint)

    def generate(rank: int, all_reduce: Any) -> None:
        engine = mine.SpeculatingEngine(model(rank, 2, all_reduce))
        serve(engine, [(prompt(5), 3), (prompt(11), 2)], "Two ranks must give the same tokens as one.")

    on_ranks(2, generate)


def cuts(mine: Any) -> None:
    weight = torch.arange(100.0).view(10, 10)
    for name, axis, side in ("column_parallel", 0, "outputs"), ("row_parallel", 1, "inputs"):
        for num_units, size, ends in (10, 2, [0, 5, 10]), (5, 2, [0, 6, 10]), (10, 4, [0, 3, 6, 8, 10]):
            for rank in range(size):
                first, count = ends[rank], ends[rank + 1] - ends[rank]
                what = f"{name}(a [10, 10] matrix, num_units={num_units}, rank={rank}, size={size})"
                got = getattr(mine, name)(weight.clone(), num_units, rank, size)
                expect(
                    not (isinstance(got, Tensor) and close(got, weight.narrow(1 - axis, first, count))),
                    f"{what} cut the other dimension.\nMegatron's names are for a matrix of [inputs, outputs], and "
                    f"PyTorch stores the transpose. Cut the {side}.",
                )
                hint = f"This rank should get {side} {first} to {first + count - 1}. A unit is {10 // num_units} wide."
                expect_close(what, got, weight.narrow(axis, first, count), hint)


def shard(mine: Any) -> None:
    whole = tiny(solution).layers[0]
    for size, rank in (2, 0), (2, 1), (3, 1), (1, 0):
        model = mine.ShardedModel.__new__(mine.ShardedModel)  # Its __init__ would use shard's result unchecked.
        mine.Model.__init__(model, config(), weights())
        model.rank, model.size, model.vocab_size = rank, size, V
        got = model.shard(whole.copy(), rank, size)
        expect(isinstance(got, dict), f"shard should return a dict, but returned {got!r:.80}.")
        expect_equal("The names that shard returns", sorted(got), sorted(whole), "A rank needs every weight's name.")
        for name, wanted in solution.ShardedModel(config(), weights(), rank, size, print).layers[0].items():
            part = expect_shape(f"shard's {name}", got[name], None)
            what = f"{name} is {list(whole[name].shape)}, and rank {rank} of {size} got {list(part.shape)} of it."
            expect(close(part, wanted), f"{what}\n{why_not(name, part, whole[name])}")


def why_not(name: str, part: Tensor, whole: Tensor) -> str:
    """What is wrong with this part of a weight, as a reason from which the right cut follows."""
    if name not in UNITS:
        return "A norm takes all E channels of x, and every rank has the whole x."
    if part.shape == whole.shape:
        return "That is the whole matrix, so every rank would do the same work."
    if part.dim() != 2:
        return "It must still be a matrix."
    if name in ("o_proj", "down_proj") and len(part) != len(whole):
        return "That cuts its outputs. But this rank has computed only some of its inputs, and cannot see the others."
    if name not in ("o_proj", "down_proj") and part.shape[1] != whole.shape[1]:
        return "That cuts its inputs, so each output is a partial sum. But a softmax or SiLU needs the finished sum."
    return f"That is the right dimension, but not the right part.\n{UNITS[name]}"


def on_ranks(size: int, work: Callable[[int, Callable[[Tensor], None]], Any]) -> list[Any]:
    """The results of work(rank, all_reduce), with a thread for each rank."""
    parts: dict[int, Tensor] = {}
    results: dict[int, Any] = {}
    errors: list[Exception] = []
    barrier = threading.Barrier(size)

    def run(rank: int) -> None:
        def all_reduce(tensor: Tensor) -> None:
            parts[rank] = tensor.clone()
            barrier.wait()
            expect(not results, f"Rank {rank} waited in all_reduce, but another rank never called it. All ranks must.")
            terms = [parts[other] for other in range(size)]
            shapes = [list(term.shape) for term in terms]
            expect(shapes == shapes[:1] * size, f"all_reduce adds tensors of one shape, but the ranks gave {shapes}.")
            tensor.copy_(torch.stack(terms).sum(0))
            barrier.wait()

        try:
            results[rank] = work(rank, all_reduce)
            barrier.wait()  # This wakes a rank that is in an all_reduce of its own.
        except threading.BrokenBarrierError:
            pass  # The rank that broke it has said why.
        except Exception as error:
            errors.append(error)
            barrier.abort()

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(0.1)  # An endless wait would not notice the checks' time limit.
    if errors:
        raise errors[0]
    return [results[rank] for rank in range(size)]
