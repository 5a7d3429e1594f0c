"""Loads a model into transformers' class, proves that our mixers give its numbers, and gives it our linear layers."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from minidist.common.errors import InvalidArgument
from minidist.common.plans import Chunk
from minidist.common.spec import ModelSpec
from minidist.model.batch import GroupCache, make_batch, make_geometry
from minidist.model.loading.checkpoint import Checkpoint, refuse_unread
from minidist.model.loading.files import ModelFiles
from minidist.model.loading.matrices import WeightReader
from minidist.model.loading.stored import Stored, stored_tensors, unwrapped
from minidist.model.loading.transformers_names import TransformersNaming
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


def open_model(files: ModelFiles, spec: ModelSpec, dtype: torch.dtype, is_dummy: bool) -> tuple[Any, Checkpoint]:
    """transformers loads the model's own files. What it made of them is the checkpoint that updates are laid over."""
    config = AutoConfig.from_pretrained(files.base, trust_remote_code=False)
    if is_dummy:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Every replica must make the same model.
            model = text_only_class(config)._from_config(config, dtype=dtype)
    else:
        model = _from_files(files, spec, config, dtype)
    checkpoint = Checkpoint(None, spec, TransformersNaming(model))
    checkpoint.add([Stored(files.base, name, tensor.detach) for name, tensor in _state(model, spec).items()])
    if not is_dummy:
        checkpoint.adapt(files)
    # Here each rank reads the config for itself, so that is a part of what it runs.
    checkpoint.checksums["config.json"] = zlib.crc32(files.fingerprint()[0].encode())
    return model, checkpoint


def make_decoder(model: Any, reader: WeightReader, shard: Shard, heartbeat: Heartbeat) -> TransformersDecoder:
    _take_tensors(model, reader.checkpoint, shard.spec)
    replace_recurrent_layers(model.eval().to(reader.device))
    decoder = TransformersDecoder(shard, reader.dtype, heartbeat=heartbeat, capturable=False, model=model)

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


def _from_files(files: ModelFiles, spec: ModelSpec, config: Any, dtype: torch.dtype) -> Any:
    """We read the files, so that the same rules hold as for our own decoder. transformers places the tensors."""
    tensors = {unwrapped(s.key): s.tensor() for s in stored_tensors(files) if spec.names.is_used(s.key)}
    with quietly():
        model, report = text_only_class(config).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    missing = set(report["missing_keys"]) & set(_state(model, spec))
    if unfilled := sorted([*missing, *(key for key, *_ in report["mismatched_keys"])]):
        message = f"The checkpoint in {files.base} lacks the tensor {unfilled[0]}, or has it in another shape."
        raise InvalidArgument(f"{message} Check that config.json describes these weights.", "model")
    refuse_unread(files.base, report["unexpected_keys"])
    return model


def _state(model: Any, spec: ModelSpec) -> dict[str, Tensor]:
    """A model that was saved without a head has a random one, which nothing uses."""
    state = model.state_dict()
    return {name: state[name] for name in state if spec.has_head or name.rpartition(".")[0] != spec.names.head}


def _take_tensors(model: Any, checkpoint: Checkpoint, spec: ModelSpec) -> None:
    """Each of the model's tensors gets the value that the checkpoint now has for its name."""
    own, first_names, slots = model.state_dict(keep_vars=True), dict[Tensor, str](), dict[tuple[Any, str], str]()
    for name in _state(model, spec):
        first, (module, _, leaf) = first_names.setdefault(own[name], name), name.rpartition(".")
        if name == first or not checkpoint.are_tied(first, name):
            slots.setdefault((model.get_submodule(module), leaf), name)  # A module may be reached in two ways.
    for (module, leaf), name in slots.items():
        value = checkpoint.read(name, own[name].shape).to(own[name].dtype)
        checkpoint.forget(name)  # Or the old value would stay in memory.
        if name == first_names[own[name]]:
            own[name].data = value
        else:
            setattr(module, leaf, nn.Parameter(value, requires_grad=False))
    checkpoint.check_all_read()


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
