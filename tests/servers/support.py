"""Starting real servers, and a small one that can be made to fail."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from email.parser import BytesParser
from email.policy import HTTP
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from jobs import ROOT

KEY = "sk-only-for-these-tests"


@contextmanager
def real_server(arguments, log, **environment):
    """Runs `python ARGUMENTS`, and gives its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, *map(str, arguments), "--host=127.0.0.1", f"--port={port}", f"--api-key={KEY}"]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, cwd=ROOT, env=os.environ | environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class SmallServer(ThreadingHTTPServer):
    """It echoes the last turn. `script(body)` may return another message, or (status, headers), or "drop"."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.root, self.script = "owner/first", lambda body: None
        self.prompt_tokens = lambda body: 5
        self.bodies, self.running, self.peak = [], 0, 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # The client may have given up.
            super().handle_error(request, address)


def last_text(body):
    content = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    return content if isinstance(content, str) else content[-1]["text"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/v1/models":
            return self.send(404, {"detail": "Not Found"})
        if self.has_key():
            self.send(200, {"data": [{"id": "served", "root": self.server.root}]})

    def do_POST(self):
        body, server = self.read_body(), self.server
        if not self.has_key():
            return
        with server.lock:
            server.bodies.append(body)
            server.running += 1
            server.peak = max(server.peak, server.running)
        outcome = server.script(body)
        with server.lock:
            server.running -= 1
        if isinstance(outcome, tuple):
            self.send(outcome[0], {"error": {"message": "as scripted"}}, outcome[1])
        elif outcome != "drop":
            self.send(200, self.chat(body, outcome) if "messages" in body else self.image(body))

    def has_key(self):
        if (given := self.headers["Authorization"]) != f"Bearer {KEY}":
            self.send(401, {"error": {"message": f"Incorrect API key provided {given}"}})
        return given == f"Bearer {KEY}"

    def read_body(self):
        data, kind = self.rfile.read(int(self.headers["Content-Length"])), self.headers["Content-Type"]
        if "json" in kind:
            return json.loads(data)
        form = BytesParser(policy=HTTP).parsebytes(f"Content-Type: {kind}\r\n\r\n".encode() + data)
        body = {}
        for part in form.iter_parts():
            name, value = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
            body[name] = (
                [*body.get(name, []), Image.open(io.BytesIO(value))]
                if part.get_filename()
                else value.decode()
            )
        return body

    def chat(self, body, message):
        message = dict(message or {"content": f"{last_text(body)}|{body.get('seed')}"})
        choice = {"finish_reason": message.pop("finish_reason", "stop"), "message": message}
        return {
            "choices": [choice],
            "usage": {"prompt_tokens": self.server.prompt_tokens(body), "completion_tokens": 2},
        }

    def image(self, body):
        file, size = io.BytesIO(), tuple(map(int, body.get("size", "8x8").split("x")))
        Image.effect_noise(size, 50).convert("RGB").save(file, "PNG")
        return {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}

    def send(self, status, body, headers=()):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in dict(
            headers, **{"Content-Length": len(data), "Content-Type": "application/json"}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
