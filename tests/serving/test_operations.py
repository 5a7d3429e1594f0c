"""Overload, clients that leave or dawdle, file limits, forks, and shutting down."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from minidist import register_logits_processor
from minidist.cli import main, parse
from minidist.serving import create_app
from minidist.serving.traffic import SMALL_BODY, Traffic
from tests.processes import is_gone, posix_only, wait_until
from tests.serving.running import serving, serving_here

COMPLETE = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
SLOW = LONG | {"logits_processors": {"dawdle": 0.1}}
register_logits_processor("dawdle", lambda logits, prompt, output, seconds: time.sleep(seconds))


@pytest.fixture(scope="module")
def narrow(start):
    with start(max_num_seqs=2) as llm:
        yield llm


def test_overload_is_refused_and_a_client_that_leaves_is_aborted_in_any_state(narrow, caplog):
    caplog.set_level("INFO", "minidist")
    with serving_here(narrow, max_queued_requests=4) as server:
        clients = [server.send(COMPLETE, SLOW | {"stream": stream}) for stream in (True, False) * 2]
        wait_until(lambda: (stats := server.stats())["running"] == stats["waiting"] == 2)
        refused = server.send(COMPLETE, LONG).getresponse()
        assert (refused.status, refused.getheader("Retry-After"), server.call("/health")[0]) == (429, "1", 200)
        assert server.call("/tokenize", {"prompt": "a"})[0] == 429

        for client in clients:
            client.close()
        wait_until(lambda: not any(server.stats()[name] for name in ("running", "waiting", "device_blocks_used")), 20)
        assert caplog.text.count("abandoned") == 4
        assert server.call(COMPLETE, {"prompt": "a"})[0] == 200


def test_requests_that_outlast_the_grace_time_are_told_so(narrow):
    with serving_here(narrow) as server:
        whole, stream = (server.send(COMPLETE, SLOW | {"stream": stream}) for stream in (False, True))
        wait_until(lambda: server.stats()["running"] == 2)
        server.app.extensions["minidist"].drain(0)
        assert whole.getresponse().status == 503
        assert b"shutting down" in stream.getresponse().read()


@pytest.mark.slow
def test_256_streams_finish_beside_a_client_that_never_reads(llm):
    with serving_here(llm, max_queued_requests=512) as server:
        stalled = server.send(COMPLETE, LONG | {"stream": True, "logprobs": 100, "n": 8})
        body = LONG | {"stream": True, "max_tokens": 10}
        with ThreadPoolExecutor(256) as threads:
            answers = list(threads.map(lambda _: server.call(COMPLETE, body), range(256)))
        assert all(
            status == 200 and '"length"' in text and text.endswith("data: [DONE]\n\n") for status, text in answers
        )
        wait_until(lambda: not server.stats()["running"])
        assert stalled.getresponse().read().count(b'"finish_reason":"length"') == 8


def test_large_bodies_take_turns_and_small_ones_pass_them(llm):
    traffic, inside, leave = Traffic(llm, 8), [], threading.Event()

    def work(size):
        with traffic.turn(size):
            inside.append(size)
            leave.wait()

    with ThreadPoolExecutor(4) as threads:
        for size in [2**21] * 3 + [SMALL_BODY]:
            threads.submit(work, size)
        wait_until(lambda: {SMALL_BODY, 2**21} <= set(inside))
        assert len(inside) == 2
        leave.set()
    assert len(inside) == 4


def test_a_grammar_that_is_slow_to_compile_keeps_nobody_else_waiting(llm, monkeypatch):
    in_trial, leave = [], threading.Event()
    monkeypatch.setattr("minidist.text.grammar.trial.survives", lambda *_: in_trial.append(None) or leave.wait())
    with serving_here(llm, max_queued_requests=32) as server, ExitStack() as stack:
        stack.callback(leave.set)
        sizes = [9000] * 10 + [2 * SMALL_BODY] * 3
        bodies = [{"prompt": "a", "structured_outputs": {"choice": ["b" * (size + i)]}} for i, size in enumerate(sizes)]
        callers = [server.send(COMPLETE, body | {"max_tokens": 1}) for body in bodies]
        wait_until(lambda: len(in_trial) == len(callers))
        for more in ({}, {"user": "a" * 2 * SMALL_BODY}, {"structured_outputs": {"choice": ["a"]}}):
            assert server.call(COMPLETE, {"prompt": "a"} | more)[0] == 200
        leave.set()
        assert {caller.getresponse().status for caller in callers} == {200}


@pytest.mark.processes
@posix_only("fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_unhealthy_and_says_why(llm):
    client = create_app(llm).test_client()
    assert client.post(COMPLETE, json={"prompt": "a"}).status_code == 200
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            answers = [client.get("/health"), client.get("/stats"), client.post(COMPLETE, json={"prompt": "a"})]
            status = int(not all(a.status_code == 503 and "fork" in a.json["error"]["message"] for a in answers))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert client.get("/health").status_code == client.post(COMPLETE, json={"prompt": "a"}).status_code == 200


@pytest.mark.processes
@posix_only("limit on open files, and no SIGTERM")
def test_a_server_short_of_files_outlives_idle_connections_and_a_worker_then_stops_in_good_order(model, tmp_path):
    import resource

    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    faults = os.environ | {"FAULTS": str(tmp_path)}
    with (
        serving(model, tmp_path, "--shutdown-grace", 60, env=faults, preexec_fn=limit_files) as server,
        ExitStack() as idle,
    ):
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.call("/health")[0] == 200
        os.kill(server.stats()["workers"][0]["pid"], signal.SIGKILL)
        assert server.call(COMPLETE, {"prompt": "a"})[0] == 200

        # As systemd does it: SIGTERM goes to every process.
        (worker,) = server.stats()["workers"]
        response = server.send(COMPLETE, LONG | {"stream": True}).getresponse()
        (tmp_path / "slow").touch()
        for pid in (worker["pid"], server.process.pid):
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: "Stopping" in server.log.read_text("utf-8"))
        assert server.call("/health")[0] == server.call(COMPLETE, LONG)[0] == 503
        assert server.stats()["restarts"] == 1 and server.stats()["workers"] == [worker]
        (tmp_path / "slow").unlink()
        assert b'"finish_reason":"length"' in response.read()
        assert server.process.wait(30) == 0 and is_gone(worker["pid"])


@pytest.mark.processes
def test_the_server_exits_with_status_1_once_the_engine_has_ended(model, tmp_path):
    with serving(model, tmp_path, "--no-worker-processes", "--plugins", "tests.serving.fatal") as server:
        status, answer = server.call(COMPLETE, {"prompt": "a", "logits_processors": {"fatal": 0}})
        assert status == 503 and "the device is lost" in answer["error"]["message"]
        assert server.process.wait(30) == 1


@pytest.mark.processes
def test_ctrl_c_lets_requests_finish_and_a_second_one_does_not_wait(model, tmp_path):
    flags = "--no-worker-processes", "--plugins", "tests.serving.fatal", "--shutdown-grace", 600
    with serving(model, tmp_path, *flags) as server:
        body = LONG | {"logits_processors": {"ctrl_c": str(tmp_path / "press")}}
        with closing(server.send(COMPLETE, body)), closing(server.send(COMPLETE, body | {"max_tokens": 50})) as short:
            wait_until(lambda: server.stats()["running"] == 2)
            (tmp_path / "press").touch()
            wait_until(lambda: server.call("/health")[0] == 503)
            assert short.getresponse().status == 200
            (tmp_path / "press").touch()
            assert server.process.wait(120) == 130
    assert " 500 out " not in server.log.read_text("utf-8")


def test_bad_flags_are_reported_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for flags, words in (
            (["--port", port], "Choose another --host or --port"),
            (["--model", "another"], "named twice"),
            (["--allowed-origins", '["localhost:3000"]'], "not 'localhost:3000'"),
            (["--allowed-hosts", "http://llm.example"], "not 'http://llm.example'"),
        ):
            assert main(["serve", "never/loaded", *flags]) == 2
            assert words in capsys.readouterr().err
    assert parse(["serve", "--served-model-name", "a", "b"]).served_model_name == ["a", "b"]
