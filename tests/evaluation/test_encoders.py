"""The encoders' scorers against the models called directly, on tiny random weights."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import genbatch
from jobs import score
from pipelines.scorers import ScoreRequest
from pipelines.scorers.clip import Clip
from pipelines.scorers.distances import Cloud, frechet_distance, kernel_distance
from pipelines.scorers.encoder import Features
from pipelines.scorers.similarity import Similarity
from pipelines.settings import ArSettings, Task
from prompt_utils.errors import SettingsError
from prompt_utils.presets import find_preset
from tests.evaluation.conftest import ROWS
from tests.evaluation.support import DRAW, counts, make_run, run_main

WORDS = ["<pad>", "<unk>", "a", "kite", "cup", "left", "of", "<end>"]
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = LAYERS | {"image_size": 16, "patch_size": 8}
TEXT = LAYERS | {"vocab_size": 8, "max_position_embeddings": 6, "bos_token_id": 0, "eos_token_id": 7}
PROMPTS = ["a kite", "cup", "a kite", "a cup left of a kite", "cup"]


def save_encoder(folder, kind):
    torch.manual_seed(0)
    if kind == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**VISION))
    elif kind == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    else:
        config = transformers.AutoConfig.for_model(kind, text_config=TEXT, vision_config=VISION)
        model = transformers.AutoModel.from_config(config)
        words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        words.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 7)])
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(
            folder
        )
    model.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    (processor := transformers.CLIPImageProcessorPil(**sizes)).save_pretrained(folder)
    return model.eval(), lambda images: processor(images, return_tensors="pt").pixel_values


def noise(seed, size=(24, 20)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


def task_for(folder, **options):
    return Task(find_preset("img2text", "auto"), ArSettings(model=str(folder), batch_size=2, options=options))


def textbook_distances(ours, theirs):
    spreads = np.cov(ours.T), np.cov(theirs.T)
    shared = np.sqrt(np.linalg.eigvals(spreads[0] @ spreads[1]).astype(complex)).real.sum()
    frechet = ((ours.mean(0) - theirs.mean(0)) ** 2).sum() + np.trace(sum(spreads)) - 2 * shared

    def kernel(left, right):
        pairs = [
            (x, y) for i, x in enumerate(left) for j, y in enumerate(right) if left is not right or i != j
        ]
        return np.mean([(x @ y / len(x) + 1) ** 3 for x, y in pairs])

    return frechet, kernel(ours, ours) + kernel(theirs, theirs) - 2 * kernel(ours, theirs)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@torch.inference_mode()
def test_clip_equals_the_models_own_forward_and_encodes_each_prompt_once(tmp_path, kind):
    model, pixels = save_encoder(tmp_path, kind)
    requests = [ScoreRequest((n, 0), 0, prompt, [noise(n)]) for n, prompt in enumerate(PROMPTS)]
    cosines, logits = [], []
    for request in requests:
        ids = [*map(WORDS.index, request.prompt.split()[:5]), 7]
        ids += [0] * (6 - len(ids)) * (kind == "siglip")
        output = model(input_ids=torch.tensor([ids]), pixel_values=pixels(request.images))
        cosines.append(100 * (output.image_embeds @ output.text_embeds.T).item())
        logits.append(output.logits_per_image.item())

    engine, encoded = Clip(task := task_for(tmp_path)), []
    engine.model.text_model.register_forward_hook(lambda _, __, out: encoded.append(len(out.pooler_output)))
    for _point in range(2):
        results = list(engine.stream(requests, task))
        assert [result.metrics["score"] for result in results] == pytest.approx(cosines, abs=1e-3)
    assert sum(encoded) == 3 and [bool(result.warnings) for result in results] == [0, 0, 0, 1, 0]
    results = Clip(task := task_for(tmp_path, logits=True)).stream(requests, task)
    assert [result.metrics["score"] for result in results] == pytest.approx(logits, abs=1e-3)


@torch.inference_mode()
def test_similarity_equals_a_direct_computation(tmp_path):
    model, pixels = save_encoder(tmp_path, "dinov2")
    pairs = [
        [Image.new("RGB", (9, 9), (n, n, n)) for n in (10, 15)],
        [noise(0)] * 2,
        [noise(0), noise(1, (9, 9))],
    ]
    requests = [ScoreRequest((n, 0), 0, "", pair) for n, pair in enumerate(pairs)]
    task = task_for(tmp_path)
    engine, encoded = Similarity(task), []
    engine.model.register_forward_hook(lambda _, __, out: encoded.append(len(out.pooler_output)))
    for _point in range(2):
        found = [each.metrics for each in engine.stream(requests, task)]
    assert sum(encoded) == 4
    cosines = [torch.cosine_similarity(*model(pixels(pair)).pooler_output, dim=0).item() for pair in pairs]
    assert [each["score"] for each in found] == pytest.approx(cosines, abs=1e-5)
    assert [each.get("psnr") for each in found] == [pytest.approx(20 * np.log10(255 / 5)), 100, None]
    with pytest.raises(SettingsError, match="encodes no text"):
        Clip(task)


@torch.inference_mode()
def test_a_classifier_gives_its_class_token_also_when_memory_runs_out(tmp_path):
    model, pixels = save_encoder(tmp_path, "vit")
    engine, request = Features(task := task_for(tmp_path)), ScoreRequest((0, 0), 0, "", [noise(0)])

    def run_out(module, arguments, output):
        if len(output.last_hidden_state) > 1:
            raise torch.OutOfMemoryError

    engine.model.register_forward_hook(run_out)
    results = engine.stream([request, replace(request, key=(1, 0))], task)
    expected = model.vit(pixels(request.images)).last_hidden_state[0, 0].tolist()
    assert [list(result.metrics.values()) for result in results] == [pytest.approx(expected, abs=1e-5)] * 2


@pytest.mark.parametrize("rows", [5, 40])
def test_the_distances_equal_their_definitions(rows):
    random = np.random.default_rng(0)
    sets = random.normal(3, 1, (rows, 12)), random.normal(3.5, 2, (rows + 3, 12))
    clouds = Cloud(100), Cloud(100)
    for cloud, embeddings in zip(clouds, sets, strict=True):
        cloud.add(embeddings[:2])
        cloud.add(embeddings[2:])
    assert (frechet_distance(*clouds), kernel_distance(*clouds)) == pytest.approx(textbook_distances(*sets))
    assert frechet_distance(clouds[0], clouds[0]) == pytest.approx(0, abs=1e-9)


def test_similarity_pairs_the_same_prompts_samples_wherever_their_rows_lie(tmp_path, scored):
    rows = [{"prompt": "x" * n, "seed": n} for n in (1, 2, 3)]
    ours = make_run(tmp_path / "ours", rows, *DRAW, "data.seed_column=seed", "samples=2")
    theirs = make_run(tmp_path / "theirs", rows[:0:-1], *DRAW, "data.seed_column=seed")
    (line,) = scored(ours, "similarity", "--against", theirs, "--model", "none")
    assert (line["metric"], line["mean"], counts(line)) == ("similarity.psnr", 100, (2, 0, 0, 4))


@pytest.mark.slow
@torch.inference_mode()
def test_fd_of_a_sweep_equals_a_direct_computation_and_follows_its_folder(swept, tmp_path, capsys):
    model, pixels = save_encoder(tmp_path / "model", "dinov2")
    (real := tmp_path / "real" / "below").mkdir(parents=True)
    for number in range(5):
        noise(number).save(real / f"{number}.png")
    arguments = [swept, "--scorer", "fd", "--model", tmp_path / "model", "--against", real.parent]

    def embed(images):
        return model(pixels(images)).pooler_output.double().numpy()

    def expected():
        theirs = embed([Image.open(file) for file in real.iterdir()])
        runs = genbatch.open_sweep(swept)
        return [textbook_distances(embed([row["image"] for row in run]), theirs) for run in runs]

    assert run_main(score, *arguments, "--csv", tmp_path / "fd.csv") == 0
    assert "FID" not in capsys.readouterr().out
    with (tmp_path / "fd.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert {(line["scored"], line["reference"], line["scorer.model"]) for line in lines} == {
        ("12", "5", "model")
    }
    found = [(float(line["frechet"]), float(line["kernel"])) for line in lines]
    assert np.allclose(found, expected(), rtol=1e-4)

    noise(9).save(real / "0.png")
    assert run_main(score, *arguments, "--json") == 0
    found = [(line["frechet"], line["kernel"]) for line in json.loads(capsys.readouterr().out)["scores"]]
    assert np.allclose(found, expected(), rtol=1e-4)
    assert next(iter(genbatch.open_run(next(swept.glob("dit*")))))["scores"] == {}


@pytest.mark.slow
def test_clip_judges_every_template_against_the_benchmarks_prompt(tmp_path):
    save_encoder(tmp_path / "model", "clip")
    sweep = make_run(tmp_path / "run", ROWS[2:4], "-m", *DRAW, "data.template='{prompt}','cup {prompt}'")
    with pytest.warns(match="input's column 'prompt'"), pytest.warns(match="2 x prompt cut"):
        table = genbatch.open_sweep(sweep).score("clip", model=tmp_path / "model")
    engine = Clip(task := task_for(tmp_path / "model"))
    for run, mean in zip(genbatch.open_sweep(sweep), table["mean"], strict=True):
        requests = [ScoreRequest((0, 0), 0, row["source"]["prompt"], [row["image"]]) for row in run]
        assert mean == pytest.approx(
            np.mean([each.metrics["score"] for each in engine.stream(requests, task)])
        )
