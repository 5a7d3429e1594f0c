"""New weights in a running rank. They come through the same loader as the first, so every layout and format works."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from minidist.common.errors import InvalidArgument
from minidist.common.plans import Ready
from minidist.model.decoder import Decoder
from minidist.platform.devices import release_cached_memory
from minidist.platform.host import settle_allocator
from minidist.worker.runner import ModelRunner
from minidist.worker.worker import Worker


@dataclass
class Reloader:
    worker: Worker
    ready: Ready
    load_model: Callable[[tuple[str, ...], Decoder], Decoder]
    make_runner: Callable[[Decoder], ModelRunner]
    _models: tuple[Decoder, ...] = ()  # The old one, and then the new one.

    @torch.inference_mode()
    def load(self, updates: tuple[str, ...]) -> str | None:
        """Returns the reason if it fails. What the pools hold will be of no use, so they make room meanwhile."""
        self._models = (self.worker.runner.model,)
        self.worker.runner.close()
        release_cached_memory()
        try:
            self._models += (self.load_model(updates, self._models[0]),)
        except Exception as error:
            return str(error) if isinstance(error, InvalidArgument) else f"{type(error).__name__}: {error}"
        return None

    @torch.inference_mode()
    def switch(self, to_new: bool) -> Ready:
        model, self._models = self._models[to_new], ()
        release_cached_memory()
        settle_allocator()
        self.worker.runner = self.make_runner(model)
        return self.ready._replace(weights_digest=model.digest)
