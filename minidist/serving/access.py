"""Who may call the server.

Listening on loopback keeps other machines out, but not the pages in the user's own browser. Any page may post to the
server, and its `Origin` header gives it away. A page can also point its own host name at 127.0.0.1 (DNS rebinding), and
then passes for one of ours. Only its `Host` header gives that away.
"""

import contextlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from flask import Flask, request
from flask_cors import CORS

from minidist.common.validation import refuse
from minidist.serving.wire import ApiError

HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.*-]+?)\.?)(?::\d*)?")


class Access:
    def __init__(self, api_key: str | None, origins: Sequence[str], hosts: Sequence[str]) -> None:
        self.api_key = api_key
        origins, hosts = ([names] if isinstance(names, str) else names for names in (origins, hosts))
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+/?", str(origin), re.IGNORECASE):
                raise refuse("--allowed-origins", "origins such as http://localhost:3000, or * for all", origin)
        for host in hosts:
            if host != "*" and "*" in (_host_name(str(host)) or "*"):
                raise refuse("--allowed-hosts", "host names such as llm.example.com, or * for all", host)
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        self._hosts = set(map(_host_name, hosts))

    def add_cors(self, app: Flask) -> None:
        """Lets the pages of the allowed origins read their answers."""
        if self._origins:  # Escaped, or one with a bracket in it would be taken for a pattern.
            patterns = [origin if origin == "*" else re.escape(origin) + r"\Z" for origin in self._origins]
            CORS(app, origins=patterns, expose_headers=["Retry-After"], always_send=False, max_age=600)

    def check(self, needs_key: bool) -> None:
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin", "")
        from_here = is_loopback(request.remote_addr or "localhost")
        if from_here and not self.api_key and not self._is_ours(_host_name(host)):
            message = f"This server does not answer to the name {host[:100]!r}. Add it to --allowed-hosts."
            raise ApiError(403, message, code="host_not_allowed")
        if request.method == "OPTIONS":  # A browser's preflight has no key, and runs no view.
            return
        # A reverse proxy may change the host, but the browser also says itself whether a page is of the same origin.
        is_own_page = request.headers.get("Sec-Fetch-Site") == "same-origin" or origin.partition("://")[2] == host
        if origin and not is_own_page and not self._origins & {origin.lower(), "*"}:
            message = f"A page of {origin[:100]!r} may not call this server. Add it to --allowed-origins."
            raise ApiError(403, message, code="origin_not_allowed")
        if self.api_key and needs_key:
            scheme, _, shown = request.headers.get("Authorization", "").partition(" ")
            if not hmac.compare_digest(shown.encode("latin-1"), self.api_key.encode()) or scheme.lower() != "bearer":
                raise ApiError(401, "Send the API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")

    def _is_ours(self, name: str) -> bool:
        return is_loopback(name) or name == "0.0.0.0" or bool(self._hosts & {name, "*"})


def is_loopback(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _host_name(host: str) -> str:
    """Without its port. Empty if it is none."""
    found = HOST.fullmatch(host.lower())
    return found["address"] or found["name"] if found else ""
