"""Labs 8 and 9: how often a token is picked, and how often a draft token is right."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

from torch import Tensor

from course.labs.bench import Bench, drain, ms
from course.labs.generation import STORY
from course.labs.table import Pair, Row

OPENING = "The capital of Australia is"
SEEDS = 200
CODE = '''def area(width, height):
    """Return the area of a rectangle."""
    return width * height


def perimeter(width,'''
ANSWER = 40


def all_logits(bench: Bench, model: Any, tokens: list[int]) -> Tensor:
    positions = list(range(len(tokens)))
    logits: Tensor = model.forward(tokens, positions, lambda _, q, k, v: bench.mine.attention(q, k, v, 0))
    return logits


def sampling(bench: Bench, top_ps: list[float]) -> Iterator[Row]:
    mine, prompt = bench.mine, bench.encode(OPENING)

    def texts(*seeds: int, **options: int) -> list[str]:
        engine = mine.SamplingEngine(bench.model(), **options)
        sequences = [engine.add(prompt, 6, mine.SamplingParams(1.0, top_p=0.9, seed=seed)) for seed in seeds]
        drain(engine)
        return [bench.tokenizer.decode(seq.output) for seq in sequences]

    batch = texts(1, 2, 3)
    print(f"{OPENING}...", *(f"  seed {seed}: {text!r}" for seed, text in enumerate(batch, 1)), sep="\n")
    print(f"Seed 2 gives the same text alone, with its prompt in chunks: {texts(2, budget=3) == batch[1:2]}\n")

    logits = all_logits(bench, bench.model(), prompt)[-1]
    chances, tokens = (values.tolist() for values in logits.softmax(-1).topk(3))
    likeliest = [f"{bench.tokenizer.decode([t])!r} {p:.2f}" for t, p in zip(tokens, chances, strict=True)]
    print(f"The likeliest first tokens are {', '.join(likeliest)}. Each of {SEEDS} seeds samples one.")
    for top_p in top_ps:
        params = [mine.SamplingParams(1.0, top_p=top_p, seed=seed) for seed in range(SEEDS)]
        kept = mine.probabilities(logits, params[0])
        picks = [mine.sample(logits, each, len(prompt)) for each in params]
        yield {
            "top_p": top_p,
            "tokens kept": int(kept.count_nonzero()),
            "they hold": float(logits.softmax(-1)[kept > 0].sum()),
            "the likeliest wins": Pair(round(SEEDS * min(1, chances[0] / top_p)), picks.count(tokens[0])),
            "different tokens": len(set(picks)),
            "a sample, ms": ms(mine.sample, logits, params[0], 0, tries=5),
        }


def speculation(bench: Bench, counts: list[int]) -> Iterator[Row]:
    mine, prompt = bench.mine, bench.encode(CODE)

    def decode(count: int) -> tuple[list[int], int, float]:
        """All the tokens, and the steps and the time that they took after the prefill."""
        engine = mine.SpeculatingEngine(bench.model(), num_draft_tokens=count)
        seq = engine.add(prompt, 1 + ANSWER)
        engine.step()
        took = ms(drain, engine)
        return seq.tokens, len(engine.model.passes) - 1, took

    def pass_ms(num_tokens: int) -> float:
        return ms(all_logits, bench, bench.model(), bench.prompt(num_tokens), tries=4)

    one_token_ms = pass_ms(1)
    tokens, _, plain_ms = plain = decode(0)
    right = [mine.draft_by_lookup(tokens[:end], 1) == [tokens[end]] for end in range(len(tokens) - ANSWER, len(tokens))]
    chance = mean(right)
    print(f"The model writes {ANSWER} tokens of code:\n  {bench.tokenizer.decode(tokens[-ANSWER:])!r}")
    print(f"Lookup would draft those marked +, so a = {chance:.2f}:\n  {''.join('-+'[each] for each in right)}")
    for count in counts:
        drafted, steps, took = decode(count) if count else plain
        expected = float(sum(chance**power for power in range(count + 1)))
        yield {
            "drafts": count,
            "tokens a step": Pair(expected, ANSWER / steps),
            "a full pass's cost": Pair(1.0, pass_ms(1 + count) / one_token_ms if count else 1.0),
            "speed-up": Pair(expected, plain_ms / took),
            "same text": drafted == tokens,
        }
    acceptance(bench)


def acceptance(bench: Bench) -> None:
    """How often a draft model's token is accepted, at each position of a text and for several seeds."""
    mine, tokens, smaller = bench.mine, bench.encode(STORY), bench.model()
    del smaller.layers[14:18]
    target, draft = all_logits(bench, bench.model(), tokens), all_logits(bench, smaller, tokens)

    def agreement(seed_offset: int) -> Any:
        return mean(
            mine.sample(target[position], mine.SamplingParams(1.0, seed=seed), position + 1)
            == mine.sample(draft[position], mine.SamplingParams(1.0, seed=seed + seed_offset), position + 1)
            for position in range(len(tokens))
            for seed in range(4)
        )

    print(f"\nNow {len(smaller.layers)} of the model's layers draft for a story, at a temperature of 1. Accepted:")
    print(f"  {agreement(100):.0%} with noise of their own")
    print(f"  {agreement(0):.0%} with the same noise")
    print(f"  {target.softmax(-1).minimum(draft.softmax(-1)).sum(-1).mean():.0%} by the rejection rule")
