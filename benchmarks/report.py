"""The report at a size and at ten times that size: building it, and then opening and using it in Chromium."""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import photo, write_rows
from benchmarks.race import scratch
from benchmarks.scale import DRAW, WRITE, command, measure, rows_of

# The settings of each kind of run, and how many samples they make of a prompt.
KINDS = {
    "text, one run": (WRITE, 1),
    "pictures, 5 points": (("-m", *DRAW, "samples=2", "dit.steps=1,2,3,4,5"), 10),
}
# Milliseconds from a control's event until the page is laid out anew.
_CHANGE = """([id, event, value]) => {
    const [control, start] = [document.getElementById(id), performance.now()];
    control.value = value;
    control.dispatchEvent(new Event(event));
    document.body.offsetHeight;
    return performance.now() - start;
}"""
_CHANGES = {
    "the first search": ("search", "input", "dawn 7"),
    "a later search": ("search", "input", "dawn"),
    "a new order": ("order", "change", "lowest"),
}


def build(folder: Path, settings: tuple[str, ...], prompts: int) -> str:
    for number in range(16):
        photo(number, 64).save(folder / f"{number}.bmp")
    data, run = write_rows(folder / "in.jsonl", rows_of(prompts)), folder / "run"
    measure(command("", "generate", *settings, f"data.path={data}", f"output.dir={run}")[1], folder)
    measure(command("", "score", run, "--scorer=builtins.len")[1], folder)
    return measure(command("", "report", run, f"--to={folder}/report")[1], folder)


def use(page_file: Path) -> Iterator[str]:
    from playwright.sync_api import sync_playwright

    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.goto(page_file.as_uri())
        yield f"index.html {page_file.stat().st_size / 1e6:.1f} MB"
        opened = page.evaluate("performance.getEntriesByType('navigation')[0].domContentLoadedEventEnd")
        yield f"opening {opened:.0f} ms"
        for name, change in _CHANGES.items():
            yield f"{name} {page.evaluate(_CHANGE, list(change)):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000, help="the smaller size")
    smaller = parser.parse_args().samples
    for kind, (settings, per_prompt) in KINDS.items():
        for samples in (smaller, smaller * 10):
            with scratch() as folder:
                print(
                    f"{kind:20}{samples:8,} samples, built in{build(folder, settings, samples // per_prompt)}"
                )
                print(f"    {', '.join(use(folder / 'report/index.html'))}", flush=True)


if __name__ == "__main__":
    main()
