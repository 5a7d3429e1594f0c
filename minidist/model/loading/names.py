"""One name for each tensor, however it arrives.

A tensor may be spelled one way in a model's files, and other ways in a `state_dict()` or an adapter. Everything is
renamed as it comes in, so that a newer tensor always takes the place of the older one.
"""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Protocol

from torch import Tensor

from minidist.common.spec import ModelSpec
from minidist.model.loading.stored import Stored, unwrapped


class Naming(Protocol):
    ties: list[list[str]]  # Tensors that the config makes one. A name that ends in a dot is a whole module.

    def name(self, key: str) -> str:
        """For a tensor that only needs renaming."""

    def named(self, tensors: list[Stored]) -> Iterator[tuple[str, Stored]]:
        """The tensors of one folder, cut or joined into those that the model has."""


class DecoderNaming:
    """Our decoder goes by the spec's `WeightNames`. A `state_dict()` stacks a layer's experts, and we part them."""

    def __init__(self, spec: ModelSpec) -> None:
        self._names, self._experts = spec.names, spec.experts
        ends = [f"{spec.names.prefix}{spec.names.embedding}.", f"{spec.names.head}."]
        self.ties = [ends] if spec.tied_embeddings else []

    def name(self, key: str) -> str:
        return self._names.canonical(unwrapped(key))

    def named(self, tensors: list[Stored]) -> Iterator[tuple[str, Stored]]:
        for stored in tensors:
            name = self.name(stored.key)
            stack = re.fullmatch(r"(.*\.experts\.)(gate_up_proj|down_proj)(_scale.*)?", name)
            if not (stack and self._experts and stored.tensor().shape[:1] == (self._experts.count,)):
                yield name, stored
                continue
            (gate, up, down), (at, which, suffix) = self._names.expert_parts, stack.groups("")
            parts = [(down, None)] if which == "down_proj" else [(gate, 0), (up, 1)]
            for (part, half), expert in itertools.product(parts, range(self._experts.count)):
                tensor = partial(_of_expert, stored, expert, half)
                yield f"{at}{expert}.{part}.weight{suffix}", stored._replace(tensor=tensor)


def _of_expert(stack: Stored, expert: int, half: int | None) -> Tensor:
    """The gate's rows lie above up's. A scale may be one for both."""
    tensor = stack.tensor()[expert]
    return tensor.chunk(2)[half] if half is not None and tensor.ndim == 2 and len(tensor) > 1 else tensor
