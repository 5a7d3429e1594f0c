"""Rewrites a caller's JSON schema into one that llguidance enforces exactly.

One rule holds throughout: whatever fits the result also fits the original. We may drop a keyword that constrains
nothing, say a constraint in other words, or allow a little less. We never allow more.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple
from urllib.parse import unquote

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json

MAX_STEPS = 1_000_000  # Of reasoning about one schema.
MAX_BOUND = 9 * 10**18  # llguidance counts in 64 bits.
TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

# The keywords that hold further schemas: by name, or else one or a list.
BY_NAME = {"properties", "patternProperties"}
NESTING = BY_NAME | {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
# Where schemas combine, one may ask for a key that another does not list.
COMBINING = {"allOf", "minProperties", "patternProperties"}
DELEGATING = {"anyOf", "$ref", "enum", "const"}
CONSTRAINING = {"properties", "required", "items", "prefixItems"}
# Keywords that llguidance lacks, each with the only type that it constrains.
UNENFORCED = dict.fromkeys(["uniqueItems", "contains", "unevaluatedItems"], "array") | dict.fromkeys(
    ["propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"], "object"
)
CONSTRAINT = re.compile(  # Any keyword that does more than annotate.
    "|".join([*NESTING, *UNENFORCED, *DELEGATING - {"$ref"}])
    + r"|\$\w+|id|type|required|format|pattern|multipleOf|not|if|then|else|(m|exclusiveM)(inimum|aximum)"
    + "|(min|max)(Length|Items|Properties|Contains)"
)

# A format is enforced as a pattern. Any other only annotates. (llguidance's own allow 29 February in every year.)
HEX, LABEL = "[0-9a-fA-F]", "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = rf"(?:(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-{DAY}|{LEAP_YEAR}-02-29)"
TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
CLOCK = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
IPV4 = r"\.".join([r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"] * 4)
GROUPS = ["", *(f"(?:(?:{HEX}{{1,4}}:){{0,{most}}}{HEX}{{1,4}})?" for most in range(7))]  # At most so many.
IPV6 = "|".join([f"(?:{HEX}{{1,4}}:){{7}}{HEX}{{1,4}}", *(f"{GROUPS[n]}::{GROUPS[7 - n]}" for n in range(8))])
HOST, URI_CHARACTER = rf"{LABEL}(?:\.{LABEL})*", rf"(?:[\w.~!$&'()*+,;=:@-]|%{HEX}{HEX})"
URI_PATH = rf"(?:/{URI_CHARACTER}*)*(?:\?(?:{URI_CHARACTER}|[/?])*)?(?:#(?:{URI_CHARACTER}|[/?])*)?"
URI = (
    rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?://(?:[\w.:-]+@)?(?:{HOST}|\[(?:{IPV6})\])?(?::\d{{1,5}})?|{URI_CHARACTER}+){URI_PATH}"
)
REGEX_ATOM = r"(?:[^\\()\[\]{}*+?^$|]|\\[dDsSwW\\()\[\]{}*+?^$|./-]|\[\^?(?:a-z|A-Z|0-9|[\w .@])+\])"
REGEX_REPEAT = r"(?:[*+?]|\{\d{1,3},?\})?"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P(?:\d+W|{CLOCK}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{CLOCK})?)",
    "ipv4": IPV4,
    "ipv6": IPV6,
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "uuid": "-".join(f"{HEX}{{{length}}}" for length in (8, 4, 4, 4, 12)),
    **{f"uuid{n}": f"{HEX}{{8}}-{HEX}{{4}}-{n}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}" for n in range(1, 9)},
    **dict.fromkeys(["hostname", "idn-hostname"], HOST),
    **dict.fromkeys(["email", "idn-email"], rf"[\w!#$%&'*+/=?^`{{|}}~-]+(?:\.[\w!#$%&'*+/=?^`{{|}}~-]+)*@{HOST}"),
    **dict.fromkeys(["uri", "iri"], URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], rf"{URI}|[\w.~-]+{URI_PATH}|/{URI_CHARACTER}+{URI_PATH}|/"),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "regex": rf"(?:(?:{REGEX_ATOM}|\((?:{REGEX_ATOM}{REGEX_REPEAT}|\|)+\)){REGEX_REPEAT}|[|^$])*",
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
FORMATS = {name: f"^(?:{pattern})$" for name, pattern in FORMATS.items()}
# A look-ahead at the start of a pattern is a second pattern. One that forbids has to be turned around, as are those
# that zod writes for an e-mail address and pydantic for a decimal.
LOOK_AHEAD = re.compile(r"\^\(\?([=!])([^()]*)\)")
OPPOSITES = {r"\.": "^[^.]", r".*\.\.": r"^\.?(?:[^.]+\.)*[^.]*$", "^[-+.]*$": "[^-+.]"}


def enforceable(given: Json, subject: str) -> "Schema":
    """`subject` names the schema in a refusal."""
    schema = Schema(json.loads(json.dumps(given)), subject)  # A copy, with no part in two places.
    try:
        if not schema.can_end(schema.root, frozenset()):
            raise schema.refusal("#", "it requires itself through $ref, so no value fits. Make the inner one optional")
        schema.rewrite()
    except RecursionError:
        raise schema.refusal("#", "it has too long a chain of $ref. Flatten it") from None
    return schema


class Case:
    """One way to fit a schema: the parts that then hold together, and what they say of the value."""

    def __init__(self, parts: list[Json]) -> None:
        self.parts, self.types = parts, set(TYPES.values())
        self.values: set[tuple[str, Any]] | None = None  # Set if there are only a few. Containers count as all alike.
        self.required = {str(name) for part in parts for name in listed(part.get("required"))}
        self.of_property: dict[str, list[Case]] = {}
        for part in parts:
            self.types &= {"number" if name == "integer" else name for name in declared_types(part)}
            for keyword in part.keys() & {"const", "enum"}:
                given = [part["const"]] if keyword == "const" else listed(part["enum"])
                values = {(TYPES[type(v)], None if isinstance(v, list | dict) else v) for v in given}
                self.values = values if self.values is None else self.values & values
                self.types &= {kind for kind, _ in self.values}

    @property
    def patterns(self) -> list[str]:
        """What a string must match."""
        found = [part.get("pattern", FORMATS.get(str(part.get("format")))) for part in self.parts]
        for part in self.parts:
            if part.keys() & {"minLength", "maxLength"}:
                found.append(rf"^[\s\S]{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
        return [str(pattern) for pattern in found if pattern is not None]


class Narrowing(NamedTuple):
    require: list[str]
    forbid: list[str]


class Schema:
    def __init__(self, root: Json, subject: str = "A schema") -> None:
        self.root, self._subject = root, subject
        self._steps = 0
        self._known_to_end: set[int] = set()

    def refusal(self, path: str, reason: str) -> InvalidArgument:
        return InvalidArgument(f"{self._subject} cannot be enforced at {path[:200]}: {reason}.")

    # ---- Reading it

    def parts(self) -> dict[str, Json]:
        """Every schema within it that a value can meet, by its path."""
        found: dict[str, Json] = {}
        pending: list[tuple[str, Any]] = [("#", self.root)]
        for path, part in pending:
            if not isinstance(part, dict) or path in found:
                continue
            found[path] = part
            pending.append((unquote(str(part.get("$ref"))), self.target(part)))
            for keyword in sorted(part.keys() & NESTING):
                held = part[keyword]
                if isinstance(held, list) or (keyword in BY_NAME and isinstance(held, dict)):
                    for step, inner in enumerate(held) if isinstance(held, list) else held.items():
                        pending.append((f"{path}/{keyword}/{str(step).replace('~', '~0').replace('/', '~1')}", inner))
                else:
                    pending.append((f"{path}/{keyword}", held))
        return found

    def target(self, part: Json) -> Any:
        """What its `$ref` points to. None if it has none, or one that is no path: that is llguidance's to judge."""
        start, *steps = unquote(str(part.get("$ref"))).split("/")
        found: Any = self.root if start == "#" else None
        for step in steps:
            found = {str(place): item for place, item in enumerate(found)} if isinstance(found, list) else found
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def cases(self, *parts: Any) -> list[Case]:
        """The ways to fit all of `parts` at once."""
        return [Case(way) for way in self._ways(list(parts))]

    def _ways(self, pending: list[Any]) -> Iterator[list[Json]]:
        self.take_steps(1)
        if not pending:
            yield []
        elif pending[0] is not False:
            first = pending[0] if isinstance(pending[0], dict) else {}
            rest = [*listed(first.get("allOf")), *([self.target(first)] if "$ref" in first else []), *pending[1:]]
            for branches in product(*(listed(first[union]) for union in ("anyOf", "oneOf") if union in first)):
                yield from ([first, *way] for way in self._ways([*branches, *rest]))

    def _of_property(self, case: Case, name: str) -> list[Case]:
        if name not in case.of_property:
            certain = [part for part in case.parts if name in named(part) or "patternProperties" not in part]
            schemas = [named(part).get(name, part.get("additionalProperties")) for part in certain]
            case.of_property[name] = self.cases(*schemas)
        return case.of_property[name]

    def types_of_property(self, name: str | None) -> set[str]:
        parts = [part for case in self.cases(self.root) for part in case.parts]
        schemas = [named(part)[name] for part in parts if name in named(part)]
        schemas = schemas or [part.get("additionalProperties") for part in parts]
        return {kind for schema in schemas for case in self.cases(schema) for kind in case.types}

    def can_end(self, part: Any, inside: frozenset[int]) -> bool:
        """False of a schema that requires itself inside itself, which llguidance would follow for ever."""
        if not isinstance(part, dict) or id(part) in self._known_to_end or id(part) in inside:
            return id(part) not in inside
        self.take_steps(1)
        needed, inside = [*listed(part.get("allOf")), self.target(part)], inside | {id(part)}
        if part.get("type") == "object":
            needed += [named(part).get(str(name)) for name in listed(part.get("required"))]
        if part.get("type") == "array" and part.get("minItems") and "prefixItems" not in part:
            needed.append(part.get("items"))
        choices = [[one] for one in needed] + [listed(part.get(union)) or [True] for union in ("anyOf", "oneOf")]
        if all(any(self.can_end(option, inside) for option in options) for options in choices):
            self._known_to_end.add(id(part))
        return id(part) in self._known_to_end

    def take_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > MAX_STEPS:
            raise self.refusal("#", "its parts combine in too many ways. Simplify it")

    # ---- Rewriting it

    def rewrite(self) -> None:
        parts = self.parts()
        # All unions are judged before anything changes, since it is the caller's schema that an output must fit.
        for place, change in [needed for path, part in parts.items() for needed in self._separate(path, part)]:
            place["type"] = "object"
            place["properties"] = named(place) | dict.fromkeys(change.forbid, False)
            place["required"] = list(dict.fromkeys([*map(str, listed(place.get("required"))), *change.require]))
        for path, part in parts.items():
            if "oneOf" in part:
                _also(part, "anyOf", part.pop("oneOf"))
            _drop_what_constrains_nothing(part)
            self._check_numbers(path, part)
        if not any(self._combines(part) for part in parts.values()):
            # By default an object may have keys that it does not list, and a weak model invents them without end.
            for part in parts.values():
                if named(part) and Case([part]).required <= named(part).keys():
                    part.setdefault("additionalProperties", False)
        for part in parts.values():
            _write_as_patterns(part)
            self._name_keys(part)
        if "json-schema.org/draft" not in str(self.root.get("$schema")):  # llguidance would want to fetch it.
            self.root.pop("$schema", None)

    def _separate(self, path: str, part: Json) -> Iterator[tuple[Json, Narrowing]]:
        """A grammar can only do `anyOf`, which equals `oneOf` if no value fits two branches. Yields the objects that
        must be narrowed to make that so: to require a tag that has a default, or to forbid another branch's key."""
        shared = {keyword: value for keyword, value in part.items() if keyword != "oneOf"}
        branches = [self.cases(branch, shared) for branch in listed(part.get("oneOf"))]
        for one, other in (pair for two in permutations(branches, 2) for pair in product(*two)):
            if self._are_apart([one], [other]):
                continue
            own = [way for way in one.parts if way.keys() & {"properties", "required"} and way not in other.parts]
            names = [name for way in one.parts for name in named(way)]
            telling = [name for name in names if self._differ_in(one, other, name, depth=0)]
            tags = [name for name in telling if self._of_property(other, name)] or telling[:1]
            theirs = sorted(other.required - one.required - set(names))
            if not (own and "object" in one.types and (tags or theirs)):
                raise self.refusal(path, "a value might fit two branches of this oneOf. Use anyOf")
            yield own[0], Narrowing(require=tags, forbid=[] if tags else theirs[:1])

    def _are_apart(self, ones: list[Case], others: list[Case], depth: int = 2) -> bool:
        """Whether it is certain that no value fits one of each."""
        for one, other in product(ones, others):
            self.take_steps(1)
            if one.values is not None and other.values is not None and not one.values & other.values:
                continue
            keys = one.required | other.required if depth and one.types & other.types == {"object"} else ()
            if one.types & other.types and not any(self._differ_in(one, other, key, depth - 1) for key in keys):
                return False
        return True

    def _differ_in(self, one: Case, other: Case, name: str, depth: int) -> bool:
        return self._are_apart(self._of_property(one, name), self._of_property(other, name), depth)

    def _combines(self, part: Json) -> bool:
        if "$ref" in part and self.target(part) is None:
            return True
        return bool(part.keys() & COMBINING or (part.keys() & DELEGATING and part.keys() & CONSTRAINING))

    def _check_numbers(self, path: str, part: Json) -> None:
        """llguidance reads every number as a float, and cannot tell an object's keys apart."""
        for bound, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
            if isinstance(value := part.get(bound), int | float) and abs(value) > 2**53:
                within = sign * min(sign * value, MAX_BOUND)
                part[bound] = within if abs(within) >= MAX_BOUND else int(math.nextafter(within, -sign * math.inf))
        for digits in re.findall(r'"(?:[^"\\]|\\.)*"|([\d.e+]+)', json.dumps([part.get("const"), part.get("enum")])):
            if digits.isdigit() and int(digits) > 2**53:
                raise self.refusal(path, f"{digits[:30]} has more digits than a float holds. Make it a string")
        has_free_keys = part.get("additionalProperties") is not False or "patternProperties" in part
        if has_free_keys and type(least := part.get("minProperties")) is int and least > len(Case([part]).required) + 1:
            raise self.refusal(path, "minProperties would count a repeated key twice. List the keys under required")

    def _name_keys(self, part: Json) -> None:
        """A map's `propertyNames` becomes a list of properties, or a pattern for them."""
        cases = self.cases(part["propertyNames"], {"type": "string"}) if "propertyNames" in part else []
        if len(cases) != 1 or not cases[0].types or any(way.keys() & {"not", "if"} for way in cases[0].parts):
            return
        names, patterns, values = cases[0].values, cases[0].patterns, part.get("additionalProperties", True)
        num_rules = len(patterns) + (names is not None)
        if num_rules > (0 if part.keys() & BY_NAME else 1):
            return  # llguidance refuses it.
        if names is not None:
            part["properties"] = dict.fromkeys(sorted(name for kind, name in names if kind == "string"), values)
        elif patterns:
            part["patternProperties"] = {patterns[0]: values}
        part["additionalProperties"] = False if num_rules else values
        del part["propertyNames"]


def _drop_what_constrains_nothing(part: Json) -> None:
    idle = {
        "uniqueItems": part.get("uniqueItems") is False or part.get("maxItems") in (0, 1),
        "contains": part.get("minContains") == 0 and "maxContains" not in part,
        "not": part.get("not") is False,
        "if": not part.keys() & {"then", "else"},
        **dict.fromkeys(("then", "else"), "if" not in part),
    }
    for keyword, kind in UNENFORCED.items():
        is_empty = keyword not in ("uniqueItems", "contains") and part.get(keyword) in (True, {})
        idle[keyword] = idle.get(keyword) or is_empty or kind not in declared_types(part)
    idle |= dict.fromkeys(["minContains", "maxContains"], idle["contains"] or "contains" not in part)
    for keyword, value in part.items():  # llguidance cannot follow a recursive $ref that has an unknown one beside it.
        if not CONSTRAINT.fullmatch(keyword):
            idle[keyword] = keyword == "discriminator" or not isinstance(value, dict)  # A $ref may lead into a dict.
    for keyword in part.keys() & {keyword for keyword, is_idle in idle.items() if is_idle}:
        del part[keyword]
    if part.get("not") in (True, {}):  # zod's `never`.
        del part["not"]
        part["enum"] = []


def _write_as_patterns(part: Json) -> None:
    patterns = [FORMATS[name]] if (name := str(part.pop("format", ""))) in FORMATS else []
    while found := LOOK_AHEAD.match(str(part.get("pattern"))):
        if found[1] == "!" and found[2] not in OPPOSITES:
            break
        patterns.append(f"^(?:{found[2]})" if found[1] == "=" else OPPOSITES[found[2]])
        part["pattern"] = "^" + part["pattern"][found.end() :]
    for pattern in patterns:
        _also(part, "pattern", pattern)


def _also(part: Json, keyword: str, value: Any) -> None:
    if keyword in part:
        part["allOf"] = [*listed(part.get("allOf")), {keyword: value}]
    else:
        part[keyword] = value


def declared_types(part: Json) -> list[str]:
    given = part.get("type", list(TYPES.values()))
    return [str(name) for name in listed(given) or [given]]


def named(part: Json) -> dict[Any, Any]:
    return part["properties"] if isinstance(part.get("properties"), dict) else {}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
