"""Whole jobs on a small server that can be made to fail."""

import base64
import io
import json
import time
from collections import Counter

import pytest
from PIL import Image

import genbatch
from jobs import generate, score
from pipelines.engines.openai import server as client
from tests.ar import tiny
from tests.evaluation.support import DRAW, make_run, run_main
from tests.servers.support import KEY, SmallServer, last_text

pytestmark = pytest.mark.server


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0.01)
    with SmallServer() as server:
        yield server
        server.shutdown()


def on(server, stage="ar"):
    return f"{stage}.engine=openai", f"{stage}.base_url={server.url}", f"{stage}.model=served"


def chat(job, server, *overrides):
    return job.run("+modality=text2text", *on(server), *overrides)


def test_a_job_sends_seeds_and_needs_no_model_library_and_stores_no_key(job, server):
    job.write(40)
    process = job.start(
        "+modality=text2text", *on(server), "samples=2", "platform=cpu", PYTHONPROFILEIMPORTTIME="1"
    )
    imported = {line.rpartition("|")[2].strip() for line in process.communicate()[0].splitlines()}
    assert process.returncode == 0 and "openai" in imported
    assert not imported & {"torch", "transformers", "tokenizers", "huggingface_hub"}
    job.assert_whole(40, samples=2)
    assert not any(KEY.encode() in file.read_bytes() for file in job.out.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ar.base_url=null"], "needs an address"),
        (["ar.base_url=http://me:hunter22@127.0.0.1:1/v1"], "no password"),
        (["ar.engine=transformers"], "set ar.engine=openai"),
        (["ar.model=other"], "Choose from: served"),
        (["ar.dtype=float16"], "when the server starts"),
        (["ar.lora=mine"], "cannot honour ar.lora"),
        (["ar.choices=[a,b]"], "cannot honour ar.choices"),
        (["+ar.options.max_tokens=3"], "Use ar.max_tokens"),
    ],
)
def test_settings_that_cannot_work_stop_the_job_before_any_request(
    job, server, monkeypatch, overrides, message
):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)  # The client's own default is not ours.
    job.write(1)
    code, output = chat(job, server, *(f"++{each.lstrip('+')}" for each in overrides))
    assert code == 2 and message in output and "hunter22" not in output and not server.bodies


def test_a_wrong_key_stops_the_job_and_is_not_shown(job, server, monkeypatch):
    job.write(3)
    assert chat(job, server, "data.limit=1").code == 0
    monkeypatch.setenv("OPENAI_API_KEY", "sk-revoked-since")
    code, output = chat(job, server)
    assert code == 2 and "refuses the key" in output and "revoked" not in output
    assert job.status()["failed"] == 0


def test_a_run_may_move_to_another_address_but_not_to_another_model(job, server):
    job.write(6)
    assert chat(job, server, "data.limit=2").code == 0
    with SmallServer() as other:
        try:
            assert chat(job, other, "data.limit=4").code == 0
            other.root = "owner/second"
            code, output = chat(job, other)
        finally:
            other.shutdown()
    assert code == 2 and "serves owner/second" in output and len(other.bodies) == 2


def test_a_finished_run_is_not_taken_for_that_of_another_model(job, server):
    def unnamed():
        return job.call(generate.main, "+modality=text2text", "platform=cpu", "prompt=hi", *on(server)).code

    job.write(1)
    assert chat(job, server).code == unnamed() == 0
    server.root = "owner/second"
    code, output = chat(job, server)
    assert code == 2 and "serves owner/second, not owner/first" in output
    assert chat(job, server, "dry_run=true").code == 0
    assert unnamed() == 0 and len(server.bodies) == 3
    server.root = "owner/first"
    assert unnamed() == 0 and len(server.bodies) == 3


def test_only_a_finished_run_needs_no_server(job, server):
    job.write(2)
    assert chat(job, server, "data.limit=1").code == 0
    server.shutdown()
    server.server_close()
    assert chat(job, server, "data.limit=1").code == 0
    assert chat(job, server, "+ar.options.retry_seconds=0.2").code == 1
    code, output = chat(job, server, "output.dir=new")
    assert code == 2 and "does not answer" in output


def test_a_server_that_comes_back_with_another_model_is_not_used(job, server):
    def restart(body):
        if last_text(body) == "prompt 2":
            server.root = "owner/second"
            return "drop"

    job.write(5)
    server.script = restart
    code, output = chat(job, server, "ar.batch_size=1")
    assert code == 2 and "serves owner/second" in output and job.status()["done"] == 2


@pytest.mark.parametrize("fault", [(429, {}), (500, {}), (502, {}), (503, {}), "drop", "hang"], ids=str)
def test_a_passing_fault_is_tried_again(job, server, fault):
    tries = Counter()

    def fail_twice(body):
        tries[last_text(body)] += 1
        if last_text(body) in ("prompt 1", "prompt 7") and tries[last_text(body)] <= 2:
            return time.sleep(1.5) if fault == "hang" else fault

    job.write(10)
    server.script = fail_twice
    assert chat(job, server, "+ar.options.timeout=1").code == 0
    job.assert_whole(10)
    assert tries["prompt 1"] >= 3


def test_nothing_is_sent_until_retry_after_has_passed(job, server):
    times = []

    def busy_at_first(body):
        times.append(time.monotonic())
        return (429, {"Retry-After": "1"}) if len(times) == 1 else None

    job.write(3)
    server.script = busy_at_first
    assert chat(job, server, "ar.batch_size=1").code == 0
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize("fault", [(400, {}), (500, {}), (502, {}), "drop"], ids=str)
def test_a_row_that_the_server_cannot_do_fails_alone(job, server, fault):
    cause, tries = ("the server refuses", 1) if fault == (400, {}) else ("the server failed", 5)
    job.write(6)
    server.script = lambda body: fault if last_text(body) == "prompt 4" else None
    assert chat(job, server, "+ar.options.retry_seconds=5").code == 3
    job.assert_whole(6, failed=[4])
    assert next(row["error"] for row in job.rows() if row["error"]).startswith(cause)
    assert sum(last_text(body) == "prompt 4" for body in server.bodies) >= tries


@pytest.mark.parametrize(
    "fault", [(500, {}), (502, {}), (503, {}), "drop", (429, {"Retry-After": "9999"})], ids=str
)
def test_a_server_that_stays_down_stops_the_job_and_blames_no_row(job, server, fault):
    job.write(70)
    server.script = lambda body: fault if len(server.bodies) > 5 else None
    code, output = chat(job, server, "+ar.options.retry_seconds=1", "ar.batch_size=1")
    assert code == 1 and "has given no result" in output
    assert (job.status()["done"], job.status()["failed"]) == (5, 0)
    server.script = lambda body: None
    assert chat(job, server).code == 0
    job.assert_whole(70)


def test_a_redirect_is_not_followed(job, server):
    job.write(1)
    server.script = lambda body: (307, {"Location": f"{server.url}/elsewhere"})
    assert chat(job, server).code == 2 and len(server.bodies) == 1


@pytest.mark.parametrize(("overrides", "wanted"), [([], 150), (["ar.batch_size=7"], 7)])
def test_concurrency_rises_unasked_up_to_batch_size(job, server, overrides, wanted):
    def wait_for_a_full_batch(body):
        deadline = time.monotonic() + 30
        while server.peak < wanted and time.monotonic() < deadline:
            time.sleep(0.05)

    job.write(150)
    server.script = wait_for_a_full_batch
    assert chat(job, server, *overrides).code == 0
    assert server.peak == wanted


def test_concurrency_falls_to_what_the_server_takes(job, server):
    job.write(300)
    server.script = lambda body: (429, {}) if server.running > 6 else time.sleep(0.02)
    assert chat(job, server).code == 0
    job.assert_whole(300)
    assert len(server.bodies) < 400


@pytest.mark.parametrize(
    "message",
    [
        {"reasoning": "hm", "content": "\n\nfur"},
        {"reasoning_content": "hm", "content": "fur"},
        {"content": "<think>hm</think>fur"},
        {"content": "hm\n</think>\nfur"},
    ],
    ids=str,
)
def test_a_thought_goes_to_think_and_the_rewrite_to_the_image_server(job, server, message):
    job.write(1)
    server.script = lambda body: message
    settings = (
        "dit.steps=3",
        "dit.guidance=0",
        "dit.size=16x8",
        "dit.negative_prompt=blur",
        "ar.instruction=More, please",
    )
    assert (
        job.run(
            "+modality=text2img", "+bot_task=think_recaption", *on(server), *on(server, "dit"), *settings
        ).code
        == 0
    )
    (row,), (_, asked, drawn) = job.rows(), server.bodies
    assert (row["think"], row["recaption"], row["width"], row["warnings"]) == ("hm", "fur", 16, [])
    assert last_text(asked) == "More, please\n\nprompt 0" and asked["chat_template_kwargs"]["enable_thinking"]
    assert drawn == {
        **{"model": "served", "prompt": "fur", "size": "16x8", "seed": 0, "num_inference_steps": 3},
        **{
            "guidance_scale": 0,
            "negative_prompt": "blur",
            "response_format": "b64_json",
            "output_format": "png",
        },
    }


def test_a_model_that_does_not_think_is_asked_in_two_turns(job, server):
    job.write(1)
    assert chat(job, server, "+bot_task=think", "+ar.options.chat_template_kwargs=null").code == 0
    (row,) = job.rows()
    assert "step by step" in row["think"] and "final answer" in row["text"] and row["output_tokens"] == 4
    assert not any("chat_template_kwargs" in body for body in server.bodies)


def test_a_stop_string_ends_the_answer_and_not_the_thought(job, server):
    job.write(1)
    server.script = lambda body: (
        {"reasoning": "a"} if "stop" in body else {"reasoning": "a.b", "content": "c.d"}
    )
    assert chat(job, server, "ar.stop=[.]").code == 0
    assert [(row["think"], row["text"]) for row in job.rows()] == [("a.b", "c")]


THOUGHT = "One. " + "Hm " * 30 + "two."


def opens_the_thought(body):
    """A template that ends in `<think>` unless thinking is off, on a server with no reasoning parser."""
    thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
    text = f"{THOUGHT}\n</think>\n\n" * thinks + "It is 391. Sure."
    for stop in body.get("stop", ()):
        text = text.partition(stop)[0]
    words, limit = text.split(" "), body.get("max_completion_tokens", 999)
    return {"content": " ".join(words[:limit]), "finish_reason": "length" if len(words) > limit else "stop"}


@pytest.mark.parametrize(
    ("overrides", "think", "text", "is_flagged"),
    [
        (["ar.stop=[.]"], THOUGHT, "It is 391", False),
        (["ar.max_tokens=2"], "One. Hm", "", True),
        (["ar.stop=[.]", "ar.max_tokens=2"], "One. Hm", "", True),
        (["+bot_task=think"], THOUGHT, "It is 391. Sure.", False),
        (["+bot_task=vanilla", "ar.max_tokens=2"], None, "It is", False),
    ],
)
def test_a_thought_that_the_template_opens_is_never_the_answer(
    job, server, overrides, think, text, is_flagged
):
    job.write(3)
    server.script = opens_the_thought
    assert chat(job, server, *overrides).code == 0
    got = [(row["think"], row["text"], bool(row["warnings"])) for row in job.rows()]
    assert got == [(think, text, is_flagged)] * 3
    assert sum("17 times 23" in last_text(body) for body in server.bodies) <= 4
    assert not any("step by step" in last_text(body) for body in server.bodies)


def test_missing_log_probabilities_stop_the_job(job, server):
    job.write(1)
    code, output = chat(job, server, "ar.logprobs=0")
    assert code == 2 and "sends no log-probabilities" in output


@pytest.mark.parametrize("count", [1, 2])
def test_pictures_reach_the_server_pixel_for_pixel(job, server, count):
    pictures = [Image.effect_noise((9 + at, 7), 60).convert("RGB") for at in range(count)]
    for at, picture in enumerate(pictures):
        picture.save(job.folder / f"{at}.png")
    job.input.write_text(json.dumps({"prompt": "猫", "images": [f"{at}.png" for at in range(count)]}) + "\n")
    settings = "+modality=img2img", "+bot_task=recaption", "dit.strength=0.5"
    assert job.run(*settings, *on(server), *on(server, "dit")).code == 0
    asked, edited = server.bodies
    urls = [part["image_url"]["url"] for part in asked["messages"][0]["content"][:-1]]
    shown = [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]
    for sent in shown, edited["image" if count == 1 else "image[]"]:
        assert [each.tobytes() for each in sent] == [each.tobytes() for each in pictures]
    assert (edited["seed"], edited["strength"]) == ("0", "0.5") and "猫" in edited["prompt"]


def test_a_batch_line_is_sent_whole_and_in_the_form_of_openais_spec(job, server):
    from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming as Spec
    from pydantic import TypeAdapter

    own = {
        "messages": tiny.TOOL_TURNS,
        "tools": tiny.TOOLS,
        "tool_choice": "required",
        "seed": 9,
        "stop": ["x"],
    }
    own |= {"response_format": tiny.RESPONSE_FORMAT, "logit_bias": {"7": 2}, "reasoning_effort": "low"}
    job.input.write_text(json.dumps({"body": own | {"model": "other", "max_tokens": 3, "top_p": 0.1}}) + "\n")
    server.script = lambda body: {"content": None, "tool_calls": [tiny.CALL]}
    server.prompt_tokens = lambda body: len(str(body))
    assert chat(job, server, "ar.top_p=0.5").code == 0
    sent, (row,) = server.bodies[-1], job.rows()
    assert sent == own | {"model": "served", "max_completion_tokens": 3, "top_p": 0.5}
    assert sent.keys() <= Spec.__annotations__.keys()
    checked = (spec := TypeAdapter(Spec)).validate_python(sent)
    assert spec and len([*checked["messages"], *checked["tools"]]) == 4  # Lists are checked as they are read.
    assert (json.loads(row["tool_calls"]), row["finish_reason"]) == ([tiny.CALL], "tool_calls")

    server.prompt_tokens = lambda body: len(str(body["messages"]))
    code, output = chat(job, server, "output.dir=without")
    assert code == 2 and "does not show to this model" in output


def test_a_name_and_a_pictures_detail_are_sent_or_stop_the_job(job, server):
    Image.new("RGB", (8, 8)).save(job.folder / "a.png")
    parts = [{"type": "image_url", "image_url": {"url": "a.png", "detail": each}} for each in ("auto", "low")]
    turn = {"role": "user", "name": "alice", "content": [*parts, {"type": "text", "text": "Same?"}]}
    job.input.write_text(json.dumps({"body": {"messages": [turn]}}) + "\n")
    code, output = job.run("+modality=img2text", "ar.engine=transformers", "ar.model=any/model")
    assert code == 2 and "line 1 has image_url.detail," in output
    assert job.run("+modality=img2text", *on(server)).code == 0
    (body,) = server.bodies
    (sent,) = body["messages"]
    assert body.keys() == {"model", "messages", "seed"} and sent["name"] == "alice"
    assert [part["image_url"].get("detail") for part in sent["content"][:2]] == [None, "low"]


def test_a_dry_run_shows_the_request_and_sends_nothing(job, server):
    job.write(1)
    code, output = chat(job, server, "dry_run=true", "ar.max_tokens=7", "+bot_task=think")
    assert code == 0 and output.count('"max_completion_tokens": 7') == 2 and not server.bodies
    code, output = job.run("+modality=text2img", *on(server, "dit"), "dry_run=true", "dit.steps=3")
    assert code == 0 and '"num_inference_steps": 3' in output and not server.bodies


def test_a_served_judge_rates_each_picture_and_a_refusal_is_unscored(server, tmp_path, capsys):
    run = make_run(tmp_path / "run", [{"prompt": "a kite"}, {"prompt": "a secret"}], *DRAW)
    server.script = lambda body: {"content": "I cannot." if "secret" in last_text(body) else '{"score": 7}'}
    assert run_main(score, run, "--scorer", "judge", *on(server)) == 3
    assert "from served at owner/first" in capsys.readouterr().out
    assert [row["scores"]["judge"] for row in genbatch.open_run(run)] == [7, None]
    for body in server.bodies:
        assert body["temperature"] == 0 and body["response_format"]["json_schema"]["schema"]["required"] == [
            "score"
        ]
        assert [part["type"] for part in body["messages"][-1]["content"]] == ["image_url", "text"]

    server.root, server.script = "owner/second", lambda body: {"content": '{"score": 3}'}
    assert run_main(score, run, "--scorer", "judge", *on(server)) == 0
    assert [row["scores"]["judge"] for row in genbatch.open_run(run)] == [3, 3]
