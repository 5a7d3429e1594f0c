"""What callers get back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability of the kind that `logprobs_mode` names. Rank 1 is the likeliest."""

    logprob: float
    rank: int
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # One position: the token that stands there, then the top k, by token id.


@dataclass(frozen=True)
class ToolCall:
    index: int  # Among the choice's calls.
    id: str
    name: str
    arguments: str  # A JSON object, as text.


@dataclass
class CompletionOutput:
    """One choice of a request."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: Sequence[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    stop_reason: str | int | None = None  # The stop string, or the one of `stop_token_ids`, that ended it.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    cumulative_logprob: float | None = None  # This and the offsets come with `logprobs`.
    text_offsets: list[int] | None = None  # Where each token begins in the choice's whole text.
    hidden_states: dict[int, Any] | None = None  # By layer, a float32 array [tokens, hidden]. It comes at the end.


class Delta(CompletionOutput):
    """What one choice has gained since its last delta. Its last delta has a `finish_reason`."""


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None for a prompt given as token ids.
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: Sequence[Logprobs | None] | None = None
    num_cached_tokens: int = 0
    events: list[tuple[str, float]] = field(default_factory=list)  # The first choice's, on `time.monotonic()`.
    finished: bool = False


@dataclass(frozen=True)
class WorkerInfo:
    replica: int
    role: str
    rank: int  # Within its replica.
    host: str
    pid: int


@dataclass(frozen=True)
class ReplicaStats:
    replica: int
    role: str
    running: int
    waiting: int
    swapped: int
    device_blocks_used: int
    device_blocks_total: int
    cpu_blocks_used: int
    cpu_blocks_total: int
    states_used: int = 0
    states_total: int = 0


@dataclass
class Stats:
    """The engine now, summed over replicas. A block is used while a live request holds it."""

    running: int = 0
    waiting: int = 0
    swapped: int = 0
    device_blocks_used: int = 0
    device_blocks_total: int = 0
    cpu_blocks_used: int = 0
    cpu_blocks_total: int = 0
    swap_outs: int = 0
    recomputes: int = 0
    migrations: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    cpu_hit_tokens: int = 0  # The part of prefix_hit_tokens that came back from the host pool.
    generated_tokens: int = 0
    restarts: int = 0
    workers: list[WorkerInfo] = field(default_factory=list)  # Of the replicas that are serving.
    draft_tokens: int = 0  # Proposed by speculation.
    accepted_tokens: int = 0  # The draft tokens that were right.
    replicas: list[ReplicaStats] = field(default_factory=list)  # Those that are serving.
    states_used: int = 0  # Of recurrent layers, on the device. Each running sequence holds one.
    states_total: int = 0
