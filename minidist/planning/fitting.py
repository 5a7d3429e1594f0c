"""Times the real engine on this machine, and fits a profile to what it saw."""

import logging
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from minidist.engine.dispatcher import RunStep, Transfer
from minidist.errors import InvalidArgument
from minidist.llm import LLM
from minidist.messages import StepResult
from minidist.model.spec import ModelSpec
from minidist.planning.cost import Shape
from minidist.planning.profile import KNEES, NUM_TERMS, Profile, terms
from minidist.sampling_params import SamplingParams

log = logging.getLogger(__name__)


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
