from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from minidist.parallel.groups import Rendezvous
from minidist.platform.heartbeat import Heartbeat

EXCHANGES = {
    "send": lambda group: group.send(torch.ones(4), 1),
    "receive": lambda group: group.receive(torch.ones(4), 1),
    "all_reduce": lambda group: group.all_reduce(torch.ones(4)),
}


@pytest.mark.parametrize("exchange", EXCHANGES.values(), ids=EXCHANGES)
def test_a_rank_whose_peer_has_already_gone_does_not_take_the_blame(rendezvous, exchange):
    heartbeat = Heartbeat()
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(rendezvous.gloo, "pair", 1, 2, 10)
        group = rendezvous.gloo("pair", 0, 2, 10, heartbeat)
    del joining  # It holds the peer's group.
    for _ in range(2):  # The second time gloo knows of the loss, and raises before there is anything to wait for.
        heartbeat.waiting = False
        with pytest.raises(RuntimeError):
            exchange(group)
        assert heartbeat.waiting


class OlderNccl:
    """NCCL needs two cards, so this stands in for torch's class. pybind11 puts a signature in the docstring."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        """__init__(self, store: Store, rank: int, size: int, options: Options) -> None"""
        self.rank, self.size = lambda: rank, lambda: size
        self.card = "the current one"


class NewerNccl(OlderNccl):
    def __init__(self, store, rank, size, options, device_id=None):
        """__init__(self, store: Store, rank: int, size: int, options: Options, device_id: device = None) -> None"""
        super().__init__(store, rank, size, options)
        self.card = rank if device_id is None else device_id.index


@pytest.mark.parametrize(("nccl", "card"), [(OlderNccl, "the current one"), (NewerNccl, 3)])
def test_an_nccl_group_is_told_its_card_where_torch_would_choose_by_rank(monkeypatch, nccl, card):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(Rendezvous, "_store", lambda *_: None)
    rendezvous = Rendezvous("127.0.0.1", 0, "127.0.0.1")
    group = rendezvous.nccl("the second replica", 1, 2, Heartbeat(), torch.device("cuda", 3))
    assert (group.rank, group.size, group._backend.card) == (1, 2, card)


def test_a_strided_tensor_arrives_as_its_values(rendezvous):
    sent = torch.arange(12.0).view(3, 4)[:, 1:3]
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(rendezvous.gloo, "pair", 1, 2, 30)
        group = rendezvous.gloo("pair", 0, 2, 30)
        receiving = pool.submit(joining.result().receive, torch.empty(3, 2), 0)
        group.send(sent, 1)
        assert torch.equal(receiving.result(), sent)
