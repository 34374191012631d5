"""Lines that could be read in two ways, and the question that settles each kind."""

import re
from dataclasses import dataclass

from jobs.reader.cells import storable
from prompt_utils.errors import SettingsError

SHOWN_LINES = 3
_SHOWN_CHARS = 100

opens_like_comment = re.compile(r"[ \t]*(#+|//)(\s|$)").match  # `#sunset` is a prompt.


@dataclass(frozen=True)
class Question:
    finding: str
    advice: str


COMMENTS = Question(
    "lines that open like comments",
    "Set data.comments=skip to leave such lines out, or data.comments=keep if they are rows.",
)
METADATA = Question(
    "strings that look like notes on the file, among rows that are objects",
    "Set data.comments=skip to leave them out, or data.comments=keep if they are prompts.",
)
LATER_HEADERS = Question(
    "rows that look like another header",
    "Set data.later_headers=skip if they are headers, or data.later_headers=keep if they are rows.",
)
RAGGED = Question(
    "rows that differ in width, so a prompt may be cut at a delimiter or a line break",
    "Put such prompts in quotes. Or set data.ragged=keep if the cells are right as they stand, or "
    "data.ragged=rest if each prompt runs to the end of its line.",
)
QUOTES = Question(
    "quotes that a CSV writer would not have put there",
    "Set data.quotes=literal if every quote is part of the text, or data.quotes=csv if quotes enclose cells.",
)
DOTTED_NAMES = Question(
    "pictures whose names agree up to the first dot",
    "Set data.format=files for a row per picture, or data.format=webdataset if they are one row.",
)
SCATTERED = Question(
    "files that lie apart from the others of their name",
    "Set data.format=files to pair files by name, or data.format=webdataset if only neighbours are one row.",
)


def footer_question(rows: int) -> Question:
    return Question(
        "what looks like a total or a note below its rows",
        f"Set data.footer_rows={rows} to leave that out, or data.footer_rows=0 to run it.",
    )


class Doubts:
    """The first lines of each kind that one pass has met."""

    def __init__(self, name: str, unit: str = "line") -> None:
        self._name, self._unit = name, unit
        self._lines: dict[Question, list[tuple[int, str]]] = {}

    def note(self, question: Question, line: int, text: str) -> None:
        lines = self._lines.setdefault(question, [])
        if len(lines) < SHOWN_LINES:
            text = text.strip()
            lines.append((line, text[:_SHOWN_CHARS] + "..." * (len(text) > _SHOWN_CHARS)))

    def forget_from(self, line: int) -> None:
        for lines in self._lines.values():
            lines[:] = [noted for noted in lines if noted[0] < line]

    def ask(self) -> None:
        """Raises SettingsError with every question, if there is any."""
        parts = []
        for question, lines in self._lines.items():
            if lines:
                shown = (f"  {self._unit} {line}: {text}" for line, text in sorted(lines))
                parts += [f"{self._name} has {question.finding}:", *shown, question.advice]
        if parts:
            raise SettingsError(storable("\n".join(parts)))
