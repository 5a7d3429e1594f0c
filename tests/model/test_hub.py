"""Models by their hub names. All but the last test are offline, on a cache that they lay out themselves."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import pytest
import torch

from minidist.common.options import EngineOptions
from minidist.model.loading.files import ModelFiles, find_model
from tests.tiny import byte_tokenizer, generate_and_compare, greedy, make_model, save_model

NAME = "tests/tiny"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Makes the folder of one revision in a cache at `tmp_path`."""

    def snapshot(revision, commit):
        repository = tmp_path / "models--tests--tiny"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return repository / "snapshots" / commit

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return snapshot


def test_revision_chooses_among_the_commits_in_download_dir(start, tmp_path, snapshot):
    folders = {name: save_model(snapshot(name, str(i) * 40), seed=i) for i, name in enumerate(["main", "older"])}
    for revision, expected in [(None, "main"), ("older", "older"), ("1" * 40, "older")]:
        with start(NAME, download_dir=str(tmp_path), revision=revision) as llm:
            generate_and_compare(llm, folders[expected], lengths=[5])
    with pytest.raises(ValueError, match="Check the name and the revision"):
        start(NAME, download_dir=str(tmp_path), revision="newer")


def test_a_cache_that_lacks_unused_files_loads_offline(start, tmp_path, snapshot):
    folder, model = snapshot("main", "0" * 40), make_model()
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    trees = pytest.importorskip("huggingface_hub._tree_cache", reason="This version keeps no list of files.")
    listed = ["config.json", "pytorch_model.bin", "trainer_state.json", "model.safetensors"]
    entries = {name: trees.TreeCacheEntry(size=1, blob_id="0" * 40) for name in listed}
    trees.write_tree_cache(str(folder.parents[1]), folder.name, entries)
    with pytest.raises(FileNotFoundError, match="trainer_state"):
        huggingface_hub.snapshot_download(NAME, cache_dir=tmp_path, allow_patterns="*.json")
    with start(NAME, download_dir=str(tmp_path)) as llm:
        generate_and_compare(llm, model, lengths=[5])


def test_the_tokenizer_option_takes_it_from_elsewhere(start, model, tmp_path, snapshot):
    byte_tokenizer("{{ messages[0].content }}!").save_pretrained(snapshot("main", "0" * 40))
    with start(model, tokenizer=NAME, download_dir=str(tmp_path)) as llm:
        (result,) = llm.chat([{"role": "user", "content": "hi"}], greedy(1))
    assert bytes(result.prompt_token_ids) == b"hi!"
    with pytest.raises(ValueError, match="has no tokenizer"):
        start(model, tokenizer=str(tmp_path))


@pytest.mark.parametrize(("status", "code"), [(429, None), (503, None), (403, "GatedRepo"), (404, "EntryNotFound")])
def test_what_the_hub_answers_for_the_weights_is_the_cause_that_is_given(tmp_path, monkeypatch, status, code):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Message", "The hub's own reason.")
            self.send_header("X-Error-Code", code or "Other")
            self.end_headers()

    folder = tmp_path / "models--tests--tiny/snapshots" / ("0" * 40)
    make_model().config.save_pretrained(folder)
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 30)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        with pytest.raises(ValueError, match="has no model.safetensors" if status == 404 else f"{status}.*own reason"):
            ModelFiles(folder, folder).fetch_weights()
        hub.shutdown()


@pytest.mark.hub
def test_only_small_files_are_fetched_until_weights_are_asked_for(tmp_path):
    commit = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
    folder = find_model("openai-community/gpt2", EngineOptions(revision=commit, download_dir=str(tmp_path))).folder
    assert folder.is_relative_to(tmp_path) and folder.name == commit
    assert {file.suffix for file in folder.iterdir()} == {".json", ".txt"}
