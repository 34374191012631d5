"""The page as one file: its markup, styles and scripts, and the data that they show."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Template
from typing import Any

_PAGE = Path(__file__).parent / "page"
_STYLES = ("base", "scores", "grid", "viewer", "narrow")
# Browsers load no modules from disk, so these share one scope, in this order.
_SCRIPTS = (
    *("dom", "format", "data", "view", "selection", "heading", "summary", "scales", "chart"),
    *("tiles", "grid", "stage", "details", "viewer", "controls", "main"),
)


def encode_page(data: Mapping[str, Any]) -> bytes:
    style = _joined(f"{name}.css" for name in _STYLES)
    script = '"use strict";\n' + _joined(f"{name}.js" for name in _SCRIPTS)
    # Should a user's text ever be taken for markup, it could still run nothing and reach no other host.
    policy = (
        f"default-src 'none'; img-src 'self' file: data:; style-src {_allow(style)}; "
        f"script-src {_allow(script)}; base-uri 'none'; form-action 'none'"
    )
    before, after = (
        Template(half).substitute(policy=policy, style=style, script=script).encode()
        for half in _joined(["index.html"]).split("$data")
    )
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return b"".join([before, text.encode(errors="backslashreplace").replace(b"<", b"\\u003c"), after])


def _joined(names: Iterable[str]) -> str:
    return "\n".join((_PAGE / name).read_text(encoding="utf-8") for name in names)


def _allow(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
