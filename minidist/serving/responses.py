"""OpenAI's Responses API, with no stored state: a chat call whose one choice is worded as a list of items.

The items are the reasoning, the message, and then the tool calls. A stream tells of each being opened, filled and
closed. A whole answer is made by the same code, from one delta that holds everything, with the events dropped.
"""

import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from minidist.common.outputs import CompletionOutput, ToolCall
from minidist.common.validation import Json
from minidist.llm import LLM
from minidist.serving.calls import ChatCall
from minidist.serving.responses_body import ResponsesBody
from minidist.serving.wire import ApiError, event_pieces
from minidist.text.chat.reply import custom_input
from minidist.text.request import Request

# For each item that holds text: its empty form, its one part's, and the prefix of its id.
TEXT_ITEMS: dict[str, tuple[Json, Json, str]] = {
    "reasoning": ({"summary": []}, {"type": "reasoning_text"}, "rs_"),
    "message": ({"role": "assistant"}, {"type": "output_text", "annotations": [], "logprobs": []}, "msg_"),
}


class ResponsesCall(ChatCall):
    """Answer a conversation in the shape of OpenAI's Responses API. Nothing is stored."""

    path, schema, id_prefix = "/v1/responses", ResponsesBody, "resp_"
    field_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text",
    }

    def __init__(self, llm: LLM, model: str, body: Any) -> None:
        self._asked: ResponsesBody = body
        super().__init__(llm, model, body)
        self._status = "in_progress"
        self._items: list[Json] = []  # Those that are closed.
        self._open: Json | None = None
        self._texts: list[str] = []  # Of the open item.
        self._tool_calls: list[ToolCall] = []
        self._events_sent = 0

    def _prepare(self) -> list[Request]:
        self.body = self._asked.as_chat()
        return super()._prepare()

    def response(self) -> Json:
        (result,) = self._results()
        for _ in self._advance(result.outputs[0]):
            pass
        return self._snapshot()

    def new_events(self) -> Iterator[str]:
        if not self._events_sent:
            yield from self._send({"type": "response.created", "response": self._snapshot()})
            yield from self._send({"type": "response.in_progress", "response": self._snapshot()})
        for _, delta in self._deltas():
            for event in self._advance(delta):
                yield from self._send(event)

    def last_events(self, error: ApiError | None) -> Iterator[str]:
        if error:
            self._status = "failed"
        failure = {"error": {"code": "server_error", "message": str(error)}} if error else {}
        yield from self._send({"type": f"response.{self._status}", "response": self._snapshot() | failure})

    def _send(self, event: Json) -> Iterator[str]:
        self._events_sent += 1
        return event_pieces(event | {"sequence_number": self._events_sent - 1}, name=event["type"])

    # ---- Items

    def _advance(self, delta: CompletionOutput) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add_text("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add_text("message", delta.text)
        self._tool_calls += delta.tool_calls or ()  # Held to the end, so that text after a call joins the text before.
        if delta.finish_reason:
            self._status = "completed" if delta.finish_reason == "stop" else "incomplete"
            if not self._open and not self._tool_calls:
                yield from self._open_item("message")
            yield from self._close_item(self._status)
            for call in self._tool_calls:
                yield from self._add_call(call)

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if not self._open or self._open["type"] != kind:
            yield from self._close_item("completed")
            yield from self._open_item(kind)
        self._texts.append(text)
        yield self._text_event("delta", delta=text)

    def _open_item(self, kind: str) -> Iterator[Json]:
        empty, part, id_prefix = TEXT_ITEMS[kind]
        self._open = {"type": kind, "id": id_prefix + uuid.uuid4().hex, "status": "in_progress", "content": []} | empty
        self._texts = []
        yield self._item_event("added", self._open)
        yield self._part_event("content_part.added", part=part | {"text": ""})

    def _close_item(self, status: str) -> Iterator[Json]:
        if not self._open:
            return
        _, empty_part, _ = TEXT_ITEMS[self._open["type"]]
        part = empty_part | {"text": "".join(self._texts)}
        item = self._open | {"status": status, "content": [part]}
        yield self._text_event("done", text=part["text"])
        yield self._part_event("content_part.done", part=part)
        yield self._item_event("done", item)
        self._items.append(item)
        self._open = None

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        space, tool = self._asked.callable_tools[call.name]
        kind, field, text = "function_call", "arguments", call.arguments
        if tool.type == "custom":
            kind, field, text = "custom_tool_call", "input", custom_input(call.arguments)
        item = {"type": kind, "id": f"fc_{uuid.uuid4().hex}", "call_id": call.id, "name": tool.name}
        item |= {"namespace": space.name} if space else {}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._item_event("added", item | {"status": "in_progress", field: ""})
        yield {"type": f"response.{kind}_{field}.delta", "delta": text} | place
        yield {"type": f"response.{kind}_{field}.done", "name": tool.name, field: text} | place
        item |= {"status": "completed", field: text}
        yield self._item_event("done", item)
        self._items.append(item)

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": len(self._items), "item": item}

    def _part_event(self, name: str, **fields: object) -> Json:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self._items), "content_index": 0}
        return {"type": f"response.{name}", **place, **fields}

    def _text_event(self, stage: str, **fields: object) -> Json:
        assert self._open
        if self._open["type"] == "reasoning":
            return self._part_event(f"reasoning_text.{stage}", **fields)
        return self._part_event(f"output_text.{stage}", logprobs=[], **fields)

    # ---- The response object

    def _snapshot(self) -> Json:
        asked, params = self._asked, self.requests[0].params
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "tool_choice"}
        text_format = asked.text.format.model_dump(by_alias=True) if asked.text.format else {"type": "text"}
        return {
            "id": self.head["id"],
            "object": "response",
            "created_at": self.head["created"],
            "model": self.head["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._items,
            "usage": None if self._status == "in_progress" else self._usage(),
            "temperature": params.temperature,
            "top_p": params.top_p,
            **asked.model_dump(include=repeated),
            # These say what was done, which may be less than was asked for.
            "tools": [tool.model_dump(exclude_unset=True) for tool in asked.tools if not tool.is_hosted],
            "text": {"format": text_format if text_format["type"] == "json_schema" else {"type": text_format["type"]}},
            "store": False,
            "truncation": "disabled",
        }

    def _usage(self) -> Json:
        output = self.requests[0].output
        reasoning = output.outputs[0].reasoning
        reasoning_tokens = len(self.llm.tokenizer.encode(reasoning, add_special_tokens=False)) if reasoning else 0
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, self.completion_tokens)},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
