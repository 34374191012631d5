import re

import pytest

from jobs.reader import open_source
from jobs.reader.settings import DataSettings
from pipelines.contract import Overrides
from prompt_utils.errors import SettingsError
from tests.reader.inputs import (
    all_rows,
    causes,
    jsonl,
    pairs,
    prompts,
    rows_of,
    source_of,
    write,
)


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
        ({"format": "toml"}, "not one of"),
        ({"comments": "yes"}, "not one of skip, keep"),
        ({"footer_rows": -1}, "footer_rows"),
        ({"revision": "main"}, "for hub datasets"),
        ({"system_column": "id", "draws": True}, "only to text2text"),
        ({"template_file": "/no/such/file"}, "Cannot read data.template_file"),
        ({"split": "test"}, "no splits"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, settings, message):
    with pytest.raises(SettingsError, match=message):
        source_of(jsonl(tmp_path / "p.jsonl", {"id": 1, "prompt": "a"}), **settings)


def test_a_literal_prompt_is_one_row():
    source = open_source(DataSettings(), 'a "cat", {prompt} 猫', False, True)
    assert [(row.id, row.prompt) for row in all_rows(source)] == [("0", 'a "cat", {prompt} 猫')]
    assert source.files != open_source(DataSettings(), "a dog", False, True).files


@pytest.mark.parametrize("name", ["key", "index", "uid"])
def test_a_lesser_id_is_used_when_nothing_better_is_there(tmp_path, name):
    assert pairs(jsonl(tmp_path / "p.jsonl", {name: 410, "prompt": "a"})) == [("410", "a")]
    assert pairs(jsonl(tmp_path / "p.jsonl", {name: 410, "id": "x", "prompt": "a"})) == [("x", "a")]


def test_a_better_column_lower_down_does_not_change_the_rows_above(tmp_path):
    path = jsonl(tmp_path / "p.jsonl", {"text": "a"}, {"text": "b", "prompt": "c"})
    with pytest.raises(SettingsError, match="could be the prompt: 'prompt', 'text'"):
        source_of(path)
    assert prompts(path, prompt_column="text") == ["a", "b"]


def test_a_placeholder_in_a_literal_prompt_is_refused(tmp_path):
    path = jsonl(tmp_path / "p.jsonl", {"question": "2+2?", "meta": {"n": 1}})
    for prompt in ("Solve: {question}", "Solve: {Question}", "{meta.n}"):
        with pytest.raises(SettingsError, match=r"data\.template"):
            source_of(path, prompt)
    assert prompts(path, prompt='Reply as {"a": 1}, {answer} or {0}') == [
        'Reply as {"a": 1}, {answer} or {0}'
    ]


def test_a_template_may_come_from_a_file_but_is_not_its_name(tmp_path):
    path, template = (
        jsonl(tmp_path / "p.jsonl", {"q": "2+2?"}),
        write(tmp_path / "t.txt", "Solve:\r\n{q}\r\n"),
    )
    with pytest.raises(SettingsError, match=r"data\.template_file=.*t\.txt"):
        source_of(path, template=str(template))
    assert prompts(path, template_file=str(template)) == ["Solve:\n2+2?"]


@pytest.mark.parametrize("settings", [{}, {"prompt_column": "turns"}])
def test_a_column_of_lists_asks_for_one_item(tmp_path, settings):
    path = jsonl(tmp_path / "p.jsonl", {"question_id": 5, "turns": ["Describe a pier.", "Shorten it."]})
    with pytest.raises(SettingsError, match=r"data\.prompt_column=turns\.0"):
        source_of(path, **settings)
    assert pairs(path, prompt_column="turns.0") == [("5", "Describe a pier.")]


@pytest.mark.parametrize("plain_rows", [0, 1500])
@pytest.mark.parametrize(
    "material",
    [
        {"context": "whale"},
        {"Options": ["whale", "ant"]},
        {"choices": {"text": ["whale"]}},
        {"instances": [{"input": "whale", "output": "big"}]},
        {"A": "whale", "B": "ant"},
    ],
)
def test_an_instruction_is_not_sent_without_what_it_is_about(tmp_path, material, plain_rows):
    row = {"instruction": "Sort these.", **material}
    path = jsonl(tmp_path / "p.jsonl", *[{"instruction": "Hello."}] * plain_rows, row)
    with pytest.raises(SettingsError, match=f"line {plain_rows + 1} has") as asked:
        rows_of(path)
    template = re.search("data.template='(.*?)'", str(asked.value))[1]
    assert "whale" in rows_of(path, template=template)[-1].prompt
    assert prompts(path, prompt_column="instruction")[-1] == prompts(path, draws=True)[-1] == "Sort these."


def test_material_is_asked_about_wherever_it_first_appears_in_a_table(tmp_path):
    path = write(tmp_path / "p.csv", "question,context\n" + "Why?,\n" * 1500 + "Who?,Ana came.\n")
    with pytest.raises(SettingsError, match="line 1502 has 'context'"):
        rows_of(path)


def test_material_that_is_empty_or_in_the_prompt_already_is_not_asked_about(tmp_path):
    rows = [{"prompt": "Pick: cat or dog", "options": ["cat", "dog"]}, {"prompt": "Hi", "context": " "}]
    assert prompts(jsonl(tmp_path / "p.jsonl", *rows)) == ["Pick: cat or dog", "Hi"]


def test_rich_inputs_stand_in_for_a_prompt_or_a_picture(tmp_path):
    rich = [{"prompt_token_ids": [1, 2]}, {"prompt": "a", "mm_processor_kwargs": {"k": 1}}]
    rows = rows_of(
        jsonl(tmp_path / "p.jsonl", *rich, {"mm_processor_kwargs": {}}, {"prompt": "a"}), images=True
    )
    assert [row.rich_inputs for row in rows[:2]] == [rich[0], {"mm_processor_kwargs": {"k": 1}}]
    assert causes(rows) == [None, None, "empty prompt", "missing image"]
    assert rows_of(write(tmp_path / "p.csv", 'id,prompt_token_ids\n1,"[1, 2]"\n'))[0].rich_inputs == rich[0]
