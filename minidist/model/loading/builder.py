"""Builds one rank's decoder from a checkpoint. `parallel/tensor.py` says which part of each matrix is the rank's."""

from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from minidist.common.spec import DeltaSpec, ExpertsSpec
from minidist.common.validation import Json
from minidist.model.decoder import MLP, Decoder, Layer, Mixture, Op, SelfAttention
from minidist.model.delta import GatedDelta
from minidist.model.loading.matrices import WeightReader, map_rows
from minidist.model.rope import make_rope, rotated_channels
from minidist.ops.delta_rule import pick_delta_rule
from minidist.ops.experts import GroupedExperts, LoopedExperts, can_group
from minidist.ops.linear import Linear
from minidist.ops.norm import layer_norm, rms_norm
from minidist.ops.rope import Rope, pair_channels
from minidist.ops.weight import Weight
from minidist.parallel.tensor import Cut

LARGE_LAYER = 2**24  # Weights. Smaller layers load quickly enough on one thread.


class Builder:
    def __init__(self, model: Decoder, reader: WeightReader) -> None:
        """`model` is empty, and knows its shard."""
        self.model, self.reader = model, reader
        self.shard, self.spec, self.names = model.shard, model.shard.spec, model.shard.spec.names
        self.layer_matrix = partial(reader.matrix, transposed=self.names.transposed)
        self._ropes: dict[str, Rope] = {}
        self._sizes: list[int] = []  # Of each weight, in bytes. Several threads add to it.

    def build(self, label: str | None = None) -> Decoder:
        """With a `label`, it shows a progress bar."""
        # The ends come first: the largest matrix briefly exists twice, and now there is room.
        self._load_vocabulary()
        if self.shard.is_first:
            self._load_input()
        if self.shard.is_last:
            self._load_output()
        load_each = self.reader.map if self.spec.layer_parameters(0) >= LARGE_LAYER else map
        layers, count = load_each(self._layer, self.shard.layers), len(self.shard.layers)
        bar = tqdm(layers, total=count, desc=label, unit="layer", leave=False, disable=label is None)
        for index, layer in zip(self.shard.layers, bar, strict=True):
            self.model.layers[index] = layer
            self.model.heartbeat.tick()
        self.model.ropes = list(self._ropes.values())
        self.model.weight_bytes = sum(self._sizes)
        return self.model

    def left_to_others(self) -> tuple[str, ...]:
        """How the names begin of the tensors that are not this stage's to read."""
        names, prefix = self.names, self.names.prefix
        others = [prefix + names.layer.format(i) for i in range(self.spec.num_layers) if i not in self.shard.layers]
        if not self.shard.is_first:
            others += [f"{prefix}{name}." for name in (names.embedding, names.positions, names.project_in)]
        if not self.shard.is_last:
            others += [f"{prefix}{names.final_norm}.", f"{prefix}{names.project_out}."]
        if not self.model.head:
            others.append(f"{names.head}.")
        return tuple(others)

    def _load_vocabulary(self) -> None:
        """The embedding and the head, which may be one matrix."""
        spec, model = self.spec, self.model
        embedding_name, head_name = self.names.prefix + self.names.embedding, self.names.head
        tied = self.reader.checkpoint.are_tied(f"{embedding_name}.", f"{head_name}.")
        shape = spec.vocab_size, spec.embedding_size or spec.hidden_size

        reader = self.reader.for_vocabulary()

        def read(name: str) -> Weight:
            return reader.stack(reader.matrix(name, shape, self.shard.by_outputs(self.shard.share(shape[0]))))

        table = None
        if self.shard.is_first:
            table = read(embedding_name)
            model.embedding = embedding = self.reader.embedding(table)
            self._sizes.append(embedding.nbytes)
        if self.shard.is_last and spec.has_head:
            shared = table if tied else None
            model.head = head = self.reader.linear(shared or read(embedding_name if tied else head_name))
            if not shared or head.copied:
                self._sizes.append(head.nbytes)

    def _load_input(self) -> None:
        spec, names, model = self.spec, self.names, self.model
        if spec.embedding_size:
            shape = spec.hidden_size, spec.embedding_size
            model.project_in = self._linear(self.reader.matrix(names.prefix + names.project_in, shape))
        if not spec.rope and not spec.ropes:
            shape = spec.max_positions + spec.position_offset, spec.hidden_size
            model.position_table = self.reader.tensor(f"{names.prefix}{names.positions}.weight", shape)
            self._sizes.append(model.position_table.nbytes)

    def _load_output(self) -> None:
        spec, names, model = self.spec, self.names, self.model
        if spec.final_norm:
            model.final_norm = self._norm(names.prefix + names.final_norm)
        if spec.embedding_size:
            shape = spec.embedding_size, spec.hidden_size
            model.project_out = self._linear(self.reader.matrix(names.prefix + names.project_out, shape))

    def _layer(self, index: int) -> Layer:
        spec, names, delta = self.spec, self.names, self.spec.delta
        at = names.prefix + names.layer.format(index)
        mlp: Op
        if spec.experts and index in spec.experts.layers:
            mlp = self._mixture(at, spec.experts)
        else:
            parts = names.gate, names.up, names.down
            mlp = self._mlp(self._mlp_weights(at + names.mlp, parts, spec.mlp_size, fused=names.gate_up))
        return Layer(
            mixer_norm=self._norm(at + names.attention_norm),
            mixer=self._delta(at + names.delta, index, delta)
            if delta and index in delta.layers
            else self._attention(at, index),
            mixer_output_norm=self._norm(at + names.attention_output_norm) if spec.output_norms else None,
            mlp_norm=self._norm(at + names.mlp_norm),
            mlp=mlp,
            mlp_output_norm=self._norm(at + names.mlp_output_norm) if spec.output_norms else None,
            norm_first=spec.norm_first,
            residual_scale=spec.residual_scale,
            tp=self.model.tp,
        )

    def _attention(self, at: str, layer: int) -> SelfAttention:
        spec, names, shard, dim = self.spec, self.names, self.shard, self.spec.head_dim
        kind, rope = spec.cache_groups[spec.group_of(layer)], spec.layer_rope(layer)
        heads, kv_heads = shard.heads(kind), shard.kv_heads(kind)
        query_size = dim * (1 + spec.attention_gate)
        sizes = [spec.num_heads * query_size, spec.num_kv_heads * dim, spec.num_kv_heads * dim]

        def projection(i: int, cut: Cut) -> Weight:
            name, size = names.qkv[i % len(names.qkv)], sizes[i]
            if len(names.qkv) == 1:  # One matrix holds q, then k, then v.
                cut, size = cut.below(sum(sizes[:i])), sum(sizes)
            return self.layer_matrix(at + name, (size, spec.hidden_size), cut, bias=spec.qkv_bias)

        def paired(rows: Tensor) -> Tensor:
            return pair_channels(rows, dim, rotated_channels(rope, dim)) if rope else rows

        def head_norm(name: str) -> Op | None:
            return rms_norm(paired(self._gain(at + name, dim)), spec.norm_eps) if spec.qk_norm else None

        query, gates = projection(0, shard.by_outputs(heads, query_size)), []
        if spec.attention_gate:  # Each head's gate lies after its query.
            query, *gates = (map_rows(query, partial(_of_each_pair, dim, half)) for half in (0, 1))
        key, value = (projection(i, shard.by_outputs(kv_heads, dim)) for i in (1, 2))
        shape = spec.hidden_size, spec.num_heads * dim
        out = self.layer_matrix(at + names.attention_out, shape, shard.by_inputs(heads, dim), bias=spec.out_bias)
        return SelfAttention(
            layer=layer,
            qkv=self._linear(map_rows(query, paired), map_rows(key, paired), value, *gates),
            out=self._linear(out),
            q_norm=head_norm(names.q_norm),
            k_norm=head_norm(names.k_norm),
            rope=self._rope(rope) if rope else None,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_dim=dim,
            window=spec.window(layer),
            gated=spec.attention_gate,
        )

    def _delta(self, at: str, layer: int, delta: DeltaSpec) -> GatedDelta:
        """The checkpoint has all queries, then all keys, then all values. We keep each key head's together."""
        shard, hidden, matrix = self.shard, self.spec.hidden_size, self.reader.matrix
        own = shard.kv_heads(self.spec.cache_groups[-1])
        ratio, values = delta.value_heads // delta.key_heads, delta.values_per_key_head
        key_rows, value_rows = delta.key_heads * delta.key_dim, delta.key_heads * values
        keys, of_values, of_heads = (shard.by_outputs(own, size) for size in (delta.key_dim, values, ratio))
        qkv_rows, qkv_cuts = 2 * key_rows + value_rows, [keys, keys.below(key_rows), of_values.below(2 * key_rows)]

        def by_key_head(parts: list[Weight], rounded: bool) -> Linear:
            sizes = [len(part.data) for part in parts]
            weight = map_rows(self.reader.stack(*parts, rounded=rounded), partial(_interleaved, len(own), sizes))
            return self._layer_of(weight)

        def exact(name: str, shape: tuple[int, ...], cut: Cut) -> Tensor:
            return self.reader.tensor(at + name, shape, (cut.rows,), torch.float32).view(len(own), -1, *shape[2:])

        projections = [matrix(at + "in_proj_qkv", (qkv_rows, hidden), cut) for cut in qkv_cuts]
        projections.append(matrix(at + "in_proj_z", (value_rows, hidden), of_values))
        rates = [matrix(at + name, (delta.value_heads, hidden), of_heads) for name in ("in_proj_b", "in_proj_a")]
        kernels = [exact("conv1d.weight", (qkv_rows, 1, delta.kernel), cut) for cut in qkv_cuts]
        self.model.capturable = False
        return GatedDelta(
            layer=layer,
            spec=delta,
            project=by_key_head(projections, rounded=True),
            rates=by_key_head(rates, rounded=False),  # A few rows, whose errors would pile up in the state.
            convolution=torch.cat(kernels, 1).movedim(2, 0).contiguous(),
            decay_scale=-exact("A_log", (delta.value_heads,), of_heads).exp(),
            decay_bias=exact("dt_bias", (delta.value_heads,), of_heads),
            rule=pick_delta_rule(),
            norm=rms_norm(self.reader.tensor(at + "norm.weight", (delta.value_dim,)), self.spec.norm_eps),
            out=self._linear(matrix(at + "out_proj", (hidden, value_rows), shard.by_inputs(own, values))),
        )

    def _rope(self, settings: Json) -> Rope:
        """Layers with the same settings share one, so that a step computes its rotations once."""
        return self._ropes.setdefault(repr(settings), make_rope(settings, self.spec.head_dim, self.reader.device))

    def _mlp_weights(self, at: str, parts: tuple[str, str, str], width: int, fused: str | None = None) -> list[Weight]:
        """Up, with the gate's rows before its own if there is a gate, and down."""
        spec, own, (gate, up, down) = self.spec, self.shard.share(width), parts
        read, rows = partial(self.layer_matrix, bias=spec.mlp_bias), self.shard.by_outputs(own)
        if fused:
            inward = [read(at + fused, (2 * width, spec.hidden_size), cut) for cut in (rows, rows.below(width))]
        else:
            inward = [read(at + name, (width, spec.hidden_size), rows) for name in [gate] * spec.gated_mlp + [up]]
        outward = read(at + down, (spec.hidden_size, width), self.shard.by_inputs(own))
        return [self.reader.stack(*inward), self.reader.stack(outward)]

    def _mlp(self, weights: list[Weight]) -> MLP:
        up, down = map(self._layer_of, weights)
        return MLP(up, down, self.spec.activation, self.spec.gated_mlp)

    def _mixture(self, layer: str, experts: ExpertsSpec) -> Mixture:
        names, hidden = self.names, self.spec.hidden_size
        at = layer + names.mixtures[-1]
        weights = [
            self._mlp_weights(f"{at}experts.{i}.", names.expert_parts, experts.width) for i in range(experts.count)
        ]
        bank: GroupedExperts | LoopedExperts
        if can_group(weights):
            bank = GroupedExperts(weights, self.spec.activation)
            self._sizes.append(sum(weight.nbytes for expert in weights for weight in expert))
        else:
            bank = LoopedExperts([self._mlp(expert) for expert in weights])
            self.model.capturable = False
        # Routing is a hard choice, which a rounding error can flip, so it keeps all its bits.
        router = self._linear(self.reader.matrix(at + "gate", (experts.count, hidden)), rounded=False)
        shared = shared_gate = None
        if experts.shared_width:
            shared = self._mlp(self._mlp_weights(at + "shared_expert.", names.expert_parts, experts.shared_width))
            shared_gate = self._linear(self.reader.matrix(at + "shared_expert_gate", (1, hidden)), rounded=False)
        return Mixture(router, bank, experts.active, experts.normalize, shared, shared_gate)

    def _linear(self, *parts: Weight, rounded: bool = True) -> Linear:
        return self._layer_of(self.reader.stack(*parts, rounded=rounded))

    def _layer_of(self, weight: Weight) -> Linear:
        linear = self.reader.linear(weight)
        self._sizes.append(linear.nbytes)
        return linear

    def _norm(self, name: str) -> Op:
        size, eps = self.spec.hidden_size, self.spec.norm_eps
        if self.spec.norm == "rms":
            return rms_norm(self._gain(name, size), eps)
        return layer_norm(self._gain(name, size), self.reader.tensor(f"{name}.bias", (size,)), eps)

    def _gain(self, norm: str, size: int) -> Tensor:
        return self.reader.tensor(f"{norm}.weight", (size,)) + self.spec.norm_offset


def _of_each_pair(size: int, which: int, rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 0, (-1, 2, size))[:, which].flatten(0, 1)


def _interleaved(heads: int, sizes: list[int], rows: Tensor) -> Tensor:
    """Rows that lie part after part, as each head's share of every part."""
    return torch.cat([torch.unflatten(part, 0, (heads, -1)) for part in rows.split_with_sizes(sizes)], 1).flatten(0, 1)
