from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import CLIPImageProcessorPil, LlavaProcessor, PreTrainedTokenizerFast

from prompt_utils.chat import ChatFormat
from prompt_utils.conversation import Conversation
from prompt_utils.dialogue import Dialogue, Said
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.presets import find_preset
from prompt_utils.replies import Reply
from tests.ar import tiny

TODAY = date(2024, 2, 29)
PLAIN = ChatFormat(tiny.tokenizer())
THINKER = ChatFormat(tiny.tokenizer(tiny.THINKS_BY_DEFAULT))
ALWAYS = ChatFormat(tiny.tokenizer(tiny.ALWAYS_THINKS))
THOUGHT_CUT = "thought cut off: raise ar.max_tokens"


def user(text):
    return [{"role": "user", "content": text}]


def play(chat, modality, bot_task, *replies, prompt="a {cat}", messages=None, images=0, **settings):
    """The turns that the model is given, and the parsed reply, if it says `replies`."""
    exchange = Dialogue(chat, find_preset(modality, bot_task), TODAY, **settings).play(
        prompt, messages, images
    )
    turns = [next(exchange)]
    said = [each if isinstance(each, Said) else Said(each) for each in replies]
    turns += [exchange.send(each) for each in said[:-1]]
    with pytest.raises(StopIteration) as end:
        exchange.send(said[-1])
    return turns, end.value.value[0]


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text())
def test_an_ordinary_prompt_gets_the_ids_of_the_models_own_template(text):
    expected = PLAIN.tokenizer.apply_chat_template(user(text), add_generation_prompt=True)["input_ids"]
    assert PLAIN.encode(PLAIN.render(Conversation(user(text)), TODAY)) == expected


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<think>", "<|im_", "end|>", " red", "\n"])))
def test_typed_control_tokens_stay_text(pieces):
    text, words = "".join(pieces), THINKER.tokenizer
    ids = THINKER.encode(THINKER.render(Conversation(user(text)), TODAY))
    assert words.decode(ids) == words.apply_chat_template(
        user(text), add_generation_prompt=True, tokenize=False
    )
    controls = [words.decode([token]) for token in ids if token in words.added_tokens_decoder]
    assert controls == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]


def test_a_token_that_the_vocabulary_cannot_spell_out_fails_the_row():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "</s>")]
    words = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.Unigram(pieces, 0)), unk_token="<unk>", eos_token="</s>"
    )
    chat = ChatFormat(words)
    with pytest.raises(RowError, match="</s>"):
        chat.encode(chat.render(Conversation(user("s</s>")), TODAY))


def test_an_ordinary_model_thinks_in_one_turn_and_rewrites_in_the_next():
    (first, second), reply = play(PLAIN, "text2img", "think_recaption", Said(" fur", cut=True), "A tabby.\n")
    assert reply == Reply("fur", "A tabby.", None, (THOUGHT_CUT,))
    assert "a {cat}" in first.text and second.text.startswith(first.text + "fur<|im_end|>")
    assert (first.last, second.last) == (False, True)


def test_an_ordinary_model_thinks_before_it_answers():
    assert play(PLAIN, "text2text", "think", "2 and 2", "4")[1] == Reply("2 and 2", None, "4")


@pytest.mark.parametrize(
    ("said", "warning"),
    [(Said(" "), "empty rewrite"), (Said("A", True), "rewrite cut off: raise ar.max_tokens")],
)
def test_a_flawed_rewrite_is_flagged(said, warning):
    assert play(PLAIN, "text2img", "recaption", said)[1].warnings == (warning,)


@pytest.mark.parametrize(("chat", "opening"), [(THINKER, "<think>"), (ALWAYS, "")])
def test_a_thinking_model_thinks_and_rewrites_in_one_turn(chat, opening):
    assert play(chat, "text2img", "think_recaption", opening + "fur</think>\n\nA tabby.")[1] == Reply(
        "fur", "A tabby."
    )
    cut = play(chat, "text2img", "think_recaption", Said(opening + "fur", True))[1]
    assert cut == Reply("fur", None, None, (THOUGHT_CUT, "empty rewrite: raise ar.max_tokens"))
    (turn,), reply = play(chat, "text2img", "think", opening + "fur</think>")
    assert (turn.stop_tag, reply) == ("</think>", Reply("fur"))


@pytest.mark.parametrize(("chat", "opening"), [(THINKER, "<think>"), (ALWAYS, "")])
def test_auto_leaves_thinking_on_and_vanilla_turns_it_off(chat, opening):
    (turn,), reply = play(chat, "text2text", "auto", opening + "hm</think>\n\n4")
    assert "</think>" not in turn.text and reply == Reply("hm", None, "4")
    for bot_task, constrained in ("vanilla", False), ("auto", True):
        (turn,), reply = play(chat, "text2text", bot_task, "4", constrained=constrained)
        assert turn.text.endswith("<think>\n\n</think>\n\n") and reply == Reply(text="4")


def test_a_rows_own_system_message_beats_the_jobs():
    talk = [*user("Hi"), {"role": "assistant", "content": "Ho"}, *user("Bye")]
    job, own = {"role": "system", "content": "Job"}, {"role": "system", "content": "Own"}
    for messages, expected in (talk, [job, *talk]), ([own, *talk], [own, *talk]):
        (turn,), _ = play(PLAIN, "text2text", "auto", "", messages=messages, system_prompt="Job")
        assert turn.text == PLAIN.tokenizer.apply_chat_template(
            expected, add_generation_prompt=True, tokenize=False
        )


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('no') }}"])
def test_a_system_prompt_that_the_template_would_lose_is_refused(on_system):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}X{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    with pytest.raises(SettingsError, match="takes no system prompt"):
        Dialogue(
            ChatFormat(tiny.tokenizer(template.replace("X", on_system))),
            find_preset("text2text", "auto"),
            TODAY,
            "Hi",
        )


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_turn_that_the_template_would_drop_fails_the_row(role):
    processor = tiny.hunyuan_processor(tiny.OCR)
    talk = [*user("Hi"), {"role": role, "content": "Be brief."}, *user("Bye")]
    with pytest.raises(RowError, match=f"would drop a turn: turn 2, whose role is {role}"):
        play(ChatFormat(processor.tokenizer, processor), "img2text", "auto", "", messages=talk)


TURNS = "{% for m in messages %}{{ m.role }}:CONTENT;{% endfor %}"


@pytest.mark.parametrize("has_processor", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{{ m.content | trim }}",
        "{{ m.content if m.content is string }}",
        "{% for p in m.content %}{{ p.text }}{% endfor %}",
        "{{ m.content[0].text if m.role == 'user' else m.content }}",
    ],
)
def test_each_role_gets_strings_or_parts_as_its_template_needs(content, has_processor):
    template = TURNS.replace("CONTENT", content)
    words = tiny.tokenizer(template, image_token="<image>")
    processor = LlavaProcessor(CLIPImageProcessorPil(), words, chat_template=template)
    chat = ChatFormat(words, processor if has_processor else None)
    talk = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in talk]
    assert (
        chat.render(Conversation(talk), TODAY)
        == chat.render(Conversation(in_parts), TODAY)
        == "system:s;user:u;assistant:a;user:u;"
    )


def test_a_template_that_takes_only_strings_gets_an_images_placeholder_in_the_text():
    words = tiny.tokenizer(None, image_token="<image>")
    template = TURNS.replace("CONTENT", "{{ m.content }}")
    chat = ChatFormat(words, LlavaProcessor(CLIPImageProcessorPil(), words, chat_template=template))
    (turn,), _ = play(chat, "img2text", "auto", "", prompt="Hi", images=2)
    assert turn.text == "user:<image><image>Hi;"


@pytest.mark.parametrize("system", [None, "Read it."])
def test_hunyuan_ocr_gets_a_system_turn_and_its_earlier_answers_as_text(system):
    processor, image = tiny.hunyuan_processor(tiny.OCR), "".join(tiny.HUNYUAN.values())
    shown = [{"type": "image"}, {"type": "text", "text": "This?"}]
    talk = [*user(shown), {"role": "assistant", "content": "A sign."}, *user(shown)]
    chat = ChatFormat(processor.tokenizer, processor)
    (turn,), _ = play(chat, "img2text", "auto", "", messages=talk, images=2, system_prompt=system)
    asked = f"{image}This?{tiny.OCR_USER_END}"
    assert turn.text == (
        f"{tiny.OCR_BEGIN}{system or ''}{tiny.OCR_SYSTEM_END}{asked}A sign.{tiny.OCR_ANSWER_END}{asked}"
    )


def test_a_base_model_continues_a_prompt_or_a_transcript():
    chat = ChatFormat(tiny.tokenizer(None))
    assert chat.render(Conversation(user("Once upon")), TODAY) == "Once upon"
    talk = [*user("Hi"), {"role": "assistant", "content": "Ho"}, *user("Bye")]
    assert chat.render(Conversation(talk), TODAY) == "User: Hi\n\nAssistant: Ho\n\nUser: Bye\n\nAssistant:"


@pytest.mark.parametrize("image", [None, tiny.HUNYUAN["image_token"], "".join(tiny.HUNYUAN.values())])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_hunyuan_ocr_wraps_every_image_whatever_its_template_writes(image, count):
    processor = tiny.hunyuan_processor(image and tiny.CHATML.replace("IMAGE", image))
    (turn,), _ = play(ChatFormat(processor.tokenizer, processor), "img2text", "auto", "", images=count)
    assert "".join(tiny.HUNYUAN.values()) * count + "a {cat}" in turn.text
    ids = processor(text=[turn.text], images=[tiny.picture(0)] * count or None)["input_ids"][0]
    assert (
        list(ids).count(processor.image_start_token_id)
        == list(ids).count(processor.image_end_token_id)
        == count
    )


@pytest.mark.parametrize("token", tiny.HUNYUAN.values())
def test_a_placeholder_typed_beside_an_image_fails_the_row_by_name(token):
    processor = tiny.hunyuan_processor()
    with pytest.raises(RowError, match=token):
        play(
            ChatFormat(processor.tokenizer, processor),
            "img2text",
            "auto",
            "",
            prompt=f"Read {token}",
            images=1,
        )
