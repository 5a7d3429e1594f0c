import json

import psutil
import pytest
from playwright.sync_api import expect

from tests.processes import wait_until
from tests.serving.running import KEY, serving_here

pytestmark = pytest.mark.processes
MARKUP = "</script><img src=x onerror=boom()>"
PHONE = {"width": 360, "height": 560}


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_live_view_needs_the_key_and_keeps_output_as_text(page, split_server):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    script = {"max_tokens": len(MARKUP), "logits_processors": {"script": list(MARKUP.encode())}}
    page.route(
        "**/completions", lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | script))
    )
    split_server.call("/v1/completions", {"prompt": "somebody else's prompt"})

    page.goto(split_server.url)
    expect(page.locator("#problem")).to_have_text("Enter the API key.")
    expect(page.locator("#workers tr")).to_have_count(0)
    page.fill("#key", "wrong猫")
    expect(page.locator("#problem")).to_have_text("That API key was refused.")
    page.fill("#key", f" {KEY} ")
    expect(page.locator("#workers tr")).to_have_count(3)
    expect(page.locator("#replicas td:first-child")).to_have_text(["0 prefill", "1 decode"])
    page.click("#send")
    expect(page.locator("#answer")).to_have_text(MARKUP)
    expect(page.locator("#ending")).to_contain_text("Cut short")
    assert fits_a_phone(page) and "'/stats' 200" not in split_server.log.read_text("utf-8")
    assert not page.locator("img").count() and "somebody else" not in page.content()
    assert all(url.startswith(split_server.url) for url in requests)


def test_the_live_view_says_when_the_server_has_gone_and_sees_who_is_back(page, llm):
    with serving_here(llm, api_key=None, served_model_name="first") as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("first")
        expect(page.locator("#figures")).to_have_css("opacity", "1")
        page.evaluate("$('answer').append('word\\n'.repeat(200)), $('ending').scrollIntoView()")
    expect(page.locator("#problem")).to_contain_text("does not answer")
    expect(page.locator("h1")).not_to_be_in_viewport()
    expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
    expect(page.locator("#figures")).to_have_css("opacity", "0.35")
    with serving_here(llm, server.port, api_key=None, served_model_name="second"):
        expect(page.locator("#model")).to_have_text("second")
        expect(page.locator("#problem")).to_be_empty()
        page.route("**/stats", lambda route: None)  # As a paused server does: no answer, and no error.
        expect(page.locator("#problem")).to_contain_text("does not answer", timeout=20_000)


def test_the_live_view_recovers_when_the_key_or_the_server_changes(page, llm, caplog):
    caplog.set_level("INFO", "minidist")
    with serving_here(llm) as server:
        page.goto(server.url)
        page.fill("#key", "wrong")
        page.click("#send")
        expect(page.locator("#ending")).to_have_text("That API key was refused.")
        for _ in range(2):
            page.wait_for_event("requestfinished")
        assert caplog.text.count("'/stats' 401") <= 1
        page.fill("#key", KEY)
        expect(page.locator("#ending")).to_be_empty()
        page.fill("#key", "wrong")
        expect(page.locator("#problem")).to_have_text("That API key was refused.")
    page.click("#send")
    expect(page.locator("#ending")).to_contain_text("does not answer")
    with serving_here(llm, server.port, api_key=None):
        for status in ("#problem", "#ending"):
            expect(page.locator(status)).to_be_empty()


def test_on_a_phone_the_live_view_follows_the_answer_and_says_when_workers_restart(page, split_server):
    text = "word\n" * 50
    script = {"max_tokens": len(text), "logits_processors": {"script": list(text.encode())}}
    page.route(
        "**/completions", lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | script))
    )
    page.set_viewport_size(PHONE)
    page.goto(split_server.url)
    page.fill("#key", KEY)
    expect(page.locator("#workers tr")).to_have_count(3)
    psutil.Process(split_server.stats()["workers"][-1]["pid"]).kill()
    page.click("#send")
    expect(page.locator("#ending")).to_have_text("Waiting. Workers are restarting.")
    expect(page.locator("#ending")).to_be_in_viewport()
    expect(page.locator("#ending")).to_contain_text("Cut short", timeout=120_000)
    expect(page.locator("#ending")).to_be_in_viewport()
    assert page.text_content("#answer") == text and wait_until(lambda: split_server.call("/health")[0] == 200)


def test_the_docs_page_gives_defaults_ranges_examples_and_the_key(page, server):
    page.set_viewport_size(PHONE)
    page.goto(f"{server.url}/docs#/v1/chat/completions")
    expect(page.get_by_role("heading", name="POST /v1/chat/completions")).to_be_in_viewport()
    for name, limit in {
        "Context: tokens of a prompt and its output": "512",
        "stop": "At most 256 items. At most 1,024 characters each.",
        "tool_choice": '{"function":{"name":"weather"},"type":"function"}',
        "prompt_logprobs": "each prompt token's log-probability",
        "logit_bias": "At most 1,024 entries.",
        "bad_words": "At most 1,024 items. At most 128 characters each.",
        "tools": "at most 1,048,576 bytes as JSON.Default: []. At most 512 items.",
        "structured_outputs": "262,144 bytes",
        "response_format.json_schema.schema": "262,144 bytes",
    }.items():
        expect(page.locator(f"tr:has(td:text-is('{name}'))").first).to_contain_text(limit)
    for shown in ('"chat.completion"', 'data: {"object":"chat.completion.chunk"', '{"error":{"message"'):
        expect(page.locator("pre", has_text=shown)).to_have_count(1)
    expect(page.locator("tr", has_text="Choices to generate").first).to_contain_text("Default: 1. From 1 to 128.")
    expect(page.locator("tr", has_text="only scores the prompt")).to_contain_text("Default: 16.")
    expect(page.locator("pre", has_text="curl").first).to_contain_text("Authorization: Bearer")
    assert fits_a_phone(page)


def is_shaped_like(example, real):
    if isinstance(example, dict):
        same_kind = all(example[name] == real.get(name) for name in example.keys() & {"object", "type"})
        return same_kind and all(name in real and is_shaped_like(example[name], real[name]) for name in example)
    return is_shaped_like(example[0], real[0]) if isinstance(example, list) else isinstance(real, type(example or real))


def test_every_field_is_described_and_every_example_works(server):
    api = server.call("/openapi.json")[1]
    schemas = api["components"]["schemas"]
    fields = [(name, field) for schema in schemas.values() for name, field in schema["properties"].items()]
    assert len(fields) > 100 and [name for name, field in fields if not field.get("description")] == []
    posts = {path: methods["post"] for path, methods in api["paths"].items() if "post" in methods}
    assert len(posts) == 6
    for path, operation in posts.items():
        name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rsplit("/")[-1]
        (body,), shown = schemas[name]["examples"], operation["responses"]["200"]["content"]
        assert is_shaped_like(shown["application/json"]["example"], server.call(path, body)[1])
        if "text/event-stream" in shown:
            lines = server.call(path, body | {"stream": True, "logit_bias": {"97": 100}})[1].split("\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            assert any(is_shaped_like(shown["text/event-stream"]["example"], event) for event in events)
    error = api["components"]["responses"]["Error"]["content"]["application/json"]["example"]
    assert server.call("/v1/completions", {"prompt": "a", "temprature": 0})[1] == error


@pytest.mark.parametrize(("path", "name"), [("/v1/chat/completions", "ChatBody"), ("/v1/responses", "ResponsesBody")])
def test_the_examples_of_tool_choice_work_with_that_of_tools(server, path, name):
    schema = server.call("/openapi.json")[1]["components"]["schemas"][name]
    (tools,), choices = (schema["properties"][field]["examples"] for field in ("tools", "tool_choice"))
    for choice in choices:
        body = schema["examples"][0] | {"tools": tools, "tool_choice": choice, "truncate_prompt_tokens": 50}
        assert server.call(path, body)[0] == 200
    assert len(choices) == 2
