import json
import re

import pytest
from playwright.sync_api import expect

from minidist.cli import main
from minidist.trace import recorder
from tests.tiny import greedy, prompts, save_model

MARKUP = "</script><img src=x onerror=boom()><!--"


def spans(file):
    return [event for event in json.loads(file.read_text("utf-8"))["traceEvents"] if event["ph"] == "X"]


def test_a_json_trace_accounts_for_every_token_and_state(start, tmp_path):
    with start(trace=str(tmp_path / "t.json"), num_device_blocks=8, speculative_config={"method": "none"}) as llm:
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
    assert "5 steps" in json.loads((tmp_path / "t.json").read_text("utf-8"))["otherData"]["capped_at"]


def colour(element):
    return element.evaluate("element => getComputedStyle(element).backgroundColor")


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("[...document.querySelectorAll('.name, #scroll')].every(e => e.scrollWidth <= e.clientWidth)")


@pytest.mark.processes
def test_the_page_shows_a_split_with_swap_and_keeps_prompts_as_text(start, tmp_path, page):
    with start(trace=str(tmp_path / "t.html"), num_device_blocks=8, decode="tp=1") as llm:
        llm.generate([MARKUP + letter for letter in "abc"], greedy(60))
        stats = llm.stats()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "t.html").as_uri())
    states = "queued", "prefill", "migration", "decode", "swapped"
    assert all(page.locator(f".track .{state}").count() for state in states)
    prefill_pool, _, decode_pool, decode_host_pool = (page.locator(".pool").nth(place) for place in range(4))

    page.locator(".track .swapped").first.click()
    assert MARKUP in page.inner_text("#text") and not page.locator("img").count()
    assert decode_pool.locator(".held").count() and decode_host_pool.locator(".held").count()
    # The prefill replica has been idle since its last step, and has given up its blocks meanwhile.
    assert not prefill_pool.locator(".held, .shared").count() and prefill_pool.locator(".cached").count() == 2
    page.locator(".step.prefill").last.dispatch_event("click", {"clientX": 5000})
    assert "(prefill)" in page.inner_text("#step") and prefill_pool.locator(".shared").count() == 2
    for lane in range(3):
        for state in "prefill", "decode":
            for x in 0, 5000:
                page.locator(".lane").nth(3 + lane).locator(f".{state}").first.dispatch_event("click", {"clientX": x})
                assert f"({state})" in page.inner_text("#step") and f"{lane} {state}" in page.inner_text("#chunks")
    assert re.search(rf"steps, {stats.swap_outs} swaps?, {stats.migrations} KV transfers", page.inner_text("#summary"))
    page.locator("#slider").fill("0")
    page.click("#next")
    assert re.match(r"Step 2 of \d+, on replica .*, at \d+\.\d+\ss, for \d+\.\d\sms", page.inner_text("#step"))
    assert len(requests) == 1
    assert_fits_a_phone(page)


@pytest.mark.parametrize("pauses", [1, 100])
def test_idle_time_is_folded_and_the_briefest_swap_and_transfer_can_be_seen(tmp_path, page, pauses):
    requests, steps = [], []
    for lane in range(pauses + 1):
        at = [150 * lane + time for time in (0, 0.4, 0.40001, 0.7, 0.70001, 1)]
        life = list(zip(("prefill", "migration", "decode", "swapped", "decode"), at, at[1:], strict=False))
        requests.append({"id": str(lane), "prompt": "", "output": "", "spans": life})
        chunk = {"lane": lane, "kind": "prefill", "start": 0, "end": 1, "drafts": 0}
        steps.append({"replica": 0, "begin": at[0], "end": at[1], "chunks": [chunk], "pools": {}})
    trace = {"replicas": ["replica 0"], "requests": requests, "steps": steps}
    recorder.write_trace(str(tmp_path / "t.html"), trace)
    page.goto((tmp_path / "t.html").as_uri())
    assert page.inner_text("#summary").endswith(
        f"{pauses + 1} swaps, {pauses + 1} KV transfers, {150 * pauses + 1}.00 s, of which {149 * pauses}.00 s idle"
    )
    widths = page.locator(".track .idle").evaluate_all("bars => bars.map(bar => parseFloat(bar.style.width))")
    assert len(widths) == pauses and 0 < sum(widths) < 20
    assert page.locator(".track b").last.inner_text() == f"{150 * pauses + 1}.00 s"
    for state in ("swapped", "migration") if pauses == 1 else ():
        bar = page.locator(f".track .{state}").first
        box = bar.bounding_box()
        on_top = "(bar, [x, y]) => [1, 2, 3].every(step => document.elementFromPoint(x + step, y + 4) === bar)"
        assert bar.evaluate(on_top, [box["x"], box["y"]])
    page.locator(".step.prefill").last.click()
    assert page.inner_text("#step").startswith(f"Step {pauses + 1} of")


def test_a_choice_has_one_name_and_colour_on_its_lane_its_chunks_and_its_blocks(start, tmp_path, page):
    with start(trace=str(tmp_path / "t.html")) as llm:
        llm.generate(prompts(20, 20), greedy(4, n=2, temperature=1))
    page.goto((tmp_path / "t.html").as_uri())
    page.locator("#slider").fill("2")
    lanes, chunks, blocks = (
        {tag.inner_text(): colour(tag) for tag in page.locator(where).all()}
        for where in (".name .tag", "#chunks .tag", ".pool .held")
    )
    assert list(lanes) == ["0.0", "0.1", "1.0", "1.1"] and len(set(lanes.values())) == 4
    assert lanes == chunks == blocks
    page.locator(".pool .shared").last.click()
    assert page.inner_text("#block").endswith("is held by request 1.0, request 1.1.")


def test_draft_tokens_are_shown_and_a_step_of_them_is_no_prefill(start, tmp_path, page):
    with start(trace=str(tmp_path / "t.html"), speculative_config={"method": "ngram"}) as llm:
        llm.generate([[7, 8] * 8], greedy(12, allowed_token_ids=[7, 8]))
        stats = llm.stats()
    page.goto((tmp_path / "t.html").as_uri())
    assert stats.accepted_tokens > 0
    assert f"{stats.draft_tokens} draft tokens, {stats.accepted_tokens} accepted" in page.inner_text("#summary")
    assert page.locator(".step.prefill").count() == 1
    page.locator(".step.speculation").first.click()
    assert re.search(r"\d draft tokens?, \d accepted", page.inner_text("#step"))
    assert re.fullmatch(r"0 decode, position \d+ \+ \d draft tokens?", page.inner_text("#chunks"))
    assert_fits_a_phone(page)


def test_a_recompute_is_a_second_prefill_that_ends_with_the_next_token(start, tmp_path):
    options = {"num_device_blocks": 8, "swap_space": 0, "max_num_batched_tokens": 24, "enable_prefix_caching": False}
    with start(trace=str(tmp_path / "t.json"), **options) as llm:
        llm.generate(prompts(48, 48), greedy(40))
    events = spans(tmp_path / "t.json")
    life = [event for event in events if event["name"] != "step" and event["tid"] == 1]
    assert [event["name"] for event in life][-4:] == ["decode", "queued", "prefill", "decode"]
    begin, end = life[-2]["ts"], life[-1]["ts"]
    tokens = [event["args"]["tokens"] for event in events if event["name"] == "step" and begin <= event["ts"] < end]
    assert tokens == [24, 24, 14]  # Its prompt, and the 14 tokens that it had made.


@pytest.fixture
def phone(browser):
    page = browser.new_page(viewport={"width": 360, "height": 560}, has_touch=True)
    yield page
    page.close()


def test_a_touch_tells_a_swaps_time_and_follows_a_block_through_every_step(start, tmp_path, phone):
    with start(trace=str(tmp_path / "t.html"), num_device_blocks=8) as llm:
        llm.generate(prompts(48, 48), greedy(24))
    phone.goto((tmp_path / "t.html").as_uri())
    phone.locator(".track .swapped").tap()
    assert re.search(r"swapped at \d+\.\d+\ss, for \d+\.\d\sms", phone.inner_text("#text"))
    phone.locator("#slider").fill("0")
    phone.locator(".pool span").nth(7).tap()
    expect(phone.locator("#block")).to_be_in_viewport()
    seen = phone.evaluate("""() => steps.map(() => {
        const pair = [document.querySelector(".chosen").textContent, $("block").textContent];
        $("next").click();
        return pair;
    })""")
    assert {holder for holder, _ in seen} == {"", "0", "1"}
    for step, (holder, text) in enumerate(seen, 1):
        state = f"held by request {holder}" if holder else "(blank|cached)"
        assert re.fullmatch(rf"At step {step}, block 7 in the device pool of .* is {state}\.", text)


def test_a_run_names_its_rows_and_says_when_it_reused_them_all(model, tmp_path, page, caplog):
    caplog.set_level("INFO", "minidist")
    long_id = f"{MARKUP} and more, 123456"
    (tmp_path / "in.csv").write_text(f'key,prompt\n010,one\n"{long_id}",two\n', "utf-8")
    files = {"--input": "in.csv", "--output": "out.jsonl", "--trace": "t.html"}
    command = ["run", "--model", model, "--device", "cpu", "--id-column", "key", "--max-tokens", "2"]
    command += [word for flag, name in files.items() for word in (flag, str(tmp_path / name))]
    assert main(command) == 0
    page.goto((tmp_path / "t.html").as_uri())
    assert page.locator(".name .tag").all_inner_texts() == ["010", "…123456"]
    page.locator(".name .tag").last.click()
    assert page.inner_text("#text").startswith(f"request {long_id}\n")
    assert_fits_a_phone(page)

    assert main(command) == 0
    assert "It is empty: no request ran." in caplog.text
    page.reload()
    assert "No request ran" in page.inner_text("#text") and not page.is_visible("#slider")


def test_recurrent_states_have_pools_of_their_own_and_accepted_draft_tokens_are_no_prefill(start, tmp_path, page):
    model = save_model(tmp_path / "model", "qwen3.5-moe")
    for name in "t.html", "t.json":
        with start(model, trace=str(tmp_path / name), speculative_config={"method": "ngram"}) as llm:
            llm.generate([[7, 8] * 16], greedy(12, allowed_token_ids=[7]))
            assert llm.stats().accepted_tokens
    assert {event["args"]["states"] for event in spans(tmp_path / "t.json") if event["name"] == "step"} == {1}
    page.goto((tmp_path / "t.html").as_uri())
    assert page.locator(".step.prefill").count() == 2  # The first ends where the snapshot is taken.
    page.locator("#slider").fill("2")
    assert re.search(r"device pool: 1 of \d+ states held", page.inner_text("#pools"))
    page.locator(".pool").nth(2).locator(".cached").click()
    assert re.search(r"state 1 in the device pool of .* is a cached snapshot", page.inner_text("#block"))
