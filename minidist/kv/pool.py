"""The memory behind the scheduler's block numbers: this rank's layers and heads of one cache group's blocks."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from minidist.common.plans import Copy
from minidist.platform.devices import upload

BATCH_BYTES = 64 * 2**20  # Copies go in batches of this size, which bounds their staging memory.


class KVPool:
    def __init__(
        self, block_shape: tuple[int, ...], num_blocks: int, host_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """block_shape: [L, 2, ...] for keys and values, or [L, 1, ...] for states. On a CPU, only use takes memory."""
        layers, halves, *page = block_shape
        self.blocks = torch.empty(layers, halves, num_blocks, *page, dtype=dtype, device=device)
        # Pinned memory would be copied faster, but it is all taken at once, and some systems refuse that much.
        self.host = torch.empty(host_blocks, *block_shape, dtype=dtype)
        self._batch = max(1, BATCH_BYTES // max(1, math.prod(block_shape) * dtype.itemsize))
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, copies: Sequence[Copy]) -> None:
        """Order matters only between directions, so each run of one direction is a batch."""
        for direction, run in groupby(copies, key=lambda copy: copy.direction):
            if direction == "on_device":  # One may read what the one before it wrote.
                for copy in run:
                    self.blocks[:, :, copy.target] = self.blocks[:, :, copy.source]
                continue
            moves = list({copy.target: copy.source for copy in run}.items())  # The last copy to a block wins.
            for start in range(0, len(moves), self._batch):
                targets, sources = zip(*moves[start : start + self._batch], strict=True)
                (self._to_host if direction == "to_host" else self._to_device)(sources, targets)

    def zero(self, blocks: Sequence[int]) -> None:
        self.blocks.index_fill_(2, self._index(blocks), 0)

    def read(self, blocks: Sequence[int], layers: slice, heads: slice) -> Tensor:
        """Part of some blocks, packed in host memory. Another thread may call this while a step runs."""
        if self.blocks.is_cuda:  # A new thread starts on the first card, and would open a context of 0.5 GB there.
            torch.cuda.set_device(self.blocks.device)
        staged = self.staging(len(blocks), layers, heads)
        with torch.cuda.stream(self._side_stream):  # So that it does not queue behind the step.
            for start in range(0, len(blocks), self._batch):
                batch = slice(start, start + self._batch)
                part = self.blocks[layers, :, :, :, heads].index_select(2, self._index(blocks[batch]))
                staged[batch] = part.movedim(2, 0)
        return staged

    @torch.inference_mode()
    def write(self, blocks: Sequence[int], layers: slice, heads: slice, staged: Tensor) -> None:
        """The reverse of `read`. Call it between steps."""
        for block, content in zip(blocks, staged, strict=True):
            self.blocks[layers, :, block, :, heads].copy_(content)

    def staging(self, count: int, layers: slice, heads: slice) -> Tensor:
        """Host memory for part of `count` blocks."""
        shape = self.blocks[layers, :, 0, :, heads].shape
        return torch.empty(count, *shape, dtype=self.blocks.dtype)

    def _to_host(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        gathered = self.blocks.movedim(2, 0).index_select(0, self._index(sources))
        for target, content in zip(targets, gathered, strict=True):
            self.host[target].copy_(content)

    def _to_device(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        gathered = torch.stack([self.host[source].to(self.blocks.device) for source in sources], 2)
        self.blocks.index_copy_(2, self._index(targets), gathered)

    def _index(self, blocks: Sequence[int]) -> Tensor:
        return upload(blocks, self.blocks.device)
