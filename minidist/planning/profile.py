"""A cost model fitted to the real engine on this machine, and its file."""

import dataclasses
import json
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from minidist.bounded_json import parse_json
from minidist.config import EngineOptions, ReplicaLayout
from minidist.engine.dispatcher import RunStep, Transfer
from minidist.errors import InvalidArgument
from minidist.llm import LLM
from minidist.messages import StepResult
from minidist.model.sharding import Shard
from minidist.model.spec import ModelSpec
from minidist.planning.cost import Shape, kv_tokens_in, stage_depths
from minidist.sampling_params import SamplingParams

log = logging.getLogger(__name__)
FORMAT = 1
KNEES = (0, 4, 16, 64)  # Row counts at which the cost of one more row may change.
NUM_TERMS = len(KNEES) + 5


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


@dataclass(frozen=True)
class Profile:
    spec: ModelSpec
    options: dict[str, Any]  # The engine options that it was measured with, and so holds for.
    devices: int
    weights: dict[str, list[float]]  # For each TP size, the seconds that each of the terms costs.
    copy_rate: float  # Bytes a second of a hand-over.
    memory: float  # Of one device.
    weight_bytes: int
    kv_bytes: int
    basis = "fitted"

    def stage_seconds(self, layout: ReplicaLayout, shape: Shape) -> list[float]:
        weights, layers = self.weights[str(layout.tp)], self.spec.num_layers
        depths = stage_depths(layers, layout.pp)
        stages = [terms(self.spec, shape, depth / layers, i == layout.pp - 1) for i, depth in enumerate(depths)]
        return [max(1e-6, sum(w * term for w, term in zip(weights, stage, strict=True))) for stage in stages]

    def transfer_seconds(self, num_tokens: float, source: ReplicaLayout, target: ReplicaLayout) -> float:
        return num_tokens * Shard(self.spec, ReplicaLayout(), 0).kv_numbers_per_token * self.kv_bytes / self.copy_rate

    def kv_tokens(self, layout: ReplicaLayout) -> int:
        return kv_tokens_in(self.memory, self.spec, layout, self.weight_bytes, self.kv_bytes)

    def save(self, path: str) -> None:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        Path(path).write_text(json.dumps({"format": FORMAT} | fields | {"spec": identity(self.spec)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: str, spec: ModelSpec) -> "Profile":
        again = f"Make it again with --fit --profile {path}."
        try:
            fields = dict(parse_json(Path(path).read_bytes()))
            version = fields.pop("format")
            profile = cls(**fields) if version == FORMAT else None
            if profile:
                profile._check()
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise InvalidArgument(f"The profile {path} is missing or damaged ({error}). {again}") from None
        if profile is None:
            raise InvalidArgument(
                f"{path} has format {version}, but this minidist reads {FORMAT}. Upgrade, or: {again}"
            )
        if fields["spec"] != identity(spec):
            raise InvalidArgument(f"{path} was fitted to another model. Name that one with --model, or: {again}")
        return dataclasses.replace(profile, spec=spec)

    def _check(self) -> None:
        EngineOptions(**self.options)
        sizes = self.devices, self.copy_rate, self.memory, self.weight_bytes, self.kv_bytes, len(self.weights)
        rows_fit = all(
            int(tp) > 0 and len(row) == NUM_TERMS and math.isfinite(sum(row)) for tp, row in self.weights.items()
        )
        if not rows_fit or not all(0 < size < math.inf for size in sizes) or not isinstance(self.devices, int):
            raise ValueError("its numbers are out of range")


def fit(model: str, spec: ModelSpec, options: dict[str, Any], devices: int | None) -> Profile:
    """Runs the engine at each TP size, with every device at work, as in service. On a CPU a device is a core."""
    import torch

    on_gpu = options.get("device") != "cpu" and torch.cuda.is_available()
    options = options | ({} if on_gpu else {"threads_per_rank": 1})
    devices = devices or (torch.cuda.device_count() if on_gpu else torch.get_num_threads())
    weights = {}
    for tp in (tp for tp in (1, 2, 4, 8) if tp <= min(devices, spec.num_heads)):
        log.info("Profiling at TP %d.", tp)
        layout = {
            "tensor_parallel_size": tp,
            "data_parallel_size": max(1, min(devices, 4) // tp),
            "worker_processes": True,
        }
        try:
            with LLM(model, **layout, **options) as llm:
                weights[str(tp)] = _solve(spec, _time_steps(llm))
                ready = llm.engine.workers.members()[0].ready
        except InvalidArgument as error:  # It may fit once it is split further.
            if weights or 2 * tp > min(devices, spec.num_heads):
                raise
            log.warning("%s", error)
    width = 4 if "float32" in ready.kind else 2
    weight_bytes, kv_bytes = (
        1 if options.get("quantization") else width,
        1 if options.get("kv_cache_dtype") == "fp8" else width,
    )
    memory = (
        torch.cuda.get_device_properties(0).total_memory * 0.9
        if on_gpu
        else psutil.virtual_memory().total / 2 / devices
    )
    return Profile(spec, options, devices, weights, _copy_rate(), memory, weight_bytes, kv_bytes)


def _time_steps(llm: LLM) -> list[tuple[Shape, float]]:
    """Batches of several sizes and lengths, whose outputs end one by one so that every smaller batch is seen too."""
    engine, rng, copies = llm.engine, random.Random(0), len(llm.engine.dispatcher.layouts)
    run: Callable[[RunStep | Transfer], None] = engine.workers.run
    step_done: Callable[[int, StepResult], None] = engine.dispatcher.step_done
    began: dict[int, tuple[Shape, float]] = {}
    steps: list[tuple[Shape, float]] = []

    def timed_run(work: RunStep | Transfer) -> None:
        if isinstance(work, RunStep) and work.plan.chunks:
            began[work.replica] = Shape.of(work.plan.chunks), time.monotonic()
        run(work)

    def timed_step_done(replica: int, result: StepResult) -> None:
        step_done(replica, result)
        steps.append((began[replica][0], time.monotonic() - began[replica][1]))

    engine.workers.run, engine.dispatcher.step_done = timed_run, timed_step_done  # type: ignore[method-assign]
    rounds = [(32, 8, 1), (1, 40, 24), (32, 48, 1), (2, 500, 8), (8, 160, 4), (1, 120, 24), (24, 24, 2), (1, 1200, 8)]
    for number, (count, length, stride) in enumerate(rounds):
        lengths = [
            min(rng.randint(length // 2, length * 3 // 2), llm.admission.context // 2) for _ in range(count * copies)
        ]
        prompts = [[rng.randrange(llm.admission.vocab_size) for _ in range(length)] for length in lengths]
        params = [
            SamplingParams(max_tokens=(i // copies + 1) * stride, temperature=0, ignore_eos=True)
            for i in range(len(prompts))
        ]
        llm.generate(prompts, params, use_tqdm=False)
        if number == 0:  # Each new shape is slow once.
            steps.clear()
    return steps


def _solve(spec: ModelSpec, steps: list[tuple[Shape, float]]) -> list[float]:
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
    """A hand-over on one host is four copies: out of the pool, into and out of a socket, and into the other pool."""
    source = np.ones(2**26, np.uint8)
    began = time.monotonic()
    return source.copy().nbytes / (time.monotonic() - began) / 4
