"""The parity cases that have a stored text or picture, through `python -m jobs.generate`."""

import io
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipelines.contract import Result
from tests.native.parity import CASES, CHECKPOINT, DATA, levels_apart, open_image, task_of, thought_in

IN_EVERY_RUN = "t2i_think_recaption_auto"
NAMES = [
    name
    for name, case in CASES.items()
    if case["kind"] != "ratio" and ("text_stage" in case or "png" in case["image_stage"])
]


class GivenReasoning:
    """A user's own AR engine, which is how a command line supplies finished reasoning."""

    def __init__(self, task):
        self.thought = thought_in(CASES[task.ar.options["case"]]["cot_text"])

    def stream(self, requests, task):
        return (Result(request.key, self.thought.think, self.thought.recaption) for request in requests)

    def close(self):
        pass


def settings_of(case):
    task, size = task_of(case), case.get("image_size", "auto")
    settings = {
        "model": "hunyuan_image3",
        "+modality": task.preset.modality,
        "+bot_task": task.preset.bot_task,
        "+topology": "_".join(task.stages),
        "prompt": case["prompt"],
        "seed": case.get("seed", 0),
        "ar.system_prompt": task.system_prompt,
        "ar.temperature": 0,
        "ar.max_tokens": case.get("max_new_tokens", 1),
        "dit.steps": case.get("steps", 1),
        "dit.guidance": case.get("guidance_scale", 1),
        "dit.size": size if size == "auto" else f"{size[1]}x{size[0]}",
    }
    for stage in ("ar", "dit"):
        settings |= {f"{stage}.engine": "native", f"{stage}.model": CHECKPOINT}
        if case.get("align_to_input"):
            settings[f"{stage}.options.align_to_input"] = "true"
    if case["images"]:
        settings["data.path"] = DATA / case["images"][0]
    if case.get("cot_text"):
        settings |= {"+bot_task": "recaption", "+topology": "ar_dit", "ar.options.case": case["name"]}
        settings["ar.engine"] = "tests.native.test_command_line.GivenReasoning"
    return [f"{key}={value}" for key, value in settings.items()]


@pytest.mark.parametrize(
    "name", [name if name == IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_the_command_gives_the_stored_text_and_picture(name, tmp_path):
    case = CASES[name]
    command = [sys.executable, "-m", "jobs.generate", *settings_of(case), f"output.dir={tmp_path / 'run'}"]
    process = subprocess.run(command, cwd=DATA.parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    (row,) = pq.read_table(tmp_path / "run/data").to_pylist()
    if "text_stage" in case:
        assert row["reply"].startswith(case["text_stage"]["generated_text"])
    if png := case.get("image_stage", {}).get("png"):
        assert levels_apart(Image.open(io.BytesIO(row["image"]["bytes"])), open_image(png)) <= 1
