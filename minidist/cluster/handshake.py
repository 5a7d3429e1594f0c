"""How a worker or a host's supervisor joins the driver. Only those with its version, key and checkpoint get in."""

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from typing import Any, NamedTuple

from minidist.cluster.link import Link, cluster_key
from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions, parse_address
from minidist.model.loading.files import ModelFiles
from minidist.platform import HAS_LIBUV, LOOPBACK

log = logging.getLogger(__name__)


class Join(NamedTuple):
    ticket: str | None  # A worker shows the ticket that it was launched with. A supervisor has none.
    pid: int


class Welcome(NamedTuple):
    """Asks a supervisor for the fingerprint of its copy of the checkpoint."""

    model: str
    options: EngineOptions


class Launch(NamedTuple):
    """Start a worker in the slot, in place of any that it has."""

    ticket: str


class Kill(NamedTuple):
    """End the slot's worker."""


class Dismiss(NamedTuple):
    refusal: str | None = None


class Listener:
    """The driver's listening socket."""

    def __init__(self, model: str, files: ModelFiles, options: EngineOptions) -> None:
        self.host, port = parse_address("listen", options.listen) if options.listen else (LOOPBACK, 0)
        self.key = cluster_key() if options.listen else secrets.token_hex(32)
        name = os.path.abspath(files.folder) if os.path.isdir(os.path.expanduser(model)) else model
        self._welcome = Welcome(name, options)
        self._config, self._weights = files.fingerprint() if options.listen else ("", None)
        self._links: set[Link] = set()
        self._closed = False
        self._socket = self._listen(port)
        self.port: int = self._socket.getsockname()[1]
        self._store: Any = None

    def open(self, deliver: Callable[[Link, Any], None]) -> None:
        """`deliver` gets each admitted link's `Join`, then its messages, then None, on that link's own thread."""
        threading.Thread(target=self._accept, args=[deliver], name="minidist-listener", daemon=True).start()

    def open_store(self) -> int:
        """Start the store through which ranks find each other, and return its port."""
        from torch.distributed import TCPStore

        listener = self._listen(0)  # Left to itself, a TCPStore listens on every interface.
        port: int = listener.getsockname()[1]
        self._store = TCPStore(
            self.host,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=HAS_LIBUV,
        )
        return port

    def close(self) -> None:
        self._closed, self._store = True, None
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        for link in list(self._links):
            link.close()

    def _listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, port), family=family, backlog=1024)
        except OSError as error:
            message = f"Cannot listen on {self.host}:{port}: {error.strerror}. Choose another address or port."
            raise InvalidArgument(message, "listen") from None

    def _accept(self, deliver: Callable[[Link, Any], None]) -> None:
        while not self._closed:
            try:
                threading.Thread(target=self._attend, args=[*self._socket.accept(), deliver], daemon=True).start()
            except (OSError, RuntimeError):  # Closed, or out of files or threads for the moment.
                time.sleep(0.1)

    def _attend(self, sock: socket.socket, address: tuple[str, int], deliver: Callable[[Link, Any], None]) -> None:
        try:
            link = Link(sock, self.key, accepted=True)
        except (AuthenticationError, OSError, EOFError) as error:
            reason = error if isinstance(error, AuthenticationError) else "It did not show the cluster key."
            log.warning("Refused a connection from %s. %s", address[0], reason)
            return
        self._links.add(link)
        try:
            link.give_up_after(self._welcome.options.step_timeout)
            join = link.receive()
            if join is None or self._closed:
                return
            if refusal := self._check(link, join):
                log.warning("Refused a worker on %s: %s", link.peer_host, refusal)
                link.send(Dismiss(refusal))
                return
            deliver(link, join)
            link.forward(lambda message: deliver(link, message))
        finally:
            link.close()
            self._links.discard(link)

    def _check(self, link: Link, join: Join) -> str | None:
        if join.ticket:
            return None
        link.send(self._welcome)
        theirs = link.receive()
        if theirs is None:
            return "it left before showing its checkpoint. Its own log has the reason."
        config, weights = theirs
        needs_weights = self._welcome.options.load_format != "dummy"
        if config == self._config:  # A driver that has no weights takes the first worker's word.
            self._weights = self._weights or weights
        if config != self._config or (needs_weights and weights != self._weights):
            part = "config differs" if config != self._config else "weights differ"
            return f"it has another checkpoint: its {part} from the driver's {self._welcome.model}. Copy that one."
        return None
