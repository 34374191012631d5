import base64
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image, ImageFile

from jobs.reader.images import EmbeddedPicture
from prompt_utils.errors import RowError
from tests.reader.inputs import BLUE, GREEN, RED, causes, colours, encoded, jsonl, png, rows_of, write

WHITE, GREY = (255, 255, 255), (128, 128, 128)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("data", "seen"),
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
def test_a_picture_loads_as_a_person_sees_it(data, seen):
    image = EmbeddedPicture(data).load()
    assert image.mode == "RGB"
    assert image.getpixel((0, 0)) == pytest.approx(seen, abs=1)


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


def test_a_url_is_fetched_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write(tmp_path / "r.png", png(RED))
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in ("r.png", "gone.png")]
        path = jsonl(tmp_path / "p.jsonl", {"prompt": "What?", "images": urls})
        with pytest.raises(RowError, match=r"data\.fetch_urls=true"):
            rows_of(path, images=True)[0].images[0].load()
        there, gone = rows_of(path, images=True, fetch_urls=True)[0].images
        assert (there.problem(), requests) == (None, [])
        assert colours([there]) == [RED]
        with pytest.raises(RowError, match=r"^image not fetched: .*404"):
            gone.load()
        server.shutdown()
