"""Puts chat text inside our own prompt text, where it must stay data."""

import re

from .tokens import ESTIMATE, TokenCounter

FRAME_NAMES = ("chat_record", "chat_transcript", "first_message", "model_notes", "recalled_passages", "user_rules")
FRAME_TAG = re.compile(rf"<(?=[\s/]{{0,20}}(?:{'|'.join(FRAME_NAMES)}))", re.IGNORECASE)
FENCE = '"' * 5  # longer than a docstring's, so that quoted code stays exact
WITHIN_FENCE = re.compile(f'{FENCE[1:]}(?=")')
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
MOST_CHARS_PER_TOKEN = 16
HEAD_SHARE = 0.4  # the end gets more: that is where a paste's question and a log's error are


def defused(text: str) -> str:
    """The same text, unable to open or close one of our frames or fences."""
    return WITHIN_FENCE.sub(r"\g<0> ", FRAME_TAG.sub("&lt;", text))


def framed(name: str, text: str, lead: str = "") -> str:
    return "\n".join(filter(None, (f"<{name}>", lead, defused(text), f"</{name}>")))


def fenced(text: str, lead: str) -> str:
    """For text just before the user's message. A small model that finds tags there answers in tags."""
    return "\n".join((lead, FENCE, defused(text), FENCE))


def head_and_tail(text: str, chars: int, marker: str = " […] ") -> str:
    if len(text) <= chars + len(marker):
        return text
    head = int(chars * HEAD_SHARE)
    return text[:head] + marker + text[len(text) - (chars - head) :]


def chars_within(text: str, tokens: int, counter: TokenCounter = ESTIMATE) -> int:
    """How many characters of head and tail stay within `tokens`."""
    chars = min(len(text), max(0, tokens) * MOST_CHARS_PER_TOKEN)
    while chars and (count := counter.text(head_and_tail(text, chars, ""))) > tokens:
        chars = max(0, int(chars * min(0.97, tokens / count)))
    return chars


def shortened(text: str, tokens: int) -> str:
    return head_and_tail(text, chars_within(text, tokens))


def newest_within(items: list[str], tokens: int) -> list[str]:
    kept: list[str] = []
    for item in reversed(items):
        tokens -= ESTIMATE.text(item) + 2
        if tokens < 0:
            break
        kept.append(item)
    return kept[::-1]
