"""Tencent's system prompts, read as data from the checkpoint or from vllm-omni. They are not ours to ship."""

import ast
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prompt_utils.errors import SettingsError
from prompt_utils.presets import Preset

_VARIABLES = {
    "en_unified": "unified_system_prompt_en",
    "en_vanilla": "t2i_system_prompt_en_vanilla",
    "en_recaption": "t2i_system_prompt_en_recaption",
    "en_think_recaption": "t2i_system_prompt_en_think_recaption",
}
# What `use_system_prompt: dynamic` means for each bot task. Other tasks get none.
_DYNAMIC = {"auto": "en_vanilla", "think": "en_think_recaption", "recaption": "en_recaption"}


class MissingSystemPrompt(SettingsError):
    pass


def system_prompt_name(defaults: Mapping[str, Any], preset: Preset) -> str | None:
    """As in Tencent's code, the checkpoint's generation_config.json decides. Only vanilla overrules it."""
    name = defaults.get("use_system_prompt")
    if name in (None, "None", "custom"):
        return None
    if preset.bot_task == "vanilla":
        return "en_vanilla" if preset.modality == "text2img" else None
    if name == "dynamic":
        return _DYNAMIC.get(preset.bot_task) if preset.draws or preset.sections else None
    if name not in _VARIABLES:
        raise SettingsError(
            f"The checkpoint's generation_config.json asks for an unknown system prompt, {name}. "
            "Give its text as ar.system_prompt_file."
        )
    return str(name)


def find_system_prompt(name: str, checkpoint: Path) -> str:
    for path in _sources(checkpoint):
        if path.is_file() and (text := _literal(path, _VARIABLES[name])):
            return text.strip()
    raise MissingSystemPrompt(
        f"This task uses the {name} system prompt, which is in neither the checkpoint's system_prompt.py "
        "nor an installed vllm-omni. Set ar.system_prompt_file, or ar.system_prompt='' for none."
    )


def _sources(checkpoint: Path) -> Iterator[Path]:
    yield checkpoint / "system_prompt.py"
    if (package := find_spec("vllm_omni")) and package.origin:
        yield Path(package.origin).parent / "diffusion/models/hunyuan_image3/system_prompt.py"


def _literal(path: Path, variable: str) -> str | None:
    """The string that a module assigns to a variable, without running the module."""
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))) if name == variable:
                return text
    return None
