import json

import pytest

from prompt_utils.tool_calls import take_tool_calls

PROPERTIES = {"zip": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = '{"zip": "150", "days": 2}'
NAMED = f'{{"name": "rain", "arguments": {ARGUMENTS}}}'


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        (f"<tool_call>\n{NAMED}\n</tool_call>\n" * 2, 2),
        (
            "<tool_call>\n<function=rain>\n<parameter=zip>\n150\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            1,
        ),
        (
            "<tool_call>rain\n<arg_key>zip</arg_key>\n<arg_value>150</arg_value>\n"
            "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
            1,
        ),
        ('<|tool_call>call:rain{zip:<|"|>150<|"|>,days:2}<tool_call|>', 1),
        ("<|tool_call_start|>[rain(zip='150', days=2), rain(zip='150', days=2)]<|tool_call_end|>", 2),
        ('<function_calls>rain(zip="150", days=2)\nrain(zip="150", days=2)</function_calls>', 2),
        (f"[TOOL_CALLS] [{NAMED}, {NAMED}]", 2),
        (f"[TOOL_CALLS]rain[ARGS]{ARGUMENTS}" * 2, 2),
        (f"<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{ARGUMENTS}", 1),
        (f'<|python_tag|>{{"name": "rain", "parameters": {ARGUMENTS}}}', 1),
    ],
)
def test_each_familys_calls_come_out_in_openais_form(reply, count):
    rest, calls = take_tool_calls(reply, TOOLS)
    assert rest == "" and len({call["id"] for call in calls}) == count
    assert [call["function"] for call in calls] == [{"name": "rain", "arguments": ARGUMENTS}] * count


@pytest.mark.parametrize(
    "reply",
    [
        " It rains. ",
        json.dumps({"name": "Ada", "parameters": {}}),
        '<tool_call>{"name": "rain", "arguments": {"zip": }}</tool_call>',
        "<function_calls>rain(zip=input())</function_calls>",
        "<tool_call>rain in Oslo</tool_call>",
    ],
)
def test_what_is_no_whole_call_stays_as_it_is(reply):
    assert take_tool_calls(reply, TOOLS) == (reply, [])
