"""The turns in which a chat model writes a preset's sections.

Small models ignore tags, or echo them. So each section is asked for in plain words, in a turn of its own,
except that a natively thinking model thinks and answers in one.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Protocol

from prompt_utils.conversation import ChatFields, Conversation, Message, parts_of, text_of, variables_of
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.presets import Preset
from prompt_utils.reasoning import Channels, Markup, Split
from prompt_utils.replies import Reply, flaws
from prompt_utils.tool_calls import shows_a_call, take_tool_calls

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
PROMPT_MARK = "{prompt}"  # Where a user's own instruction takes the user's last turn.


def built_in_wording(preset: Preset, instruction: str | None = None) -> str:
    """Every instruction of ours that may be added to a chat model's prompt. A run hashes it."""
    if preset.draws:
        ours = [section for section in preset.sections if section != "recaption" or instruction is None]
        return "\n".join(INSTRUCTIONS[preset.modality, section] for section in ours)
    return f"{_THINK_BEFORE_ANSWERING}\n{_ANSWER_AFTER_THINKING}" if preset.sections else ""


class Format(Protocol):
    """What a dialogue needs to know of a model, whether its template is here or on a server."""

    markup: Markup
    thinks: bool

    def render(self, conversation: Conversation, today: date, thinking: bool | None = None) -> str: ...

    def whole_reply(self, prompt: str, reply: str) -> str: ...


@dataclass(frozen=True, slots=True)
class Turn:
    """One call of the model."""

    text: str  # The rendered prompt. Empty where a server renders it, or the row brought its own ids.
    sections: tuple[str, ...]  # Those that it writes.
    last: bool = True  # Stop strings, a schema, choices and tool calls apply to the last turn only.
    thinks_natively: bool = False
    stop_tag: str | None = None
    may_think: bool = True  # If not, and the model opens a thought all the same, that is closed for it.
    conversation: Conversation | None = None
    thinking: bool | None = None  # The template's switch. None leaves its default.
    constrained: bool = False
    stop: tuple[str, ...] = ()

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        """Those that the model may call in this turn."""
        return self.conversation.tools if self.conversation and self.last else ()


@dataclass(frozen=True, slots=True)
class Said:
    text: str
    cut: bool = False
    probabilities: Sequence[float] | None = None  # Of `ar.choices`, of which `text` is the likeliest.
    unweighed: str | None = None  # Why they could not be weighed.
    # What a server has already taken out of `text`.
    thought: str | None = None
    tool_calls: Sequence[Mapping[str, Any]] = ()


# Yields each turn and is sent what the model said. Returns the parsed reply, and the raw one with tags.
Exchange = Generator[Turn, Said, tuple[Reply, str]]


class Dialogue:
    """`constrained`: a schema or choices bind the last turn from its first token, so it cannot think.

    `today` is the date for a template that writes one. `instruction` is the user's wording for the rewrite.
    """

    def __init__(
        self,
        chat: Format,
        preset: Preset,
        today: date,
        system_prompt: str | None = None,
        constrained: bool = False,
        instruction: str | None = None,
        stop: Sequence[str] = (),
    ) -> None:
        self._chat = chat
        self._preset = preset
        self._today = today
        self._constrained = constrained
        self._stop = stop
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._instructions = {
            section: wording
            for (modality, section), wording in INSTRUCTIONS.items()
            if modality == preset.modality
        }
        if instruction:
            marked = instruction if PROMPT_MARK in instruction else f"{instruction}\n\n{PROMPT_MARK}"
            pieces = (piece.replace("{", "{{").replace("}", "}}") for piece in marked.split(PROMPT_MARK))
            self._instructions["recaption"] = "{0}".join(pieces)
        if system_prompt:
            self._require_system_role()

    def play(
        self, prompt: str, messages: Sequence[Message] | None, images: int, fields: ChatFields | None = None
    ) -> Exchange:
        fields = fields or {}
        whole = Conversation(
            self._messages(prompt, messages, images), fields.get("tools", ()), variables_of(fields)
        )
        sections = self._preset.sections
        if self._preset.draws and not sections:
            return Reply(), ""
        turn = self._plan_turn(fields, whole)
        if turn.thinks_natively or "think" not in sections:
            instruction = self._instructions[sections[-1]] if self._preset.draws else None
            asked = _reworded(whole.messages, instruction) if instruction else whole.messages
            return (yield from self._ask(turn, replace(whole, messages=asked)))

        begun = whole.messages[-1:] if whole.is_begun else []
        history = whole.messages[: len(whole.messages) - len(begun)]
        opening = _reworded(history, self._instructions.get("think", _THINK_BEFORE_ANSWERING))
        last = self._preset.stop_after == "think"
        first = replace(turn, sections=("think",), last=last, stop=turn.stop if last else ())
        thought, raw_thought = yield from self._ask(first, replace(whole, messages=opening))
        if last:
            return thought, raw_thought
        question = _instruct(history, self._instructions.get("recaption", _ANSWER_AFTER_THINKING))
        asked = [*opening, {"role": "assistant", "content": thought.think or ""}, question, *begun]
        reply, raw = yield from self._ask(
            replace(turn, sections=sections[1:]), replace(whole, messages=asked)
        )
        return replace(
            reply, think=thought.think, warnings=thought.warnings + reply.warnings
        ), raw_thought + raw

    def play_verbatim(self, fields: ChatFields) -> Exchange:
        """One turn, for a row that brings its own ids or embeddings in place of a rendered prompt."""
        turn = self._plan_turn(fields)
        return self._read(turn, (yield turn))

    def _plan_turn(self, fields: ChatFields, conversation: Conversation | None = None) -> Turn:
        """A turn that writes all of the preset's sections, before it has a prompt."""
        sections = self._preset.sections
        constrained = self._constrained or "response_format" in fields
        is_begun = conversation is not None and conversation.is_begun
        natively = self._chat.thinks and "think" in sections and not (constrained or is_begun)
        # A row that sets the template's variables has its way, unless a `bot_task` was chosen.
        is_left_alone = self._preset.bot_task == "auto" and (not constrained or bool(variables_of(fields)))
        thinking = None if is_left_alone else natively
        stop = tuple(fields.get("stop", self._stop))
        return Turn(
            "", sections, thinks_natively=natively, thinking=thinking, constrained=constrained, stop=stop
        )

    def _ask(self, turn: Turn, conversation: Conversation) -> Exchange:
        ends_at_thought = turn.thinks_natively and self._preset.stop_after == "think"
        turn = replace(
            turn,
            text=self._chat.render(conversation, self._today, turn.thinking),
            conversation=conversation,
            stop_tag=self._chat.markup.closing if ends_at_thought else None,
            # A model whose template shows no sign of thinking may still think, and is welcome to when asked.
            may_think=turn.thinking is not False or "think" in turn.sections or conversation.is_begun,
        )
        return self._read(turn, (yield turn))

    def _read(self, turn: Turn, said: Said) -> tuple[Reply, str]:
        """The parsed reply, and the raw one with the tags that the model was not asked to write."""
        if said.unweighed:
            return Reply(warnings=(said.unweighed,)), ""
        raw, split, calls = self._split(turn, said)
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
        if turn.tools and closed and shows_a_call(answer if calls else raw.replace(thought or "", "")):
            warnings.append("unread tool call: it is in `reply`, as the model wrote it")
        if section == "recaption":
            rewrite = answer.strip() if closed else None
            warnings += flaws(section, rewrite, wanted=True, closed=False, cut=said.cut)
            return Reply(thought, rewrite, None, tuple(warnings)), raw
        text = answer.strip() if thought is not None or turn.sections else answer
        return Reply(thought, None, None if self._preset.draws else text, tuple(warnings), calls), raw

    def _split(self, turn: Turn, said: Said) -> tuple[str, Split, Sequence[Mapping[str, Any]]]:
        """The raw reply, its thought and answer, and its tool calls."""
        markup, calls = self._chat.markup, said.tool_calls
        if said.thought is not None:
            in_thought = said.cut and not (said.text or calls)
            head = markup.opening + said.thought + ("" if in_thought else markup.closing)
            return head + said.text, Split(said.thought.strip(), said.text, len(head), in_thought), calls
        if turn.constrained and turn.last:  # Whatever looks like markup is then part of a JSON string.
            return said.text, Split(None, said.text, 0), calls
        raw = self._chat.whole_reply(turn.text, said.text)
        if not (turn.tools and turn.text):
            return raw, markup.split(raw), calls
        if isinstance(markup, Channels):  # A call is a message of its own.
            rest, calls = take_tool_calls(raw, turn.tools)
            return raw, markup.split(rest), calls
        split = markup.split(raw)
        answer, calls = take_tool_calls(split.answer, turn.tools)
        return raw, replace(split, answer=answer), calls

    def _messages(self, prompt: str, messages: Sequence[Message] | None, images: int) -> list[Message]:
        turns = list(messages or [{"role": "user", "content": prompt}])
        placed = Conversation(turns).images
        if images and not placed:
            turns[-1] = {**turns[-1], "content": [{"type": "image"}] * images + parts_of(turns[-1])}
        elif placed != images:
            raise RowError(
                f"images do not match the conversation: it places {placed}, and the row has {images}"
            )
        return turns if turns[0]["role"] == "system" else [*self._system, *turns]

    def _require_system_role(self) -> None:
        try:
            self._chat.render(
                Conversation([*self._system, {"role": "user", "content": "Hello"}]), self._today
            )
        except RowError:
            raise SettingsError(
                "This model's chat template takes no system prompt. "
                "Unset ar.system_prompt, and put its text in data.template."
            ) from None


def _instruct(messages: Sequence[Message], instruction: str, images: Sequence[Message] = ()) -> Message:
    question = next(message for message in reversed(messages) if message["role"] == "user")
    return {
        **question,
        "content": [*images, {"type": "text", "text": instruction.format(text_of(question))}],
    }


def _reworded(messages: Sequence[Message], instruction: str) -> list[Message]:
    """The instruction takes the place of the user's last turn, or follows a tool's."""
    *history, last = messages
    if last["role"] != "user":
        return [*messages, _instruct(messages, instruction)]
    return [
        *history,
        _instruct(messages, instruction, [part for part in parts_of(last) if part["type"] == "image"]),
    ]
