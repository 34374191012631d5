import json
from pathlib import Path

import pytest

from jobs import export, generate
from jobs.store import Run
from jobs.store.parts import best_records, encode_part
from prompt_utils.errors import SettingsError

ENGINE = "tests.evaluation.engine.Engine"
DRAW = ("modality=text2img", f"dit.engine={ENGINE}", "dit.model=painter")
WRITE = ("modality=text2text", f"ar.engine={ENGINE}")
JUDGE = (f"ar.engine={ENGINE}", "ar.model=judge")


def chunks_from_row_4(run):
    return [chunk.name for chunk in run.grid if chunk.rows.start >= 4]


def lose_rows_from_4(directory):
    run = Run.open(directory)
    run.directory.delete(map(run.part_key, chunks_from_row_4(run)))


def redraw_rows_from_4(run, like):
    """As if their files had been lost, and made again on a device that rounds otherwise."""
    for chunk in chunks_from_row_4(run):
        footer, batches = run.load_part(chunk)[0].footer, like.load_part(chunk)[0].batches
        run.directory.put(run.part_key(chunk), encode_part(best_records(batches), footer))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_run(directory, rows, *overrides):
    """`rows` go into a file beside the run, unless they are a path already."""
    data = rows if isinstance(rows, Path) else write_rows(directory.with_suffix(".jsonl"), rows)
    assert generate.main([*overrides, f"data.path={data}", f"output.dir={directory}"]) in (0, 3)
    return directory


def run_main(command, *arguments):
    return command.main(list(map(str, arguments)))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def exported(run, layout, to, *options):
    assert run_main(export, run, "--layout", layout, "--to", to, *options) == 0
    return files_in(to)


def refusal(run, layout, to, *options):
    before = files_in(to.parent)
    with pytest.raises(SettingsError) as raised:
        exported(run, layout, to, *options)
    assert files_in(to.parent) == before
    return str(raised.value)


def load(folder):
    import datasets

    return datasets.load_dataset(str(folder), split="train", cache_dir=str(folder.parent / "cache"))


def results(*samples):
    """A prompt for which the engine gives these results, one for each sample."""
    return f"results {json.dumps(samples)}"


def number(row):
    """A score: the number that a reply starts with."""
    return float(row["text"].split()[0])


def page_data(folder):
    page = (folder / "index.html").read_text()
    return json.loads(page.split('type="application/json">')[1].split("</script>")[0])


def red(row):
    return row["image"].getpixel((0, 0))[0]


def green(row):
    """The engine paints the guidance there."""
    return row["image"].getpixel((0, 0))[1]


def counts(line):
    return line["scored"], line["failed"], line["missing"], line["unscored"]
