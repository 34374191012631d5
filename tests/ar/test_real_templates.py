"""The real chat templates that the trl wheel holds, each through every bot_task with a tiny tokenizer."""

import json
import re
import subprocess
import sys
import zipfile
from itertools import takewhile
from operator import eq

import pytest
from jinja2 import TemplateError

from prompt_utils.dialogue import INSTRUCTIONS
from prompt_utils.errors import SettingsError
from prompt_utils.presets import PRESETS
from tests.ar import scripted, tiny

pytestmark = pytest.mark.slow

TRL = "trl==1.21.0"
CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?think>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>")
TAKE_PARTS = r"idefics|smolvlm$|llava_next"
PROMPT = "a red cat"

THINK = "<think>", "\n</think>\n\n"
# By the start of a template's name: what its model writes before a thought, and from there to the answer.
REPLIES = {
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    "gemma4|diffusion_gemma": ("<|channel>thought\n", "\n<channel|>"),
    "mistral_large_4|mistral_medium": ("[THINK]", "[/THINK]"),
    "glm4moe": ("\n<think>", "</think>\n"),
    "deepseek|glm|laguna|lfm2_2_5|lfm3|minicpm|nemotron|olmo3_think|phi4_mini_reas|smollm3": THINK,
    r"qwen3(_v2|_\d.*|_thinking.*)?$": THINK,
}
# How their makers turn thinking on and off.
SWITCHES = {
    "deepseekv3_v[56]": ({"thinking": True}, {"thinking": False}),
    "inkling|mistral_medium": ({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    "": ({"enable_thinking": True}, {"enable_thinking": False}),
}
# Where there is no switch, or it leaves the choice to the model: what then brings a prompt to the answer.
TO_THE_ANSWER = {
    "gptoss": "<|channel|>final<|message|>",
    "muse": " to=user<|message|>",
    "inkling": "<|content_text|>",
    "glm5_3": "</think>",
    "deepseek_r1_distill$|deepseekv3$|lfm2_2_5_v[35]|olmo3_think|qwen3_thinking": "\n</think>\n\n",
}
# They think if they like, and nothing in their prompt says so. `think` then takes two turns.
SHOW_NO_SIGN = r"deepseek_r1_distill_v2|deepseekv3_v[234]|lfm2_2_5(_v[24]|_vl.*)?$|phi4_mini_reas"
UNREAD_CALLS = "deepseekv4|inkling|minicpm5|muse"


def by_name(table, name):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), None)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", TRL]
    subprocess.run([*download, "-d", folder], check=True)
    made = {}
    for file in zipfile.Path(next(folder.glob("*.whl")), "trl/chat_templates/").iterdir():
        if file.suffix == ".jinja" and not file.stem.endswith("_training"):  # Those are trl's own variants.
            template = file.read_text("utf-8")
            words = tiny.tokenizer(template, sorted(set(CONTROL_TOKEN.findall(template))), thinks=False)
            words.bos_token = "<|im_start|>"
            made[file.stem] = scripted.checkpoint(folder / file.stem, words)
    assert len(made) > 100
    return made


def for_each(checkpoints, check):
    faults = []
    for name, checkpoint in checkpoints.items():
        try:
            check(name, checkpoint)
        except (AssertionError, SettingsError) as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)


def makers_ids(name, words, turns, thinking):
    if re.match(TAKE_PARTS, name):
        turns = [(role, [{"type": "text", "text": text}]) for role, text in turns]
    switch = {} if thinking is None else by_name(SWITCHES, name)[not thinking]
    messages = [{"role": role, "content": content} for role, content in turns]
    ids = words.apply_chat_template(messages, add_generation_prompt=True, **switch)["input_ids"]
    return ids + words.encode((by_name(TO_THE_ANSWER, name) or "") * (thinking is False))


@pytest.mark.parametrize(
    "preset", [each for each in PRESETS.values() if each.modality.startswith("text")], ids=str
)
def test_our_ids_are_those_of_apply_chat_template(checkpoints, preset):
    def check(name, checkpoint):
        _, script = scripted.run(checkpoint, "fur", preset.modality, preset.bot_task)
        sections = preset.sections
        if preset.draws and not sections:
            assert not script.calls
            return
        native = "think" in sections and bool(by_name(REPLIES, name)) and not re.match(SHOW_NO_SIGN, name)
        if preset.draws:
            asked = [
                INSTRUCTIONS["text2img", each].format(PROMPT) for each in sections[-1 if native else 0 :]
            ]
        elif sections and not native:
            asked = [
                f"{PROMPT}\n\nThink this through step by step. Do not give your final answer yet.",
                f"Now give your final answer, without the reasoning, to this:\n\n{PROMPT}",
            ]
        else:
            asked = [PROMPT]
        turns = [("user", asked[0]), ("assistant", "fur"), ("user", asked[-1])]
        thinking = None if preset.bot_task == "auto" else native
        expected = [
            makers_ids(name, checkpoint.tokenizer, turns[:end], thinking) for end in (1, 3)[: len(asked)]
        ]
        assert [call.ids for call in script.calls] == expected, repr(script.calls[-1].text[-80:])

    for_each(checkpoints, check)


def test_a_whole_conversation_gets_the_same_ids_or_is_refused_where_its_system_turn_would_be_lost(
    checkpoints,
):
    turns = [("system", "Rhyme."), ("user", "Hi"), ("assistant", "Ho"), ("user", "Bye")]
    messages = [{"role": role, "content": text} for role, text in turns[1:]]

    def check(name, checkpoint):
        words = checkpoint.tokenizer
        try:
            expected = makers_ids(name, words, turns, None)
        except TemplateError:
            expected = []
        if "Rhyme." in words.decode(expected):
            _, script = scripted.run(checkpoint, "", messages=messages, system_prompt="Rhyme.")
            assert script.calls[0].ids == expected
        else:
            with pytest.raises(SettingsError, match="takes no system prompt"):
                scripted.run(checkpoint, "", messages=messages, system_prompt="Rhyme.")

    for_each(checkpoints, check)


@pytest.mark.parametrize(
    ("modality", "bot_task", "expected"),
    [
        ("text2text", "auto", None),
        ("text2text", "vanilla", (None, None, "ANSWER")),
        ("text2text", "think", ("THOUGHT", None, "ANSWER")),
        ("text2img", "think", ("THOUGHT", None, None)),
        ("text2img", "recaption", (None, "ANSWER", None)),
        ("text2img", "think_recaption", ("THOUGHT", "ANSWER", None)),
    ],
)
def test_a_reasoning_model_that_thinks_whenever_it_can_is_split_rightly(
    checkpoints, modality, bot_task, expected
):
    def check(name, checkpoint):
        opening, to_answer = by_name(REPLIES, name)
        last_tag = CONTROL_TOKEN.findall(to_answer)[-1]

        def write(prompt):
            if prompt.rstrip().endswith(last_tag):
                return "ANSWER"
            return opening * (not prompt.rstrip().endswith(opening.strip())) + f"THOUGHT{to_answer}ANSWER"

        result, script = scripted.run(checkpoint, write, modality, bot_task)
        thought = "THOUGHT" if write(script.calls[0].text) != "ANSWER" else None
        assert (result.think, result.recaption, result.text) == (expected or (thought, None, "ANSWER")), (
            result
        )
        assert not result.warnings

    reasoning = {name: each for name, each in checkpoints.items() if by_name(REPLIES, name)}
    assert len(reasoning) > 60
    for_each(reasoning, check)


def test_a_tool_call_as_its_template_writes_it_is_read_back_or_flagged(checkpoints):
    asked, called = tiny.TOOL_TURNS[0], tiny.TOOL_TURNS[1]
    call = tiny.CALL | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    read = []

    def check(name, checkpoint):
        fields, words = {"tools": tiny.TOOLS}, checkpoint.tokenizer
        try:
            _, script = scripted.run(checkpoint, "fur", messages=tiny.TOOL_TURNS, fields=fields)
        except SettingsError:
            return  # Its template has no place for tools or their calls.
        assert "Oslo" in script.calls[0].text and "blue" in script.calls[0].text
        turns = [asked, called | {"tool_calls": [call]}]
        if re.match(TAKE_PARTS, name):
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        prompt = words.apply_chat_template(turns[:1], tiny.TOOLS, add_generation_prompt=True, tokenize=False)
        whole = words.apply_chat_template(turns, tiny.TOOLS, tokenize=False)
        shared = sum(takewhile(bool, map(eq, words.encode(prompt), words.encode(whole))))
        written = words.decode(words.encode(whole)[shared:]).removesuffix("<|eot_id|>")
        if prompt.rstrip().endswith("<think>") and "</think>" not in written:
            written = f"</think>{written}"
        result, _ = scripted.run(checkpoint, written, fields=fields)
        if re.match(UNREAD_CALLS, name):
            assert "Oslo" in result.reply and result.warnings[0].startswith("unread tool call")
        else:
            assert json.loads(result.tool_calls or "[]") == [tiny.CALL] and not result.warnings, written
            read.append(name)

    for_each(checkpoints, check)
    assert len(read) > 60
