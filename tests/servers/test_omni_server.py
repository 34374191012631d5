"""vLLM-Omni's image server, with a tiny FLUX."""

import io

import pytest
from PIL import Image

from tests.diffusers import tiny
from tests.omni.conftest import CPU_ENVIRONMENT
from tests.servers.support import real_server

pytestmark = pytest.mark.omni


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    model = tiny.save("flux2_klein", folder / "model")
    arguments = [
        "-m",
        "tests.servers.omni_serve",
        "serve",
        model,
        "--omni",
        "--enforce-eager",
        "--dtype=float32",
    ]
    with real_server(arguments, folder / "log", **CPU_ENVIRONMENT) as url:
        yield "dit.engine=openai", f"dit.base_url={url}", f"dit.model={model}", "dit.size=96x64"


def draw(job, name, *overrides):
    job.out = job.folder / name
    code, output = job.run(*overrides)
    assert code == 0, output
    rows = sorted(job.rows(), key=lambda row: (row["row"], row["sample"]))
    assert {(row["width"], row["height"]) for row in rows} == {(96, 64)}
    return [Image.open(io.BytesIO(row["image"]["bytes"])).tobytes() for row in rows]


def test_a_picture_follows_its_prompt_seed_and_steps(job, settings):
    job.write(["a red cat", "two dogs"])
    common = "+modality=text2img", "samples=2", *settings
    first = draw(job, "first", *common, "dit.steps=2")
    assert len(set(first)) == 4 and draw(job, "again", *common, "dit.steps=2", "dit.batch_size=1") == first
    assert not set(draw(job, "longer", *common, "dit.steps=3")) & set(first)


def test_an_edit_follows_its_picture(job, settings):
    job.input = job.folder / "pictures"
    job.input.mkdir()
    for name, colour in ("a", "red"), ("b", "blue"):
        Image.new("RGB", (96, 64), colour).save(job.input / f"{name}.png")
    common = "+modality=img2img", "prompt=greener", "dit.steps=2", *settings
    first = draw(job, "first", *common)
    Image.new("RGB", (96, 64), "white").save(job.input / "b.png")
    second = draw(job, "second", *common)
    assert first[0] == second[0] and first[1] != second[1]
