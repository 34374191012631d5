"""A hub on loopback with one dataset, `owner/set`. It serves files by range, after a redirect."""

import hashlib
import json
import posixpath
import re
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.running.hub import Handler, Hub


class DatasetHub(Hub):
    def __init__(self):
        ThreadingHTTPServer.__init__(self, ("127.0.0.1", 0), DatasetHandler)
        self.commits, self.requests, self.sent = {}, [], {}


class DatasetHandler(Handler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(self.path)
        match unquote(url.path).split("/")[1:]:
            case ["api", "datasets", "owner", "set", "tree", revision, *parts]:
                is_deep = parse_qs(url.query.lower()).get("recursive") == ["true"]
                self.send_tree(self.commit(revision), "/".join(parts), is_deep)
            case ["api", "datasets", "owner", "set", *rest]:
                self.send_json({"id": "owner/set", "sha": self.commit(rest[-1] if rest else "main")})
            case ["datasets", "owner", "set", "resolve", revision, *parts]:
                self.redirect(self.commit(revision), "/".join(parts))
            case ["cdn", commit, *parts]:
                self.send_range("/".join(parts), self.server.commits[commit]["/".join(parts)])
            case _:
                self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        *_, revision = urlsplit(self.path).path.split("/")
        wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.send_json([entry for entry in self.entries(self.commit(revision)) if entry["path"] in wanted])

    def entries(self, commit):
        files = self.server.commits[commit]
        folders = {name.rsplit("/", up)[0] for name in files for up in range(1, name.count("/") + 1)}
        return [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in sorted(files.items())
        ]

    def send_tree(self, commit, folder, is_deep):
        below = [
            entry for entry in self.entries(commit) if entry["path"].startswith(f"{folder}/".lstrip("/"))
        ]
        if not below:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.send_json([entry for entry in below if is_deep or posixpath.dirname(entry["path"]) == folder])

    def send_json(self, value):
        self.answer(200, json.dumps(value).encode())

    def redirect(self, commit, name):
        if (data := self.server.commits[commit].get(name)) is None:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        place = f"http://127.0.0.1:{self.server.server_port}/cdn/{commit}/{quote(name)}"
        linked = {"X-Linked-Etag": hashlib.sha256(data).hexdigest(), "X-Linked-Size": len(data)}
        self.answer(302, b"", {"Location": place, "X-Repo-Commit": commit, **linked})

    def send_range(self, name, data):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        part = data[int(span[1]) : int(span[2]) + 1] if span else data
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(part)
        self.answer(206 if span else 200, part, {"ETag": hashlib.sha256(data).hexdigest()})

    def answer(self, status, body, headers=()):
        super().answer(status, body, headers)
        if self.command == "POST":
            self.wfile.write(body)
