"""CUDA graphs for decode steps, which are otherwise bound by the cost of launching a few hundred small kernels.

A graph replays fixed shapes at fixed addresses. So a step is padded to a bucket, the first step of each shape is
captured, and later ones copy their indices into that step's tensors.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from minidist.model.decoder import Batch
from minidist.ops.attention.cuda import FlashAttention

MOST_GRAPHS = 256


class DecodeGraphs:
    def __init__(self, forward: Callable[[Batch], Tensor]) -> None:
        self._forward = forward
        self._memory = torch.cuda.graph_pool_handle()  # One pool for all: only one graph runs at a time.
        self._graphs: dict[tuple[object, ...], tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}

    def __call__(self, batch: Batch) -> Tensor:
        """The result is valid until the next call."""
        inputs, key = graph_inputs(batch)
        if key not in self._graphs:
            output = self._forward(batch)  # This step's answer, and the warm-up that a capture needs.
            if len(self._graphs) < MOST_GRAPHS:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
                    self._graphs[key] = graph, batch, self._forward(batch)
            return output
        graph, captured, output = self._graphs[key]
        for fixed, fresh in zip(graph_inputs(captured)[0], inputs, strict=True):
            fixed.copy_(fresh)
        graph.replay()
        return output


def graph_inputs(batch: Batch) -> tuple[list[Tensor], tuple[object, ...]]:
    """The tensors through which a step's content reaches the GPU, and all else about it that a graph bakes in."""
    assert isinstance(batch.attention, FlashAttention)
    fields = [field for call in batch.attention.calls for field in call]
    tensors = [batch.token_ids, batch.positions, batch.attention.slots, *(f for f in fields if isinstance(f, Tensor))]
    return tensors, tuple(field.shape if isinstance(field, Tensor) else field for field in fields)
