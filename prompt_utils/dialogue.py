"""The turns in which a chat model writes a preset's sections.

Small models ignore tags, or echo them. So each section is asked for in plain words, in a turn of its own,
except that a natively thinking model thinks and answers in one.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from datetime import date

from prompt_utils.chat import ChatFormat, count_images
from prompt_utils.chat_template import Message, parts_of
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.presets import Preset
from prompt_utils.reasoning import Split
from prompt_utils.replies import Reply, flaws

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
    may_think: bool = True  # If not, and the model opens a thought all the same, that is closed for it.


@dataclass(frozen=True, slots=True)
class Said:
    text: str
    cut: bool = False
    probabilities: Sequence[float] | None = None  # Of `ar.choices`, of which `text` is the likeliest.
    unweighed: str | None = None  # Why they could not be weighed.


# Yields each turn and is sent what the model said. Returns the parsed reply, and the raw one with tags.
Exchange = Generator[Turn, Said, tuple[Reply, str]]


class Dialogue:
    """`constrained`: a schema or choices bind the last turn from its first token, so it cannot think.

    `today` is the date for a template that writes one.
    """

    def __init__(
        self,
        chat: ChatFormat,
        preset: Preset,
        today: date,
        system_prompt: str | None = None,
        constrained: bool = False,
    ) -> None:
        self._chat = chat
        self._preset = preset
        self._today = today
        self._constrained = constrained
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
        stop_tag = self._chat.markup.closing if ends_at_thought else None
        # A model whose template shows no sign of thinking may still think, and is welcome to when asked.
        may_think = self._thinking is not False or "think" in sections
        text = self._chat.render(messages, self._today, self._thinking)
        turn = Turn(text, sections, last, self._thinks_natively, stop_tag, may_think)
        return self._read(turn, (yield turn))

    def _read(self, turn: Turn, said: Said) -> tuple[Reply, str]:
        """The parsed reply, and the raw one with the tags that the model was not asked to write."""
        if said.unweighed:
            return Reply(warnings=(said.unweighed,)), ""
        raw = self._chat.whole_reply(turn.text, said.text)
        # Under a schema, whatever looks like markup is part of a JSON string.
        split = Split(None, raw, 0) if self._constrained and turn.last else self._chat.markup.split(raw)
        thought, answer, closed = split.thought, split.answer, not split.in_thought
        section = turn.sections[-1] if turn.sections else None
        is_plain_thought = section == "think" and not turn.thinks_natively and thought is None
        if is_plain_thought or (section == "recaption" and closed):
            head, body = raw[: split.answer_at], raw[split.answer_at :]
            raw = f"{head}<{section}>{body}" + ("" if said.cut else f"</{section}>")
        if is_plain_thought:
            thought, answer, closed = answer.strip(), "", False
        warnings = flaws("think", thought, wanted="think" in turn.sections, closed=closed, cut=said.cut)
        if thought and not turn.may_think:
            warnings.append("unwanted thought: the model thought although thinking was off")
        if section == "recaption":
            rewrite = answer.strip() if closed else None
            warnings += flaws(section, rewrite, wanted=True, closed=False, cut=said.cut)
            return Reply(thought, rewrite, None, tuple(warnings)), raw
        text = answer.strip() if thought is not None or turn.sections else answer
        return Reply(thought, None, None if self._preset.draws else text, tuple(warnings)), raw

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
        try:
            self._chat.render([*self._system, {"role": "user", "content": "Hello"}], self._today)
        except RowError:
            raise SettingsError(
                "This model's chat template takes no system prompt. "
                "Unset ar.system_prompt, and put its text in data.template."
            ) from None


def _reword(message: Message, instruction: str, keep_images: bool = True) -> Message:
    if instruction == "{}":
        return message
    parts = parts_of(message)
    text = instruction.format("".join(part.get("text", "") for part in parts))
    images = [part for part in parts if part["type"] == "image" and keep_images]
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}
