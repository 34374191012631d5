"""Write a conversation out for any chat model, through the model's own template."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from prompt_utils.chat_template import ChatTemplate, Message, parts_of
from prompt_utils.control_tokens import ControlTokens
from prompt_utils.errors import RowError
from prompt_utils.reasoning import Channels, Tags, find_markup


def count_images(messages: Sequence[Message]) -> int:
    return sum(part["type"] == "image" for message in messages for part in parts_of(message))


class ChatFormat:
    """`tokenizer` and, for a vision model, `processor` are transformers' own objects."""

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.image_token = str(getattr(processor, "image_token", None) or "")
        self._is_hunyuan_ocr = type(processor).__name__ == "HunYuanVLProcessor"
        owner = processor if getattr(processor, "chat_template", None) else tokenizer
        self._template = template = (
            ChatTemplate(owner, processor is not None, self.image_token) if owner.chat_template else None
        )
        source = template.source if template else ""
        self.controls = ControlTokens(tokenizer, source, filter(None, [self.image_token]))
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        self.markup = find_markup(template.example() if template else None, source, added)
        self._open_endings: tuple[str, ...] = ()  # How those prompts end that leave a thought open.
        self._end_of_thought = f"\n{self.markup.closing}\n\n"
        self.thinks = False  # Whether the template makes the model think, or can be asked to.
        if template and self.markup.known:
            self._learn_thinking(template)

    def render(self, messages: Sequence[Message], today: date, thinking: bool | None = None) -> str:
        """The prompt for the next assistant turn. `thinking=None` leaves the template's default."""
        has_images = count_images(messages) > 0
        if has_images and self.processor is None:
            raise RowError("image given to a text model: choose a vision-language model as ar.model")
        messages = [self._guard(message, has_images) for message in messages]
        text = (
            self._apply(self._template, messages, today, thinking)
            if self._template
            else self._transcribe(messages)
        )
        # Where the template has no switch for thinking, the prompt goes on to where the answer begins.
        if thinking is False and self._opens_thought(text):
            text += self._end_of_thought
        elif thinking is False and self.thinks and isinstance(self.markup, Channels):
            text += self.markup.empty_thought
        return self._wrap_images(text) if self._is_hunyuan_ocr else text

    def whole_reply(self, prompt: str, reply: str) -> str:
        """With the tag that opens its thought, if that was the end of the prompt."""
        opening = self.markup.opening
        return (
            opening + reply
            if self._opens_thought(prompt) and not reply.lstrip().startswith(opening)
            else reply
        )

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered prompt, with each image still one placeholder."""
        return self.controls.encode(text, self.adds_special_tokens(text))

    def adds_special_tokens(self, text: str) -> bool:
        """Whether `apply_chat_template` would let the tokenizer add its own, such as BOS."""
        bos = self.tokenizer.bos_token
        if self._is_hunyuan_ocr or (self._template and self.processor is None):
            return False
        return not (bos and text.startswith(bos))

    def _learn_thinking(self, template: ChatTemplate) -> None:
        opening, closing = self.markup.opening, self.markup.closing
        for thinking in None, True, False:
            _, found, after = template.generation_prompt(thinking).rpartition(opening)
            if found and closing not in after:
                self._open_endings += (opening + after,)
        prompt, answered = template.generation_prompt(False), template.before_answer()
        if answered.startswith(prompt) and closing in answered.removeprefix(prompt):
            self._end_of_thought = answered.removeprefix(prompt)
        # A template that only strips or writes the thoughts of earlier turns does not make a thinker.
        self.thinks = (
            template.has_switch
            or bool(self._open_endings)
            or opening in template.preamble()
            or "reasoning_effort" in template.source
            or (isinstance(self.markup, Channels) and self.markup.signs[0] in template.source)
        )

    def _opens_thought(self, prompt: str) -> bool:
        return prompt.endswith(self._open_endings)

    def _guard(self, message: Message, has_images: bool) -> Message:
        text = "".join(part.get("text", "") for part in parts_of(message))
        # Templates expect to find the thoughts of earlier assistant turns between their tags.
        has_tags = message["role"] == "assistant" and isinstance(self.markup, Tags)
        allowed = (self.markup.opening, self.markup.closing) if has_tags else ()
        if not has_images:
            return {**message, "content": self.controls.hide(text, allowed)}
        plain = re.sub("|".join(map(re.escape, allowed)), "", text)
        self.controls.refuse(plain, "beside an image, where the model's processor reads the prompt")
        return message

    def _apply(
        self, template: ChatTemplate, messages: list[Message], today: date, thinking: bool | None
    ) -> str:
        roles = tuple(message["role"] for message in messages)
        if (dropped := template.dropped_turn(roles)) is not None and messages[dropped]["content"]:
            raise RowError(
                f"the chat template would drop a turn: turn {dropped + 1}, whose role is {roles[dropped]}"
            )
        if self._is_hunyuan_ocr and roles[0] != "system":
            messages = [{"role": "system", "content": ""}, *messages]  # As Tencent's clients always do.
        return template.apply(messages, thinking, today)

    def _transcribe(self, messages: list[Message]) -> str:
        """A base model continues a lone prompt as it stands, and a conversation as a transcript."""
        turns = [
            (message["role"], "".join(part.get("text", self.image_token) for part in parts_of(message)))
            for message in messages
        ]
        if [role for role, _ in turns] in (["user"], ["system", "user"]):
            text = "\n\n".join(content for _, content in turns)
        else:
            text = "".join(f"{role.capitalize()}: {content}\n\n" for role, content in turns) + "Assistant:"
        return f"{self.tokenizer.bos_token or ''}{text}<｜hy_User｜>" if self._is_hunyuan_ocr else text

    def _wrap_images(self, text: str) -> str:
        """HunyuanOCR's processor wants each placeholder between its start and end tokens."""
        triple = self.processor.image_start_token + self.image_token + self.processor.image_end_token
        return text.replace(triple, self.image_token).replace(self.image_token, triple)
