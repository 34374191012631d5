"""Four workers, one of them five times slower, against a perfect split of the same work."""

import os

from benchmarks.inputs import photo, write_rows
from benchmarks.race import genbatch, run, scratch

ROWS, SECONDS, SLOWDOWN, WORKERS = 553, 0.25, 5, 4


def main() -> None:
    with scratch() as folder:
        os.environ["BENCHMARK_PHOTOS"] = str(folder)
        photo(0).save(folder / "0.bmp")
        data = write_rows(folder / "rows.jsonl", [{"prompt": "a cat"}] * ROWS)
        options = f"dit.options={{seconds:{SECONDS},slowdown:{SLOWDOWN},marker:'{folder}/slow'}}"
        engine = "dit.engine=benchmarks.free_engine.SleepingEngine"
        job = genbatch("modality=text2img", engine, options, f"data.path={data}", f"workers={WORKERS}")
        whole, *_ = run(job(folder / "out")[0])
    perfect = ROWS * SECONDS / (WORKERS - 1 + 1 / SLOWDOWN)
    print(f"{whole:.1f} s with start-up, against a perfect {perfect:.1f} s: {whole / perfect - 1:+.1%}")


if __name__ == "__main__":
    main()
