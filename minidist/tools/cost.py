"""Cost models: how long a step takes, from what is in it. This one is estimated from a device's published figures."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions, ReplicaLayout
from minidist.common.plans import Chunk
from minidist.common.spec import ModelSpec
from minidist.parallel.tensor import Shard, check_layout, divide


class Shape(NamedTuple):
    """All about a step that bears on its time."""

    tokens: float
    sampled: float  # Rows that go through the output head.
    decode_context: float  # Cached tokens that the decodes read.
    prompts: float
    prompt_pairs: float  # (query, key) pairs in the prompts' attention.

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Shape":
        tokens = sampled = context = prompts = pairs = 0
        for chunk in chunks:
            count = len(chunk.token_ids)
            tokens, sampled = tokens + count, sampled + (chunk.sampling is not None)
            if count == 1:
                context += chunk.start + 1
            else:
                prompts, pairs = prompts + 1, pairs + count * (2 * chunk.start + count + 1) // 2
        return cls(tokens, sampled, context, prompts, pairs)


class Footprint(NamedTuple):
    """What one rank keeps in its device's memory, in bytes."""

    weights: float
    kv_per_token: int


class CostModel(ABC):
    spec: ModelSpec
    basis: ClassVar[str]  # Where its figures come from: fitted or estimated.
    memory: float  # The bytes of one device that weights and the KV cache may take.
    weight_bytes: float  # Of one parameter.
    kv_bytes: int  # Of one number in the cache.

    @abstractmethod
    def stage_seconds(self, layout: ReplicaLayout, shape: Shape) -> list[float]:
        """The step's time in each pipeline stage."""

    @abstractmethod
    def transfer_seconds(self, num_tokens: float, source: ReplicaLayout, target: ReplicaLayout) -> float: ...

    def footprint(self, layout: ReplicaLayout, rank: int = 0) -> Footprint:
        shard = Shard(self.spec, layout, rank)
        return Footprint(shard.num_parameters * self.weight_bytes, shard.kv_numbers_per_token * self.kv_bytes)

    def fullest_ranks(self, layout: ReplicaLayout) -> list[Footprint]:
        """The two that may be: the first of the first stage, and of the last."""
        return [self.footprint(layout, rank) for rank in (0, layout.size - layout.tp)]

    def kv_tokens(self, layout: ReplicaLayout) -> int:
        """What a replica's pool holds. Not positive if the model does not fit."""
        return int(min((self.memory - rank.weights) / rank.kv_per_token for rank in self.fullest_ranks(layout)))


@dataclass(frozen=True)
class Device:
    """Its rates are in gigabytes a second."""

    tflops: float  # Dense, in 16 bits.
    memory_gbps: float
    memory_gib: float
    link_gbps: float  # Within a host, both directions together, as makers quote it.
    network_gbps: float = 12.5  # Between hosts, each way: 100 Gbit/s.


DEVICES = {
    "a10g": Device(70, 600, 22.5, 64),
    "a100-80gb": Device(312, 2039, 80, 600),
    "h100": Device(989, 3350, 80, 900),
}

# The shares of the published rates that real kernels reach, and fixed costs. The same for every device and model.
ARITHMETIC_SHARE, BANDWIDTH_SHARE, LINK_SHARE = 0.7, 0.8, 0.7
MEMORY_SHARE = EngineOptions.gpu_memory_utilization
LAYER_SECONDS, LINK_SECONDS, NETWORK_SECONDS = 80e-6, 15e-6, 100e-6
STAGING_RATE = 4e9  # Bytes a second that a pair of ranks can transfer through host memory.


@dataclass
class Estimate(CostModel):
    spec: ModelSpec
    device: Device
    devices_per_host: int
    weight_bytes: float = 2
    kv_bytes: int = 2
    basis = "estimated"

    def __post_init__(self) -> None:
        self.memory = self.device.memory_gib * 2**30 * MEMORY_SHARE

    def stage_seconds(self, layout: ReplicaLayout, shape: Shape) -> list[float]:
        spec, tp, tokens = self.spec, layout.tp, shape.tokens
        flops, bandwidth = self.device.tflops * 1e12 * ARITHMETIC_SHARE, self.device.memory_gbps * 1e9 * BANDWIDTH_SHARE
        stored, active = (parameters / tp for parameters in self._layer_parameters)
        heads, kv_heads = -(-spec.num_heads // tp), -(-spec.num_kv_heads // tp)
        depths = stage_depths(spec.num_layers, layout.pp)
        read = min(stored, active * tokens) * self.weight_bytes  # A few tokens meet only a few experts.
        read += shape.decode_context * 2 * kv_heads * spec.head_dim * self.kv_bytes
        arithmetic = 2 * active * tokens + 4 * shape.prompt_pairs * heads * spec.head_dim
        activations = tokens * spec.hidden_size * 2
        all_reduce = self._send_seconds(activations * 2 * (tp - 1) / tp, tp) if tp > 1 else 0
        layer = read / bandwidth + arithmetic / flops + 2 * all_reduce + LAYER_SECONDS

        head = spec.embedding_parameters / tp * (self.weight_bytes / bandwidth + 2 * shape.sampled / flops)
        hop = self._send_seconds(activations, layout.size)
        return [depth * layer + hop for depth in depths[:-1]] + [depths[-1] * layer + (head if shape.sampled else 0)]

    def transfer_seconds(self, num_tokens: float, source: ReplicaLayout, target: ReplicaLayout) -> float:
        size = num_tokens * self.footprint(ReplicaLayout()).kv_per_token
        pairs = min(source.size, target.size)
        rate = pairs * STAGING_RATE
        if source.size + target.size > self.devices_per_host:
            rate = min(rate, -(-pairs // self.devices_per_host) * self.device.network_gbps * 1e9 * LINK_SHARE)
        return NETWORK_SECONDS + size / rate

    @cached_property
    def _layer_parameters(self) -> list[float]:
        """Of the average layer: all of them, and those that one token meets."""
        layers = range(self.spec.num_layers)
        return [sum(self.spec.layer_parameters(i, active) for i in layers) / len(layers) for active in (False, True)]

    def _send_seconds(self, size: float, ranks: int) -> float:
        if ranks <= self.devices_per_host:
            return LINK_SECONDS + size / (self.device.link_gbps / 2 * 1e9 * LINK_SHARE)
        return NETWORK_SECONDS + size / (self.device.network_gbps * 1e9 * LINK_SHARE)


def tp_sizes(spec: ModelSpec, most: int) -> list[int]:
    """The powers of two that the engine can run this model at."""
    return [tp for tp in (1, 2, 4, 8, 16) if tp <= most and can_run(spec, ReplicaLayout(tp=tp))]


def can_run(spec: ModelSpec, layout: ReplicaLayout) -> bool:
    try:
        check_layout(spec, layout)
    except InvalidArgument:
        return False
    return True


@cache
def stage_depths(num_layers: int, pp: int) -> list[int]:
    return [len(divide(num_layers, pp, stage)) for stage in range(pp)]
