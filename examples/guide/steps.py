"""The real scheduler with no model: each step's chunks, block tables and copies. Blocks hold four tokens."""

import argparse
from array import array

from minidist import SamplingParams
from minidist.scheduling.cache import KVCache
from minidist.scheduling.scheduler import Scheduler
from minidist.scheduling.sequence import Sequence

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="+", help="A letter is a token.")
parser.add_argument("--budget", type=int, default=64)
parser.add_argument("--blocks", type=int, default=16)
parser.add_argument("--host-blocks", type=int, default=0)
parser.add_argument("--max-tokens", type=int, default=4)
arguments = parser.parse_args()

cache = KVCache(4, arguments.blocks, arguments.host_blocks)
scheduler = Scheduler(cache, 8, arguments.budget, record=lambda seq, event: print(f"  ({seq.request_id}: {event})"))
for number, prompt in enumerate(arguments.prompts):
    longest = len(prompt) + arguments.max_tokens
    if longest > 4 * arguments.blocks or min(arguments.budget, arguments.max_tokens, len(prompt)) < 1:
        parser.error("Each prompt, with at least one token of output, must fit the pool and have a budget.")
    scheduler.add(
        Sequence(chr(65 + number), 0, array("i", map(ord, prompt)), SamplingParams(), longest, priority=(0, number))
    )

steps = 0
while scheduler.waiting or scheduler.running:
    print("step", steps := steps + 1)
    for copy in scheduler.schedule().copies:
        print(f"  copy {copy.direction}: {copy.source} -> {copy.target}")
    step = scheduler.complete()
    for seq, chunk in zip(step.sequences, step.chunks, strict=True):
        text = "".join(map(chr, chunk.token_ids))
        print(f"  {seq.request_id} computes {text!r} at {chunk.start}, blocks {chunk.blocks}")
        if chunk.draw:
            seq.token_ids.append(ord("."))  # Our "model" always answers with a dot.
        if len(seq.token_ids) == seq.max_len:
            scheduler.remove(seq)
