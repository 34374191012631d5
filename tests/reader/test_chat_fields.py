import json

import pytest

from jobs.reader import open_source
from jobs.reader.chat_fields import ChatRules
from jobs.reader.hashing import text_hash
from jobs.reader.settings import DataSettings
from prompt_utils.errors import SettingsError
from tests.reader.inputs import causes, jsonl, rows_of

ASKED = [{"role": "user", "content": "Rain?"}]
FUNCTION = {"name": "rain", "parameters": {"type": "object", "properties": {"a": {}, "b": {}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def batch(tmp_path, *bodies):
    return rows_of(jsonl(tmp_path / "p.jsonl", *({"body": {"messages": ASKED} | body} for body in bodies)))


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"model": "m", "n": 1, "tools": [], "tool_choice": "auto", "stop": None, "logprobs": False}, {}),
        ({"response_format": {"type": "text"}, "top_logprobs": 0, "stream": True}, {}),
        ({"max_completion_tokens": 3, "max_tokens": 9}, {"max_tokens": 3}),
        ({"temperature": 0, "top_k": -1, "stop": "\n"}, {"temperature": 0, "top_k": 0, "stop": ["\n"]}),
        ({"max_tokens": "5"}, {"max_tokens": 5}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"top_logprobs": 4, "logprobs": True}, {"logprobs": 4}),
        ({"logprobs": True, "top_logprobs": 1}, {"logprobs": 1}),
        ({"tools": TOOLS, "tool_choice": "required"}, {"tools": TOOLS, "tool_choice": "required"}),
    ],
)
def test_a_batch_line_brings_what_shapes_its_reply(tmp_path, body, fields):
    plain, row = batch(tmp_path, {}, body)
    assert (row.chat_fields, row.error) == (fields, None)
    assert (text_hash(row, 0) == text_hash(plain, 0)) == (not fields)


def test_the_order_of_a_tools_properties_is_part_of_the_request(tmp_path):
    swapped = json.loads(json.dumps(TOOLS).replace('"a": {}, "b": {}', '"b": {}, "a": {}'))
    assert len({text_hash(row, 0) for row in batch(tmp_path, {"tools": TOOLS}, {"tools": swapped})}) == 2


def test_a_bad_value_fails_its_own_line_by_name(tmp_path):
    bad = {
        "max_tokens": 0,
        "temperature": "hot",
        "stop": [1],
        "tools": [{}],
        "response_format": "json",
        "seed": -1,
    }
    rows = batch(tmp_path, {"seed": 7}, *({name: value} for name, value in bad.items()))
    assert causes(rows) == [None, *(f"bad {name}" for name in bad)]
    assert (rows[0].seed, rows[0].chat_fields) == (7, {})


@pytest.mark.parametrize("body", [{"n": 3}, {"functions": [FUNCTION]}, {"prompt_logprobs": 1}])
def test_what_no_record_could_hold_stops_the_job_on_any_engine(tmp_path, body):
    with pytest.raises(SettingsError, match=f"line 2 has body.{next(iter(body))},"):
        batch(tmp_path, {}, body)


def test_a_begun_answer_is_kept_and_a_reference_answer_is_not(tmp_path):
    messages = [*ASKED, {"role": "assistant", "content": "It"}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    begun, lacking = batch(tmp_path, {"messages": messages} | flags, flags)
    (whole,) = rows_of(jsonl(tmp_path / "dataset.jsonl", {"messages": messages}))
    assert (begun.prompt, begun.messages, whole.messages) == ("Rain?", messages, ASKED)
    assert begun.chat_fields == {"continue_final_message": True} and causes([lacking]) == [
        "malformed messages"
    ]


@pytest.mark.parametrize("plain_rows", [0, 1500])
@pytest.mark.parametrize("flags", [{}, {"add_generation_prompt": False}, {"continue_final_message": "false"}])
def test_a_batch_line_has_no_reference_answer_to_leave_out(tmp_path, flags, plain_rows):
    messages = [*ASKED, {"role": "assistant", "content": "It"}]
    with pytest.raises(SettingsError, match=f"line {plain_rows + 1} ends in .*continue_final_message"):
        batch(tmp_path, *[{}] * plain_rows, {"messages": messages} | flags)
    assert rows_of(tmp_path / "p.jsonl", prompt_column="body.messages")[-1].messages == ASKED


def test_a_datasets_tools_and_calls_get_openais_form(tmp_path):
    calls = [{"function": {"name": "rain", "arguments": {"a": at}}} for at in (1, 2)]
    results = [{"role": "tool", "content": "dry"}] * 2
    messages = [
        *ASKED,
        {"role": "assistant", "tool_calls": calls},
        *results,
        {"role": "assistant", "content": "No"},
    ]
    path = jsonl(tmp_path / "p.jsonl", {"messages": messages, "tools": json.dumps([FUNCTION])})
    (row,) = rows_of(path)
    _, called, *answers = row.messages
    assert (row.prompt, row.chat_fields) == ("Rain?", {"tools": TOOLS, "tool_calls": True})
    assert [call["function"]["arguments"] for call in called["tool_calls"]] == ['{"a": 1}', '{"a": 2}']
    assert [call["id"] for call in called["tool_calls"]] == [turn["tool_call_id"] for turn in answers]
    assert rows_of(path, prompt_column="messages")[0].chat_fields == {"tool_calls": True}


def test_functions_beside_a_plain_prompt_are_its_tools_and_other_tools_are_not(tmp_path):
    path = jsonl(
        tmp_path / "p.jsonl", *({"prompt": "Rain?", "tools": t} for t in ("a saw", ["saw"], [FUNCTION]))
    )
    asked = [(row.messages, row.chat_fields, row.error) for row in rows_of(path)]
    assert asked == [(None, {}, None), (None, {}, None), (ASKED, {"tools": TOOLS}, None)]
    with pytest.raises(SettingsError, match="line 3 has tools"):
        open_source(DataSettings(str(path)), None, False, False, ChatRules(honoured=()))


def test_a_speakers_name_is_kept_or_stops_the_job(tmp_path):
    named = [ASKED[0] | {"name": "alice"}]
    assert batch(tmp_path, {"messages": named})[0].messages == named
    with pytest.raises(SettingsError, match=r"line 1 has messages\.name"):
        open_source(DataSettings(str(tmp_path / "p.jsonl")), None, False, False, ChatRules(honoured=()))
