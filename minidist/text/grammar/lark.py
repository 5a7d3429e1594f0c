"""Writes the grammar of a whole answer, in llguidance's Lark: perhaps reasoning, then tool calls or a shaped text."""

import contextlib
import graphlib
import json
import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json
from minidist.text.chat.formats import CallFormat
from minidist.text.chat.messages import Tools
from minidist.text.chat.reply import ReplyFormat
from minidist.text.grammar.arguments import Arguments
from minidist.text.grammar.schema import Schema, enforceable

# These replace any options in the schema itself, which could loosen it. With one space at most between the parts of
# JSON, a weak model cannot stall in whitespace.
JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"\x20"}}
# Forcing tokenizes all the text that must come next at every step, with no bound on the time that takes.
HEADER = '%llguidance {"no_forcing": true}\nTEXT: /(?s:.*)/'


class Source(NamedTuple):
    text: str
    schemas: dict[str, Json]  # Those that went into it, by what a refusal should call them.


def answer_grammar(shape: Json | None, form: ReplyFormat | None = None) -> Source:
    """`shape` has one kind of structured output, with its value."""
    writer, answers, tools = Writer(), [], form and form.tools
    if form and tools:
        answers.append(writer.calls(tools, form.calls, among_text=shape is None))
    if shape and not (tools and tools.required):
        answers.append(writer.shaped(*next(iter(shape.items()))))
    start = writer.rule(" | ".join(answers))
    if form and form.reasoning:
        start = writer.after_reasoning(form, start)
    return Source(writer.grammar(start), writer.schemas)


def schema_grammar(schema: Json) -> str:
    writer = Writer()
    return writer.grammar(writer.json(schema))


class Writer:
    """Each method returns a Lark expression, and keeps the rules and sub-grammars that it refers to."""

    def __init__(self) -> None:
        self.schemas: dict[str, Json] = {}
        self._rules: list[str] = []
        self._parts: list[Json] = []

    def grammar(self, start: str) -> str:
        lark = "\n".join([HEADER, f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]}, ensure_ascii=False)

    def rule(self, body: str, name: str = "") -> str:
        name = name or f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def lazy(self, terminal: str) -> str:
        """It ends as soon as it has matched. Otherwise the lexer takes the longest match that it can find."""
        return self.rule(terminal, f"rule_{len(self._rules)}[lazy]").removesuffix("[lazy]")

    def json(self, schema: Json) -> str:
        return self._part(json_schema=schema | JSON_OPTIONS)

    def _part(self, **grammar: Any) -> str:
        self._parts.append({"name": f"part_{len(self._parts)}"} | grammar)
        return f"@{self._parts[-1]['name']}"

    def _enforceable(self, schema: Json, subject: str) -> Schema:
        rewritten = enforceable(schema, subject)
        self.schemas[subject] = rewritten.root
        return rewritten

    def shaped(self, kind: str, value: Any) -> str:
        if kind in ("json", "json_object"):
            return self.json(self._enforceable(value if kind == "json" else {"type": "object"}, "The schema").root)
        if kind == "choice":
            return self._part(lark_grammar="start: CHOICE\nCHOICE: " + " | ".join(map(literal, value)))
        if kind == "regex":
            return self._part(lark_grammar=f"start: /(?:{regex_to_lark(value, use_ascii='d')})/")
        return self._part(lark_grammar=gbnf_as_lark(value) if IS_GBNF.match(value) else value)

    def calls(self, tools: Tools, form: CallFormat, among_text: bool) -> str:
        each = []
        for name in tools.allowed:
            head, tail = map(literal, form.around_arguments(name))
            schema = self._enforceable(tools.schema(name), f"The tool {name!r}")
            try:
                own = form.syntax != "json" and Arguments(self, form, schema, tools.allowed[name].parameters).grammar()
            except (RecursionError, TypeError, ValueError):  # It is malformed or too involved, so llguidance judges it.
                own = False
            each.append(f"{head} {own or self.json(schema.root)} {tail}")
        call = self.rule(" | ".join(each))
        more = f"({literal(form.between)} {call})*" if tools.parallel and form.between else ""
        self.rule(f"{literal(form.before)} {call} {more} {literal(form.after)}", "calls")
        if tools.required or not among_text:
            return f"{literal(form.opener)} calls"
        if not form.opener:  # Then an answer is a call if it begins with a brace.
            return r"calls | /[^{\s](?s:.*)/"
        return f"TEXT | {self.lazy(f'TEXT {literal(form.opener)}')} calls"

    def after_reasoning(self, form: ReplyFormat, answer: str) -> str:
        """Reasoning is free text. A model may go from it straight into its calls, and then end with no closer."""
        assert form.reasoning
        ways = [rf"{self.lazy(f'TEXT {literal(form.reasoning.closer)}')} /\n{{1,2}}/? {answer}"]
        if form.tools and form.calls.opener:
            ways.append(f"{self.lazy(f'TEXT {literal(form.calls.opener)}')} calls reasoning?")
        self.rule(" | ".join(ways), "reasoning")
        return (
            "reasoning" if form.reasoning.begun else f"{self.lazy(literal(form.reasoning.opener))} reasoning | {answer}"
        )


def literal(text: str) -> str:
    return json.dumps(text)


# ---- GBNF, llama.cpp's notation

IS_GBNF = re.compile(r"(?:\s|#.*+)*+[\w-]+\s*::=")
GBNF_TOKEN = re.compile(
    r"""\s+ | \#[^\r\n]* | (?P<defined>[\w-]+)\s*::= | (?P<name>[\w-]+) | "(?P<text>(?:[^"\\]|\\.)*)"
    | \[(?P<negated>\^?)(?P<set>(?:[^\]\\]|\\.)*)\] | (?P<operator>[.|()*+?] | \{[\d\s,]+\}) | (?P<wrong>.)""",
    re.VERBOSE | re.DOTALL,
)
GBNF_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[^xuU]|[^\\]"
GBNF_OPERATORS = {".": "/(?s:.)/", "(": '(""', "|": '| ""'}  # An alternative may be empty.


def gbnf_as_lark(gbnf: str) -> str:
    """GBNF has no lexer, and Lark's takes the longest match and never goes back. The two agree if the whole grammar is
    one terminal, which is quick but allows no recursion, or else if every terminal is one character."""
    rules: dict[str, list[re.Match[str]]] = {}
    for token in GBNF_TOKEN.finditer(gbnf):
        if token["defined"]:
            body = rules[token["defined"]] = []
        elif token.lastgroup:
            body.append(token)
    uses = {name: [token["name"] for token in tokens if token["name"]] for name, tokens in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise InvalidArgument(f"The GBNF grammar has no rule named {min(missing)[:100]!r}. Define it.")
    is_regular = False
    with contextlib.suppress(graphlib.CycleError):
        graphlib.TopologicalSorter(uses).prepare()
        is_regular = True
    names = {name: f"{'RULE' if is_regular else 'rule'}_{number}" for number, name in enumerate(rules)}

    def as_lark(token: re.Match[str]) -> str:
        if token["wrong"] or "\\" in re.sub(GBNF_CHARACTER, "", token["text"] or token["set"] or ""):
            raise InvalidArgument(f"The GBNF grammar is wrong at {gbnf[token.start() : token.start() + 40]!r}.")
        if token["text"] is not None:
            characters = [f"/{_escaped(character)}/" for character in re.findall(GBNF_CHARACTER, token["text"])]
            return f'("" {" ".join(characters)})'
        if token["set"] is not None:
            spans = re.findall(f"({GBNF_CHARACTER})(?:-({GBNF_CHARACTER}))?", token["set"])
            return f"/[{token['negated']}{''.join('-'.join(map(_escaped, filter(None, span))) for span in spans)}]/"
        return names[token["name"]] if token["name"] else GBNF_OPERATORS.get(token[0], "".join(token[0].split()))

    lines = [f'{names[name]}: "" {" ".join(map(as_lark, tokens))}' for name, tokens in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _escaped(character: str) -> str:
    """One character of GBNF, as a regex for just that character."""
    character = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(character, character)
    code = int(character[2:], 16) if len(character) > 2 else ord(character[-1])
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:x}}}"
