"""The estimated cost model and the simulator beside DistServe's figures for OPT models on A100s."""

from pathlib import Path

from benchmarks.harness import table
from minidist.common.options import ReplicaLayout
from minidist.model.families import describe
from minidist.model.resolve import read_config
from minidist.tools.cost import DEVICES, Estimate, Shape
from minidist.tools.goodput import Targets
from minidist.tools.search import Candidate, Search, Side
from minidist.tools.workload import PRESETS, Load, preset_lengths

STEPS = [(512, 0), (2048, 0), (16, 512), (64, 1024)]  # Tokens, and the context of each: 0 for a prefill.
# The milliseconds of those steps, by the fits to its own measurements in github.com/LLMServe/DistServe
# (profiler-a100-80g.distserve.json). None: the step has no room. OPT-175B's are for all of its pipeline's stages.
THEIRS = {
    ("opt-13b", 1): [66, 233, 26, 63],
    ("opt-13b", 2): [46, 150, 17, 40],
    ("opt-13b", 4): [29, 84, 12, 25],
    ("opt-66b", 2): [172, 635, 58, None],
    ("opt-66b", 3): [124, 441, 42, 80],
    ("opt-66b", 4): [99, 340, 35, 64],
    ("opt-175b", 2): [468, 1678, 143, 267],
    ("opt-175b", 4): [258, 883, 81, 142],
}
LAYOUTS = [  # With the requests a second for each GPU that its paper plots for OPT-66B.
    (Candidate((Side(4, 1), Side(2, 2)), 2048), "0.95 (DistServe)"),
    (Candidate((Side(4, 1),), 512), "0.61 (DeepSpeed-MII, chunked)"),
    (Candidate((Side(4, 1),), 2048), "0.35 (vLLM of 2024)"),
]
TARGETS = Targets(ttft=2.5, tpot=0.15)
SHORT_RUN = 200  # The requests at each rate in its evaluation scripts.


def estimate(model: str) -> Estimate:
    return Estimate(
        describe(read_config(Path(__file__).parents[1] / "examples/models" / model)), DEVICES["a100-80gb"], 8
    )


def step_milliseconds(cost: Estimate, tp: int, tokens: int, context: int) -> float:
    shape = Shape(tokens, tokens, tokens * context, 0, 0) if context else Shape(tokens, 1, 0, 1, tokens**2 / 2)
    return 1e3 * sum(cost.stage_seconds(ReplicaLayout(tp=tp), shape))


def goodput(candidate: Candidate, num_requests: int | None) -> float:
    cost, load = estimate("opt-66b"), Load(preset_lengths(PRESETS["sharegpt"], 2048))
    search = Search(cost, load, TARGETS, [], None, num_requests=num_requests)
    return search.predict(candidate, 2 * candidate.devices).goodput / candidate.devices


def main() -> None:
    rows = []
    for (model, tp), times in THEIRS.items():
        pairs = [(step_milliseconds(estimate(model), tp, *step), ms) for step, ms in zip(STEPS, times, strict=True)]
        rows.append([f"{model}, TP {tp}", *(f"{a:.0f} / {b} ({a / b - 1:+.0%})" if b else "" for a, b in pairs)])
    names = [f"Decode, {tokens} x {context:,}" if context else f"Prefill, {tokens:,}" for tokens, context in STEPS]
    table(["Estimated / DistServe's, ms", *names], rows)

    rows = [[c, c.budget, theirs, *(f"{goodput(c, n):.2f}" for n in (None, SHORT_RUN))] for c, theirs in LAYOUTS]
    table(["Requests/s for each GPU", "Token budget", "Published", "Simulated", f"In runs of {SHORT_RUN}"], rows)


if __name__ == "__main__":
    main()
