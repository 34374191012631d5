"""Tencent's system prompts, read as data from the checkpoint or from vllm-omni. They are not ours to ship."""

import ast
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from prompt_utils.errors import SettingsError

_VARIABLES = {
    "en_unified": "unified_system_prompt_en",
    "en_vanilla": "t2i_system_prompt_en_vanilla",
    "en_recaption": "t2i_system_prompt_en_recaption",
    "en_think_recaption": "t2i_system_prompt_en_think_recaption",
}


class MissingSystemPrompt(SettingsError):
    pass


def find_system_prompt(name: str, checkpoint: Path) -> str:
    for path in _sources(checkpoint):
        if path.is_file() and (text := _literal(path, _VARIABLES[name])):
            return text.strip()
    raise MissingSystemPrompt(
        f"This task uses the {name} system prompt, which is in neither the checkpoint's system_prompt.py "
        "nor an installed vllm-omni. Give its text as ar.system_prompt, or ar.system_prompt='' for none."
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
