"""The 18 cases that Tencent's code computed, within the tolerances of their README."""

import hashlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import bias

from pipelines.engines.native import KIND
from pipelines.engines.native.script import Script
from pipelines.hunyuan.attention import Cache
from pipelines.hunyuan.decoder import Decoder, Layer
from pipelines.hunyuan.denoise import Canvas, denoise
from pipelines.hunyuan.image_head import ImageHead
from pipelines.hunyuan.pixels import fit, to_bytes
from pipelines.hunyuan.prompt import Prompt, prefill
from pipelines.hunyuan.relay import relay
from pipelines.hunyuan.slots import Slots
from pipelines.hunyuan.vae import VaeDecoder, VaeEncoder
from prompt_utils.hunyuan import Template
from tests.native.parity import (
    CASES,
    INDEX,
    Watch,
    checkpoint_of,
    levels_apart,
    open_image,
    request_of,
    task_of,
    tensors,
    thought_in,
)

pytestmark = pytest.mark.usefixtures("remembering_vae", "reference_numbers")

TIGHT, LOOSE = 1e-4, 5e-4
OWN_CHECKPOINT = ("t2i_pretrain_template", "t2i_distilled")
CHAINS = [name for name, case in CASES.items() if "text_stage" in case and "image_stage" in case]


def assert_matches(actual, name, tolerance):
    torch.testing.assert_close(
        actual.cpu(), tensors()[name], atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}"
    )


def assert_one_matches(candidates, name, tolerance):
    expected = tensors()[name]
    alike = [candidate.cpu() for candidate in candidates if candidate.shape == expected.shape]
    assert_matches(min(alike, key=lambda candidate: (candidate - expected).abs().max()), name, tolerance)


def remembering(method):
    known = []

    def remembered(self, tensor):
        for seen, outcome in known:
            if seen.shape == tensor.shape and (seen - tensor).abs().max() < TIGHT:
                return outcome
        known.append((tensor, method(self, tensor)))
        return known[-1][1]

    return remembered


@pytest.fixture(scope="module")
def remembering_vae():
    """The VAE is most of the time here and sees one image at a time, so it runs once for each."""
    with pytest.MonkeyPatch.context() as patch:
        for half in (VaeEncoder, VaeDecoder):
            patch.setattr(half, "__call__", remembering(half.__call__))
        yield


@pytest.fixture
def watch(monkeypatch):
    return Watch(
        monkeypatch,
        logits=(Decoder, "logits"),
        embed=(Decoder, "embed"),
        velocity=(ImageHead, "to_velocity"),
        encode=(VaeEncoder, "sample"),
        decode=(VaeDecoder, "__call__"),
    )


@pytest.fixture(scope="module")
def own_engines(tmp_path_factory):
    folders = {name: checkpoint_of(CASES[name], tmp_path_factory.mktemp(name)) for name in OWN_CHECKPOINT}
    return {name: KIND.load(task_of(CASES[name], model=str(folder))) for name, folder in folders.items()}


def check_text(case, result, watch):
    name, stage = case["name"], case["text_stage"]
    assert result.prompt_tokens == len(stage["input_ids"])
    if name in ("think", "recaption"):  # The reference was given a size. Here one is always chosen.
        assert result.reply.startswith(stage["generated_text"] + "<answer><boi><img_size_256><img_ratio_")
    else:
        assert (result.reply, result.output_tokens) == (stage["generated_text"], len(stage["generated_ids"]))
    logits = [row for batch in watch.outputs("logits") for row in batch]
    if "ratio_size" in stage:
        assert result.size == tuple(stage["ratio_size"][::-1])
        assert_one_matches(logits, f"{name}.text.ratio_logits", TIGHT)
    else:
        assert_one_matches(logits, f"{name}.text.last_logits", TIGHT)
    if case["kind"] != "ratio":
        assert_one_matches(logits, f"{name}.text.first_logits", TIGHT)


def check_image(case, result, watch):
    name, stage = case["name"], case["image_stage"]
    velocities = [branch for branches in watch.outputs("velocity") for branch in branches]
    for branch in ("_positive", "_negative") if "negative_ids" in stage else ("",):
        assert_one_matches(velocities, f"{name}.image.velocity0{branch}", LOOSE)
    assert_one_matches(watch.inputs("decode"), f"{name}.image.final_latents", LOOSE)
    pixels = watch.outputs("decode")
    assert_one_matches([image[:, :24, :24] for image in pixels], f"{name}.image.pixels_corner", TIGHT)
    assert_one_matches([F.avg_pool2d(image, 16) for image in pixels], f"{name}.image.pixels_pooled", TIGHT)
    assert result.image.size == tuple(stage["returned_size"][::-1])
    if "png" in stage:
        assert levels_apart(result.image, open_image(stage["png"])) <= 1


def check(case, result, watch):
    assert result.error is None
    for index in range(len(case["images"])):
        assert_one_matches(watch.outputs("encode"), f"{case['name']}.input{index}.latents", TIGHT)
    if "text_stage" in case:
        check_text(case, result, watch)
    if "image_stage" in case:
        check_image(case, result, watch)


# A task cannot ask for a ratio after given reasoning. The tests of the bare model cover that case.
@pytest.mark.parametrize("name", [name for name in CASES if name != "ratio_after_cot"])
def test_each_case_alone(name, engine, own_engines, watch):
    case = CASES[name]
    (result,) = own_engines.get(name, engine).stream([request_of(case)], task_of(case))
    check(case, result, watch)


def test_a_gpu_s_grouped_products_and_causal_attention(engine, watch, gpu_routes, monkeypatch):
    kernels = Watch(monkeypatch, grouped=(F, "grouped_mm"), causal=(bias, "causal_lower_right"))
    check_together(CHAINS, task_of(CASES[CHAINS[-1]]), engine, watch)
    assert kernels.calls.keys() == {"grouped", "causal"}


def as_conversation(case):
    """The case with its system prompt as a message, so that it can share a job with any other."""
    parts = [*({"type": "image"} for _ in case["images"]), {"type": "text", "text": case["prompt"]}]
    messages = [
        {"role": "system", "content": case["system_prompt"] or ""},
        {"role": "user", "content": parts},
    ]
    return replace(request_of(case), messages=messages)


def check_together(names, task, engine, watch, company=()):
    requests = [*company, *(as_conversation(CASES[name]) for name in names)]
    results = {result.key: result for result in engine.stream(requests, task)}
    assert results.keys() == {request.key for request in requests}
    for name in names:
        check(CASES[name], results[request_of(CASES[name]).key], watch)


def stranger(name, **changes):
    request = as_conversation(CASES[name])
    return replace(
        request, key=(99, 0), seed=5, messages=None, prompt="Something else entirely, at length.", **changes
    )


@pytest.mark.parametrize(
    "names",
    [
        ("text2text", "text2text_no_system", "img2text"),
        ("think",),
        ("recaption",),
        ("ratio", "ratio_extra_bucket"),
    ],
    ids="+".join,
)
def test_text_cases_in_a_mixed_batch(names, engine, watch):
    check_together(names, task_of(CASES[names[0]]), engine, watch, [stranger(names[0])])


def test_image_cases_in_one_batch_of_mixed_sizes_guidance_and_inputs(engine, watch):
    names = [name for name, case in CASES.items() if "text_stage" not in case and name not in OWN_CHECKPOINT]
    check_together(names, task_of(CASES[names[0]], batch_size=len(names)), engine, watch)


@pytest.mark.parametrize("name", OWN_CHECKPOINT)
def test_base_and_distilled_cases_in_a_mixed_batch(name, own_engines, watch):
    other = stranger(
        name, overrides=replace(request_of(CASES[name]).overrides, size=(128, 384), steps=1, guidance=4)
    )
    check_together([name], task_of(CASES[name]), own_engines[name], watch, [other])


@pytest.mark.parametrize("kv_reuse", [True, False])
def test_whole_chains_in_a_mixed_batch(kv_reuse, engine, watch):
    check_together(CHAINS, task_of(CASES[CHAINS[-1]], options={"kv_reuse": kv_reuse}), engine, watch)
    # After the last token of thought, each branch's new tokens are embedded row by row.
    positives = sorted(len(ids) for ids in watch.inputs("embed")[-4:-2])
    assert (positives == [1, 1]) if kv_reuse else (min(positives) > 50)


@pytest.mark.parametrize("name", CHAINS)
def test_two_separate_stages_draw_what_the_joined_run_does(name, engine, watch):
    case, task = CASES[name], task_of(CASES[name])
    (written,) = engine.stream([request_of(case)], replace(task, dit=None))
    check_text(case, written, watch)
    thought = replace(thought_in(case["image_stage"]["cot_text"]), size=written.size)
    assert (written.think, written.recaption) == (thought.think, thought.recaption)
    (drawn,) = engine.stream([replace(request_of(case), thought=thought)], replace(task, ar=None))
    check_image(case, drawn, watch)


def prompt_of(case, stage, model, ids="input_ids", stop=None):
    generator = torch.Generator().manual_seed(case.get("seed", 0))
    pictures = []
    for key in case.get("preprocessed", ()):
        files = INDEX["preprocessed"][key]
        pictures.append(
            model.picture(model.features(open_image(files["file"]), open_image(files["vae_png"])), generator)
        )
    starts = [start - 4 for start, _ in stage["full_attention_spans"]]
    return Prompt(tuple(stage[ids][:stop]), dict(zip(starts, pictures, strict=False)))


@torch.inference_mode()
@pytest.mark.parametrize("reuse", [True, False])
def test_every_text_stage_in_one_batch_of_the_bare_model(reuse, engine):
    decoder, cases = engine.model.decoder, [case for case in CASES.values() if "text_stage" in case]
    prompts = [prompt_of(case, case["text_stage"], engine.model) for case in cases]
    (shared,), _ = prefill(decoder, [Prompt(prompts[0].ids if reuse else (0,))], [Cache()])
    caches, hidden = prefill(decoder, prompts, [shared] * len(prompts))
    slots, steps = Slots(decoder, shared), [decoder.logits(hidden)]
    for cache in caches:
        slots.add(cache)
    written = [case["text_stage"]["generated_ids"] for case in cases]
    for step in range(max(map(len, written)) - 1):
        steps.append(decoder.logits(slots.step([ids[step % len(ids)] for ids in written])))
    for slot, (case, ids) in enumerate(zip(cases, written, strict=True)):
        assert_matches(steps[0][slot], f"{case['name']}.text.first_logits", TIGHT)
        if len(ids) > 1:
            assert_matches(steps[len(ids) - 1][slot], f"{case['name']}.text.last_logits", TIGHT)


@torch.inference_mode()
def test_ratio_after_given_reasoning(engine):
    case, decoder = CASES["ratio_after_cot"], engine.model.decoder
    _, hidden = prefill(decoder, [prompt_of(case, case["text_stage"], engine.model)], [Cache()])
    (logits,) = decoder.logits(hidden, among=torch.tensor(INDEX["ratio_token_ids"]))
    assert_matches(logits, "ratio_after_cot.text.ratio_logits", TIGHT)
    assert logits.argmax() == case["text_stage"]["ratio_index"]


@torch.inference_mode()
def test_image_stages_with_no_cache_shared_at_all(engine):
    model, canvases = engine.model, {}
    for name, case in CASES.items():
        if (stage := case.get("image_stage")) and name != "t2i_distilled":
            branches = [ids for ids in ("input_ids", "negative_ids") if ids in stage]
            prompts = [prompt_of(case, stage, model, ids, stage["timestep_position"]) for ids in branches]
            prefixes, _ = prefill(model.decoder, prompts, [Cache()] * len(prompts))
            noise = tensors()[f"{name}.image.noise"].to(model.device)
            canvases[name] = Canvas(
                model.image_head, prefixes, noise, case["steps"], case["guidance_scale"], 3.0
            )
    list(relay([denoise(model.decoder, list(canvases.values()))], model.decoder.devices))
    for name, canvas in canvases.items():
        assert_matches(canvas.latents, f"{name}.image.final_latents", LOOSE)
        positions = tensors()[f"{name}.image.rope_yx"][CASES[name]["image_stage"]["timestep_position"] :]
        length = canvas.runs[0].length
        assert canvas.positions[:length].tolist() == positions[:length].tolist()


@torch.inference_mode()
def test_positions_and_masks_are_exact(engine):
    case = CASES["img2img_two"]
    stop = case["image_stage"]["timestep_position"]
    _, positions, run = prompt_of(case, case["image_stage"], engine.model, stop=stop).after(
        Cache(), engine.model.decoder
    )
    seen = [
        index + 1 if causal else end for start, end, causal in run.blocks() for index in range(start, end)
    ]
    assert positions.tolist() == tensors()["img2img_two.image.rope_yx"][:stop].tolist()
    assert seen == tensors()["img2img_two.image.mask_row_lengths"][:stop].tolist()


@torch.inference_mode()
def test_each_layer_matches(engine, monkeypatch):
    watch = Watch(monkeypatch, layer=(Layer, "__call__"))
    prefill(engine.model.decoder, [Prompt(tuple(CASES["text2text"]["text_stage"]["input_ids"]))], [Cache()])
    for output, expected in zip(
        watch.outputs("layer"), tensors()["text2text.text.layer_outputs"], strict=True
    ):
        torch.testing.assert_close(output.cpu(), expected[-len(output) :], atol=TIGHT, rtol=0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["kind"] == "image"])
def test_image_sequences_are_exact(name, tmp_path):
    case, stage = CASES[name], CASES[name]["image_stage"]
    folder, task = checkpoint_of(case, tmp_path), task_of(case)
    thought = replace(thought_in(stage["cot_text"]), size=tuple(stage["size"][::-1]))
    tokens = (
        Script(task, Template(folder, task.preset, task.system_prompt))
        .to_draw(request_of(case), thought)
        .tokens
    )
    stop = stage["full_attention_spans"][-1][1]
    assert list(tokens.ids) == stage["input_ids"][:stop]
    if "negative_ids" in stage:
        assert list(tokens.negative_ids) == stage["negative_ids"][:stop]


@torch.inference_mode()
@pytest.mark.parametrize("key", INDEX["preprocessed"])
def test_input_images_are_encoded_as_in_the_reference(key, engine):
    stored, source = INDEX["preprocessed"][key], key.removesuffix("_stretched")
    original = open_image(stored["file"])
    fitted = fit(original, tuple(stored["vae_size"][::-1]), stretch=stored["fit"] == "stretch")
    digest = hashlib.sha256(to_bytes(fitted).contiguous().numpy().tobytes()).hexdigest()
    assert digest == stored["vae_pixels_uint8_chw_sha256"]
    assert_matches(
        engine.model.vision.patches(to_bytes(original)).flatten(0, 1), f"{source}.vit_patches_uint8", 0
    )
    features = engine.model.features(original, fitted)
    assert_matches(features.moments[0], f"{key}.vae_mean", TIGHT)
    assert_matches(features.moments[1], f"{key}.vae_logvar", TIGHT)
    assert_matches(features.vision, f"{source}.vit_embeds", TIGHT)
