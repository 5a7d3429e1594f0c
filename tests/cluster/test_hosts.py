"""A driver that listens, and workers that join it: on loopback, and from network namespaces."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from minidist import EngineError
from tests.processes import free_port, python, started, wait_until
from tests.tiny import assert_matches, greedy, prompts, save_model, tokens

pytestmark = pytest.mark.processes
DP_TP = ["--data-parallel-size", 2, "--tensor-parallel-size", 2]
SPLIT = ["--prefill", "tp=2", "--decode", "pp=2"]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MINIDIST_CLUSTER_KEY", "a secret")


class Loopback:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def on(self, host):
        return []


class Namespaces:
    """Host 0, the driver's, has the bridge. Hosts 1 and 2 are plugged into it."""

    address = "10.77.0.1:7000"

    def __init__(self, cleanup):
        self.names = [f"minidist-{os.getpid()}-{host}" for host in range(3)]
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name])
        self.ip(0, "link set lo up", "link add hub type bridge", "addr add 10.77.0.1/24 dev hub", "link set hub up")
        for host in (1, 2):
            self.ip(
                0,
                f"link add port{host} type veth peer name eth0 netns {self.names[host]}",
                f"link set port{host} master hub up",
            )
            self.ip(host, "link set lo up", f"addr add 10.77.0.{host + 1}/24 dev eth0", "link set eth0 up")

    def ip(self, host, *commands):
        for command in commands:
            subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True, capture_output=True)

    def on(self, host):
        return ["ip", "netns", "exec", self.names[host]]


@pytest.fixture
def network(request):
    with ExitStack() as cleanup:
        try:
            made = Loopback() if request.param == "loopback" else Namespaces(cleanup)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"Network namespaces cannot be made here (they need root and iproute2): {error}")
        yield made


@pytest.fixture
def launch(network, model, tmp_path):
    """Starts a driver on these prompts, and two hosts of two workers each under torchrun."""
    with ExitStack() as stack:

        def launch(batch, max_tokens, *flags):
            (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in batch))
            files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
            sampling = [
                "--max-tokens",
                max_tokens,
                "--temperature",
                0,
                "--ignore-eos",
                "--dtype",
                "float32",
                "--device",
                "cpu",
            ]
            run = python("run_offline.py", "--model", model, "--listen", network.address, *files, *sampling, *flags)
            log = stack.enter_context((tmp_path / "log").open("w"))
            processes = [stack.enter_context(started(network.on(0) + run, stderr=log))]
            for host in (1, 2):
                torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
                join = ["-m", "minidist.worker", "--join", network.address, "--rejoin-timeout", 5]
                processes.append(stack.enter_context(started(network.on(host) + python(*torchrun, *join))))
            return processes

        yield launch


def answers(folder):
    return [json.loads(line)["token_ids"] for line in (folder / "out.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("network", ["loopback", "namespaces"], indirect=True)
@pytest.mark.parametrize(
    ("layout", "batch"), [(DP_TP, prompts(30)), (SPLIT, prompts(5, 70, 130))], ids=["one idle replica", "split"]
)
def test_two_hosts_serve_a_driver_and_every_process_exits_0(launch, llm, tmp_path, layout, batch):
    assert [process.wait(120) for process in launch(batch, 8, *layout)] == [0, 0, 0]
    assert answers(tmp_path) == tokens(llm.generate(batch, greedy()))


@pytest.mark.parametrize("network", ["namespaces"], indirect=True)
@pytest.mark.parametrize("layout", [DP_TP, SPLIT], ids=["recovers", "fails clearly"])
def test_a_cut_link_ends_in_recovery_or_a_clear_error(network, launch, llm, tmp_path, layout):
    batch, output = prompts(*[20] * 24), tmp_path / "out.jsonl"
    driver, *hosts = launch(batch, 100, *layout, "--step-timeout", 3, "--max-num-seqs", 2)
    wait_until(lambda: output.exists() and output.stat().st_size, 120)
    network.ip(0, "link set port2 down")
    status, log = driver.wait(120), (tmp_path / "log").read_text()
    assert "host 10.77.0.3" in log and "Traceback" not in log
    if layout is DP_TP:
        assert status == 0 and answers(tmp_path) == tokens(llm.generate(batch, greedy(100)))
    else:
        assert status == 1 and "no worker has joined in its place" in log
    assert hosts[0].wait(60) == 0 and hosts[1].wait(60) != 0


def test_only_fit_workers_join_and_a_spare_does_no_harm(start, model):
    port = free_port()
    join = python("-m", "minidist.worker", "--join", f"127.0.0.1:{port}")
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        starting = thread.submit(start, listen=f"127.0.0.1:{port}", join_timeout=60)
        for key, status, reason in ("a guess", 1, "another cluster key"), ("", 2, "needs a shared secret"):
            environment = os.environ | {"MINIDIST_CLUSTER_KEY": key}
            refused = subprocess.run(join, env=environment, capture_output=True, encoding="utf-8", timeout=60)
            assert refused.returncode == status and reason in refused.stderr and "Traceback" not in refused.stderr

        workers = [stack.enter_context(started(join)) for _ in range(2)]
        with starting.result() as llm:
            assert_matches(model, llm.generate("a", greedy()))
            os.kill(llm.stats().workers[0].pid, 9)  # Its supervisor starts it again.
            assert_matches(model, llm.generate("b", greedy(100)))
            assert llm.stats().restarts == 1
        assert [worker.wait(10) for worker in workers] == [0, 0]


def test_a_host_that_is_lost_while_idle_gets_its_time_to_return_once_a_request_waits(start, model):
    address = f"127.0.0.1:{free_port()}"
    join = python("-m", "minidist.worker", "--join", address)
    with started(join) as first, start(listen=address, step_timeout=3) as llm:
        first.kill()
        wait_until(lambda: llm.health() == "restarting")
        time.sleep(3.5)
        stream = llm.stream("a", greedy())
        time.sleep(0.5)
        assert llm.health() == "restarting"
        with started(join):
            assert len([token for delta in stream for token in delta.token_ids]) == 8


def test_an_update_that_a_lost_host_holds_up_fails_and_the_old_weights_stay(start, model, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    join = python("-m", "minidist.worker", "--join", address)
    with started(join) as lost, started(join), start(listen=address, data_parallel_size=2, step_timeout=3) as llm:
        lost.kill()
        wait_until(lambda: llm.stats().restarts)
        with pytest.raises(ValueError, match="no worker has joined in its place"):
            llm.update_weights(save_model(tmp_path / "newer", seed=1))
        assert_matches(model, llm.generate("a", greedy()))


def test_waiting_for_workers_has_a_deadline(start):
    with pytest.raises(EngineError, match="2 more of 2 workers to join"):
        start(listen=f"127.0.0.1:{free_port()}", tensor_parallel_size=2, join_timeout=0.5)
