"""vLLM's own server and `run-batch`, against our engines. One tiny model sees, thinks and calls a tool."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from pipelines.contract import Request
from pipelines.engines import engine_kind
from tests.ar import tiny
from tests.ar.conftest import vllm_on_cpu  # noqa: F401
from tests.servers.support import real_server

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("vllm_on_cpu")]

OPTIONS = ["--dtype=float32", "--enforce-eager", "--max-model-len=512", "--served-model-name=served"]
PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
BEGUN = {"continue_final_message": True, "add_generation_prompt": False}


def user(text):
    return [{"role": "user", "content": text}]


# Each batch line's body, and the reply that the model is taught for it.
LINES = [
    ({"messages": user("red"), "max_tokens": 60}, "<think>two circles</think>a photo of red squares"),
    ({"messages": user("blue"), "max_completion_tokens": 3, **NO_THOUGHT}, "two blue squares on the left"),
    ({"messages": user("green"), "stop": " on", **NO_THOUGHT}, "green circles on the right"),
    (
        {"messages": user("red"), "tools": tiny.TOOLS, "max_tokens": 99, **NO_THOUGHT},
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>',
    ),
    ({"messages": tiny.TOOL_TURNS, "tools": tiny.TOOLS, **NO_THOUGHT}, "Yes blue"),
    (
        {"messages": [*user("two"), {"role": "assistant", "content": "a photo"}], **BEGUN, **NO_THOUGHT},
        " of two",
    ),
    ({"messages": user("left"), "response_format": tiny.RESPONSE_FORMAT, **NO_THOUGHT}, '{"a": "red"} No'),
    ({"messages": user("right"), "logit_bias": {"70": 99}, "max_tokens": 4, **NO_THOUGHT}, "No"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    processor, config = tiny._idefics3("idefics3")
    words = processor.tokenizer
    words.add_tokens(["<tool_call>", "</tool_call>"])
    processor.chat_template = words.chat_template = tiny.USES_TOOLS.replace("IMAGE", "<image>")
    config["text_config"]["initializer_range"] = 0.02
    torch.manual_seed(0)
    made = transformers.AutoModelForImageTextToText.from_config(transformers.Idefics3Config(**config))

    def prompt(body):
        turns = json.loads(
            json.dumps(body["messages"]).replace(json.dumps('{"city": "Oslo"}'), '{"city": "Oslo"}')
        )
        variables = {"add_generation_prompt": True} | body.get("chat_template_kwargs", {})
        variables |= {name: body[name] for name in ("tools", *BEGUN) if name in body}
        return words.apply_chat_template(turns, tokenize=False, **variables)

    tiny.teach(made, words, [(prompt(body), f"{reply}<|im_end|>") for body, reply in LINES])
    folder = tmp_path_factory.mktemp("model")
    made.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    arguments = ["-m", "vllm.entrypoints.openai.api_server", f"--model={model}", *OPTIONS, *PARSERS]
    with real_server(arguments, tmp_path_factory.mktemp("server") / "log") as url:
        yield url


@pytest.fixture(scope="module")
def in_process(model):
    engine = engine_kind("vllm").load(tiny.task(model, options={"enforce_eager": True, "max_model_len": 512}))
    yield engine
    engine.close()


def served(url, requests, *preset, **settings):
    task = tiny.task("served", *preset, base_url=url, **settings)
    engine = engine_kind("openai").load(task)
    try:
        return tiny.run(engine, task, requests)
    finally:
        engine.close()


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        (("text2text", "vanilla"), {}),
        (("text2text", "vanilla"), {"system_prompt": "two", "temperature": 1.3, "top_k": 5, "top_p": 0.99}),
        (("text2text", "vanilla"), {"json_schema": json.dumps(tiny.SCHEMA), "top_k": 0}),
        (("img2text", "vanilla"), {}),
        (("text2img", "recaption"), {"instruction": "{prompt}"}),
    ],
    ids=str,
)
def test_the_server_writes_what_the_vllm_engine_writes(url, in_process, model, preset, settings):
    words = ["blue", "green", "right", "left"]
    requests = [Request((at, 0), at, word) for at, word in enumerate(words)]
    if preset[0] == "img2text":
        requests = [
            replace(each, images=[tiny.picture(each.seed)] * (1 + each.seed % 2)) for each in requests
        ]
    settings = {"temperature": 0, "logprobs": 2, "max_tokens": 6} | settings
    expected = tiny.run(in_process, tiny.task(model, *preset, **settings), requests)
    assert len({str(result.token_logprobs) for result in expected}) > 1
    for got, wanted in zip(served(url, requests, *preset, **settings), expected, strict=True):
        assert replace(got, token_logprobs=None) == replace(wanted, token_logprobs=None)
        for ours, theirs in zip(got.token_logprobs, wanted.token_logprobs, strict=True):
            assert (ours["token"], len(ours["top"])) == (theirs["token"], 2)
            assert ours["logprob"] == pytest.approx(theirs["logprob"], abs=1e-4)


def test_a_prompt_that_is_too_long_fails_its_row(url):
    requests = [Request((0, 0), 0, "red"), Request((1, 0), 0, "red " * 600)]
    thought, long = served(url, requests, temperature=0, max_tokens=60)
    assert (thought.think, thought.text) == ("two circles", "a photo of red squares")
    assert long.error.startswith("the server refuses the row: 400")


def test_a_batch_file_gets_the_replies_of_run_batch_on_every_engine(job, url, in_process, model, monkeypatch):
    lines = [
        {"custom_id": str(at), "method": "POST", "url": "/v1/chat/completions"}
        | {"body": {"model": "served", "temperature": 0, "logprobs": True, "top_logprobs": 1} | body}
        for at, (body, _) in enumerate(LINES)
    ]
    job.input.write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = ["-i", job.input, "-o", job.folder / "theirs.jsonl"]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.launchers.run_batch",
        f"--model={model}",
        *OPTIONS,
        *PARSERS,
    ]
    subprocess.run([*command, *files], check=True)
    theirs = [json.loads(line)["response"]["body"] for line in files[-1].read_text().splitlines()]
    assert {each["choices"][0]["finish_reason"] for each in theirs} == {"stop", "length", "tool_calls"}

    monkeypatch.setattr("pipelines.engines.vllm.engine.VllmEngine", lambda task: in_process)
    local = (f"ar.model={model}",)
    for engine, settings in (
        ("openai", ("ar.model=served", f"ar.base_url={url}")),
        ("transformers", local),
        ("vllm", local),
    ):
        job.out = job.folder / engine
        code, output = job.run("+modality=text2text", f"ar.engine={engine}", *settings)
        assert code == 0, output
        for row, body in zip(sorted(job.rows(), key=lambda row: row["row"]), theirs, strict=True):
            choice, where = body["choices"][0], (engine, row["row"])
            message = choice["message"]
            assert (row["think"], row["text"]) == (message["reasoning"], message["content"] or ""), where
            assert (row["finish_reason"], row["prompt_tokens"]) == (
                choice["finish_reason"],
                body["usage"]["prompt_tokens"],
            ), where
            calls = [call["function"] for call in json.loads(row["tool_calls"] or "[]")]
            assert calls == [call["function"] for call in message.get("tool_calls", [])], where
            first = choice["logprobs"]["content"][0]["logprob"]
            assert row["token_logprobs"][0]["logprob"] == pytest.approx(first, abs=1e-3), where
