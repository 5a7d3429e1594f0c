"""A plugin through which a request can end or interrupt a server that runs the engine in its own process."""

import signal
import time
from pathlib import Path

from minidist import register_logits_processor


class DeviceLost(BaseException):
    """Not an Exception, which would fail only the request."""


def fatal(*_):
    raise DeviceLost("the device is lost")


def ctrl_c(logits, prompt, output, file):
    """Presses it whenever the file appears. As on Windows, the signal comes to another thread than the main one."""
    time.sleep(0.05)
    if Path(file).exists():
        Path(file).unlink()
        signal.raise_signal(signal.SIGINT)


register_logits_processor("ctrl_c", ctrl_c)
register_logits_processor("fatal", fatal)
