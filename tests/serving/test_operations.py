"""Overload, clients that leave or dawdle, and shutting down."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from minidist.cli.main import main
from tests.processes import is_gone, wait_until
from tests.serving.running import serving

pytestmark = pytest.mark.processes
LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


def test_overload_is_refused_and_a_client_that_leaves_is_aborted_in_any_state(model, tmp_path):
    flags = ["--max-queued-requests", 4, "--max-num-seqs", 2]
    with serving(model, tmp_path, *flags, env=os.environ | {"FAULTS": str(tmp_path)}) as server:
        (tmp_path / "slow").touch()
        clients = [server.send("/v1/completions", LONG | {"stream": stream}) for stream in (True, False) * 2]
        wait_until(lambda: (stats := server.stats())["running"] + stats["waiting"] == 4)
        refused = server.send("/v1/completions", LONG).getresponse()
        assert (refused.status, refused.getheader("Retry-After"), server.call("/health")[0]) == (429, "1", 200)

        for client in clients:
            client.close()
        wait_until(lambda: not any(server.stats()[name] for name in ("running", "waiting", "device_blocks_used")), 20)
        assert server.log.read_text().count("abandoned") == 4
        (tmp_path / "slow").unlink()
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 200


def test_256_streams_finish_beside_a_client_that_never_reads(server):
    stalled = server.send("/v1/completions", LONG | {"stream": True, "logprobs": 100, "n": 8})
    body = LONG | {"stream": True, "max_tokens": 10}
    with ThreadPoolExecutor(256) as threads:
        answers = list(threads.map(lambda _: server.call("/v1/completions", body), range(256)))
    assert all(status == 200 and '"length"' in text and text.endswith("data: [DONE]\n\n") for status, text in answers)
    wait_until(lambda: not server.stats()["running"])
    assert stalled.getresponse().read().count(b'"finish_reason":"length"') == 8


@pytest.mark.parametrize(("grace", "ending"), [(60, b'"finish_reason":"length"'), (0, b"shutting down")])
def test_sigterm_gives_running_requests_the_grace_time_and_exits_0(model, tmp_path, grace, ending):
    with serving(model, tmp_path, "--shutdown-grace", grace, env=os.environ | {"FAULTS": str(tmp_path)}) as server:
        (worker,) = server.stats()["workers"]
        response = server.send("/v1/completions", LONG | {"stream": True}).getresponse()
        (tmp_path / "slow").touch()
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.log.read_text())
        if grace:
            assert server.call("/health")[0] == server.call("/v1/completions", LONG)[0] == 503
        (tmp_path / "slow").unlink()
        assert ending in response.read()
        assert server.process.wait(30) == 0 and is_gone(worker["pid"])


def test_a_port_in_use_is_reported_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "never/loaded", "--port", str(taken.getsockname()[1])]) == 2
    assert "in use" in capsys.readouterr().err
