"""A grammar for a tool's arguments where the model does not write them as JSON, which is all that llguidance knows.

We write the structure and the strings in the model's own syntax, and leave every other value to llguidance. So too
any part of a schema that is too involved for us: the parser reads JSON wherever it finds it.
"""

import json
import re
from typing import TYPE_CHECKING, Any

from llguidance import regex_to_lark

from minidist.common.validation import Json
from minidist.text.chat.formats import BARE_KEY, QUOTE, CallFormat
from minidist.text.grammar.schema import UNENFORCED, Case, Schema, listed, named

if TYPE_CHECKING:
    from minidist.text.grammar.lark import Writer

INVOLVED = {*UNENFORCED, "not", "if", "patternProperties", "minProperties", "maxProperties", "prefixItems"}
EXPANDED = {"allOf", "anyOf", "$ref", "$defs", "definitions", "$schema", "$id", "id"}  # A case has followed these.
# XML has no quotes. So where a value may be of another type, a string must not look like one of that type.
WORDS = {"number": "-?[0-9][0-9.eE+-]*", "boolean": "[tT]rue|[fF]alse", "null": "null|None"}
# Any bytes. Unlike `.*`, it lets llguidance see at once that nothing is left of the opposite.
ANY = r"~/[^\s\S]/"
LOOKS = {kind: rf'/\s*(?:{word})\s*/ ("\n" {ANY})?' for kind, word in WORDS.items()}
LOOKS |= {"array": rf"/\s*\[/ {ANY}", "object": rf"/\s*\{{/ {ANY}"}
literal = json.dumps


class Arguments:
    def __init__(self, writer: "Writer", form: CallFormat, schema: Schema, as_given: Json) -> None:
        self._writer, self._schema, self._as_given = writer, schema, Schema(as_given)
        self._is_xml = form.syntax == "xml"
        self._rules: dict[tuple[object, ...], str] = {}

    def grammar(self) -> str:
        cases = [case for case in self._schema.cases(self._schema.root) if "object" in case.types]
        if not cases or not all(map(_is_simple, cases)):
            return self._writer.json(self._schema.root) + (r' "\n"' if self._is_xml else "")
        return f"({' | '.join(map(self._object, cases))})"

    def _value(self, schemas: list[Any], others: frozenset[str] = frozenset()) -> str:
        """What fits all of `schemas`. Empty if nothing does. A string must not look like the `others` types."""
        key = (*(id(schema) for schema in schemas if schema not in (None, True, {})), others)
        if key not in self._rules:
            cases = [case for case in self._schema.cases(*schemas) if case.types]
            self._rules[key] = name = f"value_{len(self._writer.schemas)}_{len(self._rules)}" if cases else ""
            if cases:
                self._writer.rule(" | ".join(way for case in cases for way in self._ways(case, others)), name)
        return self._rules[key]

    def _ways(self, case: Case, others: frozenset[str]) -> list[str]:
        is_free = not any(case.parts)
        if self._is_xml and is_free:
            return [self._string(case, frozenset())]
        ways = {}
        if "string" in case.types and not any(part.keys() & {"not", "if"} for part in case.parts):
            ways["string"] = self._string(case, others)
        if not self._is_xml and _is_simple(case):
            ways |= {
                kind: write(case)
                for kind, write in (("object", self._object), ("array", self._array))
                if kind in case.types
            }
        end = r' "\n</parameter>"' if self._is_xml else ""
        rest = [self._json(case, sorted(case.types - ways.keys())) + end] if case.types - ways.keys() else []
        if self._is_xml and case.values is None and _is_simple(case):  # Its template writes Python's words for these.
            rest += [f"/{WORDS[kind]}/{end}" for kind in sorted(case.types & {"boolean", "null"})]
        return [*ways.values(), *rest]

    def _string(self, case: Case, others: frozenset[str]) -> str:
        """With its closer, and in Gemma's syntax its opener."""
        opener, closer, unwanted = QUOTE, QUOTE, literal(QUOTE)
        if self._is_xml:
            opener, closer, unwanted = "", "\n</parameter>", '("</parameter>" | "<parameter=")'
        rules = ["TEXT", f"~(TEXT {unwanted} {ANY})", *(f"~({LOOKS[kind]})" for kind in sorted(others))]
        for pattern in case.patterns:  # It may match anywhere in the string, unless it is anchored.
            before, after = (
                "" if re.search(anchor, pattern) else "(?s:.*)" for anchor in (r"(?<![\[\\])\^", r"(?<!\\)\$")
            )
            rules.append(f"/{before}(?:{regex_to_lark(pattern, use_ascii='dw')}){after}/")
        if case.values is not None:
            rules.append(f"({' | '.join(sorted(literal(text) for kind, text in case.values if kind == 'string'))})")
        return self._writer.lazy(f"{literal(opener)} ({' & '.join(rules)}) {literal(closer)}")

    def _object(self, case: Case) -> str:
        names = list(dict.fromkeys([*(name for part in case.parts for name in named(part)), *sorted(case.required)]))
        members = {name: self._member(case, name) for name in names}
        if missing := [name for name in case.required if not members[name]]:
            raise self._schema.refusal("#", f"no value can be written for the required {min(missing)[:60]!r}")
        comma, further = '""' if self._is_xml else '","', self._member(case, None, names)
        ways = []
        for order in dict.fromkeys([tuple(names), tuple(names if self._is_xml else sorted(names))]):  # Gemma sorts.
            # The members from some place on: `first` if none has come before them, and otherwise `rest`.
            rest = f"({comma} {further})*" if further else '""'
            first = f"({further} {rest})?" if further else '""'
            for name in filter(members.get, reversed(order)):
                is_needed, member = name in case.required, members[name]
                first = self._writer.rule(f"{member} {rest}" + ("" if is_needed else f" | {first}"))
                rest = self._writer.rule(f"({comma} {member}){'' if is_needed else '?'} {rest}")
            ways.append(first)
        return " | ".join(ways) if self._is_xml else f'"{{" ({" | ".join(ways)}) "}}"'

    def _member(self, case: Case, name: str | None, taken: list[str] | None = None) -> str:
        """A key and its value. With no name, any key but those that are `taken`."""
        others = frozenset(self._as_given.types_of_property(name) - {"string"} if self._is_xml else ())
        schemas = [named(part).get(name, part.get("additionalProperties")) for part in case.parts]
        value = self._value(schemas, others)
        if not value or (self._is_xml and re.search("[>\n]|^$", "a" if name is None else name)):
            return ""
        if name is None:
            key = f"/{BARE_KEY}/" + (f" & ~({' | '.join(map(literal, taken))})" if taken else "")
        else:
            key = literal(name if self._is_xml or re.fullmatch(BARE_KEY, name) else json.dumps(name))
        if self._is_xml:
            return self._writer.lazy(rf'"<parameter=" ({key}) ">\n"') + rf' {value} "\n"'
        return self._writer.lazy(f'({key}) ":"') + f" {value}"

    def _array(self, case: Case) -> str:
        item = self._value([part.get("items") for part in case.parts])
        least = max(int(part.get("minItems", 0)) for part in [{}, *case.parts])
        most = min((int(part["maxItems"]) for part in case.parts if "maxItems" in part), default=None)
        if not item or most == 0 or (most is not None and most < least):
            return self._json(case, ["array"])
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _json(self, case: Case, types: list[str]) -> str:
        parts = [{keyword: part[keyword] for keyword in part if keyword not in EXPANDED} for part in case.parts]
        alone: Json = {"type": types, "allOf": [{}, *parts]}
        if '"$ref"' in json.dumps(alone):  # Then it takes along all that it may refer to.
            whole = {keyword: value for keyword, value in self._schema.root.items() if keyword not in ("$id", "id")}
            text = json.dumps(alone | {"$defs": {"whole": whole}}).replace('"$ref": "#', '"$ref": "#/$defs/whole')
            self._schema.take_steps(len(text) // 8)
            alone = json.loads(text)
        return self._writer.json(alone)


def _is_simple(case: Case) -> bool:
    return case.values is None and not any(part.keys() & INVOLVED or listed(part.get("items")) for part in case.parts)
