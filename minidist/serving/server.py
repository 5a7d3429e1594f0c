"""Runs the app on waitress until SIGTERM, Ctrl-C or the engine's end, and then lets what is running finish."""

import gc
import json
import logging
import signal
import socket
import sys
import threading
from typing import Any, cast

from flask import Flask
from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ErrorTask, ThreadedTaskDispatcher

from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.validation import MAX_BYTES, TOO_LARGE
from minidist.llm import LLM
from minidist.platform.sockets import STOP_SIGNALS, listening_socket, room_for_sockets
from minidist.serving.traffic import Traffic, wait_until
from minidist.serving.wire import ApiError

log = logging.getLogger(__name__)
SPARE_PLACES = 16  # Connections beyond one for each queued request, so that /health and refusals never wait.
STALLED_READER_SECONDS = 120  # A client that never reads must not hold its thread for ever.
LAST_WRITES_SECONDS = 2


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before the model loads. Until `serve`, connections are refused rather than left waiting."""
    listener = listening_socket(socket.AF_INET6 if ":" in host else socket.AF_INET, STALLED_READER_SECONDS)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InvalidArgument(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener


def serve(llm: LLM, app: Flask, listener: socket.socket, grace: float) -> None:
    """Raises `EngineError` if the engine ends for good, so that the process can exit and a supervisor restart it."""
    server = create_http_server(app, listener)
    # The engine's thread shares the interpreter with every HTTP thread, so keep their turns short. That goes for the
    # garbage collector too, which need never look through the libraries that are loaded by now.
    sys.setswitchinterval(0.001)
    gc.freeze()
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    threading.Thread(target=server.run, name="minidist-http", daemon=True).start()
    log.info("Serving on http://%s:%d", *listener.getsockname()[:2])
    wait_until(lambda: stop.is_set() or llm.health() == "ended")

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C does not wait.
    if stop.is_set():
        log.info("Stopping. Running requests have %g s to finish.", grace)
    app.extensions["minidist"].drain(grace)
    wait_until(lambda: not _is_writing(server), LAST_WRITES_SECONDS)
    if not stop.is_set():
        raise EngineError("The engine has ended, and so the server stops. The log above has the cause.")


def create_http_server(app: Flask, listener: socket.socket) -> Any:
    traffic: Traffic = app.extensions["minidist"]
    connections = connection_limit(busy=traffic.limit + SPARE_PLACES, wanted=2 * traffic.limit + 1024)
    if connections <= SPARE_PLACES:
        raise InvalidArgument("The limit on open files leaves no room for connections. Raise it with ulimit -n.")
    if connections < traffic.limit + SPARE_PLACES:
        traffic.limit = connections - SPARE_PLACES
        log.info(
            "The limit on open files allows only %d requests at once. On Unix, ulimit -n raises it.", traffic.limit
        )
    server: Any = create_server(
        app,
        sockets=[listener],
        ident="minidist",
        threads=0,
        connection_limit=connections + SPARE_CONNECTIONS,
        asyncore_use_poll=True,
        channel_request_lookahead=1,  # Keep reading, to notice a client that leaves.
        recv_bytes=2**16,
        outbuf_high_watermark=2**18,
        # A body somewhat over the app's limit is still read, so that its sender sees our answer and not a reset.
        max_request_body_size=8 * MAX_BYTES,
    )
    server.channel_class, server.task_dispatcher = Connection, ThreadPerRequest()
    logging.getLogger("waitress").setLevel(logging.ERROR)  # It warns of each burst, and logs each client that leaves.
    return server


class ThreadPerRequest(ThreadedTaskDispatcher):
    """A pool would need a thread for every request that may be queued. Each would slowly fill a cache of malloc's and
    keep it, so the server would grow for hours. A thread that ends gives its cache back."""

    def add_task(self, task: Any) -> None:
        threading.Thread(target=task.service, name="minidist-request", daemon=True).start()


def _is_writing(server: Any) -> bool:
    return any(
        connection.total_outbufs_len or connection.requests for connection in list(server.active_channels.values())
    )


# ---- Connections: how many the file limit allows, and which one goes when there are too many.
#
# A process that has run out of files cannot accept /health, or start a worker. So the server stays under its limit, and
# makes room for a new connection by closing the one that has been idle longest. HTTP lets it: the client reconnects.

SPARE_CONNECTIONS = 8  # Waitress stops accepting at its own limit, so that must lie a little above ours.


def connection_limit(busy: int, wanted: int) -> int:
    """How many connections may be open: `wanted` if the file limit can be raised that far, and `busy` if at all."""
    room = room_for_sockets(2 * wanted)  # A large body waits in a temporary file.
    return min(wanted, room, max(busy, room // 2))


class JsonErrorTask(ErrorTask):
    """What waitress refuses by itself gets OpenAI's shape too."""

    def execute(self) -> None:
        error = cast(Any, self.request).error
        message = f"The request body was refused. {TOO_LARGE}" if error.code == 413 else f"{error.reason}: {error.body}"
        body = json.dumps(ApiError(error.code, message).body).encode()
        error.to_response = lambda *_: (f"{error.code} {error.reason}", [("Content-Type", "application/json")], body)
        super().execute()


class Connection(HTTPChannel):
    error_task_class = JsonErrorTask

    def __init__(self, server: Any, *arguments: Any, **keywords: Any) -> None:
        excess = len(server.active_channels) + 1 - (server.adj.connection_limit - SPARE_CONNECTIONS)
        if excess > 0:
            idle = [other for other in server.active_channels.values() if not other.requests]
            idle.sort(key=lambda other: (other.total_outbufs_len > 0, other.last_activity))
            for other in idle[:excess]:
                other.handle_close()
        super().__init__(server, *arguments, **keywords)
