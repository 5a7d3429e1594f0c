"""Choosing a device."""

import os
import subprocess

import pytest
import torch

from tests.processes import python


@pytest.mark.parametrize("num_cards", [0, 1])
def test_an_engine_that_runs_on_the_cpu_beside_a_card_says_why(start, monkeypatch, caplog, num_cards):
    """A driver that is too old for the wheel still lists its cards, but torch cannot use them."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_cards)
    with start(device="auto") as llm:
        assert llm.ranks()[0].ready.device == "cpu"
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert sum("Running on the CPU" in text and "Update the driver" in text for text in warnings) == num_cards


@pytest.mark.processes
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="It counts x86 kernels.")
def test_compiled_kernels_do_not_pile_up():
    """After 300 other shapes, the first must be compiled again, so it was not kept."""
    script = (
        "import torch; from minidist.platform.devices import pick_device; pick_device('cpu', 0)\n"
        "for rows in [*range(2, 303), 302, 2]:\n"
        "    torch.ops.mkldnn._linear_pointwise(torch.ones(rows, 16), torch.ones(16, 16), None, 'none', [], '')"
    )
    environment = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.run(python("-c", script), env=environment, capture_output=True, text=True, check=True).stdout
    compiled = [line for line in log.splitlines() if "cache_miss" in line and "reorder" not in line]
    assert len(compiled) == 302
