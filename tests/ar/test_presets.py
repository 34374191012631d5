"""Each preset, through the command line, on a tiny instance of its real class."""

import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from tests.ar import tiny


def generate(folder, rows, *settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = [f"data.path={folder / 'rows.jsonl'}", f"output.dir={folder / 'run'}"]
    command = [sys.executable, "-m", "jobs.generate", "ar.max_tokens=12", *paths, *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stderr
    return pq.read_table(folder / "run/data").sort_by("row").to_pylist()


@pytest.mark.vision
@pytest.mark.parametrize(("preset", "kind"), [("qwen3_vl", "qwen3_vl"), ("hunyuan_ocr", "hunyuan_vl")])
def test_a_vision_preset_reads_one_or_several_images(tmp_path, preset, kind):
    model = tiny.vision_model(tmp_path / "model", kind)
    library, requests = tiny.Library(model), tiny.picture_requests()[:12:3]
    rows = []
    for request in requests:
        files = [str(tmp_path / f"{request.seed}-{at}.png") for at in range(len(request.images))]
        for image, file in zip(request.images, files, strict=True):
            image.save(file)
        rows.append({"prompt": request.prompt, "images": files})
    rows.append(rows[0] | {"prompt": f"Read {library.reader.image_token}"})
    *good, bad = generate(tmp_path, rows, "modality=img2text", f"model={preset}", f"ar.model={model}")
    makers = {"repetition_penalty": 1.08} if preset == "hunyuan_ocr" else {}
    assert [row["text"] for row in good] == [library.text(request, **makers) for request in requests]
    assert not makers or [row["text"] for row in good] != [library.text(request) for request in requests]
    assert library.reader.image_token in bad["error"]


@pytest.mark.slow
def test_qwen3_keeps_its_thought_apart_from_its_answer(tmp_path):
    model = tiny.text_model(tmp_path / "model", "qwen3", tiny.ALWAYS_THINKS)
    library, requests = tiny.Library(model), tiny.requests(2)
    rows = [{"prompt": request.prompt} for request in requests]
    stored = generate(tmp_path, rows, "modality=text2text", "model=qwen3", f"ar.model={model}")
    assert [(row["think"], row["text"]) for row in stored] == [
        (library.text(r).strip(), "") for r in requests
    ]
