"""Find the tool calls in a reply, in the ways that families of chat models write them."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Tools = Sequence[Mapping[str, Any]]
_Calls = Iterator[tuple[str, Any]]  # Each one's name and arguments.

# For finding out whether a template, here or on a server, shows tools to the model.
EXAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Finds a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


def _json_objects(match: re.Match[str], tools: Tools) -> _Calls:
    found = json.loads(match["body"])
    for call in found if isinstance(found, list) else [found]:
        yield call["name"], call["arguments" if "arguments" in call else "parameters"]


def _bare_json(match: re.Match[str], tools: Tools) -> _Calls:
    """Without markup, only a tool's name tells a call from an answer in JSON."""
    for name, arguments in _json_objects(match, tools):
        if _parameters(name, tools) is None:
            raise KeyError(name)
        yield name, arguments


def _named_json(match: re.Match[str], tools: Tools) -> _Calls:
    yield match["name"], json.loads(match["body"])


def _gemma(match: re.Match[str], tools: Tools) -> _Calls:
    """JSON with bare keys, and a token for a quote."""
    pieces = match["body"].split('<|"|>')
    pieces[::2] = [re.sub(r"([^\s{}\[\],:]+)\s*:", r'"\1":', piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    yield match["name"], json.loads("".join(pieces))


def _python(match: re.Match[str], tools: Tools) -> _Calls:
    """Parsed, and never run."""
    for line in ast.parse(match["body"].strip()).body:
        written = getattr(line, "value", None)
        for call in written.elts if isinstance(written, ast.List) else [written]:
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError("it is no call by keywords")
            yield ast.unparse(call.func), {each.arg: ast.literal_eval(each.value) for each in call.keywords}


def _tagged(argument: str) -> Callable[[re.Match[str], Tools], _Calls]:
    """Such values have no quotes, so the tool's schema says which are text."""

    def read(match: re.Match[str], tools: Tools) -> _Calls:
        if re.sub(argument, "", match["body"], flags=re.DOTALL).strip():
            raise ValueError("it holds more than arguments")
        schemas = _parameters(match["name"], tools) or {}
        pairs = re.findall(argument, match["body"], re.DOTALL)
        yield match["name"], {key: _typed(text, schemas.get(key) or {}) for key, text in pairs}

    return read


def _parameters(name: str, tools: Tools) -> Mapping[str, Any] | None:
    functions = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    return next(((each.get("parameters") or {}).get("properties") or {} for each in functions), None)


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    if any("string" in (each.get("type") or ()) for each in (schema, *schema.get("anyOf", ()))):
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


_NAME = r"(?P<name>[\w.-]+)"
# By family: a pattern for one call or one list of calls, and its reader.
FORMATS = {
    "Hermes, Qwen2.5, Qwen3": (r"<tool_call>\s*(?P<body>\{.*?\})\s*</tool_call>", _json_objects),
    "Qwen3-Coder, Qwen3.5": (
        rf"<tool_call>\s*<function={_NAME}>(?P<body>.*?)</function>\s*</tool_call>",
        _tagged(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    ),
    "GLM": (
        rf"<tool_call>{_NAME}(?P<body>.*?)</tool_call>",
        _tagged(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "Mistral, older": (r"\[TOOL_CALLS\]\s*(?P<body>\[.*\])", _json_objects),
    "Mistral": (
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\](?P<body>.*?)(?=\[TOOL_CALLS\]|\Z)",
        _named_json,
    ),
    "gpt-oss": (
        r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? to=functions\."
        rf"{_NAME}.*?<\|message\|>(?P<body>.*?)(?:<\|call\|>|\Z)",
        _named_json,
    ),
    "Gemma 4": (rf"<\|tool_call>call:{_NAME}(?P<body>\{{.*?\}})<tool_call\|>(?:<\|tool_response>)?", _gemma),
    "LFM2": (r"<\|tool_call_start\|>(?P<body>.*?)<\|tool_call_end\|>", _python),
    "OLMo 3": (r"<function_calls>(?P<body>.*?)</function_calls>", _python),
    "Llama 3": (r"\A\s*(?:<\|python_tag\|>)?(?P<body>\{.*\})\s*\Z", _bare_json),
}


def take_tool_calls(reply: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
    """The rest of the reply, and its calls in OpenAI's form. A call that cannot be read stays in the rest."""
    for pattern, read in FORMATS.values():
        found: list[tuple[str, str]] = []
        rest, end = "", 0
        for match in re.finditer(pattern, reply, re.DOTALL):
            try:
                found += [(name, _as_text(arguments)) for name, arguments in read(match, tools)]
            except (ValueError, KeyError, TypeError, SyntaxError, RecursionError):
                continue
            rest, end = rest + reply[end : match.start()], match.end()
        if found:
            return (rest + reply[end:]).strip(), [tool_call(at, *each) for at, each in enumerate(found)]
    return reply, []


def shows_a_call(reply: str) -> bool:
    """Whether it holds a tag of the kind that marks one, in any family."""
    return bool(
        re.search(r"[<\[][^\s<>\]]*(?:tool.?call|function|invoke|DSML|python_tag)", reply, re.IGNORECASE)
    )


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def tool_call(number: int, name: str, arguments: str) -> dict[str, Any]:
    # Mistral's templates take back only ids of nine letters and digits.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
