"""The estimated cost model and the simulator beside DistServe's figures for OPT-66B on A100s."""

from pathlib import Path

from benchmarks.harness import table
from minidist.config import ReplicaLayout
from minidist.model.architectures import describe
from minidist.model.files import read_config
from minidist.planning.cost import DEVICES, Estimate, Shape
from minidist.planning.goodput import Targets
from minidist.planning.load import PRESETS, Load, preset_lengths
from minidist.planning.search import Candidate, Search, Side

STEPS = [  # TP, tokens, context (0 for a prefill), and the milliseconds of DistServe's fit to its own measurements.
    (2, 512, 0, 189),
    (2, 2048, 0, 699),
    (2, 16, 512, 58),
    (4, 512, 0, 109),
    (4, 2048, 0, 374),
    (4, 16, 512, 35),
    (4, 64, 1024, 64),
]
LAYOUTS = [  # With the requests a second for each GPU that its paper plots.
    (Candidate((Side(4, 1), Side(2, 2)), 2048), "0.95 (DistServe)"),
    (Candidate((Side(4, 1),), 512), "0.61 (DeepSpeed-MII, chunked)"),
    (Candidate((Side(4, 1),), 2048), "0.35 (vLLM of 2024)"),
]


def shape(tokens: int, context: int) -> Shape:
    return Shape(tokens, tokens, tokens * context, 0, 0) if context else Shape(tokens, 1, 0, 1, tokens**2 / 2)


def main() -> None:
    spec = describe(read_config(Path(__file__).parents[1] / "examples/models/opt-66b"))
    cost, rows = Estimate(spec, DEVICES["a100-80gb"], 8), []
    for tp, tokens, context, theirs in STEPS:
        ours = 1e3 * sum(cost.stage_seconds(ReplicaLayout(tp=tp), shape(tokens, context)))
        step = f"decode, {tokens} x {context:,}" if context else f"prefill, {tokens:,}"
        rows.append([f"TP {tp}, {step}", f"{ours:.0f}", theirs, f"{ours / theirs - 1:+.0%}"])
    table(["Step, ms", "Estimated", "DistServe's fit", "Difference"], rows)

    search = Search(spec, cost, Load(preset_lengths(PRESETS["sharegpt"], 2048)), Targets(2.5, 0.15), [], None)
    rows = [[c, c.budget, f"{search.goodput(c, c.devices) / c.devices:.2f}", theirs] for c, theirs in LAYOUTS]
    table(["Requests/s for each GPU", "Token budget", "Simulated", "Published"], rows)


if __name__ == "__main__":
    main()
