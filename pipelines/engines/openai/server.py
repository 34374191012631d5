"""Requests to one server: which faults are tried again, which fail a row, and which stop the job."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time
from typing import Any, NamedTuple

import openai

from pipelines.contract import EngineUnavailable
from pipelines.engines.openai.bodies import CLIENT_OPTIONS, Body
from pipelines.engines.openai.limiter import Limiter
from pipelines.settings import StageSettings
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.redaction import scrub, secrets_in

_BAD_ROW = (400, 413, 422)
_OVERLOADED = (408, 429, 503, 504)  # 408 also stands for our own time-out.
_NEVER_THE_ROW = (429, 503)  # The server says that it is busy. Any other fault may come from the row.
_STRIKES = 5  # A row fails after so many such faults, with an answer to another request before each.
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 15.0
_CONNECT_SECONDS = 30.0


class Post(NamedTuple):
    path: str
    body: Body
    files: Sequence[tuple[str, tuple[str, bytes, str]]] = ()


class _Fault(Exception):
    """One that may pass. `status` is None where there was no answer."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class Server:
    """Use it on one event loop."""

    def __init__(self, name: str, stage: StageSettings, limiter: Limiter) -> None:
        self._name, self._stage, self._limiter = name, stage, limiter
        self._where = f"{name}.base_url={stage.base_url}"
        seconds = CLIENT_OPTIONS | stage.options
        self._timeout, self._retry_seconds = seconds["timeout"], seconds["retry_seconds"]
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=stage.base_url,
            api_key=self._key or "EMPTY",  # The client wants one, even for a server that does not.
            max_retries=0,
            timeout=openai.Timeout(self._timeout, connect=_CONNECT_SECONDS),
            # A redirect would take the prompts to an address that the user has not named.
            http_client=openai.DefaultAioHttpClient(follow_redirects=False),
        )
        self._answers = 0
        self._failing_since: float | None = None
        self._is_model_checked = False
        self._checking, self._probing = asyncio.Lock(), asyncio.Lock()

    async def close(self) -> None:
        await self._client.close()

    async def model(self) -> str:
        """What the server runs under the stage's name. vLLM and SGLang give the checkpoint as `root`."""
        try:
            listing = await self._call(self._client.get("/models", cast_to=object, options=self._briefly))
            cards = {card["id"]: card for card in listing["data"]}
        except (RowError, KeyError, TypeError):
            raise SettingsError(
                f"{self._where} gives no list of models. Such addresses mostly end in /v1."
            ) from None
        if (card := cards.get(self._stage.model)) is None:
            raise SettingsError(
                f"{self._where} does not serve {self._name}.model={self._stage.model}. "
                f"Choose from: {', '.join(list(cards)[:20])}."
            )
        return str(card.get("root") or card["id"])

    async def post(self, post: Post, probe: Callable[[], Post] | None = None) -> Any:
        """`probe` makes a harmless request, whose answer shows that a fault was this one's own."""
        wait, strikes, answers = _FIRST_WAIT, 0, -1
        while True:
            try:
                return await self._attempt(post)
            except _Fault as fault:
                if probe and fault.status not in _NEVER_THE_ROW:
                    strikes += self._answers > answers
                    answers = self._answers
                    if strikes >= _STRIKES:
                        raise RowError(f"the server failed on the row: {fault}") from None
                    await self._probe(probe(), answers)
                self._require_hope(fault)
            await asyncio.sleep(wait * random.uniform(0.5, 1))
            wait = min(2 * wait, _LONGEST_WAIT, self._retry_seconds / 4)

    async def _attempt(self, post: Post) -> Any:
        async with self._limiter.slot():
            try:
                await self._check_model()
                answer = await self._send(post, {})
            except _Fault as fault:
                self._failing_since = self._failing_since or monotonic()
                if fault.status in _OVERLOADED or fault.retry_after:
                    self._limiter.note_overload(fault.retry_after)
                if fault.status != 429:
                    self._is_model_checked = False  # It may come back with another.
                raise
            self._limiter.note_answer()
            return answer

    async def _probe(self, post: Post, answers: int) -> None:
        if not self._probing.locked() and self._answers == answers:
            async with self._probing:
                with suppress(_Fault, RowError):
                    await self._send(post, self._briefly)

    async def _check_model(self) -> None:
        if self._is_model_checked:
            return
        async with self._checking:
            if not self._is_model_checked and self._stage.revision not in (
                None,
                served := await self.model(),
            ):
                raise SettingsError(
                    f"{self._where} serves {served} as {self._stage.model}, and this run is of "
                    f"{self._stage.revision}. Serve that model to resume, or choose another output.dir."
                )
            self._is_model_checked = True

    def _require_hope(self, fault: _Fault) -> None:
        failing = 0.0 if self._failing_since is None else monotonic() - self._failing_since
        if failing + fault.retry_after > self._retry_seconds:
            asked = f" It asks for a wait of {fault.retry_after:.0f} seconds." if fault.retry_after else ""
            raise EngineUnavailable(
                f"{self._where} has given no result for {failing:.0f} seconds: {fault}{asked}\n"
                f"The same command resumes. +{self._name}.options.retry_seconds sets how long to try."
            )

    @property
    def _briefly(self) -> Any:
        return {"timeout": min(self._timeout, self._retry_seconds)}

    async def _send(self, post: Post, options: Any) -> Any:
        if post.files:
            options = options | {"headers": {"Content-Type": "multipart/form-data"}}
        # The client's typed methods walk every request and reply, which costs more than sending them.
        answer = await self._call(
            self._client.post(
                post.path, cast_to=object, body=post.body, files=post.files or None, options=options
            )
        )
        if not isinstance(answer, dict) or answer.get("error"):
            raise _Fault(f"its answer is no result: {self._shown(answer)}", 500)
        self._answers, self._failing_since = self._answers + 1, None
        return answer

    async def _call(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except openai.APIStatusError as error:
            raise self._explain(error) from None
        except openai.APIConnectionError as error:
            # On aiohttp, the client calls a refused or dropped connection a time-out. Its cause tells.
            cause = (error.__cause__ and error.__cause__.__cause__) or error.__cause__ or error
            if isinstance(cause, TimeoutError):
                raise _Fault("it timed out.", 408) from None
            raise _Fault(self._shown(cause)) from None
        except ValueError as error:
            raise _Fault(f"its answer is not JSON: {error}", 500) from None

    def _explain(self, error: openai.APIStatusError) -> Exception:
        status, body = error.status_code, error.body
        detail = (body.get("message") or body.get("detail") or body) if isinstance(body, dict) else body
        message = f"{status} {self._shown(detail or '')}".strip()
        if status in _BAD_ROW:
            return RowError(f"the server refuses the row: {message}")
        if status in _OVERLOADED or status >= 500:
            return _Fault(message, status, _retry_after(error.response.headers))
        if status in (401, 403):
            problem = "refuses the key in OPENAI_API_KEY" if self._key else "wants a key in OPENAI_API_KEY"
            return SettingsError(f"{self._where} {problem}: {message}")
        return SettingsError(
            f"{self._where} answers {error.request.url.path} with {message}\n"
            f"Check the address, which mostly ends in /v1, and {self._name}.model."
        )

    def _shown(self, detail: Any) -> str:
        """A server may quote the key, or a whole picture."""
        return " ".join(scrub(str(detail), secrets_in({"api_key": self._key})).split())[:500]


def _retry_after(headers: Mapping[str, str]) -> float:
    """In seconds. The header holds those, or a date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time())
    return 0.0


def served_model(name: str, stage: StageSettings) -> str:
    """Raises EngineUnavailable at once if there is no answer: the address is most likely mistyped."""

    async def ask() -> str:
        server = Server(name, stage, Limiter(1, 1))
        try:
            return await server.model()
        except _Fault as fault:
            raise EngineUnavailable(f"{name}.base_url={stage.base_url} does not answer: {fault}") from None
        finally:
            await server.close()

    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
        return thread.submit(asyncio.run, ask()).result()
