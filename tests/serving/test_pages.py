import json

import pytest
from playwright.sync_api import expect

from tests.serving.running import KEY

pytestmark = pytest.mark.processes
MARKUP = "</script><img src=x onerror=boom()>"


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
    page.fill("#key", KEY)
    expect(page.locator("#workers tr")).to_have_count(3)
    page.click("#send")
    expect(page.locator("#answer")).to_have_text(MARKUP)
    assert not page.locator("img").count() and "somebody else" not in page.content()
    assert all(url.startswith(split_server.url) for url in requests)


def test_the_docs_page_lists_routes_and_fields(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_role("heading", name="POST /v1/chat/completions")).to_be_visible()
    expect(page.get_by_role("cell", name="top_logprobs")).to_be_visible()
