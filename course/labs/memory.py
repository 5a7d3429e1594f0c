"""Labs 4 to 7: what blocks waste, what a budget trades, what a prefix saves, and what a preemption costs."""

import math
import random
from collections.abc import Iterator
from statistics import mean
from typing import Any

from course.checks import expect
from course.labs.bench import MB, Bench, Roofline, ms, num_computed
from course.labs.table import Pair, Row

MAX_TOKENS = 1000
LONG_PROMPT = 256
PROMPT = 192


def pages(bench: Bench, block_sizes: list[int]) -> Iterator[Row]:
    """Who holds which slot does not depend on the model, so the checks' tiny one does the computing."""
    lengths = random.Random(4).choices(range(20, 150), k=16)

    def after_a_while(engine: Any) -> list[Any]:
        sequences = [engine.add(expect.prompt(length - 9), MAX_TOKENS) for length in lengths]
        for _ in range(10):
            engine.step()
        return sequences

    print(f"16 requests with max_tokens={MAX_TOKENS} have reached {min(lengths)} to {max(lengths)} tokens", end=" ")
    print(f"each, and {sum(lengths)} in all. A slot takes {bench.slot_bytes} bytes.")
    whole = bench.mine.BatchingEngine(expect.tiny(bench.mine), max_num_seqs=16)
    after_a_while(whole)
    held = sum(cache.shape[2] for cache in whole.caches.values())
    print(f"With a cache each, as in stage 3, they hold {held * bench.slot_bytes / MB:.0f} MB.")
    for size in block_sizes:
        pool = {"block_size": size, "num_blocks": 16 * math.ceil(MAX_TOKENS / size)}
        sequences = after_a_while(bench.mine.PagedEngine(expect.tiny(bench.mine), max_num_seqs=16, **pool))
        blocks = sum(len(seq.blocks) for seq in sequences)
        wasted = float(mean(len(seq.blocks) * size - seq.num_computed for seq in sequences))
        predicted = sum(lengths) + 16 * (size - 1) / 2
        yield {
            "block_size": size,
            "empty slots each": Pair((size - 1) / 2, wasted),
            "held, MB": Pair(predicted * bench.slot_bytes / MB, blocks * size * bench.slot_bytes / MB),
            "table entries": blocks,
        }


def interrupted(bench: Bench, roofline: Roofline, length: int, budget: int) -> Row:
    """A stream is decoding when a prompt arrives. What each of them waits for, until the prompt has its first token."""
    engine = bench.mine.ChunkedEngine(bench.model(), budget=budget, num_blocks=length // 8 + 4)
    engine.add(bench.prompt(1), length + 2)
    engine.step()
    seq, times = engine.add(bench.prompt(length, seed=1), 1), []
    while not seq.output:
        times.append(ms(engine.step))
    predicted = [roofline.pass_ms(1 + min(budget - 1, left)) for left in range(length, 0, 1 - budget)]
    return {
        "steps": Pair(len(predicted), len(times)),
        "longest wait, ms": Pair(max(predicted), max(times)),
        "first token, ms": Pair(sum(predicted), sum(times)),
    }


def chunked_prefill(bench: Bench, budgets: list[int]) -> Iterator[Row]:
    roofline = bench.roofline()
    print(f"A stream is decoding when a prompt of {LONG_PROMPT} tokens arrives.")
    print("The longest wait is the stream's, and the steps and the first token are the prompt's.")
    for budget in budgets:
        yield {"budget": budget, **interrupted(bench, roofline, LONG_PROMPT, budget)}


def prefix_caching(bench: Bench, prefixes: list[int]) -> Iterator[Row]:
    engine, first = bench.mine.PrefixEngine(bench.model(), num_blocks=16 * (len(prefixes) + 1)), bench.prompt(PROMPT)
    print(f"A prompt of {PROMPT} tokens has been answered. The next is as long, and begins with some of its tokens.")
    cold = ms(engine.generate, [first], 1)
    print(f"A block has {engine.block_size} slots. The first prompt took {cold:.0f} ms.")
    for number, shared in enumerate(prefixes, 1):
        engine.model.passes.clear()
        took = ms(engine.generate, [first[:shared] + bench.prompt(PROMPT - shared, seed=number)], 1)
        yield {
            "shared": shared,
            "tokens computed": Pair(PROMPT - shared, num_computed(engine.model)),
            "first token, ms": Pair(cold * (PROMPT - shared) / PROMPT, took),
        }


def swap(bench: Bench, lengths: list[int]) -> Iterator[Row]:
    roofline = bench.roofline()
    print("A sequence with this many computed tokens is preempted, others overwrite its blocks, and it comes back.")
    for length in lengths:
        engine = bench.mine.SwappingEngine(bench.model(), num_blocks=length // 16 + 2, budget=length)
        seq = engine.add(bench.prompt(length), 2)
        engine.step()
        swap_ms = ms(engine.preempt, seq)
        copied = seq.saved_kv.nbytes
        swap_ms += ms(engine.admit)

        engine.swap = False
        engine.preempt(seq)
        for block in [engine.take_block() for _ in range(engine.num_blocks)]:  # Or the prefix cache would have them.
            engine.release_block(block)
        engine.model.passes.clear()
        recompute_ms = ms(engine.step)
        yield {
            "tokens": length,
            "KV, MB": copied / MB,
            "swap, ms": Pair(4 * length * bench.slot_bytes / roofline.bytes_per_ms, swap_ms),
            "recomputed": num_computed(engine.model),
            "recompute, ms": Pair(roofline.pass_ms(length), recompute_ms),
        }
