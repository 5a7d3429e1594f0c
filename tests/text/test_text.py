"""The text is what the tokenizer decodes, for each kind of tokenizer; and stop strings and offsets agree with it."""

import io
import random
from functools import cache
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from minidist.common.options import EngineOptions
from minidist.model.loading.files import ModelFiles
from minidist.text import tokenizer as long_text
from minidist.text.chat import Chat
from minidist.text.detokenizer import Detokenizer, StopStrings, echo, ending
from minidist.text.tokenizer import Tokenizer
from tests import tiny
from tests.text.chatting import ASK, saying

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
WORDS = ["a", "b", "ab", " ", "  ", "\n", ".", "'s", "é", "猫", "🦩", "\ufffd", "1", "111", "<s>", "</s>"]
TEXTS = st.lists(st.sampled_from([*WORDS, "鱻", "\x00"]), max_size=30).map("".join)
KINDS = ["byte-level", "byte-fallback", "metaspace", "wordpiece", "word-suffix"]


def words(count, seed=0):
    return "".join(random.Random(seed).choices(WORDS, k=count))


def load(folder):
    model = SimpleNamespace(
        tokenizer_folder=folder, files=ModelFiles(folder, folder), config={}, spec=SimpleNamespace(vocab_size=999)
    )
    return Tokenizer(model, EngineOptions())


def byte_level_vocabulary():
    """Some of its tokens end one character and begin the next."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cat, bird, odd = (spell.pre_tokenize_str(character)[0][0] for character in "猫🦩\ufffd")
    merges = [
        (cat[2], bird[0]),
        ("a", cat[0]),
        (odd[0], odd[1]),
        (odd[:2], odd[2]),
        (odd, cat[0]),
        ("Ġ", "Ġ"),
        ("a", "b"),
    ]
    names = [*sorted(spell.alphabet()), *map("".join, merges)]
    return models.BPE({name: i for i, name in enumerate(names)}, merges), spell


def build(kind):
    def numbered(*names):
        return {name: i for i, name in enumerate(names)}

    if kind == "byte-level":
        model, splitter = byte_level_vocabulary()
        decoder = decoders.ByteLevel()
    elif kind == "byte-fallback":
        names = numbered("▁", "a", "b", "▁a", "▁▁", "ab", "猫", *(f"<0x{byte:02X}>" for byte in range(256)))
        model = models.BPE(names, [("▁", "a"), ("▁", "▁"), ("a", "b")], byte_fallback=True)
        splitter = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        decoder = decoders.Sequence(steps)
    elif kind == "metaspace":
        model = models.Unigram([(name, -1.0) for name in ["?", "▁", "▁a", "▁ab", "▁\ufffd", *"ab.é猫\ufffd1"]], 0)
        splitter, decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    elif kind == "wordpiece":
        model = models.WordPiece(numbered("?", *"ab.'s猫1", "##a", "##b", "##1"), unk_token="?")
        splitter, decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    else:
        names = numbered("?", *"ab1.猫", *(letter + "</w>" for letter in "ab1.猫"))
        model = models.BPE(names, [], unk_token="?", end_of_word_suffix="</w>")
        splitter, decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizers.NFC(), splitter, decoder
    backend.add_special_tokens(["<s>", "</s>"])
    special = [(name, backend.token_to_id(name)) for name in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    @cache
    def tokenizer_of(kind):
        folder = tmp_path_factory.mktemp(kind)
        build(kind).save_pretrained(folder)
        return load(folder)

    return tokenizer_of


def continuation(tokenizer, prompt, output, skip=True):
    hidden = tokenizer.special_ids if skip else frozenset()
    return "".join(map(Detokenizer(tokenizer, hidden, ending(prompt, hidden)).add, output))


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(TEXTS, TEXTS, st.booleans())
def test_prompt_and_output_read_as_the_tokenizer_decodes_them(tokenizer_of, kind, first, second, skip):
    tokenizer = tokenizer_of(kind)
    prompt, output = tokenizer.encode(first), tokenizer.encode(second, add_special_tokens=False)
    before, whole = (tokenizer.hf.decode(ids, skip_special_tokens=skip) for ids in (prompt, prompt + output))
    assert before + continuation(tokenizer, prompt, output, skip) == whole


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_character_may_be_cut_by_the_prompts_end_or_by_the_outputs(tokenizer_of, kind):
    tokenizer, text = tokenizer_of(kind), "ba猫🦩鱻\ufffd猫" + "\ufffd" * 30
    ids = tokenizer.encode(text, add_special_tokens=False)
    for cut in range(len(ids) + 1):
        head, tail = continuation(tokenizer, [], ids[:cut]), continuation(tokenizer, ids[:cut], ids[cut:])
        assert text.startswith(head) and text.endswith(tail) and len(text) - len(head + tail) in (0, 1)
        assert head + tail == text or text[len(head)] == "\ufffd"  # The prompt's own decoding shows that one already.


@quick
@given(st.binary(max_size=40))
def test_bytes_that_are_no_text_read_as_if_decoded_at_once(llm, data):
    assert continuation(llm.tokenizer, b"x", data + b".") == llm.get_tokenizer().decode([*data, *b"."])


@settings(quick, max_examples=300)
@given(st.lists(st.text("abé", max_size=3)), st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_the_earliest_stop_string_in_the_first_token_that_completes_one(pieces, stops):
    search, seen, released = StopStrings(stops, frozenset(), include=False), "", ""
    for piece in pieces:
        seen, released = seen + piece, released + search.add(piece, "", may_stop=True)
        if starts := [seen.find(stop) for stop in stops if stop in seen]:
            assert released == seen[: min(starts)] and seen.startswith(released + search.found)
            return
        held = seen.removeprefix(released)
        assert search.found is None and any(stop.startswith(held) for stop in stops)
    assert released + search.flush() == seen


@pytest.mark.parametrize(
    ("said", "more", "expected"),
    [
        ("ab<s>cd", {"stop": "<s>"}, ("ab", "<s>")),
        ("a<s>b<s>cd", {"stop": "<s>c"}, ("ab", "<s>c")),
        ("ab<s>cd", {"stop": "bc"}, ("a", "bc")),
        ("ab<s>cd", {"stop": ["s", "<"]}, ("abcd", None)),
        ("ab<s>cd", {"stop": "s>", "skip_special_tokens": False}, ("ab<", "s>")),
        ("abcd", {"stop": "bc", "include_stop_str_in_output": True}, ("abc", "bc")),
        ("abcd", {"stop_token_ids": [99]}, ("ab", 99)),
        ("abcd", {"stop_token_ids": [99], "include_stop_str_in_output": True}, ("abc", 99)),
        ("a\ufffd", {}, ("a\ufffd", None)),
    ],
)
def test_a_choice_ends_at_its_stop_and_says_which(llm, said, more, expected):
    (choice,) = llm.generate("x", saying(llm, said, **more))[0].outputs
    assert (choice.text, choice.stop_reason, choice.finish_reason) == (*expected, "stop")
    assert "".join(delta.text for delta in llm.stream("x", saying(llm, said, **more))) == choice.text


def test_offsets_point_into_the_text_streamed_or_not(llm):
    params = saying(llm, "a猫<s>bcdef", logprobs=0, stop=["cde", "猫bx"])
    (choice,) = llm.generate("x", params)[0].outputs
    assert (choice.text, choice.text_offsets) == ("a猫b", [0, 1, 1, 1, 2, 2, 3, 3, 3])
    request = llm.prepare("x", params)  # Polled after every token, as the quickest reader would.
    streamed, write = [], request.on_token
    request.on_token = lambda *arguments: (write(*arguments), streamed.extend(request.poll()))[0]
    llm.submit([request])
    request.wait()
    assert [offset for delta in streamed + request.poll() for offset in delta.text_offsets] == choice.text_offsets


def test_an_echoed_prompts_offsets_point_into_its_text(llm, tokenizer_of):
    assert echo(llm.tokenizer, "a猫b", [tiny.BOS, *"a猫b".encode()]) == ("a猫b", [0, 0, 1, 1, 1, 2])
    assert echo(llm.tokenizer, "a<s>b", [97, tiny.BOS, 98]) == ("a<s>b", [0, 1, 4])
    assert echo(llm.tokenizer, None, [tiny.BOS, *"猫b".encode()]) == ("<s>猫b", [0, 3, 3, 3, 4])
    tokenizer, text = tokenizer_of("metaspace"), "e\u0301 ab"  # Its normalizer joins the first two characters.
    assert echo(tokenizer, text, tokenizer.encode(text))[1][-2:] == [2, 5]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_has_the_same_tokens_in_windows_as_whole(tokenizer_of, kind, monkeypatch):
    tokenizer, sizes = tokenizer_of(kind), []
    monkeypatch.setattr(long_text, "WINDOW", 512)
    monkeypatch.setattr(long_text, "OVERLAP", 128)
    window = long_text.Window
    monkeypatch.setattr(long_text, "Window", lambda *arguments: sizes.append(arguments[-1]) or window(*arguments))
    text = words(12000) + " " * 1501 + "ab" * 700 + "猫🦩" * 400 + words(8000, seed=1)
    assert tokenizer.encode(text) == tokenizer.hf.encode(text) and max(sizes) <= 8192

    sizes.clear()
    beginning = tokenizer.encode(text, add_special_tokens=False, limit=100)
    assert len(beginning) > 100 and len(sizes) < 5
    assert beginning == tokenizer.hf.encode(text, add_special_tokens=False)[: len(beginning)]


def test_a_tokenizer_model_file_alone_loads(tmp_path):
    file, lines = io.BytesIO(), ["the cat sat on the mat", "a bird and a cat"]
    options = {"vocab_size": 290, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    (tmp_path / "tokenizer.model").write_bytes(file.getvalue())
    transformers.LlamaConfig().save_pretrained(tmp_path)
    ids = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode("the cat 猫")
    assert load(tmp_path).encode("the cat 猫", add_special_tokens=False) == ids
    assert continuation(load(tmp_path), ids[:1], ids[1:]).endswith(" cat 猫")


def test_a_tekken_file_changes_nothing_where_mistral_common_is_installed(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    transformers.MistralConfig().save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    assert Chat(load(tmp_path), EngineOptions()).render(ASK) == "<s>user: Hi<eot>assistant: "
