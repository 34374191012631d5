"""The presets as the planner reads them. `test_parity` draws with them."""

import pytest

from jobs.plan.job import resolve
from jobs.plan.points import Invocation, expand
from prompt_utils.errors import SettingsError

DRAWING = ["flux2_klein", "z_image_turbo", "qwen_image", "sana_sprint", "sdxl"]


def planned(name, modality, platform):
    invocation = Invocation(
        [f"model={name}", f"modality={modality}", f"platform={platform}", "data.path=rows.jsonl"]
    )
    return resolve(expand(invocation)[0], invocation).task.dit


@pytest.mark.parametrize("name", [*DRAWING, "qwen_image_edit"])
def test_a_preset_uses_float32_only_on_a_cpu_and_leaves_the_size_to_the_input(name):
    cpu, cuda = (planned(name, "img2img", platform) for platform in ("cpu", "cuda"))
    assert cpu.dtype == "float32" != cuda.dtype
    assert (cuda.engine, cuda.size) == ("diffusers", None)


def test_the_editor_refuses_text2img_before_it_is_downloaded():
    with pytest.raises(SettingsError, match="img2img"):
        planned("qwen_image_edit", "text2img", "cuda")
