"""The OpenAPI schema, from the same routes and pydantic models that serve requests."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic.json_schema import models_json_schema

from minidist.serving.schemas import Body
from minidist.version import VERSION


class Route(NamedTuple):
    path: str
    summary: str | None
    view: Callable[..., Any]
    body: type[Body] | None = None
    is_open: bool = False  # It needs no API key.

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


def describe_api(routes: list[Route]) -> dict[str, Any]:
    bodies = [route.body for route in routes if route.body]
    references, schemas = models_json_schema(
        [(b, "validation") for b in bodies], ref_template="#/components/schemas/{model}"
    )
    paths = {}
    for route in routes:
        operation: dict[str, Any] = {
            "summary": route.summary,
            "security": [] if route.is_open else [{"key": []}, {}],
            "responses": {
                "200": {"description": "Done."},
                "default": {"description": 'An error: {"error": {"message", "type", "param", "code"}}.'},
            },
        }
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths[route.path] = {route.method.lower(): operation}
    components = {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "minidist", "version": VERSION},
        "paths": paths,
        "components": components,
    }
