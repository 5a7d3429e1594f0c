"""Loads ranks without starting a process for each."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from minidist.common.options import EngineOptions, ReplicaLayout
from minidist.common.plans import Assignment, Chunk
from minidist.model.loading.load import load_model
from minidist.model.resolve import resolve
from minidist.platform.heartbeat import Heartbeat
from minidist.worker.runner import ModelRunner

CPU = torch.device("cpu")


class ThreadGroup:
    """A rank's end of a group whose ranks are threads."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def all_reduce(self, x):
        return sum(self._exchange(x)) if self.size > 1 else x

    def gather_columns(self, x, widths):
        parts = self._exchange(x)
        assert [part.shape[1] for part in parts] == widths
        return None if self.rank else torch.cat(parts, dim=1)

    def _exchange(self, x):
        self._slots[self.rank] = x
        self._barrier.wait(60)
        parts = list(self._slots)
        self._barrier.wait(60)
        return parts


@torch.inference_mode()
def load_ranks(folder, tp=1, pp=1):
    """Every rank's part, in this process."""
    options, layout = EngineOptions(), ReplicaLayout("both", tp, pp)
    spec, shared = resolve(str(folder), options).spec, ([None] * tp, threading.Barrier(tp))
    for rank in range(layout.size):
        assignment = Assignment(model=str(folder), spec=spec, options=options, layout=layout, rank=rank)
        yield load_model(assignment, CPU, torch.float32, ThreadGroup(rank % tp, *shared), Heartbeat())


def sharded_logprobs(folder, token_ids, tp, pp):
    """[T, V] for one prompt, from the stages in turn, with a thread for each rank of a stage."""

    @torch.inference_mode()
    def run(model, x):
        count = len(model.shard.spec.cache_groups)
        runner = ModelRunner(model, CPU, torch.float32, 128, [1] * count, [0] * count)
        chunks = [Chunk(token_ids, 0, [[0]] * count)]
        runner.zero_opened_blocks(chunks)
        x = model.forward(runner.make_batch(chunks), x)
        return model.logits(model.final_states(x)) if model.shard.is_last else x

    ranks, outputs = list(load_ranks(folder, tp, pp)), [None] * tp
    with ThreadPoolExecutor(tp) as threads:
        for stage in range(pp):
            outputs = list(threads.map(run, ranks[stage * tp : (stage + 1) * tp], outputs))
    return outputs[0].log_softmax(-1)
