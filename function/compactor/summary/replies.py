"""Accepts a summariser's reply as notes, or says why not."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..core.messages import as_text, reasoning_of, text_of
from ..core.quoting import SENTENCE_END
from .prompts import FOREIGN_STEPS, NOTE_LABELS, RULE_LABELS, STEPS

MAX_REPLY_CHARS = 40_000
MAX_RULE_CHARS = 400
MIN_RULE_CHARS = 8
MAX_QUOTES = 20
MIN_ECHO_CHARS = 20
MAX_SEARCHED_CHARS = 200_000
SHARE_OF_QUOTE, SHARE_OF_SENTENCE = 0.75, 0.5  # the words that the two must have in common
THINKING = re.compile(r"\A.*</(?:think|thinking|reasoning|thought)>", re.DOTALL)
UNFINISHED_THINKING = re.compile(r"\s*<(?:think|thinking|reasoning|thought)>")
TOOL_SYNTAX = re.compile(r"<\|?/?(?:tool_call|function[=_ >]|invoke\b)|\[TOOL_CALLS\]|\A\W*(?:json\W*)?name\"\s*:")
# Models number their labels, wrap them in Markdown or brackets, and repeat the "Write" of the instruction.
LABELLED_LINE = re.compile(
    rf"[\W\d_]{{0,8}}(?:Write )?({'|'.join(NOTE_LABELS)})S?[*_ ]{{0,4}}(?:[:\uff1a][*_\]]{{0,4}} *|$)(.*)", re.I
)
LABEL_WITHIN_LINE = re.compile(rf"(?<=[.!?\u3002]) +(?=(?:{'|'.join(NOTE_LABELS)}):)")
ITEM_ENDS = ("\n", ", ", "; ", "\uff0c", "\u3001")
QUOTED = re.compile(r"[\"“«\u300c]([^\"”»\u300d]+)[\"”»\u300d]")


class Draft(NamedTuple):
    text: str
    claims: list[str]
    """The lines that claim to quote a rule."""

    def __str__(self) -> str:
        return "\n".join([*(f"QUOTE: {claim}" for claim in self.claims), self.text])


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


def notes_from(completion: Mapping[str, Any]) -> Draft:
    choices = completion.get("choices")
    if not isinstance(choices, list) or not choices:
        raise SummaryError("it returned an error", as_text(completion.get("error") or completion)[:2_000])
    message = choices[0].get("message") or {}
    whole = text_of(message)[:MAX_REPLY_CHARS]
    text = LABEL_WITHIN_LINE.sub("\n", THINKING.sub("", whole).strip())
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
    return _without_rules(text)


def verified_rules(claims: Iterable[str], user_texts: Iterable[str]) -> tuple[str, ...]:
    """The user's own sentences that the claims quote. Whole ones, since half of `never use tabs` misleads."""
    quotes = [_plain(quote) for claim in claims for quote in QUOTED.findall(claim) or SENTENCE_END.split(claim)]
    quotes = [quote for quote in quotes if len(quote.encode()) >= MIN_RULE_CHARS][:MAX_QUOTES]
    rules = []
    for text in user_texts if quotes else ():
        for sentence in SENTENCE_END.split(text[:MAX_SEARCHED_CHARS]):
            plain = _plain(sentence) if len(sentence) <= MAX_RULE_CHARS else ""
            if len(plain.encode()) >= MIN_RULE_CHARS and any(_points_to(quote, plain) for quote in quotes):
                rules.append(sentence.strip())
    return tuple(dict.fromkeys(rules))


def _points_to(quote: str, sentence: str) -> bool:
    """A small model drops or changes words as it copies. That does no harm: it is the sentence that is kept."""
    quoted, said = set(quote.split()), set(sentence.split())
    enough = max(SHARE_OF_QUOTE * len(quoted), SHARE_OF_SENTENCE * len(said))
    return quote in sentence or sentence in quote or len(quoted & said) >= enough


def _labels_in(text: str) -> tuple[str, ...]:
    return tuple(match[1].upper() for line in text.splitlines() if (match := LABELLED_LINE.match(line.strip())))


def _without_rules(text: str) -> Draft:
    lines: list[str] = []
    claims: list[str] = []
    label, steps = "", _plain(f"{STEPS} {FOREIGN_STEPS}")
    for line in dict.fromkeys(line.strip() for line in text.splitlines()):
        labelled = LABELLED_LINE.match(line)
        label, said = (labelled[1].upper(), labelled[2]) if labelled else (label, line)
        if len(said) >= MIN_ECHO_CHARS and _plain(said) in steps:
            continue  # a very small model copies the instruction
        if label in RULE_LABELS:
            claims.append(said)
        elif label and line:  # what comes before the first label is chatter
            lines.append(f"{label}: {said}".strip() if labelled else line)
    if not lines:
        raise NotNotesError("its reply was not a summary")
    return Draft("\n".join(lines), claims)


def _plain(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
