"""Starts an engine: chooses its executor, waits for its ranks, and sends a request through each replica."""

import logging
import threading
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.options import EngineOptions, format_size
from minidist.common.outputs import Stats
from minidist.common.plans import NOT_FINITE, Assignment, Inbox, PoolSize, Rank
from minidist.common.sampling_params import SamplingParams
from minidist.common.sequence import Sequence
from minidist.engine.engine import Engine
from minidist.model.resolve import ResolvedModel, resolve_draft
from minidist.parallel.tensor import Shard
from minidist.platform.logs import flush, format_table

if TYPE_CHECKING:
    from minidist.cluster.cluster import Cluster
    from minidist.engine.local import LocalExecutor

log = logging.getLogger(__name__)


class ContextLimit(NamedTuple):
    tokens: int
    reason: str  # Ends the sentence "The prompt has N tokens, but ...".


class _Overflow(EngineError):
    """The warm-up's logits were not finite in float16."""


def start_engine(model: ResolvedModel, options: EngineOptions) -> tuple[Engine, ContextLimit]:
    """An older GPU has no bfloat16, and some models, such as Gemma 3, have activations too large for float16."""
    try:
        return _start(model, options)
    except _Overflow as error:
        if options.dtype != "auto" or options.listen:  # Workers that joined have left with the engine.
            raise EngineError(f"{error} Use dtype='float32', or 'bfloat16' on a device that has it.") from None
    log.info("This model overflows in float16, so it starts again in float32, which takes twice the memory.")
    options = replace(options, dtype="float32")
    return _start(replace(model, options=options), options)


def _start(model: ResolvedModel, options: EngineOptions) -> tuple[Engine, ContextLimit]:
    inbox, num_replicas = Inbox(), len(options.replicas())
    engine = Engine(_executor(model, options, inbox), inbox, options)
    try:
        _wait_for(engine, lambda: len(engine.router.schedulers) == num_replicas)
        ranks = engine.ranks()
        _warm_up(engine, num_replicas, max_len=3 if model.spec.has_head else 1)
    except BaseException:
        engine.close()
        raise
    finally:
        flush()
    vars(engine.router.counters).update(vars(Stats()))  # The warm-up shows in no statistic.
    engine.executor.serving = True
    _log_ranks(ranks)
    limit = _context_limit(ranks)
    log.info("Ready, with a context of %s tokens.", f"{limit.tokens:,}")
    return engine, limit


def _executor(model: ResolvedModel, options: EngineOptions, inbox: Inbox) -> "LocalExecutor | Cluster":
    """Each is imported only if it is used: a driver of processes runs no model, and a single rank needs no cluster."""
    assignment = _assign(model, options)
    if draft := resolve_draft(model, options):
        # The draft model's keys go by the block table of full attention. A model that has none must then keep one.
        spec = replace(model.spec, keeps_all_keys=model.spec.cache_groups[0].window is not None)
        assignment = replace(assignment, spec=spec, draft=_assign(draft, options))
    if options.listen or options.worker_processes or sum(layout.size for layout in options.replicas()) > 1:
        from minidist.cluster.cluster import Cluster

        return Cluster(assignment, model.files, inbox)
    from minidist.engine.local import LocalExecutor

    return LocalExecutor(assignment, inbox)


def _assign(model: ResolvedModel, options: EngineOptions) -> Assignment:
    if options.listen:  # Each host finds its own copy.
        return Assignment(model.name, model.spec, model.options)
    assignment = Assignment(str(model.files.folder), model.spec, model.options)
    if options.load_format != "dummy":
        if not all(file.is_file() for file in model.files.weights()):
            from minidist.worker.checks import check_fit_before_download

            check_fit_before_download(assignment)
        model.files.fetch_weights()  # Once, and not in every worker.
    return assignment


def _wait_for(engine: Engine, condition: Callable[[], bool]) -> None:
    while not condition():
        if failure := engine.failure:
            raise failure.__cause__ if isinstance(failure.__cause__, InvalidArgument) else failure
        time.sleep(0.005)


def _warm_up(engine: Engine, num_replicas: int, max_len: int) -> None:
    """A request for each replica goes through the whole path, a KV transfer included. It is too short to be cached."""
    requests = [_WarmUp(max_len) for _ in range(num_replicas)]
    engine.submit(list(requests))
    _wait_for(engine, lambda: all(request.wait(0) for request in requests))
    for request in requests:
        if error := request.sequences[0].error:
            overflowed = error == NOT_FINITE and engine.ranks()[0].ready.dtype == "float16"
            raise (_Overflow if overflowed else EngineError)(f"The warm-up request failed: {error}")


class _WarmUp:
    def __init__(self, max_len: int) -> None:
        self.sequences = [Sequence(self, "warm-up", array("i", [0]), SamplingParams(), max_len)]
        self._done = threading.Event()

    def wait(self, timeout: float | None = None) -> bool:
        return self._done.wait(timeout)

    def on_token(self, seq: Sequence, token_id: int, logprobs: bytes | None) -> bool:
        return False

    def on_finish(self, seq: Sequence) -> None:
        self._done.set()

    def on_failure(self, error: EngineError) -> None:
        """Start-up raises it."""


def _log_ranks(ranks: list[Rank]) -> None:
    rows = [("replica", "role", "rank", "host", "pid", "layers", "weights", "device pool", "host pool")]
    for rank in ranks:
        assignment, ready = rank.assignment, rank.ready
        layers = Shard(assignment.spec, assignment.layout, assignment.rank).layers
        device_pool = "; ".join(_describe(pool, pool.device_blocks, ready.block_size) for pool in ready.pools)
        host_pool = "; ".join(_describe(pool, pool.host_blocks, ready.block_size) for pool in ready.pools)
        who = str(assignment.replica), assignment.layout.role, str(assignment.rank), rank.host, str(rank.pid)
        rows.append(
            (*who, f"{layers.start}-{layers.stop - 1}", format_size(ready.weight_bytes), device_pool, host_pool)
        )
    log.info("Running as %s:\n%s", ready.runs_as, format_table(rows))
    in_use = format_size(sum(rank.ready.resident_bytes for rank in ranks))
    reserved = "The host pool is" if ready.device == "cuda" else "The pools are"
    log.info("Host memory in use now: %s. %s only reserved: a block takes memory once it is used.", in_use, reserved)


def _describe(pool: PoolSize, blocks: int, block_size: int) -> str:
    size = format_size(blocks * pool.block_bytes)
    if pool.kind.recurrent:
        return f"{blocks:,} states, {size}"
    return f"{blocks:,} {'window ' * bool(pool.kind.window)}blocks, {size}, {blocks * block_size:,} tokens"


def _context_limit(ranks: list[Rank]) -> ContextLimit:
    """The longest sequence that every replica can hold alone. A pool that holds a whole window sets no limit."""
    spec, options, block_size = ranks[0].assignment.spec, ranks[0].assignment.options, ranks[0].ready.block_size
    wanted = options.max_model_len or spec.max_positions
    short = [pool for rank in ranks for pool in rank.ready.pools if pool.device_blocks < pool.kind.span(block_size)]
    tokens = min((pool.device_blocks * block_size for pool in short), default=wanted)
    if tokens < wanted:
        log.warning("The context is limited to %s: the KV cache holds no more.", f"{tokens:,} tokens, not {wanted:,}")
        return ContextLimit(tokens, f"the KV cache holds {tokens:,} tokens. Shorten it, or raise --kv-cache-size")
    if wanted < spec.max_positions:
        reason = f"the context is limited to {wanted:,} tokens. Shorten it, or raise --max-model-len"
        return ContextLimit(wanted, reason)
    return ContextLimit(wanted, f"the model's context is {wanted:,} tokens. Shorten it")
