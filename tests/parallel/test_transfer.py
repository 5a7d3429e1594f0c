"""The two ends of a KV transfer, as threads that talk over gloo. The test plays the driver."""

from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch

from minidist.common.options import EngineOptions
from minidist.common.plans import Assignment, CancelTransfer, Piece, PieceDone, Transfer
from minidist.kv.pool import KVPool
from minidist.parallel.transfer import Transfers

WHOLE = slice(None), slice(None)
NO_SUCH_BLOCK = 99


@pytest.fixture
def ranks(rendezvous):
    """A prefill rank whose block n is full of n + 1, and a decode rank whose blocks are zero."""

    def rank(replica, contents):
        pool = KVPool((1, 2, 4, 1, 8), len(contents), 0, torch.float32, torch.device("cpu"))
        pool.blocks[:] = torch.tensor(contents)[:, None, None, None]
        assignment = Assignment("", None, EngineOptions(step_timeout=30), replica=replica)
        writes, reports = SimpleQueue(), SimpleQueue()
        transfers = Transfers(assignment, lambda group: pool, rendezvous, writes.put, reports.put)
        return SimpleNamespace(pool=pool, transfers=transfers, writes=writes, reports=reports)

    return rank(0, [1, 2, 3]), rank(1, [0, 0, 0])


def order(ranks, number, source, target, generation=0):
    pieces = [Piece(0, 0, 0, WHOLE, WHOLE), Piece(1, 1, 0, WHOLE, WHOLE)]  # The second is between other ranks.
    for rank in ranks:
        rank.transfers.obey(Transfer(number, 0, [[source]], 1, [[target]], pieces, generation))


def contents_after_a_step(rank):
    while not rank.writes.empty():
        rank.writes.get()()
    return [block.unique().item() for block in rank.pool.blocks.unbind(2)]


def test_a_piece_that_arrives_after_its_transfer_was_cancelled_is_not_written(ranks):
    """The driver has given that block to another sequence by then."""
    prefill, decode = ranks
    order([decode], 7, source=0, target=1)
    decode.transfers.obey(CancelTransfer(7))
    order([prefill], 7, source=0, target=1)
    order(ranks, 8, source=2, target=0)
    assert [decode.reports.get(timeout=60) for _ in range(2)] == [PieceDone(7), PieceDone(8)]
    assert not decode.pool.blocks.any()  # Nothing is written while a step may run.
    assert contents_after_a_step(decode) == [3, 0, 0]


def test_a_write_is_queued_before_the_driver_hears_of_it(ranks):
    decode = ranks[1]
    decode.transfers._report = lambda done: decode.reports.put(decode.writes.qsize())
    order(ranks, 0, source=0, target=0)
    assert decode.reports.get(timeout=60) == 1


def test_the_end_that_fails_reports_all_that_it_drops_and_the_next_generation_works(ranks):
    """Not every transport tells the other end, which may then wait until its timeout."""
    prefill, decode = ranks
    order(ranks, 0, source=NO_SUCH_BLOCK, target=0)
    order(ranks, 1, source=0, target=1)
    failures = [prefill.reports.get(timeout=60) for _ in range(2)]
    assert [(done.transfer_id, "index" in done.error.lower()) for done in failures] == [(0, True), (1, True)]
    order(ranks, 2, source=1, target=2, generation=1)
    while (done := decode.reports.get(timeout=60)).error:
        pass
    assert done == PieceDone(2) and contents_after_a_step(decode) == [0, 0, 2]


def test_a_receive_never_takes_the_blocks_of_another_transfer(ranks):
    prefill, decode = ranks
    for rank in ranks:
        rank.transfers._timeout = 2
    order([prefill], 0, source=0, target=0)
    order([decode], 1, source=1, target=1)
    assert decode.reports.get(timeout=60).error and contents_after_a_step(decode) == [0, 0, 0]
