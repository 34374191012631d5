"""Choosing samples by score, and the layouts `sft`, `pairs` and `openai`."""

import base64
import io
import json

import pyarrow.parquet as pq
import pytest
from openai.types import BatchError, ImagesResponse
from openai.types.chat import ChatCompletion
from PIL import Image

import genbatch
from prompt_utils.errors import SettingsError
from tests.evaluation.support import (
    DRAW,
    WRITE,
    exported,
    green,
    load,
    make_run,
    number,
    red,
    refusal,
    results,
)

CUT = {"text": "9 and", "finish_reason": "length"}
FAILED = {"error": "refused: no"}
CALL = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOKEN = {"token": "1", "id": 5, "logprob": float("-inf")}
REPLIES = {
    "spread": [{"text": "2"}, {"text": "3 a"}, {"text": "3 b"}],
    "tied": [{"text": "1 a"}, {"text": "1 b"}, {"text": "no score"}],
    "cut": [CUT, {"text": "5"}, {"text": "4"}],
    "alone": [FAILED, {"text": "7"}, {"text": " "}],
    "failed": [FAILED] * 3,
}


@pytest.fixture(scope="module")
def replied(tmp_path_factory):
    rows = [{"id": name, "prompt": results(*samples)} for name, samples in REPLIES.items()]
    run = make_run(tmp_path_factory.mktemp("replies") / "run", rows, *WRITE, "samples=3")
    with pytest.warns(UserWarning, match="no score"):
        genbatch.open_run(run).score(number, name="gain")
        genbatch.open_run(run).score(lambda row: number(row), name="loss", lower_is_better=True)
    return run


def lines_of(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("options", "kept", "said"),
    [
        ("gain --best 1", ["3 a", "1 a", "9 and", "7"], "4 of 15: each prompt's 1 with the highest gain."),
        ("loss --best 2", ["2", "3 a", "1 a", "1 b", "5", "4", "7"], "each prompt's 2 with the lowest loss."),
        ("gain --min 5", ["9 and", "5", "7"], "3 of 15: those whose gain is 5 or more."),
        ("loss --min 2", ["2", "1 a", "1 b"], "those whose loss is 2 or less."),
        ("gain --min 4 --best 1", ["9 and", "7"], "highest gain, if it is 4 or more."),
    ],
)
def test_samples_are_kept_by_score_and_the_rest_are_counted(replied, to, capsys, options, kept, said):
    exported(replied, "jsonl", to, "--score", *options.split())
    assert [line["text"] for line in lines_of(to / "results.jsonl")] == kept
    output = capsys.readouterr().out
    assert (
        said in output and "2 are left out, as not scored" in output and "4 are left out, as failed" in output
    )


def test_the_best_is_chosen_among_the_first_samples_through_python(replied, to):
    genbatch.open_run(replied).export("parquet", to, samples=2, score="loss", best=1)
    assert pq.read_table(to)["text"].to_pylist() == ["2", "1 a", "5", "7"]


@pytest.mark.parametrize(
    ("layout", "options", "said"),
    [
        ("jsonl", "--best 1", "Name a stored score with --score."),
        ("pairs", "--partial", "has these: gain, loss."),
        ("jsonl", "--score gian --best 1", "--score names 'gian'"),
        ("jsonl", "--score gain", "needs --min X or --best N"),
        ("jsonl", "--score gain --best 0", "a whole number from 1"),
        ("jsonl", "--score gain --min nan", "a finite number"),
        ("jsonl", "--score gain --min 10", "Kept 0 of 15"),
        ("pairs", "--partial --score gain --best 1", "--best does not apply"),
        ("pairs", "--partial --score gain --samples 1", "compares a prompt's samples"),
        ("sft", "", "row 3 (id 'alone') sample 0: refused"),
        ("imagefolder", "", "neither drew nor read any"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(replied, to, layout, options, said):
    assert said in refusal(replied, layout, to, *options.split())


@pytest.mark.parametrize("option", [{"samples": 1.0}, {"best": "1"}, {"min": "1"}])
def test_an_option_of_the_wrong_type_is_refused_in_python(replied, to, option):
    with pytest.raises(SettingsError, match="number"):
        genbatch.open_run(replied).export("jsonl", to, score="gain", **option)


def test_a_drawn_run_is_refused_where_it_does_not_fit(drawn, to):
    assert "wrote none" in refusal(drawn, "sft", to)
    assert "Score it first" in refusal(drawn, "pairs", to)
    assert "expects every sample" in refusal(drawn, "geneval", to, "--score", "red", "--best", 1)


def test_a_point_that_keeps_nothing_gets_no_folder(swept, to, capsys):
    (sweep := genbatch.open_sweep(swept)).score(green)
    sweep.export("imagefolder", to, score="green", min=5)
    assert sorted(point.name for point in to.iterdir()) == [f"dit.guidance=10,dit.steps={n}" for n in (4, 8)]
    assert capsys.readouterr().out.count("is left to export") == 2


def test_sft_leaves_out_cut_replies_before_it_picks_the_best(replied, to, capsys):
    assert "writes Parquet" in refusal(replied, "sft", to.with_suffix(".jsonl"), "--partial")
    exported(replied, "sft", file := to.with_suffix(".parquet"), "--partial", "--score", "gain", "--best", 1)
    rows = pq.ParquetFile(file).read().to_pylist()
    assert [row["messages"][1]["content"] for row in rows] == ["3 a", "1 a", "5", "7"]
    assert rows[0]["messages"][0] == {"role": "user", "content": results(*REPLIES["spread"])}
    assert list(rows[0]) == ["messages", "id", "row", "sample", "score.gain", "score.loss"]
    output = capsys.readouterr().out
    assert "1 is left out, as cut off" in output and "1 is left out, as empty" in output


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ("gain", [("3 a", "2", 3, 2), ("5", "4", 5, 4)]),
        ("loss", [("2", "3 b", 2, 3), ("4", "5", 4, 5)]),
        ("gain --min 4", [("5", "4", 5, 4)]),
    ],
)
def test_a_pair_is_the_best_whole_reply_against_the_worst_and_never_a_tie(
    replied, to, capsys, options, pairs
):
    exported(replied, "pairs", to, "--partial", "--score", *options.split())
    rows = pq.read_table(to / "data").to_pylist()
    sides = [
        (r["chosen"][0]["content"], r["rejected"][0]["content"], r["score_chosen"], r["score_rejected"])
        for r in rows
    ]
    assert sides == pairs
    output = capsys.readouterr().out
    assert "1 of the prompts: the samples tie" in output and "2 of the prompts: fewer than two" in output


def test_picture_pairs_also_have_the_columns_that_diffusion_dpo_reads(drawn, to, tmp_path):
    genbatch.open_run(drawn).score(red)
    exported(drawn, "pairs", to, "--score", "red")
    scores = genbatch.open_run(drawn).to_pandas().groupby("row")["score.red"]
    for row, best, worst in zip(load(to), scores.max(), scores.min(), strict=True):
        first, second = (Image.open(io.BytesIO(row[name])) for name in ("jpg_0", "jpg_1"))
        reds = [image.getpixel((0, 0))[0] for image in (row["chosen"], row["rejected"], first, second)]
        assert reds == [best, worst] * 2 and row["label_0"] == 1 and row["caption"] == row["prompt"]

    # Each sample of this run looks at another picture, so none is a rival of another.
    judged = make_run(tmp_path / "judged", drawn, *WRITE, "modality=img2text", "data.limit=1")
    genbatch.open_run(judged).score(lambda row: row["sample"], name="order")
    assert "fewer than two" in refusal(judged, "pairs", tmp_path / "none", "--score", "order")


def test_a_conversation_comes_out_as_it_was_asked_even_away_from_its_input(tmp_path, to):
    thinking = results({"think": "hmm", "text": "", "tool_calls": json.dumps([CALL])})
    turns = [("human", "hi"), ("gpt", "hello"), ("human", "say again"), ("gpt", "the reference")]
    rows = [
        {"system": "Be theirs.", "conversations": [{"from": role, "value": text} for role, text in turns]},
        {"conversations": [{"from": "human", "value": thinking}]},
    ]
    run = make_run(tmp_path / "run", rows, *WRITE, "ar.system_prompt=Be ours.")
    run.with_suffix(".jsonl").unlink()
    exported(run, "sft", to)
    first, second = load(to)["messages"]
    assert [turn["content"] for turn in first] == ["Be theirs.", "hi", "hello", "say again", "again"]
    assert second[0] == {"role": "system", "content": "Be ours."}
    assert second[2] == {
        **{"role": "assistant", "content": "", "reasoning_content": "hmm", "thinking": "hmm"},
        "tool_calls": [CALL | {"function": {"name": "add", "arguments": {"a": 1}}}],
    }


def test_an_image_task_teaches_its_rewrite(tmp_path, to):
    run = make_run(tmp_path / "run", [{"prompt": "a fox"}], *DRAW, *WRITE[1:], "bot_task=recaption")
    exported(run, "sft", to)
    (asked, answer), rewrite = load(to)[0]["messages"], next(iter(genbatch.open_run(run)))["recaption"]
    assert (asked["content"], answer["content"]) == ("a fox", rewrite)


def test_batch_output_parses_with_the_official_types(tmp_path, to, capsys):
    counted = {"prompt_tokens": 3, "output_tokens": 2}
    thinking = {
        "think": "hmm",
        "text": "1",
        "token_logprobs": [TOKEN | {"top": [TOKEN | {"logprob": float("nan")}]}],
        "finish_reason": "eos",
    }
    calling = {"text": "", "tool_calls": json.dumps([CALL]), "finish_reason": "tool_calls"}
    asked = [results(thinking | counted, calling | counted), results(FAILED, CUT), "refuse"]
    rows = [
        {"id": 0, "custom_id": f"r-{at}", "body": {"messages": [{"role": "user", "content": text}]}}
        for at, text in enumerate(asked)
    ]
    run = make_run(tmp_path / "run", rows, *WRITE, "ar.model=tiny", "samples=2")
    assert exported(run, "openai", to) == ["output.jsonl"]
    good, half, failed = lines = lines_of(to / "output.jsonl")
    assert [line["custom_id"] for line in lines] == ["r-0", "r-1", "r-2"]

    whole, cut = (
        ChatCompletion.model_validate(line["response"]["body"], strict=True) for line in (good, half)
    )
    thought, called = whole.choices
    assert (whole.model, whole.usage.total_tokens, good["response"]["status_code"], good["error"]) == (
        "tiny",
        7,
        200,
        None,
    )
    assert (thought.message.content, thought.message.reasoning_content, thought.finish_reason) == (
        "1",
        "hmm",
        "stop",
    )
    assert thought.logprobs.content[0].logprob == thought.logprobs.content[0].top_logprobs[0].logprob == -9999
    assert called.message.tool_calls[0].function.arguments == '{"a": 1}' and called.message.content is None
    assert [(choice.index, choice.finish_reason) for choice in cut.choices] == [(1, "length")]
    assert failed["response"] is None and BatchError.model_validate(failed["error"]).code == "refused"
    output = capsys.readouterr().out
    assert "1 is left out, as failed beside" in output and "2 of them failed" in output

    exported(run, "jsonl", table := tmp_path / "table")
    assert lines_of(table / "results.jsonl")[0]["token_logprobs"][0]["logprob"] is None
    assert len(load(table)) == 6


def test_batch_output_holds_pictures_and_needs_ids_that_differ(drawn, rough, tmp_path):
    assert "'same' is also the name of row 1" in refusal(rough, "openai", tmp_path / "out")
    exported(drawn, "openai", file := tmp_path / "output.jsonl")
    body = ImagesResponse.model_validate(lines_of(file)[0]["response"]["body"], strict=True)
    assert [Image.open(io.BytesIO(base64.b64decode(each.b64_json))).size for each in body.data] == [
        (8, 8)
    ] * 4
