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
_URL = re.compile(r"\b[a-z][a-z0-9+.-]{1,15}://[^\s\"'\\]+", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/?#@]+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&])([\w.-]+)=([^&#]+)")
_SIGNATURE = re.compile(r"(x-(amz|goog)-)?signature|sig", re.IGNORECASE)
# These change each time that a URL is signed. In any other URL they may say what is asked for.
_SIGNING = re.compile(r"x-(amz|goog)-.*|key-pair-id|policy|expires|s[et]|sk\w+", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"((?<![\w.?&-])(?:{_SECRET})=\\?[\"']?)[^\s,&\"'\\\]}}]+", re.IGNORECASE)


def redact_urls(text: str) -> str:
    """For a user's data, where `password=` may be part of a prompt."""
    return _URL.sub(lambda url: _redact_url(url[0]), text) if "://" in text else text


def _redact_url(url: str) -> str:
    is_signed = any(_SIGNATURE.fullmatch(name) for name, _ in _PARAMETER.findall(url))

    def hide(parameter: re.Match[str]) -> str:
        name, value = parameter.groups()
        is_api_key = name == "key" and value.startswith("AIza")  # Google's. Others name a file this way.
        is_signing = is_signed and (_SIGNATURE.fullmatch(name) or _SIGNING.fullmatch(name))
        return f"{name}={HIDDEN}" if is_secret(name) or is_api_key or is_signing else parameter[0]

    return _PARAMETER.sub(hide, _USER.sub(HIDDEN, url, count=1))


def redact(text: str) -> str:
    """For a command line or a message."""
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", redact_urls(text))


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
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


def secrets_in(value: Any, shortest: int = _SHORTEST_SECRET, is_hidden: bool = False) -> list[str]:
    """The values of secret keys and the passwords of URLs, to take out of a message that quotes one bare."""
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [s for key, item in pairs for s in secrets_in(item, shortest, is_hidden or is_secret(key))]
    if is_hidden and isinstance(value, str | int) and not isinstance(value, bool):
        found = [str(value), *str(value).split()[1:]]  # As in `Bearer TOKEN`.
    else:
        found = [user.rpartition(":")[2] for user in _USER.findall(value)] if isinstance(value, str) else []
    return [secret for secret in found if len(secret) >= shortest]
