import pytest

from prompt_utils.presets import find_preset
from prompt_utils.replies import Reply, Spelling, parse_reply

THOUGHT_CUT = "thought cut off: raise ar.max_tokens"
REWRITE_CUT = "rewrite cut off: raise ar.max_tokens"


def parse(raw, modality, bot_task, opened=None, cut=False, **spelling):
    return parse_reply(raw, find_preset(modality, bot_task), Spelling(**spelling), opened=opened, cut=cut)


@pytest.mark.parametrize(
    ("raw", "cut", "expected"),
    [
        ("a</think><recaption> b </recaption>", False, Reply("a", "b")),
        ("<think>a</think>\n<recaption>b</recaption>tail", True, Reply("a", "b")),
        ("a<recaption>b", False, Reply("a", "b")),
        ("a</think><recaption>b", True, Reply("a", "b", None, (REWRITE_CUT,))),
        ("a", True, Reply("a", None, None, (THOUGHT_CUT, "empty rewrite: raise ar.max_tokens"))),
        (" </think><recaption></recaption>", False, Reply("", "", None, ("empty thought", "empty rewrite"))),
    ],
)
def test_sections_lose_their_tags_and_flaws_are_flagged(raw, cut, expected):
    assert parse(raw, "text2img", "think_recaption", "think", cut) == expected


def test_a_thought_that_nobody_asked_for_is_kept_out_of_the_answer():
    assert parse("<think>hm</think>\n\n4", "text2text", "auto") == Reply("hm", None, "4")
    assert parse("hm", "text2text", "auto", "think", cut=True) == Reply("hm", None, "", (THOUGHT_CUT,))


def test_a_plain_answer_is_untouched_even_if_it_quotes_a_tag():
    answer = " Models write <think>so</think>.\n"
    assert parse(answer, "text2text", "auto", cut=True) == Reply(text=answer)


def test_a_family_spells_its_own_tags_and_markup():
    spelling = {"tags": {"think": ("[T]", "[/T]")}, "noise": "</?answer>"}
    assert parse("[T]hm[/T]<answer>4</answer>", "img2text", "think", **spelling) == Reply("hm", None, "4")
