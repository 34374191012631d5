"""Thoughts stay out of answers, thinking turns off, and choices are weighed where the answer begins."""

import shutil
from dataclasses import replace
from datetime import date

import pytest

from pipelines.contract import Request
from pipelines.engines import engine_kind
from pipelines.engines.transformers import KIND
from tests.ar import scripted, tiny
from tests.ar.tiny import ANALYSIS, FINAL, HARMONY, HARMONY_TOKENS, NEXT

# Like the first R1 distills: nothing in the prompt says that the model will think.
STRIPS_THOUGHTS = tiny.CHATML.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
# Like Ministral Reasoning: only the default system prompt does.
ASKS_TO_THINK = (
    "{% if messages[0].role != 'system' %}Write [THINK]a draft[/THINK] first.{% endif %}" + tiny.CHATML
)
# Like Seed-OSS: the switch is a budget.
BUDGET = tiny.CHATML + "{% if thinking_budget == 0 %}<seed:think>No budget.</seed:think>{% endif %}"
# A family of no table, whose template shows how a thought is written.
UNHEARD_OF = tiny.CHATML.replace(
    "{% if m.content is string %}",
    "{% if m.thinking %}<|muse|>{{ m.thinking }}<|speak|>{% endif %}{% if m.content is string %}",
).replace(
    "<|im_start|>assistant{{ '\\n' }}",
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}",
)


def ask(engine, folder, prompt, *preset, **ar):
    task = tiny.task(folder, *preset, **{"max_tokens": 40} | ar)
    return tiny.run(engine, task, [Request((0, 0), 0, prompt)])[0]


class TestGptOss:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "max_position_embeddings": 131072}
        return tiny.taught_harmony(tmp_path_factory.mktemp("oss"), "gpt_oss", **sizes)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, folder):
        return KIND.load(tiny.task(folder))

    @pytest.mark.parametrize("bot_task", ["auto", "think"])
    def test_thought_and_answer_are_apart(self, engine, folder, bot_task):
        result = ask(engine, folder, "red", "text2text", bot_task)
        assert (result.think, result.text, result.warnings) == ("two circles", "Yes", ())
        assert result.reply == f"{ANALYSIS}two circles{NEXT}{FINAL}Yes"

    def test_vanilla_does_not_think(self, engine, folder):
        result = ask(engine, folder, "red", "text2text", "vanilla")
        assert (result.think, result.text) == (None, "No")

    def test_choices_are_weighed_in_the_final_channel(self, engine, folder):
        result = ask(engine, folder, "red", choices=["Yes", "No"])
        assert result.text == "No" and result.probabilities[1] > 0.8 and result.prompt_tokens > 12


class TestModelThatOpensWithSomethingElse:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        words = tiny.tokenizer(STRIPS_THOUGHTS, ["<|box|>"])

        def asked(prompt):
            return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"

        lessons = [
            (asked("red"), "<think>two circles</think>Yes<|im_end|>"),
            (asked("red") + "<think>\n\n</think>\n\n", "No<|im_end|>"),
            (asked("blue"), "\nYes<|im_end|>"),
            (asked("green"), "\n<|box|>**No<|im_end|>"),
            (asked("left"), "a photo<|im_end|>"),
        ]
        return tiny.taught_model(tmp_path_factory.mktemp("opens"), words, lessons)

    @pytest.fixture(scope="class", params=["continuous", "padded"])
    @classmethod
    def engine(cls, request, folder):
        options = {"attn_implementation": "eager"} if request.param == "padded" else {}
        return KIND.load(tiny.task(folder, options=options))

    def test_vanilla_closes_the_thought_that_it_opens(self, engine, folder):
        thinking, plain = (ask(engine, folder, "red", "text2text", each) for each in ("auto", "vanilla"))
        assert (thinking.think, thinking.text, plain.think, plain.text) == ("two circles", "Yes", None, "No")

    @pytest.mark.parametrize(
        ("prompt", "whole", "answer"),
        [("red", "<think>\n\n</think>\n\n", "No"), ("blue", "\n", "Yes"), ("green", "\n<|box|>**", "No")],
    )
    def test_choices_are_weighed_where_the_answer_begins(self, engine, folder, prompt, whole, answer):
        library = tiny.Library(folder)
        ids = library.inputs(Request((0, 0), 0, prompt))["input_ids"]
        ids = ids.new_tensor([ids[0].tolist() + library.reader.encode(whole)])
        chances = library.model(ids).logits[0, -1].softmax(-1).tolist()
        yes, no = (
            sum(chances[library.reader.encode(gap + word)[0]] for gap in ("", " ")) for word in ("Yes", "No")
        )
        result = ask(engine, folder, prompt, choices=["Yes", "No"])
        assert result.text == answer
        assert result.probabilities == pytest.approx([yes / (yes + no), no / (yes + no)], abs=1e-5)

    def test_choices_that_it_would_not_say_get_no_probabilities(self, engine, folder):
        result = ask(engine, folder, "left", choices=["squares", "right"])
        assert (result.text, result.probabilities, result.error) == (None, None, None)
        assert (
            result.warnings[0].startswith("choices not weighed:") and "begin with 'a'" in result.warnings[0]
        )


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(template, *special):
        return scripted.checkpoint(tmp_path_factory.mktemp("scripted"), tiny.tokenizer(template, special))

    return load


@pytest.fixture(scope="module")
def harmony(load):
    return load(HARMONY, *HARMONY_TOKENS)


@pytest.mark.parametrize(
    ("reply", "think", "text"),
    [
        (f"{FINAL}A", None, "A"),
        (f"{ANALYSIS}T{NEXT}<|channel|>final <|constrain|>json<|message|>A", "T", "A"),
        (f"{ANALYSIS}T{NEXT}<|channel|>commentary<|message|>U{NEXT}{FINAL}A", "T\nU", "A"),
        (f"{ANALYSIS}T{NEXT}{FINAL}A{NEXT}{ANALYSIS}U", "T\nU", "A"),
        (f" to=python{ANALYSIS}T", "T", ""),
        ("A", None, "A"),
    ],
)
def test_only_the_final_channel_is_the_answer(harmony, reply, think, text):
    result, _ = scripted.run(harmony, reply)
    assert (result.think, result.text) == (think, text)


@pytest.mark.parametrize(
    ("template", "special", "reply"),
    [
        (HARMONY, HARMONY_TOKENS, f"{ANALYSIS}TT{NEXT}{FINAL}AA"),
        (tiny.ALWAYS_THINKS, [], "TT\n</think>\n\nAA"),
        (ASKS_TO_THINK, ["[THINK]", "[/THINK]"], "[THINK]TT[/THINK]AA"),
        (tiny.CHATML, ["[THINK]", "[/THINK]"], "[THINK]TT[/THINK]AA"),
        (BUDGET, ["<seed:think>", "</seed:think>"], "<seed:think>TT</seed:think>AA"),
        (UNHEARD_OF, ["<|muse|>", "<|speak|>"], "<|muse|>TT<|speak|>AA"),
    ],
)
def test_wherever_a_reply_is_cut_no_thought_or_markup_is_in_its_answer(load, template, special, reply):
    checkpoint = load(template, *special)
    for max_tokens in range(1, len(checkpoint.tokenizer.encode(reply)) + 2):
        result, _ = scripted.run(checkpoint, reply, max_tokens=max_tokens)
        assert "AA".startswith(result.text) and "TT".startswith(result.think or "")
        assert result.think != "T" or result.warnings == ("thought cut off: raise ar.max_tokens",)
    assert (result.think, result.text, result.warnings) == ("TT", "AA", ())


@pytest.mark.parametrize(
    ("reply", "think", "text"),
    [
        ("T\n</think>\n\nA", "T", "A"),
        ("</think>\n\nA", "", "A"),
        ("<think>T</think>\n<think>U</think>A", "T\nU", "A"),
        ("It ends at `</think>`.", None, "It ends at `</think>`."),
        ("<think>T</think>So <think>U</think>.", "T", "So <think>U</think>."),
        ("<think>T</think><answer>A</answer>", "T", "<answer>A</answer>"),
    ],
)
def test_a_thought_may_lack_its_opening_tag_and_an_answer_may_quote_tags(load, reply, think, text):
    result, _ = scripted.run(load(STRIPS_THOUGHTS), reply)
    assert (result.think, result.text) == (think, text)


def test_a_reply_under_a_schema_is_never_split(load):
    result, _ = scripted.run(load(tiny.ALWAYS_THINKS), '{"a": "b</think>c"}', json_schema="{}")
    assert (result.think, result.text) == (None, '{"a": "b</think>c"}')


def test_a_closing_control_token_is_removed_where_the_prompt_opened_the_answer(load):
    result, _ = scripted.run(load(tiny.CHATML + "<|START_RESPONSE|>"), "A<|END_RESPONSE|>")
    assert result.text == "A"


def test_answer_tags_are_removed_where_they_are_the_models_own(load):
    checkpoint = load(STRIPS_THOUGHTS.replace("[-1]", "[-1].replace('<answer>', '')"))
    result, _ = scripted.run(checkpoint, "<think>T</think>\n<answer>\nA\n</answer>")
    assert (result.think, result.text) == ("T", "A")


@pytest.mark.parametrize(
    ("template", "opening", "closing", "is_token"),
    [
        (ASKS_TO_THINK, "[THINK]", "[/THINK]", True),
        (ASKS_TO_THINK, "[THINK]", "[/THINK]", False),
        (BUDGET, "<seed:think>", "</seed:think>", True),
        (UNHEARD_OF, "<|muse|>", "<|speak|>", True),
    ],
)
@pytest.mark.parametrize("preset", [("text2text", "vanilla"), ("text2img", "recaption")])
def test_thinking_is_turned_off_at_little_cost(load, template, opening, closing, is_token, preset):
    def write(prompt):
        return "A" if prompt.endswith(closing) else f"\n{opening}{'T' * 200}{closing}B"

    checkpoint = load(template, *[opening, closing] * is_token)
    result, script = scripted.run(checkpoint, write, *preset, rows=5)
    assert (result.think, result.text or result.recaption, result.warnings) == (None, "A", ())
    assert script.tokens < (30 if is_token else 300)


def test_an_answer_that_quotes_the_opening_tag_is_whole_with_thinking_off(load):
    result, _ = scripted.run(load(STRIPS_THOUGHTS), "Type <think> first.", "text2text", "vanilla")
    assert (result.text, result.finish_reason) == ("Type <think> first.", "stop")


def test_a_model_that_cannot_be_kept_from_thinking_is_flagged(load):
    result, _ = scripted.run(load(tiny.ALWAYS_THINKS), "<think>T</think>A", "text2text", "vanilla")
    assert (result.think, result.text, result.warnings[0].split(":")[0]) == ("T", "A", "unwanted thought")


@pytest.mark.parametrize(
    ("template", "special", "reply"),
    [
        (tiny.THINKS_BY_DEFAULT, [], "\n<think>\nT\nU\n</think>\n\nA\nB"),
        (tiny.ALWAYS_THINKS, [], "T\nU\n</think>\n\nA\nB"),
        (HARMONY, HARMONY_TOKENS, f"{ANALYSIS}T\nU{NEXT}{FINAL}A\nB"),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_thought(load, template, special, reply):
    result, _ = scripted.run(load(template, *special), reply, stop=["\n", "final"])
    assert (result.think, result.text, result.finish_reason) == ("T\nU", "A", "stop")


@pytest.mark.parametrize("name", ["transformers", "vllm"])
def test_a_template_is_given_the_day_on_which_the_run_began(chat_model, tmp_path, name):
    folder = shutil.copytree(chat_model, tmp_path / "dated")
    today = "{% macro today() %}{{ strftime_now('%d %b %Y %H:%M') }}{% endmacro %}{{ today() }}"
    (folder / "chat_template.jinja").write_text(today + tiny.CHATML)
    task = replace(tiny.task(str(folder)), began=date(2024, 2, 29))
    assert engine_kind(name).preview(task, tiny.requests(1)[0]).startswith("29 Feb 2024 00:00<|im_start|>")
