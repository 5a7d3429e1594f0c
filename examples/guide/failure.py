"""Kills the worker in the middle of a stream, which pauses and goes on. Give STOP as the argument to freeze it."""

import os
import signal
import sys

from minidist import LLM, SamplingParams

harm = signal.SIGSTOP if "STOP" in sys.argv else signal.SIGKILL
with LLM(worker_processes=True, step_timeout=3) as llm:
    for number, delta in enumerate(llm.stream("1, 2, 3, 4,", SamplingParams(max_tokens=40, temperature=0))):
        print(delta.text, end="", flush=True)
        if number == 5:
            os.kill(llm.stats().workers[0].pid, harm)
    print("\nrestarts:", llm.stats().restarts)
