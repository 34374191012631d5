"""Which rows the image stage may draw on the AR stage's KV, and what the others are drawn from.

vLLM-Omni tokenises the reasoning again, and lines the KV up with it by position alone. It also drops a
section that is not closed.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pipelines.contract import Thought
from prompt_utils.errors import RowError
from prompt_utils.hunyuan import Template
from prompt_utils.hunyuan.vocabulary import GROUNDING

# Our keys in what vLLM-Omni passes along: in a prompt, in the image stage's `extra`, and in its metadata.
DECIDE, RECOMPUTE, NOT_FINITE = "genbatch_decide", "genbatch_recompute", "genbatch_not_finite"
_SECTIONS = re.compile(r"(?:<think>(.*?)</think>)?(?:<recaption>(.*?)</recaption>)?", re.DOTALL)


def reasoning_text(template: Template, thought: Thought) -> str:
    """A finished thought, as the image stage takes it."""
    for text in (thought.think, thought.recaption):
        if token := template.vocabulary.control_token_in(text or "", GROUNDING):
            raise RowError(f"control token in the text: vLLM-Omni's image stage would obey {token}")
    reasoning = template.reasoning(thought.think or None, thought.recaption or None)
    # Upstream restores the opening tag. Given <think>, it would put a stray <recaption> before it.
    return template.vocabulary.decode(reasoning.ids[1:])


def decide(template: Template, text: str, written: Sequence[int]) -> dict[str, Any]:
    """What to change in the image stage's `extra`, given the AR stage's reply and its token ids."""
    opening, reply = f"<{template.preset.sections[0]}>", template.parse(text, cut=False)
    sections = _SECTIONS.match(opening + text)
    assert sections
    rebuilt = template.reasoning(*sections.groups()).ids
    is_whole = sections[2] is not None or not reply.recaption
    spells_no_tag = rebuilt == tuple(template.vocabulary.encode_all(sections[0]))
    if rebuilt and is_whole and spells_no_tag and rebuilt[1:] == tuple(written[: len(rebuilt) - 1]):
        return {}
    try:
        reasoning = reasoning_text(template, Thought(reply.think, reply.recaption))
    except RowError:
        reasoning = ""  # Raising here would stop every row. The engine fails this one when it returns.
    return {"ar_generated_text": reasoning, RECOMPUTE: True}


def with_decision(bridge: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap vLLM-Omni's function that makes the image stage's prompt. It runs in our process."""

    def deciding_bridge(outputs: list[Any], prompt: dict[str, Any], *rest: Any) -> Any:
        drawing, completion = bridge(outputs, prompt, *rest), outputs[0].outputs[0]
        text = getattr(completion, "cumulative_text", None) or completion.text
        drawing["extra"] |= prompt[DECIDE](text, completion.cumulative_token_ids)
        return drawing

    return deciding_bridge
