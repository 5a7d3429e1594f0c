"""From a model's name to all that the driver needs to know of it. No weights are fetched, so a refusal is quick."""

import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.spec import ModelSpec
from minidist.common.validation import Json
from minidist.model.families import describe, family
from minidist.model.loading.files import ModelFiles, find_folder, find_model, read_json
from minidist.model.loading.quantization_config import NOT_INTO_QUANTIZED, check_quantization, gptq_format
from minidist.model.support import text_fields
from minidist.parallel.tensor import check_layout

log = logging.getLogger(__name__)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.json", "vocab.txt", "spiece.model")
# Fields of a config that change the arithmetic, and no tensor's shape.
SHAPELESS = re.compile("rope|_eps|_act$|activation|window|layer_types|multiplier|scaling|scalar|softcap|top_?k|per_tok")

# Fields of adapter_config.json that the merge honours, that its tensors show, or that mattered only in training.
ADAPTER_FIELDS = {
    *("peft_type", "base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
# Some training programs save further weights beside an adapter, under names that only they load.
BESIDE_ADAPTERS = ("non_lora_trainables.bin", "trainable_params.bin", "new_embeddings.safetensors")


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    options: EngineOptions
    files: ModelFiles
    tokenizer_folder: Path
    config: Json
    spec: ModelSpec


def resolve(name: str, options: EngineOptions) -> ResolvedModel:
    files = find_model(name, options)
    config = read_config(files.base)
    if older := config.get("compression_config"):  # As compressed-tensors once wrote it, at first with one more level.
        older = older | (older.get("quantization_config") or {}) | {"quant_method": "compressed-tensors"}
        config["quantization_config"] = config.get("quantization_config") or older
    check_quantization(config.get("quantization_config"))
    if files.adapter_config:
        check_adapter(files)
        if config.get("quantization_config"):
            raise InvalidArgument(NOT_INTO_QUANTIZED, "model")
        log.info("%s is a LoRA adapter. It is merged into the model in %s.", name, files.base)
    is_theirs = not family(config) and any(name in config["architectures"] for name in config.get("auto_classes", ()))
    if options.model_impl == "transformers" or (options.model_impl == "auto" and is_theirs):
        from minidist.model.transformers_spec import describe_by_tracing  # It imports torch.

        spec = describe_by_tracing(files.base, config, options)
        log.info("%s runs through transformers' own code, with our paged attention.", name)
    else:
        spec = describe(config)
    spec = replace(
        spec,
        saved_dtype=config.get("dtype") or config.get("torch_dtype"),
        quantization_config=config.get("quantization_config"),
        has_head=_has_head(files, config, spec),
        has_adapter=bool(files.adapter_config),
        embedding_refusal=_embedding_refusal(files),
    )
    _check_suits_engine(spec, options)
    files = replace(files, unused=spec.names.unused)
    config = read_json(files.base / "config.json") | config  # A wrapper may keep the settings for sampling.
    return ResolvedModel(name, options, files, _tokenizer_folder(name, files, options), config, spec)


def resolve_draft(model: ResolvedModel, options: EngineOptions) -> ResolvedModel | None:
    """The draft model, if there is one. It is refused unless it can propose tokens for this model."""
    config = options.speculation
    if not (config and config.model):
        return None
    shared = {name: getattr(options, name) for name in ("dtype", "kv_cache_dtype", "load_format", "download_dir")}
    quantization = config.quantization or ("int4" if options.quantization == "int4" else None)
    draft = resolve(
        config.model, EngineOptions(**shared, quantization=quantization, enforce_eager=options.enforce_eager)
    )
    faults = {
        "no output head": not draft.spec.has_head,
        "another vocabulary than the model's": _vocabulary(draft) != _vocabulary(model),
        "recurrent layers, whose state cannot take a wrong token back": draft.spec.cache_groups[-1].recurrent,
    }
    for fault in filter(faults.get, faults):
        message = f"The draft model {config.model} has {fault}. Use another small model, or the method ngram."
        raise InvalidArgument(message, "speculative_config")
    return draft


def read_config(folder: Path) -> Json:
    """config.json, with transformers' defaults filled in where it knows the model type.

    A multimodal model has its text part's fields at the top. "auto_classes" has the names of the classes that
    transformers has for the model: first the one without a head, and then those with one.
    """
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto as auto

    file = folder / "config.json"
    raw = read_json(file)
    kind = str(raw.get("model_type"))
    tables = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not (with_head := [table[kind] for table in tables if kind in table]):
        return raw
    try:
        config: Json = CONFIG_MAPPING[kind].from_pretrained(folder).to_dict()
    except Exception as error:
        raise InvalidArgument(f"{file} is not a valid {kind} config: {error}", "model") from None
    classes = auto.MODEL_MAPPING_NAMES.get(kind), *with_head
    return text_fields(config) | {"architectures": raw.get("architectures") or with_head[:1], "auto_classes": classes}


def check_same_arithmetic(running: Json, folder: Path) -> None:
    """An update changes only tensors. So its config must not differ in a way that their shapes would not show."""
    new = read_config(folder) if (folder / "config.json").is_file() else {}
    settings = {name: (running[name], new[name]) for name in new if name in running and SHAPELESS.search(name)}
    schemes = [config.get("quantization_config") or {} for config in (running, new)]
    check_quantization(schemes[1])
    if all(scheme.get("quant_method") == "gptq" for scheme in schemes):
        settings["checkpoint_format"] = gptq_format(schemes[0]), gptq_format(schemes[1])
    for name, (ours, theirs) in settings.items():
        if ours != theirs:
            message = f"{folder} has {name} = {theirs!r}, but the running model has {ours!r}."
            raise InvalidArgument(f"{message} An update changes only tensors, so start a new engine for it.", "weights")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def _has_head(files: ModelFiles, config: Json, spec: ModelSpec) -> bool:
    """False for a model that was saved without one, and has no tied embedding to take its place."""
    stored, names = files.tensor_names(), spec.names
    if spec.tied_embeddings or any(names.canonical(key).startswith(names.head + ".") for key in stored):
        return True
    if "auto_classes" in config and config["auto_classes"][0] in config["architectures"]:
        return False
    # Some embedding models list the class that has a head, but their names show that they were saved without it.
    return bool(spec.traced) or not stored or any(key.startswith(names.root) for key in stored)


def _embedding_refusal(files: ModelFiles) -> str:
    """sentence-transformers lists in modules.json what follows the model. We pool the last token, and normalize."""
    if not (listing := files.small_file("modules.json")):
        return ""
    try:
        for module in json.loads(listing.read_bytes()):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                pooling = read_json(listing.parent / module["path"] / "config.json")
                modes = [name for name, value in pooling.items() if name.startswith("pooling_mode_") and value]
                if (asked := pooling.get("pooling_mode") or ", ".join(modes)) not in (
                    "lasttoken",
                    "pooling_mode_lasttoken",
                ):
                    return f"{listing} asks for the pooling {asked}, and only the last token's is supported."
            elif kind not in ("Transformer", "Normalize"):
                return f"{listing} asks for the module {module['type']}, which is not supported."
        settings = files.small_file("config_sentence_transformers.json")
        if settings and (prompt := read_json(settings).get("default_prompt_name")):
            return f"{settings} asks for the prompt {prompt!r} before every text, which is not supported."
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return f"{listing} cannot be read: {error}"
    return ""


def _vocabulary(model: ResolvedModel) -> dict[str, int] | int:
    """With no tokenizer there is only the size to go by."""
    if not has_tokenizer(model.tokenizer_folder):
        return model.spec.vocab_size
    from transformers import AutoTokenizer

    return dict(AutoTokenizer.from_pretrained(model.tokenizer_folder, trust_remote_code=False).get_vocab())


def _tokenizer_folder(name: str, files: ModelFiles, options: EngineOptions) -> Path:
    if options.tokenizer is None or options.tokenizer == name:
        return files.folder if has_tokenizer(files.folder) else files.base
    try:
        named = find_folder(options.tokenizer, None, options.download_dir)
    except InvalidArgument as error:
        raise InvalidArgument(f"The tokenizer {error}", "tokenizer") from None
    if not has_tokenizer(named):
        message = f"{options.tokenizer} has no tokenizer: none of {', '.join(TOKENIZER_FILES)} is there."
        raise InvalidArgument(message, "tokenizer")
    return named


def check_adapter(files: ModelFiles) -> None:
    """Accept plain LoRA. A setting that we do not know is refused if it is on, since peft keeps adding variants."""
    advice = "Merge it with peft's merge_and_unload(), and load the result."
    adapter = files.adapter_config or {}
    for name in BESIDE_ADAPTERS:
        if (files.folder / name).is_file():
            raise InvalidArgument(f"The adapter comes with {name}, which only its training program can merge.", "model")
    if adapter.get("peft_type", "LORA") != "LORA":
        raise InvalidArgument(f"The adapter is of type {adapter['peft_type']}, and only LORA is merged. {advice}")
    for name, value in adapter.items():
        # Other ways to initialize, such as PiSSA, also change the base's weights.
        leaves_base = name == "init_lora_weights" and value in (True, "gaussian", "eva", "orthogonal")
        if value and name not in ADAPTER_FIELDS and not leaves_base:
            raise InvalidArgument(f"The adapter has {name} = {value!r}, which is not supported. {advice}", "model")


def _check_suits_engine(spec: ModelSpec, options: EngineOptions) -> None:
    if spec.cache_groups[0].recurrent:
        raise InvalidArgument("All of this model's layers are recurrent, and at least one must be attention.", "model")
    for layout in options.replicas():
        check_layout(spec, layout)
    method = (spec.quantization_config or {}).get("quant_method")
    if not options.rounding and options.quantization not in (None, method):
        message = f"quantization is {options.quantization}, but the checkpoint is {method or 'not quantized'}."
        raise InvalidArgument(f"{message} Leave it out, or use int8 to round the weights as they load.", "quantization")
    if options.max_model_len and options.max_model_len > spec.max_positions:
        message = f"max_model_len is {options.max_model_len:,}, but the model's context is {spec.max_positions:,}."
        raise InvalidArgument(" ".join(filter(None, [message, spec.context_note, "Lower it."])), "max_model_len")
    if spec.context_note and not options.max_model_len:
        log.warning("The model's context is limited to %s tokens. %s", f"{spec.max_positions:,}", spec.context_note)
