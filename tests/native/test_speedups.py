"""`dit.cache` and `dit.guidance_until` on the native engine."""

from dataclasses import replace

import pytest
import torch

from pipelines.contract import Overrides
from pipelines.engines import engine_kind
from pipelines.engines.native import KIND
from pipelines.hunyuan.attention import Cache, RunAttention
from pipelines.hunyuan.decoder import Decoder
from pipelines.hunyuan.denoise import Canvas, denoise
from pipelines.hunyuan.prompt import Prompt, prefill
from pipelines.hunyuan.relay import relay
from pipelines.speedups import StepCache
from prompt_utils.errors import SettingsError
from tests.native.parity import levels_apart, task
from tests.native.support import SMALL, by_key, foxes

CACHE = "taylor_lite:interval=3:warmup=2"  # It computes steps 0, 1, 3 and 6.


@torch.inference_mode()
def test_skipped_steps_follow_the_line_through_the_last_two_computed(engine, monkeypatch):
    model, head = engine.model, engine.model.image_head
    prefixes, _ = prefill(model.decoder, [Prompt((1, 2, 3)), Prompt((1, 4, 5))], [Cache()] * 2)
    noise = torch.randn(8, 4, 6, generator=torch.Generator().manual_seed(0)).to(model.device)

    def step_from(latents, step):
        """Each branch's velocity, from a canvas with neither setting."""
        plain = Canvas(head, prefixes, latents, 8, 3.0, 3.0)
        plan = model.decoder.plan(RunAttention(plain.runs), plain.positions.repeat(2, 1))
        hidden = model.decoder(torch.cat(plain.tokens(step)), plan).unflatten(0, (2, -1))[:, 1:]
        return head.to_velocity(hidden.unflatten(1, (4, 6)), plain.outward[step])

    canvas = Canvas(head, prefixes, noise, 8, 3.0, 3.0, StepCache.parse(CACHE), guidance_until=0.6)
    latents, known = noise, []
    for step in range(8):
        if step in (0, 1, 3, 6):
            known.append((step, step_from(latents, step)))
        (before, first), (last, second) = known[max(len(known) - 2, 0)], known[-1]
        positive, negative = second + (second - first) * (step - last) / max(last - before, 1)
        latents = latents + canvas.strides[step] * (
            negative + 3 * (positive - negative) if step < 5 else positive
        )

    tokens, run_stage = [], Decoder.run_stage
    monkeypatch.setattr(Decoder, "run_stage", lambda *call: tokens.append(len(call[2])) or run_stage(*call))
    list(relay([denoise(model.decoder, [canvas])], model.decoder.devices))
    torch.testing.assert_close(canvas.latents, latents, atol=1e-3, rtol=1e-3)
    assert tokens == [50, 50, 50, 25]


def test_a_picture_does_not_depend_on_its_batch_or_on_the_point_before(engine, latents_as_pixels):
    plain = task("text2img", "vanilla", dit=SMALL | {"steps": 5, "guidance": 3.0, "batch_size": 3})
    fast = replace(plain, dit=replace(plain.dit, cache=CACHE, guidance_until=0.5))
    rows = foxes(3)
    rows[1].overrides, rows[2].overrides = Overrides(steps=8), Overrides(guidance=1.0)
    (before,) = engine.stream(rows[:1], plain)
    together = by_key(engine.stream(rows, fast))
    for row, result in zip(rows, together, strict=True):
        (alone,) = engine.stream([row], fast)
        assert levels_apart(alone.image, result.image) <= 1
    assert levels_apart(together[0].image, before.image) > 1
    assert list(engine.stream(rows[:1], plain)) == [before]


def test_what_cannot_be_honoured_is_refused_by_name():
    with pytest.raises(SettingsError, match=r"native engine cannot honour dit\.cache=taylor\. Choose from"):
        KIND.check(task("text2img", "vanilla", dit={"cache": "taylor"}))
    with pytest.raises(SettingsError, match=r"dit\.guidance_until: this model runs no negative branch"):
        KIND.load(task("text2img", "vanilla", dit={"guidance": 1.0, "guidance_until": 0.5}))
    for name in ("omni", "openai"):
        for setting, value in {"cache": "taylor_lite", "guidance_until": 0.5}.items():
            dit = {setting: value, "base_url": "http://localhost:1/v1"}
            with pytest.raises(SettingsError, match=f"{name} engine cannot honour dit.{setting}"):
                engine_kind(name).check(task("text2img", "vanilla", dit=dit))


def test_only_what_would_save_work_is_worth_trying():
    def offered(**dit):
        return list(KIND.speedups(task("text2img", "vanilla", dit=dit)))

    assert offered(steps=50, guidance=2.5) == ["dit.cache", "dit.guidance_until"]
    assert offered(steps=50, guidance=1.0) == ["dit.cache"]
    assert offered(steps=4, guidance=2.5) == ["dit.guidance_until"]
