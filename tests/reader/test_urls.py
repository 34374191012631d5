import base64
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jobs.reader import fetch
from prompt_utils.errors import RowError
from tests.reader.inputs import RED, colours, jsonl, png, rows_of, write


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, time.monotonic(), self.headers["Authorization"]))
        is_first = len(self.server.requests) == 1
        match self.path.partition("?")[0]:
            case "/busy" if is_first:
                self.wfile.write(b"HTTP/1.0 429 Slow down\r\nRetry-After: 1\r\n\r\n")
            case "/closed":
                self.wfile.write(b"HTTP/1.0 503 Later\r\nRetry-After: Fri, 01 Jan 2100 00:00:00 GMT\r\n\r\n")
            case "/down":
                self.wfile.write(b"HTTP/1.0 503 Down\r\n\r\n")
            case "/cut" if is_first:
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 500\r\n\r\nhalf")
            case "/gone":
                self.wfile.write(b"HTTP/1.0 404 Gone\r\n\r\n")
            case "/drips-body" | "/drips-header":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + b"\r\n" * ("body" in self.path))
                with suppress(OSError):
                    while not self.server.done.wait(0.02):
                        self.wfile.write(b"x")
            case _:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + png(RED))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetch, "FIRST_WAIT_S", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.done, server.host = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def row_of(tmp_path, url, fetch_urls=True):
    path = jsonl(tmp_path / "p.jsonl", {"prompt": "What?", "image": url})
    return rows_of(path, images=True, fetch_urls=fetch_urls)[0]


def test_a_url_is_fetched_only_on_request(tmp_path, server):
    with pytest.raises(RowError, match=r"data\.fetch_urls=true"):
        row_of(tmp_path, f"http://{server.host}/r.png", fetch_urls=False).images[0].load()
    (picture,) = row_of(tmp_path, f"http://{server.host}/r.png").images
    assert (picture.problem(), server.requests) == (None, [])
    assert colours([picture]) == [RED]
    assert picture.digest() and len(server.requests) == 1


@pytest.mark.parametrize(("name", "least_wait"), [("busy", 1), ("cut", 0)])
def test_a_passing_fault_is_tried_again_when_the_server_says(tmp_path, server, name, least_wait):
    assert colours(row_of(tmp_path, f"http://{server.host}/{name}").images) == [RED]
    (_, first, _), (_, second, _) = server.requests
    assert second - first >= least_wait


@pytest.mark.parametrize(
    ("name", "status", "tries"), [("gone", 404, 1), ("down", 503, 4), ("closed", 503, 1)]
)
def test_a_lasting_fault_fails_the_row(tmp_path, server, name, status, tries):
    with pytest.raises(RowError, match=rf"^image not fetched: .*Error {status}"):
        row_of(tmp_path, f"http://{server.host}/{name}").images[0].load()
    assert len(server.requests) == tries


@pytest.mark.parametrize("name", ["drips-body", "drips-header"])
def test_a_server_that_drips_bytes_meets_the_deadline(tmp_path, server, monkeypatch, name):
    monkeypatch.setattr(fetch, "DEADLINE_S", 0.3)
    with pytest.raises(RowError, match=r"took over 0\.3 seconds"):
        row_of(tmp_path, f"http://{server.host}/{name}").images[0].load()


def test_credentials_are_sent_but_never_stored_or_shown(tmp_path, server):
    row = row_of(tmp_path, f"http://ana:hunter2@{server.host}/gone?n=1&sig=hunter3")
    with pytest.raises(RowError) as failed:
        row.images[0].load()
    assert "hunter" not in f"{row.source} {failed.value} {row.images[0].stamp()}"
    assert server.requests[0][::2] == (
        "/gone?n=1&sig=hunter3",
        f"Basic {base64.b64encode(b'ana:hunter2').decode()}",
    )
    line = r'{"prompt": "Is db://a:b@c right?", "url": "https:\/\/x\/a.png?n=1\u0026token=hunter4"}'
    (row,) = rows_of(write(tmp_path / "escaped.jsonl", line), id_column=["url"])
    assert "hunter" not in row.source + row.id and "db://a:b@c" in row.source
