"""What the general layouts add to a run's columns: scores, the input's columns and pictures, a card."""

import json
import shutil
import tarfile
from dataclasses import replace

import pandas
import pytest
from PIL import Image

import genbatch
from jobs.store import Run, open_store
from tests.evaluation.support import DRAW, WRITE, exported, load, make_run, red, refusal, write_rows
from tests.running.test_stored_runs import STORED

EDIT = (*DRAW, "modality=img2img", "data.mask_column=mask", "data.control_column=depth", "samples=2")
CAPTION = (*WRITE, "modality=img2text", "prompt=say a new caption")
LATE = {
    "phash": 2**64 - 1,
    "hash": 2**62 + 1,
    "tags": ["x"],
    "meta": {"file_name": "/etc/x"},
    "old_file_name": "gone.png",
}


def picture(path, shade):
    Image.new("RGB", (8, 8), (shade,) * 3).save(path)
    return path.name


def shade_of(image):
    return image.convert("L").getpixel((0, 0))


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """Only the last of its rows, which is past those that a loader takes its types from, has every column."""
    folder = tmp_path_factory.mktemp("edits")
    given = {"mask": picture(folder / "mask.png", 255), "depth": picture(folder / "depth.bmp", 99)}
    rows = [
        {
            "prompt": "edit",
            "image": picture(folder / f"{row}.png", row),
            "seed": "theirs",
            "answer": row,
            **given,
        }
        for row in range(4)
    ]
    rows[3] |= LATE | {"answer": "three", "image": ["3.png", "0.png"], "100%s": 0.5, "file_name": "theirs"}
    run = make_run(folder / "run", rows, *EDIT)
    genbatch.open_run(run).score(red)
    return run


@pytest.mark.parametrize("layout", ["jsonl", "parquet", "imagefolder", "webdataset"])
def test_a_dataset_loads_with_scores_the_inputs_columns_and_its_pictures(edited, to, layout):
    exported(edited, layout, to)
    rows = list(load(to))
    if layout == "webdataset":
        rows = [
            row["json"]
            | {"image": row["png"], "mask_image": row["mask.png"], "control_image": row["control.png"]}
            | {"input_images": list(filter(None, [row["input0.png"], row["input1.png"]]))}
            for row in rows
        ]
    opened = (lambda path: Image.open(to / path)) if layout == "jsonl" else (lambda image: image)
    assert [row["score.red"] for row in rows] == [opened(row["image"]).getpixel((0, 0))[0] for row in rows]
    assert [[shade_of(opened(each)) for each in row["input_images"]] for row in rows[1::2]] == [
        [0],
        [1],
        [2],
        [3, 0],
    ]
    assert [shade_of(opened(rows[0][name])) for name in ("mask_image", "control_image")] == [255, 99]
    assert [row["answer"] for row in rows[::2]] == [0, 1, 2, "three"]
    assert rows[0]["input.seed"] == "theirs" and isinstance(rows[0]["seed"], int) and rows[0]["hash"] is None
    last = {"old_file_name": rows[7].get("input.old_file_name.")} | rows[7]
    assert {name: last[name] for name in LATE} == LATE
    assert (last["100%s"], last["input.file_name"], last["input.image"]) == (
        0.5,
        "theirs",
        ["3.png", "0.png"],
    )


def test_an_input_picture_is_copied_once_for_its_row_and_byte_for_byte(edited, to):
    files = [name for name in exported(edited, "jsonl", to) if name.startswith("input_images/")]
    assert len(files) == 4 * 3 + 1
    assert (to / files[0]).read_bytes() == (edited.parent / "0.png").read_bytes()


def test_a_row_in_python_has_its_mask_apart_from_its_input(edited):
    row = next(iter(genbatch.open_run(edited)))
    assert list(map(shade_of, [*row["input_images"], row["mask_image"], row["control_image"]])) == [
        0,
        255,
        99,
    ]


def test_a_recaptioned_corpus_is_picture_new_caption_and_original_key(tmp_path, capsys):
    corpus, names = tmp_path / "corpus.tar", ["0007.jpg", "0008.png", "0009.jpg"]
    with tarfile.open(corpus, "w") as archive:
        for number, name in enumerate(names):
            picture(path := tmp_path / name, 100 * number)
            path.with_suffix(".txt").write_text("old")
            write_rows(path.with_suffix(".json"), [{"url": f"https://example.org/{number}"}])
            for suffix in (path.suffix, ".txt", ".json"):
                archive.add(path.with_suffix(suffix), path.stem + suffix)
    run = make_run(tmp_path / "run", corpus, *CAPTION)

    exported(run, "webdataset", shards := tmp_path / "shards")
    with tarfile.open(shards / "train-000000.tar") as archive:
        assert [name.partition(".")[2] for name in archive.getnames()[:4]] == ["jpg", "json", "txt", "png"]
        assert archive.extractfile(archive.getmembers()[0]).read() == (tmp_path / names[0]).read_bytes()
    assert [(shade_of(row["jpg"] or row["png"]), row["txt"], row["json"]["id"]) for row in load(shards)] == (
        wanted := [
            (0, "a new caption", "0007"),
            (100, "a new caption", "0008"),
            (200, "a new caption", "0009"),
        ]
    )
    exported(run, "imagefolder", folder := tmp_path / "folder")
    rows = load(folder)
    assert [(shade_of(row["image"]), row["text"], row["id"]) for row in rows] == wanted
    assert (rows[2]["input.prompt"], rows[2]["url"]) == ("old", "https://example.org/2")

    exported(run, "jsonl", lone := tmp_path / "captions.jsonl")
    assert len(lone.read_text().splitlines()) == 3 and "pictures are left out" in capsys.readouterr().out


def test_a_picture_that_has_changed_or_gone_is_never_exported_as_the_input(tmp_path, to, capsys):
    (photos := tmp_path / "photos").mkdir()
    for name in "abc":
        picture(photos / f"{name}.png", 1)
    run = make_run(tmp_path / "run", photos, *CAPTION)
    picture(photos / "b.png", 2)
    for layout in ("imagefolder", "sft"):
        assert "needs the pictures of row 1" in refusal(run, layout, to)
    assert len(exported(run, "imagefolder", to, "--partial")) == 4
    assert (
        "Exported 2 samples" in (said := capsys.readouterr().out) and "1 is left out, as the input no" in said
    )

    shutil.rmtree(photos)
    exported(run, "parquet", table := tmp_path / "table")
    assert pandas.read_parquet(table)["input_images"].isna().all()
    assert "For 3 of them, the input pictures are gone" in capsys.readouterr().out


def test_the_card_has_the_model_settings_counts_and_cost_but_no_path_or_secret(drawn, to):
    private = {
        "ar.model": "/home/ada/hidden/served-7b",
        "ar.revision": "C:\\hidden\\served-7b",
        "ar.system_prompt": "The password is hidden.",
        "dit.model": "owner/painter",
        "dit.lora": ["hidden/style.safetensors:0.5", f"owner/style@{'0' * 40}/lora.safetensors"],
        "dit.weights": "hidden/checkpoint-100/unet/",
        "dit.controlnet": "https://ada:hidden@example.org/net?sig=hidden",
        "dit.options": {"eta": 0.5, "headers": {"X-Pass": "hidden"}, "api_key": 123456, "/hidden": 1},
        "data.template": "/hidden/{prompt}",
        "prompt": "这是hidden的句子",
        "ar.stop": ["hidden"],
    }
    Run.open(drawn).amend(lambda manifest: replace(manifest, settings=manifest.settings | private))
    exported(drawn, "imagefolder", to, "--samples", 2)
    card = (to / "README.md").read_text()
    assert not any(word in card for word in ("hidden", "ada:", "123456", str(drawn.parent)))
    for words in ("`served-7b` and `owner/painter`", "has 12 samples", "device-hours", "dit.options.eta=0.5"):
        assert words in card
    assert "dit.lora=[style.safetensors:0.5,owner/style@0" in card and "    seed=0\n" in card


@pytest.mark.parametrize("layout", ["jsonl", "webdataset"])
@pytest.mark.parametrize("cells", [{"by": [{"/home/hidden/a.png": 0.5}]}, {"https://hidden.example": 1}])
def test_no_path_among_the_inputs_keys_reaches_the_card(tmp_path, to, layout, cells):
    exported(make_run(tmp_path / "run", [{"prompt": "a fox", **cells}], *DRAW), layout, to)
    assert "hidden" not in (to / "README.md").read_text()
    (row,) = load(to)
    assert cells.items() <= row.get("json", row).items()


def test_a_mask_of_labels_is_white_where_the_model_repainted(tmp_path, to):
    Image.new("L", (8, 8), 1).save(tmp_path / "labels.png")
    row = {"prompt": "edit", "image": picture(tmp_path / "a.png", 1), "mask": "labels.png", "depth": "a.png"}
    exported(make_run(tmp_path / "run", [row], *EDIT), "parquet", to)
    assert [shade_of(load(to)[0][name]) for name in ("mask_image", "control_image")] == [255, 1]


def test_a_score_whose_code_has_changed_is_not_left_out_in_silence(drawn, to, tmp_path, monkeypatch, capsys):
    (code := tmp_path / "edited_scorer.py").write_text("def one(row): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    genbatch.open_run(drawn).score("edited_scorer.one", name="one")
    code.write_text("def one(row): return 2")
    exported(drawn, "parquet", to)
    assert "The score one is left out" in capsys.readouterr().out
    assert "score.one" not in pandas.read_parquet(to)


def test_a_run_of_the_first_format_is_exported_whole(tmp_path):
    run = shutil.copytree(STORED / "v1", tmp_path / "run")
    exported(run, "jsonl", to := tmp_path / "out", "--partial")
    lines = list(map(json.loads, (to / "results.jsonl").read_text().splitlines()))
    assert [line["id"] for line in lines] == [row["id"] for row in genbatch.open_run(run)]
    assert "did not record" in (to / "README.md").read_text()


@pytest.mark.s3
def test_datasets_and_lone_files_go_to_a_bucket(edited, bucket):
    run = genbatch.open_run(edited)
    run.export("pairs", f"{bucket}/pairs", score="red")
    run.export("imagefolder", f"{bucket}/best", score="red", best=1)
    run.export("openai", f"{bucket}/output.jsonl")
    store = open_store(bucket)
    assert store.names("pairs") == ["README.md", "data"] and len(store.names("best/train/input_images")) == 13
    assert len(store.get("output.jsonl").splitlines()) == 4
