"""Loads one rank's part of a model."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from minidist.common.errors import InvalidArgument
from minidist.common.plans import Assignment
from minidist.model.decoder import Decoder
from minidist.model.loading.builder import Builder
from minidist.model.loading.checkpoint import Checkpoint, DummyCheckpoint
from minidist.model.loading.files import ModelFiles, find_model, read_json
from minidist.model.loading.lora import AdaptedCheckpoint
from minidist.model.loading.matrices import WeightReader
from minidist.model.loading.quantization_config import bytes_per_weight
from minidist.model.support import check_fields_honoured
from minidist.ops.pick_linear import keeps_16_bits
from minidist.parallel.groups import Group
from minidist.parallel.tensor import Shard
from minidist.platform.heartbeat import Heartbeat

log = logging.getLogger(__name__)


def load_model(
    assignment: Assignment,
    device: torch.device,
    dtype: torch.dtype,
    tp: Group,
    heartbeat: Heartbeat,
    check_fits: Callable[[int], None],
    before: dict[str, int] | None = None,
) -> Decoder:
    """For an update, `before` has the checksums of the model that is running."""
    options, spec = assignment.options, assignment.spec
    shard = Shard(spec, assignment.layout, assignment.rank)
    stays_narrow = spec.saved_dtype in ("bfloat16", "float16") and keeps_16_bits(device, dtype)
    width = bytes_per_weight(spec.quantization_config, options.rounding, 2 if stays_narrow else dtype.itemsize)
    check_fits(int(shard.num_parameters * (dtype.itemsize if spec.traced else width)))  # transformers widens it whole.

    checkpoint: Checkpoint = DummyCheckpoint(spec, device)
    if options.load_format != "dummy":
        files = find_model(assignment.model, options, spec.names.unused)
        files.fetch_weights()
        checkpoint = (AdaptedCheckpoint if files.adapter_config else Checkpoint)(files, spec)
    for folder in map(Path, assignment.updates):
        checkpoint.update(ModelFiles(folder, folder, spec.names.unused))
    reader = WeightReader(
        checkpoint, dtype, device, options.rounding, spec.quantization_config, options.dtype == "float32"
    )
    if spec.traced:
        from minidist.model.loading.transformers_model import load_through_transformers  # Importing it takes seconds.

        model: Decoder = load_through_transformers(find_model(assignment.model, options), reader, shard, heartbeat)
    else:
        builder = Builder(Decoder(shard, dtype, tp, heartbeat), reader)
        # Ranks that share a terminal would write over each other's bars. The driver logs who is still loading.
        has_bar = assignment.local_rank == 0 and not assignment.updates and log.isEnabledFor(logging.INFO)
        model = builder.build("Loading weights" if has_bar else None)
        if shard.tp_rank == 0:  # That rank reads a part of all its stage's tensors.
            checkpoint.check_all_read(builder.left_to_others())
        if isinstance(checkpoint.folder, Path):
            check_fields_honoured(read_json(checkpoint.folder / "config.json"), spec)
    if before and (
        moved := [n for n, c in checkpoint.checksums.items() if before.get(n, c) != c and n not in checkpoint.changed]
    ):
        raise InvalidArgument(f"{moved[0]} was not given, but its file has changed since it was loaded. Give it too.")
    model.checksums |= checkpoint.checksums
    return model
