"""The plain data that passes between the driver, which decides, and its workers, which execute."""

import queue
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from minidist.common.options import EngineOptions, ReplicaLayout
from minidist.common.sampling_params import SamplingParams
from minidist.common.spec import CacheKind, ModelSpec

Tables = list[list[int]]  # A sequence's block table in each cache group. Most models have one group.
NOT_FINITE = "No token has a finite logit: the model overflowed, its weights are damaged, or every token is banned."

# ---- A step


class Sampling(NamedTuple):
    """All that a sequence's next token depends on, besides its logits and its position."""

    params: SamplingParams
    seed: int  # Of this request and choice.
    banned: Sequence[int] = ()  # Stop tokens, until `min_tokens` is reached.
    mask: bytes | None = None  # One bit for each token that a grammar allows, lowest first.
    prompt_ids: Sequence[int] = ()  # With `output_ids`, the history that penalties read.
    output_ids: Sequence[int] = ()
    draft_masks: Sequence[bytes | None] = ()  # The mask after each draft token.


class Extras(NamedTuple):
    """What a request may ask of a chunk besides a token. Few do."""

    embed: bool = False  # Return the last token's hidden state.
    targets: Sequence[int] = ()  # The prompt token that follows each token, to be scored.
    num_top_logprobs: int = 0  # How many of the likeliest tokens to report beside each target.
    hooks: dict[str, Any] | None = None  # Layer hooks, with their arguments.
    hidden_layers: Sequence[int] | None = None  # Return these layers' outputs.


class Chunk(NamedTuple):
    """One sequence's share of a step: a whole prompt, a piece of one, or the single token of a decode."""

    token_ids: Sequence[int]
    start: int  # The position of the first token. Everything before it is in the cache.
    tables: Tables
    sampling: Sampling | None = None  # Sample after the last known token, and after each draft token.
    seq_id: int = 0  # By this the wire knows what it has sent already.
    num_drafts: int = 0  # It ends in this many draft tokens.
    draft_input: "Chunk | None" = None  # What the draft model must compute first, in the blocks of our first table.
    extras: Extras | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def num_known(self) -> int:
        return len(self.token_ids) - self.num_drafts

    @property
    def watches_layers(self) -> bool:
        return bool(self.extras and (self.extras.hooks or self.extras.hidden_layers))


class Copy(NamedTuple):
    direction: Literal["to_host", "to_device", "on_device"]
    source: int
    target: int
    group: int = 0


class StepPlan(NamedTuple):
    """Every rank of a replica makes the copies, in order, then runs the chunks. With no chunks there is no result."""

    copies: list[Copy]
    chunks: list[Chunk]


class Sampled(NamedTuple):
    token_id: int
    logprobs: bytes | None = None  # Packed, as `text/` reads them.
    error: str | None = None


@dataclass(slots=True)
class ChunkResult:
    tokens: list[Sampled] = field(default_factory=list)  # One, and one more for each draft token that was accepted.
    prompt_logprobs: list[bytes] = field(default_factory=list)
    embedding: list[float] | None = None
    hidden_states: dict[int, bytes] = field(default_factory=dict)  # By layer, the chunk's rows in float32.
    draft_share: float = 0  # The time that the draft model took in this step, as a share of the model's own.
    error: str | None = None


class StepDone(NamedTuple):
    replica: int
    results: list[ChunkResult]


# ---- A KV transfer, from a prefill replica to a decode replica


class Piece(NamedTuple):
    """What one prefill rank sends to one decode rank: some layers and KV heads of one cache group."""

    sender: int
    receiver: int
    group: int
    sent: tuple[slice, slice]  # The layers and the heads, as the sender numbers its own.
    received: tuple[slice, slice]  # The same ones, as the receiver does.


class Transfer(NamedTuple):
    id: int
    source: int
    source_blocks: Tables
    target: int
    target_blocks: Tables
    pieces: list[Piece]
    generation: int  # Names the process groups between the two replicas. It is new after any failure.


class CancelTransfer(NamedTuple):
    id: int


class PieceDone(NamedTuple):
    transfer_id: int
    error: str | None = None


# ---- A replica's life


@dataclass(frozen=True)
class Assignment:
    """Tells a new worker which rank it is."""

    model: str
    spec: ModelSpec
    options: EngineOptions
    layout: ReplicaLayout = field(default_factory=ReplicaLayout)
    replica: int = 0
    rank: int = 0  # stage * tp + the rank within the stage
    group: str = ""  # Names the replica's process groups. It is new at every restart.
    store_port: int = 0
    local_rank: int = 0
    local_size: int = 1  # Ranks that share this host.
    device_blocks: Sequence[int] = ()  # At a restart, the size that each pool had: what was admitted must still fit.
    updates: tuple[str, ...] = ()  # Folders of newer weights, to be read over the model's own in this order.
    draft: "Assignment | None" = None  # The draft model, for speculation.


class PoolSize(NamedTuple):
    """What a rank has set aside for one cache group."""

    kind: CacheKind
    device_blocks: int
    host_blocks: int
    block_bytes: int = 0


class Ready(NamedTuple):
    """A rank has loaded its weights and run a step."""

    block_size: int
    pools: list[PoolSize]
    device: str = ""  # Its type, such as "cpu".
    dtype: str = ""
    attention: str = ""  # The back end.
    weight_bytes: int = 0
    weights_digest: int = 0  # Of what it read from the checkpoint. After a restart it must be the same.
    resident_bytes: int = 0  # Of the host's memory, by its whole process.
    tokens_per_read: int = 0  # So many tokens' arithmetic takes as long as reading the weights. With 0 it never drafts.

    @property
    def runs_as(self) -> str:
        """Ranks that exchange tensors must agree on it."""
        return f"{self.device} {self.dtype} {self.attention}"


@dataclass(eq=False)
class Rank:
    """The driver's record of one process's share of a replica."""

    assignment: Assignment
    host: str
    pid: int = 0
    ready: Ready = field(init=False)  # Set once it has loaded.

    def __str__(self) -> str:
        role, replica = self.assignment.layout.role, f"replica {self.assignment.replica}"
        replica = replica if role == "both" else f"{role} {replica}"
        return f"rank {self.assignment.rank} of {replica} (host {self.host}, pid {self.pid or 'unknown'})"


class ReplicaUp(NamedTuple):
    replica: int
    ranks: Sequence[Rank]


class ReplicaDown(NamedTuple):
    replica: int
    cause: str


# ---- New weights. Every rank loads them beside its old ones, and only if all succeed does any switch.


class UpdateWeights(NamedTuple):
    """From the caller to the loop, which hands it to the executor once the requests before its barrier have ended."""

    updates: tuple[str, ...]
    done: "Future[str | None]"  # The reason, if the old weights stay.


class LoadWeights(NamedTuple):
    updates: tuple[str, ...]


class WeightsLoaded(NamedTuple):
    error: str | None


class SwitchWeights(NamedTuple):
    """A rank answers with a new `Ready`."""

    to_new: bool


Order = StepPlan | Transfer | CancelTransfer


class Inbox(queue.SimpleQueue[Any]):
    """All that other threads have to tell the engine's."""

    def take(self, wait: bool = True) -> list[Any]:
        """Everything that is there. It waits for the first, but only for a moment, since ranks must be watched."""
        try:
            return [self.get(wait, timeout=0.1), *(self.get() for _ in range(self.qsize()))]
        except queue.Empty:
            return []
