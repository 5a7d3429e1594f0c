"""A cost model that is fitted to the real engine's steps on this machine, and its file."""

import dataclasses
import json
import logging
import random
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, InstanceOf, PositiveInt, TypeAdapter, ValidationError

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions, ReplicaLayout
from minidist.common.sampling_params import SamplingParams
from minidist.common.spec import ModelSpec
from minidist.common.validation import parse_json
from minidist.engine.observer import Observer
from minidist.engine.scheduler import Scheduler, Step
from minidist.llm import LLM
from minidist.parallel.tensor import Shard
from minidist.platform.host import host_memory
from minidist.tools.cost import MEMORY_SHARE, CostModel, Shape, stage_depths, tp_sizes
from minidist.tools.goodput import AS_MEASURED

log = logging.getLogger(__name__)
FORMAT = 1
KNEES = (0, 4, 16, 64)  # Row counts at which the cost of one more row may change.
NUM_TERMS = len(KNEES) + 5
Size = Annotated[FiniteFloat, Field(gt=0)]
Weights = Annotated[list[FiniteFloat], Field(min_length=NUM_TERMS, max_length=NUM_TERMS)]  # The seconds of each term.


def terms(spec: ModelSpec, shape: Shape, layer_share: float, is_last: bool) -> list[float]:
    """The quantities that a stage's time is a weighted sum of. The head costs what as many layers' weights would."""
    head_share = spec.embedding_parameters / (spec.layer_parameters(0, active_only=True) * spec.num_layers)
    head_share *= is_last and shape.sampled > 0
    linear = [layer_share * max(0, shape.tokens - knee) + head_share * max(0, shape.sampled - knee) for knee in KNEES]
    attention = [layer_share * amount for amount in (shape.decode_context, shape.prompts, shape.prompt_pairs)]
    return [layer_share + head_share, *linear, *attention, shape.sampled * is_last]


def identity(spec: ModelSpec) -> list[int]:
    return [
        spec.vocab_size,
        spec.hidden_size,
        spec.num_layers,
        spec.num_heads,
        spec.num_kv_heads,
        spec.layer_parameters(0),
    ]


@dataclass
class Profile(CostModel):
    spec: InstanceOf[ModelSpec]
    options: dict[str, Any]  # The engine options that it was measured with, and so holds for.
    devices: PositiveInt
    weights: Annotated[dict[PositiveInt, Weights], Field(min_length=1)]  # For each TP size.
    copy_rate: Size  # Bytes a second of a KV transfer.
    memory: Size
    weight_bytes: Size
    kv_bytes: PositiveInt
    basis = "fitted"

    def stage_seconds(self, layout: ReplicaLayout, shape: Shape) -> list[float]:
        weights, layers = self.weights[layout.tp], self.spec.num_layers
        depths = stage_depths(layers, layout.pp)
        stages = [terms(self.spec, shape, depth / layers, i == layout.pp - 1) for i, depth in enumerate(depths)]
        return [max(1e-6, sum(w * term for w, term in zip(weights, stage, strict=True))) for stage in stages]

    def transfer_seconds(self, num_tokens: float, source: ReplicaLayout, target: ReplicaLayout) -> float:
        return num_tokens * self.footprint(ReplicaLayout()).kv_per_token / self.copy_rate

    def save(self, path: str) -> None:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        Path(path).write_text(json.dumps({"format": FORMAT} | fields | {"spec": identity(self.spec)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: str, spec: ModelSpec) -> "Profile":
        again = f"Make it again with --fit --profile {path}."
        try:
            fields = dict(parse_json(Path(path).read_bytes()))
            if fields["format"] == FORMAT:
                profile = TypeAdapter(cls).validate_python(fields | {"spec": spec})
                EngineOptions(**profile.options)
        except (OSError, ValueError, TypeError, LookupError) as error:
            reason = f"see its {error.errors()[0]['loc'][0]}" if isinstance(error, ValidationError) else error
            raise InvalidArgument(f"The profile {path} is missing or damaged ({reason}). {again}") from None
        if fields["format"] != FORMAT:
            raise InvalidArgument(
                f"{path} has format {fields['format']!r}, not {FORMAT}. Upgrade minidist, or: {again}"
            )
        if fields.get("spec") != identity(spec):
            raise InvalidArgument(f"{path} was fitted to another model. Name that one with --model, or: {again}")
        return profile


# ---- Fitting. The probes look like service: requests come and go, so most prompts share their step with decodes.


class Probe(NamedTuple):
    clients: int  # For each replica. A client sends its next request once the last is answered.
    requests: int  # Of each client.
    prompt: int  # Tokens, on average.
    output: int


WARM_UP = Probe(32, 1, 8, 16)  # Each new shape is slow once.
PROBES = [
    Probe(1, 4, 40, 8),
    Probe(32, 1, 24, 16),
    Probe(3, 5, 56, 8),
    Probe(2, 1, 500, 8),
    Probe(8, 2, 90, 12),
    Probe(1, 1, 1200, 8),
    Probe(2, 5, 20, 8),
]


def fit(model: str, spec: ModelSpec, options: dict[str, Any], devices: int | None) -> Profile:
    """Runs the engine at each TP size, with every device at work, as in service. On a CPU a device is a core."""
    import torch

    on_gpu = options.get("device") != "cpu" and torch.cuda.is_available()
    options = options | ({} if on_gpu else {"threads_per_rank": 1})
    devices = devices or (torch.cuda.device_count() if on_gpu else torch.get_num_threads())
    weights = {}
    sizes = tp_sizes(spec, min(devices, 8))
    for tp in sizes:
        log.info("Profiling at TP %d.", tp)
        layout = {"tensor_parallel_size": tp, "data_parallel_size": max(1, min(devices, 4) // tp)}
        try:
            with LLM(model, **AS_MEASURED | layout | options) as llm:
                time_steps(llm, [WARM_UP])
                weights[tp] = solve(spec, time_steps(llm, PROBES))
                rank = llm.ranks()[0]
        except InvalidArgument as error:  # It may fit once it is split further.
            if weights or tp == sizes[-1]:
                raise
            log.warning("%s", error)
    # As loaded, which a dtype does not tell: a checkpoint may be quantized, or keep its 16 bits in a float32 model.
    ready, shard = rank.ready, Shard(spec, rank.assignment.layout, 0)
    weight_bytes = ready.weight_bytes / shard.num_parameters
    kv_bytes = round(
        sum(pool.block_bytes for pool in ready.pools if not pool.kind.recurrent)
        / ready.block_size
        / shard.kv_numbers_per_token
    )
    memory = (
        torch.cuda.get_device_properties(0).total_memory * MEMORY_SHARE if on_gpu else host_memory()[1] / 2 / devices
    )
    return Profile(spec, options, devices, weights, _copy_rate(), memory, weight_bytes, kv_bytes)


class StepClock(Observer):
    """Times each step. The driver's time since the step before counts too, if the replica had work all along."""

    def __init__(self) -> None:
        self.steps: list[tuple[Shape, float]] = []
        self._began: dict[Step, float] = {}
        self._ready_since: dict[int, float] = {}

    def on_step_begin(self, scheduler: Scheduler, step: Step, now: float) -> None:
        self._began[step] = self._ready_since.pop(scheduler.replica, now)

    def on_step_end(self, scheduler: Scheduler, step: Step, now: float) -> None:
        if step in self._began:
            self.steps.append((Shape.of(step.chunks), now - self._began.pop(step)))
        if scheduler.running or scheduler.waiting:
            self._ready_since[scheduler.replica] = now


def time_steps(llm: LLM, probes: Iterable[Probe]) -> list[tuple[Shape, float]]:
    llm.observers.add(clock := StepClock())
    for probe in probes:
        clients = probe.clients * len(llm.options.replicas())
        with ThreadPoolExecutor(clients) as threads:
            list(threads.map(partial(_send, llm, probe), range(clients * probe.requests)))
    llm.observers.remove(clock)
    return clock.steps.copy()


def _send(llm: LLM, probe: Probe, number: int) -> None:
    """Its lengths follow from its number. Its tokens are new, or the prefix cache would answer."""
    rng = random.Random(number)
    length = min(rng.randint(probe.prompt // 2, probe.prompt * 3 // 2), llm.max_model_len // 2)
    params = SamplingParams(max_tokens=rng.randint(1, 2 * probe.output), temperature=0, ignore_eos=True)
    request = llm.prepare(random.choices(range(llm.vocab_size), k=length), params)
    llm.submit([request])
    request.result()


def solve(spec: ModelSpec, steps: list[tuple[Shape, float]]) -> list[float]:
    """Least squares on relative error. No term but a knee's may be negative, or the model would extrapolate wildly."""
    seconds = np.array([seconds for _, seconds in steps])
    rows = np.array([terms(spec, shape, 1, True) for shape, _ in steps])
    weights, expected = np.zeros(NUM_TERMS), seconds
    # Dividing by each step's own time would favour the steps that were quick by chance, so go again by the fit's.
    for _ in range(2):
        used = list(range(NUM_TERMS))
        while True:
            weights[:] = 0
            weights[used] = np.linalg.lstsq(rows[:, used] / expected[:, None], seconds / expected, rcond=None)[0]
            slopes = np.concatenate([weights[:1], weights[1 : 1 + len(KNEES)].cumsum(), weights[1 + len(KNEES) :]])
            negative = [term for term in used if slopes[term] < 0]
            if not negative:
                break
            used.remove(negative[0])
        expected = np.maximum(rows @ weights, seconds.min())
    return [float(weight) for weight in weights]


def _copy_rate() -> float:
    """A KV transfer on one host is four copies: out of the pool, into and out of a socket, and into the other pool."""
    source = np.ones(2**26, np.uint8)
    began = time.perf_counter()
    return source.copy().nbytes / (time.perf_counter() - began) / 4
