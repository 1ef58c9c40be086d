"""Tells a message that refers to the past from one that only shares words with it. Passages cost uncached tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from math import fsum

from ..core.log import Log
from .index import PassageIndex, TermMatches
from .terms import Sentence, sentences_with_values, stem_prefix

BRIEF_MESSAGE_TERMS = 14
RARE_MENTIONS = 4
BEST_PASSAGES = 30
# How much of a text, by the rarity of its terms, one hidden passage must account for. A long message needs more,
# because each of its sentences has a chance to match by accident.
A_TRACE, A_FIFTH, A_THIRD, ABOUT_HALF, MOST, NEARLY_ALL = 0.14, 0.2, 0.33, 0.45, 0.7, 0.85

IsHidden = Callable[[int], bool]


@dataclass(frozen=True)
class Overlap:
    """What one hidden passage has in common with a text."""

    terms: int
    share: float
    rare_terms: int
    share_beside_value: float
    """Counts only a sentence of the passage that holds an exact value, and only if a rare term is in it."""


@dataclass(frozen=True)
class Gate:
    index: PassageIndex
    log: Log
    found: dict[str, TermMatches]
    is_hidden: IsHidden

    def referring_terms(self, sentences: Sequence[Sentence]) -> list[str]:
        """The terms to search for, or none if the message doesn't refer to hidden text."""
        if sum(len(sentence.terms) for sentence in sentences) > BRIEF_MESSAGE_TERMS:
            return self._terms(filter(self._refers_in_long_message, sentences))
        return self._terms(sentences) if self._refers_in_brief(sentences) else []

    def _refers_in_brief(self, sentences: Sequence[Sentence]) -> bool:
        # Asked for in other words, an exact value may share a single word with the request.
        return any(
            overlap.share >= (A_TRACE if overlap.terms >= 2 else NEARLY_ALL) for overlap in self._overlaps(sentences)
        ) or any(overlap.share_beside_value >= A_FIFTH for one in sentences for overlap in self._overlaps([one]))

    def _refers_in_long_message(self, sentence: Sentence) -> bool:
        beside_value, rare_terms, share = (A_THIRD, 1, MOST) if sentence.asks else (ABOUT_HALF, 2, NEARLY_ALL)
        return any(
            overlap.share_beside_value >= beside_value
            or (overlap.terms >= 2 and overlap.rare_terms >= rare_terms and overlap.share >= share)
            for overlap in self._overlaps([sentence])
        )

    def _overlaps(self, sentences: Sequence[Sentence]) -> Iterator[Overlap]:
        terms = self._terms(sentences)
        pointers = {term for one in sentences for term in self._terms([one]) if self._points_back(term, one)}
        shared: dict[int, set[str]] = defaultdict(set)
        for term in terms:
            for passage in filter(self.is_hidden, self.found[term].scores):
                shared[passage].add(term)
        whole = self._weight(terms)
        for passage in nlargest(BEST_PASSAGES, shared, key=lambda at: self._weight(shared[at] & pointers)):
            common = shared[passage] & pointers
            rare = {term for term in common if len(self.found[term].scores) <= RARE_MENTIONS}
            values = sentences_with_values(self.index.text(self.log, passage)).lower() if rare else ""
            beside = {term for term in common if (stem_prefix(term) or term) in values}
            by_value = self._weight(beside) if beside & rare else 0
            yield Overlap(len(shared[passage]), self._weight(common) / whole, len(rare), by_value / whole)

    def _points_back(self, term: str, sentence: Sentence) -> bool:
        """The last exchange is the present topic. Short of a question, so is anything else that the prompt shows."""
        if term.isdigit() and len(term) < 3:
            return False
        since = self.log.last_exchange if sentence.asks else 0
        return all(self.is_hidden(at) or self.index.entry_of[at] < since for at in self.found[term].scores)

    def _terms(self, sentences: Iterable[Sentence]) -> list[str]:
        return list(dict.fromkeys(term for sentence in sentences for term in sentence.terms if term in self.found))

    def _weight(self, terms: Iterable[str]) -> float:
        return fsum(self.found[term].weight for term in terms)
