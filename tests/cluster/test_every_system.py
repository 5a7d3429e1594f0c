"""Worker processes, by calls that every system has. `make test-windows` and `make test-arm` run these too."""

import re
import subprocess
import sys

import psutil
import pytest

from tests.processes import is_gone, python, started, wait_until
from tests.tiny import assert_idle, assert_matches, greedy, prompts

pytestmark = pytest.mark.processes
LAYOUTS = {"tp": {"tensor_parallel_size": 2}, "split": {"prefill": "tp=1", "decode": "tp=1"}}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_answers_are_right_whichever_worker_is_killed_and_closing_leaves_none(start, model, layout):
    with start(step_timeout=600, **layout) as llm:  # An emulator is slow to start a Python.
        assert_matches(model, llm.generate(prompts(5, 70), greedy()))
        pids = []
        for victim in (0, 1):
            pids += [worker.pid for worker in llm.stats().workers]
            psutil.Process(llm.stats().workers[victim].pid).kill()
            assert_matches(model, llm.generate(prompts(40, 60, seed=victim), greedy(20)))
            assert llm.stats().restarts == victim + 1
        assert_idle(llm.stats())
        pids += [worker.pid for worker in llm.stats().workers]
    assert all(map(is_gone, pids))


# It presses Ctrl-C in its own console, and then leaves without closing the engine, or waits to be killed.
DRIVER = """
import os, signal, sys, threading, minidist

signal.signal(signal.SIGINT, signal.default_int_handler)
llm = minidist.LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, step_timeout=600)
print(*(worker.pid for worker in llm.stats().workers), flush=True)
try:
    threading.Timer(0.1, os.kill, [0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT)]).start()
    while True:
        llm.generate("a", use_tqdm=False)
except KeyboardInterrupt:
    print(llm.generate("a", use_tqdm=False)[0].finished, llm.stats().restarts, flush=True)
    sys.stdin.read()
"""
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {"start_new_session": True}


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_workers_start_with_no_warning_get_no_ctrl_c_and_end_with_their_driver(model, end):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with started(python("-c", DRIVER, model), **pipes, **OWN_CONSOLE) as driver:
        pids = [int(pid) for pid in driver.stdout.readline().split()]
        assert (len(pids), driver.stdout.readline()) == (2, "True 0\n")
        if end == "kill":
            driver.kill()
        else:
            driver.stdin.close()
            assert driver.wait(120) == 0
        wait_until(lambda: all(map(is_gone, pids)))
        assert [line for line in driver.stderr if re.search(r"(?i)warning|error|\[W\d", line)] == []
