"""Every quantized format on a real card."""

import pytest
import torch

from minidist.ops.pick_linear import tuned_layers, works
from tests import quantized
from tests.tiny import assert_matches, greedy, prompts, save_model

pytestmark = pytest.mark.gpu
BATCH = prompts(3, 41, 50)


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.25), ("float32", 1e-3)])
@pytest.mark.parametrize("name", quantized.CHECKPOINTS)
def test_a_quantized_checkpoint_gives_its_own_tool_s_log_probabilities(start, name, dtype, tolerance):
    with start(quantized.folder(name), dtype=dtype, max_model_len=128) as llm:
        assert quantized.largest_error(llm, name) < tolerance


@pytest.mark.parametrize("name", quantized.ROUNDED)
def test_what_the_engine_rounds_stays_within_that_formats_own_tolerance(start, model, name):
    options, tolerance = quantized.ROUNDED[name]
    with start(dtype="auto", **options) as llm:
        assert quantized.mean_error(llm, model) < tolerance


def test_grouped_experts_stay_close(start, tmp_path):
    folder = save_model(tmp_path, "mixtral", num_experts_per_tok=4)
    with start(folder, dtype="auto") as llm:
        assert_matches(folder, llm.generate(BATCH, greedy(30)), tolerance=0.5)


def test_a_recent_card_has_every_quantized_product():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 products need compute capability 8.9.")
    device = torch.device("cuda", 0)
    assert [kind for kind in tuned_layers(device) if not works(kind, device, torch.bfloat16)] == []
