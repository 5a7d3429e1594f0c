"""Workers that are forked from one process which has imported torch, so that each starts at once and not in 3 s.

They are real processes, and run the same `main`. Servers and scripts that a test starts launch theirs as in service.
"""

import multiprocessing
import os
import subprocess
import sys
from types import SimpleNamespace

from minidist.cluster import launcher, worker_process

PRELOADED = ["minidist.worker.startup", "minidist.parallel.transfer", worker_process.__name__]


def run_worker(arguments, environment, folder):
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [worker_process.__file__, *arguments]
    worker_process.main(*arguments)


class ForkedWorker:
    """As much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, command, env, **how):
        arguments = command[command.index(worker_process.__name__) + 1 :]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._process = context.Process(target=run_worker, args=(arguments, env, os.getcwd()))
        self._process.start()
        self.kill, self.wait = self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode


def install():
    if sys.platform == "linux":  # Windows cannot fork, and macOS's libraries do not survive it.
        launcher.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedWorker})
