"""The loop, against workers whose "KV" for a token, and "state" after it, is a hash of the prefix that ends in it."""

import itertools
import pickle
import random
from array import array
from collections import Counter, defaultdict, deque
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidist import ModelSpec, SamplingParams, register_scheduling_policy
from minidist.cluster.wire import PlanDecoder, PlanEncoder
from minidist.common import plans
from minidist.common.options import EngineOptions
from minidist.common.readout import readout_for
from minidist.common.sequence import Sequence
from minidist.common.spec import DeltaSpec
from minidist.engine.loop import Abort, Loop, Submit

register_scheduling_policy("fewest-tokens", lambda seq: seq.num_output_tokens, every=3)
SIZE = 4
SIZES = dict.fromkeys(["vocab_size", "hidden_size", "num_heads", "num_kv_heads", "head_dim", "mlp_size"], 1)
FULL = ModelSpec(**SIZES, num_layers=3, max_positions=10_000)
DELTA = DeltaSpec(layers=frozenset({1}), key_heads=1, value_heads=1, key_dim=1, value_dim=1, kernel=4)
SPECS = {
    "full": FULL,
    "window": replace(FULL, windows=(6, 6, 6)),
    "full and window": replace(FULL, windows=(5, 5, None)),
    "full and state": replace(FULL, delta=DELTA),
    "all three": replace(FULL, windows=(9, None, None), delta=DELTA),
}


def prefix_hashes(token_ids):
    return list(itertools.accumulate(token_ids, lambda state, token: hash((state, token)), initial=0))[1:]


def next_token(token_ids, seed):
    return (prefix_hashes(token_ids)[-1] + seed) % 3


class World:
    """An executor. With `draft`, a draft model that is right three times in four fills the draft tokens in.

    Groups other than full attention have `spare` blocks more than the least that one sequence needs.
    """

    def __init__(self, device_blocks, cpu_blocks, draft=False, kinds="full", spare=8, **options):
        self.options, self.spec = (
            EngineOptions(**{"speculative_config": {"method": "none"}} | options),
            replace(SPECS[kinds], keeps_all_keys=draft and kinds == "window"),
        )
        self.loop = Loop(self, self.options, itertools.count().__next__)
        self.router, self.schedulers, self.layouts = (
            self.loop.router,
            self.loop.router.schedulers,
            self.options.replicas(),
        )
        self.context, self.draft, self.rng = device_blocks * SIZE, draft, random.Random(0)
        self.pools = [
            plans.PoolSize(kind, min(device_blocks, kind.span(SIZE) + spare), cpu_blocks)
            for kind in self.spec.cache_groups
        ]
        self.device, self.host, self.results, self.wires = {}, {}, {}, {}
        self.transfers, self.sequences, self.finished, self.widths = [], [], [], []
        self.made_to_wait, self.computed = set(), 0
        for replica in range(len(self.layouts)):
            self.start(replica)

    def start(self, replica):
        self.device[replica], self.host[replica], self.results[replica] = defaultdict(dict), {}, deque()
        layout = self.layouts[replica]
        self.wires[replica] = PlanEncoder(layout.pp), PlanDecoder(layout.pp)
        draft = plans.Assignment("", replace(FULL, max_positions=30), self.options) if self.draft else None
        ranks = [
            plans.Rank(plans.Assignment("", self.spec, self.options, layout, replica, n, draft=draft), "")
            for n in range(layout.size)
        ]
        for rank in ranks:
            rank.ready = plans.Ready(SIZE, self.pools, tokens_per_read=128)
        self.loop.handle(plans.ReplicaUp(replica, ranks))
        cache = self.schedulers[replica].cache
        is_coming = cache.next_block_is_coming
        cache.next_block_is_coming = lambda seq, *more: is_coming(seq, *more) and not self.made_to_wait.add(seq)

    def kill(self, replica):
        self.loop.handle(plans.ReplicaDown(replica, "killed"))
        self.results[replica].clear()
        self.transfers = [t for t in self.transfers if t.target != replica]

    def add(self, prompt, max_tokens, n=1, scored=False):
        name = str(len(self.sequences))
        params = SamplingParams(n=n, prompt_logprobs=0 if scored else None, presence_penalty=1)  # It sends the history.
        shared = {"salt": b"" if self.options.enable_prefix_caching else name.encode(), "keys": []}
        longest = min(len(prompt) + max_tokens, self.context)
        choices = [Sequence(self, name, array("i", prompt), params, longest, i, seed=i, **shared) for i in range(n)]
        for seq in choices:
            seq.readout = readout_for(params, seq.prompt_ids, seq.index)
        self.sequences += choices
        self.loop.handle(Submit([choices]))
        return choices[0]

    def launch(self):
        for scheduler in self.schedulers.values():
            self.loop.start_steps(scheduler)
        self.check_ref_counts()

    def send(self, replica, order):
        if isinstance(order, plans.StepPlan):
            encoder, decoder = self.wires[replica]
            self.execute(replica, decoder.decode(pickle.loads(pickle.dumps(encoder.encode(order)))))
        elif isinstance(order, plans.CancelTransfer):
            self.transfers = [t for t in self.transfers if t.id != order.id]
        elif replica == order.target:
            self.transfers.append(order)

    def execute(self, replica, plan):
        device, host = self.device[replica], self.host[replica]
        for direction, source, target, group in plan.copies:
            origin, destination = (
                host if direction == "to_device" else device,
                host if direction == "to_host" else device,
            )
            destination[group, target] = dict(origin[group, source])
        if not plan.chunks:
            return
        scheduler = self.schedulers[replica]
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.options.max_num_batched_tokens
        self.widths.append(len(plan.chunks))
        pairs = zip(scheduler.in_flight[-1].sequences, plan.chunks, strict=True)
        self.results[replica].append([self.compute(scheduler, seq, chunk) for seq, chunk in pairs])

    def compute(self, scheduler, seq, chunk):
        device, tokens = self.device[scheduler.replica], [*seq.tokens(0, chunk.start), *chunk.token_ids]
        assert tokens[: seq.num_tokens] == list(seq.tokens(0, chunk.end))
        assert chunk.end < seq.max_len + (not chunk.sampling)
        self.computed += chunk.num_known
        if chunk.draft_input:
            assert chunk.end <= 30 and chunk.draft_input.end <= seq.num_tokens
            for position in range(seq.num_tokens, chunk.end):
                tokens[position] = next_token(tokens[:position], seq.seed) if self.rng.random() < 0.75 else 0
        hashes = prefix_hashes(tokens)
        for index, (group, table) in enumerate(zip(scheduler.cache.groups, chunk.tables, strict=True)):
            if group.kind.recurrent:
                assert group.device.ref_counts[table[0]] == 1 and table[0] not in group.device._key_of
                assert not chunk.start or device[index, table[0]] == {"state": hashes[chunk.start - 1]}, (
                    "A stale state."
                )
                device[index, table[0]] = {"state": hashes[chunk.start + chunk.num_known - 1]}
                continue
            for position in range(group.kind.first_block(chunk.start, SIZE) * SIZE, chunk.end):
                block = table[position // SIZE]
                assert block in group.device.ref_counts, "A block was used that nobody holds."
                if position >= chunk.start:
                    assert group.device.ref_counts[block] == 1, "A shared block was written."
                    device[index, block][position % SIZE] = hashes[position]
                assert device[index, block].get(position % SIZE) == hashes[position], (
                    "A slot was read before it was written."
                )
        result = plans.ChunkResult(prompt_logprobs=list(chunk.extras.targets if chunk.extras else ()))
        if chunk.sampling:
            assert [*chunk.sampling.prompt_ids, *chunk.sampling.output_ids] == tokens[: seq.num_tokens]
            for position in range(seq.num_tokens, chunk.end + 1):
                result.tokens.append(plans.Sampled(next_token(tokens[:position], chunk.sampling.seed)))
                if tokens[position : position + 1] != [result.tokens[-1].token_id]:
                    break
        return result

    def finish_step(self, replica):
        self.loop.handle(plans.StepDone(replica, self.results[replica].popleft()))

    def finish_transfer(self, index, succeeded=True):
        transfer = self.transfers.pop(index)
        for group, pairs in enumerate(map(zip, transfer.source_blocks, transfer.target_blocks)):
            for source, target in pairs:
                content = dict(self.device[transfer.source][group, source]) if succeeded else {}
                self.device[transfer.target][group, target] = content
        for _ in transfer.pieces:
            self.loop.handle(plans.PieceDone(transfer.id, None if succeeded else "dropped"))

    def tick(self):
        self.launch()
        for replica in [replica for replica, results in self.results.items() if results]:
            self.finish_step(replica)
        while self.transfers:
            self.finish_transfer(0)

    def drain(self):
        for _ in range(20_000):
            if len(self.finished) >= len(self.sequences):
                return
            self.tick()
        raise AssertionError("Some request never ends.")

    def check_ref_counts(self):
        for replica, scheduler in self.schedulers.items():
            held = [kv.held for seq in self.sequences if (kv := seq.remote_kv) and kv.replica == replica]
            held += [scheduler.cache.held(seq) for seq in scheduler.running]
            on_host = [seq.host_tables for seq in scheduler.waiting if seq.host_tables]
            for index, group in enumerate(scheduler.cache.groups):
                assert Counter(block for tables in held for block in tables[index]) == group.device.ref_counts
                assert Counter(block for tables in on_host for block in tables[index]) == group.host.ref_counts
            assert len(scheduler.running) <= self.options.max_num_seqs

    def assert_idle(self):
        assert not self.loop.split._pending and not self.router.unplaced.waiting
        for scheduler in self.schedulers.values():
            assert not (scheduler.running or scheduler.waiting)
            assert not any(group.device.ref_counts or group.host.ref_counts for group in scheduler.cache.groups)

    def on_token(self, seq, token_id, logprobs):
        assert token_id == next_token(seq.tokens(0, seq.num_tokens - 1), seq.seed)
        return False

    def on_finish(self, seq):
        self.finished.append(seq)


LAYOUTS = [
    {},
    {"pipeline_parallel_size": 3},
    {"data_parallel_size": 2},
    {"prefill": "dp=2", "decode": "dp=2,pp=2"},
    {"decode": ""},
]
LOOKUP = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}}
EXTRAS = [{}, {}, LOOKUP, LOOKUP | {"draft": True}, LOOKUP | {"scheduling_policy": "fewest-tokens"}]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(),
    device_blocks=st.integers(2, 12),
    cpu_blocks=st.integers(0, 10),
    caching=st.booleans(),
    faults=st.booleans(),
    extras=st.sampled_from(EXTRAS),
    kinds=st.sampled_from(list(SPECS)),
)
def test_random_traffic_leaks_nothing_reads_nothing_stale_and_ends(
    layout, seed, device_blocks, cpu_blocks, caching, faults, extras, kinds
):
    rng = random.Random(seed)
    limits = {"max_num_seqs": rng.randint(1, 6), "max_num_batched_tokens": rng.randint(1, 20)}
    limits |= {"kinds": kinds, "spare": rng.choice([0, 1, 3, 8])}
    world = World(device_blocks, cpu_blocks, enable_prefix_caching=caching, **limits, **layout, **extras)
    stems = [[rng.randrange(3) for _ in range(device_blocks * SIZE)] for _ in range(3)]
    replicas = range(len(world.layouts))
    for _ in range(200):
        dice, replica = rng.random(), rng.choice(replicas)
        if dice < 0.12:
            prompt = rng.choice(stems)[: rng.randint(1, device_blocks * SIZE - 1)]
            world.add(prompt, rng.randint(0, 20), rng.choice([1, 1, 3]), scored=rng.random() < 0.2)
        elif dice < 0.16 and world.sequences:
            world.loop.handle(Abort([rng.choice(world.sequences[-8:])]))
        elif dice < 0.18 and faults and replica in world.schedulers:
            world.kill(replica)
        elif dice < 0.3 and replica not in world.schedulers:
            world.start(replica)
        elif dice < 0.5 and world.transfers:
            world.finish_transfer(rng.randrange(len(world.transfers)), not faults or rng.random() < 0.8)
        elif world.results[replica]:
            world.finish_step(replica)
        world.launch()
        if len(replicas) == 1 and not faults and "scheduling_policy" not in extras:
            # First come, first served. Only one that waited for a block to be computed is ever passed over.
            scheduler = world.schedulers[0]
            for waits in scheduler.waiting[:1]:
                passed_over = any(ran.id > waits.id for ran in scheduler.running)
                assert not passed_over or waits in world.made_to_wait
    for replica in set(replicas) - set(world.schedulers):
        world.start(replica)
    world.drain()

    assert Counter(world.finished) == Counter(world.sequences)
    world.assert_idle()
    assert {seq.finish_reason for seq in world.sequences} <= {"length", "abort", "error"}
    for seq in (seq for seq in world.sequences if seq.finish_reason == "length"):
        assert seq.num_tokens == seq.max_len
        if seq.params.prompt_logprobs is not None and seq.index == 0:
            assert seq.readout.prompt_logprobs == list(seq.prompt_ids[1:])


def test_swapped_request_resumes_before_newer_ones():
    world = World(4, 8)
    old, swapped, new = world.add([0] * 7, 8), world.add([1] * 7, 8), world.add([2], 1)
    world.drain()
    assert dict(old.events)["finished"] < dict(swapped.events)["swap_in"] < dict(new.events)["prefill_begin"]


@pytest.mark.parametrize("ticks", range(12))
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_aborting_twice_at_any_moment_returns_every_block(layout, ticks):
    world = World(4, 8, max_num_batched_tokens=8, **layout)
    sequences = [world.add([token] * 7, max_tokens) for token, max_tokens in enumerate((8, 8, 1, 8))]
    for _ in range(ticks):
        world.tick()
    world.launch()
    world.loop.handle(Abort(sequences * 2))
    world.drain()
    assert Counter(world.finished) == Counter(sequences)
    world.assert_idle()


def test_routing_follows_a_cached_prefix_until_that_replica_is_busy():
    world = World(64, 0, data_parallel_size=2)
    world.add([0] * 40, 1), world.add([1] * 40, 1)
    world.drain()
    replicas = [world.add([1] * 41, 1).replica for _ in range(5)]
    assert replicas == [1, 1, 1, 1, 0]


def test_a_pipeline_has_a_step_in_every_stage():
    world = World(64, 0, pipeline_parallel_size=3)
    for token in range(6):
        world.add([token], 10)
    world.launch()
    assert [len(step.chunks) for step in world.schedulers[0].in_flight] == [2, 2, 2]


def test_choices_of_one_request_fill_the_batch_as_separate_requests_do():
    def steps(requests, n):
        world, rng = World(4096, 0), random.Random(0)
        for _ in range(requests):
            world.add([rng.randrange(1000) for _ in range(70)], 16, n)
        world.drain()
        return len(world.widths), max(world.widths)

    (together, widest), (apart, _) = steps(100, 2), steps(200, 1)
    assert together <= apart and widest > 150


def test_a_choice_that_is_passed_over_keeps_its_slot():
    world = World(64, 0, max_num_seqs=3)
    world.add([0] * 9, 30, n=2)
    newer = [world.add([token], 30) for token in (1, 2)]
    world.drain()
    began = [dict(seq.events)["prefill_begin"] for seq in (newer[0], world.sequences[1], newer[1])]
    assert began == sorted(began) and began[1] < dict(world.sequences[0].events)["finished"]


@pytest.mark.parametrize("draft", [False, True])
def test_draft_tokens_are_both_accepted_and_rejected_and_save_steps(draft):
    world = World(64, 0, draft, **LOOKUP)
    world.add([0, 1, 2] * 3, 100)
    world.drain()
    counters = world.router.counters
    assert 0 < counters.accepted_tokens < counters.draft_tokens
    assert len(world.widths) == 100 - counters.accepted_tokens


@pytest.mark.parametrize(("policy", "overtakes"), [("fcfs", False), ("fewest-tokens", True)])
@pytest.mark.parametrize("short_of", [{"max_num_seqs": 1, "device_blocks": 64}, {"device_blocks": 8}])
def test_a_policy_that_is_consulted_again_lets_a_newcomer_preempt(policy, overtakes, short_of):
    world = World(cpu_blocks=64, scheduling_policy=policy, **short_of)
    old = world.add([0] * 12, 20)
    for _ in range(10):
        world.tick()
    new = world.add([1] * 12, 2)
    world.drain()
    assert world.finished == ([new, old] if overtakes else [old, new])
    assert ("swap_out" in dict(old.events)) == overtakes


def test_choices_that_end_at_once_still_share_their_prompt_with_caching_off():
    world = World(64, 0, enable_prefix_caching=False)
    world.add([0] * 41, 1, n=8)
    world.drain()
    assert [seq.num_cached_tokens for seq in world.sequences] == [0] + [40] * 7


@pytest.mark.parametrize("kinds", ["full and state", "all three", "full and window"])
@pytest.mark.parametrize("budget", [7, 1000])
def test_a_burst_with_one_system_prompt_computes_it_once(kinds, budget):
    world = World(256, 0, kinds=kinds, spare=200, max_num_batched_tokens=budget)
    for token in range(3, 9):
        world.add([0, 1] * 20 + [token] * 30, 2)
    world.drain()
    assert [seq.num_cached_tokens for seq in world.sequences] == [0] + [40] * 5


def test_a_shared_prefix_gets_a_snapshot_once_a_second_prompt_has_shown_where_it_ends():
    world = World(256, 0, kinds="full and state")
    for token in range(3, 6):
        world.add([0, 1] * 20 + [token] * 30, 2)
        world.drain()
    assert [seq.num_cached_tokens for seq in world.sequences] == [0, 0, 40]


def test_a_second_turn_resumes_from_a_state_before_the_tail_that_its_template_rewrote():
    world = World(256, 0, kinds="full and state")
    world.add([0] * 41 + [1] * 4, 5)
    world.drain()
    second = world.add([0] * 41 + [2] * 30, 1)
    world.drain()
    assert second.num_cached_tokens == 36


def test_a_window_holds_only_its_own_blocks_however_long_the_prompt():
    world = World(256, 0, kinds="window", spare=0)
    seq = world.add([0, 1, 2] * 300, 20)
    world.drain()
    assert world.pools[0].device_blocks == 3 and seq.num_output_tokens == 20 and world.computed == 919


def test_a_window_resumes_from_the_cache_though_the_blocks_before_it_are_gone():
    world = World(256, 0, kinds="window", spare=2)
    for _ in range(2):
        seq = world.add([0, 1, 2] * 20 + [1], 1)
        world.drain()
    assert seq.num_cached_tokens == 60


def test_a_snapshot_that_exists_already_is_not_taken_again():
    world = World(256, 0, kinds="full and state")
    world.add([0] * 41, 1)
    world.drain()
    world.add([0] * 41, 1, scored=True)  # Its scores need every token to be computed again.
    world.launch()
    scheduler = world.schedulers[0]
    world.finish_step(0)
    assert scheduler.running[0].num_computed == 32 and not scheduler.cache.take_copies()


def transferring(*prompts, **layout):
    """A split in which these prompts have just left prefill."""
    world = World(64, 0, **{"prefill": "tp=1"} | layout)
    sequences = [world.add(prompt, 4) for prompt in prompts]
    while not all(seq.remote_kv for seq in sequences):
        world.launch()
        world.finish_step(0)
    world.launch()
    return world, sequences


def test_a_prefix_that_is_on_its_way_to_the_decode_replica_is_not_sent_twice():
    world, _ = transferring([0] * 40 + [1], [0] * 40 + [2], max_num_batched_tokens=1000)
    assert len(world.transfers) == 1
    world.finish_transfer(0)
    world.launch()
    assert [len(transfer.target_blocks[0]) for transfer in world.transfers] == [1]


def test_a_sequence_decodes_only_once_every_piece_has_come():
    world, (seq,) = transferring([0] * 9, prefill="pp=3", decode="pp=2")
    (transfer,) = world.transfers
    assert [(piece.sender, piece.receiver) for piece in transfer.pieces] == [(0, 0), (1, 0), (2, 1)]
    for _ in transfer.pieces:
        assert seq.remote_kv
        world.loop.handle(plans.PieceDone(transfer.id))
    assert not seq.remote_kv and not seq.finish_reason


def test_the_death_of_a_prefill_replica_ends_its_own_transfers_at_once_and_no_others():
    world = World(64, 0, prefill="dp=2", max_num_seqs=1)
    first, second = world.add([0] * 9, 4), world.add([1] * 9, 4)
    world.launch()
    world.finish_step(0), world.finish_step(1)
    world.launch()
    world.kill(0)
    assert not world.transfers and not first.remote_kv and second.remote_kv
    world.drain()
    assert (world.router.counters.recomputes, world.router.counters.migrations) == (1, 1)
