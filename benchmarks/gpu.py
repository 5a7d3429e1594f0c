"""On a GPU, with random weights of real shapes: minidist against transformers and the card's bandwidth. No network.

Each case runs in a process of its own, on the first visible card, so one that fails or hangs costs only its own row.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import limits, runners, workloads
from benchmarks.harness import table
from minidist import LLM, SamplingParams
from minidist.model.families import describe
from minidist.model.resolve import read_config
from minidist.platform.devices import pick_device, pick_dtype

SHAPES = Path(__file__).parents[1] / "examples/models"
TOTAL_SECONDS, CASE_SECONDS = 450, 90
FOUR_BITS = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
# Each case's model and options. Those that matter most go first, in case time runs out.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "16 bits": ("large", {}),
    "transformers": ("large", {}),
    "int8": ("large", {"quantization": "int8"}),
    "fp8": ("large", {"quantization": "fp8"}),
    "4 bits": ("large", {}),
    "16 bits, small": ("small", {}),
    "n-gram speculation": ("small", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
    "swap": ("small", {"block_size": 256, "num_device_blocks": 16}),
    "split on one card": ("small", {"prefill": "tp=1", "decode": "tp=1"}),
}
COUNTERS = ("swap_outs", "migrations", "draft_tokens", "accepted_tokens")


def measure(case: str, model: str, device: str, dtype: str, most_tokens: int) -> dict[str, Any]:
    """Output tokens a second on `single` and `chat`, and what shows that the case took its own path."""

    def rate(generate: Callable[[Any], int], name: str) -> float:
        generate([(prompt, min(count, most_tokens)) for prompt, count in workloads.warm_up(name)])
        began = time.perf_counter()
        made = generate([(prompt, min(count, most_tokens)) for prompt, count in workloads.make(name, seed=0)])
        return made / (time.perf_counter() - began)

    if case == "transformers":  # One batch of all the requests suits a GPU best.
        theirs = runners.transformers(model, dtype, device, batch_size=len(workloads.make("chat", 0)), dummy=True)
        return {"single": rate(theirs, "single"), "chat": rate(theirs, "chat"), "notes": ""}

    def ours(requests: runners.Requests) -> int:
        params = [SamplingParams(max_tokens=count, temperature=0, ignore_eos=True) for _, count in requests]
        results = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    with tempfile.TemporaryDirectory() as folder:
        config = json.loads(Path(model, "config.json").read_text())
        config |= {"quantization_config": FOUR_BITS} if case == "4 bits" else {}
        Path(folder, "config.json").write_text(json.dumps(config))
        with LLM(folder, load_format="dummy", device=device, dtype=dtype, max_model_len=2048, **CASES[case][1]) as llm:
            rates = {name: rate(ours, name) for name in ("single", "chat")}
            counts = [f"{name} {count:,}" for name in COUNTERS if (count := getattr(llm.stats(), name))]
            return rates | {"notes": ", ".join([llm.ranks()[0].ready.attention, *counts])}


def run_apart(case: str, seconds: float) -> dict[str, Any] | str:
    """What `measure` gives in a new process, or why it gave nothing."""
    if seconds <= 0:
        return "no time was left"
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--only", case]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": first_card}
    try:
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    return f"failed with status {done.returncode}" if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", default=str(SHAPES / "llama-3.1-8b"), help="A folder with a config.json.")
    parser.add_argument("--small", default=str(SHAPES / "llama-3.2-1b"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", choices=CASES, help="Run one case in this process, and print JSON.")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks that this runs.")
    parser.add_argument("--most-tokens", type=int, default=384, help="Of each request's output.")
    arguments = parser.parse_args()
    deadline = time.monotonic() + TOTAL_SECONDS
    try:
        device = pick_device(arguments.device, 0)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    dtype = pick_dtype("auto", device, None)
    models = {case: getattr(arguments, size) for case, (size, _) in CASES.items()}
    if case := arguments.only:
        dtype_name = str(dtype).removeprefix("torch.")
        print(json.dumps(measure(case, models[case], arguments.device, dtype_name, arguments.most_tokens)))
        return 0

    bandwidth, flops = limits.measure(dtype, arguments.device)
    torch.cuda.empty_cache()
    rows, measured = [], {}
    for case in arguments.cases:
        outcome = run_apart(case, min(CASE_SECONDS, deadline - time.monotonic()))
        if isinstance(outcome, str):
            cells = ["", "", outcome]
        else:
            measured[case], cells = outcome, [f"{outcome['single']:.0f}", f"{outcome['chat']:.0f}", outcome["notes"]]
        rows.append([Path(models[case]).name, case, *cells])
        print(*rows[-1], sep=" | ", file=sys.stderr)

    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{card}, {dtype}, torch {torch.__version__}: {bandwidth / 1e9:.0f} GB/s, {flops / 1e12:.1f} TFLOP/s\n")
    table(["Shape", "Case", "single, tokens/s", "chat, tokens/s", "Notes"], rows)
    if ours := measured.get("16 bits"):
        single, spec = workloads.make("single", 0), describe(read_config(Path(arguments.large)))
        limit = single[0].max_tokens / limits.least_seconds(spec, single, dtype.itemsize, bandwidth, flops)
        print(f"One stream reaches {ours['single'] / limit:.0%} of the bandwidth's limit.")
        if theirs := measured.get("transformers"):
            print(f"On chat, minidist is {ours['chat'] / theirs['chat']:.1f}x transformers.")
    return int(len(measured) < len(rows))


if __name__ == "__main__":
    sys.exit(main())
