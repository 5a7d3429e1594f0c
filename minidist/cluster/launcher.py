"""Starts and ends one worker process. The driver uses it on its own host, and a supervisor on any other."""

import contextlib
import os
import signal
import subprocess
import sys

from minidist.cluster.link import KEY_VARIABLE
from minidist.platform import OWN_PROCESS_GROUP


class Launcher:
    def __init__(self, host: str, port: int, key: str, model: str) -> None:
        self._command = [sys.executable, "-P", "-m", "minidist.cluster.worker_process", host, str(port), model]
        # The child must find the same modules as we do, plugins included.
        self._environment = os.environ | {
            KEY_VARIABLE: key,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
            del self._environment["OMP_NUM_THREADS"]  # torchrun's default. Ranks share out the cores by themselves.
        self._process: subprocess.Popen[bytes] | None = None
        self._killed: list[subprocess.Popen[bytes]] = []  # Until they are seen to have gone.
        self._failure: OSError | None = None

    def kill(self) -> None:
        """End the present worker, even a stopped one, without waiting for it."""
        if self._process:
            self._process.kill()
            self._killed.append(self._process)
        self._process = self._failure = None

    def launch(self, ticket: str) -> None:
        self.kill()
        try:
            # In a process group of its own it gets no Ctrl-C, and gets a SIGHUP if it is stopped when we die.
            self._process = subprocess.Popen(
                [*self._command, ticket], env=self._environment, stdin=subprocess.DEVNULL, stdout=2, **OWN_PROCESS_GROUP
            )
        except OSError as error:
            self._failure = error

    def exit_cause(self) -> str | None:
        self._killed = [process for process in self._killed if process.poll() is None]
        if self._failure:
            return f"could not be started: {self._failure}"
        code = self._process.poll() if self._process else None
        if code is None:
            return None
        return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def close(self) -> None:
        self.kill()
        for process in self._killed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
