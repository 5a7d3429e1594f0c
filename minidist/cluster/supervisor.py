"""The supervisor, `python -m minidist.worker`: offers one rank's place on this host to a driver.

The worker is its child, which it ends and starts again when the driver says so. So a
worker's death never reaches torchrun, which would answer by stopping every other rank on the host.
"""

import argparse
import logging
import os
import signal
import socket
import sys
import time
from multiprocessing import AuthenticationError

from minidist.cluster.handshake import Dismiss, Join, Kill, Launch, Welcome
from minidist.cluster.launcher import Launcher
from minidist.cluster.link import Link, cluster_key
from minidist.common.errors import EngineError, InvalidArgument
from minidist.common.options import parse_address
from minidist.model.loading.files import find_model
from minidist.platform.logs import show_logs

log = logging.getLogger("minidist.worker")


def supervise(host: str, port: int, model: str | None, patience: float, rejoin_patience: float) -> None:
    key = cluster_key()
    while not _serve(_connect(host, port, key, patience), port, key, model):
        log.warning("Lost the driver. Trying to join again for %g s.", rejoin_patience)
        patience = rejoin_patience


def _connect(host: str, port: int, key: str, patience: float) -> Link:
    deadline = time.monotonic() + patience
    while True:
        try:
            return Link(socket.create_connection((host, port), timeout=2), key, accepted=False)
        except AuthenticationError as error:
            raise EngineError(f"The driver refused this worker. {error}") from None
        except (OSError, EOFError) as error:
            if time.monotonic() > deadline:
                raise EngineError(f"No driver answered at {host}:{port} within {patience:g} s: {error}") from None
            time.sleep(0.2)


def _serve(link: Link, port: int, key: str, model: str | None) -> bool:
    """True if the driver dismissed us, and False if the link broke."""
    link.send(Join(None, os.getpid()))
    launcher = None
    try:
        while (message := link.receive()) is not None:
            if isinstance(message, Welcome):
                link.give_up_after(message.options.step_timeout)
                files = find_model(model or message.model, message.options)
                if message.options.load_format != "dummy":
                    files.fetch_weights()
                launcher = Launcher(link.peer_host, port, key, str(files.folder))
                link.send(files.fingerprint())
            elif isinstance(message, Launch) and launcher:
                launcher.launch(message.ticket)
            elif isinstance(message, Kill) and launcher:
                launcher.kill()
            elif isinstance(message, Dismiss):
                if message.refusal:
                    raise EngineError(f"The driver refused this worker: {message.refusal}")
                return True
        return False
    finally:
        if launcher:
            launcher.close()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m minidist.worker", description="Offer one rank to a driver.")
    parser.add_argument("--join", required=True, metavar="HOST:PORT", help="The driver's --listen address.")
    parser.add_argument("--model", help="This host's copy of the checkpoint, if it is not where the driver's is.")
    parser.add_argument("--join-timeout", type=float, default=1800, help="Seconds to wait for the driver to appear.")
    parser.add_argument("--rejoin-timeout", type=float, default=60, help="The same, after losing it.")
    arguments = parser.parse_args()
    show_logs()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwind, so that the child is ended too.
    try:
        address = parse_address("--join", arguments.join)
        supervise(*address, arguments.model, arguments.join_timeout, arguments.rejoin_timeout)
    except (InvalidArgument, EngineError) as error:
        log.error("%s", error)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130
    return 0
