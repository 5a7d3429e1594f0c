"""Tensor parallelism, as in Megatron-LM: who holds which rows and columns of each matrix. Nothing must divide evenly.

A matrix is stored as [outputs, inputs], and attention and the MLP are each a pair of them.

- The first fans out (q, k and v; or gate and up). It is cut by its *outputs*, so each rank computes some heads, or
  some of the MLP's width, from the whole input. What follows it treats each head or channel alone, and needs no peer.
- The second fans back in (out; or down). It is cut by its *inputs*, which are just the outputs that the rank has. Each
  rank's product is then one term of a sum, and `all_reduce` in `model/decoder.py` adds the terms up.

So a layer costs two all-reduces, and each rank caches only its own KV heads. Megatron-LM writes a matrix as [inputs,
outputs], and so calls the first "column parallel" and the second "row parallel".

The embedding and the head are cut by the rows of the vocabulary. The embedding costs one more all-reduce, and the
first rank gathers the logits.
"""

from dataclasses import dataclass
from typing import NamedTuple

from minidist.common.errors import InvalidArgument
from minidist.common.options import ReplicaLayout
from minidist.common.spec import CacheKind, ModelSpec


class Cut(NamedTuple):
    """A rank's part of an [outputs, inputs] matrix."""

    rows: slice = slice(None)
    columns: slice = slice(None)
    has_bias: bool = True

    def below(self, num_rows: int) -> "Cut":
        """The same part in a fused matrix, where `num_rows` rows of other projections come first."""
        return self._replace(rows=slice(self.rows.start + num_rows, self.rows.stop + num_rows))


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model. A replica is `pp` stages of `tp` ranks each."""

    spec: ModelSpec
    layout: ReplicaLayout
    rank: int

    # ---- Rows and columns

    @property
    def tp_rank(self) -> int:
        return self.rank % self.layout.tp

    def share(self, total: int) -> range:
        """This rank's part of an MLP's width, or of the vocabulary."""
        return divide(total, self.layout.tp, self.tp_rank)

    def kv_heads(self, kind: CacheKind) -> range:
        """In the layers of one `kind`. Ranks take whole KV heads, so eight on three ranks give 3, 3 and 2.

        When there are too few, the ranks are divided among the heads instead, and each keeps a copy of its head.
        """
        count, tp = kind.kv_heads, self.layout.tp
        if count >= tp:
            return self.share(count)
        head = next(head for head in range(count) if self.tp_rank in divide(tp, count, head))
        return range(head, head + 1)

    def heads(self, kind: CacheKind) -> range:
        """The query heads that read this rank's KV heads. Ranks that share a KV head divide them."""
        ratio, kv_heads = kind.heads // kind.kv_heads, self.kv_heads(kind)
        if kind.kv_heads >= self.layout.tp:
            return range(kv_heads.start * ratio, kv_heads.stop * ratio)
        sharers = divide(self.layout.tp, kind.kv_heads, kv_heads.start)
        part = divide(ratio, len(sharers), sharers.index(self.tp_rank))
        return range(kv_heads.start * ratio + part.start, kv_heads.start * ratio + part.stop)

    def by_outputs(self, own: range, size: int = 1) -> Cut:
        """For a matrix that fans out. `own` counts heads of `size` channels, or single channels."""
        return Cut(rows=slice(own.start * size, own.stop * size))

    def by_inputs(self, own: range, size: int = 1) -> Cut:
        """For the matrix that follows it. The ranks' results are summed, so only one of them adds the bias."""
        return Cut(columns=slice(own.start * size, own.stop * size), has_bias=self.tp_rank == 0)

    # ---- Layers. `pipeline.py` passes the hidden states from stage to stage.

    @property
    def stage(self) -> int:
        return self.rank // self.layout.tp

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def layers(self) -> range:
        return divide(self.spec.num_layers, self.layout.pp, self.stage)

    def group_layers(self, kind: CacheKind) -> range:
        """Which of a cache group's layers it has, counting within that group."""
        own = self.layers
        return range(*(sum(layer < edge for layer in kind.layers) for edge in (own.start, own.stop)))

    # ---- What that comes to

    def cache_width(self, kind: CacheKind) -> int:
        """The numbers in one token's keys, or in one state."""
        return len(self.group_layers(kind)) * len(self.kv_heads(kind)) * kind.head_dim

    @property
    def kv_numbers_per_token(self) -> int:
        return sum(2 * self.cache_width(kind) for kind in self.spec.cache_groups if not kind.recurrent)

    @property
    def num_parameters(self) -> int:
        """About how many weights this rank holds."""
        if self.spec.traced:
            return self.spec.traced.num_parameters
        tables = self.is_first + self.is_last - (self.spec.tied_embeddings and self.layout.pp == 1)
        layers = sum(self.spec.layer_parameters(layer) for layer in self.layers)
        return (layers + tables * self.spec.embedding_parameters) // self.layout.tp


def divide(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` things. The first parts take the remainder."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def check_layout(spec: ModelSpec, layout: ReplicaLayout) -> None:
    # Ranks that shared a recurrent layer's key head would each need a different part of its state.
    heads = min(spec.num_heads, spec.delta.key_heads) if spec.delta else spec.num_heads
    if layout.tp > heads:
        raise InvalidArgument(f"Tensor parallelism of {layout.tp} exceeds the model's {heads} heads. Lower it.")
    if layout.pp > spec.num_layers:
        message = f"A pipeline of {layout.pp} stages exceeds the model's {spec.num_layers} layers."
        raise InvalidArgument(f"{message} Lower it.")
