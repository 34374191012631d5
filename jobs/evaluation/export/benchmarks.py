"""The folders that benchmarks' own scorers read. Most of them misread a wrong one without a word."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from jobs.evaluation.background import Background
from jobs.evaluation.export.layout import Layout, Written, as_png, file_name, write_new
from jobs.evaluation.export.samples import Samples
from jobs.evaluation.inputs import Inputs
from jobs.evaluation.records import Record, by_row, open_image, records_in
from jobs.reader.columns import match_column
from jobs.reader.finished_rows import first_changed_row
from jobs.store import Run
from jobs.store.images import encode_image
from prompt_utils.errors import RowError

COMPBENCH_SAMPLES = 10


def _write_rows(write: Callable[[list[Record]], None], batches: Samples) -> None:
    """`write` gets each row's samples, in any order of rows."""
    with closing(Background()) as background:
        for samples in by_row(records_in(batches)):
            background.run(write, samples)


def _save_pngs(place: Callable[[Run, Record], str], run: Run, to: Path, samples: list[Record]) -> None:
    for record in samples:
        write_new(to / place(run, record), as_png(record))


def _write_pngs(place: Callable[[Run, Record], str], batches: Samples, to: Path) -> Written:
    _write_rows(partial(_save_pngs, place, batches.run, to), batches)
    return Written()


def _geneval_place(run: Run, record: Record) -> str:
    _geneval_metadata(record["source"])
    return f"{record['row']:05d}/samples/{record['sample']:04d}.png"


@lru_cache(maxsize=32)  # A row's samples share it.
def _geneval_metadata(source: str) -> bytes:
    # The scorer tests whether keys exist, and a Parquet copy of the prompts has nulls for absent ones.
    metadata = _without_nulls(json.loads(source))
    if lacking := [key for key in ("tag", "prompt", "include") if key not in metadata]:
        raise RowError(f"GenEval needs {', '.join(lacking)} in the input row")
    for objects in (metadata["include"], metadata.get("exclude", [])):
        if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
            raise RowError("include and exclude must be lists of objects, as in GenEval's own JSONL file")
    for each in metadata["include"]:
        match each.get("position"):
            case None | [str(), int()]:
                pass
            case position:
                raise RowError(f"position must be a relation and an integer, not {position!r}")
    return f"{json.dumps(metadata)}\n".encode()


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _write_geneval(batches: Samples, to: Path) -> Written:
    def write(samples: list[Record]) -> None:
        _save_pngs(_geneval_place, batches.run, to, samples)
        write_new(to / f"{samples[0]['row']:05d}" / "metadata.jsonl", _geneval_metadata(samples[0]["source"]))

    _write_rows(write, batches)
    return Written()


def _dpg_place(run: Run, record: Record) -> str:
    return file_name(record["id"], ".png", forbidden=".")  # The scorer's key ends at the first dot.


def _write_dpg(batches: Samples, to: Path) -> Written:
    run = batches.run
    count, side = run.manifest.samples, 0

    def write(samples: list[Record]) -> None:
        nonlocal side
        side = samples[0]["width"]  # The checks found it the same in every row.
        write_new(
            to / _dpg_place(run, samples[0]), as_png(samples[0]) if count == 1 else _grid(samples, side)
        )

    _write_rows(write, batches)
    return Written(
        advice=f"Score it with --resolution {side} --pic-num {count}: other values give a wrong score."
    )


def _grid(samples: list[Record], side: int) -> bytes:
    grid = Image.new("RGB", (2 * side, 2 * side))
    for number, record in enumerate(samples):
        grid.paste(open_image(record), (number % 2 * side, number // 2 * side))
    return encode_image(grid, "png")


def _input_cell(record: Record, name: str) -> Any:
    """In any letter case, as the reader finds it."""
    source = json.loads(record["source"])
    return source.get(match_column(name, list(source)))


def _compbench_place(run: Run, record: Record) -> str:
    # The scorer takes the prompt from the name, so it must be the benchmark's and not a template's.
    original = _input_cell(record, "prompt")
    counter = record["row"] * run.manifest.samples + record["sample"]
    prompt = original if isinstance(original, str) else record["prompt"]
    return "samples/" + file_name(prompt, f"_{counter:06d}.png", forbidden="_")


def _write_compbench(batches: Samples, to: Path) -> Written:
    _write_pngs(_compbench_place, batches, to)
    advice = f"Do not run the 3-in-1 scorer on it: that one assumes {COMPBENCH_SAMPLES} images a prompt."
    return Written(advice=None if batches.run.manifest.samples == COMPBENCH_SAMPLES else advice)


def _wise_place(run: Run, record: Record) -> str:
    number = str(_input_cell(record, "prompt_id"))
    if not (number.isascii() and number.isdecimal()):
        raise RowError(f"WISE needs a whole number as the input row's prompt_id, not {number:.40}")
    return file_name(number.lstrip("0") or "0", ".png")


def _write_wise(batches: Samples, to: Path) -> Written:
    run = batches.run
    _write_pngs(_wise_place, batches, to)
    # WISE and WISE_Verified use the same names for different prompts.
    path = Path(run.manifest.data["path"])
    origin = {"name": path.name, "genbatch_digest": run.manifest.input_contents}
    today = Inputs(run).input if path.is_file() else None
    if today and first_changed_row(run, today, remember=False) is None:
        with path.open("rb") as file:
            origin["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    write_new(to / "prompt_file.json", json.dumps(origin, indent=2).encode())
    return Written()


def _imgedit_place(run: Run, record: Record) -> str:
    return file_name(record["id"], ".png")


_benchmark = partial(Layout, is_benchmark=True)

BENCHMARKS = {
    "geneval": _benchmark(
        summary="GenEval: 00000/metadata.jsonl and 00000/samples/0000.png",
        write=_write_geneval,
        place=_geneval_place,
    ),
    "dpg": _benchmark(
        summary="DPG-Bench: ID.png, a 2x2 grid of four samples",
        write=_write_dpg,
        place=_dpg_place,
        samples=(4, 1),
        equal_squares=True,
    ),
    "compbench": _benchmark(
        summary="T2I-CompBench: samples/PROMPT_000000.png, ten for each prompt",
        write=_write_compbench,
        place=_compbench_place,
        samples=tuple(range(COMPBENCH_SAMPLES, 0, -1)),
        allows_gaps=False,
    ),
    "wise": _benchmark(summary="WISE: PROMPT_ID.png", write=_write_wise, place=_wise_place, samples=(1,)),
    "imgedit": _benchmark(
        summary="ImgEdit: ID.png",
        write=partial(_write_pngs, _imgedit_place),
        place=_imgedit_place,
        samples=(1,),
    ),
}
