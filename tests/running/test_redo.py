"""A sample is redone as its run made it."""

import shlex
from dataclasses import replace

import pytest
from PIL import Image

from jobs.evaluation.redo import RedoCommands, redo
from jobs.store import Run
from jobs.store.schema import SCHEMA
from tests.evaluation.support import DRAW, make_run
from tests.running.test_loras import planned


@pytest.mark.slow
def test_the_command_keeps_hub_weights_at_the_commit_of_the_run(job, hub):
    files = dict.fromkeys(["unet/config.json", "unet/diffusion_pytorch_model.safetensors"], b"first")
    hub.push(files)
    first = planned(job, "dit.weights=owner/style/unet")
    record = dict.fromkeys(SCHEMA.names) | {"prompt": "a star", "seed": 1, "source": '{"prompt": "a star"}'}
    command = shlex.split(" ".join(RedoCommands(Run.open(job.out)).parts(record)))
    later = hub.push(dict.fromkeys(files, b"second"))
    weights = [argument for argument in command if argument.lstrip("+").startswith("dit.weights=")]
    assert planned(job, *weights, "output.dir=again") == first and later not in first[0]


def test_a_run_that_was_never_asked_about_its_mask_column_is_redone_without_it(tmp_path):
    """Release 0.2.0 took a column of that name for any other."""
    Image.new("RGB", (64, 64), "grey").save(tmp_path / "wall.png")
    rows = [{"prompt": "paint it", "image": "wall.png", "mask": "no such file.png"}]
    run = Run.open(make_run(tmp_path / "run", rows, *DRAW, "modality=img2img", "data.mask_column=none"))
    arguments = [each for each in run.manifest.arguments if "mask_column" not in each]
    older = replace(run, manifest=replace(run.manifest, arguments=arguments))
    assert redo(older, 0, 0).image.tobytes() == redo(run, 0, 0).image.tobytes()
