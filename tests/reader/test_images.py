import base64
import json

import numpy as np
import pytest
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngInfo

from jobs.reader.formats import text
from jobs.reader.images import EmbeddedPicture
from prompt_utils.errors import RowError
from tests.reader.inputs import (
    BLUE,
    GREEN,
    RED,
    causes,
    colours,
    encoded,
    jsonl,
    png,
    rows_of,
    seen,
    tar,
    write,
)

WHITE, GREY = (255, 255, 255), (128, 128, 128)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(flat("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (encoded(flat("RGB", BLUE).convert("P"), "GIF"), BLUE),
        (encoded(flat("P", 0), transparency=0), WHITE),
        (encoded(flat("RGBA", (0, 0, 0, 0))), WHITE),
        (encoded(flat("LA", (0, 127))), GREY),
        (encoded(flat("I;16", 32896)), GREY),
        (encoded(flat("I;16B", 32896), "TIFF"), GREY),
        (encoded(flat("F", 0.5), "TIFF"), GREY),
        (encoded(flat("1", 1)), WHITE),
    ],
    ids=["cmyk", "palette", "palette-alpha", "alpha", "grey-alpha", "16-bit", "big-endian", "float", "1-bit"],
)
def test_a_picture_loads_as_a_person_sees_it(data, colour):
    image = EmbeddedPicture(data).load()
    assert image.mode == "RGB"
    assert image.getpixel((0, 0)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_rotated_photo_is_turned_upright(format):
    stored = Image.new("RGB", (64, 32), RED)
    stored.paste(BLUE, (32, 0, 64, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    image = EmbeddedPicture(encoded(stored, format, exif=exif)).load()
    assert image.size == (32, 64)
    assert image.getpixel((16, 8)) + image.getpixel((16, 56)) == pytest.approx(RED + BLUE, abs=8)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_picture_names_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    write(tmp_path / "cut.jpg", encoded(noise, "JPEG")[:-500])
    write(tmp_path / "page.png", "<html>Not found</html>")
    write(tmp_path / "huge.pgm", b"P5 12000 12000 255\n")
    expected = {"cut.jpg": "truncated image", "page.png": "unreadable image", "huge.pgm": "image too large"}
    expected["gone.png"] = "missing image"
    rows = rows_of(jsonl(tmp_path / "p.jsonl", *({"image": name} for name in expected)), "Say.", images=True)
    for row, (name, cause) in zip(rows, expected.items(), strict=True):
        with pytest.raises(RowError, match=f"^{cause}: .*{name}"):
            row.images[0].load()
    assert [row.images[0].problem() for row in rows] == [None] * 3 + [f"missing image: {tmp_path}/gone.png"]


def test_a_cell_may_name_list_or_hold_pictures(tmp_path):
    write(tmp_path / "r.png", png(RED))
    write(tmp_path / "root/r.png", png(GREEN))
    blue = base64.b64encode(png(BLUE)).decode()
    cells = ["r.png", str(tmp_path / "r.png"), f"['r.png', '{blue}']", blue, ""]
    path = write(tmp_path / "p.tsv", "question\timage\n" + "".join(f"What?\t{cell}\n" for cell in cells))
    rows = rows_of(path, images=True)
    assert [colours(row.images) for row in rows] == [[RED], [RED], [RED, BLUE], [BLUE], []]
    assert causes(rows) == [None] * 4 + ["missing image"]
    assert not any(blue[:20] in row.source for row in rows)
    rooted = rows_of(path, images=True, image_root=str(tmp_path / "root"))
    assert [colours(row.images) for row in rooted[:2]] == [[GREEN], [RED]]
    assert not any(row.images or row.error for row in rows_of(path))


def test_a_png_may_carry_a_large_workflow():
    notes = PngInfo()
    notes.add_text("workflow", "node " * 500_000, zip=True)
    assert colours([EmbeddedPicture(encoded(flat("RGB", RED), pnginfo=notes))]) == [RED]


def test_a_cell_may_name_the_row_that_holds_its_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARS", 10)
    red, blue = (base64.b64encode(png(colour)).decode() for colour in (RED, BLUE))
    cells = {3: red, 1003: 3, 1004: 4, 4: blue, 5: 77}
    lines = "".join(f"{index}\tWhat?\t{cell}\n" for index, cell in cells.items())
    *rows, lost = rows_of(write(tmp_path / "p.tsv", "index\tquestion\timage\n" + lines), images=True)
    assert [(row.id, *colours(row.images)) for row in rows] == [
        ("3", RED),
        ("1003", RED),
        ("1004", BLUE),
        ("4", BLUE),
    ]
    assert lost.images[0].problem().startswith("missing image")


def test_a_digest_is_of_the_bytes_that_were_decoded_and_a_stamp_follows_the_file(tmp_path):
    write(tmp_path / "a.png", png(RED))

    def picture():
        return rows_of(tmp_path, "Say.", images=True)[0].images[0]

    loaded = picture()
    stamp, _ = loaded.stamp(), loaded.load()
    write(tmp_path / "a.png", png(BLUE) + b"longer")
    assert loaded.digest() == EmbeddedPicture(png(RED)).digest() != picture().digest()
    assert (picture().stamp() != stamp, EmbeddedPicture(b"").stamp()) == (True, None)


def paged(format, *page_colours):
    first, *others = (flat("RGB", colour) for colour in page_colours)
    return encoded(first, format, save_all=True, append_images=others)


@pytest.mark.parametrize("packed", [False, True])
def test_each_page_of_a_document_is_a_row(tmp_path, packed):
    files = {"a.pdf": paged("PDF", RED, BLUE), "b.tif": paged("TIFF", GREEN, RED, BLUE)}
    files |= {"c.tif": paged("TIFF", RED), "d.pdf": b"%PDF-1.4 cut"}
    for name, content in ({"docs.tar": tar(files)} if packed else files).items():
        write(tmp_path / name, content)
    *rows, broken = rows_of(tmp_path, "Read it.", images=True)
    assert [row.page for row in rows] == [1, 2, 1, 2, 3, None]
    assert (rows[1].id, json.loads(rows[1].source)["page"]) == ("a#page=2" if packed else "a.pdf#page=2", 2)
    assert rows[3].file == ("docs.tar" if packed else "b.tif")
    pictures = [row.images[0] for row in rows]
    for picture, colour in zip(pictures, [RED, BLUE, GREEN, RED, BLUE, RED], strict=True):
        assert picture.load().getpixel((4, 4)) == pytest.approx(colour, abs=4)
    assert pictures[0].load().size == (23, 23)  # 8 points at 200 dots an inch.
    assert len({picture.digest() for picture in pictures}) == 6
    with pytest.raises(RowError, match=r"^unreadable image: .*d\.pdf"):
        broken.images[0].load()


def test_a_tiffs_thumbnail_is_not_a_page(tmp_path):
    thumbnail = flat("RGB", BLUE)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    write(tmp_path / "a.tif", encoded(flat("RGB", RED), "TIFF", save_all=True, append_images=[thumbnail]))
    assert seen(rows_of(tmp_path, "Say.", images=True)) == [("a.tif", "Say.", [RED])]


def test_a_cell_that_names_a_document_must_name_its_page(tmp_path):
    write(tmp_path / "b.tif", paged("TIFF", RED, BLUE))
    path = jsonl(
        tmp_path / "p.jsonl", {"prompt": "Read.", "images": ["b.tif#page=2", "b.tif", "b.tif#page=3"]}
    )
    second, whole, past = rows_of(path, images=True)[0].images
    assert colours([second]) == [BLUE]
    with pytest.raises(RowError, match=r"^several pages"):
        whole.load()
    with pytest.raises(RowError, match="no page 3"):
        past.load()
