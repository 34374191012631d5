"""One sample's requests to the server, and the reading of its answers."""

import asyncio
import base64
import io
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from pipelines.contract import Request, Result
from pipelines.engines.chat.talk import Talk, dialogue_for
from pipelines.engines.openai.bodies import (
    Body,
    ServerFormat,
    chat_body,
    image_body,
    probe_body,
    thinking_fields,
)
from pipelines.engines.openai.server import Post, Server
from pipelines.settings import Task
from prompt_utils.dialogue import Dialogue, Said
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.tool_calls import EXAMPLE_TOOL

_CHAT = "/chat/completions"
_MARKUP = ServerFormat.markup
_PROBE_TOKENS = (16, 256, 2048)
_NEVER_IN_A_THOUGHT = {"continue_final_message", "response_format"}


class TextStage:
    def __init__(self, server: Server, task: Task) -> None:
        assert task.ar is not None
        self._server, self._task, self._ar = server, task, task.ar
        self._dialogue: Dialogue | None = None
        self._shows_tools = False
        self._samples: dict[str, asyncio.Task[Said]] = {}
        self._probing = asyncio.Lock()

    async def run(self, request: Request) -> Result:
        talk, said = Talk(await self._prepare(request), request), None
        choice: Any = {}
        urls = [await asyncio.to_thread(_data_url, image) for image in request.images]
        while turn := talk.next_turn(said):
            body = chat_body(self._ar, talk, urls)
            if body.keys() & {"max_completion_tokens", "stop"} and not body.keys() & _NEVER_IN_A_THOUGHT:
                # Reading the reply may need it. Asked for only then, it would have an idle server to itself.
                self._sample(lengths=_PROBE_TOKENS[1:])
            choice, usage = await self._complete(body)
            said = await self._read(choice, body)
            if turn.stop and not turn.stop_tag and _ended_in_thought(said):
                # A server looks for stop strings in the thought too, and they are meant for the answer.
                choice, usage = await self._complete({name: body[name] for name in body.keys() - {"stop"}})
                said = _cut_answer(await self._read(choice, body), turn.stop)
            if usage:
                talk.count(usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0)
            if body.get("logprobs"):
                talk.add_logprobs(_token_logprobs(choice, said))
        if (reason := choice.get("finish_reason")) not in (None, "stop", "length", "tool_calls"):
            talk.result.finish_reason = reason
        if refusal := choice.get("message", {}).get("refusal"):
            talk.result.warnings = [*talk.result.warnings, f"the model refused: {refusal}"]
        return talk.result

    async def _complete(self, body: Body) -> tuple[Any, Any]:
        answer = await self._server.post(Post(_CHAT, body), lambda: Post(_CHAT, probe_body(self._ar)))
        choice = (answer.get("choices") or [{}])[0]
        if not isinstance(choice.get("message"), dict) or choice.get("finish_reason") in ("abort", "error"):
            raise RowError(
                f"the server gave up on the row: {choice.get('finish_reason') or 'it sent no message'}"
            )
        return choice, answer.get("usage")

    async def _prepare(self, request: Request) -> Dialogue:
        """Find out, once, what only the server's chat template knows."""
        async with self._probing:
            if self._dialogue is None:
                thinks = "think" in self._task.preset.sections and _has_thought(await self._sample())
                self._dialogue = dialogue_for(self._task, ServerFormat(thinks))
            if "tools" in request.chat_fields and not self._shows_tools:
                await self._require_tools()
                self._shows_tools = True
            return self._dialogue

    async def _read(self, choice: Mapping[str, Any], body: Body) -> Said:
        """If the template opens the thought, a reply that ends inside it has no tag. It is given one."""
        said = _said(choice)
        may_be_unfinished = (said.cut or "stop" in body) and not (_has_thought(said) or said.tool_calls)
        if (
            may_be_unfinished
            and not body.keys() & _NEVER_IN_A_THOUGHT
            and _lacks_opening(await self._sample())
            and _lacks_opening(await self._sample(body))
        ):
            return replace(said, text=_MARKUP.opening + said.text)
        return said

    def _sample(self, like: Body | None = None, lengths: Sequence[int] = _PROBE_TOKENS) -> Awaitable[Said]:
        """A reply that is long enough to show a thought's tag, with thinking on or as that request has it.

        It is asked for once, and at once, whether or not anyone waits for it.
        """
        fields = thinking_fields(like)
        if (key := repr(fields)) not in self._samples:
            self._samples[key] = task = asyncio.create_task(self._ask_for_sample(fields, lengths))
            task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Only waiters care.
        return self._samples[key]

    async def _ask_for_sample(self, fields: Body, lengths: Sequence[int]) -> Said:
        said = None
        with suppress(RowError):  # The server's context may be shorter.
            for tokens in lengths:
                said = _said((await self._complete(probe_body(self._ar, tokens, **fields)))[0])
                if not said.cut or _has_thought(said):
                    break
        return said or _said((await self._probe(probe_body(self._ar, _PROBE_TOKENS[0], **fields)))[0])

    async def _require_tools(self) -> None:
        """If the server's template has no place for tools, they do not make the prompt longer."""
        _, plain = await self._probe(probe_body(self._ar))
        try:
            _, offered = await self._complete(probe_body(self._ar, tools=[EXAMPLE_TOOL]))
        except RowError:
            return  # Then each row's own request shows whether the server takes its tools.
        if plain and offered and 0 < (plain.get("prompt_tokens") or 0) == offered.get("prompt_tokens"):
            raise SettingsError(
                "A row has tools, which the server does not show to this model. Choose one that uses tools."
            )

    async def _probe(self, body: Body) -> tuple[Any, Any]:
        try:
            return await self._complete(body)
        except RowError as error:
            raise SettingsError(f"ar.base_url={self._ar.base_url} fails a plain question: {error}") from None


def _said(choice: Mapping[str, Any]) -> Said:
    message = choice["message"]
    return Said(
        message.get("content") or "",
        cut=choice.get("finish_reason") == "length",
        thought=message.get("reasoning") or message.get("reasoning_content") or None,  # vLLM's, SGLang's.
        tool_calls=message.get("tool_calls") or (),
    )


def _has_thought(said: Said) -> bool:
    return said.thought is not None or _MARKUP.split(said.text).thought is not None


def _lacks_opening(said: Said) -> bool:
    return said.thought is None and _has_thought(said) and not said.text.lstrip().startswith(_MARKUP.opening)


def _ended_in_thought(said: Said) -> bool:
    if said.cut or said.tool_calls:
        return False
    return _has_thought(said) and not _MARKUP.split(said.text).answer.strip()


def _cut_answer(said: Said, stops: tuple[str, ...]) -> Said:
    start = len(said.text) - len(said.text[_MARKUP.split(said.text).answer_at :].lstrip())
    ends = [at for stop in stops if (at := said.text.find(stop, start)) >= 0]
    return replace(said, text=said.text[: min(ends)], cut=False) if ends else said


def _token_logprobs(choice: Mapping[str, Any], said: Said) -> list[dict[str, Any]]:
    def entry(found: Mapping[str, Any]) -> dict[str, Any]:
        return {"token": found["token"], "id": None, "logprob": found["logprob"]}

    tokens = (choice.get("logprobs") or {}).get("content") or ()
    if said.text and not tokens:
        raise SettingsError("This server sends no log-probabilities. Unset ar.logprobs, or a row's logprobs.")
    return [entry(token) | {"top": list(map(entry, token.get("top_logprobs") or ()))} for token in tokens]


class ImageStage:
    def __init__(self, server: Server, task: Task) -> None:
        assert task.dit is not None
        self._server, self._dit = server, task.dit

    async def run(self, request: Request) -> Result:
        post = await asyncio.to_thread(self._post, request) if request.images else self._post(request)
        answer = await self._server.post(post, partial(self._probe, edits=bool(request.images)))
        image = await asyncio.to_thread(_decode, answer)
        got = f"{image.width}x{image.height}"
        asked = post.body.get("size", got)
        return Result(
            request.key, image=image, warnings=[f"other size: {got}, not {asked}"] if got != asked else []
        )

    def _post(self, request: Request) -> Post:
        body = image_body(self._dit, request)
        if not request.images:
            return Post("/images/generations", body)
        field = "image" if len(request.images) == 1 else "image[]"
        files = [(field, (f"{at}.png", _png(image), "image/png")) for at, image in enumerate(request.images)]
        return Post("/images/edits", body, files)

    def _probe(self, edits: bool) -> Post:
        images = [Image.new("RGB", (512, 512), "white")] if edits else []
        return self._post(Request((0, 0), 0, "a red square", images))


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.copy().save(file, "PNG", compress_level=1)  # Saving writes to the object, which samples share.
    return file.getvalue()


def _data_url(image: Image.Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(_png(image)).decode()}"


def _decode(answer: Mapping[str, Any]) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"])))
        image.load()
    except (LookupError, TypeError, ValueError, OSError) as error:
        raise RowError(f"no image: the server sent none in b64_json: {error!r}") from None
    return image
