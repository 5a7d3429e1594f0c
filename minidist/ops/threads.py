"""OpenMP's threads. Each Python thread that has run a torch op keeps a team of them.

Once all teams together outnumber the cores, GNU OpenMP makes every one sleep between ops where it would have spun,
and a decode step takes 1.7 times as long. So a thread that has no use for its team gives it up.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable
from functools import cache

from minidist.ops import tuned

SOFT_PAUSE = 1


def release_team() -> None:
    """End the calling thread's team, if it has one. Its next torch op starts another."""
    if tuned():
        with contextlib.suppress(OSError, AttributeError):  # torch is not loaded, or has another OpenMP.
            _pause()(SOFT_PAUSE)


@cache
def _pause() -> Callable[[int], int]:
    return ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
