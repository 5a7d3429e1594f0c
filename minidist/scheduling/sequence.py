"""A sequence is one choice of one request: the tokens that are known, and how many of them are computed.

There are no phases. A prompt, a chunk of one, a decode step and a recompute all close the same gap.
"""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from minidist.messages import Chunk, Draw
from minidist.outputs import FinishReason, Logprobs
from minidist.sampling_params import SamplingParams


class Parked(NamedTuple):
    """In a split, where a prompt's KV waits until the decode replica has pulled it."""

    replica: int
    blocks: list[int]


@dataclass(eq=False, slots=True)
class Sequence:
    request_id: str
    index: int  # Which of the request's choices this is.
    token_ids: "array[int]"  # The prompt, then the output.
    params: SamplingParams
    max_len: int  # It ends on reaching this many tokens.
    stop_ids: tuple[int, ...] = ()
    seed: int = 0
    salt: bytes = b""  # Only sequences with the same salt share blocks.
    embed: bool = False

    # What has come of it. The driver holds all of this, so any replica can take the sequence over.
    num_prompt_tokens: int = field(init=False)
    priority: tuple[float, int] = (0, 0)  # The policy's number, then the order of arrival. The lowest goes first.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # From the second token on.
    embedding: list[float] | None = None
    num_cached_tokens: int | None = None  # None until it is first admitted.
    events: list[tuple[str, float]] = field(default_factory=list)
    strikes: int = 0  # Workers that have died while running it, since it last got a token.
    finish_reason: FinishReason | None = None
    error: str | None = None

    # Where it stands on its present replica.
    num_computed: int = 0
    blocks: list[int] = field(default_factory=list)
    host_blocks: list[int] = field(default_factory=list)  # Held while it is swapped out.
    busy: bool = False  # A step or a transfer is writing its blocks, so they can be neither freed nor moved.
    parked: Parked | None = None
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def needs_scores(self) -> bool:
        wanted = self.params.prompt_logprobs is not None and self.index == 0
        return wanted and len(self.prompt_logprobs) < self.num_prompt_tokens - 1

    @property
    def num_reusable(self) -> int:
        """Tokens that may come from a cache: all but those whose logits we need, and the cache holds no logits."""
        return len(self.prompt_logprobs) if self.needs_scores else len(self.token_ids) - 1

    def block_keys(self, num_tokens: int, block_size: int) -> list[bytes]:
        """A key for each block of the first `num_tokens`. Each hashes the one before, so it names a whole prefix."""
        num_full = num_tokens // block_size
        while len(self._keys) < num_full:
            self._keys.append(self._hash(len(self._keys), block_size, num_tokens))
        partial = [self._hash(num_full, block_size, num_tokens)] if num_tokens % block_size else []
        return self._keys[:num_full] + partial

    def _hash(self, block: int, block_size: int, num_tokens: int) -> bytes:
        parent = self._keys[block - 1] if block else hashlib.sha256(self.salt).digest()
        tokens = self.token_ids[block * block_size : min((block + 1) * block_size, num_tokens)]
        return hashlib.sha256(parent + tokens.tobytes()).digest()

    def next_chunk(self, budget: int) -> Chunk:
        """The next uncomputed tokens, at most `budget` of them, and what to do with their logits."""
        start = self.num_computed
        end = min(start + budget, len(self.token_ids))
        caught_up = end == len(self.token_ids)
        return Chunk(
            token_ids=self.token_ids[start:end],
            start=start,
            blocks=self.blocks,
            draw=self._draw() if caught_up and end < self.max_len else None,
            embed=caught_up and self.embed,
            targets=self.token_ids[start + 1 : end + 1] if self.needs_scores else (),
            num_rivals=self.params.prompt_logprobs or 0,
        )

    def _draw(self) -> Draw:
        banned = self.stop_ids if self.num_output_tokens < self.params.min_tokens else ()
        history = self.token_ids[:] if self.params.has_penalties or self.params.logits_processors else None
        return Draw(self.params, self.seed, banned, history, self.num_prompt_tokens)
