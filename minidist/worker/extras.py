"""What a request may ask for besides tokens: its prompt's scores, an embedding, layer hooks and hidden states."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.common.plans import NOT_FINITE, Chunk, ChunkResult, Extras
from minidist.common.plugins import LAYER_HOOKS
from minidist.model.decoder import Decoder
from minidist.platform.devices import upload
from minidist.worker.sampler import pack_logprobs

SCORE_ROWS = 128  # A prompt's logits are made this many rows at a time: all at once they could take gigabytes.


def read_extras(model: Decoder, extras: Extras, hidden: Tensor, result: ChunkResult) -> None:
    """hidden: the chunk's own [tokens, E], after the last layer."""
    if extras.targets:
        _score_prompt(model, extras, hidden, result)
    if extras.embed:
        state = F.normalize(model.final_states(hidden[-1:]).float())[0]
        result.embedding = state.tolist()
        result.error = result.error if state.isfinite().all() else NOT_FINITE


def _score_prompt(model: Decoder, extras: Extras, hidden: Tensor, result: ChunkResult) -> None:
    """A prompt's last token has no target."""
    targets = upload(list(extras.targets), hidden.device)
    for states, tokens in zip(hidden[: len(targets)].split(SCORE_ROWS), targets.split(SCORE_ROWS), strict=True):
        logits = model.logits(model.final_states(states))
        if logits is None:
            continue
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        result.prompt_logprobs += pack_logprobs(logprobs, tokens, [extras.num_top_logprobs] * len(tokens))
        if not logits.amax().isfinite():
            result.error = NOT_FINITE


def after_layer(chunks: list[Chunk], results: list[ChunkResult], layer: int, hidden: Tensor) -> None:
    """hidden: the layer's output [T, E], which hooks may change. Each request gets only its own rows."""
    for chunk, result, end in zip(chunks, results, accumulate(len(c.token_ids) for c in chunks), strict=True):
        if not chunk.extras:
            continue
        rows = hidden[end - len(chunk.token_ids) : end]
        for name, argument in (chunk.extras.hooks or {}).items():
            try:
                positions = torch.arange(chunk.start, chunk.end, device=rows.device)
                returned = LAYER_HOOKS[name](rows.view(rows.shape), layer, positions, argument)
                if returned is not None:
                    returned = torch.as_tensor(returned)
                    if returned.shape != rows.shape:
                        raise ValueError(f"it returned the shape {list(returned.shape)}, not {list(rows.shape)}")
                    rows.copy_(returned.clone())
            except Exception as error:  # A plugin's bug ends its own request only.
                result.error = result.error or f"The layer hook {name!r} failed: {type(error).__name__}: {error}"
        if layer in (chunk.extras.hidden_layers or ()):
            result.hidden_states[layer] = rows.float().cpu().numpy().tobytes()
