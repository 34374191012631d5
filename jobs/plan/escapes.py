"""JSON's escapes in a value. Hydra has its own rules for backslashes, so ours pass it percent-encoded."""

import json
import re
from typing import Any
from urllib.parse import quote, unquote

# Without \b and \f, which would spoil \boxed and \frac. A surrogate counts only in a pair.
_ESCAPE = re.compile(r"\\[nrt\\]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4})")


def hide(text: str) -> str:
    return _ESCAPE.sub(lambda escape: quote(escape[0]), text.replace("%", "%25"))


reveal = unquote


def decode(hidden: Any) -> Any:
    """The value that was meant, from what Hydra parsed."""
    if isinstance(hidden, list):
        return [decode(item) for item in hidden]
    if isinstance(hidden, str):
        return _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), reveal(hidden))
    return hidden
