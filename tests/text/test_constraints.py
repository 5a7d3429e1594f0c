"""Structured output and the other masks. The model is random, so only the mask can make its output fit."""

import json
import re
import threading

import jsonschema
import psutil
import pydantic
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from minidist import SamplingParams, StructuredOutputsParams
from minidist.text.grammar import trial
from minidist.text.grammar.lark import answer_grammar
from tests import tiny
from tests.text.chatting import saying

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "minLength": 20, "maxLength": 24}, "age": {"enum": [7, 70]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
CLOSERS = dict.fromkeys([*b'"]}', tiny.EOS], 4)  # So that most of what is open gets closed.


def shaped(n=4, max_tokens=150, **kind):
    return SamplingParams(structured_outputs=kind, n=n, seed=0, max_tokens=max_tokens, logit_bias=CLOSERS)


def texts(llm, params):
    choices = llm.generate("x", params, use_tqdm=False)[0].outputs
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.text for choice in choices]


def _containers(inner):
    def record(properties, closed):
        required = list(properties)[:2]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": not closed}

    return st.one_of(
        st.builds(record, st.dictionaries(st.text('ab"猫', max_size=2), inner, max_size=3), st.booleans()),
        st.builds(
            lambda item, low: {"type": "array", "items": item, "minItems": low, "maxItems": 3}, inner, st.integers(0, 2)
        ),
        st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=1, max_size=3)),
    )


LEAVES = st.one_of(
    st.builds(
        lambda low, span: {"type": "integer", "minimum": low, "maximum": low + span},
        st.integers(-200, 200),
        st.integers(0, 99),
    ),
    st.builds(lambda low: {"type": "string", "minLength": low, "maxLength": low + 2}, st.integers(0, 4)),
    st.sampled_from(
        [
            {"type": ["boolean", "null"]},
            {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2.25},
            {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 999},
            {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
            {"type": "string", "format": "date"},
            {"enum": ["é\n", 1.5, [1], {"k": None}]},
        ]
    ),
)


@settings(max_examples=2, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.recursive(LEAVES, _containers, max_leaves=6), min_size=25, max_size=25))
def test_every_finished_output_fits_its_schema(llm, schemas):
    results = llm.generate(["x"] * len(schemas), [shaped(n=2, max_tokens=80, json=schema) for schema in schemas])
    ended = [(schema, choice) for schema, result in zip(schemas, results, strict=True) for choice in result.outputs]
    assert {choice.finish_reason for _, choice in ended} <= {"stop", "length"}
    finished = [(schema, choice.text) for schema, choice in ended if choice.finish_reason == "stop"]
    assert len(finished) > len(ended) / 2
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ({"regex": r"\d{3}/[é猫]{2}"}, r"[0-9]{3}/[é猫]{2}"),
        ({"choice": ["yes", 'n"o\n', "🦩", ""]}, 'yes|n"o\n|🦩|'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, "a[0-9]b"),
        ({"grammar": r'root ::= "d\u00e9cembre"'}, "décembre"),
        ({"json_object": True}, r"\{.*\}"),
        ({"json": '{"const": [1]}'}, r"\[ ?1 ?\]"),
    ],
)
def test_each_kind_of_shape_is_kept(marked, kind, pattern):
    assert all(re.fullmatch(pattern, text, re.DOTALL) for text in texts(marked, shaped(max_tokens=400, **kind)))


def test_a_pydantic_class_is_a_schema(llm):
    class Pet(pydantic.BaseModel, extra="forbid"):
        tame: bool

    params = SamplingParams(max_tokens=40, structured_outputs=StructuredOutputsParams(json=Pet))
    assert Pet.model_validate_json(texts(llm, params)[0])


def test_a_model_that_loves_whitespace_cannot_stall_in_it(llm):
    schema = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "x-guidance": {"whitespace_pattern": " +"},
    }
    params = SamplingParams(structured_outputs={"json": schema}, logit_bias=dict.fromkeys(b" \n\t\r", 100))
    assert texts(llm, params) == ["[ 1 , 1 ]"]


def test_output_cut_by_max_tokens_says_length(llm):
    assert llm.generate("x", shaped(max_tokens=5, json=PERSON))[0].outputs[0].finish_reason == "length"


def test_a_large_schema_of_optional_properties_is_followed(llm):
    fields = {f"field{number}": {"type": "boolean"} for number in range(500)}
    params = saying(llm, '{"field7":true}', structured_outputs={"json": {"type": "object", "properties": fields}})
    assert texts(llm, params) == ['{"field7":true}']


def test_with_ignore_eos_nothing_follows_the_finished_shape(llm):
    params = SamplingParams(structured_outputs={"regex": "ab"}, ignore_eos=True, max_tokens=6)
    (choice,) = llm.generate("x", params)[0].outputs
    assert (choice.text, choice.finish_reason) == ("ab", "length")


def test_min_tokens_past_the_end_of_a_shape_is_an_error(llm):
    (choice,) = llm.generate("x", SamplingParams(structured_outputs={"regex": "ab"}, min_tokens=4))[0].outputs
    assert (choice.text, choice.finish_reason) == ("ab", "error")


def test_a_matcher_that_fails_midway_ends_its_request_with_an_error(llm, monkeypatch):
    monkeypatch.setattr("minidist.text.grammar.trial.MAX_ALTERNATIVES", 100)
    crowded = {"type": "object", "properties": {str(number): {} for number in range(70)}}
    bad, good = llm.generate(
        ["x", "x"],
        [shaped(n=1, json={"prefixItems": [{"const": 123}, crowded], "minItems": 2, "type": "array"}), tiny.greedy()],
    )
    assert bad.outputs[0].finish_reason == "error" and "could not be followed" in bad.outputs[0].error
    assert "123" in bad.outputs[0].text and good.outputs[0].finish_reason == "length"


def test_a_failure_while_a_mask_is_made_is_an_error_and_stays_with_its_request(llm):
    words = {"type": "string", "maxLength": 1000, "pattern": r"^(?:\S+\s+){0,99}\S+$"}
    shape = {"structured_outputs": {"json": {"anyOf": [{"const": [1, 2, 3, 4, 5, 6]}, words]}}}
    harmless, fatal = saying(llm, "[1,2,3,4,5,6]", **shape), saying(llm, '"' + "ab " * 90 + 'c"', **shape)
    results = llm.generate(["x"] * 2, [harmless, fatal]) + llm.generate("x", harmless)
    beside, failed, after = (result.outputs[0] for result in results)
    assert failed.finish_reason == "error" and "too many expressions" in failed.error
    assert (beside.text, beside.finish_reason) == (after.text, after.finish_reason) == ("[1,2,3,4,5,6]", "stop")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [({"stop": "b"}, ("a", "length")), ({"stop_token_ids": [98]}, ("a", "length")), ({"stop": "c"}, ("ab", "stop"))],
)
def test_a_callers_own_stop_says_stop_only_if_it_leaves_the_shape_whole(llm, stop, expected):
    (choice,) = llm.generate("x", saying(llm, "abcc", structured_outputs={"regex": "abc*"}, **stop))[0].outputs
    assert (choice.text, choice.finish_reason) == expected and choice.stop_reason is not None


def test_an_added_token_is_text_unless_the_output_would_leave_it_out(marked):
    shape = {"structured_outputs": {"json": {"type": "string"}}}
    params = saying(marked, '"a<think>c"', **shape)
    assert texts(marked, params) == ['"a<think>c"'] and params.max_tokens == 6
    for hidden in ("[ARGS]", "<s>"):
        params = saying(marked, f'"{hidden}"', **shape)
        assert params.logits_processors["script"][1] not in marked.generate("x", params)[0].outputs[0].token_ids


CHAIN = "start: A0\n" + "".join(f"A{number}: A{number + 1}\n" for number in range(15000)) + 'A15000: "a"'


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf.*Use anyOf"),
        ({"json": {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"pattern": "a(?=b)"}}}}, r"at #/\$defs/a: .*look-"),
        ({"json": {"properties": {"id": {"const": 2**53 + 1}}}}, "at #/properties/id: 9007199254740993"),
        ({"json": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"grammar": 'root ::= "a" more'}, "no rule named 'more'"),
        ({"grammar": r'root ::= "\u12"'}, "wrong at"),
        ({"json": {"type": "string", "minLength": 3, "maxLength": 2}}, "minLength"),
        ({"json": {"type": "strin"}}, "type: strin"),
        ({"json": {"$ref": "other.json"}}, r"\$ref"),
        ({"json": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, r"itself through \$ref"),
        ({"json": {"const": "x" * 2**18}}, "limit is 262,144"),
        ({"json": {"const": float("nan")}}, "JSON can hold"),
        ({"json": "{"}, "not valid JSON"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"grammar": CHAIN}, "nested too deeply"),  # It would overflow llguidance's stack, and end this process.
        ({"choice": []}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regexp": "a"}, "Did you mean 'regex'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_shape_is_refused_by_name(llm, kind, message):
    with pytest.raises(ValueError, match=message) as refusal:
        llm.generate("x", shaped(**kind))
    assert refusal.value.field == "structured_outputs"


def test_a_refusal_names_the_tool_and_the_path_in_its_schema(marked):
    unique = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    functions = [{"name": "fine", "parameters": PERSON}, {"name": "label", "parameters": unique}]
    tools = [{"type": "function", "function": function} for function in functions]
    with pytest.raises(ValueError, match=r"The tool 'label' .* at #/properties/tags: .*uniqueItems") as refusal:
        marked.chat([{"role": "user", "content": "x"}], tools=tools, tool_choice="required")
    assert refusal.value.field == "tools"


def test_a_schema_may_hold_itself_where_it_need_not(llm):
    schema = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"const": 1}]}, "minItems": 1, "maxItems": 1}
    assert all(re.fullmatch(r"[\[ ]+1[\] ]+", text) for text in texts(llm, shaped(json=schema)))


@pytest.mark.processes
@pytest.mark.parametrize(("seconds", "memory", "survives"), [(60, 2**32, True), (0, 2**32, False), (60, 0, False)])
def test_a_trial_ends_at_its_limit_on_time_and_on_memory(monkeypatch, seconds, memory, survives):
    monkeypatch.setattr(trial, "TRIALS", [(seconds, memory, threading.Semaphore())])
    vocabulary = trial.Vocabulary([*(bytes([byte]) for byte in range(256)), b"\xff</s>"], [256], [256])
    grammar = answer_grammar({"choice": [f"choice {number}" for number in range(20_000)]}).text
    assert trial.survives(vocabulary, grammar) == survives


def test_swap_and_recompute_change_no_constrained_token(start, llm):
    batch, params = tiny.prompts(20, 30, 40), shaped(n=2, max_tokens=80, json=PERSON)
    with start(num_device_blocks=9, num_cpu_blocks=4) as tight:
        assert tiny.tokens(tight.generate(batch, params)) == tiny.tokens(llm.generate(batch, params))
        assert tight.stats().swap_outs and tight.stats().recomputes


def test_speculation_changes_no_constrained_token(start, llm):
    params = shaped(regex="(abc[de]){12}")
    params.bad_words = ["dabcd"]
    with start(speculative_config={"method": "ngram", "num_speculative_tokens": 5}) as speculating:
        assert texts(speculating, params) == texts(llm, params)
        assert 0 < speculating.stats().accepted_tokens < speculating.stats().draft_tokens


@pytest.mark.processes
def test_a_kv_transfer_and_a_workers_death_change_no_constrained_token(start, llm):
    params = shaped(n=3, max_tokens=250, regex="[a-z]{200}")
    with start(prefill="tp=1", decode="tp=1") as split:
        stream = split.stream("x", params)
        deltas = [next(stream)]
        while sum(len(delta.text) for delta in deltas) < 12:
            deltas.append(next(stream))
        psutil.Process(next(worker.pid for worker in split.stats().workers if worker.role == "decode")).kill()
        deltas += stream
        assert split.stats().migrations >= 3 and split.stats().restarts == 1
    assert ["".join(delta.text for delta in deltas if delta.index == i) for i in range(3)] == texts(llm, params)


def test_only_allowed_tokens_are_sampled_also_within_a_grammar(llm):
    params = SamplingParams(allowed_token_ids=[97, 99, 200], max_tokens=40, temperature=100, seed=0)
    assert set(tiny.tokens(llm.generate("x", params))[0]) == {97, 99, 200}
    params.allowed_token_ids, params.structured_outputs = [97, 120, tiny.EOS], {"regex": "[abc]{9}"}
    assert texts(llm, params) == ["a" * 9]


def test_a_bad_word_cannot_be_completed(llm):
    def said(text, words):
        return llm.generate("x", saying(llm, text, end=(), bad_words=words, temperature=0))[0].outputs[0].text

    assert said("a cab", ["cat", "b c"]) == "a cab"
    assert said("a ccat", ["cat", "cats"]).startswith("a cca") and "cat" not in said("a ccat", ["cat", "cats"])
    assert "t" not in said("cat", ["t"])
