"""The race: transformers' `generate`, the learner's engine and minidist, on the same requests and the same core."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from course.labs.bench import Bench, clock, drain, ms, num_computed, stopwatch
from course.labs.table import Row

PREAMBLE = (
    "You are a patient teacher who explains things to children. Use plain words and short sentences. Give an example "
    "from everyday life where that helps, and never guess: if you do not know the answer, then say so.\n"
)
TOPICS = ["the sky is blue", "birds can fly", "the sea is salty", "we sleep", "leaves fall in autumn", "ice floats"]
ANSWER_LENGTHS = [48, 12, 24, 8, 32]
Requests = list[tuple[list[int], int]]


@dataclass
class Result:
    outputs: list[list[int]]
    computed: int
    ms: float


def on_transformers(bench: Bench, requests: Requests) -> Result:
    """One padded batch, which runs until its longest answer has ended."""
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(bench.model_name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    width, longest = max(len(prompt) for prompt, _ in requests), max(length for _, length in requests)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in requests])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in requests])
    model.generate(ids[:1, -1:], attention_mask=mask[:1, -1:], max_new_tokens=1, do_sample=False)
    start = clock()
    rows = model.generate(ids, attention_mask=mask, max_new_tokens=longest, do_sample=False)
    took = 1e3 * (clock() - start)
    outputs = [row[width : width + length].tolist() for row, (_, length) in zip(rows, requests, strict=True)]
    return Result(outputs, rows[:, :-1].numel(), took)


def on_mine(bench: Bench, requests: Requests, parts: dict[str, float]) -> Result:
    """Notes in `parts` the share of the time that each part of the work took."""
    blocks = sum((len(prompt) + length) // 16 + 2 for prompt, length in requests)
    engine = bench.mine.SpeculatingEngine(bench.model(), max_num_seqs=len(requests), num_blocks=blocks)
    sequences = [engine.add(*request) for request in requests]
    with (
        stopwatch(F, "linear") as matrices,
        stopwatch(F, "linear", only=engine.model.head) as head,
        stopwatch(engine, "attend") as attention,
    ):
        took = ms(drain, engine)
    parts["the layers' matrices"] = (sum(matrices) - sum(head)) / took
    parts["the output matrix"] = sum(head) / took
    parts["attention"] = sum(attention) / took
    parts["all else"] = 1 - (sum(matrices) + sum(attention)) / took
    return Result([seq.output for seq in sequences], num_computed(engine.model), took)


def on_minidist(bench: Bench, requests: Requests) -> Result:
    from minidist import LLM, SamplingParams

    prompts = [prompt for prompt, _ in requests]
    params = [SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for _, length in requests]
    with LLM(bench.model_name, device="cpu", dtype="float32", threads_per_rank=1, block_size=16) as llm:
        start = clock()
        results = llm.generate(prompts, params, use_tqdm=False)
        took, stats = 1e3 * (clock() - start), llm.stats()
    needed = sum(len(prompt) + length - 1 for prompt, length in requests)
    computed = needed - stats.prefix_hit_tokens + stats.draft_tokens - stats.accepted_tokens
    return Result([list(result.outputs[0].token_ids) for result in results], computed, took)


def race(bench: Bench, counts: list[int]) -> Iterator[Row]:
    print(f"The requests share a preamble of {len(bench.encode(PREAMBLE))} tokens, and ask for", end=" ")
    print(f"{min(ANSWER_LENGTHS)} to {max(ANSWER_LENGTHS)} tokens each. All engines are greedy, in 32 bits.")
    parts: dict[str, float] = {}
    rows: list[Row] = []
    for count in counts:
        texts = [f"{PREAMBLE}Question {n + 1}: Tell me why {TOPICS[n % len(TOPICS)]}.\nAnswer:" for n in range(count)]
        requests = [(bench.encode(text), ANSWER_LENGTHS[n % len(ANSWER_LENGTHS)]) for n, text in enumerate(texts)]
        reference = on_transformers(bench, requests)
        print("Your engine is running.", flush=True)
        results = {"yours": on_mine(bench, requests, parts), "minidist": on_minidist(bench, requests)}
        rows += [row(name, result, reference) for name, result in ({"transformers": reference} | results).items()]
    yield from rows  # Only now, since the other two engines print as they load.
    print("\nWhere your engine's time went:")
    for part, share in parts.items():
        print(f"  {share:4.0%} {part}")


def row(engine: str, result: Result, reference: Result) -> Row:
    return {
        "requests": len(result.outputs),
        "engine": engine,
        "same answers": sum(ours == theirs for ours, theirs in zip(result.outputs, reference.outputs, strict=True)),
        "tokens computed": result.computed,
        "tokens a second": 1e3 * sum(map(len, result.outputs)) / max(result.ms, 1e-6),
    }
