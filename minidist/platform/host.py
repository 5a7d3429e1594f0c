"""The host's memory and CPUs: how much of them this process may use, and how malloc and OpenMP should behave.

A container's limits are in cgroups, which nest: a process is held to those of its own group and of every group above.
Versions 1 and 2 name their files differently, and a machine may mount both.
"""

import contextlib
import ctypes
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from minidist.platform import tuned

MEMBERSHIP, MOUNTS = Path("/proc/self/cgroup"), Path("/proc/self/mountinfo")

# The limit's file, the usage's file, and the prefix in `memory.stat` of the counts that include the groups below.
MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # Past this one a process is not killed, but slowed to a crawl.
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def host_memory() -> tuple[int, int]:
    """Available and total bytes."""
    machine = psutil.virtual_memory()
    available, total = machine.available, machine.total
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            for limit in _numbers(group / limit_file):
                in_use = sum(_numbers(group / usage_file)) - _page_cache(group, prefix)
                available = min(available, limit - max(in_use, 0))
                total = min(total, limit)
    return max(available, 0), total


def cpu_quota() -> int | None:
    """How many CPUs' worth of time the process gets, if that is limited. More threads than that are all throttled."""
    quotas = []
    for group in _groups("cpu"):
        numbers = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(numbers) == 2:  # With no limit there is only the period.
            quota, period = numbers
            quotas.append(max(1, math.floor(quota / period)))
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, as far up as they are mounted."""
    own: dict[str, PurePosixPath] = {}  # By controller. Version 2 has one group for them all, under the name "".
    for line in _lines(MEMBERSHIP):
        _, controllers, name = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(name))
    for line in _lines(MOUNTS):
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            path = own.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
            below = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, part) for part in (below, *below.parents))


def _page_cache(group: Path, prefix: str) -> int:
    """Files that were read, the checkpoint among them, count as used. The kernel drops them when it needs the room."""
    counts = dict(line.split() for line in _lines(group / "memory.stat"))
    return sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files. "max" and "-1", which mean no limit, are left out."""
    return [int(word) for file in files for line in _lines(file) for word in line.split() if word.isdecimal()]


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(encoding="utf-8", errors="surrogateescape").splitlines()
    except OSError:  # Not Linux, or a group without this controller.
        return []


# ---- The C allocator. A page's first touch is a fault, and in a virtual machine a dear one.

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


# ---- OpenMP's threads. Each Python thread that has run a torch op keeps a team of them.
#
# Once all teams together outnumber the cores, GNU OpenMP makes every one sleep between ops where it would have spun,
# and a decode step takes 1.7 times as long. So a thread that has no use for its team gives it up.

SOFT_PAUSE = 1


def take_threads(wanted: int | None, ranks_on_host: int) -> None:
    """Set the calling thread's number of torch's threads. By default that is its share of the cores."""
    import torch

    counted = torch.get_num_threads()
    threads = wanted or max(1, min(counted, cpu_quota() or counted) // ranks_on_host)
    if threads != counted:
        with keeping_default_threads():
            torch.set_num_threads(threads)


@contextlib.contextmanager
def keeping_default_threads() -> Iterator[None]:
    """`torch.set_num_threads` also sets the number for all later threads. A thread of our own reads and restores it."""
    import torch

    with ThreadPoolExecutor(1) as other:
        default = other.submit(torch.get_num_threads).result()
        try:
            yield
        finally:
            other.submit(torch.set_num_threads, default)


def release_team() -> None:
    """End the calling thread's team, if it has one. Its next torch op starts another."""
    if tuned():
        with contextlib.suppress(OSError, AttributeError):  # torch is not loaded, or has another OpenMP.
            _pause()(SOFT_PAUSE)


@cache
def _pause() -> Callable[[int], int]:
    return ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
