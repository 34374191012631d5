"""Token sequences for both stages. Each piece is tokenised alone, as in training: merges never span two."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from prompt_utils.errors import RowError, SettingsError
from prompt_utils.hunyuan.buckets import Buckets
from prompt_utils.hunyuan.system_prompts import find_system_prompt, system_prompt_name
from prompt_utils.hunyuan.vocabulary import GROUNDING, SECTION_TAGS, Vocabulary
from prompt_utils.presets import Preset
from prompt_utils.replies import Reply, Spelling, parse_reply

# All that a Template reads from a checkpoint. The last may be absent.
FILES = ("config.json", "generation_config.json", "tokenizer.json", "system_prompt.py")
MAX_IMAGES = 3
_SPELLING = Spelling(noise=r"</?answer>|<boi>|<img_(size|ratio)_\d+>|<\|endoftext\|>")


@dataclass(frozen=True, slots=True)
class Tokens:
    """A run of ids. Join runs with `+`."""

    ids: tuple[int, ...] = ()
    negative_ids: tuple[int, ...] = ()  # The same length, with the prompt and the reasoning as <cfg>.
    image_starts: tuple[int, ...] = ()  # Where each image's first token lies, the drawn one's included.

    def __add__(self, other: "Tokens") -> "Tokens":
        moved = tuple(len(self.ids) + start for start in other.image_starts)
        return Tokens(self.ids + other.ids, self.negative_ids + other.negative_ids, self.image_starts + moved)


@dataclass(frozen=True, slots=True)
class Decoding:
    """How the text stage is steered and where it ends."""

    stop_ids: tuple[int, ...]
    # After the first occurrence of a key, these tokens follow.
    forced: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    # After this token, in the prompt or forced, comes the likeliest ratio token, even when sampling.
    ratio_after: int | None = None


class Template:
    """One preset, as one checkpoint spells it. A given `system_prompt` wins, and "" means none.

    A text stage reads `text_prompt(...)`. An image stage reads
    `conversation(...) + reasoning(...) + image_ending(...)`. Both take one run of tokens per input
    image: `placeholder()` for an engine that expands it, or `input_image(...)`.
    """

    def __init__(self, checkpoint: Path, preset: Preset, system_prompt: str | None = None) -> None:
        if missing := [name for name in FILES[:-1] if not (checkpoint / name).is_file()]:
            raise SettingsError(f"{checkpoint} has no {missing[0]}. Is this a HunyuanImage-3 checkpoint?")
        self.preset = preset
        self.config: dict[str, Any] = json.loads((checkpoint / "config.json").read_bytes())
        self.defaults: dict[str, Any] = json.loads((checkpoint / "generation_config.json").read_bytes())
        self.vocabulary = Vocabulary(checkpoint / "tokenizer.json")
        self.buckets = Buckets(self.config.get("image_base_size", 1024), len(self.vocabulary.ratio_ids))
        self.instruct = self.defaults.get("sequence_template") == "instruct" and preset.bot_task != "vanilla"
        if system_prompt is None and (name := system_prompt_name(self.defaults, preset)):
            system_prompt = find_system_prompt(name, checkpoint)
        self.system_prompt = (system_prompt or "").strip()
        self._system = self._system_turn(self.vocabulary.encode(self.system_prompt, keep=SECTION_TAGS))

    def text_prompt(
        self, prompt: str, images: Sequence[Tokens] = (), messages: Sequence[Mapping[str, Any]] | None = None
    ) -> Tokens:
        """It opens the first section. A drawing task with none goes straight to choosing a ratio."""
        conversation = self.conversation(prompt, images, messages)
        if self.preset.sections:
            return conversation + self._tags(f"<{self.preset.sections[0]}>")
        return conversation + self.ratio_ending() if self.preset.draws else conversation

    def decoding(self, picks_size: bool) -> Decoding:
        vocabulary, sections = self.vocabulary, self.preset.sections
        end = vocabulary["<|endoftext|>"]
        if not self.preset.draws:
            return Decoding((end,))
        forced: dict[int, tuple[int, ...]] = {
            vocabulary[f"</{section}>"]: (vocabulary[f"<{following}>"],)
            for section, following in pairwise(sections)
        }
        if sections and not picks_size:
            closing = dict.fromkeys((self.preset.stop_after, "recaption"))
            return Decoding((*(vocabulary[f"</{section}>"] for section in closing), end), forced)
        ending = self.ratio_ending().ids
        if sections:
            forced[vocabulary[f"</{self.preset.stop_after}>"]] = ending
        return Decoding((*vocabulary.ratio_ids, end), forced, ratio_after=ending[-1])

    def parse(self, reply: str, cut: bool) -> Reply:
        """Split what followed `text_prompt`. `cut`: it ran out of tokens."""
        return parse_reply(
            reply, self.preset, _SPELLING, opened=next(iter(self.preset.sections), None), cut=cut
        )

    def closed(self, written: Sequence[int]) -> list[int]:
        """Reasoning that stopped short of a ratio token, finished off so that one comes next."""
        ending = self.ratio_ending().ids
        ids = [id for id in written if id not in (*ending, self.vocabulary["<|endoftext|>"])]
        tags = {
            self.vocabulary[f"<{slash}{name}>"]: (name, slash)
            for name in ("think", "recaption")
            for slash in ("", "/")
        }
        name, is_closed = next(
            (tags[id] for id in reversed(ids) if id in tags), (self.preset.sections[0], "")
        )
        return [*ids, *([] if is_closed else [self.vocabulary[f"</{name}>"]]), *ending]

    def conversation(
        self, prompt: str, images: Sequence[Tokens] = (), messages: Sequence[Mapping[str, Any]] | None = None
    ) -> Tokens:
        """Everything up to the assistant's first word. `messages`, when given, replaces `prompt`."""
        if len(images) > MAX_IMAGES:
            raise RowError(f"too many images: {len(images)}, and HunyuanImage-3 takes at most {MAX_IMAGES}")
        if messages is None:
            parts = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
            messages = [{"role": "user", "content": parts}]
        tokens = self._tags("<|startoftext|>")
        if messages[0]["role"] != "system":
            tokens += self._system
        waiting = list(images)
        for message in messages:
            tokens += self._turn(message["role"], message["content"], waiting)
        return tokens + self._label("Assistant: ")

    def reasoning(self, think: str | None, recaption: str | None) -> Tokens:
        """Finished sections, with tags and bodies as separate pieces. None leaves a section out."""
        tokens = Tokens()
        for section, body in (("think", think), ("recaption", recaption)):
            if body is not None:
                written = self._masked(self.vocabulary.encode(body, keep=GROUNDING))
                tokens += self._tags(f"<{section}>") + written + self._tags(f"</{section}>")
        return tokens

    def ratio_ending(self) -> Tokens:
        """What precedes the ratio token."""
        return self._answer() + self._tags("<boi>", f"<img_size_{self.buckets.base}>")

    def image_ending(self, ratio: int) -> Tokens:
        """It ends with the last `<img>` to draw, since later tokens cannot affect the image."""
        distilled = ["<guidance>"] if self.config.get("cfg_distilled") else []
        distilled += ["<timestep_r>"] if self.config.get("use_meanflow") else []
        return self._answer() + self._image(ratio, *distilled)

    def input_image(self, ratio: int) -> Tokens:
        """`<boi>`, size, ratio, `<timestep>`, the VAE's grid, a separator, the vision slots and `<eoi>`."""
        slots = ["<img>"] * self.config["vit_processor"]["max_num_patches"]
        return self._image(ratio) + self._tags("<joint_img_sep>", *slots, "<eoi>")

    def placeholder(self) -> Tokens:
        return _IMAGE_STARTS + self._tags("<img>")

    def _image(self, ratio: int, *after_timestep: str) -> Tokens:
        width, height = self.buckets.sizes[ratio]
        head = ("<boi>", f"<img_size_{self.buckets.base}>", f"<img_ratio_{ratio}>", "<timestep>")
        return _IMAGE_STARTS + self._tags(*head, *after_timestep, *["<img>"] * (width // 16 * (height // 16)))

    def _system_turn(self, ids: Sequence[int]) -> Tokens:
        return _kept(ids) + self._label("\n\n") if ids else Tokens()

    def _turn(self, role: str, content: str | Sequence[Mapping[str, Any]], images: list[Tokens]) -> Tokens:
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if role == "system":
            text = "".join(part.get("text", "") for part in parts)
            return self._system_turn(self.vocabulary.encode(text.strip()))
        if role not in ("user", "assistant"):
            raise RowError(f"unknown role: HunyuanImage-3 has no {role!r} turn")
        tokens = self._label(f"{role.title()}: ")
        for part in parts:
            is_image = part["type"] == "image"
            tokens += images.pop(0) if is_image else self._masked(self.vocabulary.encode(part["text"]))
        return tokens + self._label("\n\n")

    def _answer(self) -> Tokens:
        return self._tags("<answer>") if self.instruct else Tokens()

    def _label(self, text: str) -> Tokens:
        return _kept(self.vocabulary.encode(text)) if self.instruct else Tokens()

    def _tags(self, *names: str) -> Tokens:
        return _kept([self.vocabulary[name] for name in names])

    def _masked(self, ids: Sequence[int]) -> Tokens:
        return Tokens(tuple(ids), (self.vocabulary["<cfg>"],) * len(ids))


_IMAGE_STARTS = Tokens(image_starts=(0,))


def _kept(ids: Sequence[int]) -> Tokens:
    return Tokens(tuple(ids), tuple(ids))
