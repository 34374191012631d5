"""Keeping tokens and passwords out of all that is stored, shown or fingerprinted."""

import re
from collections.abc import Iterable
from typing import Any

HIDDEN = "REDACTED"
_SHORTEST_SECRET = 6  # Taking a shorter one out of a message would garble other words.

# A bare `_token` ending is not enough: `eos_token` and `pad_token` change results.
_SECRET = (
    r"(?:[\w.-]*[_.-])?(?:(?:hf|hub|api|auth|access|session|security|bearer|refresh|github)[_-]?token"
    r"|(?:api|access|secret|private|account)[_-]?key(?:[_-]?id)?"
    r"|secret|password|passwd|credentials?|authorization)"
    r"|(?:[\w.-]*\.)?token"
)
_SECRET_NAME = re.compile(_SECRET, re.IGNORECASE)
_PATTERNS = [
    # The user and password of a URL.
    r"(\b[a-z][a-z0-9+.-]{1,15}://)[^\s/@\"']+(?=@)",
    # A signed URL's parameters, which change each time that it is signed.
    rf"([?&](?:{_SECRET}|\w*token|key|sig|signature|key-pair-id|policy|expires|se|st|x-(?:amz|goog)-[\w-]+)=)"
    r"[^\s&#\"'\\]+",
    # An assignment on a command line, in a shell or in a mapping.
    rf"((?<![\w.?&-])(?:{_SECRET})(?:=|[\"']?: ?(?=[^\s,}}]*[,}}]))\\?[\"']?(?:bearer )?)[^\s,&\"'\\\]}}]+",
]
_IN_URLS, _ANYWHERE = ([re.compile(p, re.IGNORECASE) for p in some] for some in (_PATTERNS[:2], _PATTERNS))


def redact_urls(text: str) -> str:
    """For a user's data, where `password=` may be part of a prompt."""
    return _hide(text, _IN_URLS) if "://" in text else text


def redact(text: str) -> str:
    """For a command line or a message."""
    return _hide(text, _ANYWHERE)


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _hide(text: str, patterns: list[re.Pattern[str]]) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def is_secret(name: object) -> bool:
    return _SECRET_NAME.fullmatch(str(name)) is not None


def without_secrets(value: Any) -> Any:
    """A setting's value. Secret keys are left out, so that one may also be added or removed."""
    if isinstance(value, dict):
        return {k: without_secrets(v) for k, v in value.items() if not is_secret(k)}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return redact_urls(value) if isinstance(value, str) else value


def secrets_in(value: Any, is_hidden: bool = False) -> list[str]:
    """The values of secret keys, to take out of a library's message that quotes one bare."""
    if isinstance(value, dict):
        pairs = ((item, is_hidden or is_secret(key)) for key, item in value.items())
        return [secret for pair in pairs for secret in secrets_in(*pair)]
    return [value] if is_hidden and isinstance(value, str) and len(value) >= _SHORTEST_SECRET else []
