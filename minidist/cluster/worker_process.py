"""A worker process. Its main thread executes plans; one thread reads from the driver, and one sends heartbeats.

It connects before it imports torch, so that the driver hears from it at once, and so that it ends whenever the
driver does.
"""

import contextlib
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minidist.cluster.handshake import Join
from minidist.cluster.link import Link, cluster_key
from minidist.cluster.wire import Failure, PlanDecoder, PlanDelta
from minidist.common.errors import InvalidArgument
from minidist.common.plans import (
    Assignment,
    CancelTransfer,
    LoadWeights,
    StepDone,
    SwitchWeights,
    Transfer,
    WeightsLoaded,
)
from minidist.common.plugins import load_plugins
from minidist.platform.heartbeat import Heartbeat
from minidist.platform.logs import BackgroundStream, flush, show_logs

if TYPE_CHECKING:
    from minidist.parallel.transfer import Transfers

log = logging.getLogger("minidist.worker")
HEARTBEAT_SECONDS = 0.25


class WorkerProcess:
    def __init__(self, link: Link, assignment: Assignment) -> None:
        self.link, self.assignment, self.heartbeat = link, assignment, Heartbeat()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.transfers: Transfers  # Set before Ready is sent, and the driver orders no transfer sooner.

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            # If a peer failed first, let the driver hear it from that peer, and blame the right rank.
            if self.heartbeat.waiting:
                time.sleep(1)
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        refused = isinstance(error, InvalidArgument)
        if not refused:
            log.exception("The worker failed.")
            flush()
        self.link.send(Failure(str(error) if refused else f"{type(error).__name__}: {error}", refused))
        time.sleep(5)  # The driver ends us. Leaving first could reset the connection before it has read the cause.
        os._exit(1)

    def _serve(self) -> None:
        from minidist.parallel.groups import Rendezvous
        from minidist.parallel.transfer import Transfers
        from minidist.worker.startup import start_rank

        assignment = self.assignment
        load_plugins(assignment.options)
        rendezvous = Rendezvous(self.link.peer_host, assignment.store_port, self.link.own_host)
        worker, ready, reloader = start_rank(assignment, self.heartbeat, rendezvous)
        self.transfers = Transfers(
            assignment, lambda group: worker.runner.pools[group], rendezvous, self.inbox.put, self.link.send
        )
        decoder = PlanDecoder(assignment.layout.pp)
        self.link.send(ready)
        while True:
            self.heartbeat.waiting = True
            work = self.inbox.get()  # The only wait with no deadline, and never inside a collective.
            self.heartbeat.waiting = False
            if isinstance(work, PlanDelta):
                results = worker.execute(decoder.decode(work))  # Only the last stage has any.
                if results and assignment.rank % assignment.layout.tp == 0:  # Its ranks all sampled the same tokens.
                    self.link.send(StepDone(assignment.replica, results))
            elif isinstance(work, LoadWeights):
                self.link.send(WeightsLoaded(reloader.load(work.updates)))
            elif isinstance(work, SwitchWeights):
                self.link.send(reloader.switch(work.to_new))
            else:
                work()  # Blocks that have arrived, to be written between steps.

    def _listen(self) -> None:
        try:
            self.link.forward(self._on_message)
        except Exception as error:  # An order that nobody carries out would leave its request waiting for ever.
            self._fail(error)

    def _on_message(self, message: Any) -> None:
        if message is None:
            os._exit(0)  # The driver has gone. The main thread may be anywhere, even stuck.
        elif isinstance(message, Transfer | CancelTransfer):  # At once, even during a step.
            self.transfers.obey(message)
        else:
            self.inbox.put(message)

    def _beat(self) -> None:
        while True:
            self.link.send(self.heartbeat)
            time.sleep(HEARTBEAT_SECONDS)


def main(host: str, port: str, model: str, ticket: str) -> None:
    # systemd signals every process of a service. The driver lets its requests finish, and then ends us.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    sys.stdout = sys.stderr = BackgroundStream()  # A progress bar's or a plugin's output must not end us either.
    show_logs()
    link = Link(socket.create_connection((host, int(port)), timeout=30), cluster_key(), accepted=False)
    link.send(Join(ticket, os.getpid()))
    assignment = link.receive()
    if assignment is None:
        return
    link.give_up_after(assignment.options.step_timeout + 5)
    if assignment.layout.size > 1:
        # Otherwise gloo's thread, once woken, preempts the rank that holds the lock it needs, and spins.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    WorkerProcess(link, replace(assignment, model=model)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
