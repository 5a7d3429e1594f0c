"""The recipe for attainment against the targets' scale."""

import json
import sys
from pathlib import Path

import pytest

from examples.recipes import attainment
from minidist.cli import main


def test_a_request_counts_only_if_it_meets_both_scaled_targets():
    latencies = [(0.4, 0.04, None), (0.4, None, None), (0.4, 0.15, None), (1.5, 0.04, None), (None, None, "refused")]
    records = [dict(zip(("ttft", "tpot", "error"), request, strict=True)) for request in latencies]
    result = {"targets": {"ttft": 1, "tpot": 0.1}, "runs": [{"records": records}]}
    assert [attainment.attainment(result, scale) for scale in (2, 1, 0.25)] == [80, 40, 0]


@pytest.mark.processes
def test_the_recipe_serves_the_same_requests_with_both_layouts_and_plots_them(model, tmp_path, monkeypatch, capsys):
    runs = []

    def in_this_process(command):
        """Starting Python with torch takes seconds."""
        assert command[:3] == [sys.executable, "-m", "minidist"]
        status = main(command[3:])
        runs.extend(json.loads(Path(command[-1]).read_bytes())["runs"])
        return status

    monkeypatch.setattr(attainment.subprocess, "call", in_this_process)
    flags = f"--model {model} --workload 8:4 --rate 100 --num-requests 5 --ttft 600 --tpot 600 --plot {tmp_path}/a.png"
    monkeypatch.setattr(sys, "argv", ["attainment.py", *flags.split()])
    attainment.main()
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert table == [[name, *["100%"] * 7] for name in ("colocated", "split")]
    assert [run["mean_seconds_in"]["migration"] > 0 for run in runs] == [False, True]
    colocated, split = (
        [(r["arrival"], r["prompt_tokens"], r["output_tokens"]) for r in run["records"]] for run in runs
    )
    assert colocated == split and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
