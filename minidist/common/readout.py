"""What a sequence gives besides tokens: its prompt's scores, its hidden states or an embedding. Few ask for any."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from minidist.common.plans import Chunk, ChunkResult, Extras
from minidist.common.sampling_params import SamplingParams


@dataclass(slots=True)
class Readout:
    params: SamplingParams
    targets: Sequence[int]  # The tokens to be scored: the prompt from its second token on, or none.
    embed: bool

    prompt_logprobs: list[bytes] = field(default_factory=list)  # Of the targets, as far as they are scored.
    hidden_states: dict[int, list[bytes]] = field(default_factory=dict)  # By layer, a row for each token.
    embedding: list[float] | None = None

    def num_read(self, most: int) -> int:
        """How many leading tokens have nothing more to give. The others must be computed, even if they are cached."""
        if self.params.hidden_states:  # Any scores have come with them.
            return min(len(self.hidden_states.get(self.params.hidden_states[0], ())), most)
        return len(self.prompt_logprobs) if self._needs_scores else most

    def extras(self, start: int, end: int, is_last: bool) -> Extras | None:
        """What to ask of the chunk from `start` to `end`."""
        params = self.params
        if not (self.embed or self._needs_scores or params.layer_hooks or params.hidden_states):
            return None
        return Extras(
            embed=self.embed and is_last,
            targets=self.targets[start:end] if self._needs_scores else (),
            num_top_logprobs=params.prompt_logprobs or 0,
            hooks=params.layer_hooks,
            hidden_layers=params.hidden_states,
        )

    def collect(self, chunk: Chunk, result: ChunkResult) -> None:
        """Keep what the chunk gave for each of its positions. A recompute gives some of those a second time."""
        self.embedding = result.embedding
        self.prompt_logprobs += result.prompt_logprobs[len(self.prompt_logprobs) - chunk.start :]
        for layer, data in result.hidden_states.items():
            rows, size = self.hidden_states.setdefault(layer, []), len(data) // len(chunk.token_ids)
            rows += [data[start : start + size] for start in range((len(rows) - chunk.start) * size, len(data), size)]

    @property
    def _needs_scores(self) -> bool:
        return len(self.prompt_logprobs) < len(self.targets)


def readout_for(params: SamplingParams, prompt_ids: Sequence[int], index: int, embed: bool = False) -> Readout | None:
    """The first of a request's choices scores the prompt for all of them."""
    scores = params.prompt_logprobs is not None and index == 0
    if embed or scores or params.layer_hooks or params.hidden_states:
        return Readout(params, prompt_ids[1:] if scores else (), embed)
    return None
