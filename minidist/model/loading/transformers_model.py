"""Loads a model into transformers' class, proves that our mixers give its numbers, and gives it our linear layers."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from minidist.common.errors import InvalidArgument
from minidist.common.plans import Chunk
from minidist.model.batch import GroupCache, make_batch, make_geometry
from minidist.model.loading.checkpoint import Checkpoint, is_harmless, refuse_unread
from minidist.model.loading.files import ModelFiles
from minidist.model.loading.matrices import WeightReader
from minidist.model.reference import NOISE_ALLOWED, own_logprobs, quietly
from minidist.model.transformers_model import NAME, TransformersDecoder, replace_recurrent_layers, text_only_class
from minidist.model.transformers_spec import refusal
from minidist.ops.attention.reference import PagedAttention
from minidist.ops.recurrence import Recurrence
from minidist.ops.weight import Weight
from minidist.parallel.tensor import Shard
from minidist.platform.heartbeat import Heartbeat

# The trial's steps, as (sequence, start, end): a chunk alone, a chunk after another's prompt, and two decodes.
TRIAL = [[(0, 0, 9)], [(1, 0, 11), (0, 9, 15)], [(0, 15, 16), (1, 11, 12)]]
TRIAL_LENGTHS = (16, 12)
ROUTERS = {"gate", "router", "shared_expert_gate"}  # Routing is a hard choice, which a rounding error can flip.


class OurLinear(nn.Module):
    def __init__(self, theirs: Any, reader: WeightReader, rounded: bool) -> None:
        super().__init__()
        data = theirs.weight.data.T.contiguous() if isinstance(theirs, Conv1D) else theirs.weight.data
        bias = None if theirs.bias is None else theirs.bias.data
        self.linear = reader.linear(reader.stack(Weight(data, bias=bias), rounded=rounded))
        self.weight = data.new_empty(0)  # Models ask it for their number type.

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def load_through_transformers(
    files: ModelFiles, reader: WeightReader, shard: Shard, heartbeat: Heartbeat
) -> TransformersDecoder:
    config = AutoConfig.from_pretrained(files.base, trust_remote_code=False)
    stored, updated = reader.checkpoint.state_dicts()
    if stored:
        model = _from_checkpoint(reader.checkpoint, stored, config, reader.dtype, shard.spec.has_head)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Every replica must make the same model.
            model = text_only_class(config)._from_config(config, dtype=reader.dtype)
    del stored
    own, newest = model.state_dict(keep_vars=True), reader.checkpoint.changed
    if updated.keys() - newest and (converted := newest - own.keys()):  # The older one may be the same tensor.
        raise InvalidArgument(f"Name {min(converted)} as the model's state_dict() does, as an earlier update did.")
    for name, tensor in updated.items():
        if name not in own or own[name].shape != tensor.shape:
            raise InvalidArgument(f"The model has no tensor {name} of the shape {list(tensor.shape)}.", "model")
        own[name].data = tensor.to(own[name].dtype)
    del own
    replace_recurrent_layers(model.eval().to(reader.device))
    decoder = TransformersDecoder(shard, reader.dtype, heartbeat=heartbeat, capturable=False, model=model)
    # Here each rank reads the config for itself, so that is a part of what it runs.
    decoder.checksums["config.json"] = zlib.crc32(files.fingerprint()[0].encode())

    # Only a linear layer that the trial calls is replaced. Of any other, the model may read the weight itself.
    called: set[str] = set()
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
    ]
    _run_trial(decoder, reader.device)
    for hook in hooks:
        hook.remove()
    head = model.get_output_embeddings()
    for name in sorted(called):
        theirs = model.get_submodule(name)
        its_reader = reader.for_vocabulary() if theirs is head else reader
        ours = OurLinear(theirs, its_reader, rounded=not ROUTERS & {*name.split(".")})
        model.set_submodule(name, ours)
        decoder.weight_bytes += ours.linear.nbytes
        heartbeat.tick()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # It may still be mapped from the file.
        decoder.weight_bytes += tensor.nbytes
    return decoder


def _from_checkpoint(
    checkpoint: Checkpoint, tensors: dict[str, Tensor], config: Any, dtype: torch.dtype, has_head: bool
) -> Any:
    """We read the files, so that the same rules hold as for our own decoder. transformers places the tensors."""
    with quietly():
        model, report = text_only_class(config).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    missing = [key for key in report["missing_keys"] if has_head or key.rpartition(".")[0] != checkpoint.names.head]
    if unfilled := sorted(missing + [key for key, *_ in report["mismatched_keys"]]):
        message = f"The checkpoint in {checkpoint.folder} lacks the tensor {unfilled[0]}, or has it in another shape."
        raise InvalidArgument(f"{message} Check that config.json describes these weights.", "model")
    refuse_unread(checkpoint.folder, [key for key in report["unexpected_keys"] if not is_harmless(key)])
    return model


def _run_trial(decoder: TransformersDecoder, device: torch.device) -> None:
    """Two sequences, chunked and batched, must get what the model's own forward pass gives each of them whole."""
    spec, generator = decoder.shard.spec, torch.Generator().manual_seed(0)
    sequences = [torch.randint(spec.vocab_size // 2, (n,), generator=generator).to(device) for n in TRIAL_LENGTHS]
    expected, by_sdpa = (
        torch.cat(own_logprobs(decoder.model, sequences, how, decoder.heartbeat.tick)) for how in ("eager", "sdpa")
    )
    decoder.model.set_attn_implementation(NAME)
    logits = torch.cat(_chunked_logits(decoder, sequences)).float()

    error = (logits.log_softmax(-1) - expected).abs().mean().item()
    rounding = max(1e-4, torch.finfo(decoder.dtype).eps * logits.abs().mean().item() * NOISE_ALLOWED)
    if not error <= max(rounding, NOISE_ALLOWED * (by_sdpa - expected).abs().mean().item()):
        reason = f"in chunks and batches, its log-probabilities are on average {error:.2g} from its own forward pass's"
        raise refusal(decoder.model.config.to_dict(), reason)


def _chunked_logits(decoder: TransformersDecoder, sequences: list[Tensor]) -> list[Tensor]:
    """[length, V] for each sequence. Each has one block of every group, in a small cache."""
    device, groups = sequences[0].device, []
    for kind in decoder.shard.spec.cache_groups:
        geometry = make_geometry(decoder.shard, kind, device, decoder.dtype, max(TRIAL_LENGTHS), len(sequences))
        backend, dtype = (Recurrence, torch.float32) if kind.recurrent else (PagedAttention, decoder.dtype)
        pool = torch.zeros(
            len(kind.layers), 2, len(sequences), *backend.block_shape(geometry), dtype=dtype, device=device
        )
        groups.append(GroupCache(kind, geometry, backend, dict(zip(kind.layers, pool, strict=True))))
    pieces: list[list[Tensor]] = [[] for _ in sequences]
    for step in TRIAL:
        chunks = [Chunk(sequences[i][start:end].tolist(), start, [[i]] * len(groups)) for i, start, end in step]
        batch = make_batch(chunks, groups)
        logits = decoder.logits(decoder.forward(batch))
        for (i, _, _), rows in zip(step, logits.tensor_split(batch.first_rows[1:-1]), strict=True):
            pieces[i].append(rows)
    return [torch.cat(rows) for rows in pieces]
