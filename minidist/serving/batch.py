"""A line of an OpenAI batch file, answered by the same calls that the server makes."""

import json
from collections.abc import Callable

from minidist.common.errors import InvalidArgument
from minidist.common.validation import Json, check_names
from minidist.llm import LLM
from minidist.serving.calls import Call, ChatCall, CompletionCall, EmbeddingCall, served_name
from minidist.serving.responses import ResponsesCall
from minidist.serving.wire import ApiError, json_pieces
from minidist.text.request import Request

CALLS = {kind.path: kind for kind in (CompletionCall, ChatCall, ResponsesCall, EmbeddingCall)}


def batch_job(
    llm: LLM, row: Json, defaults: Json, position: int, line: int
) -> tuple[list[Request], Callable[[], Json]]:
    """The row's requests, and a function that words its output line once they have ended."""

    def output(status: int, body: Json) -> Json:
        if error := body.get("error"):
            error = {"code": error["code"] or error["type"], "message": f"line {line}: {error['message']}"}
        response = {"status_code": status, "request_id": f"req_{position}", "body": body}
        return {"id": f"batch_req_{position}", "custom_id": row.get("custom_id"), "response": response, "error": error}

    def answer() -> Json:
        try:
            return output(200, json.loads("".join(json_pieces(call.response()))))
        except ApiError as error:
            return output(error.status, error.body)

    try:
        call = _call(llm, row, defaults)
        call.add_grammar(now=False)
    except (InvalidArgument, ApiError) as error:
        refusal = ApiError.of(error)
        return [], lambda: output(refusal.status, refusal.body)
    return call.requests, answer


def _call(llm: LLM, row: Json, defaults: Json) -> Call:
    check_names(row, ("custom_id", "method", "url", "body"), "field")
    check_names([str(row.get("method", "POST")).upper()], ["POST"], "method")
    check_names([str(row.get("url"))], CALLS, "url")
    kind, fields = CALLS[row["url"]], row.get("body")
    body = kind.schema.parse(_defaults_for(kind, defaults, fields) | fields if isinstance(fields, dict) else fields)
    if getattr(body, "stream", False):
        raise InvalidArgument("A batch file cannot stream. Leave stream out.", "stream")
    return kind(llm, served_name(body.model, [llm.model]), body)


def _defaults_for(kind: type[Call], defaults: Json, fields: Json) -> Json:
    """The command's sampling flags, under the names that this route has for them."""
    named = dict(defaults)
    if kind is ChatCall and named.get("logprobs") is not None:
        count = named.pop("logprobs")
        named |= {} if "logprobs" in fields else {"logprobs": True, "top_logprobs": count}
    if kind is ResponsesCall:
        named["max_output_tokens"] = named.get("max_tokens")
    if fields.get("response_format") or fields.get("text"):
        named.pop("structured_outputs", None)
    return {name: value for name, value in named.items() if name in kind.schema.model_fields}
