"""`sft` and `pairs` through TRL's own format functions, and Qwen3's template from its wheel."""

import json
import subprocess
import sys
import zipfile
from runpy import run_path

import pytest
from PIL import Image

import genbatch
from prompt_utils.tool_calls import EXAMPLE_TOOL
from tests.ar import tiny
from tests.ar.test_real_templates import TRL
from tests.evaluation.support import WRITE, exported, load, make_run

pytestmark = pytest.mark.slow


def call_of(city):
    return f'<tool_call>\n{{"name": "probe_tool", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CALLED = turn(
    "assistant", "", tool_calls=[{"function": {"name": "probe_tool", "arguments": {"city": "Bonn"}}}]
)
ASKED = turn("user", "Where?")
# Each request, and the two replies between which its model must choose.
CHATS = [
    (
        {"messages": [turn("system", "Be brief."), ASKED]},
        ["<think>\nhmm\n</think>\n\nRome", "<think>\nso\n</think>\n\nLisbon"],
    ),
    ({"messages": [ASKED], "tools": [EXAMPLE_TOOL]}, [call_of("Rome"), call_of("Lisbon")]),
    ({"messages": [ASKED, CALLED, turn("tool", "found")], "tools": [EXAMPLE_TOOL]}, ["In Bonn", "Near Bonn"]),
    ({"messages": [ASKED, turn("assistant", "It is")], "continue_final_message": True}, [" Rome", " Lisbon"]),
    ({"messages": [ASKED], "chat_template_kwargs": {"enable_thinking": False}}, ["Here", "Over there"]),
]
END = "~"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", TRL]
    subprocess.run([*download, "-d", folder], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder, ["trl/data_utils.py", "trl/chat_templates/qwen3.jinja"])
    return folder / "trl"


@pytest.fixture(scope="module")
def trl(wheel):
    return run_path(str(wheel / "data_utils.py"))


def both_layouts(run):
    genbatch.open_run(run).score(lambda row: len(row["reply"] or "") or row["sample"], name="length")
    exported(run, "sft", run.with_name("sft"))
    exported(run, "pairs", run.with_name("pairs"), "--score", "length")
    return load(run.with_name("sft")), load(run.with_name("pairs"))


def test_a_real_engines_conversations_render_as_they_were_asked_and_answered(wheel, trl, tmp_path):
    words = tiny.tokenizer((wheel / "chat_templates/qwen3.jinja").read_text("utf-8"))
    words.add_tokens(
        [reply + END for _, replies in CHATS for reply in replies]
    )  # A whole reply is one token.
    model = tiny.text_model(tmp_path / "model", generation={"eos_token_id": 2}, max_position_embeddings=1024)
    words.save_pretrained(model)
    rows = [
        {
            "body": body
            | {"stop": END, "logit_bias": {words.convert_tokens_to_ids(r + END): 100 for r in replies}}
        }
        for body, replies in CHATS
    ]
    settings = (
        "modality=text2text",
        "ar.engine=transformers",
        f"ar.model={model}",
        "ar.temperature=5",
        "samples=12",
    )
    run = make_run(tmp_path / "run", rows, *settings)
    sft, pairs = both_layouts(run)

    def rendered(example):
        assert trl["is_conversational"](example)
        return trl["apply_chat_template"](example, words, tools=json.loads(example["tools"] or "null"))

    for example, record in zip(sft, genbatch.open_run(run), strict=True):
        body = CHATS[record["row"]][0]
        begun = body.get("continue_final_message", False)
        prompt = words.apply_chat_template(
            body["messages"],
            tools=body.get("tools"),
            tokenize=False,
            add_generation_prompt=not begun,
            continue_final_message=begun,
            **body.get("chat_template_kwargs", {}),
        )
        assert len(words.encode(prompt)) == record["prompt_tokens"]
        # Qwen3's template gives a last turn that has no thought an empty one.
        ours, theirs = (
            text.replace("<think>\n\n</think>\n\n", "")
            for text in (rendered(example)["text"], f"{prompt}{record['reply']}<|im_end|>\n")
        )
        assert ours == theirs

    for example, (_, replies) in zip(pairs, CHATS, strict=True):
        assert trl["maybe_extract_prompt"](example) == example
        texts = rendered(example)
        worse, better = sorted(replies, key=len)
        assert better in texts["chosen"] and worse in texts["rejected"] and "Where?" in texts["prompt"]
    assert pairs[4]["chat_template_kwargs"] == {"enable_thinking": False}
    assert len(trl["unpair_preference_dataset"](pairs.select_columns(["prompt", "chosen", "rejected"]))) == 10


def test_each_picture_fills_its_own_place_in_a_conversation(trl, tmp_path):
    for shade in (1, 2):
        Image.new("L", (8, 8), shade).save(tmp_path / f"{shade}.png")
    later = [turn("user", "Hello"), turn("assistant", "Hi"), turn("user", "<image> or <image>?")]
    rows = [{"messages": later, "image": ["2.png", "1.png"]}, {"messages": [ASKED], "image": ["1.png"]}]
    sft, pairs = both_layouts(make_run(tmp_path / "run", rows, *WRITE, "modality=img2text", "samples=2"))

    def shades(example, column):
        assert trl["is_conversational"](example)
        turns = trl["prepare_multimodal_messages"](example[column], example["images"])
        return [
            [part["image"].getpixel((0, 0)) for part in each["content"] if "image" in part] for each in turns
        ]

    assert [shades(sft[at], "messages") for at in (0, 2)] == [[[], [], [2, 1], []], [[1], []]]
    assert [shades(example, "prompt") for example in pairs] == [[[], [], [2, 1]], [[1]]]


def test_a_picture_in_a_tools_turn_is_left_out_since_trl_cannot_place_it(trl, tmp_path, capsys):
    Image.new("L", (32, 32)).save(tmp_path / "a.png")
    model = tiny.vision_model(tmp_path / "model", "llava")
    (tmp_path / "model/chat_template.jinja").write_text(tiny.USES_TOOLS.replace("IMAGE", "<image>"))
    rows = [
        {
            "messages": [turn("user", asked), CALLED, turn("tool", found)],
            "image": "a.png",
            "response_format": tiny.RESPONSE_FORMAT,
        }
        for asked, found in (("Where?", "<image>found"), ("<image>Where?", "found"))
    ]
    run = make_run(tmp_path / "run", rows, "modality=img2text", "ar.engine=transformers", f"ar.model={model}")
    exported(run, "sft", to := tmp_path / "sft")
    for example in load(to):
        trl["prepare_multimodal_messages"](example["messages"], example["images"])
    assert list(load(to)["row"]) == [1] and "1 is left out, as a tool's turn" in capsys.readouterr().out


def test_plain_turns_are_conversations_too(trl, tmp_path):
    for dataset in both_layouts(make_run(tmp_path / "run", [{"prompt": "Where?"}], *WRITE, "samples=2")):
        assert trl["is_conversational"](dataset[0])
        assert "Where?|" in str(trl["apply_chat_template"](dataset[0], tiny.tokenizer()))
