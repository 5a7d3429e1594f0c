"""The workloads, made from a seed."""

import math
import random
from functools import cache
from pydoc_data.topics import topics  # Python's own reference manual: real prose that is on every machine.
from typing import NamedTuple

from benchmarks import texts

NAMES = ("single", "chat", "long", "prefix")
FOR_LARGE_MODELS = ("one", "few", "rag", "answer", "edit")
TEXTS = {"answer": texts.ANSWER, "edit": texts.EDIT}


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int


def make(name: str, seed: int, real_text: bool = False) -> list[Request]:
    """Outputs run to `max_tokens`. Speculation needs `real_text`, since random tokens make a model loop."""
    rng = random.Random(f"{name}/{seed}")

    def tokens(count: int) -> list[int]:
        if real_text:
            start = rng.randrange(len(_manual()) - count)
            return _manual()[start : start + count]
        return [rng.randrange(1000, 40000) for _ in range(count)]

    def log_normal(mean: float, most: int) -> int:
        return max(8, min(most, round(rng.lognormvariate(math.log(mean) - 0.32, 0.8))))

    if name in TEXTS:
        return [Request(_as_chat(TEXTS[name][seed % len(TEXTS[name])]), 96)]
    if name == "one":
        return [Request(tokens(32), 96)]
    if name == "few":
        return [Request(tokens(rng.randint(60, 100)), 48) for _ in range(8)]
    if name == "rag":
        return [Request(tokens(1500), 16)]
    if name == "single":
        return [Request(tokens(64), 192)]
    if name == "chat":
        return [Request(tokens(log_normal(148, 1024)), log_normal(120, 384)) for _ in range(48)]
    if name == "long":
        return [Request(tokens(rng.randint(1750, 2300)), 32) for _ in range(6)]
    shared = tokens(768)
    return [Request(shared + tokens(rng.randint(16, 48)), 48) for _ in range(48)]


def warm_up(name: str) -> list[Request]:
    """A short run of the same kind on other prompts, so that no prefix cache can answer a timed one."""
    if name in FOR_LARGE_MODELS:
        return [Request(request.prompt[:8], 4) for request in make("few" if name == "few" else "one", seed=-1)]
    requests = make(name, seed=-1)[: 1 if name == "long" else None]
    return [Request(r.prompt[:24] if name == "chat" else r.prompt, 2 + i % 48) for i, r in enumerate(requests)]


def _as_chat(text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    return _tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@cache
def _manual() -> list[int]:
    texts = sorted({" ".join(text.split()) for text in topics.values()})
    return _tokenizer()(" ".join(texts), verbose=False)["input_ids"]


@cache
def _tokenizer():
    """Every size of SmolLM2 has the same one."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
