"""Finds out what a transformers model asks of its mixers, and refuses it unless we give exactly that.

The model is run once on the meta device, where tensors have shapes but no values. That needs no weights.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.spec import CacheKind, ModelSpec, Traced, WeightNames
from minidist.model.reference import quietly
from minidist.model.support import check_layer_kinds, limit_context
from minidist.model.transformers_model import (
    NAME,
    Mask,
    States,
    after_each_layer,
    body_of,
    replace_recurrent_layers,
    run_body,
    text_only_class,
)
from minidist.ops.attention.reference import visible

# Arguments of attention that we honour, or that change nothing. The window is read from the mask.
KNOWN_ARGUMENTS = {"scaling", "dropout", "sliding_window", "is_causal", "position_ids", "cache_position", "use_cache"}
MEANINGS = {"s_aux": "attention sinks", "sinks": "attention sinks", "softcap": "a cap on attention scores"}
MIXING_LAYERS = ("full_attention", "sliding_attention", "linear_attention", "conv", "hybrid")
OTHER_LAYERS = ("mlp", "moe")


class Recorder:
    """Mixers that compute nothing, and note what each call would need of a cache."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self.kinds: list[CacheKind] = []
        self.calls: list[int] = []
        self.states: dict[int, dict[Any, tuple[int, ...]]] = {}
        self.scales: list[float] = []
        self._seen: list[tuple[Tensor, Tensor, CacheKind, int]] = []

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **settings: Any) -> Tensor:
        for name, value in settings.items():
            if name not in KNOWN_ARGUMENTS and value is not None and value is not False:
                raise refusal(self._fields, f"its attention takes {MEANINGS.get(name, 'an argument')} ({name})")
        if not isinstance(attention_mask, Mask) or not _is_causal(attention_mask):
            raise refusal(self._fields, "its attention mask is neither causal nor a sliding window")
        kind = CacheKind(q.shape[1], k.shape[1], max(q.shape[-1], v.shape[-1]), attention_mask.window)
        # A layer that is given an earlier one's very keys and values needs no cache of its own.
        earlier = [layer for keys, values, same, layer in self._seen if keys is k and values is v and same == kind]
        self.calls.append(earlier[0] if earlier else len(self.kinds))
        if not earlier:
            self._seen.append((k, v, kind, len(self.kinds)))
            self.kinds.append(kind)
        self.scales.append(settings.get("scaling") or q.shape[-1] ** -0.5)
        return q.new_empty(1, q.shape[2], q.shape[1], v.shape[-1])

    def recur(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        output = forward(x, cache=(states := States({})))
        if not isinstance(output, Tensor) or not states.parts:
            raise refusal(self._fields, "it has a recurrent layer whose state cannot be reached")
        self.states[len(self.kinds)] = {name: tuple(part.shape[1:]) for name, part in states.parts.items()}
        self.calls.append(len(self.kinds))
        self.kinds.append(CacheKind(1, 1, 0, recurrent=True))
        return output


def describe_by_tracing(folder: Path, fields: dict[str, Any], options: EngineOptions) -> ModelSpec:
    """`fields` is what `read_config` gives."""
    _check_options(fields, options)
    if fields.get("attn_temperature_tuning"):  # It begins thousands of tokens in, where no trial would see it.
        raise refusal(fields, "attn_temperature_tuning goes by a token's row in the batch, not by its position")
    if fields.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise refusal(fields, "its tokens also attend to later ones (use_bidirectional_attention)")
    if fields.get("recurrent_kv_cache_mode") == "last_loop":  # Only a run with transformers' own cache would show it.
        raise refusal(fields, "its loops over the layers share their keys and values (recurrent_kv_cache_mode)")
    recorder = Recorder(fields)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config(decoder=True)
        layer_types = getattr(text, "layer_types", None) or ["full_attention"] * getattr(text, "num_hidden_layers", 1)
        check_layer_kinds(layer_types, MIXING_LAYERS + OTHER_LAYERS)
        # Dynamic RoPE reads the positions' values, which a trace lacks. It changes nothing within the context.
        if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
            text.rope_parameters["rope_type"] = "default"
        with torch.device("meta"), quietly():
            model = text_only_class(config)._from_config(config, attn_implementation=NAME, dtype=torch.bfloat16).eval()
        replace_recurrent_layers(model)
        outputs: list[Any] = []
        with torch.inference_mode(), quietly(), after_each_layer(model, lambda i, x: outputs.append((i, x.shape))):
            token_ids = torch.zeros(3, dtype=torch.int64, device="meta")
            hidden_size = run_body(model, token_ids, token_ids, recorder).last_hidden_state.shape[-1]
    except InvalidArgument:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".split("\n")[0]
        raise refusal(fields, f"its code does not run with our attention and recurrent states ({reason})") from error

    if not recorder.scales:
        raise refusal(fields, "it has no attention that can be replaced, as with ALiBi or only recurrent layers")
    if len(recorder.calls) < sum(kind in MIXING_LAYERS for kind in layer_types):
        raise refusal(fields, "some of its layers mix tokens in a way that cannot be replaced")
    max_positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    if not max_positions:
        raise refusal(fields, "its config gives no length of context (max_position_embeddings)")
    state_size = max((sum(map(math.prod, shapes.values())) for shapes in recorder.states.values()), default=0)
    kinds = tuple(kind._replace(head_dim=kind.head_dim or state_size) for kind in recorder.kinds)
    first = next(kind for kind in kinds if not kind.recurrent)
    num_hookable = len(outputs) if outputs == [(i, (3, hidden_size)) for i in range(len(layer_types))] else 0
    spec = ModelSpec(
        traced=Traced(kinds, tuple(recorder.calls), recorder.states, model.num_parameters(), num_hookable),
        vocab_size=text.vocab_size,
        hidden_size=hidden_size,
        num_layers=len(kinds),
        num_heads=first.heads,
        num_kv_heads=first.kv_heads,
        head_dim=first.head_dim,
        mlp_size=0,
        max_positions=max_positions,
        names=_names(model),
        attention_scale=recorder.scales[0],
        windows=tuple(kind.window for kind in kinds),
        tied_embeddings=bool(fields.get("tie_word_embeddings")),
    )
    rope = fields.get("rope_parameters") or {}
    return limit_context(spec, [rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))])


def _names(model: Any) -> WeightNames:
    """As much as the driver and an adapter need. transformers itself names the tensors."""
    name_of = {module: name for name, module in model.named_modules()}
    prefix = name_of[body_of(model)] + "."
    return WeightNames(
        prefix=prefix,
        head=name_of[model.get_output_embeddings()],
        transposed=any(isinstance(module, Conv1D) for module in name_of),
        renames=(("language_model.lm_head.", "lm_head."),),  # As wrappers once were.
        unused=(*(f"{name}." for name in model.left_out), "mtp."),
    )


def refusal(fields: dict[str, Any], reason: str) -> InvalidArgument:
    message = f"This {fields.get('model_type')} model cannot be run exactly: {reason}."
    return InvalidArgument(f"{message} Run it with transformers itself, or choose another model.", "model")


def _check_options(fields: dict[str, Any], options: EngineOptions) -> None:
    if "auto_classes" not in fields:
        raise refusal(fields, "the installed transformers has no causal language model of that type")
    if not set(fields["architectures"]) & set(fields["auto_classes"]):
        raise refusal(fields, f"it is a {fields['architectures'][0]}, not a {fields['auto_classes'][1]}")
    asked = {
        "tensor parallelism (tensor_parallel_size, or tp)": any(layout.tp > 1 for layout in options.replicas()),
        "a pipeline (pipeline_parallel_size, or pp)": any(layout.pp > 1 for layout in options.replicas()),
        "a quantized checkpoint (quantization_config)": fields.get("quantization_config"),
    }
    for what in filter(asked.get, asked):
        message = f"This {fields['model_type']} model runs through transformers' code, where {what} is not supported."
        raise InvalidArgument(f"{message} Do without it, or use one of our own families.", "model_impl")


def _is_causal(mask: Mask) -> bool:
    """Whether transformers' rule agrees with ours near the start, around the window's edge, and far on."""
    positions = torch.tensor([start + step for start in (0, mask.window or 0, 2**20) for step in range(-2, 3)])
    positions, first = positions.clamp(min=0), torch.tensor(0)
    theirs = mask.allows(first, first, positions[:, None], positions[None])
    return bool((theirs == visible(positions[:, None], positions, mask.window)).all())
