"""Text to tokens and back, by the model's own tokenizer. A model that has none still works, on token ids."""

import logging
import math
import re
import threading
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import Any

from minidist.common.errors import InvalidArgument
from minidist.common.options import EngineOptions
from minidist.common.sampling_params import SamplingParams
from minidist.model.loading.files import read_json
from minidist.model.resolve import ResolvedModel, has_tokenizer

SURROGATE = re.compile("[\ud800-\udfff]")
# A byte-level vocabulary names a printable byte by its own character, and the others by the characters from 256 up.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {chr(256 + place): byte for place, byte in enumerate(OTHERS)}


class Tokenizer:
    def __init__(self, model: ResolvedModel, options: EngineOptions) -> None:
        self.hf = hf = load_tokenizer(model, options)
        self._backend = getattr(hf, "backend_tokenizer", hf)
        self._long_texts = LongTextEncoder(self._backend)
        # BPE caches words for each thread that uses it, 58 MiB of them at worst, and is hardly slower without.
        getattr(getattr(self._backend, "model", None), "_resize_cache", lambda size: None)(0)
        self.eos_ids = read_eos_ids(model, getattr(hf, "eos_token_id", None))
        self.is_for_embedding = model.files.small_file("modules.json") is not None  # sentence-transformers' file.
        added = {} if hf is None else hf.added_tokens_decoder
        self.special_names: dict[int, str] = {i: token.content for i, token in added.items() if token.special}
        self.special_ids = frozenset(self.special_names)
        # Encoding here also matters because the first call may reconfigure it, which is not safe among threads.
        self.anchor = [] if hf is None else self.encode("a", add_special_tokens=False)
        self.piece, self.piece_bytes = cache(self._piece), cache(self._piece_bytes)

    def encode(self, text: str, add_special_tokens: bool = True, limit: float = math.inf) -> list[int]:
        """Of a text with more than `limit` tokens, only a beginning may come back, which is also over the limit."""
        hf = self.require()
        if half := SURROGATE.search(text):
            message = f"The text has half of a surrogate pair at character {half.start()}. Send valid Unicode."
            raise InvalidArgument(message, "prompt")
        if len(text) > WINDOW and hf.is_fast:
            return self._long_texts.encode(text, add_special_tokens, limit)
        return list(hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return "" if self.hf is None else str(self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def decode_after(self, before: list[int], token_id: int) -> str:
        """What a token adds to the text. It depends on what precedes: a text's first token may lose its space."""
        return self.decode([*before, token_id]).removeprefix(self.decode(before))

    def require(self) -> Any:
        if self.hf is None:
            raise InvalidArgument("The model's folder has no tokenizer. Add one, or send token ids.", "prompt")
        return self.hf

    def _piece(self, token_id: int) -> str:
        """One token's text, as it reads in the middle of a text."""
        return self.decode_after(self.anchor, token_id)

    def _piece_bytes(self, token_id: int) -> bytes:
        """The same as bytes, which may be only part of a character. Decoding hides those, but the name spells them."""
        text = self.piece(token_id)
        if "\ufffd" not in text:
            return text.encode()
        name = self.hf.convert_ids_to_tokens(token_id)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return bytes(BYTE_OF[c] for c in name) if set(name) <= set(BYTE_OF) else text.encode()


# ---- A long text is tokenized one window at a time, since the tokenizer takes hundreds of bytes for each character.
#
# A window's tokens may be wrong near its edges, where it cannot see the neighbouring text. So windows overlap, and one
# gives way to the next in the middle of the overlap, if both found the same tokens there. If not, the first one grows.

WINDOW = 2**15  # Characters.
OVERLAP = 2**11
MAX_WINDOW = 2**21


class Window:
    def __init__(self, backend: Any, text: str, start: int, size: int) -> None:
        self.start, self.end = start, min(start + size, len(text))
        # Unlike `encode`, `encode_batch` lets other threads run.
        (encoding,) = backend.encode_batch([text[self.start : self.end]], add_special_tokens=False)
        self.ids: list[int] = encoding.ids
        self.positions: list[int] = [start + offset for offset, _ in encoding.offsets]

    def tokens(self, start: int, end: int) -> tuple[list[int], list[int]]:
        """The ids and positions of the tokens that begin from `start` up to `end`."""
        span = slice(bisect_left(self.positions, start), bisect_left(self.positions, end))
        return self.ids[span], self.positions[span]


class LongTextEncoder:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._turn = threading.Lock()  # One window at a time, however many threads there are.

    def encode(self, text: str, add_special_tokens: bool, limit: float) -> list[int]:
        """The text's tokens. It gives up once it has more than `limit`, and returns those."""
        ids, closing = self._special_tokens() if add_special_tokens else ([], [])
        same: dict[int, int] = {}  # Millions of equal numbers would each take 32 bytes of their own.
        window, done = self._window(text, 0, WINDOW), 0  # The tokens that begin before `done` are in `ids`.
        while window.end < len(text):
            middle = window.end - OVERLAP * 3 // 4, window.end - OVERLAP // 4
            settled, _ = window.tokens(done, middle[0])
            if len(ids) + len(settled) > limit:
                return ids + settled
            if following := self._following(text, window, middle):
                ids += map(same.setdefault, settled, settled)
                window, done = following, middle[0]
            else:
                window = self._window(text, window.start, 2 * (window.end - window.start))
        return ids + window.tokens(done, len(text) + 1)[0] + closing

    def _following(self, text: str, window: Window, middle: tuple[int, int]) -> Window | None:
        # Beginning where a token begins keeps the two in step through a long run of one character.
        _, starts = window.tokens(window.end - OVERLAP, middle[0])
        if not starts:
            return None
        following = self._window(text, starts[0], WINDOW)
        shared = window.tokens(*middle)
        return following if shared[0] and shared == following.tokens(*middle) else None

    def _window(self, text: str, start: int, size: int) -> Window:
        if size > MAX_WINDOW:
            message = f"The text has an unbroken run of over {MAX_WINDOW:,} characters, which is too long to tokenize."
            raise InvalidArgument(f"{message} Shorten it.", "prompt")
        with self._turn:
            return Window(self._backend, text, start, size)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text and after it."""
        sample = self._backend.encode("a")
        own = [place for place, source in enumerate(sample.sequence_ids) if source is not None]
        return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]


# ---- What a checkpoint's files say about text: its tokenizer, the tokens that end an answer, and how to sample.

log = logging.getLogger(__name__)
# What mistral-common does with a tekken.json, and transformers' conversion of it leaves out.
TEKKEN = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
OTHER_DECODING = {  # What would also change transformers' answers, unless it is empty, zero or this value.
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(
        ["no_repeat_ngram_size", "min_new_tokens", "penalty_alpha", "epsilon_cutoff", "eta_cutoff", "top_h"]
    ),
    **dict.fromkeys(["bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings", "watermarking_config"]),
}


def load_tokenizer(model: ResolvedModel, options: EngineOptions) -> Any:
    """transformers' tokenizer, or None for a model that comes without one."""
    folder = model.tokenizer_folder
    if not has_tokenizer(folder):
        log.warning("%s has no tokenizer: prompts must be token ids, and outputs will have no text.", folder)
        return None
    from transformers import AutoTokenizer

    only_tekken = (folder / "tekken.json").is_file() and not (folder / "tokenizer.json").is_file()
    more = TEKKEN if only_tekken else {}
    try:
        # Where mistral-common is installed, transformers would hand tekken.json to it, and it runs no chat template.
        hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False, **more)
    except Exception as error:
        raise InvalidArgument(f"The tokenizer in {folder} could not be read: {error}", "model") from None
    # An adapter may bring only a template, and a multimodal model may keep its own with its processor's files.
    own, processors = model.files.folder / "chat_template.jinja", model.files.small_file("chat_template.json")
    if options.tokenizer is None and folder != model.files.folder and own.is_file():
        hf.chat_template = own.read_text("utf-8-sig")
    elif not hf.chat_template and processors:
        hf.chat_template = read_json(processors).get("chat_template")
    return hf


def read_eos_ids(model: ResolvedModel, tokenizer_eos: int | None) -> set[int]:
    named = _generation_config(model).get("eos_token_id")
    candidates = [*(named if isinstance(named, list) else [named]), tokenizer_eos]
    return {token for token in candidates if token is not None and 0 <= token < model.spec.vocab_size}


def read_sampling_defaults(model: ResolvedModel, options: EngineOptions) -> dict[str, Any]:
    """The fields of `SamplingParams` that the checkpoint sets, for callers who leave them out."""
    if options.generation_config != "auto":
        return {}
    config = _generation_config(model)
    defaults = {name: config[name] for name in SAMPLING_FIELDS if config.get(name) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    if isinstance(config.get("suppress_tokens"), list) and config["suppress_tokens"]:
        defaults["logit_bias"] = dict.fromkeys(config["suppress_tokens"], -100)
    try:
        for name, neutral in OTHER_DECODING.items():
            if config.get(name) and config[name] != neutral:
                raise InvalidArgument(f"{name} = {config[name]!r:.60} is not supported.")
        SamplingParams(**defaults)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"The generation config of {model.name} cannot be followed: {error} "
            "Change it, or set generation_config to none.",
            "generation_config",
        ) from None
    if defaults:
        log.info("The checkpoint's sampling defaults apply: %s. Set generation_config to none to drop them.", defaults)
    return defaults


def _generation_config(model: ResolvedModel) -> dict[str, Any]:
    """Older checkpoints have no file for it, and keep the same fields in config.json."""
    file = model.files.small_file("generation_config.json")
    return read_json(file) if file else model.config
