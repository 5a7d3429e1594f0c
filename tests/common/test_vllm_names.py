"""Scripts and launch lines as vLLM's users write them, with only the import or the program changed."""

import argparse
import shlex
import threading
from contextlib import suppress

import openai
import pytest
import torch
from waitress import wasyncore

from minidist import LLM, EngineArgs, SamplingParams
from minidist.cli import main, parse
from minidist.common import vllm_names
from minidist.common.options import EngineOptions
from minidist.common.validation import declared
from minidist.serving import server
from tests.tiny import assert_matches, greedy, tokens

PROMPTS = ["My dog is called", "Rivers flow to", "Two and two make"]
CONVERSATION = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Good morning"},
    {"role": "assistant", "content": "Good morning to you."},
    {"role": "user", "content": "Name a river."},
]


@pytest.fixture(scope="module")
def from_flags(model):
    """An engine made as the examples make theirs, from a parser's arguments."""
    parser = argparse.ArgumentParser()
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=model)
    parser.add_argument("--max-tokens", type=int)
    arguments = vars(parser.parse_args(["--dtype", "float32", "--max-tokens", "5"]))
    max_tokens = arguments.pop("max_tokens")
    with LLM(**arguments) as llm:
        params = llm.get_default_sampling_params()
        params.max_tokens, params.temperature, params.ignore_eos, params.logprobs = max_tokens, 0, True, 1
        yield llm, params


def test_the_basic_and_generate_examples(from_flags, model):
    llm, params = from_flags
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0.8, top_p=0.95))
    assert [output.prompt for output in outputs] == PROMPTS
    assert all(0 < len(output.outputs[0].token_ids) <= 16 for output in outputs)
    outputs = llm.generate(PROMPTS, params)
    assert_matches(model, outputs)
    assert [len(ids) for ids in tokens(outputs)] == [5, 5, 5]


def test_the_chat_example(from_flags, model):
    llm, params = from_flags
    (one,) = llm.chat(CONVERSATION, params, use_tqdm=False)
    assert_matches(model, [one])
    assert one.prompt == llm.get_tokenizer().apply_chat_template(
        CONVERSATION, tokenize=False, add_generation_prompt=True
    )
    assert tokens(llm.chat([CONVERSATION] * 10, params, use_tqdm=True)) == tokens([one]) * 10
    template = "{% for message in messages %}{{ message.content }}|{% endfor %}"
    (own,) = llm.chat([CONVERSATION], params, use_tqdm=False, chat_template=template)
    assert own.prompt == "".join(f"{message['content']}|" for message in CONVERSATION)


def test_vllms_keywords_give_the_same_answers_and_its_sizes_are_honoured(model, llm):
    habits = {
        "trust_remote_code": True,
        "tokenizer_mode": "auto",
        "disable_log_stats": True,
        "enable_chunked_prefill": True,
        "enable_lora": False,
        "cpu_offload_gb": 0,
        "distributed_executor_backend": "mp",
        "max_logprobs": 20,
        "hf_overrides": None,
        "load_format": "safetensors",
        "enable_prefix_caching": None,
    }
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, best_of=None, detokenize=True)
    with LLM(model=model, dtype=torch.float32, num_gpu_blocks_override=7, **habits) as theirs:
        assert theirs.stats().device_blocks_total == 7
        assert tokens(theirs.generate(PROMPTS, params, lora_request=None)) == tokens(llm.generate(PROMPTS, greedy()))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"dtype": "half"}, {"dtype": "float16"}),
        ({"dtype": "float"}, {"dtype": "float32"}),
        ({"dtype": torch.bfloat16}, {"dtype": "bfloat16"}),
        ({"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8"}),
        ({"kv_cache_memory_bytes": 4096, "kv_cache_size": None}, {"kv_cache_size": "4096B"}),
        (
            {"max_model_len": "4K", "max_num_batched_tokens": "2.5k"},
            {"max_model_len": 4096, "max_num_batched_tokens": 2500},
        ),
        ({"max_model_len": -1}, {"max_model_len": None}),
    ],
)
def test_another_spelling_becomes_ours(theirs, ours):
    assert vllm_names.engine_options(theirs) == ours


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: LLM("never/loaded", enable_lora=True), "adapter as the model"),
        (lambda llm: LLM("never/loaded", hf_overrides={"rope_theta": 1}), "config.json"),
        (lambda llm: LLM("never/loaded", cpu_offload_gb=4), "quantization"),
        (lambda llm: LLM("never/loaded", max_logprobs=101), "up to 100"),
        (lambda llm: LLM("never/loaded", num_gpu_blocks_override=4, num_device_blocks=5), "Give only one"),
        (lambda llm: LLM("never/loaded", trust_remote=True), "Unknown option"),
        (lambda llm: SamplingParams(best_of=3), "cumulative_logprob"),
        (lambda llm: llm.generate("a", lora_request=object()), "adapter as the model"),
    ],
)
def test_what_we_lack_is_refused_with_what_to_use_instead(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)


def test_a_flag_that_we_lack_is_refused_with_what_to_use_instead(capsys):
    assert main(["serve", "never/loaded", "--lora-modules", "sql=./adapter"]) == 2
    assert "adapter as the model" in capsys.readouterr().err


def test_no_rule_hides_an_option_of_our_own():
    ours = declared(EngineOptions) | declared(SamplingParams)
    hiding = [
        rule
        for rule in vllm_names.ENGINE + vllm_names.SAMPLING
        if rule.values is vllm_names.ANY and ours.keys() & rule.names
    ]
    assert hiding == []


@pytest.mark.parametrize(
    "words",
    ["--foo_bar=1 means what?", "--max_tokens=1 means what?", "--model=x", "--chat", "--prompt", "-tp is", "-h", "--"],
)
def test_text_stays_text_whatever_it_begins_with(words):
    flags = ["--prompt", "--system", "--prompt_template", "--chat-template", "--stop", "--bad-words"]
    line = [word for flag in flags for word in (flag, words)]
    run = parse(["run", *line, "--top_k", "-1", "--prompt=--max_model_len"])
    assert [run.system, run.prompt_template, run.chat_template, *run.stop, *run.bad_words] == [words] * 5
    assert (run.prompt, run.top_k, run.chat) == ([words, "--max_model_len"], -1, False)
    assert parse(["check", "--prompt", words]).prompt == [words]


LAUNCH_LINES = {
    "serve MODEL": {},
    "serve MODEL --dtype auto --api-key token-abc123 --generation-config vllm": {
        "dtype": "auto",
        "generation_config": "vllm",
    },
    "serve --trust-remote-code MODEL --max_model_len 0.5k --gpu-memory-utilization 0.95 --disable-log-requests": {
        "max_model_len": 500,
        "gpu_memory_utilization": 0.95,
    },
    "serve MODEL --served-model-name tiny small --enable-auto-tool-choice --tool-call-parser hermes --dtype=float": {
        "tool_call_parser": "hermes",
        "dtype": "float32",
    },
    "serve --model MODEL -tp 2 -pp 1 -dp=1 --enforce-eager --enable-chunked-prefill --no-enable-prefix-caching": {
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "enforce_eager": True,
        "enable_prefix_caching": False,
    },
}


@pytest.mark.parametrize(
    "line", [pytest.param(line, marks=[pytest.mark.processes] * ("-tp" in line)) for line in LAUNCH_LINES]
)
def test_a_launch_line_starts_a_server_with_our_options_that_answers(line, model, monkeypatch):
    seen = {}

    def serve_one_client(llm, app, listener, grace):
        """In place of serving until a signal comes."""
        http = server.create_http_server(app, listener)
        threading.Thread(target=http.run, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with openai.OpenAI(base_url=url, api_key="token-abc123", max_retries=0) as client:
            name = client.models.list().data[-1].id
            answer = client.completions.create(model=name, prompt="A", max_tokens=3, extra_body={"ignore_eos": True})
        seen.update(name=name, tokens=answer.usage.completion_tokens)
        seen.update({option: getattr(llm.options, option) for option in LAUNCH_LINES[line]})
        http.task_dispatcher.shutdown()
        with suppress(OSError):  # The server's last wake-up may have closed the trigger already.
            http.trigger.pull_trigger(lambda: wasyncore.close_all(http._map))

    monkeypatch.setattr(server, "serve", serve_one_client)
    cheaply = ["--port", "0", "--device", "cpu", "--no-worker-processes", "--max-queued-requests", "2"]
    assert main([*shlex.split(line.replace("MODEL", shlex.quote(model))), *cheaply]) == 0
    assert seen == LAUNCH_LINES[line] | {"name": "small" if "small" in line else model, "tokens": 3}
