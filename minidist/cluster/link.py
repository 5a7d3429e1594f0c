"""A worker's connection to the driver. Both sides prove their version and the key before anything is unpickled.

Systems differ in what wakes a thread that is blocked on a socket: on Windows, not even Ctrl-C does. So no call here
blocks for long, and one that has to wait tries again.
"""

import contextlib
import math
import os
import pickle
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from multiprocessing import AuthenticationError, connection
from types import SimpleNamespace
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.version import VERSION

KEY_VARIABLE = "MINIDIST_CLUSTER_KEY"
HANDSHAKE_TIMEOUT = 10.0
LONGEST_BLOCK = 0.5
KEEPALIVE_PROBES = 10
# Each message follows its length. The handshake's is that of `multiprocessing`, which every version can read.
LENGTH, HANDSHAKE_LENGTH = struct.Struct("!Q"), struct.Struct("!I")


def cluster_key() -> str:
    key = os.environ.get(KEY_VARIABLE)
    if not key:
        raise InvalidArgument(f"Joining across hosts needs a shared secret. Set {KEY_VARIABLE} alike on every host.")
    return key


class Link:
    def __init__(self, sock: socket.socket, key: str, accepted: bool) -> None:
        """Raises `AuthenticationError` for another version or key, and `OSError` or `EOFError` if the link breaks."""
        self._socket, self._impatient = sock, sock.dup()  # One connection. The second handle never waits at all.
        self._sending = threading.Lock()
        self._backlog: deque[memoryview] = deque()
        self._closed, self._patience = False, math.inf
        try:
            sock.settimeout(LONGEST_BLOCK)
            self._impatient.settimeout(0)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.own_host: str = sock.getsockname()[0]
            self.peer_host: str = sock.getpeername()[0]
            # Another version's messages could not even be unpickled, so the version is proved first, as if a key.
            self._prove(
                VERSION, accepted, f"The other side does not run minidist {VERSION}. Install one version on all."
            )
            self._prove(
                key, accepted, f"The other side has another cluster key. Set {KEY_VARIABLE} alike on all hosts."
            )
        except BaseException:
            self._release()
            raise

    def _prove(self, secret: str, accepted: bool, refusal: str) -> None:
        peer: Any = SimpleNamespace(
            send_bytes=lambda data: self._socket.sendall(HANDSHAKE_LENGTH.pack(len(data)) + data),
            recv_bytes=lambda most: bytes(self._read_message(HANDSHAKE_LENGTH, most, HANDSHAKE_TIMEOUT)),
        )
        steps = [connection.deliver_challenge, connection.answer_challenge]
        try:
            for step in steps if accepted else reversed(steps):
                step(peer, secret.encode())
        except (AuthenticationError, AssertionError):
            raise AuthenticationError(refusal) from None

    def give_up_after(self, seconds: float) -> None:
        """Break the link once the other host has not answered for about this long, be the link busy or idle."""
        self._patience = seconds = min(seconds, 1e5)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        settings = {
            "TCP_KEEPIDLE": 1,
            "TCP_KEEPALIVE": 1,  # macOS's name for the same.
            "TCP_KEEPINTVL": seconds / KEEPALIVE_PROBES,
            "TCP_KEEPCNT": KEEPALIVE_PROBES,
            "TCP_USER_TIMEOUT": seconds * 1000,
        }
        for name, value in settings.items():
            with contextlib.suppress(AttributeError, OSError):  # No system has them all.
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), math.ceil(value))

    def send(self, message: Any) -> None:
        """Never waits: what a slow or stopped peer has no room for is sent later, by a thread.

        Nor does it raise. A failure closes the link, and so reaches whoever receives from it.
        """
        pickled = pickle.dumps(message)
        data = memoryview(LENGTH.pack(len(pickled)) + pickled)
        with self._sending:
            try:
                if not self._backlog:
                    with contextlib.suppress(BlockingIOError):
                        data = data[self._impatient.send(data) :]
                if data:
                    self._backlog.append(data)
                    if len(self._backlog) == 1:
                        threading.Thread(target=self._send_backlog, daemon=True).start()
            except (OSError, RuntimeError):
                self.close()

    def _send_backlog(self) -> None:
        while True:
            try:
                self._move_all(self._socket.send, self._backlog[0], self._patience)
            except (OSError, EOFError):
                self.close()
            with self._sending:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def receive(self) -> Any:
        """The next message, or None once the link has ended."""
        try:
            return pickle.loads(self._read_message(LENGTH))
        except (OSError, EOFError):
            self._release()
            return None

    def forward(self, deliver: Callable[[Any], None]) -> None:
        """Hand over every message, and None at the end."""
        while (message := self.receive()) is not None:
            deliver(message)
        deliver(None)

    def _read_message(self, length: struct.Struct, most: float = math.inf, patience: float = math.inf) -> memoryview:
        (size,) = length.unpack(self._move_all(self._socket.recv_into, memoryview(bytearray(length.size)), patience))
        if size > most:
            raise OSError(f"A message has {size} bytes, where at most {most} were expected.")
        return self._move_all(self._socket.recv_into, memoryview(bytearray(size)), patience)

    def _move_all(self, move: Callable[[memoryview], int], data: memoryview, patience: float) -> memoryview:
        """Send or receive until `data` is done with, unless the link ends or nothing moves for `patience` seconds."""
        done, moved_at = 0, time.monotonic()
        while done < len(data):
            try:
                count = move(data[done:])
            except TimeoutError as error:  # With an errno it is the system's: the other host has stopped answering.
                if error.errno or self._closed or time.monotonic() > moved_at + patience:
                    raise
                continue
            if not count:
                raise EOFError("The other side closed the connection.")
            done, moved_at = done + count, time.monotonic()
        return data

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _release(self) -> None:
        self.close()
        with self._sending:
            self._impatient.close()
            self._socket.close()
