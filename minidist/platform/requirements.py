"""On a system where minidist cannot work, running or importing this file ends the program with the reason.

make, pip and the package all begin here, before any dependency is there. So any Python 3 must be able to run it.
"""

import importlib.util
import platform
import sys
import sysconfig


def refusal() -> str:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        return (
            f"minidist needs Python 3.11 or later, and this is {platform.python_version()}, "
            "so install a newer one from python.org or with your package manager, and run it with that."
        )
    if importlib.util.find_spec("torch"):  # Somebody has built one, whatever the system.
        return ""
    if platform.system() == "Darwin" and platform.machine() == "x86_64":
        return "minidist needs torch, which has no wheel for an Intel Mac, so use Apple silicon with an arm64 Python."
    if sysconfig.get_platform() == "win-arm64":
        return "minidist needs torch, which has no ordinary wheel for Windows on ARM, so use Linux under WSL."
    if sys.maxsize < 2**32:
        return "minidist needs torch, which has no wheel for a 32-bit Python, so install a 64-bit one."
    return ""


if refusal():
    sys.exit(refusal())
