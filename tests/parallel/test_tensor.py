"""Who holds which heads and layers, and what passes between stages."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from minidist import ModelSpec
from minidist.common.options import ReplicaLayout
from minidist.common.plans import ChunkResult
from minidist.common.spec import Traced
from minidist.parallel.pipeline import pass_results_on, receive_hidden, send_hidden
from minidist.parallel.tensor import Shard, check_layout

SIZES = dict.fromkeys(["vocab_size", "hidden_size", "head_dim", "mlp_size", "max_positions"], 4)
SPEC = ModelSpec(**SIZES, num_layers=2, num_heads=6, num_kv_heads=3)


@pytest.mark.parametrize(
    ("tp", "heads", "kv_heads"),
    [(2, [[0, 1, 2, 3], [4, 5]], [[0, 1], [2]]), (4, [[0], [1], [2, 3], [4, 5]], [[0], [0], [1], [2]])],
)
def test_ranks_take_whole_kv_heads_or_share_one(tp, heads, kv_heads):
    shards, (kind,) = [Shard(SPEC, ReplicaLayout(tp=tp), rank) for rank in range(tp)], SPEC.cache_groups
    assert [list(shard.heads(kind)) for shard in shards] == heads
    assert [list(shard.kv_heads(kind)) for shard in shards] == kv_heads


@pytest.mark.parametrize(("layout", "message"), [({"tp": 7}, "6 heads"), ({"pp": 3}, "2 layers")])
def test_a_layout_with_more_ranks_than_parts_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        check_layout(SPEC, ReplicaLayout(**layout))


def test_a_model_that_runs_through_transformers_has_the_weights_that_were_counted():
    assert Shard(replace(SPEC, traced=Traced((), (), {}, 123, 0)), ReplicaLayout(), 0).num_parameters == 123


def test_hidden_states_and_what_hooks_found_reach_the_last_stage_and_go_no_further():
    wires = {1: [], 2: []}  # By receiver.
    model = SimpleNamespace(shard=SimpleNamespace(spec=SPEC), dtype=torch.float32)
    for rank in range(3):
        stages = SimpleNamespace(rank=rank, size=3, send=lambda x, peer: wires[peer].append(x))
        stages.receive = lambda into, peer: into.copy_(wires[peer + 1].pop(0))
        hidden = receive_hidden(model, SimpleNamespace(token_ids=torch.zeros(2)), stages)
        send_hidden(hidden := torch.ones(2, 4) if hidden is None else hidden + 1, stages)
        pass_results_on(results := [ChunkResult(hidden_states={rank: b""})], stages, torch.device("cpu"))
    assert hidden.eq(3).all() and results[0].hidden_states.keys() == {0, 1, 2} and not any(wires.values())
