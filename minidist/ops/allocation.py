"""The C allocator. A page's first touch is a fault, and in a virtual machine a dear one."""

import contextlib
import ctypes
import os

from minidist.ops import tuned

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def settle_allocator() -> None:
    """Call it after loading: glibc gives back the holes that loading left, and from now on keeps a step's buffers.

    By default it would return them after each step, and fault them in again in the next.
    """
    with contextlib.suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        if tuned() and not any(name.startswith("MALLOC_") for name in os.environ):
            for setting, mebibytes in ((M_MMAP_THRESHOLD, 32), (M_TOP_PAD, 64), (M_TRIM_THRESHOLD, 256)):
                libc.mallopt(setting, mebibytes * 2**20)
