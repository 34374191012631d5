"""A dataset repository on the Hugging Face Hub, at one commit, read by range."""

import io
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NoReturn
from urllib.parse import unquote

import huggingface_hub as hub
from fsspec.spec import AbstractBufferedFile
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from jobs.store.base import Stat, Store
from jobs.store.disk import DiskStore
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact

COMMIT = re.compile("[0-9a-f]{40}")
_LOCATION = re.compile(
    r"hf://datasets/([^/@]+(?:/[^/@]+)?)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*?))?/*", re.DOTALL
)
_READ_AHEAD_BYTES = 64 << 10
_TIMEOUT_S = 30


def parse_location(location: str) -> tuple[str, str | None, str]:
    """The repository's id, the revision and the path inside."""
    if (match := _LOCATION.fullmatch(location)) is None:
        raise SettingsError(f"{location} is not of the form hf://datasets/OWNER/NAME/PATH.")
    return match[1], match[2] and unquote(match[2]), match[3] or ""


def resolve_commit(repo: str, revision: str | None) -> str:
    """From the local cache when the hub is out of reach. A commit stands for itself."""
    if revision and COMMIT.fullmatch(revision):
        return revision
    # A download teaches the cache what the name means, even if the file does not exist.
    try:
        return Path(
            hub.hf_hub_download(repo, "README.md", repo_type="dataset", revision=revision)
        ).parent.name
    except errors.EntryNotFoundError as error:
        if known := _cached_commit(repo, revision):
            return known
        raise SettingsError(f"The hub cannot be reached, and {repo} is not in its cache.") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        reason = " ".join(str(error).split())
        raise SettingsError(f"{repo} is not a file, a folder or a readable hub dataset.\n{reason}") from error


def cache_folder(repo: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")


def _cached_commit(repo: str, revision: str | None) -> str | None:
    with suppress(OSError):
        return (cache_folder(repo) / "refs" / (revision or "main")).read_text().strip()
    return None


def pin_location(location: str, revision: str | None) -> "HubStore":
    """`revision` beats one in the location, which is how a run holds its input to a commit."""
    repo, named, path = parse_location(location)
    return HubStore(f"hf://datasets/{repo}@{resolve_commit(repo, revision or named)}/{path}".rstrip("/"))


@cache
def open_hub_folder(location: str) -> "HubStore":
    return pin_location(location, None)


class HubStore(Store):
    """Files that are in the hub's local cache are read from there, and the hub is not asked."""

    @property
    def commit(self) -> str:
        return str(parse_location(self.location)[1])

    @property
    def repository(self) -> str:
        return f"hf://datasets/{parse_location(self.location)[0]}@{self.commit}"

    def stat(self, key: str) -> Stat | None:
        repo, commit, path = self._name(key)
        cached = _cached(repo, commit, path)
        size = os.path.getsize(cached) if cached else list_files(repo, commit).get(path)
        return None if size is None else Stat(size, 0, commit, commit)

    def open(self, key: str) -> tuple[BinaryIO, Stat]:
        if (stat := self.stat(key)) is None:
            raise FileNotFoundError(f"{self / key} does not exist.")
        if cached := _cached(*self._name(key)):
            return open(cached, "rb"), stat
        file = _RangeFile(None, _url(*self._name(key)), size=stat.size, cache_type="none")
        return io.BufferedReader(file, _READ_AHEAD_BYTES), stat

    def stats(self, folder: str = "") -> dict[str, Stat]:
        repo, commit, path = self._name(folder)
        below = ((posixpath.split(name), size) for name, size in list_files(repo, commit).items())
        return {name: Stat(size, 0, commit, commit) for (parent, name), size in below if parent == path}

    def walk(self) -> Iterator[str]:
        repo, commit, path = self._name("")
        prefix = f"{path}/".lstrip("/")
        keys = (name.removeprefix(prefix) for name in list_files(repo, commit) if name.startswith(prefix))
        return (key for key in keys if "/." not in f"/{key}")

    def _name(self, key: str) -> tuple[str, str, str]:
        repo, commit, path = parse_location(self.location)
        return repo, str(commit), posixpath.join(path, key).strip("/")

    def _not_for_inputs(self, *_: Any, **__: Any) -> NoReturn:
        raise io.UnsupportedOperation(f"{self} can only be read as an input.")

    get = names = create = replace = put = delete = delete_tree = _not_for_inputs


@cache
def list_files(repo: str, commit: str) -> dict[str, int]:
    """Each file's size. A commit never changes, so the hub is asked once, and the answer is kept."""

    def ask() -> dict[str, int]:
        with _asking(repo):
            tree = hub.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
            return {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}

    return remembered(note_path(repo, commit, "files.json"), ask)


def note_path(repo: str, commit: str, name: str) -> Path:
    return Path(hub.constants.HF_ASSETS_CACHE, "genbatch", repo.replace("/", "--"), commit, name)


def remembered(path: Path, find: Callable[[], Any]) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = find()
    with suppress(OSError):  # A cache that cannot be written only costs the next job a request.
        path.parent.mkdir(parents=True, exist_ok=True)
        DiskStore(str(path.parent)).put(path.name, json.dumps(value).encode())
    return value


def _cached(repo: str, commit: str, path: str) -> str | None:
    found = hub.try_to_load_from_cache(repo, path, revision=commit, repo_type="dataset")
    return found if isinstance(found, str) else None


def _url(repo: str, commit: str, path: str) -> str:
    return hub.hf_hub_url(repo, path, repo_type="dataset", revision=commit)


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors share no base class with ours.
        raise OSError(f"{what}: {redact(' '.join(str(error).split()))}") from error


class _RangeFile(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        with _asking(self.path):
            response = http_backoff("GET", self.path, headers=headers, timeout=_TIMEOUT_S)
            hf_raise_for_status(response)
        # A mirror may ignore the range, and send it all.
        return response.content if response.status_code == 206 else response.content[start:end]
