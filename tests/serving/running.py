"""Real servers on loopback: in this process, which is quick, or in one of their own, where that is the point."""

import http.client
import json
import re
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from subprocess import Popen

import openai
from waitress import wasyncore

from minidist.serving import create_app
from minidist.serving.server import bind, create_http_server
from tests.processes import python, started, wait_until

KEY = "sesame"


@dataclass
class Server:
    port: int
    process: Popen | None = None
    log: Path | None = None
    app: object = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def send(self, path, body=None, key=KEY):
        """Sends a request, and returns the connection with its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"})
        return connection

    def call(self, path, body=None, key=KEY):
        with closing(self.send(path, body, key)) as connection:
            response = connection.getresponse()
            content = response.read().decode()
        return response.status, json.loads(content) if "json" in response.getheader("Content-Type") else content

    def stats(self):
        return self.call("/stats")[1]


@contextmanager
def serving_here(llm, port=0, **settings):
    app = create_app(llm, **{"served_model_name": "tiny", "api_key": KEY, "max_queued_requests": 8} | settings)
    listener = bind("127.0.0.1", port)
    server = create_http_server(app, listener)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield Server(listener.getsockname()[1], app=app)
    finally:
        app.extensions["minidist"].drain(0)
        with suppress(OSError):  # Another wake-up may run this, and close the trigger, before we pull it.
            server.trigger.pull_trigger(lambda: wasyncore.close_all(server._map))
        thread.join()


@contextmanager
def serving(model, folder, *flags, **how):
    log = folder / "server.log"
    options = ["--device", "cpu", "--dtype", "float32", "--block-size", 16, "--plugins", "tests.faults", *flags]
    command = python("server.py", model, "--served-model-name", "tiny", "--port", 0, "--api-key", KEY, *options)
    with log.open("wb") as stream, started(command, stderr=stream, **how) as process:
        found = wait_until(
            lambda: re.search(r"Serving on http://127.0.0.1:(\d+)", log.read_text("utf-8")) or process.poll(), 120
        )
        assert process.poll() is None, log.read_text("utf-8")
        yield Server(int(found[1]), process, log)
