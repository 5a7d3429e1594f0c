"""What else lies in a model's folder and changes its results is honoured, or refused by name."""

import json
import shutil

import pytest
import torch

from minidist.common.options import EngineOptions
from minidist.common.plans import Assignment
from minidist.model.loading.load import expected_weight_bytes, load_model
from minidist.model.resolve import resolve
from minidist.parallel.groups import Group
from minidist.platform.heartbeat import Heartbeat
from tests.model.test_lora import lora, save_adapter
from tests.tiny import edit_json, greedy, make_model, tokens

CPU = torch.device("cpu")


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.mark.parametrize(
    ("pooling", "last", "refusal"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, "Normalize", None),
        ({"pooling_mode": "lasttoken"}, "Normalize", None),
        ({"pooling_mode_mean_tokens": True}, "Normalize", "pooling_mode_mean_tokens"),
        ({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}, "Normalize", "cls_token"),
        ({"pooling_mode_lasttoken": True}, "Dense", "models.Dense"),
    ],
)
def test_an_embedding_is_what_modules_json_asks_for_or_is_refused(start, llm, folder, pooling, last, refusal):
    paths = {"Transformer": "", "Pooling": "1_Pooling", last: f"2_{last}"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    with start(folder) as other:
        assert tokens(other.generate("a", greedy())) == tokens(llm.generate("a", greedy()))
        if refusal:
            with pytest.raises(ValueError, match=refusal):
                other.embed("a")
        else:
            assert other.embed("a") == llm.embed("a")


def test_a_generation_config_may_ask_for_greedy_answers_and_suppress_tokens(start, llm, folder):
    ((likeliest, *_),) = tokens(llm.generate("a", greedy()))
    edit_json(folder / "generation_config.json", do_sample=False, suppress_tokens=[likeliest])
    with start(folder) as other:
        (found,) = tokens(other.generate("a"))
    assert [found] == tokens(llm.generate("a", greedy(len(found), logit_bias={likeliest: -100})))


@pytest.mark.parametrize("setting", [{"no_repeat_ngram_size": 3}, {"num_beams": 4}, {"bad_words_ids": [[5]]}], ids=str)
def test_a_way_of_decoding_that_we_lack_is_refused_unless_the_config_is_set_aside(start, folder, setting):
    edit_json(folder / "generation_config.json", **setting)
    with pytest.raises(ValueError, match=f"{next(iter(setting))}.*generation_config to none"):
        start(folder)
    start(folder, generation_config="none").close()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_own_template_and_generation_config_come_before_its_bases(start, model, tmp_path):
    save_adapter(model, tmp_path, lora())
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    with start(tmp_path) as llm:
        assert llm.chat([{"role": "user", "content": "hi"}], greedy(1))[0].prompt == "hi?"
        assert llm.get_default_sampling_params().top_k == 3


def test_a_template_may_lie_with_the_processors_files(start, folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    with start(folder) as llm:
        assert llm.chat([{"role": "user", "content": "hi"}], greedy(1))[0].prompt == "hi!"


@pytest.mark.parametrize(("tied", "adapted"), [(False, False), (True, False), (False, True)])
def test_the_estimate_of_memory_is_what_a_16_bit_checkpoint_takes_in_a_float32_model(tmp_path, tied, adapted):
    sizes = {"hidden_size": 96, "intermediate_size": 400} if adapted else {}
    make_model(tie_word_embeddings=tied, **sizes).bfloat16().save_pretrained(folder := tmp_path / "base")
    if adapted:
        save_adapter(tmp_path / "base", folder := tmp_path / "adapter", lora(target_modules="all-linear"))
    options = EngineOptions()
    assignment = Assignment(str(folder), resolve(str(folder), options).spec, options)
    held = load_model(assignment, CPU, torch.float32, Group(), Heartbeat()).weight_bytes
    assert expected_weight_bytes(assignment, CPU, torch.float32) == pytest.approx(held, rel=0.07 if adapted else 0.05)
