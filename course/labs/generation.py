"""Labs 1 to 3: the arithmetic of a pass, the bytes that it reads, and how a batch shares them."""

from collections.abc import Iterator
from functools import partial
from statistics import mean
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from course.labs.bench import MB, Bench, drain, ms, num_computed, stopwatch
from course.labs.table import Pair, Row

STORY = "Once upon a time, in a small village at the foot of a mountain, there lived an old clockmaker who"
PASSES = 8
ANSWER_LENGTHS = [12, 2, 3, 2, 7, 3, 5, 2, 9, 4, 2, 6, 3, 8, 2, 10]


def naive(bench: Bench, lengths: list[int]) -> Iterator[Row]:
    roofline, prompt = bench.roofline(), bench.encode(STORY)
    print(f"generate_naive continues a prompt of {len(prompt)} tokens:")
    print(f"  {STORY}{bench.tokenizer.decode(bench.mine.generate_naive(bench.model(), prompt, 4))}")
    for length in lengths:
        model, tokens = bench.model(), length * len(prompt) + length * (length - 1) // 2
        with stopwatch(F, "linear") as matrices:
            took = ms(bench.mine.generate_naive, model, prompt, length)
        yield {
            "answer": length,
            "tokens computed": Pair(tokens, num_computed(model)),
            "time, ms": Pair(tokens * roofline.token_ms, took),
            "in matrices": sum(matrices),
        }


def kv_cache(bench: Bench, contexts: list[int]) -> Iterator[Row]:
    mine, roofline = bench.mine, bench.roofline()
    print("8 tokens after the prompt of lab 1:")
    for name in "generate_naive", "generate_cached":
        model = bench.model()
        took = ms(getattr(mine, name), model, bench.encode(STORY), 8)
        print(f"  {name} computes {num_computed(model)} tokens in {took:.0f} ms")
    print("Now one decode pass with cached_attention, whose token is the last of a context of this length.")

    def attend_at(cache: Tensor, start: int, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return mine.cached_attention(cache, layer, q, k, v, start)

    for context in contexts:
        cache = model.empty_kv(context).fill_(0.1)
        read = bench.weight_bytes + cache.nbytes
        with stopwatch(F, "linear") as matrices, stopwatch(mine, "cached_attention") as attention:
            attend = partial(attend_at, cache, context - 1)
            took = mean(ms(model.forward, [1], [context - 1], attend) for _ in range(PASSES))
        yield {
            "context": context,
            "KV, MB": cache.nbytes / MB,
            "to read, MB": read / MB,
            "a token, ms": Pair(read / roofline.bytes_per_ms, took),
            "in matrices": sum(matrices) / PASSES,
            "in attention": sum(attention) / PASSES,
        }


def batching(bench: Bench, sizes: list[int]) -> Iterator[Row]:
    roofline, total = bench.roofline(), sum(ANSWER_LENGTHS)
    print(f"{len(ANSWER_LENGTHS)} requests with prompts of one token ask for {total} tokens in all: {ANSWER_LENGTHS}")
    for size in sizes:
        engine = bench.mine.BatchingEngine(bench.model(), max_num_seqs=size)
        for seed, length in enumerate(ANSWER_LENGTHS):
            engine.add(bench.prompt(1, seed), length)
        with stopwatch(F, "linear") as matrices:
            took, steps = ms(drain, engine), len(engine.model.passes)
        yield {
            "max_num_seqs": size,
            "steps": Pair(-(-total // size), steps),
            "a step, ms": Pair(roofline.pass_ms(size), took / steps),
            "in matrices": sum(matrices) / steps,
            "tokens a second": Pair(1e3 * size / roofline.pass_ms(size), 1e3 * total / took),
        }
