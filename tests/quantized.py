"""Tiny checkpoints that each format's own tool wrote, with the log-probabilities that they should give."""

import json
from pathlib import Path

from minidist import SamplingParams
from minidist.common.options import EngineOptions
from minidist.model.loading.checkpoint import Checkpoint
from minidist.model.loading.files import ModelFiles
from minidist.model.resolve import resolve
from tests.tiny import greedy, prompts, reference_logprobs

ROOT = Path(__file__).parent / "model" / "quantized"
CHECKPOINTS = sorted(file.parent.name for file in ROOT.glob("*/reference.json"))
# What the engine rounds by itself, with the `mean_error` that a GPU may show: about 1.5 times that on a CPU.
ROUNDED = {
    "int8": ({"quantization": "int8"}, 0.13),
    "fp8": ({"quantization": "fp8"}, 0.3),
    "int4": ({"quantization": "int4"}, 0.9),
    "fp8 cache": ({"kv_cache_dtype": "fp8"}, 0.17),
}


def folder(name):
    return str(ROOT / name)


def open_checkpoint(name):
    return Checkpoint(ModelFiles(ROOT / name, ROOT / name), resolve(folder(name), EngineOptions()).spec)


def weight_bytes(llm):
    return llm.ranks()[0].ready.weight_bytes


def largest_error(llm, name):
    """Among the log-probabilities of the reference's prompt."""
    reference = json.loads((ROOT / name / "reference.json").read_text())
    prompt = reference["prompt"]
    (result,) = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    found = [position[token].logprob for token, position in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    return max(abs(ours - theirs) for ours, theirs in zip(found, reference["logprobs"], strict=True))


def mean_error(llm, model):
    """Of the log-probabilities of a few prompts and of the tokens after them, against the unrounded model's."""
    errors = []
    for result in llm.generate(prompts(3, 41, 50), greedy(30, prompt_logprobs=0), use_tqdm=False):
        ids = result.prompt_token_ids + result.outputs[0].token_ids
        expected, found = reference_logprobs(model, ids), [*result.prompt_logprobs, *result.outputs[0].logprobs]
        errors += [abs(found[i][ids[i]].logprob - expected[i - 1, ids[i]].item()) for i in range(1, len(ids))]
    return sum(errors) / len(errors)
