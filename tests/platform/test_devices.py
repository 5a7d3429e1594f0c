"""Choosing a device."""

import pytest
import torch


@pytest.mark.parametrize("num_cards", [0, 1])
def test_an_engine_that_runs_on_the_cpu_beside_a_card_says_why(start, monkeypatch, caplog, num_cards):
    """A driver that is too old for the wheel still lists its cards, but torch cannot use them."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_cards)
    with start(device="auto") as llm:
        assert llm.ranks()[0].ready.device == "cpu"
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert sum("Running on the CPU" in text and "Update the driver" in text for text in warnings) == num_cards
