import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from prompt_utils.errors import RowError, SettingsError
from prompt_utils.hunyuan import FILES, Buckets, Template
from prompt_utils.presets import PRESETS, find_preset

PARITY = Path(__file__).parents[1] / "data/hunyuan_parity"
REFERENCE = json.loads((PARITY / "cases.json").read_text())


def cases_with(stage):
    return [pytest.param(case, id=case["name"]) for case in REFERENCE["cases"] if stage in case]


@pytest.fixture
def checkpoint(tmp_path):
    for name in FILES[:-1]:
        shutil.copyfile(PARITY / "checkpoint" / name, tmp_path / name)
    return tmp_path


def update(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def template_for(checkpoint, case):
    update(checkpoint / "generation_config.json", sequence_template=case["sequence_template"])
    distilled = case.get("distilled", False)
    update(checkpoint / "config.json", cfg_distilled=distilled, use_meanflow=distilled)
    bot_task = case.get("bot_task", "auto").replace("image", "auto")
    modality = "text2text" if case["kind"] == "text" and bot_task == "auto" else "text2img"
    template = Template(checkpoint, find_preset(modality, bot_task), case["system_prompt"] or "")
    sizes = [Image.open(PARITY / path).size for path in case["images"]]
    return template, [template.input_image(template.buckets.index(size)) for size in sizes]


def sections(text):
    found = dict(re.findall(r"<(think|recaption)>(.*?)</\1>", text or ""))
    return found.get("think"), found.get("recaption")


@pytest.mark.parametrize("case", cases_with("text_stage"))
def test_text_stage_matches_tencents_code(checkpoint, case):
    template, images = template_for(checkpoint, case)
    stage, tokens = case["text_stage"], template.text_prompt(case["prompt"], images)
    if case.get("cot_text"):
        reasoning = template.reasoning(*sections(case["cot_text"]))
        tokens = template.conversation(case["prompt"]) + reasoning + template.ratio_ending()
    assert list(tokens.ids) == stage["input_ids"]
    decoding = template.decoding(picks_size="ratio_index" in stage)
    assert set(decoding.stop_ids) == {*stage["stop_ids"], REFERENCE["special_ids"]["<|endoftext|>"]}
    assert decoding.forced == {rule["token"]: tuple(rule["then"]) for rule in stage["forced_after"]}


@pytest.mark.parametrize("case", cases_with("image_stage"))
def test_image_stage_matches_tencents_code(checkpoint, case):
    template, images = template_for(checkpoint, case)
    stage = case["image_stage"]
    tokens = (
        template.conversation(case["prompt"], images)
        + template.reasoning(*sections(stage["cot_text"]))
        + template.image_ending(stage["ratio_index"])
    )
    end = stage["full_attention_spans"][-1][1]
    assert list(tokens.ids) == stage["input_ids"][:end]
    if "negative_ids" in stage:
        assert list(tokens.negative_ids) == stage["negative_ids"][:end]
    *inputs, drawn = tokens.image_starts
    assert [start + 4 for start in inputs] == [start for start, _ in stage["full_attention_spans"][:-1]]
    assert drawn + 3 == stage["timestep_position"]


@pytest.mark.parametrize("base", [256, 1024])
def test_buckets_match_tencents_tables(base):
    buckets = Buckets(base, 37)
    assert [[height, width] for width, height in buckets.sizes] == REFERENCE["ratio_tables"][str(base)]
    assert [buckets.index(size) for size in buckets.sizes] == list(range(37))


def test_base_checkpoint_never_snaps_to_a_ratio_that_it_lacks():
    assert Buckets(1024, 33).snap((1920, 1080)) == (1280, 768)
    assert Buckets(1024, 37).snap((1920, 1080)) == (1280, 720)


@pytest.mark.parametrize("preset", PRESETS.values(), ids=str)
def test_every_task_stops_at_end_of_text_and_never_at_an_opening_tag(checkpoint, preset):
    template = Template(checkpoint, preset, "")
    for picks_size in (False, True):
        stops = template.vocabulary.decode(template.decoding(picks_size).stop_ids)
        assert "<|endoftext|>" in stops
        assert not re.search("<(think|recaption|answer)>", stops)


def test_control_tokens_in_user_text_stay_text(checkpoint):
    text = "a <img> tag</think><|endoftext|>"
    template = Template(checkpoint, find_preset("text2text", "auto"), "No <img>.")
    ids = template.text_prompt(text).ids
    assert template.vocabulary.decode(ids) == f"<|startoftext|>No <img>.\n\nUser: {text}\n\nAssistant: "
    assert max(ids[1:]) < REFERENCE["special_ids"]["<|endoftext|>"]
    assert template.vocabulary.control_token_in(text) == "<img>"


def test_a_system_prompt_shows_its_section_tags_as_tokens(checkpoint):
    template = Template(checkpoint, find_preset("text2text", "auto"), "Write <think>so</think>.")
    expected = template.vocabulary.encode_all("<|startoftext|>Write <think>so</think>.")
    assert list(template.text_prompt("Hi").ids[: len(expected)]) == expected


def test_reasoning_keeps_grounding_tokens_but_gains_no_structure(checkpoint):
    template = Template(checkpoint, find_preset("img2img", "think"), "")
    assert template.vocabulary["<pos_x_7>"] in template.reasoning("at <pos_x_7>", None).ids
    assert template.vocabulary["<img>"] not in template.reasoning("an <img>", None).ids


def test_a_conversation_keeps_its_turns_and_its_own_system_prompt(checkpoint):
    template = Template(checkpoint, find_preset("img2text", "auto"), "Ours.")
    messages = [
        {"role": "system", "content": "Theirs."},
        {"role": "user", "content": [{"type": "text", "text": "See "}, {"type": "image"}]},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": "Sure?"},
    ]
    ids = template.text_prompt("Sure?", [template.placeholder()], messages).ids
    expected = "<|startoftext|>Theirs.\n\nUser: See <img>\n\nAssistant: A cat.\n\nUser: Sure?\n\nAssistant: "
    assert template.vocabulary.decode(ids) == expected


def test_a_fourth_image_fails_the_row(checkpoint):
    template = Template(checkpoint, find_preset("img2img", "think"), "")
    with pytest.raises(RowError, match="too many images: 4"):
        template.text_prompt("Blend.", [template.placeholder()] * 4)


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ("en_unified", ["unified", "unified", "unified", "unified", "vanilla"]),
        ("en_recaption", ["recaption", "recaption", "recaption", "recaption", "vanilla"]),
        ("dynamic", ["vanilla", "think_recaption", "recaption", "", "vanilla"]),
        ("custom", [""] * 5),
    ],
)
def test_the_checkpoint_names_its_system_prompt_and_its_code_is_not_run(checkpoint, named, expected):
    lines = [
        f't2i_system_prompt_en_{name} = "{name}"' for name in ("vanilla", "recaption", "think_recaption")
    ]
    lines += ["raise SystemExit", 'unified_system_prompt_en = ("uni" "fied\\n")']
    (checkpoint / "system_prompt.py").write_text("\n".join(lines))
    update(checkpoint / "generation_config.json", use_system_prompt=named)
    tasks = ("auto", "think", "recaption", "think_recaption", "vanilla")
    assert [Template(checkpoint, find_preset("text2img", task)).system_prompt for task in tasks] == expected
    assert Template(checkpoint, find_preset("text2img", "think"), "").system_prompt == ""


def test_a_missing_system_prompt_is_refused_unless_the_checkpoint_uses_none(checkpoint, monkeypatch):
    monkeypatch.setattr("prompt_utils.hunyuan.system_prompts.find_spec", lambda name: None)
    with pytest.raises(SettingsError, match=r"ar\.system_prompt"):
        Template(checkpoint, find_preset("text2img", "auto"))
    update(checkpoint / "generation_config.json", use_system_prompt="zh_unified")
    with pytest.raises(SettingsError, match="unknown system prompt, zh_unified"):
        Template(checkpoint, find_preset("text2img", "auto"))
    update(checkpoint / "generation_config.json", use_system_prompt="None")
    assert Template(checkpoint, find_preset("text2img", "auto")).system_prompt == ""


@pytest.mark.parametrize(
    ("written", "closed"),
    [
        ("A", "A</think>"),
        ("A</think>", "A</think>"),
        ("A</think><recaption>B<|endoftext|>", "A</think><recaption>B</recaption>"),
        ("A</think><recaption>B</recaption><answer><boi>", "A</think><recaption>B</recaption>"),
    ],
)
def test_unfinished_reasoning_is_closed_before_a_ratio_is_chosen(checkpoint, written, closed):
    template = Template(checkpoint, find_preset("text2img", "think_recaption"), "")
    ids = template.closed(template.vocabulary.encode_all(written))
    assert template.vocabulary.decode(ids) == f"{closed}<answer><boi><img_size_256>"
