"""Process groups, as objects: all-reduce, send and receive. With no default group, one that breaks spoils no other."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minidist.platform import HAS_LIBUV
from minidist.platform.heartbeat import Heartbeat

# A rank may wait on a slow peer for any length of time. The deadline is the driver's, which sees both of them.
PATIENCE = 7 * 24 * 3600.0


class Group:
    """Some ranks that exchange tensors. With no back end it is a group of one, and does nothing."""

    def __init__(self, backend: Any = None, heartbeat: Heartbeat | None = None, on_gpu: bool = False) -> None:
        self.rank: int = backend.rank() if backend else 0
        self.size: int = backend.size() if backend else 1
        self._backend, self._heartbeat, self._on_gpu = backend, heartbeat or Heartbeat(), on_gpu

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        if self.size == 2 and x.is_cpu:  # An exchange is several times quicker than gloo's ring, and a + b == b + a.
            peer, theirs = 1 - self.rank, torch.empty_like(x)
            with self._heartbeat.waiting_for_peers():
                for work in self._backend.recv([theirs], peer, 0), self._backend.send([x], peer, 0):
                    work.wait()
            return x.add_(theirs)
        with self._heartbeat.waiting_for_peers():
            self._backend.allreduce([x]).wait()
        return x

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor | None:
        """Every rank's columns side by side, on rank 0. The others get None."""
        if self.rank:
            self.send(x, 0)
            return None
        others = [self.receive(x.new_empty(len(x), widths[peer]), peer) for peer in range(1, self.size)]
        return torch.cat([x, *others], dim=1) if others else x

    def send(self, x: Tensor, peer: int, tag: int = 0) -> None:
        buffer = x.contiguous() if self._on_gpu else x.contiguous().cpu()  # gloo reaches only host memory.
        with self._heartbeat.waiting_for_peers():
            self._backend.send([buffer], peer, tag).wait()

    def receive(self, into: Tensor, peer: int, tag: int = 0) -> Tensor:
        buffer = into if self._on_gpu or into.is_cpu else torch.empty_like(into, device="cpu")
        with self._heartbeat.waiting_for_peers():
            self._backend.recv([buffer], peer, tag).wait()
        return into if buffer is into else into.copy_(buffer)


@dataclass(frozen=True)
class Rendezvous:
    """Ranks find each other through the driver's store, under a name that all of them were given."""

    store_host: str
    store_port: int
    own_host: str  # The only address on which this rank listens.

    def exchange(self, name: str, rank: int, size: int, value: str) -> list[str]:
        """Every rank's value. Waits until all have come."""
        store = self._store(name, PATIENCE)
        store.set(str(rank), value)
        return [store.get(str(peer)).decode() for peer in range(size)]

    def gloo(
        self, name: str, rank: int, size: int, timeout: float = PATIENCE, heartbeat: Heartbeat | None = None
    ) -> Group:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self.own_host)]
        options._timeout = timedelta(seconds=timeout)
        return Group(gloo(self._store(name, timeout), rank, size, options), heartbeat)

    def nccl(self, name: str, rank: int, size: int, heartbeat: Heartbeat, device: torch.device) -> Group:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timedelta(seconds=PATIENCE)
        # From torch 2.15 the group connects at once. Unless it is told its card, it takes the one that its rank names.
        more = {"device_id": device} if "device_id" in (nccl.__init__.__doc__ or "") else {}
        return Group(nccl(self._store(name, PATIENCE), rank, size, options, **more), heartbeat, on_gpu=True)

    def _store(self, name: str, timeout: float) -> Any:
        # A connection of its own: one that is waiting for a key blocks every other use of it.
        client = dist.TCPStore(
            self.store_host, self.store_port, timeout=timedelta(seconds=timeout), use_libuv=HAS_LIBUV
        )
        return dist.PrefixStore(name, client)
