"""Decode attention that reads the pool in place, as two embedding bags.

An embedding bag is a weighted sum of table rows picked by index. Both halves of attention are that:
    scores = sum over channels of q[channel] * (that channel's keys in one block)
    output = sum over tokens   of p[token]   * (that token's value)

Between the two lies a list of C *cells*, each the S scores of one head against one block. Softmax needs rectangles,
so sequences of similar length form a group, padded to its longest. A padding cell is an empty bag and reads nothing.

Sequences that begin with the same blocks form a group too. Their common cells are left empty and filled by one
matrix product, so a shared prefix is read once and not once for each of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from minidist.messages import Chunk
from minidist.ops.attention.plain import Geometry, Ints, visible
from minidist.ops.attention.tiles import Pages

Placed = tuple[int, Chunk]  # A decode, and its row in the step.
MOST_PADDING = 1024  # Tokens. Padding a group by more than this costs more than the ops of another group.
LEAST_SHARING = 2048  # Tokens saved. Sharing a prefix for less does not pay for the two products.


@dataclass
class Group:
    """Its cells form a grid [G, B, R, width]."""

    members: list[Placed]
    shared: int  # Leading blocks that all members have in common.
    width: int
    cells: slice
    rows: Tensor | None = None  # Only with shared blocks, like `prefix`.
    prefix: Pages | None = None


class Decodes:
    """Where one step's decodes find their keys and values. Built once a step; every layer reuses it."""

    def __init__(self, decodes: list[Placed], num_rows: int, geometry: Geometry) -> None:
        self.geometry, self.num_rows = geometry, num_rows
        heads, kv_heads, size, dim = geometry.heads, geometry.kv_heads, geometry.block_size, geometry.head_dim
        self.groups = list(_form_groups(decodes, geometry))
        row, head, block, self._first_key, self._position = np.hstack([_cells(g, geometry) for g in self.groups])
        page = block * kv_heads + head // (heads // kv_heads)

        filled = np.flatnonzero(block >= 0)
        self.queries = _int32(row[filled] * (heads + 2 * kv_heads) + head[filled])  # Rows of qkv, viewed as [-1, D].
        self.key_rows = (_int32(page[filled] * dim)[:, None] + torch.arange(dim, dtype=torch.int32)).flatten()
        self.key_offsets = _offsets((block >= 0) * dim)

        # The second bag has one entry for each (row, head) of the whole step, so its result is the layer's output.
        outputs = row[filled] * heads + head[filled]
        in_order = filled[np.argsort(outputs, kind="stable")]
        first_value = (page[in_order] + geometry.num_blocks * kv_heads) * size
        self.filled = None if np.array_equal(in_order, np.arange(len(block))) else _int32(in_order)
        self.value_rows = (_int32(first_value)[:, None] + torch.arange(size, dtype=torch.int32)).flatten()
        self.value_offsets = _offsets(np.bincount(outputs, minlength=num_rows * heads) * size)

        self.scores = torch.empty(len(block), size, dtype=geometry.dtype)  # [C, S]
        self.grids = [self.scores[group.cells].view(kv_heads, -1, group.width * size) for group in self.groups]
        self.sharing = [(group, grid) for group, grid in zip(self.groups, self.grids, strict=True) if group.shared]
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, qkv: Tensor, cache: Tensor, window: int | None) -> Tensor:
        """Returns [T, H * D], with zeros in the rows that are not decodes."""
        geometry = self.geometry
        weights = qkv.view(-1, geometry.head_dim).index_select(0, self.queries)
        products = _bag(cache.view(-1, geometry.block_size), self.key_rows, self.key_offsets, weights)
        torch.add(self._mask(window), products, alpha=geometry.scale, out=self.scores)
        shared_values = [self._score_prefix(group, grid, qkv, cache) for group, grid in self.sharing]
        for grid in self.grids:
            torch.softmax(grid, -1, out=grid)

        # Unwritten slots get weight 0, and 0 * NaN is NaN: this is why a new block is zeroed.
        shares = self.scores if self.filled is None else self.scores.index_select(0, self.filled)
        output = _bag(cache.view(-1, geometry.head_dim), self.value_rows, self.value_offsets, shares)
        output = output.view(self.num_rows, -1)
        for (group, grid), values in zip(self.sharing, shared_values, strict=True):
            assert group.rows is not None
            mixed = torch.bmm(grid[..., : values.shape[1]], values).view(geometry.kv_heads, len(group.rows), -1)
            output.index_add_(0, group.rows, mixed.transpose(0, 1).flatten(1))
        return output

    def _score_prefix(self, group: Group, grid: Tensor, qkv: Tensor, cache: Tensor) -> Tensor:
        """Add the scores of the shared blocks to the grid, and return those blocks' values."""
        assert group.prefix is not None and group.rows is not None
        keys, values = group.prefix(cache)
        queries = qkv.index_select(0, group.rows)[:, : self.geometry.heads].unflatten(1, (len(keys), -1))
        scores = torch.bmm(queries.transpose(0, 1).flatten(1, 2), keys)  # [G, B * R, K]
        grid[..., : keys.shape[2]].add_(scores, alpha=self.geometry.scale)
        return values

    def _mask(self, window: int | None) -> Tensor:
        """[C, S]: 0 where a key is visible, and -inf where not."""
        if window not in self._masks:
            keys = _int32(self._first_key)[:, None] + torch.arange(self.geometry.block_size, dtype=torch.int32)
            seen = visible(_int32(self._position)[:, None], keys, window)
            self._masks[window] = torch.full_like(self.scores, -torch.inf).masked_fill_(seen, 0)
        return self._masks[window]


def _form_groups(decodes: list[Placed], geometry: Geometry) -> Iterator[Group]:
    size = geometry.block_size
    by_first_block: dict[int, list[Placed]] = defaultdict(list)
    for placed in decodes:
        by_first_block[placed[1].blocks[0]].append(placed)
    by_prefix: dict[tuple[int, ...], list[Placed]] = defaultdict(list)
    for family in by_first_block.values():
        columns = zip(*(chunk.blocks[: chunk.start // size] for _, chunk in family), strict=False)
        common = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)] if len(family) > 1 else []
        by_prefix[tuple(common) if len(common) * size * (len(family) - 1) >= LEAST_SHARING else ()] += family

    first_cell = 0
    for prefix, family in by_prefix.items():
        for members in _by_length(family, size):
            width = members[0][1].start // size + 1
            cells = slice(first_cell, first_cell := first_cell + len(members) * geometry.heads * width)
            group = Group(members, len(prefix), width, cells)
            if prefix:
                group.rows, group.prefix = torch.tensor([row for row, _ in members]), Pages(prefix, geometry)
            yield group


def _by_length(family: list[Placed], size: int) -> Iterator[list[Placed]]:
    """Runs of similar length, each with its longest first."""
    members: list[Placed] = []
    padding = 0
    for row, chunk in sorted(family, key=lambda placed: -placed[1].start):
        padding += (members[0][1].start // size - chunk.start // size) * size if members else 0
        if padding > MOST_PADDING * (1 + len(members) // 8):
            yield members
            members, padding = [], 0
        members.append((row, chunk))
    yield members


def _cells(group: Group, geometry: Geometry) -> Ints:
    """[5, cells]: each cell's row, head, block (-1 if its bag is empty), first key position and query position."""
    size = geometry.block_size
    tables = np.full((len(group.members), group.width), -1)
    for table, (_, chunk) in zip(tables, group.members, strict=True):
        table[group.shared : chunk.start // size + 1] = chunk.blocks[group.shared : chunk.start // size + 1]
    cells = np.empty((5, geometry.kv_heads, len(tables), geometry.heads // geometry.kv_heads, group.width), np.int64)
    cells[0] = np.array([row for row, _ in group.members])[:, None, None]
    cells[1] = np.arange(geometry.heads).reshape(geometry.kv_heads, 1, -1, 1)
    cells[2] = tables[:, None]
    cells[3] = np.arange(group.width) * size
    cells[4] = np.array([chunk.start for _, chunk in group.members])[:, None, None]
    return cells.reshape(5, -1)


def _bag(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """`F.embedding_bag(mode="sum", include_last_offset=True)`, less its Python checks, which outlast a small bag."""
    return torch.embedding_bag(table, rows, offsets, False, 0, False, weights.view(-1), True)[0]


def _offsets(counts: Ints) -> Tensor:
    return _int32(np.concatenate([[0], counts.cumsum()]))


def _int32(numbers: Ints) -> Tensor:
    return torch.from_numpy(numbers.astype(np.int32))
