"""A worker's connection to the driver. Both sides prove their version and the key before anything is unpickled."""

import contextlib
import os
import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing import AuthenticationError, connection
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.version import VERSION

KEY_VARIABLE = "MINIDIST_CLUSTER_KEY"
HANDSHAKE_TIMEOUT = 10.0


def cluster_key() -> str:
    key = os.environ.get(KEY_VARIABLE)
    if not key:
        raise InvalidArgument(f"Joining across hosts needs a shared secret. Set {KEY_VARIABLE} alike on every host.")
    return key


class Link:
    def __init__(self, sock: socket.socket, key: str, accepted: bool) -> None:
        """Raises `AuthenticationError` for another version or key, and `OSError` or `EOFError` if the link breaks."""
        self._socket = sock
        self._connection = connection.Connection(os.dup(sock.fileno()))
        self._sending = threading.Lock()
        self._backlog: deque[bytes] = deque()
        try:
            sock.setblocking(True)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.own_host: str = sock.getsockname()[0]
            self.peer_host: str = sock.getpeername()[0]
            self._set_timeout(socket.SO_RCVTIMEO, HANDSHAKE_TIMEOUT)
            # Another version's messages could not even be unpickled, so the version is proved first, as if a key.
            self._prove(
                VERSION, accepted, f"The other side does not run minidist {VERSION}. Install one version on all."
            )
            self._prove(
                key, accepted, f"The other side has another cluster key. Set {KEY_VARIABLE} alike on all hosts."
            )
            self._set_timeout(socket.SO_RCVTIMEO, 0)
        except BaseException:
            self._release()
            raise

    def _prove(self, secret: str, accepted: bool, refusal: str) -> None:
        steps = [connection.deliver_challenge, connection.answer_challenge]
        try:
            for step in steps if accepted else reversed(steps):
                step(self._connection, secret.encode())
        except (AuthenticationError, AssertionError):
            raise AuthenticationError(refusal) from None

    def give_up_after(self, seconds: float) -> None:
        """Break the link once the other host has not answered for this long, be the link busy or idle."""
        self._set_timeout(socket.SO_SNDTIMEO, seconds)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 1), ("TCP_KEEPINTVL", 1), ("TCP_USER_TIMEOUT", min(seconds, 1e6) * 1000)):
            if hasattr(socket, name):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), int(value))

    def send(self, message: Any) -> None:
        """Never waits: what a slow or stopped peer has no room for is sent later, by a thread.

        Nor does it raise. A failure closes the link, and so reaches whoever receives from it.
        """
        data = pickle.dumps(message)
        data = struct.pack("!iQ", -1, len(data)) + data  # As `Connection.recv` expects a message of any size.
        with self._sending:
            try:
                if not self._backlog:
                    with contextlib.suppress(BlockingIOError):
                        data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                if data:
                    self._backlog.append(data)
                    if len(self._backlog) == 1:
                        threading.Thread(target=self._send_backlog, daemon=True).start()
            except (OSError, RuntimeError):
                self.close()

    def _send_backlog(self) -> None:
        while True:
            try:
                self._socket.sendall(self._backlog[0])
            except OSError:
                self.close()
            with self._sending:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def receive(self) -> Any:
        """The next message, or None once the link has ended."""
        try:
            return self._connection.recv()
        except (OSError, EOFError):
            self._release()
            return None

    def forward(self, deliver: Callable[[Any], None]) -> None:
        """Hand over every message, and None at the end."""
        while (message := self.receive()) is not None:
            deliver(message)
        deliver(None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _release(self) -> None:
        self.close()
        with self._sending:
            self._connection.close()
            self._socket.close()

    def _set_timeout(self, which: int, seconds: float) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, which, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))
