"""What requests ask to have done after each layer: their hooks, and the return of their hidden states."""

from itertools import accumulate

import torch
from torch import Tensor

from minidist.common.plans import Chunk, ChunkResult
from minidist.common.plugins import LAYER_HOOKS


def after_layer(chunks: list[Chunk], results: list[ChunkResult], layer: int, hidden: Tensor) -> None:
    """hidden: the layer's output [T, E], which hooks may change. Each request gets only its own rows."""
    for chunk, result, end in zip(chunks, results, accumulate(len(c.token_ids) for c in chunks), strict=True):
        rows = hidden[end - len(chunk.token_ids) : end]
        for name, argument in (chunk.hooks or {}).items():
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
        if layer in (chunk.hidden_layers or ()):
            result.hidden_states[layer] = rows.float().cpu().numpy().tobytes()
