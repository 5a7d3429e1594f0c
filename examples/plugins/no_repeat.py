"""A logits processor: never produce a run of `size` tokens that has already appeared.

minidist run --plugins examples.plugins.no_repeat --logits-processors '{"no_repeat_ngram": 3}'
"""

from torch import Tensor

from minidist import register_logits_processor


def no_repeat_ngram(logits: Tensor, prompt_ids: list[int], output_ids: list[int], size: int) -> None:
    ids = prompt_ids + output_ids
    tail = ids[len(ids) - size + 1 :]
    banned = [ids[start + size - 1] for start in range(len(ids) - size + 1) if ids[start : start + size - 1] == tail]
    logits[banned] = float("-inf")


register_logits_processor("no_repeat_ngram", no_repeat_ngram)
