"""The public API, in one process, against transformers."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from minidist import LLM, EngineError, SamplingParams
from minidist.common.plugins import SCHEDULING_POLICIES, Policy
from minidist.engine.observer import Observer
from tests import tiny
from tests.processes import ROOT, python, wait_until
from tests.tiny import assert_idle, assert_matches, greedy, prompts, seeded, tokens


def scripted(ids, **more):
    return SamplingParams(max_tokens=len(ids), logits_processors={"script": list(ids)}, **more)


def test_a_batch_of_mixed_lengths_matches_the_reference(llm, model):
    tiny.generate_and_compare(llm, model, (1, 5, 40, 150, 300))
    assert_idle(llm.stats())


@pytest.mark.parametrize("length", [15, 16, 17, 32])
def test_a_prompt_at_a_block_boundary_gives_the_same_output_twice(llm, model, length):
    first, second = (llm.generate(prompts(length, seed=length), greedy())[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, (length - 1) // 16 * 16)
    assert_matches(model, [first, second])


def test_a_cached_prompt_is_scored_at_every_position_again(llm, model):
    for _ in range(2):
        (result,) = llm.generate(prompts(50, seed=3), greedy(0, prompt_logprobs=0))
        assert result.prompt_logprobs[0] is None and len(result.prompt_logprobs) == 50
        assert_matches(model, [result])


def test_a_burst_computes_its_shared_prefix_once(start, model):
    (prefix,) = prompts(200)
    with start() as llm:
        results = llm.generate([prefix + tail for tail in prompts(*range(1, 20), seed=1)], greedy())
    assert [result.num_cached_tokens for result in results] == [0] + [192] * 18
    assert_matches(model, results)


def test_an_evicted_prefix_comes_back_from_the_host(start, model):
    first, other = prompts(60, 100)
    with start(num_device_blocks=7) as llm:
        results = [llm.generate([prompt], greedy())[0] for prompt in (first, other, first)]
        assert llm.stats().cpu_hit_tokens == results[2].num_cached_tokens == 48
    assert_matches(model, results)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("cpu_blocks", "counter"), [(64, "swap_outs"), (0, "recomputes")])
def test_preemption_changes_no_token(start, llm, model, cpu_blocks, counter, caching):
    batch = prompts(48, 48, 20)
    with start(
        num_device_blocks=8, num_cpu_blocks=cpu_blocks, max_num_batched_tokens=16, enable_prefix_caching=caching
    ) as tight:
        scored = greedy(60, prompt_logprobs=0)
        assert_matches(model, tight.generate(batch, scored), params=scored)
        assert 1 <= getattr(tight.stats(), counter) <= 3  # Nobody is evicted again and again.
        assert tokens(tight.generate(batch, seeded(60))) == [tokens(llm.generate([p], seeded(60)))[0] for p in batch]
        assert caching or tight.stats().prefix_hit_tokens == 0
        assert_idle(tight.stats())


def test_full_swap_falls_back_to_recompute(start, llm):
    batch, params = prompts(*range(10, 40, 3)), seeded(30, n=4)
    with start(num_device_blocks=8, num_cpu_blocks=2) as tight:
        assert tokens(tight.generate(batch, params)) == tokens(llm.generate(batch, params))
        assert tight.stats().recomputes and tight.stats().swap_outs
        assert_idle(tight.stats())


def test_there_can_be_more_choices_than_slots(start):
    with start(max_num_seqs=4) as llm:
        (result,) = llm.generate(prompts(40), seeded(n=5))
    assert [choice.index for choice in result.outputs] == list(range(5))
    assert len({tuple(choice.token_ids) for choice in result.outputs}) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="Only GNU OpenMP is asked to end its threads.")
def test_the_callers_idle_openmp_threads_end_when_it_submits(llm):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def caller():
        usual = torch.get_num_threads()
        torch.set_num_threads(2)
        before = threads()
        torch.ones(2**20).sum()
        team = threads() - before
        llm.generate(prompts(4), greedy(2))
        wait_until(lambda: not team & threads())
        torch.set_num_threads(usual)
        return team, torch.ones(2**20).sum().item()

    with ThreadPoolExecutor(1) as pool:
        team, total = pool.submit(caller).result()
    assert team and total == 2**20


def test_layers_that_load_on_several_threads_give_the_same_model_and_checksum(start, llm, model, monkeypatch):
    monkeypatch.setattr("minidist.model.loading.builder.LARGE_LAYER", 0)
    usual = torch.get_num_threads()
    with start(threads_per_rank=3) as threaded:
        tiny.generate_and_compare(threaded, model)
        assert threaded.ranks()[0].ready.weights_digest == llm.ranks()[0].ready.weights_digest
    torch.set_num_threads(usual)


def test_the_pool_limits_the_context(start, caplog):
    with start(num_device_blocks=2) as llm:
        assert "limited to 32 tokens" in caplog.text
        with pytest.raises(ValueError, match=r"100 tokens.*KV cache holds 32"):
            llm.generate(prompts(5, 100))
        with pytest.raises(ValueError, match="32 tokens and needs room for one more"):
            llm.generate(prompts(32), greedy(None))
        assert llm.stats().prefix_query_tokens == 0  # The call's good prompt was not queued either.
        (choice,) = llm.generate(prompts(30), greedy(20))[0].outputs
        assert (len(choice.token_ids), choice.finish_reason) == (2, "length")
        assert len(tokens(llm.generate(prompts(4), greedy(None)))[0]) == 28


def test_aborting_the_first_of_two_equal_prompts_in_mid_prefill_leaves_the_second_right(start, llm):
    (prompt,) = prompts(64, seed=9)
    with start(max_num_batched_tokens=16) as chunked:
        first, second = (chunked.prepare(prompt, greedy()) for _ in range(2))

        class AbortAtSecondChunk(Observer):
            def on_step_begin(self, scheduler, step, now):
                if step.chunks[0].start == 16:
                    chunked.abort([first])

        chunked.observers.add(AbortAtSecondChunk())
        chunked.submit([first, second])
        assert tokens([second.result()]) == tokens(llm.generate([prompt], greedy()))
        assert (first.result().outputs[0].finish_reason, second.output.num_cached_tokens) == ("abort", 32)
        assert_idle(chunked.stats())


def test_a_requests_choices_share_its_prompt(llm):
    request = llm.prepare(prompts(300)[0], greedy(1, n=100))
    llm.submit([request])
    request.result()
    assert len({id(seq.prompt_ids) for seq in request.sequences}) == len({id(s.keys) for s in request.sequences}) == 1


def test_closing_a_stream_frees_its_blocks(llm):
    stream = llm.stream("hello", greedy(400))
    next(stream)
    stream.close()
    stream.close()
    assert_idle(llm.stats())


@pytest.mark.timeout(60)
def test_a_stream_that_is_collected_in_the_middle_of_a_submit_hangs_nothing(llm):
    stream, request = llm.stream("hello", greedy(400)), llm.prepare("a", greedy())

    class Collecting(list):
        def __len__(self):
            stream.close()  # As the garbage collector might, at any allocation.
            return super().__len__()

    request.sequences = Collecting(request.sequences)
    llm.submit([request])
    assert request.result().outputs[0].finish_reason == "length"
    assert_idle(llm.stats())


def test_a_stream_adds_up_to_the_whole_answer(llm):
    params = seeded(40, n=3, logprobs=1)
    deltas = list(llm.stream("hello", params))
    for choice in llm.generate("hello", params)[0].outputs:
        own = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.text for delta in own) == choice.text
        assert [token for delta in own for token in delta.token_ids] == choice.token_ids
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + ["length"]


def test_a_stop_string_cuts_the_text_streamed_or_not(llm):
    params = scripted(b"red green blue", stop="een bl")
    (choice,) = llm.generate("x", params)[0].outputs
    assert (choice.text, choice.finish_reason) == ("red gr", "stop")
    assert "".join(delta.text for delta in llm.stream("x", params)) == "red gr"
    assert llm.generate("x", scripted(b"red green", stop="een bl"))[0].outputs[0].text == "red green"
    assert llm.generate("x", scripted(b"a.b.c", stop=".", min_tokens=2))[0].outputs[0].text == "a.b"


@pytest.mark.parametrize("eos", [tiny.EOS, tiny.END_OF_TURN])
def test_every_eos_stops_unless_ignored(llm, eos):
    def answer(**more):
        (choice,) = llm.generate("x", scripted([97, eos, 98], **more))[0].outputs
        return choice.text, choice.finish_reason

    assert answer() == ("a", "stop")
    assert answer(ignore_eos=True) == ("ab", "length")
    assert answer(ignore_eos=True, skip_special_tokens=False)[0] in ("a</s>b", "a<eot>b")
    assert answer(ignore_eos=True, stop_token_ids=[98]) == ("a", "stop")


def test_min_tokens_holds_off_the_stop_tokens(llm):
    (ids,) = tokens(llm.generate("x", SamplingParams(min_tokens=3, logit_bias={tiny.EOS: 100})))
    assert len(ids) == 4 and ids[3] == tiny.EOS


def test_a_prompt_gets_one_bos_and_token_ids_get_none(llm):
    (chat,) = llm.chat([{"role": "user", "content": [{"type": "text", "text": "hi"}]}])
    assert chat.prompt_token_ids == [tiny.BOS, *b"user: hi", tiny.END_OF_TURN, *b"assistant: "]
    assert [r.prompt_token_ids for r in llm.generate(["hi", [5, 6]])] == [[tiny.BOS, *b"hi"], [5, 6]]
    assert len(llm.chat([[{"role": "user", "content": "a"}]] * 2)) == 2


def test_an_embedding_is_the_last_hidden_state_at_unit_length(llm, model):
    batch = prompts(3, 40)
    for prompt, vector in zip(batch * 2, llm.embed(batch) + llm.embed(batch), strict=True):
        expected = tiny.reference(model).model(torch.tensor([prompt])).last_hidden_state[0, -1]
        torch.testing.assert_close(torch.tensor(vector), expected / expected.norm(), atol=1e-4, rtol=0)


def test_the_engines_seed_repeats_requests_that_bring_none(start):
    def run(seed):
        with start(seed=seed) as llm:
            return tokens(llm.generate(["a", "a"], SamplingParams(ignore_eos=True)))

    first = run(1)
    assert first == run(1) != run(2) and first[0] != first[1]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_filters_are_greedy(llm, settings):
    assert tokens(llm.generate("hi", SamplingParams(ignore_eos=True, **settings))) == tokens(
        llm.generate("hi", greedy(16))
    )


@pytest.mark.parametrize("settings", [{"top_k": -1}, {"top_k": 0}, {"top_k": 5000}, {"top_k": 2**40}, {"top_p": 1}])
def test_filters_that_are_off_change_nothing(llm, settings):
    assert tokens(llm.generate("hi", SamplingParams(seed=2**70, **settings))) == tokens(
        llm.generate("hi", SamplingParams(seed=2**70))
    )


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": math.nan},
        {"temperature": -1},
        {"temperature": math.inf},
        {"logprobs": 999999},
        {"stop": [""]},
        {"n": 0},
        {"logits_processors": {"script": print}},
        {"stop_token_ids": [1] * 1025},
        {"n": True},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"logit_bias": {"x": 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {tiny.VOCAB: 1}},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [tiny.VOCAB]},
    ],
)
def test_bad_sampling_is_refused_by_name(llm, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        llm.generate("hi", SamplingParams(**bad))


@pytest.mark.parametrize(
    "prompt", ["", [], [-1], [tiny.VOCAB], [1.5], [True], None, "\ud800", "x" * 10**7], ids=range(9)
)
def test_a_bad_prompt_is_refused(llm, prompt):
    with pytest.raises(ValueError, match=r"prompt|text"):
        llm.generate(["fine", prompt])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seq": 4}, "Did you mean 'max_num_seqs'"),
        ({"block_size": 24}, "power of two"),
        ({"swap_space": "100B"}, "one block takes 6,144 bytes"),
        ({"swap_space": 8192}, r"8.0 TiB, but the memory has"),
        ({"kv_cache_size": "lots"}, "2GiB"),
        ({"kv_cache_size": 0}, "too small"),
        ({"kv_cache_size": 1, "num_device_blocks": 4}, "only one"),
        ({"max_model_len": 513}, "context is 512"),
        ({"tensor_parallel_size": 7}, "6 heads"),
        ({"pipeline_parallel_size": 4}, "3 layers"),
        ({"prefill": "tp=0"}, "tp=2,pp=1"),
        ({"decode": "tp=1", "data_parallel_size": 2}, "takes its sizes"),
        ({"scheduling_policy": "lifo"}, "fcfs"),
        ({"plugins": ["no_such_plugin"]}, "no_such_plugin.*ModuleNotFoundError"),
        ({"trace": "trace.txt"}, "html"),
    ],
)
def test_bad_options_are_refused_with_the_fix(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(**options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_cuda_with_no_gpu_is_refused(start):
    with pytest.raises(ValueError, match="sees no such GPU"):
        start(device="cuda")


def test_a_model_that_cannot_fit_is_refused_with_the_sizes():
    with pytest.raises(ValueError, match=r"weights take 1.5 TiB.*is free"):
        LLM(ROOT / "examples/models/llama-3.1-405b", load_format="dummy", dtype="float32", device="cpu")


def test_a_failing_logits_processor_fails_only_its_own_request(llm, model):
    bad, good = llm.generate(["a", "b"], [SamplingParams(logits_processors={"raise": None}), greedy()])
    assert bad.outputs[0].finish_reason == "error" and "ZeroDivisionError" in bad.outputs[0].error
    assert_matches(model, [good])


def test_a_failing_scheduling_policy_fails_only_its_own_request(start, model, monkeypatch):
    monkeypatch.setitem(
        SCHEDULING_POLICIES, "odd", Policy(lambda seq: {1: None, 2: math.nan, 3: "x"}.get(seq.params.seed, 0))
    )
    with start(scheduling_policy="odd") as llm:
        good, *bad = llm.generate(["a"] * 4, [greedy(seed=seed) for seed in range(4)])
        assert all("policy 'odd' failed" in result.outputs[0].error for result in bad)
        assert_matches(model, [good])
        assert_idle(llm.stats())


def test_threads_share_one_engine(llm, model):
    with ThreadPoolExecutor(8) as threads:
        batches = threads.map(lambda seed: llm.generate(prompts(9, 30, seed=seed), greedy(), use_tqdm=False), range(16))
        assert_matches(model, [result for batch in batches for result in batch])


def test_closing_the_engine_wakes_its_callers(start):
    llm = start(max_num_seqs=1)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(llm.generate, ["a"] * 100, greedy(400))
        wait_until(lambda: llm.stats().running)
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            call.result()
    with pytest.raises(EngineError, match="closed"):
        llm.generate("a")


@pytest.mark.processes
def test_an_unguarded_script_runs_twice_without_triton_and_prints_nothing(model, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys; sys.modules['triton'] = None\n"
        "from minidist import LLM\n"
        f"assert LLM({model!r}).generate('a')\n"
        f"assert LLM({model!r}, tensor_parallel_size=2).generate('a')\n"
    )
    (tmp_path / "triton.py").write_text("raise ImportError('not here')")  # The workers look in this folder too.
    run = subprocess.run(python(tmp_path / "script.py"), capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
