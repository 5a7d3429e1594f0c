"""Every attention back end against the reference. The CUDA ones run on the stand-in for a GPU."""

import functools
import random
from dataclasses import dataclass, replace

import pytest
import torch

from minidist.ops.attention import select
from minidist.ops.attention.cpu import CpuAttention
from minidist.ops.attention.flash import FlashAttention, PagedFlashAttention
from minidist.ops.attention.padded import PaddedAttention
from minidist.ops.attention.reference import Geometry, PagedAttention, Span
from tests import stand_in_gpu
from tests.tiny import assert_matches, greedy, prompts, save_model

gpu = stand_in_gpu.gpu  # The fixture.
ON_CPU = Geometry(6, 2, 8, 16, 200, 0.3, torch.device("cpu"), torch.float32)
ON_GPU = replace(ON_CPU, device=torch.device("cuda", 0), dtype=torch.float16)
IN_PAGES = replace(ON_GPU, block_size=256, num_blocks=50)


def steps(seed, geometry):
    """A long shared prefix and tails of very different lengths; then decodes, some beside short runs and prompts."""
    rng, size = random.Random(seed), geometry.block_size
    free = rng.sample(range(geometry.num_blocks), geometry.num_blocks)
    prefix = 320 // size * size
    shared = [free.pop() for _ in range(prefix // size)]
    yield [Span(0, prefix, shared)]
    starts = [prefix] * 12 + [0] * 5
    lengths = [rng.randint(1, 30) for _ in range(16)] + [700]
    tables = [
        shared[: start // size] + [free.pop() for _ in range((length + 40) // size + 1)]
        for start, length in zip(starts, lengths, strict=True)
    ]
    for _ in range(4):
        yield [Span(start, start + length, table) for start, length, table in zip(starts, lengths, tables, strict=True)]
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]
        lengths = [rng.choice([1, 1, 1, 1, 2, 3, 8, 12]) for _ in lengths]
    yield [Span(starts[0], starts[0] + 1, tables[0])]
    yield [Span(starts[-1], starts[-1] + 4, tables[-1])]


def run(kind, geometry, all_steps, window=None):
    """The pool starts full of NaN, as a former owner may leave it."""
    generator, where = torch.Generator().manual_seed(0), {"device": geometry.device, "dtype": geometry.dtype}
    cache = torch.full((2, geometry.num_blocks, *kind.block_shape(geometry)), torch.nan, **where)
    outputs = []
    for spans in all_steps:
        size = geometry.block_size  # As the runner does, zero each block that is begun and not filled.
        cache[:, [s.blocks[s.end // size] for s in spans if s.end % size and s.start <= s.end // size * size]] = 0
        qkv = torch.randn(sum(span.end - span.start for span in spans), 10, 8, generator=generator).to(**where)
        outputs.append(kind(spans, geometry).attend(*qkv.split([6, 2, 2], 1), cache, window))
    return torch.cat(outputs).cpu().float()


@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, None), (3, 8), (4, 100), (5, 330)])
@pytest.mark.parametrize(("kind", "fused"), [(CpuAttention, False), (CpuAttention, True), (PaddedAttention, False)])
def test_a_cpu_back_end_agrees_with_the_reference(monkeypatch, kind, fused, seed, window):
    monkeypatch.setattr("minidist.ops.attention.cpu.suits_fused", lambda geometry: fused)
    fast, plain = (run(each, ON_CPU, steps(seed, ON_CPU), window) for each in (kind, PagedAttention))
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 8, 330])
@pytest.mark.parametrize(
    ("kind", "geometry"), [(PagedFlashAttention, IN_PAGES), (FlashAttention, ON_GPU), (PaddedAttention, ON_GPU)]
)
def test_a_gpu_back_end_agrees_with_the_reference(gpu, kind, geometry, window):
    plain = run(
        PagedAttention, replace(geometry, device=ON_CPU.device, dtype=torch.float32), steps(0, geometry), window
    )
    torch.testing.assert_close(run(kind, geometry, steps(0, geometry), window), plain, atol=5e-3, rtol=0)


@pytest.mark.parametrize("offset", [-300, 300])
@pytest.mark.parametrize("fused", [False, True])
def test_scores_too_large_or_small_to_exponentiate_are_still_right(monkeypatch, fused, offset):
    monkeypatch.setattr("minidist.ops.attention.cpu.suits_fused", lambda geometry: fused)
    q, k, v = torch.randn(500, 10, 8, generator=torch.Generator().manual_seed(0)).split([6, 2, 2], 1)
    q[..., 0], k[..., 0] = offset / ON_CPU.scale, 1
    fast, plain = (
        kind([Span(0, 500, range(32))], ON_CPU).attend(q, k, v, torch.zeros(2, 200, *kind.block_shape(ON_CPU)), None)
        for kind in (CpuAttention, PagedAttention)
    )
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=0)


def test_decodes_that_share_a_prefix_read_it_once_and_a_long_one_pads_nobody():
    shared = [Span(325, 326, [*range(20), 30 + i]) for i in range(12)]
    others = [Span(5, 6, [50 + i]) for i in range(8)] + [Span(1599, 1600, list(range(100, 200)))]
    buckets = CpuAttention(shared + others, ON_CPU).decodes.buckets
    assert sorted((len(bucket.members), len(bucket.prefix), bucket.width) for bucket in buckets) == [
        (1, 0, 100),
        (8, 0, 1),
        (12, 20, 1),
    ]


def test_prompts_that_share_a_prefix_gather_it_once():
    spans = [Span(320, 320 + length, [*range(20), 30 + length, 90 + length]) for length in (10, 30, 12)]
    assert [chunk.num_kept for chunk in CpuAttention(spans, ON_CPU).tiled.chunks] == [0, 320, 320]


def test_a_short_run_gathers_nothing_on_a_cpu():
    attention = CpuAttention([Span(1590, 1598, range(100))], ON_CPU)
    assert not attention.prompts and [bucket.prefix for bucket in attention.decodes.buckets] == [()]


def test_decodes_and_short_runs_keep_the_decode_kernel_beside_a_prompt_and_within_a_window(gpu):
    first = [Span(0, 40, [0]), Span(0, 50, [1])]
    run(PagedFlashAttention, IN_PAGES, [first, [Span(40, 41, [0]), Span(0, 30, [2]), Span(50, 54, [1])]], window=54)
    assert [(call.entries, call.decoding) for call in gpu.flash_calls[1:]] == [(5, True), (1, False)]


def test_an_engine_reads_the_cache_in_place_and_decodes_beside_a_prompt(gpu, start, tmp_path):
    folder = save_model(tmp_path, "mistral", sliding_window=400)
    options = {"block_size": None, "max_num_batched_tokens": 32, "enforce_eager": True, "kv_cache_size": "1MiB"}
    with start(folder, device="cuda", dtype="float16", swap_space=0, **options) as llm:
        gpu.flash_calls.clear()
        results = llm.generate(prompts(10, 200), [greedy(5), greedy(1)])
    assert sum(call.decoding for call in gpu.flash_calls) >= 4 * 3  # Four decodes, three layers.
    assert all(call.paged for call in gpu.flash_calls)
    assert_matches(folder, results, tolerance=0.05)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("float32", 1e-3)])
def test_an_engine_on_a_gpu_is_exact_through_swap(gpu, start, model, dtype, tolerance):
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 3, "num_device_blocks": 8, "num_cpu_blocks": 16}
    with start(device="cuda", dtype=dtype, **options) as llm:
        results = llm.generate(prompts(3, 41, 50), greedy(20))
        assert llm.stats().swap_outs
    assert_matches(model, results, tolerance)


def test_an_engine_on_a_gpu_is_right_though_the_flash_kernel_is_not(gpu, start, model, monkeypatch, caplog):
    flash = gpu.flash
    monkeypatch.setattr(gpu, "flash", lambda q, k, v, *rest, **named: flash(q, v, k, *rest, **named))
    with start(device="cuda", dtype="float16", block_size=None, max_num_seqs=2, swap_space=0) as llm:
        results = llm.generate(prompts(5, 20), greedy(4))
    assert_matches(model, results, tolerance=0.05)
    assert "Not using PagedFlashAttention" in caplog.text and "Not using FlashAttention" in caplog.text


FAULTS = {
    "reads the first page only": lambda named: {"block_table": named["block_table"][:, :1].repeat(1, 5)},
    "widens the window by one": lambda named: {"window_size_left": named.get("window_size_left", 10**6) + 1},
    "ignores the scale": lambda named: {"scale": 1.0},
    "is missing": lambda named: named["no such op"],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_probe_drops_a_paged_kernel_that(gpu, monkeypatch, caplog, fault):
    def faulty(*arguments, **named):
        return flash(*arguments, **named | (FAULTS[fault](named) if "block_table" in named else {}))

    flash = gpu.flash
    monkeypatch.setattr(gpu, "flash", faulty)
    assert select.pick_attention(IN_PAGES, torch.float16) is FlashAttention
    assert select.default_block_size(ON_GPU, torch.float16) == 16
    assert caplog.text.count("Not using PagedFlashAttention") == 1


@pytest.mark.parametrize("kv_heads", [2, 6])
@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("windowed", [False, True])
def test_the_probe_catches_entries_that_overwrite_each_other_in_any_kind_of_long_call(
    gpu, monkeypatch, kv_heads, decoding, windowed
):
    def faulty(q, k, v, q_starts, k_starts, max_q, max_k, **named):
        (output,) = flash(q, k, v, q_starts, k_starts, max_q, max_k, **named)
        is_hit = "block_table" in named and (max_q == 1, "window_size_left" in named) == (decoding, windowed)
        if is_hit and len(q_starts) > 2 and named["seqused_k"].min() > 1000:
            output[:1] = output[-1:]
        return (output,)

    flash = gpu.flash
    monkeypatch.setattr(gpu, "flash", faulty)
    assert select.pick_attention(replace(IN_PAGES, kv_heads=kv_heads), torch.float16) is FlashAttention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_keeps_the_cpu_back_end_only_while_its_embedding_bag_is_right(monkeypatch, caplog, dtype):
    geometry = replace(ON_CPU, heads=32, kv_heads=8, head_dim=64, dtype=dtype)
    assert select.pick_attention(geometry, dtype) is CpuAttention
    bag = torch.embedding_bag
    monkeypatch.setattr(select, "works", functools.cache(select.works.__wrapped__))
    monkeypatch.setattr(torch, "embedding_bag", lambda *arguments: bag(*arguments[:6], None, True))
    assert select.pick_attention(geometry, dtype) is PaddedAttention
    assert "Not using CpuAttention" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_setting_that_only_the_reference_implements_is_offered_to_no_other_back_end(dtype):
    """As if Gemma 2's soft cap had been added. In 16 bits, the probe alone would not notice that one ignores it."""

    @dataclass(frozen=True)
    class WithSoftCap(Geometry):
        soft_cap: float | None = None

    sizes = vars(ON_CPU) | {"dtype": dtype}
    assert select.pick_attention(WithSoftCap(**sizes, soft_cap=50.0), dtype) is PagedAttention
    assert select.pick_attention(WithSoftCap(**sizes), dtype) is not PagedAttention
