"""Loads one rank's part of a model."""

import logging
from pathlib import Path

import torch

from minidist.common.errors import InvalidArgument
from minidist.common.plans import Assignment
from minidist.model.decoder import Decoder
from minidist.model.loading.builder import Builder
from minidist.model.loading.checkpoint import Checkpoint, DummyCheckpoint
from minidist.model.loading.files import find_model, read_json
from minidist.model.loading.matrices import WeightReader
from minidist.model.loading.quantization_config import bytes_per_weight, stored_bits
from minidist.model.support import check_fields_honoured, text_fields
from minidist.ops.packed import HAS_FBGEMM, ON_X86
from minidist.ops.pick_linear import keeps_16_bits
from minidist.parallel.groups import Group
from minidist.parallel.tensor import Shard
from minidist.platform import tuned
from minidist.platform.heartbeat import Heartbeat

log = logging.getLogger(__name__)


def expected_weight_bytes(assignment: Assignment, device: torch.device, dtype: torch.dtype) -> int:
    """About what the rank's weights will take. Only the config is needed."""
    spec, shard = assignment.spec, Shard(assignment.spec, assignment.layout, assignment.rank)
    if spec.traced:  # transformers holds it whole and wide, until its layers are replaced.
        return shard.num_parameters * dtype.itemsize
    is_as_saved = not (spec.has_adapter or assignment.updates)  # Merged or trained weights need all their bits.
    stays_narrow = is_as_saved and spec.saved_dtype in ("bfloat16", "float16") and keeps_16_bits(device, dtype)
    width = bytes_per_weight(
        spec.quantization_config, assignment.options.rounding, 2 if stays_narrow else dtype.itemsize
    )
    is_widened = stays_narrow and not HAS_FBGEMM and not assignment.options.rounding  # It is then used as it is.
    # On x86 a layer has a layout of its own, so a tied head is a second copy of the embedding.
    is_laid_out = device.type == "cpu" and ON_X86 and tuned() and not is_widened
    has_copy = spec.tied_embeddings and assignment.layout.pp == 1 and is_laid_out
    return int((shard.num_parameters + has_copy * spec.embedding_parameters // assignment.layout.tp) * width)


def load_model(
    assignment: Assignment,
    device: torch.device,
    dtype: torch.dtype,
    tp: Group,
    heartbeat: Heartbeat,
    before: dict[str, int] | None = None,
) -> Decoder:
    """For an update, `before` has the checksums of the model that is running."""
    options, spec = assignment.options, assignment.spec
    shard = Shard(spec, assignment.layout, assignment.rank)

    is_dummy, rounding = options.load_format == "dummy", options.rounding
    if is_dummy and spec.quantization_config and not (rounding or assignment.updates):
        rounding = {4: "int4", 8: "int8"}.get(stored_bits(spec.quantization_config))  # As small as the real weights.
    files = find_model(assignment.model, options, spec.names.unused) if spec.traced or not is_dummy else None
    if files and not is_dummy:
        files.fetch_weights()

    if files and spec.traced:
        from minidist.model.loading import transformers_model  # Importing it takes seconds.

        theirs, checkpoint = transformers_model.open_model(files, spec, dtype, is_dummy)
    else:
        checkpoint = Checkpoint(files, spec) if files else DummyCheckpoint(spec, device)
    for folder in assignment.updates:
        checkpoint.update(Path(folder))
    reader = WeightReader(checkpoint, dtype, device, rounding, spec.quantization_config, options.dtype == "float32")
    if spec.traced:
        model: Decoder = transformers_model.make_decoder(theirs, reader, shard, heartbeat)
    else:
        builder = Builder(Decoder(shard, dtype, tp, heartbeat), reader)
        # Ranks that share a terminal would write over each other's bars. The driver logs who is still loading.
        has_bar = assignment.local_rank == 0 and not assignment.updates and log.isEnabledFor(logging.INFO)
        model = builder.build("Loading weights" if has_bar else None)
        if shard.tp_rank == 0:  # That rank reads a part of all its stage's tensors.
            checkpoint.check_all_read(builder.left_to_others())
        if files:
            check_fields_honoured(text_fields(read_json(files.base / "config.json")), spec)
    for name, checksum in checkpoint.checksums.items():
        if before and before.get(name, checksum) != checksum and name not in checkpoint.changed:
            raise InvalidArgument(f"{name} was not given, but its file has changed since it was loaded. Give it too.")
    model.checksums |= checkpoint.checksums
    return model
