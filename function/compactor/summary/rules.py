"""Checks the rules that a summariser claims to quote against what the user wrote."""

import re
from collections.abc import Iterable

from ..core.quoting import SENTENCE_END

MAX_RULE_CHARS = 400
MIN_RULE_BYTES = 8
MAX_QUOTES = 20
MAX_SEARCHED_CHARS = 200_000
SHARE_IN_COMMON = 0.5  # of the longer one's letter triples, which survive inflection and need no spaces
QUOTED = re.compile(r"[\"“«\u300c]([^\"”»\u300d]+)[\"”»\u300d]")


def verified_rules(claims: Iterable[str], user_texts: Iterable[str]) -> tuple[str, ...]:
    """The user's own sentences that the claims quote. Whole ones, since half of `never use tabs` misleads."""
    quotes = [bare_words(quote) for claim in claims for quote in QUOTED.findall(claim) or SENTENCE_END.split(claim)]
    wanted = {quote: _triples(quote) for quote in list(filter(_is_long_enough, quotes))[:MAX_QUOTES]}

    def is_quoted(sentence: str) -> bool:
        """A small model drops or changes words as it copies. That does no harm: it is the sentence that is kept."""
        said = bare_words(sentence)
        triples = _triples(said)
        return _is_long_enough(said) and any(
            quote in said or said in quote or len(its & triples) >= SHARE_IN_COMMON * max(len(its), len(triples))
            for quote, its in wanted.items()
        )

    sentences = (one for text in user_texts if wanted for one in SENTENCE_END.split(text[:MAX_SEARCHED_CHARS]))
    return tuple(dict.fromkeys(one.strip() for one in sentences if len(one) <= MAX_RULE_CHARS and is_quoted(one)))


def bare_words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _is_long_enough(text: str) -> bool:
    return len(text.encode()) >= MIN_RULE_BYTES


def _triples(text: str) -> set[str]:
    padded = f" {text} "
    return {padded[at : at + 3] for at in range(len(text))}
