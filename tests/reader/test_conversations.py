import base64

import pandas as pd
import pytest

from jobs.reader import open_source
from jobs.reader.chat_fields import ChatRules
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError
from tests.reader.inputs import (
    BLUE,
    RED,
    all_rows,
    causes,
    colours,
    jsonl,
    png,
    prompts,
    rows_of,
    source_of,
    turn,
    write,
)

SLOT = {"type": "image"}


def words(text):
    return {"type": "text", "text": text}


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


def test_a_text_task_runs_the_conversation_beside_a_prompt(tmp_path):
    asked = [turn("system", "One word."), turn("user", "Name a bird.")]
    path = jsonl(tmp_path / "p.jsonl", {"prompt": "Name a bird.", "messages": asked}, {"prompt": "Hi"})
    assert [row.messages for row in rows_of(path)] == [asked, None]
    assert rows_of(path, draws=True)[0].messages is rows_of(path, prompt_column="prompt")[0].messages is None
    assert prompts(write(tmp_path / "p.csv", "prompt,messages\nHi,12\n")) == ["Hi"]


@pytest.mark.parametrize("name", ["system", "system_prompt"])
def test_a_system_column_is_a_text_tasks_system_turn(tmp_path, name):
    path = jsonl(tmp_path / "p.jsonl", *[{"prompt": "Hi"}] * 1200, {name: "Be Dutch.", "prompt": "Hi"})
    rows = rows_of(path)
    assert (rows[0].messages, rows[-1].messages) == (None, [turn("system", "Be Dutch."), turn("user", "Hi")])
    for settings in (
        {"draws": True},
        {"system_column": "none"},
        {"template": f"{{{name}}}"},
        {"prompt": "Yo"},
    ):
        assert rows_of(path, **settings)[-1].messages is None


def test_a_system_column_may_be_named_and_joins_a_conversation_once(tmp_path):
    asked = [turn("system", "Be Welsh."), turn("user", "Hi")]
    path = jsonl(tmp_path / "p.jsonl", *({"persona": "Be Welsh.", "messages": asked[n:]} for n in (0, 1)))
    assert [row.messages for row in rows_of(path, system_column="persona")] == [asked, asked]
    assert source_of(path, system_column="persona").columns["system"] == "persona"


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_sharegpt_runs_as_a_conversation(tmp_path, suffix):
    said = [
        ("system", "Be brief."),
        ("human", "A fish?"),
        ("gpt", "Perch."),
        ("human", "More?"),
        ("gpt", "Cod."),
    ]
    table = pd.DataFrame(
        [{"id": "t1", "conversations": [{"from": who, "value": text} for who, text in said]}]
    )
    path = tmp_path / f"p.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path)
    (row,) = rows_of(path)
    assert (row.id, row.prompt, row.error) == ("t1", "More?", None)
    assert row.messages == list(
        map(turn, ["system", "user", "assistant", "user"], [text for _, text in said])
    )


def test_a_part_may_hold_its_text_as_a_value(tmp_path):
    path = jsonl(tmp_path / "p.jsonl", {"messages": [turn("user", [{"type": "text", "value": "A spice?"}])]})
    assert rows_of(path)[0].messages == [turn("user", [words("A spice?")])]


def test_each_image_tag_takes_the_next_picture_in_its_own_turn(tmp_path):
    write(tmp_path / "r.png", png(RED))
    write(tmp_path / "b.png", png(BLUE))
    said = [turn("user", "<image>\nColour?"), turn("assistant", "Red."), turn("user", "And?\n<image>")]
    path = jsonl(
        tmp_path / "p.jsonl",
        {"image": "r.png", "question": "<image>\nColour?"},
        {"image": "r.png", "question": "Colour?"},
        {"image": ["r.png", "b.png"], "conversations": said},
        {"image": "r.png", "question": "<image> or <image>?"},
    )
    tagged, plain, talk, short = rows_of(path, images=True)
    first = turn("user", [SLOT, words("Colour?")])
    assert (tagged.prompt, tagged.messages, plain.messages) == ("Colour?", [first], None)
    assert talk.messages == [first, said[1], turn("user", [words("And?"), SLOT])]
    assert (colours(talk.images), causes([short])) == ([RED, BLUE], ["missing image"])
    assert prompts(path)[0] == "<image>\nColour?"


ASKED = [turn("user", "A fruit?")]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "function": {"name": "f"}}]}


@pytest.mark.parametrize("plain_rows", [0, 1500])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        (
            {"messages": [*ASKED, turn("assistant", "{")], "continue_final_message": True},
            "continue_final_message",
        ),
        ({"messages": ASKED, "add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": ASKED, "max_tokens": 5, "tools": [{"type": "function"}]}, "max_tokens, body.tools"),
        ({"messages": ASKED, "temperature": 0}, "temperature"),
        ({"messages": [*ASKED, CALL]}, "tool_calls"),
    ],
)
def test_a_request_that_cannot_be_honoured_stops_the_job(tmp_path, body, named, plain_rows):
    plain = {"body": {"model": "m", "stream": False, "add_generation_prompt": True, "messages": ASKED}}
    path = jsonl(tmp_path / "p.jsonl", *[plain] * plain_rows, {"body": body})
    with pytest.raises(
        SettingsError, match=rf"line {plain_rows + 1} has .*{named}.*prompt_column=body\.messages"
    ):
        all_rows(open_source(DataSettings(str(path)), None, False, False, ChatRules(honoured=())))
    assert rows_of(path, prompt_column="body.messages")[-1].messages == ASKED
