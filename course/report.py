"""Runs one stage's check, and turns whatever went wrong into words for the learner."""

import _thread
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from course.checks import CHECKS
from course.checks.expect import Wrong
from course.stages import STAGE_OF, Stage

CPU_SECONDS = 10.0  # A check needs well under one.


def problem(module: ModuleType, stage: Stage, path: Path) -> str | None:
    """What is wrong with this stage of the file, or None if it passes."""
    try:
        with time_limit():
            CHECKS[stage.number - 1](module)
    except Exception as error:
        return explain(error, path) + earlier_stage(error, stage, path)
    return None


@contextmanager
def time_limit() -> Iterator[None]:
    """Interrupts code that computes for too long. Time spent at a breakpoint does not count."""
    deadline, ended = time.process_time() + CPU_SECONDS, threading.Event()

    def watch() -> None:
        while not ended.wait(0.1):
            if time.process_time() > deadline:
                _thread.interrupt_main()
                return

    def interrupted(*_: object) -> None:
        if time.process_time() > deadline:
            raise TimeoutError(f"Still running after {CPU_SECONDS:g} seconds. Does a loop here never end?")
        raise KeyboardInterrupt

    previous, watcher = signal.signal(signal.SIGINT, interrupted), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGINT, previous)


def explain(error: Exception, path: Path) -> str:
    if isinstance(error, Wrong):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename == str(path)]
    if isinstance(error, NotImplementedError) and theirs and str(error).startswith("Stage "):
        name = str(error).partition(": ")[2]
        return f"{name} is not written yet. Replace the `raise` at {path}:{theirs[-1].lineno} with your code."
    what = "".join(traceback.format_exception_only(error)).rstrip()
    if theirs or isinstance(error, SyntaxError):
        return "".join(traceback.format_list(theirs[-4:])) + what
    return f"{what}\nThe check could not use what your code gave it. It was at:\n  {frames[-1].line}"


def earlier_stage(error: Exception, stage: Stage, path: Path) -> str:
    """A word on where to look, for a crash inside a function that an earlier stage has passed."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [code.co_qualname.partition(".<locals>")[0] for code in codes if code.co_filename == str(path)]
    written = [name for name in names if name in STAGE_OF]
    if isinstance(error, Wrong | NotImplementedError) or not written or STAGE_OF[written[-1]] >= stage.number:
        return ""
    return (
        f"\n{written[-1]} passed stage {STAGE_OF[written[-1]]}. So look first at what this stage's functions gave it, "
        "or left behind for it."
    )
