"""Accepts a summariser's reply as notes, or says why not."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.messages import as_text, reasoning_of, text_of
from .prompts import NOTE_LABELS, RULE_LABEL, steps_in
from .rules import bare_words

MAX_REPLY_CHARS = 40_000
MIN_ECHO_CHARS = 20
THINKING = re.compile(r"\A.*</(?:think|thinking|reasoning|thought)>", re.DOTALL)
UNFINISHED_THINKING = re.compile(r"\s*<(?:think|thinking|reasoning|thought)>")
TOOL_SYNTAX = re.compile(r"<\|?/?(?:tool_call|function[=_ >]|invoke\b)|\[TOOL_CALLS\]|\A\W*(?:json\W*)?name\"\s*:")
# Models number their labels, wrap them in Markdown or brackets, and repeat the "Write" of the instruction.
LABELLED_LINE = re.compile(
    rf"[\W\d_]{{0,8}}(?:Write )?({'|'.join(NOTE_LABELS)})S?[*_ ]{{0,4}}(?:[:\uff1a][*_\]]{{0,4}} *|$)(.*)", re.I
)
ANY_LABEL = re.compile(r"^(?:\d\. )?\**[^\W\d][\w ]{0,20}\** ?[:\uff1a]\** *", re.M)
LABEL_WITHIN_LINE = re.compile(rf"(?<=[.!?\u3002])(?<!^\d\.) +(?=(?:{'|'.join(NOTE_LABELS)}):)", re.M)
# What follows the last label may be only chatter, so it can't save a form that is otherwise blank.
BLANK_FORM = [f"{label}:" for label in NOTE_LABELS[:-1] if label != RULE_LABEL]
ITEM_ENDS = ("\n", ", ", "; ", "\uff0c", "\u3001")


class Draft(NamedTuple):
    text: str
    claims: list[str]
    """The lines that claim to quote a rule."""


class SummaryError(Exception):
    """Its text is ours, and safe to log. `detail` is the provider's, and may quote the chat."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause)
        self.detail = detail


class CutOffError(SummaryError):
    def __init__(self, *, was_thinking: bool) -> None:
        super().__init__("its reply was cut off")
        self.was_thinking = was_thinking


class NotNotesError(SummaryError):
    """The model answered, but with something else."""


def notes_from(completion: Mapping[str, Any], language: str | None = None) -> Draft:
    """`language` is the one that the request named."""
    choices = completion.get("choices")
    if not isinstance(choices, list) or not choices:
        raise SummaryError("it returned an error", as_text(completion.get("error") or completion)[:2_000])
    message = choices[0].get("message") or {}
    whole = text_of(message)[:MAX_REPLY_CHARS]
    text = LABEL_WITHIN_LINE.sub("\n", THINKING.sub("", whole).strip())
    text = _with_our_labels(text) if language else text
    is_mid_thought = bool(UNFINISHED_THINKING.match(text)) or (not text and bool(reasoning_of(message)))
    if message.get("tool_calls") or TOOL_SYNTAX.search(text):
        raise NotNotesError("it called a tool")
    is_cut_off = choices[0].get("finish_reason") == "length"
    if is_mid_thought or (is_cut_off and _labels_in(text)[-2:] != NOTE_LABELS[-2:]):
        raise CutOffError(was_thinking=is_mid_thought or bool(reasoning_of(message)) or "</think" in whole)
    if is_cut_off:  # only the list of facts is short, and recall has those. Half a number would mislead.
        text = text[: max(map(text.rfind, ITEM_ENDS))]
    if not text:
        raise NotNotesError("its reply was empty")
    return _without_rules(text, bare_words(steps_in(language)))


def _with_our_labels(text: str) -> str:
    """Told to write in another language, a model may translate the labels too. If all are there, their order tells."""
    if not ANY_LABEL.match(text) or len(ANY_LABEL.findall(text)) < len(NOTE_LABELS):
        return text
    ours = iter(NOTE_LABELS)
    relabelled = ANY_LABEL.sub(lambda _: f"{next(ours)}: ", text, count=len(NOTE_LABELS))
    lines = zip(text.splitlines(), relabelled.splitlines(), strict=True)
    return relabelled if all(_labels_in(line) in ((), _labels_in(new)) for line, new in lines) else text


def _labels_in(text: str) -> tuple[str, ...]:
    return tuple(match[1].upper() for line in text.splitlines() if (match := LABELLED_LINE.match(line.strip())))


def _without_rules(text: str, steps: str) -> Draft:
    lines: list[str] = []
    claims: list[str] = []
    label = ""
    for line in dict.fromkeys(line.strip() for line in text.splitlines()):
        labelled = LABELLED_LINE.match(line)
        label, said = (labelled[1].upper(), labelled[2]) if labelled else (label, line)
        if len(said) >= MIN_ECHO_CHARS and bare_words(said) in steps:
            continue  # a very small model copies the instruction
        if label == RULE_LABEL:
            claims.append(said)
        elif label and line:  # what comes before the first label is chatter
            lines.append(f"{label}: {said}".strip() if labelled else line)
    if not lines or lines[: len(BLANK_FORM)] == BLANK_FORM:
        raise NotNotesError("its reply was not a summary")
    return Draft("\n".join(lines), claims)
