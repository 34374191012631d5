"""A real S3 server behind a proxy that loses answers, is overloaded, or ignores conditions."""

import http.client
import os
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.running.job import IMAGE, TEXT

pytestmark = [pytest.mark.s3, pytest.mark.parametrize("job", ["s3"], indirect=True)]


class Proxy(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.upstream, self.chance, self.faults = upstream, random.Random(0), Counter()
        self.fault_rate, self.hides_refusals = 0.0, False


class Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_faulty = proxy.chance.random() < proxy.fault_rate
        fault = proxy.chance.choice(["overloaded", "answer dropped", "done, but 503"]) if is_faulty else None
        proxy.faults[fault, self.command] += 1
        if fault == "overloaded":
            return self.answer(503)
        upstream = http.client.HTTPConnection(proxy.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        if fault == "answer dropped":
            self.close_connection = True
        elif fault:
            self.answer(503)
        elif response.status == 412 and proxy.hides_refusals:
            self.answer(200, [("ETag", '"overwritten"'), ("Content-Length", "0")])
        else:
            headers = [pair for pair in response.getheaders() if pair[0].lower() != "transfer-encoding"]
            sized = [] if response.getheader("Content-Length") else [("Content-Length", str(len(content)))]
            self.answer(response.status, headers + sized, content)

    def answer(self, status, headers=(("Content-Length", "0"),), content=b""):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@pytest.fixture
def proxy(job, monkeypatch):
    with Proxy(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_lost_answers_and_overload_lose_and_redo_nothing(job, proxy):
    proxy.fault_rate = 0.15
    job.write(["refuse" if row % 7 == 3 else f"prompt {row}" for row in range(40)])
    racers = [job.start(*IMAGE, "workers=2", GENBATCH_ATTEMPT="one") for _ in range(2)]
    assert {racer.wait() for racer in racers} <= {0, 3}, [racer.stdout.read() for racer in racers]
    assert len(job.requested()) == 40
    assert job.start(*IMAGE, "workers=2", ENGINE_MENDED="1").wait() == 0
    job.assert_whole(40)
    assert len(job.requested()) == 46
    assert all(proxy.faults[fault, "PUT"] for fault in ("overloaded", "answer dropped", "done, but 503"))


def test_a_store_without_conditional_writes_is_refused_at_the_start(job, proxy):
    proxy.hides_refusals = True
    job.write(2)
    code, output = job.run(*TEXT)
    assert code == 2
    assert "conditional writes" in output
    assert (job.store.names(), job.trace("load")) == ([], [])
