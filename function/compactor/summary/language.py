"""Notices notes that slipped into English, the language of our instruction. A small model does that, however asked."""

import re
from collections.abc import Sequence

from ..core.log import Entry
from ..recall.terms import terms_of

TELLTALE_WORDS = frozenset(["the", "and", "with", "to", "of", "for", "is", "are", "it", "that", "you", "not", "never"])
FOREIGN_BELOW = 0.025  # their share is about a fifth in English prose; a few are words of other languages too
SLIPPED_FROM = 2  # notes are too terse for a share, and often slip only halfway
SAMPLED_MESSAGES = 40
SAMPLED_CHARS = 200  # a message starts with prose, even if code or a paste follows


def prose_sample(entries: Sequence[Entry]) -> str:
    said = [entry for entry in entries if entry.role != "tool"][-SAMPLED_MESSAGES:]
    return " ".join(entry.text[:SAMPLED_CHARS] for entry in said)


def is_foreign(sample: str) -> bool:
    words = _words_in(sample)
    return sum(word in TELLTALE_WORDS for word in words) < FOREIGN_BELOW * len(words)


def has_slipped_into_english(notes: str, sample: str) -> bool:
    unused = TELLTALE_WORDS.difference(_words_in(sample))
    return is_foreign(sample) and sum(word in unused for word in _words_in(notes)) >= SLIPPED_FROM


def words_in_common(notes: str, sample: str) -> int:
    """Tells a translation into the chat's language from one into a third."""
    return len(set(terms_of(notes)) & set(terms_of(sample)))


def _words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
