"""One run never holds the replies of two adapters."""

from pathlib import Path

import pytest

from pipelines.contract import Request
from tests.ar import tiny

pytestmark = pytest.mark.slow


def test_a_sweep_of_adapters_keeps_each_at_the_files_that_it_began_with(job, hub):
    model = tiny.text_model(job.folder / "model")
    first, second = (Path(tiny.adapter(model, job.folder / f"adapter{seed}", seed)) for seed in (0, 1))

    def push(folder):
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        hub.push(files | {"checkpoint-1/adapter_model.safetensors": b"another"})

    def sweep(*overrides):
        settings = "+modality=text2text", f"ar.model={model}", "ar.engine=transformers", "ar.max_tokens=12"
        process = job.start("-m", *settings, "ar.lora=null,adapter0,owner/style", *overrides)
        return process.communicate()[0], process.returncode

    job.write(["red", "two blue circles"])
    push(first)
    assert sweep("data.limit=1")[1] == 0
    push(second)
    assert sweep()[1] == 0
    library = {lora: tiny.Library(model, lora) for lora in (None, first)}
    for pattern, lora in ("*null*", None), ("*adapter0*", first), ("*style*", first):
        rows = job.rows(next(job.out.glob(pattern)))
        assert [row["text"] for row in rows] == [
            library[lora].text(Request((0, 0), 0, prompt)) for prompt in ("red", "two blue circles")
        ]
    (first / "adapter_model.safetensors").write_bytes((second / "adapter_model.safetensors").read_bytes())
    output, code = sweep()
    assert code == 2 and "ar.lora: the files have changed" in output
