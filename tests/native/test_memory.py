"""When memory runs out, the batches halve and the results stay what they were."""

import weakref
from dataclasses import replace

import pytest
import torch

from pipelines.contract import Overrides
from pipelines.engines import sampling
from pipelines.engines.native import KIND, painter, writer
from pipelines.hunyuan.decoder import Decoder
from pipelines.hunyuan.model import Model
from pipelines.hunyuan.slots import Slots
from pipelines.hunyuan.vae import VaeDecoder
from tests.native.parity import Watch, levels_apart, open_image, task
from tests.native.support import SMALL, by_key, foxes

pytestmark = pytest.mark.usefixtures("latents_as_pixels")


def run_out(monkeypatch, owner, name, when):
    """The call does its work first, and so leaves behind whatever it changes."""
    real = getattr(owner, name)

    def call(*arguments):
        outcome = real(*arguments)
        if when(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return outcome

    monkeypatch.setattr(owner, name, call)


def alive(monkeypatch, module, name):
    """The instances of a class that still hold their memory."""
    instances, real = weakref.WeakSet(), getattr(module, name)

    def make(*arguments):
        instances.add(instance := real(*arguments))
        return instance

    monkeypatch.setattr(module, name, make)
    return instances


def assert_same(results, expected):
    for result, other in zip(by_key(results), expected, strict=True):
        assert replace(result, image=None) == replace(other, image=None) and not result.error
        assert result.image is other.image is None or levels_apart(result.image, other.image) <= 1


def test_the_writing_batch_halves_and_stays_halved(engine, monkeypatch):
    job = task("text2text", ar={"max_tokens": 6, "temperature": 1, "batch_size": 8})
    expected, tried = by_key(engine.stream(foxes(12), job)), []
    run_out(monkeypatch, Slots, "step", lambda _, tokens: tried.append(len(tokens)) or len(tokens) > 2)
    assert_same(engine.stream(foxes(12), job), expected)
    assert tried[:2] == [8, 4] and max(tried[2:]) == 2


def test_the_drawing_batch_halves_and_stays_halved(engine, monkeypatch):
    job = task("text2img", dit=SMALL | {"batch_size": 8, "guidance": 1})
    expected, tried = by_key(engine.stream(foxes(10), job)), []
    run_out(monkeypatch, painter, "denoise", lambda _, batch: tried.append(len(batch)) or len(batch) > 2)
    assert_same(engine.stream(foxes(10), job), expected)
    assert tried == [8, 4] + [2] * 5


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (Model, "picture", 2),
        (Slots, "add", 2),
        (sampling, "draw", 3),
        (Slots, "cache", 2),
        (Model, "noise", 2),
        (VaeDecoder, "__call__", 2),
    ],
)
def test_running_out_at_any_point_changes_no_result(owner, name, call, engine, monkeypatch):
    ar, dit = {"max_tokens": 4, "temperature": 1}, {"size": "120x390", "steps": 1, "guidance": 1}
    job, images = task("img2img", "think", ar=ar, dit=dit), [open_image("images/input_a.png")]
    requests = [replace(request, images=images) for request in foxes(2)]
    expected, calls = by_key(engine.stream(requests, job)), []
    run_out(monkeypatch, owner, name, lambda *_: calls.append(name) or len(calls) == call)
    assert_same(engine.stream(requests, job), expected)
    assert len(calls) > call


def test_the_text_stage_makes_room_for_the_image_stage_and_no_thought_is_written_twice(engine, monkeypatch):
    job = task("text2img", "think", ar={"max_tokens": 3, "batch_size": 4}, dit=SMALL | {"batch_size": 1})
    expected, caches = by_key(engine.stream(foxes(6), job)), alive(monkeypatch, writer, "Slots")
    run_out(monkeypatch, painter, "denoise", lambda *_: sum(slots.own[0].shape[1] for slots in caches) > 2)
    watch = Watch(monkeypatch, handed=(painter.Painter, "_lane"), drafted=(writer.Writer, "_draft"))
    assert_same(engine.stream(foxes(6), job), expected)
    first, second = (rows[0].request.key for rows in watch.inputs("handed")[:2])
    assert first == second and [row.request.key for row in watch.inputs("drafted")].count(first) == 1


def test_several_devices_draw_one_image_at_a_time_if_no_more_fit(monkeypatch):
    job = task("text2img", dit=SMALL | {"steps": 2}, devices=[0, 1, 2])
    engine = KIND.load(job)
    expected, canvases = by_key(engine.stream(foxes(4), job)), alive(monkeypatch, painter, "Canvas")
    run_out(monkeypatch, Decoder, "run_stage", lambda *_: len(canvases) > 1)
    assert_same(engine.stream(foxes(4), job), expected)


def test_a_prompt_that_does_not_fit_fails_alone_and_the_batch_grows_back(engine, monkeypatch):
    job, requests = task("text2text", ar={"max_tokens": 4, "batch_size": 4}), foxes(10)
    expected = by_key(engine.stream(requests, job))
    requests[1].prompt = "z" * 600
    run_out(monkeypatch, Slots, "add", lambda _, cache: len(cache.ids) > 600)
    watch = Watch(monkeypatch, step=(Slots, "step"))
    results = by_key(engine.stream(requests, job))
    assert results.pop(1).error.startswith("out of memory: ")
    assert_same(results, expected[:1] + expected[2:])
    assert max(map(len, watch.inputs("step"))) == 4


@pytest.mark.parametrize("ar", [None, {"max_tokens": 3}])
def test_an_image_that_does_not_fit_fails_alone_and_keeps_its_thought(ar, engine, monkeypatch):
    job, requests = task("text2img", "think", ar=ar, dit=SMALL), foxes(4)
    requests[2].overrides = Overrides(steps=2)
    *expected, last = by_key(engine.stream(requests, job))
    run_out(monkeypatch, painter, "denoise", lambda _, batch: any(canvas.steps == 2 for canvas in batch))
    results = by_key(engine.stream(requests, job))
    failed = results.pop(2)
    assert failed.error.startswith("out of memory: ") and not failed.image
    assert failed.reply == expected.pop().reply
    assert_same(results, [*expected, last])


def test_other_errors_and_those_of_the_feeding_stage_stop_the_engine(engine, monkeypatch):
    def requests():
        yield from foxes(2)
        raise torch.OutOfMemoryError("The other engine is out of memory.")

    job = task("text2text", ar={"max_tokens": 2})
    with pytest.raises(torch.OutOfMemoryError, match="other engine"):
        list(engine.stream(requests(), job))
    monkeypatch.setattr(Slots, "step", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        list(engine.stream(foxes(2), job))
