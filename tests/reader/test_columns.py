import base64

import pytest

from jobs.reader import open_source
from jobs.reader.settings import DataSettings
from pipelines.contract import Overrides
from prompt_utils.errors import SettingsError
from tests.reader.inputs import (
    BLUE,
    RED,
    causes,
    colours,
    jsonl,
    pairs,
    png,
    prompts,
    rows_of,
    source_of,
    write,
)


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "name", ["Prompt", "Prompts", " prompt ", "caption", "text", "question", "instruction", "prompt_cn"]
)
def test_a_usual_prompt_header_is_found(tmp_path, name):
    path = write(tmp_path / "p.csv", f"answer,{name},negative_prompt,Question_ID\nyes,a fox,blur,q1\n")
    assert pairs(path) == [("q1", "a fox")]


def test_only_a_clear_winner_is_chosen(tmp_path):
    assert prompts(jsonl(tmp_path / "clear.jsonl", {"text": "b", "prompt": "a"})) == ["a"]
    path = jsonl(tmp_path / "p.jsonl", {"caption": "a", "question": "b", "answer": "c"})
    with pytest.raises(SettingsError, match=r"data\.prompt_column.*'caption', 'question', 'answer'"):
        source_of(path)
    assert prompts(path, prompt_column="Question") == ["b"]


def test_repeated_ids_and_prompts_lose_no_row(tmp_path):
    path = write(tmp_path / "p.csv", "category,id,prompt\ncats,1,same\ndogs,1,same\n,,same\n")
    assert pairs(path) == [("1", "same"), ("1", "same"), ("2", "same")]
    assert [id for id, _ in pairs(path, id_column=["category", "id"])] == ["cats/1", "dogs/1", "2"]


def test_a_template_leaves_the_values_alone(tmp_path):
    row = {"question": "Is {options} a set?", "options": ["é", 2], "meta": {"n": 1.5}}
    rows = rows_of(
        jsonl(tmp_path / "p.jsonl", row, {"question": "?"}), template="{{Q}} {question} {options} {meta.n}"
    )
    assert rows[0].prompt == '{Q} Is {options} a set? ["é", 2] 1.5'
    assert rows[1].error == "missing value: data.template needs 'options'"


def test_a_rows_own_values_count_only_when_mapped(tmp_path):
    lines = [
        "seed;w;h;steps;cfg;not;prompt",
        "5;640;480.0;8;3,5;blur;a",
        ";;;;;;b",
        "x;;;;;;c",
        ";64;;;;;d",
        "1.000;;;;;;e",
    ]
    path = write(tmp_path / "p.csv", "\n".join(lines))
    assert {(row.seed, row.overrides, row.error) for row in rows_of(path)} == {(None, Overrides(), None)}
    names = {
        "seed": "seed",
        "width": "w",
        "height": "h",
        "steps": "steps",
        "guidance": "cfg",
        "negative_prompt": "not",
    }
    rows = rows_of(path, **{f"{role}_column": name for role, name in names.items()})
    assert (rows[0].seed, rows[0].overrides) == (5, Overrides((640, 480), 8, 3.5, "blur"))
    assert (rows[1].seed, rows[1].overrides) == (None, Overrides())
    assert causes(rows) == [None, None, "bad seed", "bad size", "bad seed"]


def test_a_named_key_may_first_appear_late(tmp_path):
    path = jsonl(tmp_path / "p.jsonl", *[{"prompt": "a"}] * 1500, {"prompt": "b", "seed": 2**63 - 1})
    assert rows_of(path, seed_column="seed")[-1].seed == 2**63 - 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_column": "scene"}, "names 'scene'.*'id', 'prompt'"),
        ({"template": "{scene}"}, "data.template names 'scene'"),
        ({"template": "{prompt"}, "unmatched brace"),
        ({"template": 'Reply as {"a": 1}'}, "not a column"),
        ({"prompt": "x", "prompt_column": "prompt"}, "Keep one"),
        ({"prompt": "x", "template": "{prompt}"}, "Keep one"),
        ({"width_column": "id"}, "both"),
        ({"images": True}, "no image column"),
        ({"image_root": "/no/such/folder"}, "not a folder"),
        ({"encoding": "morse"}, "data.encoding"),
        ({"format": "yaml"}, "not one of"),
        ({"split": "test"}, "no splits"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, settings, message):
    with pytest.raises(SettingsError, match=message):
        source_of(jsonl(tmp_path / "p.jsonl", {"id": 1, "prompt": "a"}), **settings)


def test_a_literal_prompt_is_one_row():
    source = open_source(DataSettings(), 'a "cat", ${x} 猫', False)
    assert [(row.id, row.prompt) for row in source.read([range(9)])] == [("0", 'a "cat", ${x} 猫')]
    assert source.digest() != open_source(DataSettings(), "a dog", False).digest()


def test_messages_run_as_a_conversation_without_its_answer(tmp_path):
    asked = [turn("system", "Be brief."), turn("user", "1+1?"), turn("assistant", "2"), turn("user", "2+2?")]
    mixed = [{"messages": [*asked, turn("assistant", "4")]}, {"prompt": "hi"}, {"messages": asked[:1]}]
    rows = rows_of(jsonl(tmp_path / "p.jsonl", *mixed, {"messages": [turn("tool", "x"), asked[1]]}))
    assert [(row.prompt, row.messages) for row in rows[:2]] == [("2+2?", asked), ("hi", None)]
    assert causes(rows) == [None, None, "malformed messages", "malformed messages"]


def test_an_openai_batch_brings_its_ids_and_pictures(tmp_path):
    data = base64.b64encode(png(RED)).decode()
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    question = {"type": "text", "text": "What is it?"}
    path = jsonl(
        tmp_path / "p.jsonl", {"custom_id": "r-1", "body": {"messages": [turn("user", [question, picture])]}}
    )
    (row,) = rows_of(path, images=True)
    assert (row.id, row.prompt, colours(row.images)) == ("r-1", "What is it?", [RED])
    assert row.messages == [turn("user", [question, {"type": "image"}])]
    assert data[:20] not in row.source
    assert causes(rows_of(path)) == ["unexpected image"]


def test_a_rows_pictures_fill_the_conversations_image_parts(tmp_path):
    write(tmp_path / "r.png", png(RED))
    write(tmp_path / "b.png", png(BLUE))
    slot, words = {"type": "image"}, {"type": "text", "text": "And this?"}
    messages = [turn("user", [slot]), turn("assistant", "Red."), turn("user", "And this?")]
    path = jsonl(
        tmp_path / "p.jsonl", {"messages": messages, "images": ["r.png", "b.png"]}, {"messages": messages}
    )
    row, short = rows_of(path, images=True)
    assert (row.messages, colours(row.images)) == ([*messages[:2], turn("user", [slot, words])], [RED, BLUE])
    assert causes([short]) == ["missing image"]


def test_rich_inputs_stand_in_for_a_prompt_or_a_picture(tmp_path):
    rich = [{"prompt_token_ids": [1, 2]}, {"prompt": "a", "mm_processor_kwargs": {"k": 1}}]
    rows = rows_of(
        jsonl(tmp_path / "p.jsonl", *rich, {"mm_processor_kwargs": {}}, {"prompt": "a"}), images=True
    )
    assert [row.rich_inputs for row in rows[:2]] == [rich[0], {"mm_processor_kwargs": {"k": 1}}]
    assert causes(rows) == [None, None, "empty prompt", "missing image"]
    assert rows_of(write(tmp_path / "p.csv", 'id,prompt_token_ids\n1,"[1, 2]"\n'))[0].rich_inputs == rich[0]
