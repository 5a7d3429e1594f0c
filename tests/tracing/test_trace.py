import json

import pytest

from minidist.tracing import recorder
from tests.tiny import greedy, prompts

MARKUP = "</script><img src=x onerror=boom()><!--"


def spans(file):
    return [event for event in json.loads(file.read_text())["traceEvents"] if event["ph"] == "X"]


def test_a_json_trace_accounts_for_every_token_and_state(start, tmp_path):
    with start(trace=str(tmp_path / "t.json"), num_device_blocks=8) as llm:
        llm.generate(prompts(48, 48), greedy(40))
    events = spans(tmp_path / "t.json")
    assert {event["name"] for event in events} == {"step", "queued", "prefill", "decode", "swapped"}
    assert sum(event["args"].get("tokens", 0) for event in events) == 2 * (48 + 39)
    assert all(event["dur"] >= 0 for event in events)


def test_a_trace_stops_at_its_cap_and_says_so(start, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_STEPS", 5)
    with start(trace=str(tmp_path / "t.json")) as llm:
        llm.generate("a", greedy(40))
    assert sum(event["name"] == "step" for event in spans(tmp_path / "t.json")) == 5
    assert "5 steps" in json.loads((tmp_path / "t.json").read_text())["otherData"]["capped_at"]


@pytest.mark.processes
def test_the_page_shows_a_split_with_swap_and_keeps_prompts_as_text(start, tmp_path, page):
    with start(trace=str(tmp_path / "t.html"), num_device_blocks=8, decode="tp=1") as llm:
        llm.generate([MARKUP + letter for letter in "abc"], greedy(60))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "t.html").as_uri())
    assert all(
        page.locator(f".track .{state}").count() for state in ("queued", "prefill", "migration", "decode", "swapped")
    )

    page.locator(".track .swapped").first.click()
    assert MARKUP in page.inner_text("#text") and not page.locator("img").count()
    assert page.locator(".pool").first.locator(".shared").count() == 2  # The prompts' common blocks, on prefill.
    assert page.locator(".pool").last.locator(".held").count()  # The decode replica's host pool.
    page.locator("#slider").fill("0")
    assert page.inner_text("#step").startswith("Step 1 of") and len(requests) == 1
