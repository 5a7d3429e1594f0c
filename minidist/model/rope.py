"""Rotary positions. Each pair of a head's channels is a complex number, turned by position * frequency."""

import math
from typing import Any

import torch
from torch import Tensor


class Rope:
    def __init__(self, settings: dict[str, Any], head_dim: int, device: torch.device) -> None:
        frequencies = 1 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
        # A longer context is reached by slowing frequencies down. The kinds differ in which ones they slow.
        kind, factor = settings["rope_type"], settings.get("factor") or 1.0
        slowed, self.magnitude = torch.full_like(frequencies, float(kind == "linear")), 1.0
        if kind == "llama3":
            turns = frequencies * settings["original_max_position_embeddings"] / (2 * math.pi)
            slowed = 1 - _ramp(turns, settings["low_freq_factor"], settings["high_freq_factor"])
        elif kind == "yarn":
            slowed, self.magnitude = _yarn(settings, head_dim, factor)
        self.frequencies = torch.lerp(frequencies, frequencies / factor, slowed).to(device)

    def __call__(self, positions: Tensor) -> Tensor:
        """positions: [T]. Returns the complex factors [T, 1, D / 2], which every layer of the step reuses."""
        angles = positions[:, None, None] * self.frequencies
        return torch.complex(angles.cos() * self.magnitude, angles.sin() * self.magnitude)


def pair_channels(weight: Tensor, head_dim: int) -> Tensor:
    """Checkpoints pair channel i with i + D / 2. Reorder a q or k weight's rows so that each pair is adjacent."""
    return torch.unflatten(weight, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / ((high - low) or 0.001)).clamp(0, 1)


def _yarn(settings: dict[str, Any], head_dim: int, factor: float) -> tuple[Tensor, float]:
    def pair_that_makes(turns: float) -> float:
        period = settings["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return head_dim * math.log(period) / (2 * math.log(settings["rope_theta"]))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = pair_that_makes(settings.get("beta_fast") or 32), pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    slowed = _ramp(torch.arange(head_dim // 2).float(), max(low, 0), min(high, head_dim - 1))
    top, bottom = settings.get("mscale"), settings.get("mscale_all_dim")
    return slowed, settings.get("attention_factor") or (gain(top) / gain(bottom) if top and bottom else gain(1))
