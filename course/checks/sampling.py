"""Stages 8 and 9: sampling, and speculation on top of it.

Any good noise is right, so sampled tokens are held to a plain loop over the learner's own `sample`.
"""

import inspect
import math
import runpy
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from course.checks.expect import (
    V,
    answer,
    expect,
    expect_equal,
    expect_list,
    expect_shape,
    guarded,
    logits_for,
    prompt,
    randn,
    sampled_answer,
    serve,
    serve_sampled,
    spans,
    tiny,
)

CHANCES = [0.15, 0.5, 0.05, 0.3]  # Not in order, so that a sort has to be undone.


def sampling(mine: Any) -> None:
    probabilities(mine)
    noise(mine)
    sample(mine)
    update(mine)
    hint = "A token depends on its seed, position and logits, and never on the batch, the chunks or a preemption."
    engine = mine.SamplingEngine(tiny(mine), num_blocks=6, block_size=4, budget=5, swap=False)
    serve_sampled(mine, engine, [(prompt(length), 8) for length in (5, 7, 3)], hint)


def probabilities(mine: Any) -> None:
    cases: list[tuple[dict[str, float], list[float], str]] = [
        ({}, CHANCES, "This is the softmax, with each token still in its own place. A top_k of 0 keeps all."),
        ({"temperature": 0.5}, [0.062, 0.685, 0.007, 0.247], "Divide the logits by the temperature, then softmax."),
        ({"top_k": 2}, [0, 0.625, 0, 0.375], "Keep the likeliest two, and scale them to add up to 1."),
        ({"top_k": 9}, CHANCES, "A top_k above the vocabulary's size keeps all."),
        ({"top_p": 0.9}, [0.158, 0.526, 0, 0.316], "0.5 + 0.3 is short of 0.9, so the token that crosses it is kept."),
        ({"top_p": 0.1}, [0, 1, 0, 0], "The likeliest token is always kept."),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0], "top_p applies to what top_k leaves, of which 0.5 is 62%."),
        ({"temperature": 0.5, "top_p": 0.9}, [0, 0.735, 0, 0.265], "The temperature comes first, and top_p last."),
    ]
    for settings, wanted, hint in cases:
        params, logits = mine.SamplingParams(**{"temperature": 1.0, **settings}), torch.tensor(CHANCES).log() + 3
        before = logits.clone()
        got = expect_shape("the result of probabilities", mine.probabilities(logits, params), [4])
        expect(torch.equal(logits, before), "probabilities changed the caller's logits. Work on a copy.")
        what = f"For logits whose softmax is {CHANCES}, and {params},\nthe result of probabilities, rounded,"
        expect_equal(what, [round(float(p), 3) for p in got], [float(p) for p in wanted], hint)


def noise(mine: Any) -> None:
    state = torch.get_rng_state()
    first = expect_shape("noise(3, 5, 2000)", mine.noise(3, 5, 2000), [2000])
    hint = "Other code shares that one. Make a torch.Generator of your own in each call."
    expect(torch.equal(state, torch.get_rng_state()), f"noise used or reseeded torch's global generator. {hint}")
    hint = "Seed a new generator in each call, from the seed and the position alone."
    expect(torch.equal(first, mine.noise(3, 5, 2000)), f"Two calls of noise(3, 5, 2000) differ. {hint}")
    for seed, position, hint in [
        (3, 6, "Each position needs new noise, or the same tokens are lucky again and again."),
        (4, 5, "Each seed needs its own noise."),
        (4, 4, "With seed + position, seed 4 gets the noise of seed 3, one token earlier. Give digest the pair."),
        (5, 3, "Give digest the pair, in which the two numbers cannot be mistaken for each other."),
    ]:
        same = torch.equal(first, mine.noise(seed, position, 2000))
        expect(not same, f"Seed 3 at position 5 gets the same noise as seed {seed} at position {position}.\n{hint}")
    firsts = {tuple(mine.noise(0, position, 2).tolist()): position for position in range(1100)}
    twin = firsts.get(tuple(mine.noise(1, 0, 2).tolist()))
    expect(twin is None, f"Seed 1 at position 0 gets the same noise as seed 0 at position {twin}. Use digest.")
    same = torch.equal(mine.noise(1, 23, 2), mine.noise(12, 3, 2))
    expect(not same, "Seed 1 at position 23 gets the same noise as seed 12 at position 3. Keep the two numbers apart.")
    expect(
        torch.equal(first, as_in_another_process(mine.noise)(3, 5, 2000)),
        "In another process, noise(3, 5, 2000) would give other numbers, so the ranks of stage 10 would disagree.\n"
        "Python's own hash of a string differs from process to process. Use digest, and keep nothing between calls.",
    )
    mean, below_one = float(first.mean()), float((first < 1).float().mean())
    expect(
        first.min() >= 0 and abs(mean - 1) < 0.15 and abs(below_one - (1 - 1 / math.e)) < 0.07,  # Over 6 sigma each.
        "Exponential noise is never negative, has a mean of 1, and is below 1 in 63% of cases.\n"
        f"Yours goes down to {first.min():.2f}, has a mean of {mean:.2f}, and is below 1 in {below_one:.0%}.\n"
        "If u is uniform between 0 and 1, then -log(u) is exponential.",
    )


def as_in_another_process(function: Any) -> Any:
    """The function from a new run of its file, in which strings hash differently. A real process would take seconds."""

    def salted(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(salted, value))
        return f"salt {value!r}" if isinstance(value, str | bytes) else value

    code = inspect.unwrap(function).__code__
    return runpy.run_path(code.co_filename, {"hash": lambda value: hash(salted(value))})[code.co_name]


def sample(mine: Any) -> None:
    logits = torch.tensor(CHANCES).log()
    what = f"For logits whose softmax is {CHANCES}, at a temperature of 0, the result of sample"
    got = [mine.sample(logits, mine.SamplingParams(seed=seed), 9) for seed in range(3)]
    expect_equal(f"{what} with three seeds", got, [1, 1, 1], "It is the likeliest token, as an int, with no noise.")

    waits, calls = [0.2, 1.0, 0.01, 0.9], []

    def fixed_noise(seed: int, position: int, size: int) -> Tensor:
        calls.append((seed, position, size))
        return torch.tensor(waits)

    for top_k, wanted in (0, 2), (3, 0), (2, 1):
        calls.clear()
        with patch.object(mine, "noise", fixed_noise):
            token = mine.sample(logits, mine.SamplingParams(1.0, top_k, seed=7), 9)
        expect_equal("With seed 7, position 9 and 4 logits, the calls that sample made to noise", calls, [(7, 9, 4)])
        what = f"For logits whose softmax is {CHANCES}, top_k={top_k} and the noise {waits}, the result of sample"
        hint = "Divide the result of `probabilities` by the noise, and return the argmax as an int."
        expect_equal(what, token, wanted, hint)

    params = mine.SamplingParams(1.0)
    counts = Counter(mine.sample(logits, params, position) for position in range(400))
    shares = [counts[token] / 400 for token in range(4)]
    expect(
        all(abs(share - chance) < 0.12 for share, chance in zip(shares, CHANCES, strict=True)),  # About 5 sigma.
        f"Over 400 positions, tokens with the chances {CHANCES} were sampled in the shares {shares}.\n"
        "Is the noise of each position unrelated to that of the others?",
    )


def update(mine: Any) -> None:
    engine = mine.SamplingEngine(tiny(mine), block_size=2)
    seq = engine.add([1, 2, 3, 4, 5], 9, mine.SamplingParams(1.0, seed=3))
    engine.admit()
    engine.update(mine.Chunk(seq, 0, [1, 2]), randn(2, V))
    what = "After update for the first 2 tokens of a prompt of 5, (len(tokens), num_computed)"
    expect_equal(what, (len(seq.tokens), seq.num_computed), (5, 2), "As in stage 5, this chunk gives no token.")
    hint = "As in stage 6, every update ends with self.publish(seq)."
    expect_equal("After that, with blocks of 2, the published blocks", sorted(engine.key_of), [0], hint)

    calls = []

    def noting(logits: Tensor, params: Any, position: int) -> int:
        expect_shape("the logits that update gave to sample", logits, [V])
        calls.append((int(logits.argmax()), params, position))
        return 42

    with patch.object(mine, "sample", noting):
        engine.update(mine.Chunk(seq, 2, [3, 4, 5]), logits_for(7, 8, 9))
    what = "For the prompt's last 3 tokens, whose rows prefer 7, 8 and 9, update's calls of sample"
    hint = "Sample once, from the last row. The position is the new token's own: its index in seq.tokens."
    expect_equal(f"{what},\nas (what the row prefers, params, position),", calls, [(9, seq.params, 5)], hint)
    what = "With 42 sampled, (tokens, num_computed, the published blocks)"
    expect_equal(what, (seq.tokens, seq.num_computed, sorted(engine.key_of)), ([1, 2, 3, 4, 5, 42], 5, [0, 1]))


def speculation(mine: Any) -> None:
    drafts(mine)
    schedule(mine)
    verify(mine)
    text = prompt(5) + answer(prompt(5), 20)
    engine = mine.SpeculatingEngine(tiny(mine), block_size=4)
    engine.draft = lambda seq, count: [*text[len(seq.tokens) : len(seq.tokens) + 2], 0, 0][:count]
    steps = serve(engine, [(prompt(5), 13)], "Draft tokens may change the number of steps, but never the output.")
    expect_equal("With two right draft tokens in each step, the number of steps for 13 tokens", len(steps), 5)
    engine = mine.SpeculatingEngine(tiny(mine), num_blocks=9, block_size=4, budget=9)
    serve(engine, [([1, 2, 3] * length, 12) for length in (2, 3, 4)], "Draft tokens must never change the output.")

    smaller = tiny(mine)
    del smaller.layers[1]
    engine = mine.SpeculatingEngine(tiny(mine), block_size=4, num_draft_tokens=2, draft_model=smaller)
    serve_sampled(mine, engine, [(prompt(5), 8), (prompt(7), 8)], "A draft model must never change a sampled output.")


def drafts(mine: Any) -> None:
    for tokens, count, wanted, hint in [
        ([1, 2, 3, 4, 5, 1, 2], 2, [3, 4], "The last two tokens must not match themselves."),
        ([1, 2, 3, 1, 2, 4, 9, 2, 5, 1, 2], 1, [4], "Take the latest place where both tokens match."),
        ([1, 2, 3, 1, 2], 9, [3, 1, 2], "What followed may reach to the very end."),
        ([7, 7, 7], 2, [7], "The earlier place may overlap the last two tokens."),
        ([1, 2, 3, 1, 2], 0, [], ""),
        ([1, 2, 3, 2], 2, [], "One matching token is not enough."),
        ([1], 2, [], ""),
    ]:
        expect_equal(f"draft_by_lookup({tokens}, {count})", mine.draft_by_lookup(tokens, count), wanted, hint)

    for temperature, count, hint in [
        (0.0, 4, "Return only the new tokens. Each follows all before it, the earlier draft tokens too."),
        (0.0, 0, "With no budget left, count is 0."),
        (2.0, 6, "Call sample with seq.params, and with the position at which the draft token would stand."),
    ]:
        seq = mine.SpeculatingEngine(tiny(mine)).add(prompt(3), 9, mine.SamplingParams(temperature, seed=5))
        seq.tokens.append(8)
        got = mine.draft_by_model(tiny(mine), seq, count)
        expect_equal("After draft_by_model, seq.tokens", seq.tokens, [*prompt(3), 8], "Append to a copy of them.")
        what = f"At a temperature of {temperature}, the result of draft_by_model for count={count}"
        expect_equal(what, got, sampled_answer(mine, seq.tokens, count, seq.params), hint)


def schedule(mine: Any) -> None:
    for budget, num_blocks, wanted, hint in [
        (20, 9, [[1, 9, 9, 9], [2, 9, 9, 9], [3, 3, 3]], "Decodes get draft tokens, and a longer chunk gets none."),
        (9, 9, [[1, 9, 9, 9], [2, 9], [3, 3, 3]], "The real tokens take 5 of the budget. The decodes share the rest."),
        (3, 9, [[1], [2], [3]], "No budget is left over."),
        (20, 4, [[1, 9, 9, 9], [2], [3, 3, 3]], "There is one free block. Append only if self.grow returns True."),
        (8, 3, [[1], [2], [3, 3, 3]], "No block is free. Draft tokens are never worth a preemption."),
    ]:
        engine = mine.SpeculatingEngine(tiny(mine), num_blocks=num_blocks, block_size=4, num_draft_tokens=3)
        guarded(engine).budget, engine.draft = budget, lambda seq, count: [9] * count
        sequences = [engine.add(tokens, 9) for tokens in ([5, 1], [6, 2], [3, 3, 3])]
        engine.admit()
        sequences[0].num_computed = sequences[1].num_computed = 1
        chunks = expect_list("schedule", engine.schedule(), "Chunks")
        hint_tokens = "A draft token goes into the chunk only. It joins the sequence when verify accepts it."
        got = [seq.tokens for seq in sequences]
        expect_equal("After schedule, each seq.tokens", got, [[5, 1], [6, 2], [3, 3, 3]], hint_tokens)
        what = (
            "Two sequences decode, a prompt of 3 begins, and self.draft gives as many 9s as it is asked for.\n"
            f"With num_draft_tokens=3, budget={budget} and {num_blocks} blocks of 4, each chunk's tokens"
        )
        expect_equal(what, [chunk.tokens for chunk in chunks], wanted, hint)
        expect_equal("After schedule, self.budget", engine.budget, budget, "The next step needs all of it again.")
        needed = [math.ceil(chunk.end / 4) for chunk in chunks]
        what = f"With blocks of 4 and chunks that end at {[chunk.end for chunk in chunks]}, each sequence's block count"
        expect_equal(what, [len(seq.blocks) for seq in sequences], needed, "Grow it to the end of its draft tokens.")

    engine = mine.SpeculatingEngine(tiny(mine), budget=9)
    engine.draft = lambda seq, count: [9][:count]
    for token in range(4):
        engine.add([token], 9)
    engine.admit()
    what = "With four chunks of one token, a budget of 9 and one draft token on offer for each, the (start, tokens)"
    hint = "self.draft may give fewer tokens than you ask for. Only those that it gives use up the budget."
    expect_equal(what, spans(engine.schedule()), [(0, [token, 9]) for token in range(4)], hint)


def verify(mine: Any) -> None:
    for choices, max_tokens, stop_token, wanted, hint in [
        ([5, 6, 7, 8], 9, -1, [5, 6, 7, 8], "When every draft token is right, the last row gives one more token."),
        ([5, 1, 7, 8], 9, -1, [5, 1], "The rows after a wrong draft token continue a text that was never written."),
        ([1, 6, 7, 8], 9, -1, [1], "Even with no right draft token, row 0 gives a token."),
        ([5, 6, 7, 8], 2, -1, [5, 6], "Stop as soon as seq.done."),
        ([5, 6, 7, 8], 9, 6, [5, 6], "Here 6 is the stop token. Stop as soon as seq.done."),
    ]:
        engine = mine.SpeculatingEngine(tiny(mine, stop_token))
        seq = engine.add([3, 4], max_tokens)
        seq.num_computed = 1
        engine.verify(seq, [5, 6, 7], logits_for(*choices))
        what = f"With draft tokens [5, 6, 7], rows that prefer {choices} and max_tokens={max_tokens}, the output"
        expect_equal(what, seq.output, wanted, hint)
        hint = "The keys and values of rejected draft tokens do not count, and the newest token has none."
        expect_equal(f"With the tokens now {seq.tokens}, num_computed", seq.num_computed, len(seq.tokens) - 1, hint)

    params, logits = mine.SamplingParams(5.0, seed=1), randn(4, V)
    wanted = [mine.sample(row, params, 2 + number) for number, row in enumerate(logits)]
    engine = mine.SpeculatingEngine(tiny(mine))
    seq = engine.add([3, 4], 9, params)
    engine.verify(seq, wanted[:3], logits)
    hint = "Each row needs the noise of its own position: the index in seq.tokens that its token gets."
    if seq.output[:1] == [int(logits[0].argmax())]:
        hint = "That is the likeliest token. Choose from each row with sample, as stage 8 does."
    expect_equal("For a sequence that samples, with three right draft tokens, the output", seq.output, wanted, hint)
