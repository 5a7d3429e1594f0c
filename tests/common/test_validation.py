import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidist.common.errors import InvalidArgument
from minidist.common.validation import MAX_DEPTH, parse_json

AWKWARD_TEXT = st.text('[]{}:"\\é,', max_size=6)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(AWKWARD_TEXT, AWKWARD_TEXT, max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_punctuation_inside_strings_does_not_count_towards_the_depth(fields, encoding):
    value = fields
    for _ in range(MAX_DEPTH - 1):
        value = [*fields, value]
    assert parse_json(json.dumps(value, ensure_ascii=False).encode(encoding)) == value
    with pytest.raises(InvalidArgument, match="nested deeper"):
        parse_json(json.dumps([value], ensure_ascii=False).encode(encoding))
