"""Helpers for tests that start real processes."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]


def posix_only(needed):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {needed}.")


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def python(*arguments):
    return [sys.executable, *map(str, arguments)]


@contextmanager
def started(command, **how):
    """A process that is ended, with all that it started, when the block is left."""
    process = subprocess.Popen(command, cwd=ROOT, **{"encoding": "utf-8"} | how)
    try:
        yield process
    finally:
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            psutil.wait_procs(family, timeout=2)
            for member in family:
                if not is_gone(member.pid):
                    member.kill()
        process.wait()
