"""Workers that die, stop, hang, dawdle or never come back."""

import os
import shutil
import subprocess
import time

import psutil
import pytest
from safetensors.torch import load_file, save_file

from benchmarks.chaos import FLAKY, flaky_transfers, run_chaos
from minidist import EngineError, SamplingParams
from tests.processes import is_gone, python, started, wait_until
from tests.tiny import assert_idle, assert_matches, greedy, make_model, prompts, seeded, tokens

pytestmark = pytest.mark.processes


@pytest.fixture
def faults(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", str(tmp_path))
    return tmp_path


@pytest.fixture
def faulty(start, faults):
    return lambda **layout: start(plugins=["tests.faults"], step_timeout=2, **layout)


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_dead_stopped_or_stuck_rank_is_named_and_the_stream_goes_on(faulty, faults, llm, caplog, layout):
    harms = [
        (1, lambda pid: psutil.Process(pid).kill()),
        (0, lambda pid: psutil.Process(pid).suspend()),
        (1, lambda pid: (faults / f"stuck-{pid}").touch()),
    ]
    (expected,) = tokens(llm.generate("hello", seeded(400)))
    with faulty(**{layout: 2}) as many:
        for count, (rank, harm) in enumerate(harms, 1):
            stream, pid = many.stream("hello", seeded(400)), many.stats().workers[rank].pid
            first, began = next(stream), time.time()
            caplog.clear()
            harm(pid)
            assert first.token_ids + [token for delta in stream for token in delta.token_ids] == expected
            (record,) = (record for record in caplog.records if record.levelname == "ERROR")
            assert f"rank {rank} of replica 0" in record.message and f"pid {pid}" in record.message
            assert record.created - began < 2 + 2  # The promised deadline: step_timeout and two seconds.
            assert many.stats().restarts == count and is_gone(pid)
        assert_idle(many.stats())


def test_neither_a_slow_start_nor_a_slow_step_nor_idling_is_a_failure(faulty, faults, model, caplog):
    (faults / "one-slow-start").touch()
    with faulty(tensor_parallel_size=2) as llm:
        assert "Waiting for rank" in caplog.text
        (faults / "slow").touch()  # Three layers of a second each, against a timeout of two.
        results = llm.generate("a", greedy(1))
        (faults / "slow").unlink()
        time.sleep(5)
        assert_matches(model, results + llm.generate("b", greedy()))
        assert llm.stats().restarts == 0


def test_a_failed_kv_transfer_gives_nobody_anothers_kv_and_the_next_one_works(faulty, faults, model):
    with faulty(prefill="tp=1", decode="pp=2") as llm:
        for seed, fault in enumerate(["drop-one-send", "drop-one-receive"]):
            batch, before = prompts(40, 40, seed=seed), llm.stats()  # Of one size, so that gloo would take either.
            (faults / fault).touch()
            assert_matches(model, llm.generate(batch, greedy()))
            assert llm.stats().recomputes > before.recomputes and not (faults / fault).exists()

            before = llm.stats()
            assert_matches(model, llm.generate(batch, greedy()))  # From the decode replica's cache, in part.
            assert llm.stats().migrations == before.migrations + 2
        assert not llm.stats().restarts
        assert_idle(llm.stats())


@pytest.mark.timeout(120)
@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_nobody_waits_for_a_worker_that_dies_while_its_channel_reconnects(start, faults, model, side):
    """Its peer waits for it for the whole `step_timeout`, which here is longer than the test may take."""
    with start(plugins=["tests.faults"], step_timeout=3600, prefill="tp=1", decode="tp=1") as llm:
        (faults / "drop-one-send").touch()  # This breaks the channel, so the next transfer makes a new one.
        assert_matches(model, llm.generate(prompts(40), greedy()))
        (faults / f"die-connecting-{llm.stats().workers[side].pid}").touch()
        assert_matches(model, llm.generate(prompts(40, 40, seed=1), greedy()))
        before = llm.stats()
        assert_matches(model, llm.generate(prompts(40, seed=2), greedy()))
        assert (before.restarts, llm.stats().migrations) == (1, before.migrations + 1)
        assert_idle(llm.stats())


def test_a_request_that_keeps_killing_workers_fails_alone(faulty, model):
    with faulty(worker_processes=True) as llm:
        params = [greedy(), SamplingParams(logits_processors={"crash": None}), greedy()]
        first, poison, last = llm.generate(["a", "b", "c"], params)
        assert poison.outputs[0].finish_reason == "error" and "3 times in a row" in poison.outputs[0].error
        assert_matches(model, [first, last])
        assert_idle(llm.stats())


def test_a_restart_on_other_weights_is_refused_and_every_caller_gets_the_cause(faulty, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with faulty(folder=folder, worker_processes=True) as llm:
        weights = load_file(folder / "model.safetensors")
        weights["model.layers.1.mlp.up_proj.weight"][7, 7] += 1e-3
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        psutil.Process(llm.stats().workers[0].pid).kill()
        for call in (lambda: list(llm.stream("a")), lambda: llm.generate("a")):
            with pytest.raises(EngineError, match=r"3 times.*rank 0 of replica 0.*other weights than the engine"):
                call()
        assert llm.health() == "ended"


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [("broken", EngineError, "no kernel for this dtype"), ("refuse-to-start", ValueError, "tests.faults.*on fire")],
)
def test_what_can_never_work_stops_start_up(faulty, faults, fault, error, cause):
    (faults / fault).touch()
    with pytest.raises(error, match=f"could not start: rank . of replica 0.*{cause}"):
        faulty(pipeline_parallel_size=2)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="It looks for what is left in Linux's /dev/shm.")
def test_no_worker_outlives_a_killed_driver_not_even_a_stopped_one(model):
    script = (
        f"import time, minidist; llm = minidist.LLM({model!r}, tensor_parallel_size=2)\n"
        "print(*(worker.pid for worker in llm.stats().workers), flush=True); time.sleep(100)"
    )
    shared_memory = set(os.listdir("/dev/shm"))
    with started(python("-c", script), stdout=subprocess.PIPE) as driver:
        pids = [int(pid) for pid in driver.stdout.readline().split()]
        assert len(pids) == 2
        psutil.Process(pids[0]).suspend()
        time.sleep(0.2)
        driver.kill()
        wait_until(lambda: all(map(is_gone, pids)), timeout=10)
    left = set(os.listdir("/dev/shm")) - shared_memory
    assert all(name.startswith("sem.mp-") for name in left)  # Those are multiprocessing's, of the tests beside this.


def test_chaos_loses_repeats_and_changes_nothing(start):
    batch = prompts(*range(5, 125, 2))
    params = [seeded(60, seed=seed) for seed in range(len(batch))]
    weights, calm = [make_model(seed=seed).state_dict() for seed in (0, 1)], []
    with start() as llm:
        for each in weights:
            llm.update_weights(each)
            calm.append(tokens(llm.generate(batch, params)))
    layout = {"prefill": "dp=2", "decode": "tp=2", "num_device_blocks": 24, "num_cpu_blocks": 8}
    with flaky_transfers() as switch, start(step_timeout=2, plugins=[FLAKY], **layout) as many:
        switch.write_text("0.1")
        chaos = run_chaos(many, batch, params, weights, num_faults=4, seed=1)
        assert chaos.faults >= 2 and chaos.updates and many.stats().restarts >= 4
        assert_idle(many.stats())
    assert chaos.streams == [calm[which][index] for index, which in enumerate(chaos.weights)]
