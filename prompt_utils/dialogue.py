"""The turns in which a chat model writes a preset's sections.

Small models ignore tags, or echo them. So each section is asked for in plain words, in a turn of its own,
except that a natively thinking model thinks and answers in one.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from prompt_utils.chat import ChatFormat, Message, count_images, parts_of
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.presets import Preset
from prompt_utils.replies import Reply, parse_reply

# By modality and section. A `{}` takes the user's last turn.
INSTRUCTIONS = {
    ("text2img", "think"): "Think briefly about what a picture for this prompt must show: its subjects, "
    "their number, colours and positions, the setting and the style.\n\nPrompt: {}",
    ("text2img", "recaption"): "Rewrite this image prompt as one detailed description of the picture. Keep "
    "every object, colour, number, position and quoted text. Reply with the description only.\n\nPrompt: {}",
    ("img2img", "think"): "Think briefly about what this edit must change in the image, and what must stay "
    "as it is.\n\nEdit: {}",
    ("img2img", "recaption"): "Rewrite this edit as one precise instruction that says what changes in the "
    "image and what stays. Reply with the instruction only.\n\nEdit: {}",
}
_THINK_BEFORE_ANSWERING = "{}\n\nThink this through step by step. Do not give your final answer yet."
_ANSWER_AFTER_THINKING = "Now give your final answer, without the reasoning, to this:\n\n{}"


def built_in_wording(preset: Preset) -> str:
    """Every instruction that we may add to a chat model's prompt for this preset. A run hashes it."""
    if preset.draws:
        return "\n".join(INSTRUCTIONS[preset.modality, section] for section in preset.sections)
    return f"{_THINK_BEFORE_ANSWERING}\n{_ANSWER_AFTER_THINKING}" if preset.sections else ""


@dataclass(frozen=True, slots=True)
class Turn:
    """One call of the model."""

    text: str
    sections: tuple[str, ...]  # Those that it writes.
    last: bool = True  # `ar.stop`, `ar.json_schema` and `ar.choices` apply to the last turn only.
    thinks_natively: bool = False
    stop_tag: str | None = None


@dataclass(frozen=True, slots=True)
class Said:
    text: str
    cut: bool = False


# Yields each turn and is sent what the model said. Returns the parsed reply, and the raw one with tags.
Exchange = Generator[Turn, Said, tuple[Reply, str]]


class Dialogue:
    """`constrained`: a schema or choices bind the last turn from its first token, so it cannot think."""

    def __init__(
        self, chat: ChatFormat, preset: Preset, system_prompt: str | None = None, constrained: bool = False
    ) -> None:
        self._chat = chat
        self._preset = preset
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._thinks_natively = chat.thinks and not constrained and "think" in preset.sections
        self._thinking = None if preset.bot_task == "auto" and not constrained else self._thinks_natively
        if system_prompt:
            self._require_system_role()

    def play(self, prompt: str, messages: Sequence[Message] | None, images: int) -> Exchange:
        *history, question = self._conversation(prompt, messages, images)
        sections = self._preset.sections
        if self._preset.draws and not sections:
            return Reply(), ""
        if self._thinks_natively or "think" not in sections:
            instruction = INSTRUCTIONS[self._preset.modality, sections[-1]] if self._preset.draws else "{}"
            return (yield from self._ask([*history, _reword(question, instruction)], sections))

        opening = _reword(
            question, INSTRUCTIONS.get((self._preset.modality, "think"), _THINK_BEFORE_ANSWERING)
        )
        last = self._preset.stop_after == "think"
        thought, raw_thought = yield from self._ask([*history, opening], ("think",), last)
        if last:
            return thought, raw_thought
        instruction = INSTRUCTIONS.get((self._preset.modality, "recaption"), _ANSWER_AFTER_THINKING)
        history += [opening, {"role": "assistant", "content": thought.think or ""}]
        reply, raw = yield from self._ask([*history, _reword(question, instruction, False)], sections[1:])
        return replace(
            reply, think=thought.think, warnings=thought.warnings + reply.warnings
        ), raw_thought + raw

    def play_verbatim(self) -> Exchange:
        """One turn, for a row that brings its own ids or embeddings in place of a rendered prompt."""
        turn = Turn("", self._preset.sections, thinks_natively=self._thinks_natively)
        return self._read(turn, (yield turn))

    def _ask(self, messages: list[Message], sections: tuple[str, ...], last: bool = True) -> Exchange:
        ends_at_thought = self._thinks_natively and self._preset.stop_after == "think"
        stop_tag = self._chat.think_tags[1] if ends_at_thought else None
        turn = Turn(
            self._chat.render(messages, self._thinking), sections, last, self._thinks_natively, stop_tag
        )
        return self._read(turn, (yield turn))

    def _read(self, turn: Turn, said: Said) -> tuple[Reply, str]:
        """Give the reply the tags that the model was not asked to write, and parse it."""
        tags = self._chat.spelling.tags
        think, end_think = tags["think"]
        raw = said.text
        if self._chat.opens_thought(turn.text) and not raw.lstrip().startswith(think):
            raw = think + raw
        section = turn.sections[-1] if turn.sections else None
        if section == "recaption" or (section == "think" and not turn.thinks_natively):
            thought, body = "", raw
            if raw.lstrip().startswith(think):
                head, closing, body = raw.partition(end_think)
                thought = head + closing
            opening, closing = tags[section]
            if not thought or (section == "recaption" and thought.endswith(end_think)):
                raw = thought + opening + body + ("" if said.cut else closing)
        preset = replace(self._preset, sections=turn.sections)
        return parse_reply(raw, preset, self._chat.spelling, opened=None, cut=said.cut), raw

    def _conversation(self, prompt: str, messages: Sequence[Message] | None, images: int) -> list[Message]:
        turns = list(messages or [{"role": "user", "content": prompt}])
        placed = count_images(turns)
        if images and not placed:
            turns[-1] = {**turns[-1], "content": [{"type": "image"}] * images + parts_of(turns[-1])}
        elif placed != images:
            raise RowError(
                f"images do not match the conversation: it places {placed}, and the row has {images}"
            )
        return turns if turns[0]["role"] == "system" else [*self._system, *turns]

    def _require_system_role(self) -> None:
        probe = "Answer in verse."
        try:
            text = self._chat.render(
                [{"role": "system", "content": probe}, {"role": "user", "content": "Hello"}]
            )
        except RowError:
            text = ""
        if probe not in text:
            raise SettingsError(
                "This model's chat template takes no system prompt. "
                "Unset ar.system_prompt, and put its text in data.template."
            )


def _reword(message: Message, instruction: str, keep_images: bool = True) -> Message:
    if instruction == "{}":
        return message
    parts = parts_of(message)
    text = instruction.format("".join(part.get("text", "") for part in parts))
    images = [part for part in parts if part["type"] == "image" and keep_images]
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}
