"""Linear layers, norms and experts against their references. Each test also names the layer that must be chosen."""

import platform
import sys

import pytest
import torch
import torch.nn.functional as F

from minidist.model.decoder import MLP, Mixture
from minidist.ops import int8_cpu, pick_linear, quantized_cuda
from minidist.ops.experts import GroupedExperts, LoopedExperts, grouping_works
from minidist.ops.int4_cpu import Int4Linear, KleidiInt4Linear
from minidist.ops.int8_cpu import FbgemmInt8Linear, OnednnInt8Linear, WideningInt8Linear
from minidist.ops.linear import Linear
from minidist.ops.norm import ShortRMSNorm, rms_norm
from minidist.ops.packed import HalfLinear, PackedLinear
from minidist.ops.pick_linear import make_linear, tokens_per_read
from minidist.ops.quantized import QuantizedLinear, WideningInt4Linear
from minidist.ops.weight import FP8, Weight, dequantize, from_groups, quantize, rotate, to_nibbles, widen

# Asked of the machine, and not of our own probes: if one of those fails here, so must a test.
ON_X86 = platform.machine() in ("x86_64", "AMD64") and torch.cpu._is_avx2_supported()
x86 = pytest.mark.skipif(not ON_X86, reason="These kernels need an x86 CPU with AVX2.")
WITH_FBGEMM = ON_X86 and sys.platform != "win32"
fbgemm = pytest.mark.skipif(not WITH_FBGEMM, reason="torch has FBGEMM only for x86, and not on Windows.")
ON_ARM = platform.machine() in ("aarch64", "arm64")
INT8 = FbgemmInt8Linear if WITH_FBGEMM else OnednnInt8Linear if ON_X86 else WideningInt8Linear  # For a small matrix.
INT4 = KleidiInt4Linear if ON_ARM else Int4Linear
INTEGER_LAYERS = [pytest.param(FbgemmInt8Linear, marks=fbgemm), pytest.param(OnednnInt8Linear, marks=x86)]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("MINIDIST_PLAIN_OPS", raising=False)


@pytest.fixture
def probe_again():
    pick_linear.works.cache_clear()
    yield
    pick_linear.works.cache_clear()


def error(ours, exact):
    return ((ours.double() - exact.double()).norm() / exact.norm()).item()


def random_weight(outputs, inputs, dtype=torch.float32):
    return Weight((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), None, (torch.randn(outputs) / 4).to(dtype))


@x86
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_layer_agrees_with_its_reference(dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU.")
    weight = random_weight(421, 64, dtype)
    layer = make_linear(weight, dtype)
    assert type(layer) is PackedLinear
    for rows in (1, 3, 9, 40):
        x = torch.randn(rows, 64).to(dtype)
        assert error(layer(x), Linear(weight)(x)) < (1e-5 if dtype == torch.float32 else 0.02)


@fbgemm
@pytest.mark.parametrize(
    ("saved", "size", "kind"),
    [
        (torch.bfloat16, 0.02, HalfLinear),
        (torch.float16, 0.02, HalfLinear),
        (torch.float16, 1e-4, HalfLinear),
        (torch.float32, 0.02, PackedLinear),
        (torch.bfloat16, 1e-6, PackedLinear),
        (torch.bfloat16, 1e5, PackedLinear),
    ],
)
def test_a_float32_layer_keeps_16_bits_only_where_nothing_is_lost(saved, size, kind):
    weight = Weight((torch.randn(4201, 70) * size).to(saved), None, torch.randn(4201) * size)
    layer = make_linear(weight, torch.float32)
    assert type(layer) is kind
    assert layer.nbytes == 4201 * (70 * (2 if kind is HalfLinear else 4) + 4)
    for rows in (1, 9, 300):
        x = torch.randn(rows, 140)[:, :70]
        assert error(layer(x), F.linear(x.double(), weight.data.double(), weight.bias.double())) < 1e-6


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float16])
def test_without_fbgemm_a_float32_layer_still_keeps_16_bits_and_warns_of_nothing(saved, monkeypatch, caplog):
    monkeypatch.setattr(pick_linear, "HAS_FBGEMM", False)
    weight = Weight(torch.randn(4201, 70).to(saved), None, torch.randn(4201))
    layer, x = make_linear(weight, torch.float32), torch.randn(9, 70)
    assert layer.nbytes == weight.nbytes and not caplog.text
    assert error(layer(x), F.linear(x.double(), weight.data.double(), weight.bias.double())) < 1e-6


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("step", [1e-8, 5e-7, 1e-5])
def test_a_float32_layer_keeps_a_trainers_smallest_step(saved, step):
    before = torch.randn(300, 64) / 50
    before[0, 0] = 20
    before = before.to(saved).float()
    assert isinstance(make_linear(Weight(before), torch.float32), HalfLinear) == WITH_FBGEMM
    for rows in (slice(None), slice(-1, None)):
        after = before.clone()
        after[rows] += step
        assert torch.equal(make_linear(Weight(after), torch.float32)(torch.eye(64)).T, after)


def test_fewer_draft_tokens_pay_in_4_bits_than_in_16_and_most_on_a_gpu():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    in_4, in_16, on_gpu = (tokens_per_read(d, torch.float32, bits) for d, bits in [(cpu, 4), (cpu, 16), (gpu, 16)])
    assert 0 < in_4 < in_16 < on_gpu


@pytest.mark.parametrize("inputs", [192, 75])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "kind"), [("int8", INT8), ("fp8", INT8), ("int4", INT4)])
def test_a_quantized_layer_agrees_with_its_reference(name, kind, dtype, inputs, caplog):
    weight = quantize(random_weight(421, inputs, dtype), name)
    layer = make_linear(weight, dtype)
    assert type(layer) is kind and not caplog.text
    own = 8 * 421 if kind is KleidiInt4Linear else 0  # Its format adds a sum and a bias to each row.
    assert layer.nbytes - own < 1.05 * weight.nbytes
    most = kind.FEW_ROWS if kind is Int4Linear else 100  # Beyond those it rounds more, which a test below bounds.
    for rows in (count for count in (1, 3, 9, 40, 100) if count <= most):
        x = torch.randn(rows, 2 * inputs).to(dtype)[:, :inputs]
        before, y = x.clone(), layer(x)
        assert y.dtype == dtype and y.is_contiguous() and torch.equal(x, before)
        assert error(y, QuantizedLinear(weight)(x)) < 0.015


@x86
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_with_vnni_a_large_matrix_gets_onednns_product_but_not_on_zen_4(dtype, monkeypatch, caplog):
    """Without VNNI the product is slower, but gives the same sums, since no pair of weights can saturate it."""
    monkeypatch.setattr(pick_linear, "HAS_VNNI", True)
    monkeypatch.setattr(int8_cpu, "cpu_has", lambda feature: feature == "avx512_bf16")
    monkeypatch.setattr(OnednnInt8Linear, "LEAST_WEIGHTS", 50_000)
    monkeypatch.setattr(pick_linear, "LIKE_ZEN_4", True)
    assert type(make_linear(quantize(random_weight(421, 192, dtype), "int8"), dtype)) is INT8
    monkeypatch.setattr(pick_linear, "LIKE_ZEN_4", False)
    monkeypatch.setattr(int8_cpu, "LEAST_ROWS", 6)
    assert type(make_linear(quantize(random_weight(64, 192, dtype), "int8"), dtype)) is INT8
    weight = quantize(random_weight(421, 192, dtype), "int8")
    layer = make_linear(weight, dtype)
    assert type(layer) is OnednnInt8Linear and layer.nbytes < 1.05 * weight.nbytes and not caplog.text
    for x in (torch.randn(rows, 192).to(dtype) for rows in (1, 3, 40)):
        assert layer(x).dtype == dtype and error(layer(x), QuantizedLinear(weight)(x.float())) < 0.015


@pytest.mark.parametrize("inputs", [64, 75, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [Int4Linear, KleidiInt4Linear, WideningInt4Linear])
def test_a_4_bit_layer_adds_next_to_nothing_to_the_error_of_its_weights(kind, dtype, inputs):
    """Some round their inputs to 8 bits, and for many rows their weights too."""
    full = random_weight(1100, inputs, dtype)  # More than one slab.
    weight = quantize(full, "int4")
    layer = kind(weight)
    for x in (torch.randn(rows, inputs).to(dtype) for rows in (8, 41)):
        y, exact = layer(x), F.linear(x.float(), full.data.float(), full.bias.float())
        assert y.dtype == dtype and y.is_contiguous()
        assert error(y, exact) < 1.03 * error(QuantizedLinear(weight)(x.float()), exact)


@pytest.mark.parametrize(("capability", "kinds"), [((7, 5), 1), ((8, 0), 2), ((8, 9), 3)])
def test_a_card_is_offered_only_the_kernels_that_it_has(capability, kinds, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    by_age = quantized_cuda.CudaInt8Linear, quantized_cuda.CudaInt4Linear, quantized_cuda.CudaFp8Linear
    *kernels, last = pick_linear.tuned_layers(torch.device("cuda"))
    assert set(kernels) == set(by_age[:kinds]) and last is WideningInt4Linear
    assert pick_linear.tuned_layers(torch.device("mps")) == [WideningInt4Linear]


def test_a_groups_levels_leave_no_mean_error_and_less_error_than_spanning_its_range():
    data = torch.randn(2000, 64)
    ours = rotate(widen(quantize(Weight(data), "int4"), slice(None), torch.float32), 64)
    data = rotate(data, 64)
    low, high = data.aminmax(dim=1, keepdim=True)
    step = ((high - low) / 15).bfloat16().float()
    first = (low + high) / 2 - 7.5 * step
    spanned = ((data - first) / step).round() * step + first
    assert ((ours - data).norm(dim=1) <= (spanned - data).norm(dim=1) + 1e-5).all()
    assert (ours - data).mean(1).abs().max() < 1e-5


@pytest.mark.parametrize(("name", "tolerance"), [("int8", 0.012), ("fp8", 0.035), ("int4", 0.09)])
def test_the_quantized_reference_stays_close_to_the_weight_before_rounding(name, tolerance):
    full, x = random_weight(7001, 75), torch.randn(5, 75)  # More than one slab, and padded.
    weight = quantize(full, name)
    assert error(widen(weight, slice(None), torch.float32), full.data) < tolerance
    assert error(QuantizedLinear(weight)(x), Linear(full)(x)) < tolerance


@fbgemm
@pytest.mark.parametrize("shape", [(4200, 1024), (1030, 1100)])
def test_a_large_float32_layer_is_exact(shape):
    weight = random_weight(*shape, torch.bfloat16)
    weight = weight._replace(bias=weight.bias.float())
    layer = make_linear(weight, torch.float32)
    assert type(layer) is HalfLinear
    for rows in (1, 30):
        x = torch.randn(rows, shape[1])
        assert error(layer(x), F.linear(x.double(), weight.data.double(), weight.bias.double())) < 1e-6


@x86
def test_padding_few_rows_for_onednn_changes_no_row(monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU.")
    monkeypatch.setattr("minidist.ops.packed.LEAST_ROWS", 6)
    weight, x = random_weight(96, 64, torch.bfloat16), torch.randn(4, 64).bfloat16()
    layer = PackedLinear(weight)
    for rows in (1, 2, 3):
        assert torch.equal(layer(x[:rows]), layer(x)[:rows])


@x86
def test_int4_takes_under_three_tenths_of_16_bits():
    full = random_weight(512, 2048, torch.bfloat16)._replace(bias=None)
    assert make_linear(quantize(full, "int4"), torch.float32).nbytes < 0.3 * full.nbytes


def test_int4_keeps_groups_that_are_constant_or_empty():
    data = torch.cat([torch.zeros(2, 64), torch.full((2, 64), 0.37), torch.full((2, 64), -1e-6)], dim=1)[:, :127]
    torch.testing.assert_close(
        widen(quantize(Weight(data), "int4"), slice(None), torch.float32), data, atol=0.05, rtol=0
    )


@pytest.mark.parametrize("rows", [5, 150])
def test_in_four_bits_a_rows_result_does_not_depend_on_what_its_neighbours_hold(rows):
    layer = make_linear(quantize(random_weight(300, 576), "int4"), torch.float32)
    x = torch.randn(rows, 576)
    others = x * 1000
    others[0], others[1], others[2] = x[0], torch.nan, torch.inf
    assert torch.equal(layer(others)[0], layer(x)[0])


@pytest.mark.parametrize("kind", INTEGER_LAYERS)
def test_in_eight_bits_a_rows_result_does_not_depend_on_its_neighbours(kind):
    layer = kind(quantize(random_weight(96, 576), "int8"))
    x = torch.randn(150, 576) * 10 ** torch.linspace(-3, 3, 150)[:, None]
    x[1], x[2], x[3] = 0, torch.nan, torch.inf
    alone = torch.cat([layer(row) for row in x.split(1)])
    assert alone[[0, 1, *range(4, 150)]].isfinite().all() and alone[2].isnan().all()
    sizes = alone.abs().amax(1, keepdim=True)
    for rows in (2, 5, 16, 150):  # A shared scale would show as 1e-2. The outliers' float sums differ in the last bit.
        ours = layer(x[:rows]) / sizes[:rows]
        torch.testing.assert_close(ours, (alone / sizes)[:rows], rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("kind", INTEGER_LAYERS)
def test_integer_sums_never_saturate(kind):
    """After the rotation, every weight and every activation is as large as it can be, with the worst signs."""
    signs = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, 0, 1, 0]]).repeat(1, 16)
    worst = rotate(torch.cat([signs, -signs]), 64)
    weight = quantize(Weight(worst), "int8")
    assert error(kind(weight)(worst), QuantizedLinear(weight)(worst)) < 1e-5


def test_a_peak_in_bf16_never_wraps_around():
    peaks = torch.arange(128, 256).bfloat16()  # Every mantissa.
    steps = (peaks.float() / 127).bfloat16()
    assert (peaks / steps).max() == 127.5
    assert int8_cpu.to_bytes(peaks / steps).min() >= 254 and int8_cpu.to_bytes(-peaks / steps).max() <= 2


@pytest.mark.parametrize("number", [-8, 7])
def test_4_bits_that_are_unpacked_to_8_never_saturate(number):
    numbers = torch.full((64, 64), number, dtype=torch.int8)
    weight = Weight(to_nibbles(numbers), torch.rand(64, 1).bfloat16().float(), rotation=64)
    x = torch.ones(50, 64)  # The rotation leaves a constant row as it is.
    assert error(Int4Linear(weight)(x), QuantizedLinear(weight)(x)) < 0.01


@pytest.mark.parametrize("kind", INTEGER_LAYERS)
def test_one_huge_channel_does_not_drown_the_others(kind):
    weight, x = random_weight(64, 256), torch.randn(8, 256)
    weight.data[:, 5], x[:, 5] = 0, 200  # Without the rotation, most other channels would round to zero.
    weight = quantize(weight, "int8")
    assert 5 not in weight.outlier_inputs
    assert error(kind(weight)(x), QuantizedLinear(weight)(x)) < 0.08


@pytest.mark.parametrize(("name", "tolerance"), [("int8", 0.1), ("int4", 0.5)])
def test_an_input_that_feeds_a_huge_weight_is_not_rounded_at_all(name, tolerance):
    full, x = random_weight(64, 256, torch.bfloat16), torch.randn(8, 256)
    full.data[9, 5], x[:, 5] = 8, 3000
    weight = quantize(full, name)
    assert torch.equal(widen(weight, slice(None), torch.bfloat16)[:, 5], full.data[:, 5])
    expected = F.linear(x, full.data.float(), full.bias.float())
    assert (make_linear(weight, torch.float32)(x) - expected).abs().max() < tolerance  # Beside outputs of up to 24,000.


def test_every_fp8_number_widens_to_its_own_value():
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8)
    numbers = numbers[numbers.float().isfinite()][None]
    assert torch.equal(dequantize(Weight(numbers, torch.ones(1, 1)), slice(None), torch.float32), numbers.float())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("seed", range(6))
def test_groups_of_any_size_and_order_keep_their_own_scales(seed, bits):
    torch.manual_seed(seed)
    inputs, count = int(torch.randint(1, 400, ())), int(torch.randint(1, 7, ()))
    group_of = torch.randint(count, (inputs,))
    group_of = group_of.sort().values if seed % 2 else group_of
    numbers, zero = (
        torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (21, n), dtype=torch.int8) for n in (inputs, count)
    )
    scale, x = torch.rand(21, count), torch.randn(3, inputs)
    expected = (numbers.float() - zero[:, group_of]) * scale[:, group_of]
    weight = from_groups(numbers, bits, scale, zero, group_of)
    assert torch.equal(widen(weight, slice(None), torch.float32), expected)
    assert error(make_linear(weight, torch.float32, exact=True)(x), x @ expected.T) < 1e-6
    assert error(make_linear(weight, torch.float32)(x), x @ expected.T) < 0.02
    assert error(make_linear(weight, torch.float32)(x.repeat(20, 1))[:3], x @ expected.T) < 0.02
    if bits == 4:
        assert error(WideningInt4Linear(weight)(x), x @ expected.T) < 1e-6


@x86
def test_slower_layers_run_where_the_private_ops_are_missing(monkeypatch, probe_again, caplog):
    for library in ("mkldnn", "onednn", "quantized"):
        monkeypatch.setattr(torch.ops, library, object())
    assert type(make_linear(Weight(torch.eye(4)), torch.float32)) is Linear
    weight = quantize(random_weight(421, 75), "int8")
    layer = make_linear(weight, torch.float32)
    assert type(layer) is WideningInt8Linear and f"Not using {INT8.__name__}" in caplog.text
    for x in (torch.randn(rows, 75) for rows in (1, 9, 40)):
        assert error(layer(x), QuantizedLinear(weight)(x)) < 0.01


@pytest.mark.skipif(sys.platform == "win32", reason="This op is not used on Windows.")
def test_an_op_that_gives_wrong_answers_is_dropped_with_a_log_line(monkeypatch, probe_again, caplog):
    real = torch._weight_int4pack_mm_for_cpu
    monkeypatch.setattr(torch, "_weight_int4pack_mm_for_cpu", lambda *arguments: real(*arguments) * 1.1)
    weight = quantize(random_weight(32, 64), "int4")._replace(rotation=0)  # As in a checkpoint.
    assert type(make_linear(weight, torch.float32)) is QuantizedLinear
    assert "Not using Int4Linear" in caplog.text


def test_plain_ops_means_the_references(monkeypatch):
    monkeypatch.setenv("MINIDIST_PLAIN_OPS", "1")
    weight = random_weight(32, 64)
    assert type(make_linear(weight, torch.float32)) is Linear
    assert type(make_linear(quantize(weight, "int8"), torch.float32)) is QuantizedLinear


@pytest.mark.parametrize("shape", [(1, 64), (9, 64), (9, 3, 64)])
@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e4])
def test_the_short_norm_agrees_with_torchs(shape, size):
    x, weight = torch.randn(shape) * size, torch.randn(64)
    norm = rms_norm(weight, 1e-5)
    assert type(norm) is ShortRMSNorm
    torch.testing.assert_close(norm(x), F.rms_norm(x, (64,), weight, 1e-5))


def test_grouped_experts_agree_with_the_loop_and_never_wait_for_the_device():
    def mixture(grouped, device, dtype):
        torch.manual_seed(0)
        router, *matrices = (Weight((torch.randn(n, 16) / 4).to(device, dtype)) for n in [8] + [32, 16] * 8)
        weights = [matrices[i : i + 2] for i in range(0, 16, 2)]
        looped = LoopedExperts([MLP(*map(Linear, expert), "silu", True) for expert in weights])
        layer = Mixture(Linear(router), GroupedExperts(weights, "silu") if grouped else looped, 2, True, None, None)
        return layer(torch.randn(3, 16).to(device, dtype))

    torch.testing.assert_close(mixture(True, "cpu", torch.float32), mixture(False, "cpu", torch.float32))
    assert mixture(True, "meta", torch.bfloat16).shape == (3, 16)


def test_a_grouped_product_that_gives_wrong_answers_is_dropped(monkeypatch):
    probe, real = grouping_works.__wrapped__, F.grouped_mm
    assert probe(torch.device("cpu"))
    monkeypatch.setattr(F, "grouped_mm", lambda x, stack, offs: real(x, stack, offs=offs).flip(0))
    assert not probe(torch.device("cpu"))
