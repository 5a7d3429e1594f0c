"""CUDA graphs for decode steps, which are otherwise bound by the cost of launching a few hundred small kernels.

A graph replays fixed shapes at fixed addresses. So start-up captures one for each of a few numbers of rows and
lengths of context. A step is filled up to the next of those, and its indices are copied into that graph's tensors.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from minidist.common.plans import Chunk
from minidist.model.batch import Batch, make_batch
from minidist.ops.attention.flash import SHORT_RUN, FlashAttention
from minidist.ops.probe import agrees

if TYPE_CHECKING:
    from minidist.worker.runner import ModelRunner

# Up to about 64 rows a step is bound by reading the weights, so filler is free. Past 256 launches no longer matter.
ROWS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)
# The kernel spreads the longest possible context over the card, so one graph for all would idle on a short one.
CONTEXTS = (1024, 4096, 16384, 65536)


class Graph(NamedTuple):
    rows: int
    context: int
    kernels: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    def __init__(self, runner: "ModelRunner") -> None:
        self._runner = runner
        self._graphs: list[Graph] = []  # Smallest first.

    def replay(self, chunks: Sequence[Chunk]) -> Tensor | None:
        """The hidden states, valid until the next call. None if no graph suits this step."""
        lengths, context = [len(chunk.token_ids) for chunk in chunks], max(chunk.end for chunk in chunks)
        graph = next((each for each in self._graphs if each.rows >= sum(lengths) and each.context >= context), None)
        if graph is None or max(lengths) > SHORT_RUN:
            return None
        filled = [*chunks, *[self._runner.filler(1)] * (graph.rows - sum(lengths))]
        inputs = _inputs(self._runner.make_batch(filled))
        if len(inputs) != len(graph.inputs) or any(map(_outgrows, inputs, graph.inputs)):
            return None  # It gathers more blocks than the graph does.
        for fixed, fresh in zip(graph.inputs, inputs, strict=True):
            # Block tables may be shorter than the graph's. What is left of older ones lies past every key's length.
            fixed[..., : fresh.shape[-1]].copy_(fresh)
        graph.kernels.replay()
        return graph.output

    def capture(self, most_rows: int, longest_context: int) -> bool:
        """Whether the graphs could be captured, and a replay of another step agrees with running it."""
        runner = self._runner
        step = [runner.filler(1)._replace(token_ids=range(min(2, most_rows)))]
        runner.zero_opened_blocks(step)

        def replayed() -> Tensor:
            # When a capture fails, torch leaves the capture's stream current. This puts ours back.
            with torch.cuda.stream(torch.cuda.current_stream(runner.device)):
                self._capture_all(most_rows, longest_context)
            hidden = self.replay(step)
            assert hidden is not None
            return hidden[: len(step[0].token_ids)]

        return agrees("CUDA graphs", replayed, lambda: runner.model.forward(runner.make_batch(step)), tolerance=0.1)

    def _capture_all(self, most_rows: int, longest_context: int) -> None:
        # Only one graph runs at a time, so they share their memory. With the largest first, the others fit in its.
        runner, memory = self._runner, torch.cuda.graph_pool_handle()
        # A window's keys are counted here as if it forgot none, since a graph's sizes must be upper bounds.
        groups = [group._replace(kind=group.kind._replace(window=None)) for group in runner.groups]
        for rows in reversed(_up_to(ROWS, min(most_rows, ROWS[-1]))):
            runner.forward([runner.filler(1)] * rows)  # Libraries set themselves up at first use, which is no kernel.
            for context in reversed(_up_to(CONTEXTS, longest_context)):
                if chunks := self._largest_step(rows, context):
                    batch, kernels = make_batch(chunks, groups), torch.cuda.CUDAGraph()
                    with torch.cuda.graph(kernels, pool=memory, capture_error_mode="thread_local"):
                        output = runner.model.forward(batch)
                    self._graphs.insert(0, Graph(rows, context, kernels, _inputs(batch), output))

    def _largest_step(self, rows: int, context: int) -> list[Chunk]:
        """Decodes at the end of `context`, or as near it as one attention call allows. Empty if not one can be."""
        size, filler, group = self._runner.block_size, self._runner.filler(1), self._runner.groups[0]
        assert issubclass(group.backend, FlashAttention)
        blocks_left = group.backend.most_blocks(group.geometry)
        if math.ceil(context / size) + rows - 1 > blocks_left:
            return []
        chunks = []
        for rows_after in reversed(range(rows)):
            count = int(min(math.ceil(context / size), blocks_left - rows_after))
            chunks.append(Chunk([0], min(context, count * size) - 1, [table * count for table in filler.tables]))
            blocks_left -= count
        return chunks


def _inputs(batch: Batch) -> list[Tensor]:
    """The tensors through which a step's content reaches the GPU."""
    inputs = [batch.token_ids, batch.positions]
    for attention in dict.fromkeys(attention for attention, _ in batch.caches.values()):
        inputs += [attention.slots, *(part for call in attention.calls for part in call if isinstance(part, Tensor))]
    return inputs


def _up_to(sizes: Sequence[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


def _outgrows(fresh: Tensor, fixed: Tensor) -> bool:
    return fresh.shape[-1] > fixed.shape[-1]
