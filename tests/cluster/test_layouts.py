"""Every layout, with real processes, gives what one process gives."""

import psutil
import pytest

from minidist.cluster.replica import Slot, place
from minidist.common.options import ReplicaLayout
from tests.processes import is_gone, wait_until
from tests.tiny import assert_idle, assert_matches, greedy, prompts, save_model, seeded, tokens

LAYOUTS = [
    {"tensor_parallel_size": 2},
    {"tensor_parallel_size": 3},
    {"pipeline_parallel_size": 2},
    {"pipeline_parallel_size": 3},
    {"data_parallel_size": 2},
    {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    {"prefill": "tp=1", "decode": "tp=4"},
    {"prefill": "tp=3,pp=2", "decode": "dp=2"},
    {"prefill": "dp=2", "decode": "tp=2,pp=2"},
]


@pytest.mark.processes
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_layout_is_exact_under_memory_pressure(start, llm, model, layout):
    batch = prompts(1, 16, 17, 33, 40, 50, 20, 45)
    scored = greedy(50, prompt_logprobs=1)
    with start(num_device_blocks=8, num_cpu_blocks=8, max_num_batched_tokens=24, **layout) as many:
        assert_matches(model, many.generate(batch, scored), params=scored)
        assert tokens(many.generate(batch, seeded(20, n=2))) == tokens(llm.generate(batch, seeded(20, n=2)))
        assert_matches(model, [many.generate([batch[3]], greedy())[0] for _ in range(2)])
        assert many.embed(batch[4])[0] == pytest.approx(llm.embed(batch[4])[0], abs=1e-4)

        streams = [many.stream(prompt, greedy(60)) for prompt in batch]  # Some will be parked, and some in transfer.
        next(streams[1])
        for stream in reversed(streams):
            stream.close()
        stats = many.stats()
        assert_idle(stats)
        assert stats.swap_outs and stats.prefix_hit_tokens and not stats.restarts
        assert bool(stats.migrations) == ("prefill" in layout)

        family = [psutil.Process(), *(psutil.Process(worker.pid) for worker in stats.workers)]
        listening = {c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
    assert all(is_gone(worker.pid) for worker in stats.workers)
    wait_until(lambda: not any(c.status == "LISTEN" for c in psutil.Process().net_connections()))


@pytest.mark.processes
def test_nine_heads_and_tied_embeddings_split_over_two_ranks_and_two_stages(start, tmp_path):
    folder = save_model(
        tmp_path, hidden_size=72, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True
    )
    with start(folder, tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        assert_matches(folder, llm.generate(prompts(5, 40), greedy()))


@pytest.mark.processes
def test_an_fp8_cache_is_transferred_bit_for_bit(start):
    """Each prompt runs alone, so both engines make the same sums, and every log-probability must be equal."""

    def logprobs(llm):
        choices = [llm.generate([prompt], greedy())[0].outputs[0] for prompt in prompts(5, 40)]
        return [{token: each.logprob for token, each in top.items()} for choice in choices for top in choice.logprobs]

    with start(kv_cache_dtype="fp8") as one, start(kv_cache_dtype="fp8", prefill="pp=2") as split:
        assert logprobs(split) == logprobs(one)
        assert split.stats().migrations == 2


def test_a_tensor_parallel_group_stays_within_a_host():
    slots = [Slot(host, index, None) for index in range(3) for host in "ab"]
    placed = place([ReplicaLayout("prefill", 1, 2), ReplicaLayout("decode", 2, 2)], slots)
    assert ["".join(slot.host for slot in replica) for replica in placed] == ["ab", "aabb"]
