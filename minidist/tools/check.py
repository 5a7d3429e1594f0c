"""Run a few prompts through minidist and through transformers, and compare their log-probabilities."""

import argparse
import math
import random
from collections.abc import Iterator
from typing import Any

from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.flags import add_engine_flags, add_model_argument, given, text
from minidist.common.options import EngineOptions
from minidist.common.outputs import RequestOutput
from minidist.common.sampling_params import SamplingParams
from minidist.llm import LLM
from minidist.model.loading.files import find_model

PROMPTS = [
    "The capital of France is",
    "def mean(numbers):\n    return sum(numbers) /",
    "A lighthouse keeper wrote down the weather every morning for forty years, and never once missed a day, until",
]
NEW_TOKENS, TOP_TOKENS = 8, 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--prompt", action="append", type=text, help="In place of the built-in prompts. Repeatable.")
    parser.add_argument(
        "--length", type=int, default=200, help="Tokens in one more prompt, of random ones. Default: %(default)s."
    )
    parser.add_argument("--tolerance", type=float, help="Default: 0.001, or more if the model's own rounding is more.")
    add_engine_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    """Exits with 1 if they differ."""
    from minidist.model.reference import NOISE_ALLOWED, load_reference, own_logprobs  # It imports torch.

    model, options = arguments.model, given(arguments, EngineOptions)
    if options.get("load_format") == "dummy":
        raise InvalidArgument("Random weights have nothing to be compared with. Leave out --load-format.")
    if arguments.length < 1 or not (arguments.tolerance or 0) >= 0:
        raise InvalidArgument("--length must be at least 1, and --tolerance at least 0.")
    if options.get("dtype", "auto") == "auto":
        options["dtype"] = "float32"  # Where rounding hides the least.
    with LLM(model, **options) as llm:  # Closed before the reference loads, so that only one is in memory.
        results, settings = _generate(llm, arguments), llm.options

    reference = load_reference(find_model(model, settings), settings.dtype)
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    eager, sdpa = (own_logprobs(reference, sequences, attention) for attention in ("eager", "sdpa"))
    differences, noise = [], 0.0
    for number, result in enumerate(results):
        for position, token, ours in _returned_logprobs(result):
            theirs = eager[number][position - 1, token].item()
            differences.append((_distance(ours, theirs), number + 1, position))
            noise = max(noise, abs(sdpa[number][position - 1, token].item() - theirs))

    largest, number, position = max(differences)
    tolerance = max(1e-3, NOISE_ALLOWED * noise) if arguments.tolerance is None else arguments.tolerance
    print(f"Compared {len(differences):,} log-probabilities of {len(results)} prompts, in {settings.dtype}.")
    print(f"Largest difference: {largest:.3g}, in prompt {number} at position {position}.")
    print(f"Tolerance: {tolerance:.3g}. transformers' own two attentions differ by {noise:.3g}.")
    if largest <= tolerance:
        print("Verdict: PASS. minidist matches transformers.")
        return 0
    print("Verdict: FAIL. minidist differs from transformers.")
    if settings.rounding or settings.kv_cache_dtype == "fp8":
        print("Quantization changes the numbers on purpose. Check without it, or give --tolerance.")
    return 1


def _generate(llm: LLM, arguments: argparse.Namespace) -> list[RequestOutput]:
    """All prompts in one batch. The random one can be as long as a sliding window, and needs no tokenizer."""
    rng = random.Random(0)
    length = max(1, min(arguments.length, llm.max_model_len - NEW_TOKENS))
    texts = arguments.prompt or (PROMPTS if llm.tokenizer.hf is not None else [])
    prompts: list[Any] = [*texts, [rng.randrange(llm.vocab_size // 2) for _ in range(length)]]
    params = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=TOP_TOKENS, prompt_logprobs=TOP_TOKENS
    )
    results = llm.generate(prompts, params, use_tqdm=False)
    for result in results:
        if result.outputs[0].error:
            raise EngineError(f"Verdict: FAIL. A prompt got no answer: {result.outputs[0].error}")
    return results


def _returned_logprobs(result: RequestOutput) -> Iterator[tuple[int, int, float]]:
    """Each as (position, token, log-probability)."""
    for position, entries in enumerate([*(result.prompt_logprobs or []), *(result.outputs[0].logprobs or [])]):
        for token, entry in (entries or {}).items():
            yield position, token, entry.logprob


def _distance(ours: float, theirs: float) -> float:
    """A NaN on either side is as far as can be."""
    return math.inf if math.isnan(ours - theirs) else abs(ours - theirs)
