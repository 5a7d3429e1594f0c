from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from minidist.text.detokenizer import Detokenizer

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def from_bytes(ids):
    return bytes(ids).decode(errors="replace")


def pieces(decode, prompt, output, stops=()):
    detokenizer, released = Detokenizer(decode, prompt, stops), []
    for token in output:
        if not detokenizer.stopped:
            released.append(detokenizer.add(token))
    return [*released, detokenizer.flush()]


def test_characters_are_released_whole_wherever_the_output_is_cut():
    data = "a🦩鱻b".encode()
    for cut in range(len(data) + 1):
        assert "".join(pieces(from_bytes, b"x", data[:cut])) == data[:cut].decode(errors="ignore")


def test_a_character_that_the_prompt_began_is_finished_by_the_output():
    data = "hello 🦩!".encode()
    assert "".join(pieces(from_bytes, data[:8], data[8:])) == "🦩!"


def test_sentencepiece_spaces_and_byte_fallback_survive():
    vocabulary = ["<s>", "▁one", "▁two", "s", "▁", *(f"<0x{byte:02X}>" for byte in "🦩".encode())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    assert (
        "".join(pieces(tokenizer.decode, [0, 1], [2, 3, *[0] * 20, 1, 4, 5, 6, 7, 8, 5, 6, 7, 8, 2]))
        == " twos one 🦩🦩 two"
    )
    assert "".join(pieces(tokenizer.decode, [5, 6, 7, 8] * 2, [5, 6, 7, 8, 1])) == "🦩 one"


@quick
@given(st.binary(max_size=40))
def test_any_bytes_read_as_if_decoded_at_once(data):
    assert "".join(pieces(from_bytes, b"x", data + b".")) == from_bytes(data + b".")


@quick
@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    end = next((end for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), None)
    expected = text if end is None else text[: min(text.find(stop) for stop in stops if stop in text[:end])]
    assert "".join(pieces(from_bytes, b"x", text.encode(), stops)) == expected
