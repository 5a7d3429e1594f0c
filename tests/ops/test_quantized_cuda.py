"""The GPU's quantized layers on a CPU, against stand-ins that assert what torch's CUDA kernels demand."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minidist.ops import pick_linear
from minidist.ops.pick_linear import make_linear
from minidist.ops.quantized import QuantizedLinear
from minidist.ops.quantized_cuda import CudaFp8Linear, CudaInt4Linear, CudaInt8Linear
from minidist.ops.weight import FP8, Weight, from_groups, quantize

KINDS = {"int8": CudaInt8Linear, "fp8": CudaFp8Linear, "int4": CudaInt4Linear}
FASTEST_FIRST = [CudaFp8Linear, CudaInt8Linear, CudaInt4Linear]


def int_mm(a, b):
    assert a.dtype == b.dtype == torch.int8
    assert a.shape[0] > 16 and a.shape[1] % 8 == 0 and b.shape[1] % 8 == 0
    assert a.is_contiguous() and b.T.is_contiguous()  # The layout for which cuBLASLt has integer kernels.
    return a.int() @ b.int()


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    assert a.dtype == b.dtype == FP8 and out_dtype == torch.bfloat16
    assert a.is_contiguous() and b.T.is_contiguous() and b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0
    assert scale_a.shape == (a.shape[0], 1) and scale_b.shape == (1, b.shape[1])
    assert all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in (scale_a, scale_b))
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


def convert_weight_to_int4pack(pairs, tiles):
    outputs, inputs = pairs.shape[0], 2 * pairs.shape[1]
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous()
    assert tiles in (2, 4, 8) and inputs % (16 * tiles) == 0 and outputs % 8 == 0
    return pairs.view(torch.int32).view(outputs // 8, inputs // (16 * tiles), 32, tiles // 2)


def weight_int4pack_mm(x, packed, group_size, scales):
    outputs, inputs = 8 * len(packed), x.shape[1]
    assert x.dtype == scales.dtype == torch.bfloat16 and x.is_contiguous() and scales.is_contiguous()
    assert group_size in (32, 64, 128, 256) and inputs % group_size == 0
    assert scales.shape == (inputs // group_size, outputs, 2)
    pairs = packed.view(outputs, -1).view(torch.uint8)
    numbers = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(outputs, inputs)  # The even input is the high half.
    scale, offset = scales.float().repeat_interleave(group_size, dim=0).unbind(-1)
    return (x.float() @ ((numbers.T.float() - 8) * scale + offset)).bfloat16()


@pytest.fixture
def card(monkeypatch):
    torch.manual_seed(0)
    for stand_in in (int_mm, scaled_mm, convert_weight_to_int4pack, weight_int4pack_mm):
        monkeypatch.setattr(torch, f"_{stand_in.__name__}", stand_in)
    monkeypatch.setattr(pick_linear, "tuned_layers", lambda device: FASTEST_FIRST)
    pick_linear.works.cache_clear()
    yield
    pick_linear.works.cache_clear()


def check(weight, inputs, dtype, kind):
    layer = make_linear(weight, dtype)
    assert type(layer) is kind
    for rows in (1, 16, 17, 70):
        x = torch.randn(rows, 2 * inputs).to(dtype)[:, :inputs]
        y, expected = layer(x), QuantizedLinear(weight)(x.float())
        assert y.dtype == dtype and y.is_contiguous()
        assert (y - expected).norm() < (0.04 if kind is CudaFp8Linear else 0.02) * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(96, 256), (48, 75), (51, 192)])
@pytest.mark.parametrize("name", KINDS)
def test_a_layer_meets_its_kernels_demands_and_agrees_with_its_reference(card, name, shape, dtype):
    weight = quantize(Weight(torch.randn(shape), None, torch.randn(shape[0]).to(dtype)), name)
    check(weight, shape[1], dtype, CudaInt8Linear if name == "fp8" and shape[0] % 16 else KINDS[name])


def test_scattered_groups_with_zeros_and_fp8_blocks_reach_a_kernel(card):
    numbers, zero = (torch.randint(-8, 8, (48, count), dtype=torch.int8) for count in (200, 3))
    scale = torch.rand(48, 3)
    check(from_groups(numbers, 4, scale, zero, torch.randint(3, (200,))), 200, torch.bfloat16, CudaInt4Linear)
    blocks = from_groups(torch.randn(48, 200).to(FP8), 8, scale, None, torch.arange(200) // 128)
    check(blocks, 200, torch.bfloat16, CudaInt8Linear)


@pytest.mark.parametrize(
    ("name", "op", "instead"),
    [
        ("fp8", "_scaled_mm", CudaInt8Linear),
        ("int8", "_int_mm", QuantizedLinear),
        ("int4", "_weight_int4pack_mm", QuantizedLinear),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_an_op_that_the_card_lacks_or_gets_wrong_is_dropped_with_one_log_line(
    card, monkeypatch, caplog, fault, name, op, instead
):
    def broken(*arguments, real=getattr(torch, op), **named):  # noqa: B008
        if fault == "missing":
            raise RuntimeError("no kernel for this card")
        return real(*arguments, **named).roll(1, dims=1)

    monkeypatch.setattr(torch, op, broken)
    for _ in range(2):
        check(quantize(Weight(torch.randn(32, 64)), name), 64, torch.bfloat16, instead)
    assert caplog.text.count(f"Not using {KINDS[name].__name__}") == 1


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_layer_never_waits_for_the_device_nor_widens_its_weight_to_32_bits(monkeypatch, name, exact):
    """The meta device has no data, so anything that would read a result raises there."""
    results = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), named=None):
            result = op(*arguments, **named or {})
            results.extend([] if op.is_view else [result])
            return result

    def int4_on_meta(x, packed, group_size, scales):  # torch's own takes only fake tensors.
        return x.new_empty(len(x), 8 * len(packed))

    monkeypatch.setattr(torch, "_weight_int4pack_mm", int4_on_meta)
    monkeypatch.setattr(pick_linear, "works", lambda *_: True)
    monkeypatch.setattr(pick_linear, "tuned_layers", lambda device: FASTEST_FIRST)
    weight = quantize(Weight(torch.empty(1024, 1000, device="meta")), name)
    layer = make_linear(weight, torch.bfloat16, exact)
    assert type(layer) is (QuantizedLinear if exact else KINDS[name])
    with Record():
        assert layer(torch.empty(2, 1000, device="meta", dtype=torch.bfloat16)).shape == (2, 1024)
    as_large_as_the_weight = {result.itemsize for result in results if result.numel() >= 1024 * 500}
    assert max(as_large_as_the_weight, default=0) == (2 if exact else 0)
