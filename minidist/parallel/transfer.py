"""The prefill/decode split: the ranks' half. `split.py` is the driver's half, and orders each KV transfer.

A prefill rank copies its piece of the blocks into host memory and sends it. A decode rank receives it into host
memory, and writes it into its pool between two steps. Only that write holds up a step. The rest runs on another thread.

Each pair of ranks has a *channel*: a two-rank gloo group and a thread, so a dead peer holds up its own channel only.
A failure breaks a gloo group for good. The driver then raises the generation, which gives the pair a new channel.
The end that fails reports every piece that it drops. So nothing depends on the other end noticing, which outside Linux
it does only at its timeout.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import torch

from minidist.common.plans import Assignment, CancelTransfer, Piece, PieceDone, Transfer
from minidist.parallel.groups import Group, Rendezvous

if TYPE_CHECKING:
    from minidist.kv.pool import KVPool

SENDER, RECEIVER = 0, 1
TAGS = 2**31  # A send matches only the receive that bears its transfer's id.


class Channel:
    def __init__(self, generation: int, connect: Callable[[], Group]) -> None:
        self.generation, self.thread = generation, ThreadPoolExecutor(1)
        self._connect = connect
        self._group: Group | None = None
        self._broken_by: str | None = None

    def run(self, use: Callable[[Group], None], on_error: Callable[[str], None]) -> None:
        if not self._broken_by:
            try:
                self._group = self._group or self._connect()
                use(self._group)
                return
            except Exception as error:
                self._broken_by = repr(error)
                self._group = None  # That closes its sockets.
        on_error(self._broken_by)


class Transfers:
    def __init__(
        self,
        assignment: Assignment,
        pool_of: "Callable[[int], KVPool]",
        rendezvous: Rendezvous,
        between_steps: Callable[[Callable[[], None]], None],
        report: Callable[[PieceDone], None],
    ) -> None:
        self._assignment, self._pool_of, self._rendezvous = assignment, pool_of, rendezvous
        self._between_steps, self._report = between_steps, report
        self._channels: dict[str, Channel] = {}
        self._cancelled: set[int] = set()
        self._timeout = assignment.options.step_timeout

    def obey(self, order: Transfer | CancelTransfer) -> None:
        if isinstance(order, CancelTransfer):
            self._cancelled.add(order.id)
        else:
            self._start(order)

    def _start(self, transfer: Transfer) -> None:
        """Every rank of both replicas gets the order, and takes the pieces that are its own."""
        role, move = (SENDER, self._send) if transfer.source == self._assignment.replica else (RECEIVER, self._receive)
        for piece in transfer.pieces:
            if (piece.sender, piece.receiver)[role] == self._assignment.rank:
                channel = self._channel(transfer, piece, role)
                on_error = lambda error: self._report(PieceDone(transfer.id, error))  # noqa: E731
                channel.thread.submit(channel.run, partial(move, transfer, piece), on_error)

    @torch.inference_mode()
    def _send(self, transfer: Transfer, piece: Piece, group: Group) -> None:
        staged = self._pool_of(piece.group).read(transfer.source_blocks[piece.group], *piece.sent)
        group.send(staged, RECEIVER, tag=transfer.id % TAGS)

    def _receive(self, transfer: Transfer, piece: Piece, group: Group) -> None:
        pool, blocks = self._pool_of(piece.group), transfer.target_blocks[piece.group]
        staged = group.receive(pool.staging(len(blocks), *piece.received), SENDER, tag=transfer.id % TAGS)

        def write() -> None:
            if transfer.id not in self._cancelled:  # If it is, the blocks may be another sequence's by now.
                pool.write(blocks, *piece.received, staged)

        # Any plan that reads these blocks is sent after our report, and so queues behind this write.
        self._between_steps(write)
        self._report(PieceDone(transfer.id))

    def _channel(self, transfer: Transfer, piece: Piece, role: int) -> Channel:
        pair = f"{transfer.source}.{piece.sender}-{transfer.target}.{piece.receiver}"
        channel = self._channels.get(pair)
        if channel is None or channel.generation != transfer.generation:
            if channel:
                channel.thread.shutdown(wait=False)
            name = f"{pair}/{transfer.generation}"
            connect = partial(self._rendezvous.gloo, name, role, size=2, timeout=self._timeout)
            channel = self._channels[pair] = Channel(transfer.generation, connect)
        return channel
