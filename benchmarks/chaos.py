"""Streams requests through a split while workers die or stop, KV transfers fail and the weights change.

Each stream must be what a calm engine gives with the weights that were in force when the stream was submitted.
"""

import argparse
import os
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import transformers

from benchmarks.harness import MODEL, machine
from minidist import LLM, SamplingParams

FLAKY = "benchmarks.flaky_transfers"


@contextmanager
def flaky_transfers() -> Iterator[Path]:
    """The file that turns the plugin's faults on. Write it once the engine has started."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLAKY_TRANSFERS"] = f"{folder}/chance"
        yield Path(folder, "chance")


class Chaos(NamedTuple):
    streams: list[list[int]]
    weights: list[int]  # Which of the two sets each stream should have had.
    faults: int  # Those that struck while requests were in progress.
    updates: int  # Those that succeeded.


def begin_update(llm: LLM, weights: dict[str, Any], threads: ThreadPoolExecutor) -> "Future[bool]":
    """Returns once the engine has been asked, with whether the update will have succeeded."""
    asked = threading.Event()

    def pairs() -> Iterator[tuple[str, Any]]:
        asked.set()
        yield from weights.items()

    def update() -> bool:
        try:
            llm.update_weights(pairs())
        except ValueError as error:
            if "the old ones stay" not in str(error):
                raise
            return False
        return True

    outcome = threads.submit(update)
    assert asked.wait(600)
    return outcome


def run_chaos(
    llm: LLM,
    prompts: list[list[int]],
    params: list[SamplingParams],
    weights: list[dict[str, Any]],
    num_faults: int,
    seed: int,
) -> Chaos:
    """The engine has the first of the two sets of `weights`. Each wave of requests has an update in its middle."""
    rng, size = random.Random(seed), len(llm.stats().workers)
    struck, updates, futures, in_force = 0, 0, [], []

    def begin(indices: range) -> None:
        for stream in [llm.stream(prompts[index], params[index]) for index in indices]:
            futures.append(threads.submit(lambda deltas: [t for delta in deltas for t in delta.token_ids], stream))

    with ThreadPoolExecutor(len(prompts) + 1) as threads:
        for wave in range(num_faults):
            indices = range(wave * len(prompts) // num_faults, (wave + 1) * len(prompts) // num_faults)
            earlier, later, before = indices[: len(indices) // 2], indices[len(indices) // 2 :], llm.stats()
            begin(earlier)
            updated = begin_update(llm, weights[(updates + 1) % 2], threads)
            begin(later)
            # Strike at a random point of this wave's output, and let the next wave wait until all ranks are back.
            goal = before.generated_tokens + rng.uniform(0, 0.8) * sum(params[i].max_tokens or 0 for i in indices)
            while llm.stats().generated_tokens < goal and not all(future.done() for future in futures):
                time.sleep(0.005)
            struck += not all(future.done() for future in futures)
            rng.choice([psutil.Process.kill, psutil.Process.suspend])(psutil.Process(rng.choice(before.workers).pid))
            while (now := llm.stats()).restarts == before.restarts or len(now.workers) < size:
                assert llm.health() != "ended"
                time.sleep(0.05)
            in_force += [updates % 2] * len(earlier)
            updates += updated.result()
            in_force += [updates % 2] * len(later)
    return Chaos([future.result() for future in futures], in_force, struck, updates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    prompts = [[rng.randrange(10, 250) for _ in range(rng.randint(4, 24))] for _ in range(arguments.requests)]
    params = [SamplingParams(max_tokens=rng.randint(4, 20), seed=seed, ignore_eos=True) for seed in range(len(prompts))]

    # The second set of weights differs in the first norm, and so in every key and value.
    trained = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).state_dict()
    name = next(name for name, tensor in trained.items() if tensor.ndim == 1)
    weights, calm = [{name: trained[name]}, {name: trained[name] * 1.5}], []
    with LLM(arguments.model, dtype="float32") as llm:
        for each in weights:
            llm.update_weights(each)
            calm.append([result.outputs[0].token_ids for result in llm.generate(prompts, params, use_tqdm=False)])
    layout = {"prefill": "tp=2", "decode": "dp=2", "block_size": 8, "num_device_blocks": 32, "num_cpu_blocks": 8}
    layout |= {"step_timeout": 2, "plugins": [FLAKY]}
    with flaky_transfers() as switch, LLM(arguments.model, dtype="float32", **layout) as llm:
        switch.write_text("0.02")
        streamed, in_force, struck, updates = run_chaos(llm, prompts, params, weights, arguments.faults, arguments.seed)
        stats = llm.stats()
    expected = [calm[which][index] for index, which in enumerate(in_force)]
    wrong_length = sum(len(ours) != len(calm) for ours, calm in zip(streamed, expected, strict=True))
    changed = sum(ours != calm for ours, calm in zip(streamed, expected, strict=True))
    held = stats.device_blocks_used + stats.cpu_blocks_used
    print(f"{arguments.model} on {machine()}")
    print(f"{len(prompts)} streams, {struck} faults in mid-run, {stats.restarts} restarts, {stats.swap_outs} swap-outs")
    print(f"{stats.migrations} KV transfers succeeded, and {stats.recomputes} prompts or sequences were recomputed")
    print(f"{updates} of {arguments.faults} updates succeeded, and the others left the old weights")
    print(f"{wrong_length} streams of the wrong length, {changed} changed, {held} blocks still held")
    raise SystemExit(bool(changed or held))


if __name__ == "__main__":
    main()
