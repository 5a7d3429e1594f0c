"""Sizing the pools on a host with 1,000 free blocks' worth of memory, and copying between them."""

from dataclasses import replace

import pytest
import torch

from minidist import ModelSpec
from minidist.common.options import EngineOptions
from minidist.common.plans import Assignment, Copy
from minidist.common.spec import DeltaSpec
from minidist.kv import memory
from minidist.kv.pool import KVPool

CPU, PRICE = torch.device("cpu"), 2**20
SIZES = dict.fromkeys(["vocab_size", "hidden_size", "num_heads", "num_kv_heads", "head_dim", "mlp_size"], 1)
SPEC = ModelSpec(**SIZES, num_layers=2, max_positions=1600)
DELTA = DeltaSpec(layers=frozenset({1}), key_heads=1, value_heads=1, key_dim=1, value_dim=1, kernel=4)


@pytest.fixture
def budget(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: (1000 * PRICE, 2000 * PRICE))

    def budget(spec=SPEC, restarted_with=(), **options):
        assignment = Assignment("", spec, EngineOptions(**options), device_blocks=restarted_with)
        return memory.MemoryBudget(assignment, CPU, 16, [PRICE] * len(spec.cache_groups))

    return budget


@pytest.mark.parametrize(
    ("options", "device", "host"),
    [
        ({}, [500], [250]),
        ({"num_device_blocks": 7, "num_cpu_blocks": 3}, [7], [3]),
        ({"kv_cache_size": "9MiB", "swap_space": 0}, [9], [0]),
        ({"restarted_with": [900]}, [900], [250]),
        ({"spec": replace(SPEC, delta=DELTA), "max_num_seqs": 1, "kv_cache_size": "600MiB"}, [596, 4], [246, 4]),
    ],
    ids=["default", "blocks", "bytes", "restart", "states"],
)
def test_each_way_to_size_a_pool(budget, options, device, host):
    assert (budget(**options).device_blocks(), budget(**options).host_blocks()) == (device, host)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_size": "1KiB"}, "one block takes 1,048,576 bytes"),
        ({"swap_space": "1KiB"}, "one block takes 1,048,576 bytes"),
        ({"num_device_blocks": 2001}, "num_device_blocks asks for"),
        ({"num_cpu_blocks": 2001}, "num_cpu_blocks asks for"),
        ({"spec": replace(SPEC, head_dim=2**22), "num_device_blocks": 300}, "past the limit of 254"),
    ],
)
def test_a_pool_that_cannot_be_is_refused(budget, options, message):
    with pytest.raises(ValueError, match=message):
        budget(**options).device_blocks(), budget(**options).host_blocks()


def test_copies_take_effect_in_their_order():
    pool = KVPool((1, 1, 1, 1, 1), 4, 2, torch.float32, CPU)
    pool.blocks.view(-1).copy_(torch.arange(4))
    moves = [("to_host", 0, 0), ("to_host", 3, 0), ("on_device", 1, 2), ("on_device", 2, 3), ("to_device", 0, 0)]
    pool.copy([Copy(*move) for move in moves])
    assert pool.blocks.flatten().tolist() == [3, 1, 1, 1]
