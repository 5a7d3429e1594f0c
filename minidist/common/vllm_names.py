"""Where vLLM's names differ from ours: one table, for keywords and for flags, from which docs/vllm.md is written.

A name with its value is another spelling of ours, or is already true here, or is refused with what to use instead.
Nothing that could change an answer is dropped. The first rule that matches decides, and what no rule matches is passed
on, to be checked as one of our own options.
"""

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json

Values = tuple[Any, ...] | range | re.Pattern[str]  # A pattern is matched against the value as text.

ANY = re.compile(".*", re.DOTALL)
ON, OFF, EITHER = (True,), (False,), (True, False)  # As a flag, such a name takes no value.
SHORT_NUMBER = re.compile(r"\d+(\.\d+)?[kKmMgG]")


class Rule(NamedTuple):
    kind: Literal["spelling", "true", "refused"]
    names: list[str]
    values: Values
    note: str
    ours: Callable[[str, Any], Json] = lambda name, value: {}

    @property
    def is_switch(self) -> bool:
        return any(self.values is values for values in (ON, OFF, EITHER))

    def matches(self, name: str, value: Any) -> bool:
        if name not in self.names:
            return False
        if isinstance(self.values, re.Pattern):
            return bool(self.values.fullmatch(str(value)))
        return value in self.values or str(value) in self.values  # As text, for torch's dtypes.


def spelling(names: str, values: Values, note: str, ours: Callable[[str, Any], Json]) -> Rule:
    return Rule("spelling", names.split(), values, note, ours)


def means(name: str, values: Values, value: Any) -> Rule:
    return spelling(name, values, f"`{value!r}`", lambda *_: {name: value})


def true(names: str, values: Values, why: str) -> Rule:
    return Rule("true", names.split(), values, why)


def refused(names: str, instead: str, values: Values = ANY) -> Rule:
    return Rule("refused", names.split(), values, instead)


def _number(value: Any) -> Any:
    """4k is 4,000, and 4K is 4,096."""
    if not SHORT_NUMBER.fullmatch(str(value)):
        return value
    base = 1000 if value[-1].islower() else 1024
    return round(float(value[:-1]) * base ** ("kmg".index(value[-1].lower()) + 1))


USE_AN_ADAPTER = "Give the adapter as the model, or to `update_weights`. An engine has one at a time."
CONTENT_FORMAT = true(
    "chat_template_content_format", ("auto", "string", "openai"), "Each template gets the form that it reads."
)
ENGINE = [
    means("dtype", ("half", "torch.float16"), "float16"),
    means("dtype", ("float", "torch.float32"), "float32"),
    means("dtype", ("torch.bfloat16",), "bfloat16"),
    means("kv_cache_dtype", ("fp8_e4m3",), "fp8"),
    means("load_format", ("safetensors", "hf"), "auto"),
    means("quantization", ("awq_marlin",), "awq"),
    means("quantization", ("gptq_marlin",), "gptq"),
    means("model_impl", ("vllm",), "minidist"),
    means("max_model_len", (-1, "-1", "auto"), None),
    spelling(
        "max_model_len max_num_batched_tokens",
        SHORT_NUMBER,
        "The number: `4k` is 4,000, and `4K` is 4,096.",
        lambda name, value: {name: _number(value)},
    ),
    spelling("num_gpu_blocks_override", ANY, "`num_device_blocks`", lambda _, value: {"num_device_blocks": value}),
    spelling("kv_cache_memory_bytes", ANY, "`kv_cache_size`", lambda _, value: {"kv_cache_size": f"{_number(value)}B"}),
    true("enable_prefix_caching enforce_eager max_num_seqs max_num_batched_tokens", (None,), "The default applies."),
    true("trust_remote_code", EITHER, "A repository's code is never run. A model that needs it is refused."),
    true("tokenizer_mode", ("auto", "hf"), "The tokenizer is transformers'."),
    true("skip_tokenizer_init", OFF, "The tokenizer is loaded if the model has one."),
    true("task runner", ("auto", "generate"), "Every engine generates."),
    true("enable_chunked_prefill", ON, "Long prompts are always chunked."),
    true("distributed_executor_backend", ("mp", "uni"), "Ranks are local processes, and one rank needs none."),
    true("disable_custom_all_reduce", EITHER, "The collectives are torch's own."),
    true("compilation_config", (0, {}), "Nothing is compiled."),
    true("max_logprobs", range(101), "A request may ask for up to 100."),
    true("guided_decoding_backend", ("auto", "guidance"), "Structured output uses llguidance."),
    true("enable_auto_tool_choice enable_reasoning", ON, "Tool calls and reasoning are parsed with no flag."),
    CONTENT_FORMAT,
    true("disable_log_stats disable_log_requests", EITHER, "Neither prompts nor periodic figures are logged."),
    true("enable_lora enable_expert_parallel enable_sleep_mode enable_log_requests", OFF, "There is no such mode."),
    true("cpu_offload_gb", (0,), "Weights stay on the device."),
    true("hf_overrides override_generation_config", ({},), "Nothing is overridden."),
    refused("kv_cache_dtype", "Use fp8, which is e4m3.", ("fp8_e5m2",)),
    refused("quantization", "Use int8 or fp8, or a GPTQ, AWQ or FP8 checkpoint.", ("bitsandbytes", "gguf")),
    refused("tokenizer_mode skip_tokenizer_init", "Leave it out. To use another tokenizer, name it with `tokenizer`."),
    refused("tokenizer_revision", "Use `revision`, or download the tokenizer and give its folder as `tokenizer`."),
    refused("hf_token", "Set HF_TOKEN in the environment."),
    refused("task runner", "Leave it out. Every engine also embeds, from the last token; there is no other pooling."),
    refused("enable_chunked_prefill", "To keep prompts whole, raise `max_num_batched_tokens` to the context."),
    refused("distributed_executor_backend", "Leave it out on one host. Across hosts, use `listen`."),
    refused("max_logprobs", "Leave it out. A request gets up to 100."),
    refused("logprobs_mode", "Use raw_logprobs or processed_logprobs.", ("raw_logits", "processed_logits")),
    refused("enable_lora lora_modules max_loras max_lora_rank", USE_AN_ADAPTER),
    refused("enable_expert_parallel", "Use `tensor_parallel_size`, which also divides the experts' weights."),
    refused("enable_sleep_mode", "Close the engine to free its memory."),
    refused("cpu_offload_gb", "To fit the weights, use `quantization` or more devices."),
    refused("hf_overrides rope_scaling rope_theta", "Edit config.json in a copy of the model's folder."),
    refused("override_generation_config", "Send the values with each request, or edit generation_config.json."),
    refused("speculative_model num_speculative_tokens", "Use `speculative_config`."),
    refused("limit_mm_per_prompt mm_processor_kwargs", "Leave it out. Prompts are text only."),
    refused(
        "compilation_config attention_backend max_seq_len_to_capture guided_decoding_backend",
        "Leave it out. It chooses among vLLM's own kernels and libraries.",
    ),
    refused("enable_log_requests uvicorn_log_level", "Set MINIDIST_LOG_LEVEL. Prompts are never logged."),
    refused("ssl_keyfile ssl_certfile root_path", "Put a reverse proxy in front of the server."),
    refused("config", "Write the file's settings as flags."),
]
SAMPLING = [
    spelling("guided_decoding", ANY, "`structured_outputs`", lambda _, value: {"structured_outputs": value}),
    true("best_of length_penalty", (1,), "Choices are not ranked."),
    true("use_beam_search early_stopping", OFF, "There is no beam search."),
    true("detokenize spaces_between_special_tokens", ON, "The text is what the tokenizer's `decode` gives."),
    true("extra_args", ({},), "There are none."),
    refused(
        "best_of length_penalty use_beam_search early_stopping",
        "Ask for `n` choices with `logprobs=0`, and keep the one with the highest `cumulative_logprob`.",
    ),
    refused("detokenize spaces_between_special_tokens", "Leave it out, and use `token_ids` in place of the text."),
    refused("output_kind", "Use `LLM.stream` for deltas."),
    refused("extra_args", "Register a logits processor, and give its argument in `logits_processors`."),
]
CALL = [
    CONTENT_FORMAT,
    refused("mm_processor_kwargs", "Leave it out. Prompts are text only."),
    refused("lora_request", USE_AN_ADAPTER),
    refused("prompt_token_ids", "Give the ids as the prompts."),
    refused(
        "tokenization_kwargs", "Use `truncate_prompt_tokens`, or tokenize with `get_tokenizer()` and give the ids."
    ),
    refused("priority", "Register a scheduling policy."),
]


def engine_options(given: Mapping[str, Any]) -> Json:
    """The keywords of `LLM(...)`, in our spelling."""
    return _translate(ENGINE, given)


def sampling_options(given: Mapping[str, Any]) -> Json:
    """The keywords of `SamplingParams(...)`, in our spelling."""
    return _translate(SAMPLING, given)


def call_options(given: Mapping[str, Any]) -> Json:
    """What is left of the keywords of `generate` or `chat` once vLLM's own are dealt with."""
    return _translate(CALL, given)


def _translate(rules: list[Rule], given: Mapping[str, Any]) -> Json:
    options: Json = {}
    theirs = {name for rule in rules for name in rule.names}
    for name, value in given.items():
        rule = next((rule for rule in rules if rule.matches(name, value)), None) if name in theirs else None
        if rule is None:
            ours = {name: value}
        elif value is None:  # As in vLLM, it is as good as left out.
            continue
        elif rule.kind == "refused":
            raise InvalidArgument(f"minidist lacks vLLM's {name}={reprlib.repr(value)}. {rule.note}", name)
        else:
            ours = rule.ours(name, value)
        if twice := [other for other in ours if other != name and given.get(other) is not None]:
            raise InvalidArgument(f"{name} is another name for {twice[0]}. Give only one.", name)
        options = ours | options if value is None else options | ours
    return options
