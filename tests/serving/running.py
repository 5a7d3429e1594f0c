"""A real server in a process of its own."""

import http.client
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import openai

from tests.processes import python, started, wait_until

KEY = "sesame"


@dataclass
class Server:
    process: Popen
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def send(self, path, body=None, key=KEY):
        """Sends a request, and returns the connection with its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"})
        return connection

    def call(self, path, body=None, key=KEY):
        response = self.send(path, body, key).getresponse()
        content = response.read().decode()
        return response.status, json.loads(content) if "json" in response.getheader("Content-Type") else content

    def stats(self):
        return self.call("/stats")[1]


@contextmanager
def serving(model, folder, *flags, env=None):
    log = folder / "server.log"
    options = ["--device", "cpu", "--dtype", "float32", "--block-size", 16, "--plugins", "tests.faults", *flags]
    command = python(
        "server.py", "--model", model, "--served-model-name", "tiny", "--port", 0, "--api-key", KEY, *options
    )
    with log.open("w") as stream, started(command, stderr=stream, env=env) as process:
        found = wait_until(
            lambda: re.search(r"Serving on http://127.0.0.1:(\d+)", log.read_text()) or process.poll(), 120
        )
        assert process.poll() is None, log.read_text()
        yield Server(process, int(found[1]), log)
