"""The OpenAPI schema, from the same routes and pydantic models that serve requests."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic.json_schema import models_json_schema

from minidist.common.validation import MAX_BYTES, MAX_CONTAINERS, MAX_DEPTH, MAX_FIELDS, Json
from minidist.common.version import VERSION
from minidist.llm import LLM
from minidist.serving.bodies import Body
from minidist.serving.calls import MAX_LOGPROB_ENTRIES, MAX_SEQUENCES
from minidist.serving.wire import ApiError

ERRORS = {
    400: "A bad request, or one past a limit. A prompt that does not fit has the code context_length_exceeded.",
    401: "The API key is missing or wrong.",
    403: "It came from another site's page, or under a foreign host name.",
    404: "There is no such model or route.",
    413: "The body is too large.",
    422: "This request failed while it ran. The server is well.",
    429: "Too many requests are in progress. Retry-After says when to try again.",
    503: "The server is stopping, or its engine has ended.",
}
USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
ENDED, GOING_ON = {"index": 0, "finish_reason": "stop"}, {"index": 0, "finish_reason": None}
HELLO = {"role": "assistant", "content": "Hi!"}
OUTPUT = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi!"}]}
ANSWERS: dict[str, Json] = {  # Their main fields.
    "/v1/completions": {"object": "text_completion", "choices": [ENDED | {"text": " Paris."}], "usage": USAGE},
    "/v1/chat/completions": {"object": "chat.completion", "choices": [ENDED | {"message": HELLO}], "usage": USAGE},
    "/v1/responses": {"object": "response", "status": "completed", "output": [OUTPUT], "usage": {"total_tokens": 7}},
    "/v1/embeddings": {"object": "list", "data": [{"index": 0, "embedding": [0.6, -0.8]}], "usage": USAGE},
    "/v1/models": {"object": "list", "data": [{"id": "NAME", "object": "model", "max_model_len": 8192}]},
    "/tokenize": {"count": 1, "max_model_len": 8192, "tokens": [19556]},
    "/detokenize": {"prompt": "tu"},
    "/health": {"status": "ok"},
}
DONE = "The stream ends with data: [DONE]. A failure comes before that, as an event in the shape of an error."
EVENTS: dict[str, tuple[Json, str]] = {
    "/v1/completions": ({"object": "text_completion", "choices": [GOING_ON | {"text": " Paris"}]}, DONE),
    "/v1/chat/completions": ({"object": "chat.completion.chunk", "choices": [GOING_ON | {"delta": HELLO}]}, DONE),
    "/v1/responses": (
        {"type": "response.output_text.delta", "output_index": 0, "delta": "Hi", "sequence_number": 4},
        "The stream ends with response.completed, response.incomplete or response.failed, with the whole answer.",
    ),
}


class Route(NamedTuple):
    path: str
    summary: str | None
    view: Callable[..., Any]
    body: type[Body] | None = None
    is_open: bool = False  # It needs no API key.

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


def describe_api(routes: list[Route], llm: LLM, max_queued_requests: int, has_key: bool) -> Json:
    """As this server stands: with its context, its checkpoint's sampling defaults, and a key only if it has one."""
    bodies = [route.body for route in routes if route.body]
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    schemas = definitions["$defs"]
    for body in bodies:
        fields = schemas[body.__name__]["properties"]
        for name in fields.keys() & llm.sampling_defaults.keys():
            fields[name]["default"] = llm.sampling_defaults[name]
    paths = {}
    for route in routes:
        answers: Json = {"application/json": {"example": ANSWERS[route.path]}} if route.path in ANSWERS else {}
        if route.path in EVENTS:
            answers["text/event-stream"] = dict(zip(("example", "x-ending"), EVENTS[route.path], strict=True))
        operation: Json = {
            "summary": route.summary,
            "security": [{"key": []}] if has_key and not route.is_open else [],
            "responses": {
                "200": {"description": "Done.", "content": answers},
                "default": {"$ref": "#/components/responses/Error"},
            },
        }
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths[route.path] = {route.method.lower(): operation}
    limits = {
        "Context: tokens of a prompt and its output": llm.max_model_len,
        "Requests in progress": max_queued_requests,
        "Choices of one request, over all its prompts": MAX_SEQUENCES,
        "Log-probabilities in one answer": MAX_LOGPROB_ENTRIES,
        "Bytes of a body": MAX_BYTES,
        "Levels of nesting in a body": MAX_DEPTH,
        "Arrays and objects in a body": MAX_CONTAINERS,
        "Fields of one object": MAX_FIELDS,
    }
    error = ApiError(400, "temprature: This field is not supported. Did you mean 'temperature'?", "temprature").body
    failed = {"description": "An error.", "content": {"application/json": {"example": error}}, "x-statuses": ERRORS}
    return {
        "openapi": "3.1.0",
        "info": {"title": "minidist", "version": VERSION, "x-limits": limits},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": {"Error": failed},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
