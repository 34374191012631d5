"""What a point's samples cost, so that its score can be weighed against that."""

from jobs.store import Run, progress_of
from jobs.store.directories import thoughts_folder
from jobs.store.progress import Progress
from jobs.store.run import runs_under
from prompt_utils.presets import find_preset


def seconds_per_sample(run: Run, progress: Progress) -> float:
    """Device-seconds for each good sample, with the whole cost of a thought that other points share."""
    return _own(progress) + (_own(progress_of(thoughts)) if (thoughts := _shared_thoughts(run)) else 0)


def _own(progress: Progress) -> float:
    return progress.device_seconds / progress.done if progress.done else 0


def _shared_thoughts(run: Run) -> Run | None:
    """Their run has the point's settings, less the image stage's."""
    manifest = run.manifest
    if not ("ar.engine" in manifest.settings and find_preset(manifest.settings["modality"], "auto").draws):
        return None
    alike = (
        each
        for each in runs_under(thoughts_folder(run.directory.parent))
        if each.manifest.input_contents == manifest.input_contents
        and each.manifest.settings.items() <= (manifest.settings | {"topology": "ar"}).items()
    )
    return max(alike, key=lambda each: len(each.manifest.settings), default=None)
