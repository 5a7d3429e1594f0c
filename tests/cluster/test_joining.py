"""Links, the listener, the supervisor, the launcher and a worker's threads, on real sockets but with no engine."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest

from minidist import EngineError
from minidist.cluster import launcher, link, supervisor, worker_process
from minidist.cluster.handshake import Dismiss, Join, Kill, Launch, Listener
from minidist.cluster.link import Link
from minidist.cluster.wire import Failure
from minidist.common.options import EngineOptions
from minidist.common.plans import CancelTransfer
from minidist.model.loading.files import find_model
from minidist.parallel.groups import Rendezvous
from tests.processes import free_port, is_gone, posix_only, python, wait_until
from tests.tiny import edit_config, edit_weights

pytestmark = pytest.mark.timeout(120)
KEY = "a secret"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MINIDIST_CLUSTER_KEY", KEY)


@pytest.fixture
def thread():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def accepting(thread):
    """The future of an accepted link, and the socket at its other end."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        future = thread.submit(lambda: Link(server.accept()[0], KEY, accepted=True))
        with socket.create_connection(server.getsockname()) as theirs:
            yield future, theirs


@pytest.fixture
def links(accepting):
    ours = Link(accepting[1], KEY, accepted=False)
    return ours, accepting[0].result()


# ---- A link


def test_sending_to_a_peer_that_does_not_read_returns_and_loses_nothing(links, thread):
    ours, peer = links
    messages = [bytes([number]) * size for number, size in enumerate([10, 20_000_000, 10, 8_000_000] + [10] * 200)]
    for message in messages[:4]:
        ours.send(message)
    reading = thread.submit(lambda: [peer.receive() for _ in messages])
    for message in messages[4:]:  # There is room again now and then, but these must not overtake.
        ours.send(message)
        time.sleep(0.001)
    assert reading.result(60) == messages
    ours.close()
    assert peer.receive() is None and ours.receive() is None
    ours.send("This is dropped.")


def test_a_socket_with_no_room_at_all_does_not_break_the_link(links):
    ours, _ = links
    for _ in range(3):  # The system takes a moment to pass on what it can.
        time.sleep(0.1)
        with pytest.raises(BlockingIOError):
            while ours._impatient.send(bytes(65536)):
                pass
    ours.send("It waits its turn.")
    assert not ours._closed
    ours.close()


def test_a_peer_that_never_reads_is_given_up(links, monkeypatch):
    monkeypatch.delattr(socket, "TCP_USER_TIMEOUT", raising=False)  # Only Linux would do it for us.
    ours, _ = links
    ours.give_up_after(0.2)
    for _ in range(4):
        ours.send(bytes(10_000_000))
    assert ours.receive() is None


def test_a_link_is_idle_for_longer_than_any_of_its_timeouts(links):
    ours, peer = links
    ours.give_up_after(0.2)
    threading.Timer(2 * link.LONGEST_BLOCK, peer.send, ["late"]).start()
    assert ours.receive() == "late"


def test_both_sides_refuse_another_key(accepting):
    with pytest.raises(AuthenticationError, match="another cluster key"):
        Link(accepting[1], "a guess", accepted=False)
    with pytest.raises(AuthenticationError, match="another cluster key"):
        accepting[0].result()


def test_both_sides_refuse_another_version_whose_link_is_a_plain_connection(accepting):
    with connection.Connection(accepting[1].detach()) as older, pytest.raises(AuthenticationError):
        connection.answer_challenge(older, b"0.0.1")
    with pytest.raises(AuthenticationError, match="does not run minidist"):
        accepting[0].result()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_from_a_stranger_is_unpickled(accepting, tmp_path):
    payload = pickle.dumps(Trap(tmp_path / "unpickled"))
    accepting[1].sendall(len(payload).to_bytes(4) + payload)
    assert isinstance(accepting[0].exception(), AuthenticationError | OSError)
    assert not (tmp_path / "unpickled").exists()


def test_a_stranger_is_given_no_memory(accepting):
    accepting[1].sendall(b"GET / HTTP/1.1\r\n")
    with pytest.raises(OSError, match="at most 256"):
        accepting[0].result()


def test_a_silent_stranger_is_dropped(monkeypatch, request):
    monkeypatch.setattr(link, "HANDSHAKE_TIMEOUT", 0.1)
    future, _ = request.getfixturevalue("accepting")
    assert isinstance(future.exception(30), TimeoutError)


# ---- A supervisor joins the listener


@pytest.fixture
def listen(model):
    """Opens a listener, and returns it with the queue of what it delivers."""
    with ExitStack() as stack:

        def listen(folder=model, **more):
            options = EngineOptions(**{"listen": f"127.0.0.1:{free_port()}"} | more)
            listener, heard = Listener(str(folder), find_model(str(folder), options), options), SimpleQueue()
            stack.enter_context(closing(listener)).open(lambda *news: heard.put(news))
            return listener, heard

        yield listen


@pytest.fixture
def supervise(thread):
    return lambda listener, folder=None: thread.submit(
        supervisor.supervise, listener.host, listener.port, folder and str(folder), 30, 0.5
    )


@pytest.fixture
def other_weights(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "weights")
    edit_weights(folder, lambda tensors: {name: tensor + 1 for name, tensor in tensors.items()})
    return folder


def dismissed(heard, supervising):
    theirs, join = heard.get(timeout=30)
    theirs.send(Dismiss())
    return join == Join(None, os.getpid()) and supervising.result(30) is None and heard.get(timeout=30)[1] is None


def test_only_a_worker_with_the_drivers_checkpoint_joins(listen, supervise, model, other_weights, tmp_path):
    other_config = shutil.copytree(model, tmp_path / "config")
    edit_config(other_config, rms_norm_eps=0.1)
    listener, heard = listen()
    for folder, reason in (other_config, "config differs"), (other_weights, "weights differ"):
        with pytest.raises(EngineError, match=reason):
            supervise(listener, folder).result(10)
    assert dismissed(heard, supervise(listener))

    listener, heard = listen(load_format="dummy")
    assert dismissed(heard, supervise(listener, other_weights))


def test_a_driver_without_weights_holds_all_to_the_first_workers(listen, supervise, model, other_weights, tmp_path):
    listener, heard = listen(shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")))
    assert dismissed(heard, supervise(listener, model))
    with pytest.raises(EngineError, match="weights differ"):
        supervise(listener, other_weights).result(10)


def test_a_worker_that_cannot_find_its_checkpoint_is_not_counted(listen, caplog):
    listener, heard = listen()
    theirs = Link(socket.create_connection((listener.host, listener.port)), KEY, accepted=False)
    theirs.send(Join(None, 1))
    assert theirs.receive().model
    theirs.close()
    wait_until(lambda: "left before showing its checkpoint" in caplog.text, 10)
    assert heard.empty()


def test_listening_needs_a_key_and_a_free_port(listen, monkeypatch):
    with pytest.raises(ValueError, match="Cannot listen on"):
        listen(listen=f"127.0.0.1:{listen()[0].port}")
    monkeypatch.setenv("MINIDIST_CLUSTER_KEY", "")
    with pytest.raises(ValueError, match="needs a shared secret"):
        listen()


@pytest.mark.skipif(sys.platform == "win32", reason="Under Wine, psutil lists no sockets.")
def test_by_default_the_key_is_random_and_all_listens_on_loopback(listen):
    listener, _ = listen(listen=None)
    assert listener.key not in (KEY, listen(listen=None)[0].key)
    before = set(psutil.Process().net_connections("tcp"))
    group = Rendezvous(listener.host, listener.open_store(), listener.host).gloo("alone", 0, 1)
    opened = [c for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN" and c not in before]
    assert group.size == 1 and len(opened) == 2
    assert {listener.host, *(c.laddr.ip for c in opened)} <= {"127.0.0.1", "::1"}


# ---- The launcher. Its worker here only sleeps.


@pytest.fixture
def launched(monkeypatch):
    """Every process that a launcher starts."""
    processes, popen = [], subprocess.Popen

    def sleep_instead(command, **how):
        processes.append(popen(python("-S", "-c", "import time; time.sleep(60)"), **how))
        return processes[-1]

    monkeypatch.setattr(launcher.subprocess, "Popen", sleep_instead)
    yield processes
    for process in processes:
        if process.poll() is None:
            process.kill()


def test_a_supervisor_keeps_one_worker_and_ends_it_when_the_driver_is_lost(listen, supervise, launched):
    listener, heard = listen()
    supervising = supervise(listener)
    theirs, _ = heard.get(timeout=30)
    theirs.send(Launch("first"))
    theirs.send(Launch("second"))
    wait_until(lambda: len(launched) == 2 and is_gone(launched[0].pid), 10)
    theirs.send(Kill())
    wait_until(lambda: is_gone(launched[1].pid), 10)
    theirs.send(Launch("third"))
    wait_until(lambda: len(launched) == 3, 10)
    theirs.close()
    assert heard.get(timeout=30)[1] is None
    assert heard.get(timeout=30)[1] == Join(None, os.getpid())  # It has come back.
    assert is_gone(launched[2].pid)
    listener.close()
    with pytest.raises(EngineError, match=r"No driver answered .* within 0.5 s"):
        supervising.result(30)


def test_the_launcher_says_why_a_worker_is_not_there(launched, monkeypatch):
    with closing(launcher.Launcher("127.0.0.1", 1, KEY, "model")) as ours:
        ours.launch("ticket")
        assert ours.exit_cause() is None
        launched[0].kill()
        assert ("exited with status" if sys.platform == "win32" else "signal 9") in wait_until(ours.exit_cause, 10)
        monkeypatch.setattr(launcher.subprocess, "Popen", lambda *_, **__: Path("no such program").stat())
        ours.launch("ticket")
        assert "could not be started" in ours.exit_cause()


def test_a_worker_finds_our_modules_and_is_not_held_to_torchruns_one_thread(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert launcher.Launcher("127.0.0.1", 1, KEY, "model")._environment["OMP_NUM_THREADS"] == "1"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    environment = launcher.Launcher("127.0.0.1", 1, KEY, "model")._environment
    assert environment["PYTHONPATH"].startswith(str(tmp_path)) and "OMP_NUM_THREADS" not in environment


@posix_only("getpgid")
def test_a_worker_has_its_own_process_group_and_so_gets_no_ctrl_c(launched):
    with closing(launcher.Launcher("127.0.0.1", 1, KEY, "model")) as ours:
        ours.launch("ticket")
        assert os.getpgid(launched[0].pid) == launched[0].pid


# ---- A worker's threads. It has no model here, and its exits and pauses are only noted.


@pytest.fixture
def worker(links, monkeypatch):
    """A worker, the driver's end of its link, and the queue of what it does."""
    done = SimpleQueue()
    monkeypatch.setattr(worker_process, "os", SimpleNamespace(_exit=lambda status: done.put(f"exit {status}")))
    monkeypatch.setattr(worker_process, "time", SimpleNamespace(sleep=lambda seconds: done.put("pause")))
    ours = worker_process.WorkerProcess(links[0], None)
    ours._beat = lambda: None
    yield ours, links[1], done
    links[1].close()
    while done.get(timeout=10) != "exit 0":  # It ends with its driver.
        pass


def test_a_busy_worker_hears_a_cancellation_and_reports_an_order_that_fails(worker):
    ours, driver, done = worker
    ours.transfers, ours._serve = SimpleNamespace(obey=lambda order: done.put(1 / order.id)), lambda: None
    ours.run()
    driver.send(CancelTransfer(1))
    assert done.get(timeout=10) == 1
    driver.send(CancelTransfer(0))
    assert driver.receive() == Failure("ZeroDivisionError: division by zero", False)
    assert [done.get(timeout=10) for _ in range(2)] == ["pause", "exit 1"]
    threading.Thread(target=ours._listen).start()


@pytest.mark.parametrize("was_waiting", [False, True])
def test_a_worker_that_fails_while_it_waits_for_a_peer_lets_that_peer_report_first(worker, was_waiting):
    ours, driver, done = worker
    ours.heartbeat.waiting, ours._serve = was_waiting, lambda: 1 / 0
    ours.run()
    assert "ZeroDivisionError" in driver.receive().cause
    assert [done.get() for _ in range(done.qsize())] == ["pause"] * (1 + was_waiting) + ["exit 1"]
