"""What a user gets: the real launcher, and no device, dtype, block size or key named. Other tests set all of these."""

import http.client
import json
import re
import subprocess
from contextlib import closing

import pytest
from packaging.requirements import Requirement

from minidist import LLM
from minidist.cluster import launcher
from tests.processes import ROOT, python, started, wait_until
from tests.tiny import assert_idle, assert_matches, greedy, prompts

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.3, "float16": 0.05}  # The default dtype depends on the machine.


@pytest.mark.processes
@pytest.mark.parametrize("layout", [{}, {"prefill": "tp=1"}], ids=["one rank", "split"])
def test_an_engine_with_default_settings_matches_the_reference(model, monkeypatch, layout):
    monkeypatch.setattr(launcher, "subprocess", subprocess)  # Workers start afresh, and are not forked.
    with LLM(model, **layout) as llm:
        tolerance = TOLERANCES[llm.ranks()[0].ready.dtype]
        for _ in range(2):  # The second time from the prefix cache.
            assert_matches(model, llm.generate(prompts(3, 64, 300), greedy()), tolerance)
        stats = llm.stats()
    assert stats.prefix_hit_tokens and bool(stats.migrations) == bool(layout)
    assert_idle(stats)


@pytest.mark.processes
def test_a_server_with_default_settings_answers_its_user_and_no_other_site(model, tmp_path, monkeypatch):
    def status(headers):
        with closing(http.client.HTTPConnection("127.0.0.1", int(found[1]), timeout=60)) as connection:
            connection.request("POST", "/v1/completions", json.dumps({"prompt": "a"}), headers)
            return connection.getresponse().status

    for name in ("MINIDIST_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    log = tmp_path / "log"
    with log.open("w") as stream, started(python("server.py", model, "--port", 0), stderr=stream) as server:
        found = wait_until(lambda: re.search(r"Serving on http://127.0.0.1:(\d+)", log.read_text()), 120)
        from_a_page = {"Origin": "https://other.example", "Content-Type": "text/plain"}
        assert [status({}), status(from_a_page), status({"Host": "other.example"})] == [200, 403, 403]
        server.terminate()
        assert server.wait(60) == 0


@pytest.mark.parametrize(("version", "is_pinned"), [("3.11", True), ("3.14", True), ("3.15", False)])
def test_torch_is_pinned_only_on_a_python_that_has_its_wheel(version, is_pinned):
    pin = Requirement((ROOT / "constraints.txt").read_text().splitlines()[-1])
    assert (pin.name, pin.marker.evaluate({"python_version": version})) == ("torch", is_pinned)
