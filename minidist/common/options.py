"""The engine's options. Each is a keyword of `LLM` and, with dashes, a flag of `minidist run` and `minidist serve`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from minidist.common import vllm_names
from minidist.common.errors import InvalidArgument
from minidist.common.validation import option, refuse, validated

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDINGS = ("int8", "fp8", "int4")
Role = Literal["both", "prefill", "decode"]
Modules = Annotated[Sequence[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names or ())]


@dataclass(frozen=True)
class ReplicaLayout:
    """One copy of the model: `pp` stages of `tp` ranks each."""

    role: Role = "both"
    tp: int = 1
    pp: int = 1

    @property
    def size(self) -> int:
        return self.tp * self.pp


@validated("key of speculative_config")
class SpeculativeConfig:
    method: Literal["ngram", "draft_model", "none"] | None = option(None, "Default: draft_model, given a model.")
    model: str | None = option(None, "The draft model: a smaller one with the same vocabulary.")
    num_speculative_tokens: int = option(4, "Most draft tokens for a sequence in one step.", ge=1, le=64)
    quantization: Literal["int8", "fp8", "int4"] | None = option(None, "Convert the draft model's weights.")
    prompt_lookup_max: int = option(4, "The longest run of last tokens to look up.", ge=1, le=64)
    prompt_lookup_min: int = option(2, "The shortest.", ge=1, le=64)

    def __post_init__(self) -> None:
        if (self.method in ("ngram", "none")) == (self.model is not None):
            examples = '{"method": "ngram"} or {"model": NAME}. {"method": "none"} turns speculation off'
            message = f"speculative_config needs either the method ngram or a draft model: {examples}."
            raise InvalidArgument(message, "speculative_config")


@validated("option", vllm_names.engine_options)
class EngineOptions:
    device: Literal["auto", "cpu", "cuda", "mps"] = option("auto", "Where the model runs. Auto is CUDA if present.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "Type of weights and activations. Auto is the fastest that the hardware runs natively."
    )
    quantization: Literal["int8", "fp8", "int4", "awq", "gptq", "compressed-tensors"] | None = option(
        None, "Convert weights to 8 or 4 bits while loading, or name the method that the checkpoint must have."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = option("auto", "Type of the KV cache. Auto is the model's.")
    load_format: Literal["auto", "dummy"] = option("auto", "Dummy makes random weights from the config.")
    revision: str | None = option(None, "The branch, tag or commit of a model on the hub.")
    download_dir: str | None = option(None, "Where downloads are kept. Default: Hugging Face's cache.")
    tokenizer: str | None = option(None, "A hub name or a folder to take the tokenizer from. Default: the model.")
    model_impl: Literal["auto", "minidist", "transformers"] = option(
        "auto", "Whose code runs the model. Auto is ours if we have its family, else transformers'."
    )
    generation_config: Literal["auto", "vllm", "none"] = option(
        "auto",
        "With auto, the checkpoint's sampling defaults fill in what a caller leaves out. The others are neutral.",
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = option(
        "raw_logprobs", "Raw ones are the model's. Processed ones are of the distribution that was sampled from."
    )
    chat_template: str | None = option(None, "A file, or the template itself, in place of the model's.")
    tool_call_parser: str = option("auto", "The model's format for tool calls, such as hermes. Auto detects it.")
    reasoning_parser: str = option("auto", "The model's format for reasoning, such as qwen3. Auto detects it.")
    max_model_len: int | None = option(None, "Context limit. Default: the model's or the pool's, if less.", ge=2)
    max_num_seqs: int = option(256, "Most sequences that a replica runs at once.", ge=1)
    max_num_batched_tokens: int = option(1024, "Most tokens in one step. Longer prompts are chunked.", ge=1)
    block_size: int | None = option(
        None,
        "Tokens in a block, a power of two. Default: CPU 64; GPU 256 with paged flash attention, else 16.",
        ge=4,
    )
    gpu_memory_utilization: float = option(0.9, "Share of a GPU's memory to fill.", ge=0.01, le=1)
    kv_cache_size: str | float | None = option(
        None, "Each rank's KV pool, such as 2GiB or 512MB; a bare number is GiB. Default on a CPU: up to 4GiB."
    )
    num_device_blocks: int | None = option(None, "The KV pool's size in blocks.", ge=1)
    swap_space: str | float | None = option(
        None, "Each rank's host pool; a bare number is GiB, and 0 turns swap off. Default: up to 2GiB."
    )
    num_cpu_blocks: int | None = option(None, "The host pool's size in blocks. 0 turns swap off.", ge=0)
    enable_prefix_caching: bool = option(True, "Reuse the KV blocks of prompts that begin alike.")
    speculative_config: dict[str, Any] | None = option(
        None, 'Speculation: {"method": "ngram"}, {"model": NAME} or {"method": "none"}. Default: ngram, where it pays.'
    )
    tensor_parallel_size: int = option(1, "Ranks that share each layer.", ge=1)
    pipeline_parallel_size: int = option(1, "Stages that the layers are divided into.", ge=1)
    data_parallel_size: int = option(1, "Copies of the model.", ge=1, le=1024)
    prefill: str | None = option(None, "Layout of a split's prefill side, such as tp=2,pp=1,dp=2.")
    decode: str | None = option(None, "Layout of a split's decode side. A missing key or side is 1.")
    listen: str | None = option(None, "HOST:PORT. Start no workers, and wait for them to join there.")
    join_timeout: float = option(1800.0, "Seconds to wait for workers to join at start-up.", ge=0.1)
    step_timeout: float = option(60.0, "Seconds without progress after which a rank counts as hung.", ge=0.5)
    worker_processes: bool = option(False, "Run even a single rank in a process of its own, watched and restarted.")
    threads_per_rank: int | None = option(
        None, "CPU threads of each rank. Default: its share of the cores.", ge=1, le=1024
    )
    enforce_eager: bool = option(False, "Never use CUDA graphs.")
    seed: int | None = option(None, "Seeds the requests that bring no seed of their own.")
    plugins: Modules = option((), "Modules that the driver and every worker import first.")
    trace: str | None = option(None, "On closing, write a trace here: FILE.html to look at, FILE.json for Perfetto.")
    scheduling_policy: str = option("fcfs", "fcfs, or a name that a plugin registered.")

    def __post_init__(self) -> None:
        if self.block_size and self.block_size & (self.block_size - 1):
            raise refuse("block_size", "a power of two", self.block_size)
        for size, blocks in (("kv_cache_size", "num_device_blocks"), ("swap_space", "num_cpu_blocks")):
            if getattr(self, size) is not None:
                parse_size(size, getattr(self, size))
                if getattr(self, blocks) is not None:
                    raise InvalidArgument(f"{size} and {blocks} both size the same pool. Give only one.", size)
        if self.listen is not None:
            parse_address("listen", self.listen)
        if self.device == "mps":
            self._check_suits_mps()
        decoders = [layout for layout in self.replicas() if layout.role != "prefill"]
        if self.speculation and self.speculation.model and any(layout.pp > 1 for layout in decoders):
            message = "A draft model cannot run beside pipeline parallelism. Use the method ngram, or a layout without."
            raise InvalidArgument(message, "speculative_config")

    def _check_suits_mps(self) -> None:
        if sum(layout.size for layout in self.replicas()) > 1:
            raise InvalidArgument("A Mac has one GPU, so device='mps' runs one rank. Try layouts on the CPU.", "device")
        if "fp8" in (self.quantization, self.kv_cache_dtype):
            raise InvalidArgument("device='mps' has no fp8. Use quantization='int8', and the default cache.", "device")

    @property
    def rounding(self) -> str | None:
        """What weights are rounded to as they load."""
        return self.quantization if self.quantization in ROUNDINGS else None

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """With no config it is n-gram lookup, which a rank still declines where it could lose."""
        given: dict[str, Any] = {"method": "ngram"} if self.speculative_config is None else self.speculative_config
        config = SpeculativeConfig(**given)
        return None if config.method == "none" else config

    def replicas(self) -> list[ReplicaLayout]:
        """Every replica that the options ask for, prefill replicas first."""
        tp, pp, dp = self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size
        if self.prefill is None and self.decode is None:
            return [ReplicaLayout("both", tp, pp)] * dp
        if tp * pp * dp > 1:
            raise InvalidArgument(
                "A split takes its sizes from prefill and decode, such as prefill='tp=2,dp=2'. "
                "Drop tensor_parallel_size, pipeline_parallel_size and data_parallel_size."
            )
        return _parse_side("prefill", self.prefill) + _parse_side("decode", self.decode)


def _parse_side(role: Role, text: str | None) -> list[ReplicaLayout]:
    sizes: dict[str, int] = {}
    for part in text.split(",") if text else ():
        match = re.fullmatch(r"\s*(tp|pp|dp)\s*=\s*([1-9]\d{0,3})\s*", part.lower())
        if not match or match[1] in sizes:
            raise refuse(role, "a layout such as 'tp=2,pp=1,dp=2', with each key at most once", text)
        sizes[match[1]] = int(match[2])
    return [ReplicaLayout(role, sizes.get("tp", 1), sizes.get("pp", 1))] * sizes.get("dp", 1)


def parse_address(name: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise refuse(name, "HOST:PORT, such as 10.0.0.1:7000", text)
    return host.strip("[]"), int(port)


def parse_size(name: str, size: str | float) -> int:
    """Bytes in "512MB" or "2GiB". A bare number is GiB."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e-?\d\d?)?|\.\d+)\s*(?:(b)|([kmgt])(i?)b?)?\s*", str(size).lower())
    if not match:
        raise refuse(name, "a size such as '2GiB' or '512MB', or a number of GiB", size)
    number, in_bytes, prefix, binary = match.groups()
    if not prefix:
        return int(float(number) * (1 if in_bytes else 2**30))
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1))


def format_size(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
