"""From a path or a URL, as a user writes it, to its store."""

import os
import re
from importlib.util import find_spec

from jobs.store.base import Store
from jobs.store.disk import DiskStore
from prompt_utils.errors import SettingsError
from prompt_utils.redaction import redact

SCHEMES = ("s3", "gs", "az")
# One slash is enough, since pathlib turns s3://bucket into s3:/bucket.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)

Location = str | os.PathLike[str] | Store


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def open_store(location: Location) -> Store:
    """Nothing is read or written yet. A relative path starts at the working directory."""
    if isinstance(location, Store):
        return location
    name = os.fspath(location)
    if (url := _URL.match(name)) is None:
        return DiskStore(os.path.abspath(os.path.expanduser(name)))
    scheme, parts = url[1].lower(), [part for part in url[2].split("/") if part]
    if scheme not in SCHEMES or not parts:
        known = ", ".join(f"{known}://BUCKET/FOLDER" for known in SCHEMES)
        raise SettingsError(f"{redact(name)} is not a place that genbatch knows. Use a path, {known}.")
    if "@" in parts[0] or redact(name) != name:
        raise SettingsError(f"{redact(name)} holds a credential. Put it in the environment instead.")
    if find_spec("obstore") is None:
        raise SettingsError(f"{name} needs obstore. In genbatch's checkout, run: pip install '.[cloud]'")
    from jobs.store.bucket import BucketStore

    return BucketStore(f"{scheme}://{'/'.join(parts)}")


def resolved(location: Location) -> Store:
    """With no link in its path, so that two names of one folder are equal."""
    store = open_store(location)
    return DiskStore(str(store.local_path.resolve())) if store.local_path else store
