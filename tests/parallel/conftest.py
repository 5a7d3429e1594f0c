import pytest
import torch.distributed as dist

from minidist.parallel.groups import Rendezvous
from minidist.platform import HAS_LIBUV, LOOPBACK


@pytest.fixture
def rendezvous():
    store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False, use_libuv=HAS_LIBUV)
    yield Rendezvous(LOOPBACK, store.port, LOOPBACK)
