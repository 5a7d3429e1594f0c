"""The Flask app: its views, and what happens around every one."""

import dataclasses
import difflib
import logging
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from itertools import chain
from typing import Any, TypeVar

from flask import Flask, Response, g, jsonify, request
from werkzeug.exceptions import HTTPException

from minidist.common.errors import InvalidArgument
from minidist.common.validation import MAX_BYTES, TOO_LARGE, Json, parse_json
from minidist.common.version import VERSION
from minidist.llm import LLM
from minidist.serving.access import Access
from minidist.serving.bodies import MAX_TOKENIZE_CHARACTERS, Body, DetokenizeBody, TokenizeBody
from minidist.serving.calls import Call, ChatCall, CompletionCall, EmbeddingCall, TextCall, served_name
from minidist.serving.metrics import Metrics
from minidist.serving.openapi import Route, describe_api
from minidist.serving.responses import ResponsesCall
from minidist.serving.traffic import SMALL_BODY, Slot, Traffic, events, whole
from minidist.serving.wire import WRITE_SIZE, ApiError, json_pieces, writes

log = logging.getLogger(__name__)
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
UNHEALTHY = {"restarting": "Workers are restarting.", "ended": "The engine has ended."}
POLLED = ("/stats", "/metrics", "/health")  # Asked for every second or so: most answers are logged only at DEBUG.
OTHER_PROTOCOLS = {"Anthropic's": r"(/v1)+/messages(/.*)?", "ollama's": r"(/v1)?/api/.+", "Gemini's": r".*/v1beta/.+"}
B = TypeVar("B", bound=Body)
T = TypeVar("T")


class Service:
    def __init__(self, llm: LLM, names: list[str], access: Access, max_queued_requests: int) -> None:
        self.llm, self.names, self.access = llm, names, access
        self.traffic, self.metrics = Traffic(llm, max_queued_requests), Metrics(llm, names[0])
        self.started = int(time.time())
        calls = CompletionCall, ChatCall, ResponsesCall, EmbeddingCall
        self.routes = [
            *(Route(kind.path, kind.__doc__, partial(self.generate, kind), kind.schema) for kind in calls),
            Route("/v1/models", "The served model, under each of its names.", self.models),
            Route("/tokenize", "Text or messages to token ids.", self.tokenize, TokenizeBody),
            Route("/detokenize", "Token ids to text.", self.detokenize, DetokenizeBody),
            Route("/tokenizer_info", "The special tokens and the chat template.", self.tokenizer_info),
            Route("/version", "The version of minidist.", lambda: {"version": VERSION}),
            Route("/stats", "Queues, pools, counters and workers.", lambda: dataclasses.asdict(llm.stats())),
            Route("/metrics", "The same and latencies, for Prometheus.", self.metrics.response),
            Route("/health", "200 while requests can be served, else 503.", self.health, is_open=True),
            Route("/openapi.json", "This schema.", self.openapi, is_open=True),
            Route("/docs", "This schema, to read.", partial(_page, "docs.html"), is_open=True),
            Route("/", "The live view.", partial(_page, "live.html"), is_open=True),
        ]
        self.app = app = Flask(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = MAX_BYTES
        app.extensions["minidist"] = self.traffic
        app.json.sort_keys = False  # type: ignore[attr-defined]
        for route in self.routes:
            app.add_url_rule(route.path, route.path, route.view, methods=[route.method])
        app.add_url_rule("/v1/models/<path:name>", "model", self.card)
        access.add_cors(app)
        app.before_request(self.on_arrival)
        app.after_request(self.when_sent)
        app.register_error_handler(Exception, self.on_error)

    # ---- Views

    def generate(self, kind: type[Call]) -> Response:
        call = self.with_body(kind.schema, lambda body: kind(self.llm, served_name(body.model, self.names), body))
        call.add_grammar(now=True)  # After its turn, since a grammar can take seconds and must keep nobody waiting.
        self.traffic.submit(g.slot, call)
        client_left: Callable[[], bool] = request.environ.get("waitress.client_disconnected", lambda: False)
        if not (isinstance(call, TextCall) and call.body.stream):
            return _json_response(whole(call, client_left))
        stream = writes(events(call, g.slot.updated, client_left))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return Response(stream, mimetype="text/event-stream", headers=headers)

    def models(self) -> Json:
        return {"object": "list", "data": [self.card(name) for name in self.names]}

    def card(self, name: str) -> Json:
        card = {"id": served_name(name, self.names), "object": "model", "created": self.started, "owned_by": "minidist"}
        return card | {"root": self.llm.model, "max_model_len": self.llm.max_model_len}

    def tokenize(self) -> Response:
        def answer(body: TokenizeBody) -> Response:
            if (body.prompt is None) != bool(body.messages):
                raise InvalidArgument("Give either prompt or messages.", "prompt")
            text = self.llm.render_chat(body) if body.prompt is None else body.prompt
            if len(text) > MAX_TOKENIZE_CHARACTERS:
                message = f"The text has more than {MAX_TOKENIZE_CHARACTERS:,} characters. Split it."
                raise InvalidArgument(message, "prompt")
            special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
            tokens = self.llm.tokenizer.encode(text, special)
            fields = {"count": len(tokens), "max_model_len": self.llm.max_model_len, "tokens": tokens}
            return _json_response(json_pieces(fields))

        return self.with_body(TokenizeBody, answer)

    def detokenize(self) -> Json:
        def answer(body: DetokenizeBody) -> Json:
            self.llm.tokenizer.require()
            self.llm.check_ids("tokens", body.tokens)
            return {"prompt": self.llm.tokenizer.decode(body.tokens)}

        return self.with_body(DetokenizeBody, answer)

    def tokenizer_info(self) -> Json:
        hf = self.llm.tokenizer.require()
        tokens = {name: getattr(hf, name) for name in ("eos_token", "bos_token", "pad_token", "unk_token")}
        return tokens | {"chat_template": hf.get_chat_template() if hf.chat_template else None}

    def health(self) -> Json:
        problem = "The server is shutting down." if self.traffic.draining else UNHEALTHY.get(self.llm.health())
        if problem:
            raise ApiError(503, problem, code="unhealthy")
        return {"status": "ok"}

    def openapi(self) -> Json:
        return describe_api(self.routes, self.llm, self.traffic.limit, has_key=bool(self.access.api_key))

    # ---- Around every view

    def with_body(self, schema: type[B], work: Callable[[B], T]) -> T:
        """Every request with a body takes a slot, and is parsed and worked on in its turn."""
        g.slot = self.traffic.acquire()
        size, read = request.content_length or 0, request.get_data
        if not SMALL_BODY < size <= MAX_BYTES:  # A large body stays on disk until its turn. One too large raises here.
            size = len(read())
        with self.traffic.turn(size):
            try:
                data = parse_json(read(cache=False))
            except InvalidArgument as error:
                raise InvalidArgument(f"The request body was refused. {error}") from None
            body = schema.parse(data)
            served_name(body.model, self.names)
            return work(body)

    def on_arrival(self) -> None:
        g.began = time.monotonic()
        is_open = any(route.is_open and route.path == request.endpoint for route in self.routes)
        # A client of another protocol sends its key in its own way. It must hear that its route is missing.
        self.access.check(needs_key=not is_open and request.routing_exception is None)

    def when_sent(self, response: Response) -> Response:
        """A stream outlives its view, so the slot is released, and the log line written, when the response closes."""
        slot: Slot | None = g.get("slot")
        began = g.began
        line = f"{request.remote_addr} {request.method[:16]} {request.path[:100]!a} {response.status_code}"
        has_no_news = response.status_code == 200 or (response.status_code == 401 and not request.authorization)
        level = logging.DEBUG if request.endpoint in POLLED and has_no_news else logging.INFO

        def closed() -> None:
            try:
                detail = _outcome(slot.call) if slot and slot.call else ""
                log.log(level, "%s %.0f ms%s", line, (time.monotonic() - began) * 1e3, detail)
            finally:
                if slot:
                    self.traffic.release(slot)

        response.call_on_close(closed)
        return response

    def on_error(self, error: Exception) -> Response:
        headers: dict[str, Any] = {}
        if isinstance(error, HTTPException):
            headers = {name: value for name, value in error.get_headers() if name == "Allow"}
            error = ApiError(error.code or 400, self.explain(error))
        answer = ApiError.of(error)
        if answer.status == 500:
            log.error("A request failed.", exc_info=error)
        response = jsonify(answer.body)
        response.status_code = answer.status
        response.headers.update(headers | STATUS_HEADERS.get(answer.status, {}))
        return response

    def explain(self, error: HTTPException) -> str:
        if error.code == 413:
            return f"The request body was refused. {TOO_LARGE}"
        if error.code != 404:
            return str(error.description)
        path = request.path[:100]
        if path.startswith(("/v1/responses/", "/v1/conversations")):
            return f"There is no route {path!r}: the server stores nothing. Send whole conversations to /v1/responses."
        for owner, paths in OTHER_PROTOCOLS.items():
            if re.fullmatch(paths, path):
                return (
                    f"This server speaks OpenAI's protocol, and not {owner}. Use an OpenAI client, such as the openai "
                    f"package, with the base URL {request.url_root}v1. Its chat route is /v1/chat/completions."
                )
        close = difflib.get_close_matches(path, [route.path for route in self.routes], n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}? " if close else ""
        return f"There is no route {path!r}. {hint}/docs lists the routes. A client's base URL ends in /v1."


def _json_response(pieces: Iterator[str]) -> Response:
    """A short answer goes out at once, with its length. A long one is encoded as the client reads it."""
    parts = writes(pieces)
    first = next(parts)
    return Response(first if len(first) < WRITE_SIZE else chain([first], parts), mimetype="application/json")


def _outcome(call: Call) -> str:
    ending = "" if all(request.done for request in call.requests) else " abandoned"
    return f" {call.prompt_tokens} in {call.completion_tokens} out {call.head['id']}{ending}"


def _page(name: str) -> Response:
    html = files("minidist.serving").joinpath(name).read_bytes()
    return Response(html, mimetype="text/html", headers={"Content-Security-Policy": PAGE_POLICY})
