"""What long prompts do to the inter-token latency of running streams: colocated, chunked and split, on equal cores."""

import argparse
from itertools import pairwise

from matplotlib.figure import Figure

from benchmarks.harness import MODEL, machine, table
from minidist import LLM
from minidist.tools.bench import run_on_engine
from minidist.tools.goodput import percentiles
from minidist.tools.workload import Load

SETUPS = {
    "colocated, whole prompts": {"max_num_batched_tokens": 4096},
    "colocated, chunks of 128": {"max_num_batched_tokens": 128},
    "split 1+1": {"prefill": "tp=1", "decode": "tp=1"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--plot", default="interference.png")
    arguments = parser.parse_args()
    figure, rows = Figure(figsize=(8, 3.4), layout="constrained"), []
    axes = figure.subplots()
    for name, options in SETUPS.items():
        streams = Load([(16, 400)]).arrivals(1e9, 4)
        long_prompts = Load([(1200, 1)], burstiness=0).arrivals(1 / 3, 3)
        with LLM(arguments.model, worker_processes=True, speculative_config={"method": "none"}, **options) as llm:
            run_on_engine(llm, Load([(1200, 4)]).arrivals(1e9, 1))
            samples = run_on_engine(llm, streams + long_prompts)
        times = [time - samples[0].arrival for time in samples[0].token_times]
        gaps = [1e3 * (b - a) for a, b in pairwise(times)]
        axes.plot(times[1:], gaps, ".-", markersize=3, linewidth=0.6, label=name)
        usual, ttft = percentiles(gaps), sum(sample.ttft for sample in samples[4:]) / 3
        rows.append([name, f"{usual['p50']:.0f}", f"{usual['p99']:.0f}", f"{max(gaps):.0f}", f"{1e3 * ttft:.0f}"])
    for arrival in long_prompts:
        axes.axvline(arrival.time, color="grey", linestyle=":")
    axes.set(
        yscale="log", xlabel="seconds (dotted: a 1,200-token prompt arrives)", ylabel="ms between a stream's tokens"
    )
    axes.legend()
    figure.savefig(arguments.plot, dpi=110)
    print(f"{arguments.model} on {machine()}\n")
    table(["ms", "Median gap", "p99 gap", "Longest gap", "Long prompts' TTFT"], rows)


if __name__ == "__main__":
    main()
