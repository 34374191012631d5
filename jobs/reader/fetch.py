"""Downloads a picture, within one deadline for all its tries."""

import base64
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from jobs.reader.limits import MAX_IMAGE_BYTES
from prompt_utils.errors import RowError
from prompt_utils.redaction import redact_urls

DEADLINE_S = 120.0
SILENCE_S = 30.0
TRIES = 4
FIRST_WAIT_S = 0.5
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)


def download(url: str) -> bytes:
    """A socket's timeout starts again with each byte, so the deadline is kept from another thread."""
    deadline, result = time.monotonic() + DEADLINE_S, Future[bytes]()

    def work() -> None:
        try:
            result.set_result(_get_with_retries(url, deadline))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(DEADLINE_S)
    except RowError:
        raise
    except Exception as error:
        reason = str(error) or f"it took over {DEADLINE_S:g} seconds"
        raise RowError(redact_urls(f"image not fetched: {url} ({reason})")) from None


def _get_with_retries(url: str, deadline: float) -> bytes:
    for tried in range(TRIES - 1):
        wait = FIRST_WAIT_S * 2**tried
        try:
            return _get(url, deadline)
        except HTTPError as error:
            wait = max(wait, _seconds(error.headers.get("Retry-After", "")))
            if error.code not in _PASSING_FAULTS or time.monotonic() + wait > deadline:
                raise
        except ConnectionResetError:
            pass
        time.sleep(wait)
    return _get(url, deadline)


def _get(url: str, deadline: float) -> bytes:
    from urllib.request import Request, urlopen

    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if user:
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(unquote(user).encode()).decode()}"
        )
    data = bytearray()
    with urlopen(request, timeout=SILENCE_S) as response:
        while piece := response.read1(1 << 16):
            data += piece
            if len(data) > MAX_IMAGE_BYTES:
                raise RowError(f"image too large: {redact_urls(url)} has over {MAX_IMAGE_BYTES:,} bytes")
            if time.monotonic() > deadline:
                raise TimeoutError
        if getattr(response, "length", None):
            raise ConnectionResetError("the answer was cut short")
    return bytes(data)


def _seconds(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    with suppress(ValueError):
        return int(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
