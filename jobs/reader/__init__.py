"""Turns what `data.path` names into rows. docs/inputs.md gives the rules."""

from jobs.reader.chat_fields import ChatRules
from jobs.reader.files import is_remote, open_folder
from jobs.reader.formats.table import unreadable_as_settings_error
from jobs.reader.locate import locate
from jobs.reader.prompt_source import PromptSource
from jobs.reader.rows import Source
from jobs.reader.settings import DataSettings, check_settings, with_template_file
from jobs.reader.source import FileSource
from jobs.store import Run
from prompt_utils.errors import SettingsError

__all__ = ["open_source"]


def open_source(
    data: DataSettings, prompt: str | None, takes_images: bool, draws: bool, chat: ChatRules | None = None
) -> Source:
    """`prompt` is the only row when there is no `data.path`, and every row's prompt when there is."""
    data = with_template_file(data)
    check_settings(data, prompt)
    if data.image_root is not None:
        _check_image_root(data.image_root)
    if data.path is None:
        if prompt is None or not prompt.strip():
            raise SettingsError("There is nothing to run. Give some text as prompt=, or set data.path.")
        for role in data.condition_columns:
            raise SettingsError(f"data.{role}_column needs a table that has that column. Set data.path.")
        if takes_images:
            raise SettingsError("This modality needs pictures. Set data.path to one, a folder or a table.")
        return PromptSource(prompt, data, draws)
    with unreadable_as_settings_error(data.path, OSError):
        if run := Run.find_as_input(data.path):
            from jobs.reader.earlier import RunSource

            return RunSource(run, data, prompt, takes_images, draws)
        found = locate(data, prompt is not None, takes_images or bool(data.condition_columns))
        return FileSource(found, data, prompt, takes_images, draws, chat or ChatRules())


def _check_image_root(root: str) -> None:
    folder = open_folder(root).local_path
    if not is_remote(root) and not (folder and folder.is_dir()):
        raise SettingsError(f"data.image_root={root} is not a folder.")
