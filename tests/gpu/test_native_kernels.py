"""The native engine with the kernels that torch.compile really builds for this platform."""

import pytest
import torch

from pipelines.engines.native import KIND
from tests.native.parity import levels_apart, task
from tests.native.support import SMALL, by_key, foxes


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["fp8", None])
def test_compiled_kernels_draw_what_the_plain_ones_do(quantization):
    def picture(compiled):
        job = task("text2img", dit=SMALL, quantization=quantization, options={"compile": compiled})
        (result,) = by_key(KIND.load(job).stream(foxes(1), job))
        assert result.error is None
        return result.image

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled = picture(True)
    assert any("Compiled" in event.name for event in profile.events())
    # A value that rounds the other way moves by a whole step of FP8.
    assert levels_apart(compiled, picture(False)) <= (16 if quantization else 2)
