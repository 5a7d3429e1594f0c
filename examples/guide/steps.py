"""minidist's real scheduler with no model: each step's chunks, block tables and copies. Blocks hold four tokens."""

import argparse
import math
import time
from array import array
from string import ascii_uppercase

from minidist import SamplingParams
from minidist.common.options import EngineOptions
from minidist.common.outputs import Stats
from minidist.common.plans import ChunkResult, PoolSize, Sampled
from minidist.common.sequence import Sequence
from minidist.common.spec import CacheKind
from minidist.engine.observer import Observer, Observers
from minidist.engine.scheduler import Scheduler
from minidist.kv.cache import KVCache

BLOCK_SIZE = 4
DOT = Sampled(ord("."), None, None)  # Our "model" always answers with a dot.


class PrintEvents(Observer):
    def on_event(self, seq, event, now):
        print(f"  ({seq.request_id}: {event})")


class IgnoreOutput:
    def on_token(self, seq, token_id, logprobs):
        return False

    def on_finish(self, seq):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="+", help="A letter is a token.")
parser.add_argument("--budget", type=int, default=64)
parser.add_argument("--blocks", type=int, default=16)
parser.add_argument("--host-blocks", type=int, default=0)
parser.add_argument("--max-tokens", type=int, default=4)
parser.add_argument("--window", type=int, help="Attention sees only this many tokens.")
parser.add_argument("--states", type=int, default=0, help="Add recurrent layers, with a pool of this many states.")
arguments = parser.parse_args()
if len(arguments.prompts) > len(ascii_uppercase):
    parser.error("Each prompt is named by a letter, so give at most 26.")
if arguments.states < 0 or (arguments.window is not None and arguments.window < 1):
    parser.error("--window and --states must be positive.")

observers = Observers(time.monotonic)
observers.add(PrintEvents())
kind = CacheKind(heads=1, kv_heads=1, head_dim=1)
pools = [PoolSize(kind._replace(window=arguments.window), arguments.blocks, arguments.host_blocks)]
if arguments.states:
    pools.append(PoolSize(kind._replace(recurrent=True), arguments.states, arguments.host_blocks))
cache = KVCache(BLOCK_SIZE, pools)
scheduler = Scheduler(cache, EngineOptions(max_num_batched_tokens=arguments.budget), observers, Stats())
for number, prompt in enumerate(arguments.prompts):
    max_len = len(prompt) + arguments.max_tokens
    needed = min(math.ceil(max_len / BLOCK_SIZE), pools[0].kind.span(BLOCK_SIZE))
    if needed > arguments.blocks or min(arguments.max_tokens, len(prompt)) < 1:
        parser.error("Each prompt, with at least one token of output, must fit the pool.")
    name, tokens = ascii_uppercase[number], array("i", map(ord, prompt))
    scheduler.add(Sequence(IgnoreOutput(), name, tokens, SamplingParams(), max_len, id=number))

num_steps = 0
while scheduler.waiting or scheduler.running:
    num_steps += 1
    print("step", num_steps)
    step = scheduler.schedule()
    for copy in step.copies:
        print(f"  copy {copy.direction}: {copy.source} -> {copy.target}")
    for seq, chunk in zip(step.sequences, step.chunks, strict=True):
        text = "".join(map(chr, chunk.token_ids))
        held = cache.held(seq)  # Its block table, less what a window has passed.
        state = f", state {held[1][0]}" if arguments.states else ""
        print(f"  {seq.request_id} computes {text!r} at {chunk.start}, blocks {held[0]}{state}")
    if step.chunks:
        scheduler.update([ChunkResult(tokens=[DOT] if chunk.sampling else []) for chunk in step.chunks])
