"""A hub on loopback, with one repository, `owner/style`, which notes every call."""

import hashlib
import json
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.downloads = {}, []

    @cached_property
    def calls(self):
        return []

    def push(self, files):
        """Returns the new commit, which holds only these files."""
        commit = f"{len(self.commits) + 1:x}" * 40
        self.commits[commit] = files
        return commit

    def environment(self, home):
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Handler(BaseHTTPRequestHandler):
    def parse_request(self):
        self.server.calls.append(self.raw_requestline.decode().strip())
        return super().parse_request()

    def do_GET(self):
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case ["api", "models", "owner", "style", "tree", revision]:
                files = self.server.commits[self.commit(revision)]
                tree = [
                    {"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files
                ]
                self.answer(200, json.dumps(tree).encode())
            case ["api", "models", "owner", "style", *revision] if revision[:1] in ([], ["revision"]):
                commit = self.commit(revision[1] if revision else "main")
                siblings = [{"rfilename": name} for name in self.server.commits[commit]]
                self.answer(
                    200, json.dumps({"id": "owner/style", "sha": commit, "siblings": siblings}).encode()
                )
            case ["api", "models", "owner", "style", "tree", _, _]:  # Of a folder. None is listed.
                self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
            case ["owner", "style", "resolve", revision, *parts]:
                self.send_file(self.commit(revision), "/".join(parts))
            case _:
                self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def commit(self, revision):
        return max(self.server.commits) if revision == "main" else revision

    def send_file(self, commit, name):
        if (content := self.server.commits[commit].get(name)) is None:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(name)
        self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()})

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
