"""Kills the worker in the middle of a stream, which pauses and goes on. Give STOP as the argument to freeze it."""

import sys

import psutil

from minidist import LLM, SamplingParams

harm, options = (psutil.Process.suspend, {"step_timeout": 3}) if "STOP" in sys.argv else (psutil.Process.kill, {})
with LLM(dtype="float32", worker_processes=True, **options) as llm:
    worker, answer = llm.stats().workers[0].pid, ""
    for delta in llm.stream("1, 2, 3, 4,", SamplingParams(max_tokens=12, temperature=0)):
        if not answer:
            harm(psutil.Process(worker))
        answer += delta.text
        print(repr(delta.text), flush=True)
    print(f"the whole answer: {answer!r}\nrestarts: {llm.stats().restarts}")
