"""Models whose layers keep different caches: recurrent states, windows that forget, and keys that layers share."""

import re
from functools import cache

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from minidist import SamplingParams
from minidist.ops.delta_rule import fast_delta_rule, reference_delta_rule
from tests import tiny
from tests.quantized import weight_bytes
from tests.tiny import assert_idle, assert_matches, greedy, prompts, seeded, tokens

FAMILIES = ["qwen3.5-multimodal", "qwen3.5-moe", "lfm2", "granite4", "nemotron-h", "gemma4", "gemma3"]
TIGHT = {"block_size": 4, "num_device_blocks": 24, "num_cpu_blocks": 24, "max_num_batched_tokens": 21}
LOOKUP = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}
BATCH = [*prompts(1, 2, 33, 45, 20), [1, 2, 3] * 9]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: tiny.save_model(tmp_path_factory.mktemp("model"), family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_exact_under_memory_pressure_with_speculation_and_a_warm_cache(start, saved, family):
    with start(saved(family), **TIGHT, **LOOKUP) as llm:
        scored = greedy(30, prompt_logprobs=1)
        assert_matches(saved(family), llm.generate(BATCH, scored), params=scored)
        assert_matches(saved(family), llm.generate(BATCH[2:4] * 2, greedy(6, n=2)))
        stats = llm.stats()
        assert stats.swap_outs and stats.draft_tokens and stats.prefix_hit_tokens
        assert_idle(stats)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3.5-multimodal", {"prefill": "tp=2", "decode": "tp=3,pp=2"}),
        ("qwen3.5-moe", {"prefill": "pp=3", "decode": "tp=2"}),
        *((family, {"decode": ""}) for family in ("lfm2", "granite4", "nemotron-h", "gemma4")),
    ],
    ids=str,
)
def test_a_family_is_exact_on_a_split_with_a_worker_killed(start, saved, family, layout):
    with start(saved(family), **TIGHT, **LOOKUP, **layout) as llm:
        assert_matches(saved(family), llm.generate(BATCH, greedy(12)))
        stream = llm.stream(BATCH[3], greedy(50))
        first = next(stream)
        psutil.Process(llm.stats().workers[-1].pid).kill()
        streamed = first.token_ids + [token for delta in stream for token in delta.token_ids]
        whole = llm.generate([BATCH[3]], greedy(50))
        assert_matches(saved(family), whole)
        assert [streamed] == tokens(whole) and llm.stats().restarts == 1 and llm.stats().migrations >= len(BATCH)
        assert_idle(llm.stats())


@pytest.mark.parametrize("family", ["qwen3.5", "granite4"])
class TestWhatOtherEnginesGotWrong:
    def test_a_first_chunk_of_one_token_does_not_read_the_last_owners_state(self, start, saved, family):
        with start(saved(family), max_num_seqs=1, max_num_batched_tokens=1) as llm:
            assert_matches(saved(family), llm.generate(prompts(9, 1, 3), greedy(3)))

    def test_padding_rows_write_to_no_live_state(self, start, saved, family):
        with start(saved(family)) as llm:  # A CPU pads the step that holds the second prompt.
            stream = llm.stream(BATCH[4], greedy(100))
            streamed = next(stream).token_ids
            assert_matches(saved(family), llm.generate(prompts(70), greedy(2)))
            streamed += [token for delta in stream for token in delta.token_ids]
            assert [streamed] == tokens(llm.generate([BATCH[4]], greedy(100)))

    def test_a_chunk_shorter_than_the_convolution_leaves_a_shared_snapshot_whole(self, start, saved, family):
        with start(saved(family)) as llm:
            (stem,) = prompts(32)
            results = [llm.generate([stem + tail], greedy(3))[0] for tail in ([7] * 9, [1], [2, 3], [4] * 5)]
        assert_matches(saved(family), results)
        assert [result.num_cached_tokens for result in results] == [0, 32, 32, 32]

    def test_a_step_with_no_draft_tokens_after_accepted_ones_has_the_right_state(self, start, saved, family):
        script = [5, 6, 7, 8] * 4 + list(range(20, 30))  # The lookup is right, and then finds nothing.
        params = greedy(len(script), logits_processors={"script": script + [0] * 5}, logprobs=0)
        with start(saved(family), plugins=["tests.faults"], **LOOKUP) as llm:
            (choice,) = llm.generate([[1]], params)[0].outputs
            assert llm.stats().accepted_tokens
        expected = tiny.reference_logprobs(saved(family), [1, *script])[range(len(script)), script]
        found = torch.tensor([position[token].logprob for position, token in zip(choice.logprobs, script, strict=True)])
        assert torch.allclose(found, expected, atol=1e-3)

    def test_aborts_among_swaps_and_failed_admissions_leave_no_state_stale_or_held(self, start, saved, family):
        with start(saved(family), **TIGHT) as llm:
            streams = [llm.stream(prompt, greedy(40)) for prompt in BATCH * 2]
            for delta in streams[0]:
                if llm.stats().swapped or delta.finish_reason:
                    break
            for stream in reversed(streams):
                stream.close()
            assert_idle(llm.stats())
            assert_matches(saved(family), llm.generate(BATCH, greedy(5)))

    def test_a_second_turn_and_a_burst_with_one_system_prompt_reuse_their_prefix(self, start, saved, family):
        def turn(role, content):
            return {"role": role, "content": content}

        system, first = (
            turn("system", "Answer in as few words as will do, and never guess. " * 2),
            turn("user", "Why? " * 9),
        )
        with start(saved(family)) as llm:
            burst = llm.chat([[system, turn("user", word * 40)] for word in "abcd"], greedy(3))
            (opening,) = llm.chat([first], greedy(3))
            (second,) = llm.chat([first, turn("assistant", "Because."), turn("user", "So?")], greedy(3))
            assert llm.stats().states_total > 4
        assert_matches(saved(family), [*burst, second])
        assert [result.num_cached_tokens for result in burst] == [0, 112, 112, 112]
        assert second.num_cached_tokens > len(opening.prompt_token_ids) - 8 - 16


def test_a_pool_too_small_for_one_state_is_refused_with_the_size_that_would_do(start, saved):
    with pytest.raises(ValueError, match="recurrent state take") as refusal:
        start(saved("qwen3.5"), kv_cache_size="5KB")
    least = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    with start(saved("qwen3.5"), kv_cache_size=f"{least}B") as llm:
        assert_matches(saved("qwen3.5"), llm.generate(prompts(9, 10), greedy(5)))
        pools = llm.ranks()[0].ready.pools
    assert sum(pool.device_blocks * pool.block_bytes for pool in pools) == least


def test_five_windowed_layers_to_a_full_one_run_a_long_prompt_in_a_pool_of_four_tenths(start, tmp_path):
    layers = {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "sliding_window": 32,
    }
    folder = tiny.save_model(tmp_path, "gemma3", max_position_embeddings=1024, **layers)
    keeping_all = 1024 * 6 * 2 * 2 * 16 * 4  # Tokens, layers, keys and values, heads, channels, bytes.
    with start(folder, kv_cache_size=f"{int(0.4 * keeping_all)}B") as llm:
        assert llm.max_model_len == 1024
        assert_matches(folder, llm.generate(prompts(1000), greedy(8)))


@pytest.mark.parametrize(("family", "draft"), [("mistral", "llama"), ("gemma3", "gemma3"), ("qwen3.5", "mistral")])
def test_a_draft_model_changes_no_token_whatever_kinds_of_layer_the_two_have(start, saved, family, draft):
    config = {"model": saved(draft), "prompt_lookup_min": 64, "prompt_lookup_max": 64}  # So that no lookup succeeds.
    with start(saved(family)) as plain, start(saved(family), speculative_config=config, **TIGHT) as llm:
        assert tokens(llm.generate(BATCH, seeded(25))) == tokens(plain.generate(BATCH, seeded(25)))
        stats = llm.stats()
    assert stats.draft_tokens and (family != draft or stats.accepted_tokens == stats.draft_tokens)


def test_a_recurrent_draft_model_is_refused_by_name(start, saved):
    with pytest.raises(ValueError, match=r"draft model .* has recurrent layers"):
        start(speculative_config={"model": saved("qwen3.5")})


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "lfm2", "gemma4"])
def test_rounding_works_on_a_family(start, saved, family):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with start(saved(family)) as wide, start(saved(family), quantization="int8") as narrow:
        scores = [llm.generate([BATCH[3]], params)[0].prompt_logprobs[1:] for llm in (wide, narrow)]
        assert weight_bytes(narrow) < 0.7 * weight_bytes(wide)
    errors = [abs(a[token].logprob - b[token].logprob) for a, b, token in zip(*scores, BATCH[3][1:], strict=True)]
    assert sum(errors) / len(errors) < 0.4  # These tiny heads are sensitive. A row in the wrong place gives over 1.


@pytest.mark.parametrize("family", ["qwen3.5-multimodal", "mistral3", "gemma4", "llava", "granite4-attention"])
def test_a_wrappers_other_weights_are_never_opened(start, saved, tmp_path, family):
    tiny.make_model(family).config.save_pretrained(tmp_path)
    weights = load_file(f"{saved(family)}/model.safetensors")
    text = {key: value for key, value in weights.items() if not re.search("vis|projector", key)}
    save_file(text, tmp_path / "text.safetensors")
    files = {key: "text.safetensors" if key in text else "absent.safetensors" for key in weights}
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    tiny.edit_json(tmp_path / "model.safetensors.index.json", weight_map=files)
    with start(tmp_path) as llm:
        tiny.generate_and_compare(llm, saved(family))


@pytest.mark.parametrize(("sequences", "length"), [(3, 1), (1, 2), (2, 64), (1, 150)])
def test_the_fast_delta_rule_agrees_with_its_equation(sequences, length):
    torch.manual_seed(0)
    q, k = torch.nn.functional.normalize(torch.randn(2, sequences, length, 2, 8), dim=-1)
    v, beta = torch.randn(sequences, length, 2, 3, 4), torch.rand(sequences, length, 2, 3)
    log_decay = -torch.rand_like(beta) * torch.tensor([0.01, 1, 100])  # Heads that remember long, and not at all.
    states = torch.randn(sequences, 2, 3, 8, 4).repeat(2, 1, 1, 1, 1, 1)
    fast, slow = (
        rule(list(own), q, k, v, beta, log_decay)
        for rule, own in zip((fast_delta_rule, reference_delta_rule), states, strict=True)
    )
    assert torch.allclose(fast, slow, atol=1e-3) and torch.allclose(*states, atol=1e-3)
