"""DistServe's plot of attainment against the targets' scale, for a split and a colocated layout of two devices.

Each layout serves the same requests once, at one rate. `bench` saves every request's TTFT and TPOT, so the share that
would have met any other targets can be counted afterwards. Flags that are not listed here go to `minidist bench`.

    python examples/recipes/attainment.py --rate 2 --ttft 1 --tpot 0.1 --workload short --plot attainment.png
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

LAYOUTS = {"colocated": ["--data-parallel-size", "2"], "split": ["--prefill", "tp=1", "--decode", "tp=1"]}
SCALES = [2, 1.5, 1.25, 1, 0.75, 0.5, 0.25]  # Both targets are multiplied by these.


def bench(flags):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.json")
        status = subprocess.call([sys.executable, "-m", "minidist", "bench", *flags, "--output", str(output)])
        if not output.exists():  # With failed requests there is still a result, in which they count as misses.
            sys.exit(status)
        return json.loads(output.read_bytes())


def attainment(result, scale):
    """The percentage of requests that met both targets. A request of one token has no TPOT."""
    ttft, tpot = (scale * result["targets"][name] for name in ("ttft", "tpot"))
    records = result["runs"][0]["records"]
    met = [not record["error"] and record["ttft"] <= ttft and (record["tpot"] or 0) <= tpot for record in records]
    return 100 * sum(met) / len(met)


def plot(curves, file):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5, 3.4), layout="constrained").subplots()
    for name, curve in curves.items():
        axes.plot(SCALES, curve, marker="o", label=name)
    axes.axhline(90, color="grey", linestyle="--")
    axes.set(xlabel="scale of the targets (tighter to the right)", ylabel="% of requests within both", ylim=(0, 103))
    axes.invert_xaxis()
    axes.legend()
    axes.figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rate", default="2", help="Requests a second.")
    parser.add_argument("--plot", metavar="FILE", help="Also draw the curves. Needs matplotlib.")
    arguments, flags = parser.parse_known_args()
    results = {name: bench([*flags, *layout, "--rate", arguments.rate]) for name, layout in LAYOUTS.items()}
    curves = {name: [attainment(result, scale) for scale in SCALES] for name, result in results.items()}

    print(f"\n{'scale':10}", *(f"{scale:5}" for scale in SCALES))
    for name, curve in curves.items():
        print(f"{name:10}", *(f"{percent:4.0f}%" for percent in curve))
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
