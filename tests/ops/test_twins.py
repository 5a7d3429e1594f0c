"""Linear layers, norms and experts against their plain twins."""

import pytest
import torch
import torch.nn.functional as F

from minidist.model.decoder import MLP, Mixture
from minidist.ops import linear
from minidist.ops.experts import GroupedExperts, LoopedExperts
from minidist.ops.linear import Linear, Weight
from minidist.ops.norm import rms_norm
from minidist.ops.quantized import QuantizedLinear, make_linear, quantize


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(ours, exact):
    return ((ours.float() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("rows", [1, 3, 9, 40])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_chosen_linear_layer_agrees_with_its_twin(dtype, quantized, rows):
    weight = Weight(torch.randn(4201, 64).to(dtype) / 8, None, torch.randn(4201).to(dtype))
    weight = quantize(weight, "int8") if quantized else weight
    fast, plain = make_linear(weight, dtype), (QuantizedLinear if quantized else Linear)(weight)
    x = torch.randn(rows, 64).to(dtype)
    assert error(fast(x), plain(x).float()) < (1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("rows", [1, 9, 300])
@pytest.mark.parametrize(
    ("saved", "size", "halved"),
    [
        (torch.bfloat16, 0.02, True),
        (torch.float16, 0.02, True),
        (torch.float32, 0.02, False),
        (torch.bfloat16, 1e-6, False),
        (torch.bfloat16, 1e5, False),
    ],
)
def test_a_float32_layer_keeps_16_bits_only_where_nothing_is_lost(saved, size, halved, rows):
    weight = Weight((torch.randn(4201, 70) * size).to(saved).float(), None, torch.randn(4201) * size)
    layer, x = make_linear(weight, torch.float32), torch.randn(rows, 140)[:, :70]
    assert (layer.nbytes < 0.6 * weight.nbytes) == (halved and linear.works(linear.HalfLinear, torch.float32))
    assert error(layer(x), F.linear(x.double(), weight.data.double(), weight.bias.double())) < 1e-6


def test_the_plain_layer_runs_where_the_private_ops_are_missing(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(torch.ops, "quantized", object())
    linear.works.cache_clear()
    try:
        assert type(make_linear(Weight(torch.eye(4)), torch.float32)) is Linear
    finally:
        linear.works.cache_clear()


@pytest.mark.parametrize("shape", [(1, 64), (9, 64), (9, 3, 64)])
@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e4])
def test_the_short_norm_agrees_with_torchs(shape, size):
    x, weight = torch.randn(shape) * size, torch.randn(64)
    torch.testing.assert_close(rms_norm(weight, 1e-5)(x), F.rms_norm(x, (64,), weight, 1e-5))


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
