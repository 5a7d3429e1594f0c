"""What an HTTP server must do differently on each system."""

import contextlib
import signal
import socket
import sys

import psutil

# Windows cannot deliver SIGTERM. There, a program stops another with Ctrl-Break.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
RESERVED_FILES = 64  # For restarting workers, on top of twice what is open at the start.
WINDOWS_SELECT_LIMIT = 512


def listening_socket(family: socket.AddressFamily, stalled_seconds: int) -> socket.socket:
    """An unbound socket that can take a port just after its last server left, but never while one is there."""
    listener = socket.socket(family)
    if sys.platform != "win32":  # Windows does so unasked, and would take this as leave to share a port that is in use.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stalled_seconds * 1000)
    return listener


def room_for_sockets(wanted: int) -> int:
    """How many more sockets and files the server may open. It first raises the limit towards `wanted`, if it can."""
    if sys.platform == "win32":  # It has no poll(), and select() takes only so many.
        return WINDOWS_SELECT_LIMIT - 16
    import resource

    reserved = 2 * psutil.Process().num_fds() + RESERVED_FILES
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (reserved + wanted if n == resource.RLIM_INFINITY else n for n in limits)
    if soft < (raised := min(reserved + wanted, hard)):
        with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, limits[1]))
            soft = raised
    return soft - reserved
