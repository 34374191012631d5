import io

import pytest
from PIL import Image

from tests.reader.inputs import BLUE, RED, jsonl, png, write
from tests.running.job import IMAGE, TEXT

EDIT = (*IMAGE, "modality=img2img")
BOTH = ("data.mask_column=mask", "data.control_column=edges")
WHITE = (255, 255, 255)


@pytest.fixture(autouse=True)
def rows(job):
    for name, colour in {"a.png": RED, "m.png": WHITE, "e.png": BLUE}.items():
        write(job.folder / name, png(colour))
    jsonl(job.input, {"prompt": "a cat", "image": "a.png", "mask": "m.png", "edges": "e.png"})


@pytest.mark.slow
def test_a_mask_and_a_control_picture_pass_through_a_run_that_only_thinks_and_are_tied_to_the_sample(job):
    assert job.run(*EDIT, *BOTH, "topology=ar", "output.dir=thoughts").code == 0
    code, output = job.run(*EDIT, "data.path=thoughts")
    assert code == 2 and "made with data.mask_column=mask data.control_column=edges" in output
    assert job.run(*EDIT, *BOTH, "data.path=thoughts").code == 0
    drawn = Image.open(io.BytesIO(job.rows()[0]["image"]["bytes"]))
    assert [drawn.getpixel((2, 2)), drawn.getpixel((3, 3))] == [WHITE, BLUE]
    write(job.folder / "m.png", png((0, 0, 0)))
    code, output = job.run(*EDIT, *BOTH, "topology=ar", "output.dir=thoughts")
    assert code == 2 and "its picture differs" in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (EDIT, "set data.mask_column=mask"),
        ((*IMAGE, BOTH[0]), "needs modality=img2img"),
        ((*TEXT, BOTH[1]), "applies only to text2img and img2img"),
        ((*IMAGE, BOTH[1], "data.path=null", "prompt=a cat"), "data.control_column needs a table"),
        (
            (*EDIT, BOTH[0], "dit.engine=native", "dit.model=x"),
            "native engine cannot honour data.mask_column",
        ),
        (
            (*IMAGE, BOTH[1], "dit.engine=omni", "dit.model=x"),
            "omni engine cannot honour data.control_column",
        ),
    ],
)
def test_a_picture_that_would_be_dropped_stops_the_job(job, overrides, message):
    code, output = job.run(*overrides)
    assert code == 2 and message in output
