"""Masks and control pictures."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jobs.reader.hashing import input_hash, pictures_of
from prompt_utils.errors import RowError, SettingsError
from tests.reader.inputs import BLUE, RED, causes, colours, encoded, jsonl, png, rows_of, write

ROW = {"prompt": "a cat", "image": "a.png"}


def edits(path, **settings):
    return rows_of(path, images=True, draws=True, **settings)


@pytest.mark.parametrize("name", ["mask", "Mask Path", "mask_image"])
def test_an_unclaimed_mask_column_is_a_question_wherever_it_first_appears(tmp_path, name):
    late = jsonl(tmp_path / "late.jsonl", *[ROW] * 1001, ROW | {name: "m.png"})
    table = write(
        tmp_path / "late.csv", f"prompt,image,{name}\n" + "a cat,a.png,\n" * 1001 + "a cat,a.png,m.png\n"
    )
    for path in (late, table):
        with pytest.raises(SettingsError, match=f"line 100[23] has '{name}'.*data.mask_column=none"):
            edits(path)
        assert not any(row.conditions or row.error for row in edits(path, mask_column="none"))
        assert causes(edits(path, mask_column=name))[-2:] == ["missing mask picture", None]


def test_a_mask_column_that_is_empty_used_or_of_no_use_is_no_question(tmp_path):
    assert edits(jsonl(tmp_path / "empty.jsonl", ROW | {"mask": None}))
    path = jsonl(tmp_path / "rows.jsonl", ROW | {"mask": "a carnival mask"})
    assert edits(path, template="{prompt} in {mask}")
    assert rows_of(path, draws=True) and rows_of(path, images=True)


def test_a_control_picture_inside_parquet_is_read_though_the_modality_takes_none(tmp_path):
    table = {"text": ["a cat"], "image": [{"bytes": png(RED)}], "edges": [{"bytes": png(BLUE)}]}
    pq.write_table(pa.table(table), tmp_path / "rows.parquet")
    (row,) = rows_of(tmp_path / "rows.parquet", draws=True, control_column="edges")
    assert (row.images, colours(pictures_of(row, 0))) == ((), [BLUE])


def test_the_input_hash_covers_each_pictures_bytes_and_its_role(tmp_path):
    write(tmp_path / "a.png", png(RED))
    path, hashes = jsonl(tmp_path / "rows.jsonl", ROW | {"b": "b.png"}), set()
    for colour in (RED, BLUE):
        write(tmp_path / "b.png", png(colour))
        for role in ({"mask_column": "b"}, {"control_column": "b"}, {"image_column": ["image", "b"]}):
            hashes.add(input_hash(edits(path, **role)[0], 0))
    assert len(hashes) == 6


def mask_from(tmp_path, image):
    write(tmp_path / "m.png", encoded(image))
    (row,) = edits(jsonl(tmp_path / "rows.jsonl", ROW | {"mask": "m.png"}), mask_column="mask")
    return row.conditions["mask"].load()


@pytest.mark.parametrize(
    ("mode", "black", "white"),
    [
        *[("L", 0, 255), ("1", 0, 1), ("L", 0, 1), ("I;16", 0, 1), ("I;16", 0, 255), ("I;16", 0, 65535)],
        *[(mode, "black", "white") for mode in ("RGB", "RGBA", "P")],
    ],
)
def test_masks_as_people_save_them_are_the_same_mask(tmp_path, mode, black, white):
    image = Image.new("RGB" if mode == "P" else mode, (2, 1), black)
    image.paste(Image.new(image.mode, (1, 1), white), (1, 0))
    assert mask_from(tmp_path, image.quantize(2) if mode == "P" else image).tobytes() == b"\0\xff"


def strip(*pixels):
    return Image.frombytes("RGBA", (len(pixels), 1), bytes(level for pixel in pixels for level in pixel))


def grey(level, alpha):
    return level, level, level, alpha


@pytest.mark.parametrize(
    ("pixels", "levels"),
    [
        ([grey(0, 0), grey(255, 128), grey(255, 255)], [0, 128, 255]),  # Strokes on an empty layer.
        ([grey(0, 0), grey(0, 255), grey(255, 255)], [0, 0, 255]),  # A margin.
        ([grey(255, 0), grey(0, 255)], [255, 0]),  # A hole.
        ([grey(0, 254), grey(255, 255)], [0, 255]),
        ([grey(0, 100), grey(255, 100)], [0, 255]),
    ],
)
def test_a_transparent_mask_is_taken_where_its_colours_tell(tmp_path, pixels, levels):
    for mode in ("RGBA", "LA"):
        assert list(mask_from(tmp_path, strip(*pixels).convert(mode)).tobytes()) == levels


@pytest.mark.parametrize(
    "pixels",
    [
        [grey(0, 0), grey(0, 0)],
        [grey(0, 0), grey(0, 255)],
        [grey(255, 0), grey(255, 255)],
        [grey(255, 0), grey(0, 255), grey(255, 255)],
        [grey(0, 0), (*RED, 255), grey(255, 255)],  # A photo with a hole, or a cut-out.
    ],
)
def test_any_other_is_not_guessed_at(tmp_path, pixels):
    with pytest.raises(RowError, match=r"transparent mask: .*white on black"):
        mask_from(tmp_path, strip(*pixels))
