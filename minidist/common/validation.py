"""Checks what comes from outside: options, names, JSON and output paths.

An option is declared once, as a field of a `validated` class. pydantic checks it, and its flag, its HTTP field and its
row in the manual are all made from the same declaration.
"""

import dataclasses
import difflib
import json
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from functools import wraps
from itertools import islice
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
from pydantic.fields import FieldInfo

from minidist.common.errors import InvalidArgument, UnknownName

T = TypeVar("T")
Json = dict[str, Any]  # A JSON object: a config, a schema, a message or a set of options.
STRICT = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
MAX_ITEMS = 2**20  # More than any option's list may hold, so that a huge `range` is never spelled out.
MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
MAX_CONTAINERS = 1_000_000  # Arrays and objects. More than MAX_BYTES can hold of messages, or of their parts.
MAX_FIELDS = 100_000  # Of one object.
TOO_LARGE = f"It is larger than the limit of {MAX_BYTES // 2**20} MiB. Split it."
UNION_MEMBER = re.compile(r"(constrained-)?(str|int|float)|.*\[.*")  # How pydantic names one, in the path to an error.
NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[]{}:')


# ---- Options


def option(default: Any, description: str, **limits: Any) -> Any:
    """`limits` are those of pydantic's `Field`, such as `ge`."""
    return dataclasses.field(default=default, metadata={"description": description, **limits})


@dataclass_transform(kw_only_default=True)
def validated(noun: str, translate: Callable[[Any], Any] = dict, frozen: bool = True) -> Callable[[type[T]], type[T]]:
    """Makes a dataclass that refuses bad keywords. `noun` names one of them, and `translate` sees them first."""

    def decorate(plain: type[T]) -> type[T]:
        owner: Any = pydantic.dataclasses.dataclass(plain, config=STRICT, kw_only=True, frozen=frozen, slots=not frozen)
        validate, names = owner.__init__, declared(owner, python_only=True)

        @wraps(validate)
        def initialize(self: T, /, **given: Any) -> None:
            given = translate(given)
            check_names(given, names, noun)
            try:
                validate(self, **{name: _for_strict_check(value) for name, value in given.items()})
            except pydantic.ValidationError as error:
                raise refusal(error) from None

        owner.__init__ = initialize
        return cast(type[T], owner)

    return decorate


def declared(owner: Any, python_only: bool = False) -> dict[str, FieldInfo]:
    """An option with `exclude=True` has no meaning in a flag, a file or a request body, so it must be asked for."""
    return {name: field for name, field in owner.__pydantic_fields__.items() if python_only or not field.exclude}


def check_number(name: str, value: Any, kind: type, low: float | None = None, high: float | None = None) -> Any:
    """For a number that is no field of a `validated` class."""
    bounded: Any = Annotated[kind, pydantic.Field(ge=low, le=high)]
    try:
        return pydantic.TypeAdapter(bounded, config=STRICT).validate_python(_for_strict_check(value))
    except pydantic.ValidationError as error:
        raise refusal(error, name) from None


def check_names(given: Iterable[str], known: Collection[str], noun: str) -> None:
    """Refuse a name that nothing would read."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name[:100], known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The known ones are: {', '.join(known) or 'none'}."
            raise UnknownName(f"Unknown {noun} {reprlib.repr(name)}. {hint}", name[:100])


def refuse(name: str, wanted: str, value: Any) -> InvalidArgument:
    return InvalidArgument(f"{name} must be {wanted}, not {reprlib.repr(value)}.", name)


def refusal(error: pydantic.ValidationError, name: str | None = None) -> InvalidArgument:
    """pydantic's first complaint, in our words. `name` is that of the value, if it is no field."""
    problems = error.errors(include_url=False)
    # A union fails once for each of its members. The one that was meant got furthest, and did not fail on its type.
    problem = max(
        (problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]),
        key=lambda problem: (problem["type"] == "too_long", len(problem["loc"]), not problem["type"].endswith("_type")),
    )
    steps = [name] if name else [str(step)[:60] for step in problem["loc"] if not UNION_MEMBER.fullmatch(str(step))]
    path, field = ".".join(steps), next(iter(steps), None)
    if cause := problem.get("ctx", {}).get("error"):  # One of our own checks raised it.
        if isinstance(cause, InvalidArgument) and len(steps) <= 1:
            cause.field = field or cause.field
            return cause
        return InvalidArgument(f"{path}: {cause}" if path else str(cause), field)
    if problem["type"] == "missing":
        return InvalidArgument(f"{path} is required.", field)
    wanted = problem["msg"].partition(" should ")[2].partition(" after validation")[0].partition(" or instance of")[0]
    return InvalidArgument(f"{path} must {wanted}, not {reprlib.repr(problem['input'])}.", field)


def builtin(value: Any) -> Any:
    """NumPy's arrays, pandas' columns and torch's tensors become lists, and their scalars Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _for_strict_check(value: Any) -> Any:
    """Callers pass NumPy's numbers, a data frame's 3.0 for 3, and any kind of collection."""
    value = _number(value)
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        items = list(islice(value, MAX_ITEMS))
        return items if set(map(type, items)) <= {int, str} else list(map(_number, items))
    return dict(value) if isinstance(value, Mapping) else value


def _number(value: Any) -> Any:
    value = builtin(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


# ---- JSON


def plain_json(name: str, value: Any, max_bytes: int, allow_nan: bool = False) -> Any:
    """A copy of a caller's value, if JSON can hold it in `max_bytes`."""

    def as_list(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else json.JSONEncoder().default(other)  # Which raises.

    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=allow_nan, separators=(",", ":"), default=as_list)
    written = bytearray()
    try:
        for piece in encoder.iterencode(value):  # Piece by piece, so that a huge value is refused early.
            written += piece.encode()
            if len(written) > max_bytes:
                break
        else:
            return json.loads(written)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} must be plain data that JSON can hold: {error}.", name) from None
    raise InvalidArgument(f"{name} is too large as JSON: the limit is {max_bytes:,} bytes. Shorten it.", name)


def parse_json(text: str | bytes) -> Any:
    """The parser holds the interpreter while it works, and two bytes of text can cost it a list of sixty. So the
    limits are checked first, on the text's punctuation alone."""
    if len(text) > MAX_BYTES:
        raise InvalidArgument(TOO_LARGE)
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        _check_shape(_punctuation(text))
        return _DECODER.decode(text)
    except InvalidArgument:
        raise
    except ValueError as error:
        reason = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidArgument(f"It is not valid JSON: {reason}.") from None


# The hooks change nothing. They are Python, so other threads get a turn at each call.
_DECODER = json.JSONDecoder(
    object_hook=lambda fields: fields, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits)
)


def _punctuation(text: str) -> str:
    """The brackets, the colons, and the quotes that begin or end a string."""
    unescaped = text.encode("ascii", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    return unescaped.translate(None, NOT_PUNCTUATION).replace(b'""', b"").decode()


def _check_shape(punctuation: str) -> None:
    in_string, containers = False, 0
    fields = [0]  # So far, of the text itself and of each container that is open.
    for mark in punctuation:
        if mark == '"':
            in_string = not in_string
        elif in_string:
            continue
        elif mark == ":":
            fields[-1] += 1
            if fields[-1] > MAX_FIELDS:
                raise InvalidArgument(f"An object in it has more than the limit of {MAX_FIELDS:,} fields.")
        elif mark in "[{":
            if len(fields) > MAX_DEPTH:
                raise InvalidArgument(f"It is nested deeper than the limit of {MAX_DEPTH} levels.")
            if containers == MAX_CONTAINERS:
                raise InvalidArgument(f"It has more than the limit of {MAX_CONTAINERS:,} arrays and objects. Split it.")
            containers += 1
            fields.append(0)
        elif len(fields) > 1:
            fields.pop()


# ---- Paths


def check_writable(name: str, path: str, suffixes: tuple[str, ...] = ("",)) -> None:
    if not path.lower().endswith(suffixes):
        raise InvalidArgument(f"{name} must end in {' or '.join(suffixes)}, unlike {path!r}.", name)
    folder = os.path.dirname(os.path.abspath(path))
    if (
        os.path.isdir(path)
        or not os.path.isdir(folder)
        or not os.access(path if os.path.exists(path) else folder, os.W_OK)
    ):
        raise InvalidArgument(
            f"{name}: cannot write {path!r}. Name a file in a folder that exists and is writable.", name
        )
