"""Pipeline parallelism: a stage gets the hidden states from the one before, runs its layers, and passes them on.

Every stage gets the same plan from the driver, so only the hidden states travel between stages. One step keeps only
one stage busy at a time. So the scheduler keeps a step in flight for each stage, each with sequences of its own.
`Shard.layers` in `tensor.py` says which layers a stage has.
"""

import pickle
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from minidist.common.plans import ChunkResult
from minidist.parallel.groups import Group

if TYPE_CHECKING:
    from minidist.model.batch import Batch
    from minidist.model.decoder import Decoder


def receive_hidden(model: "Decoder", batch: "Batch", stages: Group) -> Tensor | None:
    """[T, E] from the stage before. `stages` has the rank at this one's place in every stage."""
    if stages.rank == 0:
        return None
    incoming = batch.token_ids.new_empty(len(batch.token_ids), model.shard.spec.hidden_size, dtype=model.dtype)
    return stages.receive(incoming, stages.rank - 1)


def send_hidden(hidden: Tensor, stages: Group) -> None:
    if stages.rank < stages.size - 1:
        stages.send(hidden, stages.rank + 1)


def pass_results_on(results: list[ChunkResult], stages: Group, device: torch.device) -> None:
    """Only the last stage answers the driver. So each adds what its layers' hooks found to the earlier stages'."""
    if stages.rank > 0:
        size = stages.receive(torch.empty(1, dtype=torch.int64, device=device), stages.rank - 1)
        data = stages.receive(torch.empty(int(size), dtype=torch.uint8, device=device), stages.rank - 1)
        for result, earlier in zip(results, pickle.loads(data.cpu().numpy().data), strict=True):
            result.hidden_states |= earlier.hidden_states
            result.error = earlier.error or result.error
    if stages.rank < stages.size - 1:
        data = torch.frombuffer(bytearray(pickle.dumps(results)), dtype=torch.uint8).to(device)
        stages.send(torch.tensor([len(data)], device=device), stages.rank + 1)
        stages.send(data, stages.rank + 1)
