"""Write a conversation out for any chat model, through the model's own template."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

from prompt_utils.chat_template import ChatTemplate
from prompt_utils.control_tokens import ControlTokens
from prompt_utils.conversation import Conversation, Message, parts_of, text_of
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.reasoning import Channels, Tags, find_markup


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

    def render(self, conversation: Conversation, today: date, thinking: bool | None = None) -> str:
        """The prompt for the next assistant turn. `thinking=None` leaves the template's default."""
        has_images = conversation.images > 0
        if has_images and self.processor is None:
            raise RowError("image given to a text model: choose a vision-language model as ar.model")
        self._require_tool_support(conversation)
        guard = partial(self._guard, has_images=has_images)
        guarded = Conversation(
            [self._guard_turn(message, has_images) for message in conversation.messages],
            _map_texts(conversation.tools, guard),
            _map_texts(conversation.variables, guard),
        )
        text = (
            self._apply(self._template, guarded, today, thinking)
            if self._template
            else self._transcribe(guarded)
        )
        # Where the template has no switch for thinking, the prompt goes on to where the answer begins.
        skips_thought = thinking is False and not conversation.is_begun
        if skips_thought and self._opens_thought(text):
            text += self._end_of_thought
        elif skips_thought and self.thinks and isinstance(self.markup, Channels):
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

    def _require_tool_support(self, conversation: Conversation) -> None:
        template = self._template
        has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in conversation.messages)
        if conversation.tools and not (template and template.writes_tools):
            dropped = "tools"
        elif has_calls and not (template and template.writes_tool_calls):
            dropped = "tool_calls"
        else:
            return
        raise SettingsError(
            f"A row has {dropped}, which this model's chat template would drop. Choose one that uses tools."
        )

    def _guard_turn(self, message: Message, has_images: bool) -> Message:
        # Templates expect to find the thoughts of earlier assistant turns between their tags.
        has_tags = message["role"] == "assistant" and isinstance(self.markup, Tags)
        allowed = (self.markup.opening, self.markup.closing) if has_tags else ()
        text = self._guard(text_of(message), has_images, allowed)
        others = {name: value for name, value in message.items() if name not in ("role", "content")}
        others = _map_texts(others, partial(self._guard, has_images=has_images))
        return {**message, **others, "content": message["content"] if has_images else text}

    def _guard(self, text: str, has_images: bool, allowed: Sequence[str] = ()) -> str:
        if not has_images:
            return self.controls.hide(text, allowed)
        plain = re.sub("|".join(map(re.escape, allowed)), "", text)
        self.controls.refuse(plain, "beside an image, where the model's processor reads the prompt")
        return text

    def _apply(
        self, template: ChatTemplate, conversation: Conversation, today: date, thinking: bool | None
    ) -> str:
        messages = conversation.messages
        # A template may write a tool's turn only after its call, which `writes_tool_calls` has tried.
        roles = [message["role"] for message in messages]
        others = [at for at, role in enumerate(roles) if role != "tool"]
        found = template.dropped_turn(tuple(roles[at] for at in others))
        dropped = None if found is None else others[found]
        if dropped is not None and messages[dropped]["content"]:
            raise RowError(
                f"the chat template would drop a turn: turn {dropped + 1}, whose role is {roles[dropped]}"
            )
        if self._is_hunyuan_ocr and roles[0] != "system":
            messages = [{"role": "system", "content": ""}, *messages]  # As Tencent's clients always do.
        return template.apply(replace(conversation, messages=messages), thinking, today)

    def _transcribe(self, conversation: Conversation) -> str:
        """A base model continues a lone prompt as it stands, and a conversation as a transcript."""
        turns = [
            (message["role"], "".join(part.get("text", self.image_token) for part in parts_of(message)))
            for message in conversation.messages
        ]
        if [role for role, _ in turns] in (["user"], ["system", "user"]):
            text = "\n\n".join(content for _, content in turns)
        else:
            text = "\n\n".join(f"{role.capitalize()}: {content}" for role, content in turns)
            text += "" if conversation.is_begun else "\n\nAssistant:"
        return f"{self.tokenizer.bos_token or ''}{text}<｜hy_User｜>" if self._is_hunyuan_ocr else text

    def _wrap_images(self, text: str) -> str:
        """HunyuanOCR's processor wants each placeholder between its start and end tokens."""
        triple = self.processor.image_start_token + self.image_token + self.processor.image_end_token
        return text.replace(triple, self.image_token).replace(self.image_token, triple)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {change(key): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
