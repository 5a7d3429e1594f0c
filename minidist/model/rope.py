"""The frequencies of rotary positions. A longer context is reached by slowing some down; the kinds differ in which."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from minidist.common.validation import Json
from minidist.ops.rope import Rope


def rotated_channels(settings: Json, head_dim: int) -> int:
    return int(head_dim * (settings.get("partial_rotary_factor") or 1))


def make_rope(settings: Json, head_dim: int, device: torch.device) -> Rope:
    dim = rotated_channels(settings, head_dim)
    frequencies = 1 / settings["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    frequencies, magnitude = SCALINGS[settings["rope_type"]](frequencies, settings)
    magnitudes = torch.full_like(frequencies, magnitude)
    unrotated = (0, (head_dim - dim) // 2)
    return Rope(F.pad(frequencies, unrotated).to(device), F.pad(magnitudes, unrotated, value=1).to(device))


def _default(frequencies: Tensor, settings: Json) -> tuple[Tensor, float]:
    return frequencies, 1.0


def _linear(frequencies: Tensor, settings: Json) -> tuple[Tensor, float]:
    return frequencies / settings["factor"], 1.0


def _llama3(frequencies: Tensor, settings: Json) -> tuple[Tensor, float]:
    """Slow the pairs that make few turns in the original context."""
    turns = frequencies * settings["original_max_position_embeddings"] / (2 * math.pi)
    slowed = 1 - _ramp(turns, settings["low_freq_factor"], settings["high_freq_factor"])
    return torch.lerp(frequencies, frequencies / settings["factor"], slowed), 1.0


def _yarn(frequencies: Tensor, settings: Json) -> tuple[Tensor, float]:
    """Much the same, and attention is made sharper."""
    dim, factor = 2 * len(frequencies), settings["factor"]

    def pair_that_makes(turns: float) -> float:
        period = settings["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return dim * math.log(period) / (2 * math.log(settings["rope_theta"]))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = pair_that_makes(settings.get("beta_fast") or 32), pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    slowed = _ramp(torch.arange(dim // 2).float(), max(low, 0), min(high, dim - 1))
    top, bottom = settings.get("mscale"), settings.get("mscale_all_dim")
    magnitude = settings.get("attention_factor") or (gain(top) / gain(bottom) if top and bottom else gain(1))
    return torch.lerp(frequencies, frequencies / factor, slowed), magnitude


def _longrope(frequencies: Tensor, settings: Json) -> tuple[Tensor, float]:
    """Each pair has a factor of its own. These are the ones for the original context, to which we keep."""
    stretch = math.log(max(settings["factor"], 1)) / math.log(settings["original_max_position_embeddings"])
    magnitude = settings.get("attention_factor") or math.sqrt(1 + stretch)
    return frequencies / torch.tensor(settings["short_factor"]), magnitude


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / ((high - low) or 0.001)).clamp(0, 1)


SCALINGS = {"default": _default, "linear": _linear, "llama3": _llama3, "yarn": _yarn, "longrope": _longrope}
