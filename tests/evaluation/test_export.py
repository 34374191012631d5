import hashlib
import io
import json
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

from jobs import export
from jobs.evaluation.export import benchmarks, general, shards
from jobs.evaluation.export.layout import file_name
from jobs.evaluation.export.write import LAYOUTS
from jobs.evaluation.records import PUBLIC_COLUMNS
from jobs.store import Run
from prompt_utils.errors import RowError
from tests.evaluation.conftest import HOSTILE, ROWS
from tests.evaluation.support import (
    DRAW,
    WRITE,
    exported,
    files_in,
    load,
    lose_rows_from_4,
    make_run,
    refusal,
    run_main,
)


def stored_images(run):
    return [record["image"]["bytes"] for record in Run.open(run).records() if record["image"]]


def test_geneval_has_one_json_object_a_folder_and_no_null_keys(drawn, to):
    files = exported(drawn, "geneval", to)
    assert files[:5] == ["00000/metadata.jsonl", *(f"00000/samples/000{n}.png" for n in range(4))]
    metadata = [json.loads((to / name).read_text()) for name in files if name.endswith("jsonl")]
    assert metadata == [{key: value for key, value in row.items() if value is not None} for row in ROWS]
    assert [(to / name).read_bytes() for name in files if name.endswith("png")] == stored_images(drawn)


def test_geneval_refuses_rows_that_are_not_its_own(rough, to):
    assert "row 0: GenEval needs include" in refusal(rough, "geneval", to, "--partial")


def test_dpg_grids_are_in_the_order_that_the_scorer_crops(drawn, to, capsys):
    assert exported(drawn, "dpg", to) == sorted(f"{row['id']}.png" for row in ROWS)
    grid = Image.open(to / "007.png")
    tiles = [grid.crop((x, y, x + 8, y + 8)).tobytes() for y in (0, 8) for x in (0, 8)]
    assert grid.size == (16, 16)
    assert tiles == [Image.open(io.BytesIO(data)).tobytes() for data in stored_images(drawn)[:4]]
    assert "--resolution 8 --pic-num 4" in capsys.readouterr().out


def test_dpg_refuses_unequal_or_oblong_tiles(tmp_path, to):
    rows = [{"prompt": "p", "w": w, "h": h} for w, h in [(8, 8), (16, 8), (16, 16)]]
    run = make_run(tmp_path / "run", rows, *DRAW, "data.width_column=w", "data.height_column=h")
    assert "expects samples=4" in refusal(run, "dpg", to)
    message = refusal(run, "dpg", to, "--samples", 1)
    assert "row 1 sample 0 is 16x8" in message and "row 2 sample 0 is 16x16" in message


def test_compbench_names_hold_the_original_prompt_and_a_global_counter(tmp_path, to):
    rows = [{"prompt": "A red kite, and a cup."}, {"prompt": "two cups"}]
    run = make_run(tmp_path / "run", rows, *DRAW, "samples=10", "data.template=photo of {prompt}")
    names = [f"samples/{rows[number // 10]['prompt']}_{number:06d}.png" for number in range(20)]
    assert exported(run, "compbench", to) == names
    assert "by position" in refusal(run, "compbench", tmp_path / "other", "--partial")


def test_wise_is_named_by_unpadded_prompt_id_and_records_its_prompt_file(drawn, to):
    assert "--samples 1" in refusal(drawn, "wise", to)
    names = exported(drawn, "wise", to, "--samples", 1)
    assert names == ["1.png", "20.png", "3.png", "4.png", "5.png", "6.png", "prompt_file.json"]
    assert (to / "1.png").read_bytes() == stored_images(drawn)[4]
    prompts = Path(Run.open(drawn).manifest.data["path"]).read_bytes()
    assert json.loads((to / "prompt_file.json").read_text())["sha256"] == hashlib.sha256(prompts).hexdigest()


def test_imgedit_is_named_by_the_keys_of_its_json_and_is_always_png(tmp_path, to):
    Image.new("RGB", (8, 8)).save(tmp_path / "cat.jpg")
    (tmp_path / "edits.json").write_text(json.dumps({"1082": {"id": "cat.jpg", "prompt": "make it blue"}}))
    edit = ("modality=img2img", "data.image_column=id", "output.image_format=webp")
    run = make_run(tmp_path / "run", tmp_path / "edits.json", *DRAW, *edit)
    assert exported(run, "imgedit", to) == ["1082.png"]
    assert Image.open(to / "1082.png").format == "PNG"


def test_flat_holds_the_stored_bytes_and_nothing_else(rough, to, capsys):
    files = exported(rough, "flat", to, "--partial")
    assert all(name.endswith(".jpg") for name in files)
    assert [(to / name).read_bytes() for name in files] == stored_images(rough)
    assert "2 are left out" in capsys.readouterr().out
    assert ".zip" in refusal(rough, "flat", to.parent / "a.zip.d", "--partial")


def test_imagefolder_loads_with_every_row_and_text_stays_text(drawn, to):
    exported(drawn, "imagefolder", to)
    loaded = load(to)
    assert [(row["id"], row["prompt"]) for row in loaded][::4] == [(r["id"], r["prompt"]) for r in ROWS]
    assert [row["image"].tobytes() for row in loaded] == [
        Image.open(io.BytesIO(data)).tobytes() for data in stored_images(drawn)
    ]


def test_webdataset_loads_with_every_row_across_shards(drawn, to, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    card, *tars = exported(drawn, "webdataset", to)
    loaded = load(to)
    assert card == "README.md" and len(tars) > 1 and len(loaded) == 24
    assert (
        loaded[0]["json"]["id"] == "007"
        and loaded[4]["txt"] == "一只风筝"
        and loaded[0]["png"].size == (8, 8)
    )
    with tarfile.open(to / tars[0]) as archive:
        assert archive.extractfile(archive.getmembers()[0]).read() == stored_images(drawn)[0]


def test_tables_keep_failed_rows_in_input_order(rough, to, tmp_path, capsys):
    records = list(Run.open(rough).records())
    for record in records:
        del record["failed_in"], record["input_hash"], record["input_stamp"]
        record["tag"] = json.loads(record["source"])["tag"]
    assert exported(rough, "parquet", to) == ["_README.md", "train-000000.parquet"]
    assert pq.read_table(to).to_pylist() == records
    assert load(to)[0]["image"].size == (8, 8)
    assert "2 of them failed" in capsys.readouterr().out

    exported(rough, "jsonl", folder := tmp_path / "lines")
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_bytes().splitlines()]
    assert [line | {"image": None} for line in lines] == [record | {"image": None} for record in records]
    assert [(folder / line["image"]).read_bytes() for line in lines if line["image"]] == stored_images(rough)


def test_jsonl_is_what_json_itself_writes_for_any_text(tmp_path, to):
    texts = [HOSTILE, 'a\n"b",\r\n\\n %s {} \0 猫😀', "refuse", "null"]
    run = make_run(tmp_path / "run", [{"prompt": text} for text in texts], *WRITE, "samples=2")
    exported(run, "jsonl", to)
    lines = (
        json.dumps(record, ensure_ascii=False) + "\n" for record in Run.open(run).records(PUBLIC_COLUMNS)
    )
    assert (to / "results.jsonl").read_bytes() == "".join(lines).encode()


@pytest.mark.parametrize("limit", [1, 3_000, 20_000])
def test_parquet_shards_hold_every_row_once_wherever_they_are_cut(drawn, to, monkeypatch, limit):
    monkeypatch.setattr(shards, "SHARD_BYTES", limit)
    files = [pq.read_table(to / name, columns=PUBLIC_COLUMNS) for name in exported(drawn, "parquet", to)[1:]]
    assert len(files) > 1 and all(map(len, files))
    assert [row for file in files for row in file.to_pylist()] == list(
        Run.open(drawn).records(PUBLIC_COLUMNS)
    )
    exported(drawn, "parquet", lone := to.with_suffix(".parquet"))
    assert lone.is_file() and len(pq.read_table(lone)) == 24


def test_a_text_run_goes_to_a_file_of_that_name_but_to_no_image_layout(answered, tmp_path):
    exported(answered, "jsonl", tmp_path / "answers.jsonl")
    assert json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[1])["text"] == "5"
    assert "drew none" in refusal(answered, "flat", tmp_path / "out")


def test_a_sweep_gets_a_folder_for_each_point(swept, to):
    exported(swept, "flat", to)
    assert {point.name: len(files_in(point)) for point in to.iterdir()} == dict.fromkeys(
        (point.name for point in swept.glob("dit*")), 12
    )


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("sft", "pairs")])
def test_an_incomplete_run_is_refused_with_a_list(drawn, to, layout):
    lose_rows_from_4(drawn)
    message = refusal(drawn, layout, to, "--samples", 1)
    assert "row 4: 1 of 1 samples missing\n  row 5:" in message and "jobs.generate" in message


def test_failed_rows_and_bad_or_colliding_names_are_refused_with_a_list(rough, to):
    assert "row 1 (id 'same') sample 0: refused" in refusal(rough, "flat", to)
    message = refusal(rough, "dpg", to, "--partial", "--samples", 1)
    assert "row 0: '../../up' cannot be a file name" in message
    assert "row 3: 'same.png' is also the name of row 2" in message
    assert "row 4: 'a.b' cannot be a file name" in message


@pytest.mark.parametrize(
    "stem", ["", " ", "..", ".x", "/etc/x", "a/b", "a\\b", "a\0", "a\nb", "é" * 126, "a_b"]
)
def test_text_that_is_no_plain_file_name_is_refused(stem):
    with pytest.raises(RowError):
        file_name(stem, ".png", forbidden="_")


def test_a_used_destination_or_one_inside_the_run_is_refused(drawn, to):
    to.mkdir()
    assert len(exported(drawn, "flat", to)) == 24
    assert "is not empty: it holds 0000" in refusal(drawn, "flat", to)
    assert "inside the run" in refusal(drawn, "flat", drawn / "flat")


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize(("layout", "module"), [("flat", general), ("geneval", benchmarks)])
def test_a_failure_midway_leaves_nothing(drawn, to, existed, layout, module, monkeypatch):
    def fill_the_disk(path, contents, write=general.write_new):
        write(path, contents)
        if "03_" in path.name or path.parent.name == "00005":
            raise OSError("No space left on device")

    monkeypatch.setattr(module, "write_new", fill_the_disk)
    if existed:
        to.mkdir()
    before = sorted(to.parent.rglob("*"))
    with pytest.raises(OSError):
        exported(drawn, layout, to)
    assert sorted(to.parent.rglob("*")) == before


def test_benchmark_columns_are_found_in_any_letter_case(tmp_path):
    rows = [{"Prompt_ID": 7, "Prompt": "a fox"}]
    run = make_run(tmp_path / "run", rows, *DRAW, "data.template=A photo of {prompt}")
    for layout, name in {"wise": "7.png", "compbench": "samples/a fox_000000.png"}.items():
        assert run_main(export, run, "--layout", layout, "--to", tmp_path / layout, "--samples", 1) == 0
        assert name in files_in(tmp_path / layout)
