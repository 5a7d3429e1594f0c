"""A sequence is one choice of one request: the tokens that are known, and how many of them are computed.

There are no phases. A prompt, a chunk of one, a decode step and a recompute all close the same gap.
"""

import hashlib
from array import array
from collections import abc
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple, Protocol

from minidist.common.outputs import FinishReason
from minidist.common.plans import Chunk, Sampling, Tables
from minidist.common.readout import Readout
from minidist.common.sampling_params import SamplingParams

IN_ORDER = attrgetter("priority", "id")  # With no plugin all priorities are equal, and ids count arrivals.


class State(Enum):
    WAITING = auto()  # In a queue, with no blocks.
    SWAPPED = auto()  # In a queue, with its blocks on the host.
    RUNNING = auto()  # It holds device blocks.
    BUSY = auto()  # The same, but they are being written, so they can be neither freed nor moved.
    FINISHED = auto()


class Listener(Protocol):
    """Receives a sequence's output, on the engine's thread. It is the sequence's `Request`, in text/request.py."""

    def on_token(self, seq: "Sequence", token_id: int, logprobs: bytes | None) -> bool:
        """Return True to stop the sequence."""

    def on_finish(self, seq: "Sequence") -> None:
        """Called exactly once, when it holds no more blocks."""


class Constraint(Protocol):
    def masks(self, draft_tokens: abc.Sequence[int]) -> list[bytes | None]:
        """The mask of the next sample, then the mask after each draft token, as far as those are allowed."""


class RemoteKV(NamedTuple):
    """In a split, where a prompt's KV waits until a decode replica has pulled it."""

    replica: int
    tables: Tables
    held: Tables  # The same, less what a window has passed.
    release: abc.Callable[[Tables], None]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    listener: Listener = field(repr=False)  # A finished sequence has none.
    request_id: str
    prompt_ids: "array[int]"  # A request's choices share it, and `keys` too.
    params: SamplingParams
    max_len: int  # It ends on reaching this many tokens.
    index: int = 0  # Which of the request's choices this is.
    stop_ids: tuple[int, ...] = ()
    seed: int = 0
    salt: bytes = b""  # Only sequences with the same salt share blocks.
    constraint: Constraint | None = None
    readout: Readout | None = None  # Only if it wants more than tokens, such as its prompt's scores.
    keys: list[bytes] = field(default_factory=list)  # Of its full blocks, as far as they have been hashed.

    # What has come of it. The driver holds all of this, so any replica can take the sequence over.
    output_ids: "array[int]" = field(default_factory=lambda: array("i"))
    num_cached_tokens: int | None = None  # None until it is first admitted.
    events: list[tuple[str, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None

    # Where it stands in the engine.
    id: int = 0  # It counts arrivals.
    priority: float = 0  # From a plugin's policy. The lowest goes first.
    ranked_at: int = 0  # Its output tokens when the policy was last asked.
    replica: int = -1
    state: State = State.WAITING
    num_computed: int = 0
    tables: Tables = field(default_factory=list)
    host_tables: Tables = field(default_factory=list)  # While it is swapped out.
    snapshots: abc.Set[int] = frozenset()  # The positions at which its recurrent state is to be kept for others.
    remote_kv: RemoteKV | None = None
    crashes: int = 0  # Workers that have died while running it, since its last token.

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.output_ids)

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @property
    def num_reusable(self) -> int:
        """Tokens that may come from a cache: all but the last, whose logits we need, and any that a readout needs."""
        most = self.num_tokens - 1
        return self.readout.num_read(most) if self.readout else most

    def tokens(self, start: int, end: int) -> "array[int]":
        cut = len(self.prompt_ids)
        return self.prompt_ids[start:end] + self.output_ids[max(start - cut, 0) : max(end - cut, 0)]

    def chunk_to(self, end: int) -> Chunk:
        """The uncomputed tokens up to `end`, and what to do with their logits."""
        start, caught_up = self.num_computed, end == self.num_tokens
        return Chunk(
            token_ids=self.tokens(start, end),
            start=start,
            tables=self.tables.copy(),
            sampling=self._sampling() if caught_up and end < self.max_len else None,
            seq_id=self.id,
            extras=self.readout.extras(start, end, caught_up) if self.readout else None,
        )

    def _sampling(self) -> Sampling:
        banned = self.stop_ids if len(self.output_ids) < self.params.min_tokens else ()
        mask = self.constraint.masks(())[0] if self.constraint else None
        return Sampling(self.params, self.seed, banned, mask, self.prompt_ids, self.output_ids)

    def release_remote_kv(self) -> None:
        if self.remote_kv:
            self.remote_kv.release(self.remote_kv.held)
            self.remote_kv = None

    def reusable_keys(self, block_size: int) -> list[bytes]:
        return self.block_keys(self.num_reusable // block_size * block_size, block_size)

    def block_keys(self, num_tokens: int, block_size: int) -> list[bytes]:
        """A key for each block of the first `num_tokens`. Each hashes the one before, so it names a whole prefix."""
        num_full = num_tokens // block_size
        while len(self.keys) < num_full:
            if len(self.keys) == self.num_prompt_tokens // block_size:
                self.keys = self.keys.copy()  # From here on, each choice has keys of its own.
            self.keys.append(self._hash(len(self.keys), block_size, num_tokens))
        partial = [self._hash(num_full, block_size, num_tokens)] if num_tokens % block_size else []
        return self.keys[:num_full] + partial

    def _hash(self, block: int, block_size: int, num_tokens: int) -> bytes:
        parent = self.keys[block - 1] if block else hashlib.sha256(self.salt).digest()
        tokens = self.tokens(block * block_size, min((block + 1) * block_size, num_tokens))
        return hashlib.sha256(parent + tokens.tobytes()).digest()
