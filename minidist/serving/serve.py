"""Serve a model over OpenAI's protocol."""

import argparse
import contextlib
import json
import os

from minidist.common.errors import InvalidArgument
from minidist.common.flags import add_engine_flags, add_model_argument, given
from minidist.common.options import EngineOptions
from minidist.common.validation import check_number
from minidist.llm import LLM


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="The address to listen on. Default: %(default)s.")
    add("--port", type=int, default=8000, help="0 takes any free port. Default: %(default)s.")
    add(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="One or more names for clients to use. Default: the model.",
    )
    add("--api-key", help="Require this bearer token. Default: MINIDIST_API_KEY or VLLM_API_KEY, if set.")
    add(
        "--allowed-origins",
        nargs="+",
        metavar="ORIGIN",
        default=[],
        help="Let pages from these origins, or from * for all, call the server from a browser. Default: none.",
    )
    add(
        "--allowed-hosts",
        nargs="+",
        metavar="NAME",
        default=[],
        help="Further host names for a server on loopback with no key to answer to, or * for all. Default: none.",
    )
    add(
        "--max-queued-requests",
        type=int,
        default=512,
        help="Unfinished requests past which to answer 429. Default: %(default)s.",
    )
    add(
        "--shutdown-grace",
        type=float,
        default=30,
        help="Seconds that running requests get after SIGTERM or Ctrl-C. Default: %(default)s.",
    )
    add_engine_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    from minidist.serving import create_app
    from minidist.serving.access import Access, is_loopback
    from minidist.serving.server import bind, serve

    check_number("--port", arguments.port, int, 0, 65535)
    check_number("--max-queued-requests", arguments.max_queued_requests, int, 1, 10_000)
    check_number("--shutdown-grace", arguments.shutdown_grace, float, 0)
    if arguments.api_key == "":
        raise InvalidArgument("--api-key is empty. Give a key, or leave the flag out to serve without one.")
    origins, hosts = _listed(arguments.allowed_origins), _listed(arguments.allowed_hosts)
    Access(None, origins, hosts)  # Refuses a bad one now, before the model loads.
    # Each torch call gives up the GIL, so a model in this process would wait on every HTTP thread.
    options = {"worker_processes": True} | given(arguments, EngineOptions)
    with (
        bind(arguments.host, arguments.port) as listener,
        LLM(arguments.model, **options) as llm,
    ):
        listening_as = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        app = create_app(
            llm,
            served_model_name=arguments.served_model_name,
            api_key=arguments.api_key or os.environ.get("MINIDIST_API_KEY") or os.environ.get("VLLM_API_KEY"),
            max_queued_requests=arguments.max_queued_requests,
            allowed_origins=origins,
            allowed_hosts=[*hosts, listening_as] if is_loopback(listener.getsockname()[0]) else ["*"],
        )
        serve(llm, app, listener, arguments.shutdown_grace)
    return 0


def _listed(words: list[str]) -> list[str]:
    """vLLM's launch lines give the origins as one JSON list."""
    if len(words) == 1 and words[0].startswith("["):
        with contextlib.suppress(ValueError):
            return list(json.loads(words[0]))
    return words
