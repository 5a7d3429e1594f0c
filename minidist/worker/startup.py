"""Brings a rank up: join its groups, load its weights, prove that a step works, and size its pools."""

import math
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import psutil
import torch

from minidist.common.options import EngineOptions
from minidist.common.plans import Assignment, Chunk, Extras, PoolSize, Ready, Sampling, StepPlan
from minidist.common.sampling_params import SamplingParams
from minidist.kv.memory import GpuBudget, MemoryBudget, clean_refusals
from minidist.model.batch import make_geometry
from minidist.model.decoder import Decoder
from minidist.model.loading.load import load_model
from minidist.model.loading.quantization_config import bytes_per_weight
from minidist.ops.attention.flash import FlashAttention
from minidist.ops.attention.select import default_block_size
from minidist.ops.pick_linear import tokens_per_read
from minidist.parallel.groups import Group, Rendezvous
from minidist.parallel.tensor import Shard
from minidist.platform.devices import card_id, pick_device, pick_dtype
from minidist.platform.heartbeat import Heartbeat
from minidist.platform.host import settle_allocator, take_threads
from minidist.worker.checks import check_against_cpu, check_fit, small_steps
from minidist.worker.graphs import Graphs
from minidist.worker.reload import Reloader
from minidist.worker.runner import ModelRunner
from minidist.worker.worker import Worker

CPU, TRIED_DEVICES = torch.device("cpu"), ("cpu", "cuda")  # Any other is first compared with the CPU.
COSTLIEST = Sampling(SamplingParams(top_p=0.9, logprobs=1), seed=0)  # In memory: it sorts a row, and scores it.
GREEDY = Sampling(SamplingParams(temperature=0), seed=0)


class StartedRank(NamedTuple):
    worker: Worker
    ready: Ready
    reloader: Reloader  # It gives the worker other weights.


@torch.inference_mode()
def start_rank(assignment: Assignment, heartbeat: Heartbeat, rendezvous: Rendezvous | None = None) -> StartedRank:
    take_threads(assignment.options.threads_per_rank, assignment.local_size)
    with clean_refusals():
        return _start(assignment, heartbeat, rendezvous)


def _start(assignment: Assignment, heartbeat: Heartbeat, rendezvous: Rendezvous | None) -> StartedRank:
    options, kinds = assignment.options, assignment.spec.cache_groups
    shard = Shard(assignment.spec, assignment.layout, assignment.rank)
    device = pick_device(options.device, assignment.local_rank)
    dtype = pick_dtype(options.dtype, device, assignment.spec.saved_dtype)
    cache_dtype = torch.uint8 if options.kv_cache_dtype == "fp8" else dtype
    block_size = options.block_size or default_block_size(
        make_geometry(shard, kinds[0], device, dtype, 1, 1), cache_dtype
    )
    token_bytes = block_size * cache_dtype.itemsize  # For each number that a token keeps. A state is in float32.
    block_bytes = [shard.cache_width(kind) * (4 if kind.recurrent else 2 * token_bytes) for kind in kinds]

    ranks_on_card = _count_ranks_on_card(assignment, device, heartbeat, rendezvous)
    budget = MemoryBudget(assignment, device, block_size, block_bytes)
    if device.type == "cuda":
        budget = GpuBudget(assignment, device, block_size, block_bytes, ranks_on_card)
    budget.host_blocks()  # A bad size is refused before the wait for the weights.

    tp, stages = _join_groups(assignment, shard, device, heartbeat, rendezvous)
    check_fit([assignment], device, dtype, budget.free_bytes(), "This rank's weights")
    is_untried = device.type not in TRIED_DEVICES
    on_cpu = small_steps(load_model(assignment, CPU, dtype, tp, heartbeat), CPU) if is_untried else None
    model, draft = load_model(assignment, device, dtype, tp, heartbeat), None
    if on_cpu is not None:
        check_against_cpu(model, device, on_cpu)
    if assignment.draft and shard.tp_rank == 0:
        check_fit([assignment.draft], device, dtype, budget.free_bytes(), "The draft model's weights")
        draft = load_model(assignment.draft, device, dtype, Group(), heartbeat)
        budget.draft_block_bytes = draft.shard.kv_numbers_per_token * token_bytes
    settle_allocator()

    def make_runner(model: Decoder, device_blocks: list[int], host_blocks: list[int], stages: Group) -> ModelRunner:
        runner = ModelRunner(model, device, cache_dtype, block_size, device_blocks, host_blocks, stages)
        runner.graphs = _capture_graphs(runner, options)
        return runner

    def with_pools(device_blocks: list[int], host_blocks: list[int]) -> Worker:
        count = len(draft.shard.spec.cache_groups) if draft else 0
        processed = options.logprobs_mode == "processed_logprobs"
        draft_runner = make_runner(draft, device_blocks[:1] * count, [0] * count, Group()) if draft else None
        return Worker(make_runner(model, device_blocks, host_blocks, stages), draft_runner, processed)

    device_blocks = _size_pools(budget, partial(with_pools, [1] * len(kinds), [0] * len(kinds)))
    host_blocks = budget.host_blocks()
    worker = with_pools(device_blocks, host_blocks)
    ready = Ready(
        block_size,
        list(map(PoolSize, kinds, device_blocks, host_blocks, block_bytes)),
        device.type,
        str(dtype).removeprefix("torch."),
        attention=worker.runner.groups[0].backend.__name__,
        weight_bytes=model.weight_bytes + (draft.weight_bytes if draft else 0),
        weights_digest=model.digest,
        tokens_per_read=_tokens_per_read(assignment, device, dtype),
        resident_bytes=psutil.Process().memory_info().rss,
    )

    def load_again(updates: tuple[str, ...], running: Decoder) -> Decoder:
        newer = replace(assignment, updates=updates)
        check_fit([newer], device, dtype, budget.free_bytes_for_update(), "Beside the old ones, the new weights")
        return load_model(newer, device, dtype, tp, heartbeat, before=running.checksums)

    reloader = Reloader(worker, ready, load_again, lambda model: make_runner(model, device_blocks, host_blocks, stages))
    return StartedRank(worker, ready, reloader)


def _tokens_per_read(assignment: Assignment, device: torch.device, dtype: torch.dtype) -> int:
    """What a draft token costs on this rank; or 0, to decline the default's lookup where it could lose."""
    options, spec = assignment.options, assignment.spec
    # A recurrent layer computes each accepted draft token twice. On a GPU, draft tokens cost the step its graph.
    could_lose = spec.cache_groups[-1].recurrent or device.type != "cpu"
    if options.speculative_config is None and could_lose:
        return 0
    width = bytes_per_weight(spec.quantization_config, options.rounding, dtype.itemsize)
    return tokens_per_read(device, dtype, bits=4 if width < 1 else 8 * int(width))


def _capture_graphs(runner: ModelRunner, options: EngineOptions) -> Graphs | None:
    has_flash = all(issubclass(group.backend, FlashAttention) for group in runner.groups)
    if options.enforce_eager or not (has_flash and runner.model.capturable and runner.model.shard.layout.size == 1):
        return None
    graphs = Graphs(runner)
    return graphs if graphs.capture(_most_decode_rows(options), _longest_context(runner, options)) else None


def _count_ranks_on_card(
    assignment: Assignment, device: torch.device, heartbeat: Heartbeat, rendezvous: Rendezvous | None
) -> int:
    """Workers that the driver starts all see the same cards. Those that join it may each see their own."""
    if rendezvous is None or assignment.options.listen is None:
        on_gpu = device.type == "cuda"
        return len(range(device.index, assignment.local_size, torch.cuda.device_count())) if on_gpu else 0
    sizes = [layout.size for layout in assignment.options.replicas()]
    index, card = sum(sizes[: assignment.replica]) + assignment.rank, card_id(device)
    # The store keeps the answers, so a restarted rank waits for nobody. A rank on a CPU answers, and asks nothing.
    with heartbeat.waiting_for_peers():
        cards = rendezvous.exchange("cards", index, sum(sizes) if card else 0, card)
    return cards.count(card)


def _join_groups(
    assignment: Assignment, shard: Shard, device: torch.device, heartbeat: Heartbeat, rendezvous: Rendezvous | None
) -> tuple[Group, Group]:
    """The ranks of this stage, and the ranks at this place in every stage."""
    layout, name = assignment.layout, assignment.group
    if rendezvous is None or layout.size == 1:
        return Group(), Group()
    with heartbeat.waiting_for_peers():
        cards = rendezvous.exchange(f"{name}/cards", shard.rank, layout.size, card_id(device))
    use_nccl = all(cards) and len(set(cards)) == len(cards)  # NCCL refuses two ranks on one card.
    if use_nccl and assignment.options.listen is None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    join = partial(partial(rendezvous.nccl, device=device) if use_nccl else rendezvous.gloo, heartbeat=heartbeat)
    with heartbeat.waiting_for_peers():
        tp = join(f"{name}/tp{shard.stage}", shard.tp_rank, layout.tp) if layout.tp > 1 else Group()
        pipeline = join(f"{name}/pp{shard.tp_rank}", shard.stage, layout.pp) if layout.pp > 1 else Group()
    return tp, pipeline


# ---- Trial steps, so that what cannot work here fails now, and a GPU's peak of memory is known


def _size_pools(budget: MemoryBudget, make_trial: Callable[[], Worker]) -> list[int]:
    """The trial's worker has pools of one block."""
    run: Callable[[Worker], None] = _run_small_steps
    if isinstance(budget, GpuBudget):
        budget.begin_trial()
        run = partial(_run_largest_steps, options=budget.assignment.options, most_tokens=budget.most_tokens())
    with closing(make_trial()) as trial:
        run(trial)
        if trial.draft:
            run(Worker(trial.draft))
        return budget.device_blocks()


def _run_small_steps(worker: Worker) -> None:
    for length in (2, 1):
        worker.execute(StepPlan([], [_chunk(worker, length, end=length)]))


def _run_largest_steps(worker: Worker, options: EngineOptions, most_tokens: int) -> None:
    """A step full of prompts, the first at the end of the longest context, and a step full of decodes.

    `most_tokens` may differ between a replica's ranks, whose steps must match in size. So it moves only a start.
    """
    context = _longest_context(worker.runner, options)
    budget = min(options.max_num_batched_tokens, options.max_num_seqs * context)
    first, *others = [min(context, budget - spent) for spent in range(0, budget, context)]
    prompts = [_chunk(worker, first, end=max(first, min(context, most_tokens)))]
    prompts += [_chunk(worker, length, end=length) for length in others]
    worker.execute(StepPlan([], prompts))
    decodes = [_chunk(worker, 1, end=1)] * _most_decode_rows(options)
    if len(decodes) > 1:  # Beside a greedy row, the sampler copies the others.
        decodes[0] = _chunk(worker, 1, end=1, sampling=GREEDY)
    worker.execute(StepPlan([], decodes))


def _longest_context(runner: ModelRunner, options: EngineOptions) -> int:
    most = runner.model.shard.spec.max_positions
    return min(options.max_model_len or most, most)


def _most_decode_rows(options: EngineOptions) -> int:
    drafts = options.speculation.num_speculative_tokens if options.speculative_config and options.speculation else 0
    return min(options.max_num_seqs * (1 + drafts), options.max_num_batched_tokens)


def _chunk(worker: Worker, length: int, end: int, sampling: Sampling = COSTLIEST) -> Chunk:
    """It reads and writes block 0, since the answers do not matter."""
    runner = worker.runner
    chunk = Chunk([0] * length, end - length, [[0] * math.ceil(end / runner.block_size)] * len(runner.groups))
    if not runner.model.shard.spec.has_head:
        return chunk._replace(extras=Extras(embed=True))
    return chunk._replace(sampling=sampling, extras=Extras(targets=[0] * (length - 1)))
