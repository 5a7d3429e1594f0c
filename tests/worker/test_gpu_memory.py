"""Taking a card and sizing its pool, on the stand-in for a GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.plans import Assignment
from minidist.model.families import describe
from minidist.model.resolve import read_config
from minidist.platform.heartbeat import Heartbeat
from minidist.worker import startup
from tests import stand_in_gpu
from tests.stand_in_gpu import MIB, Card
from tests.tiny import greedy, prompts, seeded, tokens

gpu = stand_in_gpu.gpu  # The fixture.
# So many sequences may run that only the card's memory limits the pool.
ON_GPU = {"device": "cuda", "dtype": "float16", "max_num_seqs": 10**6, "max_num_batched_tokens": 8, "swap_space": 0}
EAGER = ON_GPU | {"enforce_eager": True}


def start_rank(model, local_rank, local_size, rendezvous=None, **options):
    """One of several single-rank replicas on a host."""
    options = EngineOptions(data_parallel_size=local_size, block_size=16, **EAGER | options)
    spec = describe(read_config(Path(model)))
    assignment = Assignment(model, spec, options, local_rank=local_rank, local_size=local_size)
    return startup.start_rank(assignment, Heartbeat(), rendezvous).worker


def filled(card):
    return card.reserved() / card.total


def test_a_closed_engine_leaves_the_card_empty_and_the_next_fills_it_again(gpu, start):
    for _ in range(2):
        with start(**ON_GPU) as llm:
            llm.generate(prompts(5), greedy(2))
            while_open = filled(gpu.cards[0])
        assert filled(gpu.cards[0]) < 0.001
        assert 0.8 < while_open <= 0.9


def test_a_second_engine_takes_only_what_the_first_leaves(gpu, start):
    with start(kv_cache_size="48MiB", **EAGER) as first, start(**EAGER) as second:
        assert filled(gpu.cards[0]) > 0.9
        assert tokens(first.generate(prompts(5), greedy(2))) == tokens(second.generate(prompts(5), greedy(2)))


def test_a_draft_model_s_weights_and_pool_come_out_of_the_same_share(gpu, start, model):
    drafting = EAGER | {"speculative_config": {"model": model}}
    with start(**drafting):
        assert 0.8 < filled(gpu.cards[0]) <= 0.9
    gpu.cards = [Card(0, 24 * MIB)]
    with pytest.raises(InvalidArgument, match="draft model's weights"):
        start(gpu_memory_utilization=0.01, **drafting)


@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "fp8"}, {"dtype": "float32"}, {"block_size": 256}], ids=str)
def test_the_largest_pool_that_is_accepted_leaves_room_for_every_step(gpu, start, options):
    gpu.cards = [Card(0, 8 * MIB)]
    options = ON_GPU | {"max_num_seqs": 16, "max_num_batched_tokens": 256, "gpu_memory_utilization": 1} | options
    with pytest.raises(InvalidArgument, match="memory has") as refusal:
        start(kv_cache_size="7.6MiB", **options)
    room = float(str(refusal.value).split("memory has ")[1].split()[0]) - 0.05  # It was rounded.
    with start(kv_cache_size=f"{room}MiB", **options) as llm:
        shared = prompts(495)[0]
        results = llm.generate([[*shared, token] for token in range(16)], seeded(6, logprobs=20))
        results += llm.generate(prompts(500, seed=1), greedy(2, prompt_logprobs=20))
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    assert gpu.cards[0].peak_reserved > 6 * MIB


def test_running_out_of_memory_at_start_up_gives_the_sizes_and_frees_the_card_for_another_try(gpu, start):
    gpu.cards = [Card(0, 2 * MIB)]
    with pytest.raises(InvalidArgument, match=r"allocate [\d.]+ MiB.* 2.00 MiB.*max_num_batched_tokens") as refusal:
        start(**EAGER | {"max_num_batched_tokens": 4096})
    assert refusal.value and gpu.cards[0].allocated() < 1000


def test_a_share_too_small_for_one_block_says_where_the_memory_went(gpu, start):
    gpu.cards = [Card(0, 32 * MIB)]
    with pytest.raises(InvalidArgument, match=r"weights take [\d.]+ KiB and its steps .*gpu_memory_utilization"):
        start(gpu_memory_utilization=0.01, **EAGER)


def test_a_transfer_thread_opens_no_context_on_another_card(gpu, model):
    gpu.cards.append(Card(1, 64 * MIB))
    pool = start_rank(model, local_rank=1, local_size=2).runner.pools[0]
    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(pool.read, [0, 1], slice(None), slice(None)).result()) == 2
    assert [card.has_context for card in gpu.cards] == [False, True]


@pytest.mark.parametrize(("others", "size"), [(["b", "c", "d"], 50), (["card-0", "c", "c"], 25)])
def test_a_worker_that_sees_one_card_shares_it_only_with_the_ranks_on_it(gpu, model, others, size):
    rendezvous = SimpleNamespace(exchange=lambda name, rank, count, card: [card, *others][:count])
    joined = partial(start_rank, model, local_rank=0, local_size=4, rendezvous=rendezvous, listen="127.0.0.1:1")
    with pytest.raises(InvalidArgument, match="memory has"):
        joined(kv_cache_size=f"{size * 1.2}MiB")
    assert joined(kv_cache_size=f"{size}MiB").runner.pools[0].blocks.nbytes >= size * MIB


def test_a_rank_that_is_alone_on_its_card_takes_it_whole_though_the_other_card_has_two(gpu, model):
    gpu.cards.append(Card(1, 64 * MIB))
    start_rank(model, local_rank=1, local_size=3, kv_cache_size="50MiB")
    assert filled(gpu.cards[1]) > 0.75


@pytest.mark.parametrize(
    ("capability", "arch_list", "wheel"),
    [((7, 0), ["sm_75", "sm_80", "sm_90", "compute_120"], "cu126"), ((12, 0), ["sm_70", "sm_90a"], "cu130")],
)
def test_a_wheel_with_no_kernels_for_the_card_is_refused_with_one_that_has(gpu, start, capability, arch_list, wheel):
    gpu.capability, gpu.arch_list = capability, arch_list
    with pytest.raises(InvalidArgument, match=f"no kernels for the stand-in.*{wheel}"):
        start(**EAGER)


@pytest.mark.parametrize(("capability", "arch_list"), [((8, 9), ["sm_86"]), ((12, 0), ["sm_90", "compute_90"])])
def test_a_card_runs_kernels_built_for_an_earlier_one(gpu, start, capability, arch_list):
    gpu.capability, gpu.arch_list = capability, arch_list
    with start(**EAGER) as llm:
        assert len(llm.generate(prompts(3), greedy(1))[0].outputs[0].token_ids) == 1
