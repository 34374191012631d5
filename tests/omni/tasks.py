from pathlib import Path

from jobs.plan.job import resolve
from jobs.plan.points import Invocation, expand

PARITY = Path(__file__).parents[1] / "data/hunyuan_parity/checkpoint"


def task_for(*overrides, folder=PARITY):
    """The task that a command line stands for, with the hunyuan_image3 preset on a local checkpoint."""
    given = {override.lstrip("+").partition("=")[0] for override in overrides}
    defaults = {
        "modality": "text2img",
        "model": "hunyuan_image3",
        "platform": "cuda",
        "ar.model": folder,
        "dit.model": folder,
        "trust_remote_code": "true",
        "data.path": folder,
    }
    invocation = Invocation([*(f"{k}={v}" for k, v in defaults.items() if k not in given), *overrides])
    (point,) = expand(invocation)
    return resolve(point, invocation).task
