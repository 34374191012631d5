"""Write a conversation out for any chat model, through the model's own template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from prompt_utils.control_tokens import ControlTokens
from prompt_utils.errors import RowError
from prompt_utils.replies import Spelling

Message = Mapping[str, Any]

# How the templates of natively thinking models open and close a thought.
_THINK_TAGS = (
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
)


def parts_of(message: Message) -> list[Message]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def count_images(messages: Sequence[Message]) -> int:
    return sum(part["type"] == "image" for message in messages for part in parts_of(message))


class ChatFormat:
    """`tokenizer` and, for a vision model, `processor` are transformers' own objects."""

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self._owner = processor if getattr(processor, "chat_template", None) else tokenizer
        self._template = str(self._owner.chat_template or "")
        self.image_token = str(getattr(processor, "image_token", None) or "")
        self.controls = ControlTokens(tokenizer, self._template, filter(None, [self.image_token]))
        self._is_hunyuan_ocr = type(processor).__name__ == "HunYuanVLProcessor"
        self.think_tags = next((tags for tags in _THINK_TAGS if tags[0] in self._template), _THINK_TAGS[0])
        self.spelling = Spelling({**Spelling().tags, "think": self.think_tags})
        # A template that only strips the thoughts from earlier turns does not make a thinker.
        hello = [{"role": "user", "content": "Hello"}]
        self.thinks = self.think_tags[0] in self._template and (
            self.render(hello, thinking=True) != self.render(hello, thinking=False)
        )

    def render(self, messages: Sequence[Message], thinking: bool | None = None) -> str:
        """The prompt for the next assistant turn. `thinking=None` leaves the template's default."""
        has_images = count_images(messages) > 0
        if has_images and self.processor is None:
            raise RowError("image given to a text model: choose a vision-language model as ar.model")
        messages = [self._guard(message, has_images) for message in messages]
        text = self._apply_template(messages, thinking) if self._template else self._transcribe(messages)
        if thinking is False and self.opens_thought(text):
            text += f"\n{self.think_tags[1]}\n\n"  # This template has no switch, so close its thought.
        return self._wrap_images(text) if self._is_hunyuan_ocr else text

    def opens_thought(self, text: str) -> bool:
        opening = self.think_tags[0]
        return opening in self._template and text.rstrip().endswith(opening)

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered prompt, with each image still one placeholder."""
        return self.controls.encode(text, self.adds_special_tokens(text))

    def adds_special_tokens(self, text: str) -> bool:
        """Whether `apply_chat_template` would let the tokenizer add its own, such as BOS."""
        bos = self.tokenizer.bos_token
        if self._is_hunyuan_ocr or (self._template and self.processor is None):
            return False
        return not (bos and text.startswith(bos))

    def _guard(self, message: Message, has_images: bool) -> Message:
        parts = parts_of(message)
        text = "".join(part.get("text", "") for part in parts)
        # Templates expect to find the thoughts of earlier assistant turns between their tags.
        allowed = self.think_tags if message["role"] == "assistant" else ()
        if has_images:
            plain = re.sub("|".join(map(re.escape, allowed)), "", text)
            self.controls.refuse(plain, "beside an image, where the model's processor reads the prompt")
        else:
            parts = [{"type": "text", "text": self.controls.hide(text, allowed)}]
        return {**message, "content": parts if self.processor else parts[0]["text"]}

    def _apply_template(self, messages: list[Message], thinking: bool | None) -> str:
        switch = {"enable_thinking": thinking} if "enable_thinking" in self._template else {}
        try:
            text: str = self._owner.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **({} if thinking is None else switch)
            )
        except TemplateError as error:
            raise RowError(f"the chat template refuses this conversation: {error}") from None
        return text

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
