"""transformers as the reference: what a model's own forward pass gives, with nothing of ours in it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig
from transformers.utils import logging as transformers_logging

from minidist.common.errors import InvalidArgument
from minidist.model.loading.files import ModelFiles

# Rounding alone moves some models a long way. transformers' two attentions show how far: allow this many times that.
NOISE_ALLOWED = 4


def model_class(config: Any) -> Any:
    """A multimodal checkpoint is run by its own wrapper, which may do more than its text model."""
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def load_reference(files: ModelFiles, dtype: str) -> Any:
    """With an adapter, it is peft's own forward pass. A merge would also change a tied head's embedding."""
    try:
        config = AutoConfig.from_pretrained(files.base, trust_remote_code=False)
        model = model_class(config).from_pretrained(files.base, dtype=dtype)
        if files.folder != files.base:
            import peft

            model = peft.PeftModel.from_pretrained(model, files.folder)
    except Exception as error:  # Often a package that only this checkpoint needs.
        raise InvalidArgument(
            f"There is nothing to compare with, as transformers cannot load {files.folder}: {error}"
        ) from None
    return model.eval()


@torch.inference_mode()
def own_logprobs(
    model: Any, sequences: Sequence[Tensor | list[int]], attention: str, tick: Callable[[], None] = lambda: None
) -> list[Tensor]:
    """[length, V] for each sequence, run whole and alone. A model without that kind of attention keeps its last."""
    with contextlib.suppress(ValueError), quietly():
        model.set_attn_implementation(attention)
    results = []
    for token_ids in sequences:
        logits = model(input_ids=torch.as_tensor(token_ids)[None], use_cache=False).logits[0]
        results.append(logits.float().log_softmax(-1))
        tick()
    return results


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and reports, where we say ourselves what matters in them."""
    level, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
        if had_bars:
            transformers_logging.enable_progress_bar()
