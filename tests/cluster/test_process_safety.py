"""What a program's surroundings do to it: forks, signals, and closed or full pipes."""

import logging
import os
import pickle
import signal
import subprocess
import threading
from array import array

import pytest

from minidist import SamplingParams
from minidist.cluster.wire import PlanEncoder
from minidist.common.plans import Chunk, Sampling, StepPlan
from tests.processes import posix_only, python, started
from tests.tiny import greedy, tokens

SCRIPT = """
import os, signal, sys, minidist

def answer():
    return llm.generate("a", minidist.SamplingParams(temperature=0))[0].outputs[0].token_ids

llm = minidist.LLM(sys.argv[1], worker_processes=True)
before = answer()
if (child := os.fork()) == 0:
    for call in (answer, llm.stats, lambda: llm.stream("a")):
        try:
            call()
        except minidist.EngineError as error:
            print(error)
    sys.exit(3)  # As gunicorn's workers leave: with every finalizer run.
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(answer() == before, llm.stats().restarts, flush=True)

input()  # The reader of standard error has left.
os.kill(llm.stats().workers[0].pid, signal.SIGKILL)
print(answer() == before, llm.stats().restarts, flush=True)
"""


@posix_only("fork")
@pytest.mark.processes
def test_a_fork_is_refused_at_once_and_neither_it_nor_a_closed_standard_error_harms_the_engine(model):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with started(python("-u", "-c", SCRIPT, model), **pipes) as script:
        *refusals, status, parent = (script.stdout.readline() for _ in range(5))
        assert all("Make the LLM after the fork" in refusal for refusal in refusals)
        assert (status, parent) == ("3\n", "True 0\n")
        script.stderr.close()
        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "True 1\n"


@posix_only("SIGTERM that a process could ignore")
@pytest.mark.processes
def test_neither_a_log_handler_that_blocks_nor_sigterm_to_a_worker_stops_a_request(start, llm):
    release = threading.Event()
    blocked = logging.Handler(logging.ERROR)
    blocked.emit = lambda record: release.wait()
    expected = tokens(llm.generate("a", greedy()))
    with start(worker_processes=True) as other:
        os.kill(other.stats().workers[0].pid, signal.SIGTERM)
        assert tokens(other.generate("a", greedy())) == expected and not other.stats().restarts
        logging.getLogger("minidist").addHandler(blocked)
        try:
            os.kill(other.stats().workers[0].pid, signal.SIGKILL)
            assert tokens(other.generate("a", greedy())) == expected and other.stats().restarts == 1
        finally:
            release.set()
            logging.getLogger("minidist").removeHandler(blocked)


def test_a_steps_message_does_not_grow_with_the_history():
    def second_message(length):
        encoder, params = PlanEncoder(1), SamplingParams(repetition_penalty=1.1, stop=["x" * 1000])
        sampling = Sampling(params, 0, prompt_ids=array("i", range(length)), output_ids=array("i", range(length)))
        chunk = Chunk([1], 2 * length, [list(range(length // 8))], sampling)
        encoder.encode(StepPlan([], [chunk]))
        sampling.output_ids.append(1)
        return len(pickle.dumps(encoder.encode(StepPlan([], [chunk]))))

    assert second_message(4000) == second_message(40_000) - 2 < 500  # Two bytes more to write the position.
