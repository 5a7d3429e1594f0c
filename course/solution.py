"""A small LLM inference engine, grown in eleven stages. Each stage uses only what stands above it.

Shapes:  T tokens in this pass   C tokens of context, those T included   E model width   V vocabulary
         L layers   H query heads   G key/value heads   D channels in a head
"""

import argparse
import hashlib
import json
import math
import pickle
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Weights = dict[str, Tensor]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> [T, H, D]


# ---- The model: Llama's forward pass, which leaves attention to its caller


class Model:
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self.stop_token: int = config["eos_token_id"]
        self.head_dim: int = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.eps: float = config["rms_norm_eps"]
        self.rope_theta: float = config.get("rope_parameters", config)["rope_theta"]
        self.embedding = weights["model.embed_tokens.weight"]
        self.final_norm = weights["model.norm.weight"]
        self.head = weights.get("lm_head.weight", self.embedding)
        # "model.layers.7.mlp.up_proj.weight" becomes self.layers[7]["up_proj"].
        self.layers = [
            {name.split(".")[-2]: weight for name, weight in weights.items() if f".layers.{layer}." in name}
            for layer in range(config["num_hidden_layers"])
        ]

    def forward(self, tokens: list[int], positions: list[int], attend: Attend) -> Tensor:
        """Logits [T, V], whose row i scores the token that follows tokens[i].

        Each layer calls attend(layer, q, k, v), with q [T, H, D] and k, v [T, G, D]. Only there do tokens meet.
        """
        x = self.embedding[torch.tensor(tokens)]  # [T, E]
        frequencies = self.rope_theta ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.tensor(positions)[:, None, None] * frequencies  # [T, 1, D / 2]
        heads = (len(tokens), -1, self.head_dim)
        for layer, w in enumerate(self.layers):
            h = self.norm(x, w["input_layernorm"])
            q, k, v = (F.linear(h, w[name]).view(heads) for name in ("q_proj", "k_proj", "v_proj"))
            attended = attend(layer, self.rope(q, angles), self.rope(k, angles), v)
            x = x + self.project_back(attended.flatten(1), w["o_proj"])
            h = self.norm(x, w["post_attention_layernorm"])
            x = x + self.project_back(F.silu(F.linear(h, w["gate_proj"])) * F.linear(h, w["up_proj"]), w["down_proj"])
        return F.linear(self.norm(x, self.final_norm), self.head)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self.eps)

    def rope(self, x: Tensor, angles: Tensor) -> Tensor:
        """Rotary position embedding: turn each pair of channels by an angle that grows with the position."""
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)

    def project_back(self, x: Tensor, weight: Tensor) -> Tensor:
        """The last matrix of attention or of the MLP, which returns to the model's width."""
        return F.linear(x, weight)

    def empty_kv(self, num_slots: int) -> Tensor:
        """Room for the keys and values of this many tokens: [L, 2, num_slots, G, D], keys at 0 and values at 1."""
        num_kv_heads = len(self.layers[0]["k_proj"]) // self.head_dim
        return torch.zeros(len(self.layers), 2, num_slots, num_kv_heads, self.head_dim)


def load(name: str) -> tuple[dict[str, Any], Weights, Tokenizer]:
    """The config, weights and tokenizer of a Llama like SmolLM2, from a folder or from the hub."""

    def path(file: str) -> str:
        return f"{name}/{file}" if Path(name).is_dir() else hf_hub_download(name, file)

    config = json.loads(Path(path("config.json")).read_bytes())
    rope_type = (config.get("rope_parameters") or config.get("rope_scaling") or {}).get("rope_type", "default")
    if config["model_type"] != "llama" or rope_type != "default":
        raise ValueError(f"{name} is not a Llama with unscaled RoPE, the one kind that runs here. Try {MODEL}.")
    weights = {key: weight.float() for key, weight in load_file(path("model.safetensors")).items()}
    return config, weights, Tokenizer.from_file(path("tokenizer.json"))


# ---- Stage 1: generate naively


def attention(q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
    """Causal attention for one sequence: q [T, H, D] and k, v [C, G, D] give [T, H, D].

    Query i stands at position start + i, and sees the keys at positions 0 to start + i. So C = start + T.
    Scores are divided by the square root of D. Query head h uses key/value head h // (H // G).
    """
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)  # [C, H, D]
    scores = torch.einsum("thd,chd->htc", q, k) / math.sqrt(q.shape[2])
    in_the_future = torch.arange(len(k)) > start + torch.arange(len(q))[:, None]  # [T, C]
    return torch.einsum("htc,chd->thd", scores.masked_fill(in_the_future, -math.inf).softmax(-1), v)


def generate_naive(model: Model, prompt: list[int], max_tokens: int) -> list[int]:
    """The new tokens, as Python ints. For each, run all tokens so far through model.forward, and take the likeliest.

    Stop after max_tokens of them, or after model.stop_token, which is kept. Leave `prompt` as it is.
    """
    tokens = prompt.copy()
    for _ in range(max_tokens):
        logits = model.forward(tokens, list(range(len(tokens))), lambda layer, q, k, v: attention(q, k, v, 0))
        tokens.append(int(logits[-1].argmax()))
        if tokens[-1] == model.stop_token:
            break
    return tokens[len(prompt) :]


# ---- Stage 2: a KV cache


def cached_attention(cache: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
    """Store k and v [T, G, D] at positions `start` and on, then attend to all that is stored up to their end.

    `cache` comes from model.empty_kv: cache[layer, 0, p] is the key of position p, and cache[layer, 1, p] its value.
    """
    end = start + len(q)
    keys, values = cache[layer]
    keys[start:end], values[start:end] = k, v
    return attention(q, keys[:end], values[:end], start)


def generate_cached(model: Model, prompt: list[int], max_tokens: int) -> list[int]:
    """The same tokens as generate_naive, from one pass over the prompt and then passes of one token each."""
    cache = model.empty_kv(len(prompt) + max_tokens)
    tokens, start = prompt.copy(), 0

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return cached_attention(cache, layer, q, k, v, start)

    for _ in range(max_tokens):
        logits = model.forward(tokens[start:], list(range(start, len(tokens))), attend)
        start = len(tokens)
        tokens.append(int(logits[-1].argmax()))
        if tokens[-1] == model.stop_token:
            break
    return tokens[len(prompt) :]


# ---- Stage 3: continuous batching


@dataclass(eq=False)
class Sequence:
    """One request, as far as it has come."""

    tokens: list[int]  # The prompt, and then the output so far.
    num_prompt_tokens: int
    max_len: int
    stop_token: int
    num_computed: int = 0  # How many of `tokens` have their keys and values in the cache.
    blocks: list[int] = field(default_factory=list)  # From stage 4: its block table.
    saved_kv: Tensor | None = None  # From stage 7: its keys and values, while it is swapped out.
    params: "SamplingParams" = field(default_factory=lambda: SamplingParams())  # From stage 8.
    request_id: int = 0  # From stage 11: its name in messages between two engines.

    @property
    def output(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def done(self) -> bool:
        return len(self.tokens) >= self.max_len or self.output[-1:] == [self.stop_token]


@dataclass
class Chunk:
    """The tokens of one sequence that one step computes. The first of them stands at position `start`."""

    seq: Sequence
    start: int
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass
class BatchingEngine:
    model: Model
    max_num_seqs: int = 8
    waiting: list[Sequence] = field(default_factory=list)  # Oldest first.
    running: list[Sequence] = field(default_factory=list)  # Oldest first.

    def __post_init__(self) -> None:
        self.caches: dict[Sequence, Tensor] = {}

    def add(self, prompt: list[int], max_tokens: int) -> Sequence:
        if not prompt or max_tokens < 1:
            raise ValueError("A request needs at least one token of prompt, and max_tokens of at least 1.")
        self.waiting.append(Sequence(prompt.copy(), len(prompt), len(prompt) + max_tokens, self.model.stop_token))
        return self.waiting[-1]

    def generate(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        sequences = [self.add(prompt, max_tokens) for prompt in prompts]
        while self.waiting or self.running:
            self.step()
        return [seq.output for seq in sequences]

    def step(self) -> list[Chunk]:
        """Decide who runs, run them in one pass, and take in the result."""
        self.admit()
        chunks = self.schedule()
        for chunk, logits in zip(chunks, self.run(chunks), strict=True):
            self.update(chunk, logits)
            if chunk.seq.done:
                self.running.remove(chunk.seq)
                self.free(chunk.seq)
        return chunks

    def admit(self) -> None:
        """Move sequences from the front of self.waiting to the back of self.running, up to max_num_seqs running.

        Each needs memory first, from self.allocate(seq). If that returns False, stop: nobody may overtake it.
        """
        while self.waiting and len(self.running) < self.max_num_seqs and self.allocate(self.waiting[0]):
            self.running.append(self.waiting.pop(0))

    def schedule(self) -> list[Chunk]:
        """A chunk for each running sequence, with all its tokens that are not yet computed."""
        return [Chunk(seq, seq.num_computed, seq.tokens[seq.num_computed :]) for seq in self.running]

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        """Lay the chunks end to end, call self.model.forward once, and return each chunk's rows of the logits.

        Attention must keep the sequences apart: cut q, k and v by chunk, and give each part to self.attend.
        """
        sizes = [len(chunk.tokens) for chunk in chunks]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            parts = zip(chunks, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
            return torch.cat([self.attend(chunk, layer, *qkv) for chunk, *qkv in parts])

        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        return list(self.model.forward(tokens, positions, attend).split(sizes))

    def update(self, chunk: Chunk, logits: Tensor) -> None:
        """Record in chunk.seq that the chunk is computed, and append the likeliest next token. `logits` is [T, V]."""
        chunk.seq.num_computed = chunk.end
        chunk.seq.tokens.append(int(logits[-1].argmax()))

    # Memory. For now each sequence has a cache of its own, with room for the longest that it could become.

    def allocate(self, seq: Sequence) -> bool:
        self.caches[seq] = self.model.empty_kv(seq.max_len)
        return True

    def free(self, seq: Sequence) -> None:
        del self.caches[seq]

    def attend(self, chunk: Chunk, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return cached_attention(self.caches[chunk.seq], layer, q, k, v, chunk.start)


# ---- Stage 4: pages


@dataclass
class PagedEngine(BatchingEngine):
    num_blocks: int = 128
    block_size: int = 16

    def __post_init__(self) -> None:
        self.pool = self.model.empty_kv(self.num_blocks * self.block_size)  # Block b begins at slot b * block_size.
        self.free_blocks = list(range(self.num_blocks))  # The one that was freed longest ago comes first.

    def add(self, prompt: list[int], max_tokens: int) -> Sequence:
        needed, room = len(prompt) + max_tokens, self.num_blocks * self.block_size
        if needed > room:
            raise ValueError(f"A request may reach {needed} tokens, but the pool holds {room}. Raise num_blocks.")
        return super().add(prompt, max_tokens)

    def take_block(self) -> int:
        return self.free_blocks.pop(0)

    def release_block(self, block: int) -> None:
        self.free_blocks.append(block)

    def grow(self, seq: Sequence, num_tokens: int) -> bool:
        """Append blocks from self.take_block() to seq.blocks until it has room for num_tokens in all. Return True.

        If too few blocks are free, take none and return False.
        """
        missing = math.ceil(num_tokens / self.block_size) - len(seq.blocks)
        if missing > len(self.free_blocks):
            return False
        seq.blocks += [self.take_block() for _ in range(missing)]
        return True

    def slots(self, seq: Sequence, start: int, end: int) -> list[int]:
        """The slots of the pool in which the sequence's positions from `start` to `end` - 1 lie."""
        size = self.block_size
        return [seq.blocks[position // size] * size + position % size for position in range(start, end)]

    def attend(self, chunk: Chunk, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """As cached_attention, but in self.pool: pool[layer, 0, slot] is a key, and pool[layer, 1, slot] a value."""
        keys, values = self.pool[layer]
        slots = torch.tensor(self.slots(chunk.seq, 0, chunk.end))
        keys[slots[chunk.start :]], values[slots[chunk.start :]] = k, v
        return attention(q, keys[slots], values[slots], chunk.start)

    def allocate(self, seq: Sequence) -> bool:
        return self.grow(seq, len(seq.tokens))

    def free(self, seq: Sequence) -> None:
        while seq.blocks:
            self.release_block(seq.blocks.pop())

    def admit(self) -> None:
        self.grow_running()  # Those who already run have the first claim on free blocks.
        super().admit()

    def grow_running(self) -> None:
        if not all(self.grow(seq, len(seq.tokens)) for seq in self.running):
            raise MemoryError("The pool ran out of blocks. Stage 7 deals with that.")


# ---- Stage 5: chunked prefill


@dataclass
class ChunkedEngine(PagedEngine):
    budget: int = 256  # The most tokens that one step computes.

    def schedule(self) -> list[Chunk]:
        """Spend self.budget tokens on the running sequences, oldest first. Cut short the chunk that does not fit.

        A sequence for which nothing is left gets no chunk, rather than an empty one.
        """
        chunks, left = [], self.budget
        for seq in self.running:
            if left > 0:
                chunks.append(Chunk(seq, seq.num_computed, seq.tokens[seq.num_computed :][:left]))
                left -= len(chunks[-1].tokens)
        return chunks

    def update(self, chunk: Chunk, logits: Tensor) -> None:
        """As in stage 3, but a chunk that ends before its sequence's last token is computed and gives no token."""
        if chunk.end < len(chunk.seq.tokens):
            chunk.seq.num_computed = chunk.end
        else:
            super().update(chunk, logits)


# ---- Stage 6: prefix caching


def digest(data: object) -> str:
    """A short name for any strings, numbers, lists and tuples. In practice, different data never shares one."""
    return hashlib.sha256(repr(data).encode()).hexdigest()


@dataclass
class PrefixEngine(ChunkedEngine):
    ref_counts: Counter[int] = field(default_factory=Counter)  # Block -> how many sequences hold it.
    block_of: dict[str, int] = field(default_factory=dict)  # Key -> the block with that content, held or free.
    key_of: dict[int, str] = field(default_factory=dict)  # The same pairs, the other way round.

    def block_keys(self, tokens: list[int]) -> list[str]:
        """A key for each full block of `tokens`, made with digest. It names the block's tokens and all before them."""
        keys, parent = [], ""
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            parent = digest((parent, tokens[end - self.block_size : end]))
            keys.append(parent)
        return keys

    def take_block(self) -> int:
        """Take the first free block, with one holder. It will be overwritten, so forget its key if it has one."""
        block = super().take_block()
        self.ref_counts[block] = 1
        if block in self.key_of:
            del self.block_of[self.key_of.pop(block)]
        return block

    def release_block(self, block: int) -> None:
        """Count one holder less. With none left the block becomes free, but it keeps its key."""
        self.ref_counts[block] -= 1
        if self.ref_counts[block] == 0:
            super().release_block(block)

    def publish(self, seq: Sequence) -> None:
        """Enter in block_of and key_of each of the sequence's blocks that is full of computed tokens.

        If a key already has a block, leave it so.
        """
        for key, block in zip(self.block_keys(seq.tokens[: seq.num_computed]), seq.blocks, strict=False):
            if key not in self.block_of:
                self.block_of[key], self.key_of[block] = block, key

    def allocate(self, seq: Sequence) -> bool:
        """Begin seq.blocks with the cached blocks of its longest known prefix, grow the rest, and set num_computed.

        A reused block gains a holder, and is no longer free. The last token must be left to compute, for its logits.
        If the rest does not fit, give everything back with self.free(seq), and return False.
        """
        for key in self.block_keys(seq.tokens[:-1]):
            if key not in self.block_of:
                break
            block = self.block_of[key]
            if self.ref_counts[block] == 0:
                self.free_blocks.remove(block)
            self.ref_counts[block] += 1
            seq.blocks.append(block)
        num_cached = len(seq.blocks) * self.block_size
        if not self.grow(seq, len(seq.tokens)):
            self.free(seq)
            return False
        seq.num_computed = num_cached
        return True

    def update(self, chunk: Chunk, logits: Tensor) -> None:
        super().update(chunk, logits)
        self.publish(chunk.seq)


# ---- Stage 7: preemption and swap


@dataclass
class SwappingEngine(PrefixEngine):
    swap: bool = True  # Otherwise a preempted sequence is computed again.

    def grow_running(self) -> None:
        """Grow each running sequence to hold all its tokens, oldest first.

        While one does not fit, preempt the newest running sequence. That may be the very one that wanted to grow.
        """
        for seq in self.running.copy():
            while seq in self.running and not self.grow(seq, len(seq.tokens)):
                self.preempt(self.running[-1])

    def preempt(self, seq: Sequence) -> None:
        """Move it from self.running to the front of self.waiting, without its blocks.

        With self.swap, swap it out. Otherwise just free it, so that nothing of it counts as computed.
        """
        self.running.remove(seq)
        self.waiting.insert(0, seq)
        if self.swap:
            self.swap_out(seq)
        else:
            self.free(seq)
            seq.num_computed = 0

    def swap_out(self, seq: Sequence) -> None:
        """Copy the keys and values of its computed tokens to seq.saved_kv [L, 2, num_computed, G, D], and free it."""
        seq.saved_kv = self.pool[:, :, self.slots(seq, 0, seq.num_computed)]  # Indexing with a list copies.
        self.free(seq)

    def swap_in(self, seq: Sequence, saved_kv: Tensor) -> bool:
        """Get blocks for all its tokens, copy saved_kv into them, and clear seq.saved_kv. Return whether it fitted."""
        if not self.grow(seq, len(seq.tokens)):
            return False
        self.pool[:, :, self.slots(seq, 0, seq.num_computed)] = saved_kv
        seq.saved_kv = None
        return True

    def allocate(self, seq: Sequence) -> bool:
        return super().allocate(seq) if seq.saved_kv is None else self.swap_in(seq, seq.saved_kv)


# ---- Stage 8: sampling


@dataclass(frozen=True)
class SamplingParams:
    """How one request chooses its tokens. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.temperature == 0 or self.temperature >= 0.001) or self.top_k < 0 or not 0 < self.top_p <= 1:
            raise ValueError(f"{self} needs a temperature of 0 or at least 0.001, top_k >= 0, and 0 < top_p <= 1.")


def probabilities(logits: Tensor, params: SamplingParams) -> Tensor:
    """Each token's chance [V], in the vocabulary's order, from one row of logits [V]. The temperature is above 0.

    Divide the logits by the temperature. Then keep the top_k likeliest tokens, unless top_k is 0. Of those, keep the
    fewest likeliest that hold at least top_p of their total. The others get 0, and the result adds up to 1.
    Leave `logits` as it is.
    """
    probs, order = (logits / params.temperature).softmax(-1).sort(descending=True)
    if params.top_k:
        probs[params.top_k :] = 0
    if params.top_p < 1:
        likelier = probs.cumsum(0) - probs  # For each token, what those before it hold.
        probs[likelier >= params.top_p * probs.sum()] = 0
    return torch.zeros_like(probs).scatter(0, order, probs / probs.sum())


def noise(seed: int, position: int, size: int) -> Tensor:
    """Random waiting times [size], exponentially distributed with a mean of 1, that depend only on the arguments.

    Every pair of seed and position gets unrelated numbers, and gets the same ones in any process.
    Do not use or reseed torch's global generator.
    """
    generator = torch.Generator().manual_seed(int(digest((seed, position))[:15], 16))
    return -torch.rand(size, generator=generator).log()


def sample(logits: Tensor, params: SamplingParams, position: int) -> int:
    """The token that will stand at `position`, as a Python int, from the row of logits [V] of the token before it.

    At a temperature of 0 it is the likeliest. Otherwise it is the one whose probability over its noise is largest.
    """
    if params.temperature == 0:
        return int(logits.argmax())
    return int((probabilities(logits, params) / noise(params.seed, position, len(logits))).argmax())


@dataclass
class SamplingEngine(SwappingEngine):
    def add(self, prompt: list[int], max_tokens: int, params: SamplingParams | None = None) -> Sequence:
        seq = super().add(prompt, max_tokens)
        seq.params = params or SamplingParams()
        return seq

    def update(self, chunk: Chunk, logits: Tensor) -> None:
        """All that update does in stages 5 and 6, except that the new token is sampled with chunk.seq.params."""
        seq = chunk.seq
        seq.num_computed = chunk.end
        if chunk.end == len(seq.tokens):
            seq.tokens.append(sample(logits[-1], seq.params, len(seq.tokens)))
        self.publish(seq)


# ---- Stage 9: speculation


def draft_by_lookup(tokens: list[int], count: int) -> list[int]:
    """Find the latest earlier place where the last two tokens stood together, and return up to `count` that followed.

    With no such place, return [].
    """
    for end in range(len(tokens) - 1, 1, -1):
        if tokens[end - 2 : end] == tokens[-2:]:
            return tokens[end : end + count]
    return []


def draft_by_model(model: Model, seq: Sequence, count: int) -> list[int]:
    """The `count` tokens with which this smaller model would continue seq.tokens. Leave `seq` as it is.

    Sample them with the very noise that will verify them. A stop token needs no care here, and neither does speed.
    """
    tokens = seq.tokens.copy()
    for _ in range(count):
        logits = model.forward(tokens, list(range(len(tokens))), lambda layer, q, k, v: attention(q, k, v, 0))
        tokens.append(sample(logits[-1], seq.params, len(tokens)))
    return tokens[len(seq.tokens) :]


@dataclass
class SpeculatingEngine(SamplingEngine):
    num_draft_tokens: int = 4
    draft_model: Model | None = None

    def draft(self, seq: Sequence, count: int) -> list[int]:
        """Up to `count` draft tokens, which may be none."""
        if self.draft_model is None:
            return draft_by_lookup(seq.tokens, count)
        return draft_by_model(self.draft_model, seq, count)

    def schedule(self) -> list[Chunk]:
        """Stage 5's chunks, with tokens from self.draft appended to each that holds only its sequence's last token.

        Ask for num_draft_tokens each, oldest sequence first, but only within the budget that all real tokens leave.
        Draft tokens need slots too. A sequence that cannot grow to hold all of them goes without any.
        They may reach past seq.max_len, since verify stops there.
        """
        chunks = super().schedule()
        left = self.budget - sum(len(chunk.tokens) for chunk in chunks)
        for chunk in chunks:
            if chunk.start == len(chunk.seq.tokens) - 1:
                draft_tokens = self.draft(chunk.seq, min(self.num_draft_tokens, left))
                if self.grow(chunk.seq, chunk.end + len(draft_tokens)):
                    chunk.tokens += draft_tokens
                    left -= len(draft_tokens)
        return chunks

    def update(self, chunk: Chunk, logits: Tensor) -> None:
        if chunk.end > len(chunk.seq.tokens):
            self.verify(chunk.seq, chunk.tokens[1:], logits)
            self.publish(chunk.seq)
        else:
            super().update(chunk, logits)

    def verify(self, seq: Sequence, draft_tokens: list[int], logits: Tensor) -> None:
        """Append to seq.tokens what stage 8 would sample from each row, up to and including the first surprise.

        Row 0 of `logits` follows the sequence's last token, and row i + 1 follows draft token i. A surprise is a
        token that differs from the draft token for its position, and the last row has no draft token to agree with.
        Stop early once seq.done. Afterwards every token but the last counts as computed.
        """
        for row, draft_token in zip(logits, [*draft_tokens, None], strict=True):
            seq.tokens.append(sample(row, seq.params, len(seq.tokens)))
            if seq.tokens[-1] != draft_token or seq.done:
                break
        seq.num_computed = len(seq.tokens) - 1


# ---- Stage 10: tensor parallelism


def column_parallel(weight: Tensor, num_units: int, rank: int, size: int) -> Tensor:
    """This rank's part of a matrix that is cut by its outputs. `weight` is [outputs, inputs], as F.linear takes it.

    The outputs form num_units equal runs of neighbours, and a unit is never cut. Each of the `size` ranks gets a run
    of units, in order. If they do not divide evenly, the first ranks get one more: 5 units on 3 ranks are 2, 2 and 1.
    """
    return torch.unflatten(weight, 0, (num_units, -1)).tensor_split(size)[rank].flatten(0, 1)


def row_parallel(weight: Tensor, num_units: int, rank: int, size: int) -> Tensor:
    """As column_parallel, but the matrix is cut by its inputs."""
    return column_parallel(weight.T, num_units, rank, size).T


class ShardedModel(Model):
    """One rank's part of the model. Every rank runs a whole engine around its part, and all decide alike."""

    def __init__(
        self, config: dict[str, Any], weights: Weights, rank: int, size: int, all_reduce: Callable[[Tensor], object]
    ) -> None:
        super().__init__(config, weights)
        if size > config["num_key_value_heads"]:
            raise ValueError(f"Each rank needs a key/value head. Use at most {config['num_key_value_heads']} ranks.")
        self.rank, self.size, self.vocab_size = rank, size, len(self.head)
        self.all_reduce = all_reduce  # Overwrites a tensor with its sum over all ranks. All ranks must call it.
        self.head = column_parallel(self.head, self.vocab_size, rank, size)
        shards = (self.shard(layer, rank, size) for layer in self.layers)
        # A slice would keep the whole matrix in memory.
        self.layers = [{name: weight.clone() for name, weight in layer.items()} for layer in shards]

    def forward(self, tokens: list[int], positions: list[int], attend: Attend) -> Tensor:
        return self.gather_logits(super().forward(tokens, positions, attend))

    def shard(self, layer: Weights, rank: int, size: int) -> Weights:
        """This rank's part of one layer, under the same names. Model.forward shows how each weight is used.

        Cut every matrix with column_parallel or row_parallel, into the smallest units that let a rank work alone from
        the norm to project_back. No part of a matrix may be on two ranks.
        """
        num_kv_heads, num_channels = len(layer["k_proj"]) // self.head_dim, len(layer["up_proj"])
        mine = layer.copy()
        for name in "q_proj", "k_proj", "v_proj":
            mine[name] = column_parallel(layer[name], num_kv_heads, rank, size)
        mine["o_proj"] = row_parallel(layer["o_proj"], num_kv_heads, rank, size)
        for name in "gate_proj", "up_proj":
            mine[name] = column_parallel(layer[name], num_channels, rank, size)
        mine["down_proj"] = row_parallel(layer["down_proj"], num_channels, rank, size)
        return mine

    def project_back(self, x: Tensor, weight: Tensor) -> Tensor:
        """The whole model's result [T, E], on every rank, though `x` and `weight` hold only this rank's channels."""
        partial = F.linear(x, weight)
        self.all_reduce(partial)
        return partial

    def gather_logits(self, part: Tensor) -> Tensor:
        """All logits [T, V], on every rank. `part` has only those of the tokens that this rank's self.head scores.

        self.all_reduce is the only way to reach the other ranks.
        """
        my_tokens = torch.arange(self.vocab_size).tensor_split(self.size)[self.rank]
        logits = torch.zeros(len(part), self.vocab_size)
        logits[:, my_tokens] = part
        self.all_reduce(logits)
        return logits


# ---- Stage 11: the prefill/decode split


@dataclass
class Offer:
    """From prefill to decode: this sequence has its first token. Its keys and values stay behind."""

    seq: Sequence


@dataclass
class Pull:
    """From decode to prefill: there are blocks for this request now, so send its keys and values."""

    request_id: int


@dataclass
class Transfer:
    """From prefill to decode: the keys and values of this request's computed tokens, [L, 2, num_computed, G, D]."""

    request_id: int
    kv: Tensor


@dataclass
class SplitEngine(SpeculatingEngine):
    """One of two engines that share no memory. The other gets a copy of each message that is sent, some time later."""

    send: Callable[[Offer | Pull | Transfer], object] = field(kw_only=True)

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        return super().run(chunks) if chunks else []  # All of its sequences may be waiting for the other engine.


@dataclass
class PrefillEngine(SplitEngine):
    num_draft_tokens: int = 0
    num_requests: int = 0
    held: dict[int, Sequence] = field(default_factory=dict)  # By request_id: offered, and not yet pulled.

    def add(self, prompt: list[int], max_tokens: int, params: SamplingParams | None = None) -> Sequence:
        seq = super().add(prompt, max_tokens, params)
        seq.request_id = self.num_requests
        self.num_requests += 1
        return seq

    def step(self) -> list[Chunk]:
        chunks = super().step()
        self.offer([chunk.seq for chunk in chunks])
        return chunks

    def receive(self, message: Pull) -> None:
        self.send_kv(message.request_id)

    def offer(self, sequences: list[Sequence]) -> None:
        """These ran in the step that has just ended. With self.send, send an Offer of each that has its first token.

        Such a sequence must not run here again. Unless it is done already, it waits in self.held, with its blocks.
        """
        for seq in sequences:
            if seq.output:
                if not seq.done:
                    self.running.remove(seq)
                    self.held[seq.request_id] = seq
                self.send(Offer(seq))

    def send_kv(self, request_id: int) -> None:
        """Answer a Pull with a Transfer. Afterwards nothing of that sequence is held here."""
        seq = self.held.pop(request_id)
        self.send(Transfer(request_id, self.pool[:, :, self.slots(seq, 0, seq.num_computed)]))
        self.free(seq)


@dataclass
class DecodeEngine(SplitEngine):
    sequences: list[Sequence] = field(default_factory=list)  # All that were ever offered. The answers are read here.
    offered: list[Sequence] = field(default_factory=list)  # Not yet pulled, oldest first.
    incoming: dict[int, Sequence] = field(default_factory=dict)  # By request_id: pulled, with their KV on its way.

    def admit(self) -> None:
        super().admit()  # Here self.waiting holds only sequences that were preempted.
        self.pull()

    def receive(self, message: Offer | Transfer) -> None:
        if isinstance(message, Transfer):
            self.receive_kv(message.request_id, message.kv)
        elif message.seq.max_len > self.num_blocks * self.block_size:
            raise ValueError(f"A request may reach {message.seq.max_len} tokens. Raise decode's num_blocks.")
        else:
            self.sequences.append(message.seq)
            self.enqueue(message.seq)

    def enqueue(self, seq: Sequence) -> None:
        """Queue it in self.offered, if it needs more tokens.

        It is an exact copy of the prefill engine's sequence, so clear what means nothing in this engine.
        """
        seq.blocks = []  # Those were blocks of the other pool.
        if not seq.done:
            self.offered.append(seq)

    def pull(self) -> None:
        """Move sequences from self.offered to self.incoming, in order, and send a Pull for each.

        Each first needs blocks for all its tokens, and a place among max_num_seqs, which the running and the incoming
        share. Nobody overtakes an older sequence, whether that one was offered or preempted.
        """
        while self.offered and not self.waiting and len(self.running) + len(self.incoming) < self.max_num_seqs:
            seq = self.offered[0]
            if not self.grow(seq, len(seq.tokens)):
                break
            self.incoming[seq.request_id] = self.offered.pop(0)
            self.send(Pull(seq.request_id))

    def receive_kv(self, request_id: int, kv: Tensor) -> None:
        """A Transfer has come. Put its keys and values in their place, and let the sequence run as the newest."""
        seq = self.incoming.pop(request_id)
        self.pool[:, :, self.slots(seq, 0, seq.num_computed)] = kv
        self.running.append(seq)


# ---- The program: one process, or one for each rank


def step_and_receive(engine: PrefillEngine | DecodeEngine, inbox: "Queue[bytes]") -> None:
    """Take a step, and then the messages that have come. Only an engine with nothing to compute waits for one."""
    if not engine.step():
        engine.receive(pickle.loads(inbox.get()))
    while not inbox.empty():
        engine.receive(pickle.loads(inbox.get()))


def run_rank(rank: int, options: argparse.Namespace, meeting_file: str, inboxes: "list[Queue[bytes]]") -> None:
    config, weights, tokenizer = load(options.model)
    if options.tp > 1:
        dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=options.tp)
        model: Model = ShardedModel(config, weights, rank, options.tp, dist.all_reduce)
    else:
        model = Model(config, weights)
    del weights
    params = SamplingParams(options.temperature, options.top_k, options.top_p, options.seed)
    prompts = [tokenizer.encode(text).ids for text in options.prompts]

    def send(message: object) -> None:
        inboxes[1 - rank].put(pickle.dumps(message))

    if not options.split:
        engine = SpeculatingEngine(model)
        sequences = [engine.add(prompt, options.max_tokens, params) for prompt in prompts]
        while engine.waiting or engine.running:
            engine.step()
    elif rank == 1:
        prefill = PrefillEngine(model, send=send)
        sequences = [prefill.add(prompt, options.max_tokens, params) for prompt in prompts]
        while prefill.waiting or prefill.running or prefill.held:
            step_and_receive(prefill, inboxes[rank])
    else:
        decode = DecodeEngine(model, send=send)
        while sum(seq.done for seq in decode.sequences) < len(prompts):
            step_and_receive(decode, inboxes[rank])
        sequences = sorted(decode.sequences, key=lambda seq: seq.request_id)

    if options.tp > 1:
        dist.destroy_process_group()
    if rank == 0:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # For a pipe on Windows.
        for text, seq in zip(options.prompts, sequences, strict=True):
            print(f"{text + tokenizer.decode(seq.output)!r}\n  {seq.output}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continue each prompt, and print its text and its new tokens.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy.")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--tp", type=int, default=1, help="Cut the model over this many processes.")
    layout.add_argument("--split", action="store_true", help="Prefill in one process, and decode in another.")
    options = parser.parse_args(arguments)
    num_ranks = 2 if options.split else options.tp
    inboxes = [torch.multiprocessing.get_context("spawn").Queue() for _ in range(num_ranks)]
    with tempfile.TemporaryDirectory() as folder:
        shared = (options, f"{folder}/meeting", inboxes)
        if num_ranks > 1:
            torch.multiprocessing.spawn(run_rank, shared, nprocs=num_ranks)  # If one rank fails, it ends the others.
        else:
            run_rank(0, *shared)


if __name__ == "__main__":
    main()
