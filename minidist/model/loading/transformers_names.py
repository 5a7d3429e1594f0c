"""For a model in transformers' class, a tensor's one name is the one in its `state_dict()`.

Files may use other names, or keep a tensor in pieces, such as one for each expert. transformers has rules for both.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from minidist.common.errors import InvalidArgument
from minidist.model.loading.stored import Stored, unwrapped


class TransformersNaming:
    def __init__(self, model: Any) -> None:
        self._model, own = model, model.state_dict(keep_vars=True)
        self._shapes = {name: tensor.shape for name, tensor in own.items()}
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_config, names_of = model.get_expanded_tied_weights_keys(all_submodels=True), defaultdict(list)
        for name, tensor in own.items():
            names_of[own.get(by_config.get(name), tensor)].append(name)
        self.ties = [names for names in names_of.values() if len(names) > 1]

    def name(self, key: str) -> str:
        key = unwrapped(key)
        return key if key in self._shapes else self._rename(key, [])[0]

    def named(self, tensors: list[Stored]) -> Iterator[tuple[str, Stored]]:
        keyed = sorted(((unwrapped(stored.key), stored) for stored in tensors), key=lambda k: dot_natural_key(k[0]))
        if all(key in self._shapes for key, _ in keyed):  # A state_dict(). The rules are not meant for one.
            yield from keyed
            return
        pieces = defaultdict(list)
        for key, stored in keyed:
            name, pattern = self._rename(key, self._converters)
            if name not in self._shapes:
                yield key, stored
            elif pattern is None:
                yield name, stored
            else:
                pieces[name].append((pattern, stored))
        for name in pieces:
            yield from self._convert(name, pieces[name])

    def _rename(self, key: str, converters: list[WeightConverter]) -> tuple[str, str | None]:
        """Also gives the pattern of the converter that the tensor needs, if any."""
        return rename_source_key(key, self._renamings, converters, self._model.base_model_prefix, self._shapes)

    def _convert(self, name: str, pieces: list[tuple[str, Stored]]) -> Iterator[tuple[str, Stored]]:
        pattern, first = pieces[0]
        converter: Any = copy.deepcopy([rule for rule in self._converters if pattern in rule.source_patterns][-1])
        for pattern, stored in pieces:
            converter.add_tensor(name, stored.key, pattern, stored.tensor())
        try:
            made = converter.convert(name, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError):
            made = {}
        made = {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}
        if not made or any(tensor.shape != self._shapes.get(name) for name, tensor in made.items()):
            message = f"transformers makes {name}, of shape {list(self._shapes[name])}, from tensors like {first.key}."
            raise InvalidArgument(f"{message} Those that were given do not make it up. Give them all, or give {name}.")
        return ((name, first._replace(tensor=tensor.detach)) for name, tensor in made.items())
