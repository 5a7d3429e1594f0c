"""What the checks share: a tiny random model, ways to watch an engine, and ways to say what differs."""

import random
import traceback
from collections import Counter
from functools import cache
from typing import Any

import torch
from torch import Tensor

from course import solution

E, H, G, D, V, MLP = 24, 6, 3, 8, 64, 35  # Three KV heads and 35 channels do not divide by two ranks.
CONFIG = {"head_dim": D, "num_key_value_heads": G, "num_hidden_layers": 2, "rms_norm_eps": 1e-5, "rope_theta": 100.0}
Request = tuple[list[int], int]  # A prompt, and its max_tokens.


class Wrong(Exception):
    """The learner's code ran, and did something other than was asked."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)


def expect_equal(what: str, got: object, wanted: object, hint: str = "") -> None:
    # Comparing the text also tells a tensor from the int that it holds, and a tuple from a list.
    expect(repr(got) == repr(wanted), f"{what}\n  should be {wanted!r}\n  but is    {got!r}\n{hint}".rstrip())


def close(got: Tensor, wanted: Tensor) -> bool:
    return got.shape == wanted.shape and torch.allclose(got, wanted, atol=1e-3)


def expect_list(name: str, got: object, items: str) -> list[Any]:
    if not isinstance(got, list):
        raise Wrong(f"{name} should return a list of {items}, but returned {got!r:.80}.")
    return got


def expect_shape(what: str, got: object, shape: list[int] | None, hint: str = "") -> Tensor:
    """`got`, which must be a tensor, and of this shape if one is given."""
    if not isinstance(got, Tensor):
        raise Wrong(f"{what} should be a tensor, but is {got!r:.80}.")
    if shape is not None:
        expect_equal(f"The shape of {what}", list(got.shape), shape, hint)
    return got


def expect_close(what: str, got: object, wanted: Tensor, hint: str) -> None:
    got = expect_shape(what, got, list(wanted.shape), hint)
    expect(close(got, wanted), f"The numbers in {what} are off by up to {(got - wanted).abs().max():.3g}.\n{hint}")


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def qkv(length: int) -> tuple[Tensor, Tensor, Tensor]:
    return randn(length, H, D, seed=1), randn(length, G, D, seed=2), randn(length, G, D, seed=3)


def prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(100 * length + seed).choices(range(V), k=length)


MIXED = [(prompt(5), 9), (prompt(11), 2), (prompt(1), 6), (prompt(8), 1), (prompt(14), 7)]


def logits_for(*choices: int) -> Tensor:
    """Logits whose rows prefer these tokens."""
    return torch.eye(V)[list(choices)]


@cache
def weights() -> solution.Weights:
    layer = {"q_proj": (H * D, E), "k_proj": (G * D, E), "v_proj": (G * D, E), "o_proj": (E, H * D)}
    layer |= {"gate_proj": (MLP, E), "up_proj": (MLP, E), "down_proj": (E, MLP)}
    matrices = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    matrices |= {"model.embed_tokens": (V, E), "lm_head": (V, E)}
    norms = [f"model.layers.{i}.{name}_layernorm" for i in range(2) for name in ("input", "post_attention")]
    made = {name: 0.3 * randn(*shape, seed=seed) for seed, (name, shape) in enumerate(matrices.items())}
    made |= {name: 1 + 0.1 * randn(E, seed=seed) for seed, name in enumerate([*norms, "model.norm"])}
    return {f"{name}.weight": weight for name, weight in made.items()}


def config(stop_token: int = -1) -> dict[str, Any]:
    return CONFIG | {"eos_token_id": stop_token}


def tiny(mine: Any, stop_token: int = -1) -> Any:
    return watched(mine.Model(config(stop_token), weights()))


def watched(model: Any) -> Any:
    """The model, which now notes in `passes` the positions that each forward pass was given."""
    forward, model.passes = model.forward, []

    def noting(tokens: list[int], positions: list[int], attend: solution.Attend) -> Any:
        expect(len(tokens), "model.forward was given no tokens.")
        expect(
            len(tokens) == len(positions),
            f"model.forward needs a position for each token, but was given {len(tokens)} tokens and {positions}.",
        )
        model.passes.append([int(position) for position in positions])
        return forward(tokens, positions, attend)

    model.forward = noting
    return model


def answer(tokens: list[int], max_tokens: int) -> list[int]:
    """What the tiny model says when it is greedy. Every stage must say the same."""
    return list(_answer(tuple(tokens), max_tokens))


@cache
def _answer(tokens: tuple[int, ...], max_tokens: int) -> list[int]:
    return solution.generate_cached(tiny(solution), list(tokens), max_tokens)


@cache
def next_logits(tokens: tuple[int, ...]) -> Tensor:
    positions = list(range(len(tokens)))
    model = solution.Model(config(), weights())
    return model.forward(list(tokens), positions, lambda _, q, k, v: solution.attention(q, k, v, 0))[-1]


def sampled_answer(mine: Any, tokens: list[int], max_tokens: int, params: Any) -> list[int]:
    """What the tiny model says with the learner's `sample`, and with no engine around it."""
    output: list[int] = []
    for position in range(len(tokens), len(tokens) + max_tokens):
        output.append(mine.sample(next_logits((*tokens, *output)).clone(), params, position))
    return output


def guarded(engine: Any) -> Any:
    """The paged engine, which now says so when a sequence is used beyond its blocks, instead of failing in stage 4."""
    slots = engine.slots

    def checked_slots(seq: Any, start: int, end: int) -> Any:
        if start < end and end > len(seq.blocks) * engine.block_size:
            caller = traceback.extract_stack(limit=2)[0]
            raise Wrong(
                f"{caller.name} (line {caller.lineno}) asked for the slots of positions {start} to {end - 1}, but the "
                f"sequence has only the blocks {seq.blocks}, of {engine.block_size} slots each.\n"
                "It was given too few blocks, or gave them up too early."
            )
        return slots(seq, start, end)

    engine.slots = checked_slots
    return engine


def finish(engine: Any) -> list[list[Any]]:
    """Step until nothing is left, and return each step's chunks."""
    steps, by_age = [], engine.running + engine.waiting
    while engine.waiting or engine.running:
        steps.append(engine.step())
        expect(len(steps) < 300, "After 300 steps the engine has not finished. Some sequence makes no progress.")
        what = f"After step {len(steps)}, the requests in self.running and then self.waiting"
        got = [by_age.index(seq) for seq in engine.running + engine.waiting]
        wanted = [number for number, seq in enumerate(by_age) if not seq.done]
        expect_equal(what, got, wanted, "Both stay in order of age, so that nobody overtakes an older sequence.")
        if hasattr(engine, "ref_counts"):
            expect_blocks_accounted_for(engine, engine.running + engine.waiting, f"After step {len(steps)}")
    return steps


def expect_blocks_accounted_for(engine: Any, sequences: list[Any], when: str, hint: str = "") -> None:
    """Stage 6's tables must agree with the block tables. If they do not, it is only luck that answers are right."""
    hint = (
        f"{hint or 'Get blocks only through self.grow, and give them up only through self.free.'}\n"
        "Otherwise a block can go to two sequences at once, and one request reads another's keys and values."
    )
    holders = Counter(block for seq in sequences for block in seq.blocks)
    counts = {block: count for block, count in sorted(engine.ref_counts.items()) if count}
    expect_equal(f"{when}, ref_counts without its zeros", counts, dict(sorted(holders.items())), hint)
    free = [block for block in range(engine.num_blocks) if block not in holders]
    expect_equal(f"{when}, sorted(free_blocks)", sorted(engine.free_blocks), free, hint)
    for seq in sequences:
        keys = dict(zip(seq.blocks, engine.block_keys(seq.tokens[: seq.num_computed]), strict=False))
        for block in engine.key_of.keys() & seq.blocks:
            stale = f"{when}, block {block} can be found under the key of tokens that it does not hold.\n{hint}"
            expect(engine.key_of[block] == keys.get(block), stale)


def serve(engine: Any, requests: list[Request], hint: str) -> list[list[Any]]:
    """Run the requests together, hold each to its right answer, and return each step's chunks."""
    sequences = [engine.add(*request) for request in requests]
    return finish_with(engine, sequences, [answer(*request) for request in requests], hint)


def serve_sampled(mine: Any, engine: Any, requests: list[Request], hint: str) -> list[list[Any]]:
    """As serve, but each request samples, with a seed of its own."""
    sampled = [(*request, mine.SamplingParams(1.5, 20, 0.95, seed)) for seed, request in enumerate(requests)]
    sequences = [engine.add(*request) for request in sampled]
    return finish_with(engine, sequences, [sampled_answer(mine, *request) for request in sampled], hint)


def finish_with(engine: Any, sequences: list[Any], outputs: list[list[int]], hint: str) -> list[list[Any]]:
    paged = hasattr(engine, "free_blocks")
    steps = finish(guarded(engine) if paged else engine)
    for number, (seq, output) in enumerate(zip(sequences, outputs, strict=True)):
        expect_equal(f"The output of request {number} of {len(sequences)}", seq.output, output, hint)
    if paged:
        expect_all_free(engine)
    return steps


def expect_all_free(engine: Any) -> None:
    every = list(range(engine.num_blocks))
    expect_equal("With all requests done, sorted(free_blocks)", sorted(engine.free_blocks), every)


def sizes(steps: list[list[Any]]) -> list[list[int]]:
    return [[len(chunk.tokens) for chunk in chunks] for chunks in steps]


def spans(chunks: list[Any]) -> list[tuple[int, list[int]]]:
    return [(chunk.start, chunk.tokens) for chunk in chunks]
