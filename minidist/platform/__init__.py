"""The machine around the engine: its devices, its limits, its threads and its logs."""

import os
import subprocess
import sys
from typing import Any

# Where Windows differs. torch's store there has no libuv, and warns of each IPv4 address that it connects to.
if sys.platform == "win32":
    LOOPBACK, HAS_LIBUV = "::1", False
    OWN_PROCESS_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    LOOPBACK, HAS_LIBUV = "127.0.0.1", True
    OWN_PROCESS_GROUP: dict[str, Any] = {"process_group": 0}


def tuned() -> bool:
    """False when MINIDIST_PLAIN_OPS=1 asks for the reference version of every op."""
    return os.environ.get("MINIDIST_PLAIN_OPS", "0") in ("", "0")
