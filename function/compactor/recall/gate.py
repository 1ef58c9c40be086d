"""Tells a message that refers to the past from one that only shares words with it. Passages cost uncached tokens."""

from collections import defaultdict
from collections.abc import Callable
from heapq import nlargest

from ..core.log import Log
from .index import PassageIndex, TermMatches
from .terms import holds_exact_value

BRIEF_MESSAGE_TERMS = 14
RARE_MENTIONS = 4
BEST_PASSAGES = 30
# How much of a sentence, by the rarity of its terms, one hidden passage must account for. A long message needs
# more, because each of its sentences has a chance to match by accident.
A_TRACE, ABOUT_HALF, NEARLY_ALL = 0.14, 0.45, 0.85

IsHidden = Callable[[int], bool]


def referring_terms(
    index: PassageIndex, log: Log, sentences: list[list[str]], found: dict[str, TermMatches], is_hidden: IsHidden
) -> list[str]:
    """The terms of the sentences that refer to hidden text."""
    is_brief = sum(map(len, sentences)) <= BRIEF_MESSAGE_TERMS
    # What the last exchange mentions is the present topic, however often it came up before.
    present = {
        term
        for term, match in found.items()
        if any(index.entry_of[passage] >= log.last_exchange and not is_hidden(passage) for passage in match.scores)
    }

    def refers(terms: list[str]) -> bool:
        shared: dict[int, list[str]] = defaultdict(list)
        for term in terms:
            for passage in filter(is_hidden, found[term].scores):
                shared[passage].append(term)
        whole = sum(found[term].weight for term in terms)
        shares = {at: sum(found[t].weight for t in common if t not in present) / whole for at, common in shared.items()}
        for passage in nlargest(BEST_PASSAGES, shares, key=shares.__getitem__):
            share, common = shares[passage], shared[passage]
            rare = sum(len(found[term].scores) <= RARE_MENTIONS for term in common if term not in present)
            has_value = holds_exact_value(index.text(log, passage))
            if not is_brief:
                is_match = (rare >= 2 and share >= NEARLY_ALL) or (rare and has_value and share >= ABOUT_HALF)
            elif len(common) >= 2:
                is_match = share >= A_TRACE
            else:  # asked for in other words, an exact value may share a single word with the request
                is_match = (rare and has_value and share >= A_TRACE) or ((rare or has_value) and share >= NEARLY_ALL)
            if is_match:
                return True
        return False

    sentences = [[term for term in dict.fromkeys(terms) if term in found] for terms in sentences]
    referring = [terms for terms in sentences if refers(terms)]
    return list(dict.fromkeys(term for terms in (sentences if referring and is_brief else referring) for term in terms))
