"""Splits text into passages, and passages into search terms, in any script."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from ..core.quoting import SENTENCE_END

MIN_PASSAGE_CHARS = 60
MAX_PASSAGE_CHARS = 480
MAX_TERM_CHARS = 40
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"([{UNSPACED}]+)|((?:(?![{UNSPACED}])[\p{{L}}\p{{N}}\p{{M}}])+)")
CAMEL_PARTS = regex.compile(r"\p{Lu}?\p{Ll}+|\p{Lu}+(?!\p{Ll})")
EXACT_VALUE = regex.compile(
    r"\d{3}|\d\d(?![%\p{Ll}])|\d[.,]\d|\p{Latin}\d|\w[_@\\]\w|[\s.]/\w|\w\.\p{Ll}{2}|\p{Ll}\p{Lu}|`\w"
)
QUESTION_MARKS = ("?", "\uff1f", "\u061f")
SENTENCE_BREAKS = (". ", "! ", "? ", "\u3002", "; ", ", ", " ")
# Like FTS5's stemmer, this only sharpens English. In other languages, frequency in the chat does the same job.
FUNCTION_WORDS = frozenset(
    """a about after again all also am an and any are as at be because been before being both but by can could d did
    didn do does doesn doing don for from had has have having he her here hers him his how i if in into is isn it its
    just ll m me might more most much my no not now of on once or our out over re s she should so some such t than
    that the their them then there these they this those to too up us ve very was we were what when where which while
    who whom whose why will with would you your
    already continue earlier explain get give go good great hello help hi let longer make need next nice ok okay please
    really remind say see shorter simply sound sounds suggest sure tell thank thanks use want well yeah yes""".split()  # noqa: SIM905
)
# Courtesies, hedges and the vaguest words. They help to rank passages, but a message that shares only these with the
# past does not refer to it. None may be the name of a thing too, as `fine` and `May` are.
VAGUE_WORDS = frozenset(
    """able actually ahead almost alright although always another anything anyway apologies apologise apologize
    appreciate around away back basically best better bit certainly cheers definitely done either else enough even
    ever every everything exactly few further getting glad going got guess hey hoping however instead kind know
    later least less like little look looks many maybe mean meanwhile must myself needed never nothing one other
    others otherwise perfect perhaps possible pretty probably quick quickly quite rather right same seem seems shall
    since something soon sorry still stuff take thing things think though thought through try trying understand
    unfortunately until way whether within without wonder wondering yet yourself""".split()  # noqa: SIM905
)


class Sentence(NamedTuple):
    terms: list[str]
    asks: bool


def sentences_of(message: str) -> list[Sentence]:
    """A message that ends without any mark may be a question too."""
    parts = SENTENCE_END.split(message.rstrip() + "?" * message.rstrip()[-1:].isalnum())
    return [Sentence(terms, any(map(part.__contains__, QUESTION_MARKS))) for part in parts if (terms := terms_of(part))]


def passage_spans(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Whole lines where they are of a useful length; short ones are joined, and long ones split at sentences."""
    while start < stop:
        limit = min(stop, start + MAX_PASSAGE_CHARS)
        end = text.find("\n", start + MIN_PASSAGE_CHARS, limit) + 1
        if not end and limit < stop:
            ends = (text.rfind(mark, start + MIN_PASSAGE_CHARS, limit) + 1 for mark in SENTENCE_BREAKS)
            end = next(filter(None, ends), 0)
        yield start, end or limit
        start = end or limit


def terms_of(text: str) -> list[str]:
    terms: list[str] = []
    for unspaced, word in WORD.findall(text):
        if unspaced:
            terms += [unspaced[at : at + 2] for at in range(max(1, len(unspaced) - 1))]
        elif len(word) <= MAX_TERM_CHARS and (folded := word.lower()) not in FUNCTION_WORDS:
            terms.append(folded)
            if word[1:] != folded[1:] and len(parts := CAMEL_PARTS.findall(word)) > 1:
                terms += [part.lower() for part in parts]
    return terms


def holds_exact_value(text: str) -> bool:
    """A number, path, address or identifier."""
    return bool(EXACT_VALUE.search(text))


def stands_beside_value(term: str, text: str) -> bool:
    stem = stem_prefix(term) or term
    return any(stem in sentence.lower() and holds_exact_value(sentence) for sentence in SENTENCE_END.split(text))


def is_vague(term: str) -> bool:
    """Sharing such a term means nothing. A small number turns up in dates, lists and addresses."""
    return term in VAGUE_WORDS or (term.isdigit() and len(term) < 3)


def stem_prefix(term: str) -> str | None:
    """The start that a word's other inflections share, in languages that we have no stemmer for."""
    return term[: max(4, (2 * len(term) + 2) // 3)] if len(term) >= 4 and term.isalpha() else None
