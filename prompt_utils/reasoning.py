"""How each family of chat models sets its thought apart from its answer."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Split:
    """A reply without its markup."""

    thought: str | None
    answer: str
    answer_at: int  # Where the answer begins in the reply.
    in_thought: bool = False  # Whether the reply ended before its thought did.


@dataclass(frozen=True, slots=True)
class Tags:
    """The thought comes first, between two tags."""

    opening: str
    closing: str
    gaps: tuple[str, str] = ("", "")  # What the family writes after each tag of an empty thought.
    answer_tags: tuple[str, str] = ("", "")
    known: bool = True  # False when nothing in the checkpoint says that the model writes these.

    @property
    def signs(self) -> tuple[str, ...]:
        """Texts that give the family away. Some templates name only one of the tags."""
        return self.opening, self.closing

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.answer_tags

    @property
    def empty_thought(self) -> str:
        return self.opening + self.gaps[0] + self.closing + self.gaps[1]

    def split(self, reply: str) -> Split:
        thoughts, rest = [], reply
        head, closed, tail = reply.partition(self.closing)
        # A model may leave out the opening tag. After a space or a quote, it is only naming the closing one.
        if self.known and closed and self.opening not in head and not head.endswith((" ", "`", '"', "'")):
            thoughts, rest = [head], tail.lstrip()
        # An answer may quote the tags, so a thought counts only before it.
        while rest.lstrip().startswith(self.opening):
            thought, closed, rest = rest.lstrip().removeprefix(self.opening).partition(self.closing)
            thoughts.append(thought)
            if not closed:
                return Split(_join(thoughts), "", len(reply), in_thought=True)
            rest = rest.lstrip()
        begin, end = self.answer_tags
        is_wrapped = bool(begin) and rest.lstrip().startswith(begin)
        answer = rest = rest.lstrip().removeprefix(begin).lstrip() if is_wrapped else rest
        # The first tag may have ended the prompt. Only a control token is then sure to be markup.
        if (is_wrapped or end.startswith("<|")) and end in rest:
            answer = rest.partition(end)[0].rstrip()
        return Split(_join(thoughts), answer, len(reply) - len(rest))


@dataclass(frozen=True, slots=True)
class Channels:
    """The reply is a series of messages, and each one's header says whether it is thought or answer."""

    opening: str  # The header of a thought.
    closing: str
    empty_thought: str  # The header of an answer, since a reply without a thought begins with it.
    signs: tuple[str, ...]
    header: str  # A pattern for any header, even one that is cut off.
    thought_header: str  # A pattern that only a thought's header holds.
    others: tuple[str, ...]  # The other tokens that headers are made of.
    known: bool = True

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.empty_thought, *self.others

    def split(self, reply: str) -> Split:
        parts = re.split(f"({self.header})", reply, flags=re.DOTALL)
        thoughts, answers, answer_at, at, in_thought = [], [], len(reply), 0, False
        # The text before the first header is an answer whose header ended the prompt.
        for header, message in zip(["", *parts[1::2]], parts[::2], strict=True):
            at += len(header)
            body, closed, _ = message.partition(self.closing)
            if re.search(self.thought_header, header):
                thoughts.append(body)
                in_thought = not closed
            elif body.strip():
                answers.append(body)
                answer_at, in_thought = min(answer_at, at), False
            at += len(message)
        return Split(_join(thoughts), "\n".join(answers), answer_at, in_thought)


Markup = Tags | Channels

_THINK = Tags("<think>", "</think>", ("\n\n", "\n\n"))
FAMILIES: dict[str, Markup] = {
    "gpt-oss": Channels(
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        empty_thought="<|channel|>final<|message|>",
        signs=("<|channel|>",),
        header=r"(?:<\|start\|>|<\|channel\|>|\A to=).*?(?:<\|message\|>|\Z)",
        thought_header=r"<\|channel\|>(?:analysis|commentary)",
        others=("<|start|>",),
    ),
    "Muse": Channels(
        opening=" to=self<|message|>",
        closing="<|eom|>",
        empty_thought=" to=user<|message|>",
        signs=("to=self",),
        header=r"(?:<\|start\|>|\A to=).*?(?:<\|message\|>|\Z)",
        thought_header="to=self",
        others=("<|start|>",),
    ),
    "Inkling": Channels(
        opening="<|content_thinking|>",
        closing="<|end_message|>",
        empty_thought="<|content_text|>",
        signs=("<|content_thinking|>",),
        header=r"<\|message_model\|>|<\|content_(?:thinking|text)\|>",
        thought_header="thinking",
        others=("<|message_model|>",),
    ),
    "Gemma 4": Tags("<|channel>thought", "<channel|>", ("\n", "")),
    "Seed-OSS": Tags("<seed:think>", "</seed:think>"),
    "Mistral": Tags("[THINK]", "[/THINK]"),
    "Command": Tags("<|START_THINKING|>", "<|END_THINKING|>"),
    "MiniMax M3": Tags("<mm:think>", "</mm:think>"),
    "Kimi K3": Tags(
        "<|open|>think<|sep|>", "<|close|>think<|sep|>", answer_tags=("<|open|>response<|sep|>", "<|close|>")
    ),
    "most others": _THINK,
}
_ANSWER_TAGS = (
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<answer>", "</answer>"),
    ("<response>", "</response>"),
)


@dataclass(frozen=True, slots=True)
class Example:
    """What a template writes around a thought and its answer."""

    prompt: str  # From the end of the question to where the model begins.
    before: str  # From the end of the question to the thought.
    between: str


def find_markup(example: Example | None, template: str, added_tokens: Collection[str]) -> Markup:
    """By how the template writes a thought, else by what it names, else by the tokenizer's tokens."""
    markup = (_family(example.before + example.between) or _learn(example, added_tokens)) if example else None
    markup = markup or _family(template) or _family(added_tokens) or replace(_THINK, known=False)
    # Only the model's own: a user may ask for an answer between such tags, and then wants to see them.
    wrappers = [tags for tags in _ANSWER_TAGS if tags[0] in template or tags[0] in added_tokens]
    return replace(markup, answer_tags=wrappers[0]) if wrappers and isinstance(markup, Tags) else markup


def _family(evidence: Collection[str]) -> Markup | None:
    return next(
        (markup for markup in FAMILIES.values() if any(sign in evidence for sign in markup.signs)), None
    )


def _learn(example: Example, added_tokens: Collection[str]) -> Tags | None:
    """The tags of a family that the table lacks."""
    opening = example.before.removeprefix(example.prompt.rstrip()).strip()
    if not opening or not example.before.startswith(example.prompt.rstrip()):
        last_line = example.before.strip().rpartition("\n")[2]
        opening = max(filter(last_line.endswith, added_tokens), key=len, default=last_line)
    closing = example.between.strip()
    return Tags(opening, closing) if opening and closing else None


def _join(thoughts: list[str]) -> str | None:
    return "\n".join(filter(None, map(str.strip, thoughts))) if thoughts else None
