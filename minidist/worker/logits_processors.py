"""What changes logits before sampling: penalties, biases, plugins' processors, and a grammar's mask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minidist.common.plans import Sampling
from minidist.common.plugins import LOGITS_PROCESSORS
from minidist.platform.devices import upload

BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")  # [256, 8]
BIASES_OF_BYTE = np.where(BITS_OF_BYTE, 0, -np.inf)


def process_logits(logits: Tensor, rows: Sequence[Sampling]) -> dict[int, str]:
    """Edits logits [B, V] in place. Returns the error of each row whose plugin failed."""
    _penalize_repetition(logits, rows)
    _penalize_frequency(logits, rows)
    _bias(logits, rows)
    errors = _run_plugins(logits, rows)
    _mask(logits, rows)  # Last, so that nothing can bring back a token that the grammar forbids.
    return errors


def _penalize_repetition(logits: Tensor, rows: Sequence[Sampling]) -> None:
    """Penalties touch only the tokens that have appeared, never a whole row. They index the flattened logits."""
    width, flat = logits.shape[1], logits.view(-1)
    appeared = [
        np.asarray(token_ids, np.int64) + row * width
        for row, sampling in enumerate(rows)
        if sampling.params.repetition_penalty != 1
        for token_ids in (sampling.prompt_ids, sampling.output_ids)
    ]
    if not appeared:
        return
    index = upload(np.concatenate(appeared), logits.device)
    factor = upload([sampling.params.repetition_penalty for sampling in rows], logits.device, torch.float32)[
        index // width
    ]
    values = flat[index]
    flat[index] = torch.where(values > 0, values / factor, values * factor)  # A repeated token writes one value again.


def _penalize_frequency(logits: Tensor, rows: Sequence[Sampling]) -> None:
    width = logits.shape[1]
    generated = [
        np.asarray(sampling.output_ids, np.int64) + row * width
        for row, sampling in enumerate(rows)
        if sampling.params.presence_penalty or sampling.params.frequency_penalty
    ]
    if not generated:
        return
    index, counts = np.unique(np.concatenate(generated), return_counts=True)
    settings = np.array([(sampling.params.presence_penalty, sampling.params.frequency_penalty) for sampling in rows])
    presence, frequency = settings[index // width].T
    costs = upload(presence + frequency * counts, logits.device, torch.float32)
    logits.view(-1).index_add_(0, upload(index, logits.device), costs, alpha=-1)


def _bias(logits: Tensor, rows: Sequence[Sampling]) -> None:
    biases: dict[int, float] = {}
    for row, sampling in enumerate(rows):
        if sampling.params.logit_bias or sampling.banned:
            own = {**(sampling.params.logit_bias or {}), **dict.fromkeys(sampling.banned, -torch.inf)}
            biases |= {row * logits.shape[1] + token: bias for token, bias in own.items()}
    if biases:
        values = upload(list(biases.values()), logits.device, torch.float32)
        logits.view(-1).index_add_(0, upload(list(biases), logits.device), values)


def _run_plugins(logits: Tensor, rows: Sequence[Sampling]) -> dict[int, str]:
    errors = {}
    for row, sampling in enumerate(rows):
        for name, argument in (sampling.params.logits_processors or {}).items():
            own = logits[row]
            try:
                returned = LOGITS_PROCESSORS[name](own, list(sampling.prompt_ids), list(sampling.output_ids), argument)
                # An edit in place may return the part that it edited, which is no new row.
                if isinstance(returned, Tensor | np.ndarray) and returned.shape in (own.shape, (1, len(own))):
                    own.copy_(torch.as_tensor(returned).flatten())
            except Exception as error:  # A plugin's bug ends its own request only.
                errors[row] = f"The logits processor {name!r} failed: {type(error).__name__}: {error}"
    return errors


def _mask(logits: Tensor, rows: Sequence[Sampling]) -> None:
    """Each byte of a mask looks up its eight biases, 0 or -inf: several times quicker than a masked fill."""
    masks = {row: sampling.mask for row, sampling in enumerate(rows) if sampling.mask}
    if not masks:
        return
    device, vocab = logits.device, logits.shape[1]
    biases_of_byte = upload(BIASES_OF_BYTE, device, torch.float32)
    mask_bytes = upload(np.frombuffer(b"".join(masks.values()), np.uint8).astype(np.int32), device, torch.int32)
    biases = biases_of_byte.index_select(0, mask_bytes).view(len(masks), -1)[:, :vocab]
    logits.index_add_(0, upload(list(masks), device), biases)
