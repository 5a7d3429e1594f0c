"""The worked extensions, with several ranks."""

import json
from dataclasses import replace

import pytest
import torch

from minidist.cli import main
from minidist.common.plugins import ARCHITECTURES
from minidist.model.families import llama
from tests import tiny
from tests.tiny import assert_matches, greedy, prompts, tokens


@pytest.mark.processes
def test_the_new_architecture_matches_transformers(start, tmp_path, monkeypatch):
    monkeypatch.delitem(ARCHITECTURES, "GraniteForCausalLM")  # So that only the plugin can describe it.
    folder = tiny.save_model(tmp_path, "granite")
    with start(folder, plugins=["examples.plugins.granite"], prefill="tp=2", decode="pp=2") as llm:
        tiny.generate_and_compare(llm, folder)


def test_a_plugin_can_use_the_settings_of_the_built_in_families(start, tmp_path, monkeypatch):
    def gemma(config):
        return replace(llama(config), norm_offset=1.0, embedding_scale=config["hidden_size"] ** 0.5)

    monkeypatch.setitem(ARCHITECTURES, "GemmaForCausalLM", gemma)
    folder = tiny.save_model(tmp_path, "Gemma", head_dim=8)
    with start(folder, model_impl="minidist") as llm:
        tiny.generate_and_compare(llm, folder)


@pytest.mark.processes
def test_the_logits_processor_matches_transformers(start, model):
    (prompt,) = prompts(30)
    expected = tiny.reference(model).generate(
        torch.tensor([prompt]), max_new_tokens=80, no_repeat_ngram_size=2, eos_token_id=None
    )
    with start(plugins=["examples.plugins.no_repeat"], tensor_parallel_size=2) as llm:
        banned, free = tokens(
            llm.generate([prompt] * 2, [greedy(80, logits_processors={"no_repeat_ngram": 2}), greedy(80)])
        )
    assert banned == expected[0, 30:].tolist() != free


@pytest.mark.processes
def test_the_policy_serves_the_shortest_first_and_bench_accepts_it(start, model, tmp_path):
    plugin = "examples.plugins.shortest_first"
    with start(plugins=[plugin], scheduling_policy="shortest-first", pipeline_parallel_size=2, max_num_seqs=1) as llm:
        results = llm.generate(prompts(40, 5, 20), greedy())
    assert_matches(model, results)
    assert [len(r.prompt_token_ids) for r in sorted(results, key=lambda r: dict(r.events)["finished"])] == [5, 20, 40]
    flags = ["--plugins", plugin, "--scheduling-policy", "shortest-first", "--workload", "20:4", "--rate", "100"]
    assert main(["bench", "--model", model, "--output", str(tmp_path / "r.json"), *flags]) == 0
    assert json.loads((tmp_path / "r.json").read_bytes())["options"]["scheduling_policy"] == "shortest-first"
