"""The one table from which a task's prompt, stop tokens and reply parser all derive."""

from dataclasses import dataclass

from prompt_utils.errors import SettingsError


@dataclass(frozen=True, slots=True)
class Preset:
    """What the AR stage writes for a modality and bot task. A model family spells the tags.

    `auto` here means no reasoning, in the checkpoint's own template: a model's default task has
    replaced it before the lookup.
    """

    modality: str
    bot_task: str
    sections: tuple[str, ...] = ()

    @property
    def takes_images(self) -> bool:
        return self.modality.startswith("img")

    @property
    def draws(self) -> bool:
        return self.modality.endswith("img")

    @property
    def stop_after(self) -> str | None:
        """The section whose closing tag ends the reply, or None when an answer must follow."""
        return self.sections[-1] if self.draws and self.sections else None


_ANSWERING = {"auto": (), "vanilla": (), "think": ("think",)}
_DRAWING = _ANSWERING | {"recaption": ("recaption",), "think_recaption": ("think", "recaption")}
_TASKS = {"text2img": _DRAWING, "img2img": _DRAWING, "img2text": _ANSWERING, "text2text": _ANSWERING}

PRESETS = {
    (modality, bot_task): Preset(modality, bot_task, sections)
    for modality, tasks in _TASKS.items()
    for bot_task, sections in tasks.items()
}


def find_preset(modality: str, bot_task: str) -> Preset:
    if (modality, bot_task) not in PRESETS:
        choices = ", ".join(_TASKS[modality])
        raise SettingsError(f"bot_task={bot_task} does not apply to {modality}. Choose from: {choices}.")
    return PRESETS[modality, bot_task]
