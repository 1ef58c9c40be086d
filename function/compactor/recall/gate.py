"""Tells a message that refers to the past from one that only shares words with it. Passages cost uncached tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import fsum
from typing import NamedTuple

from ..core.log import Log
from .index import PassageIndex, TermMatches
from .terms import Sentence, is_vague, stands_beside_value

BRIEF_MESSAGE_TERMS = 14
RARE_MENTIONS = 4
MAX_MENTIONS_READ = 60  # bounds the time that one term takes
# How much of a text, by the rarity of its terms, one hidden passage must account for. A long message needs more,
# because each of its sentences has a chance to match by accident.
A_TRACE, A_FIFTH, A_THIRD, ABOUT_HALF, MOST, NEARLY_ALL = 0.14, 0.2, 0.33, 0.45, 0.7, 0.85
SHARE_OF_BEST_SHOWN = 0.5  # a message that fits the prompt far better than the past is about the present

IsHidden = Callable[[int], bool]


class Overlap(NamedTuple):
    """What one hidden passage has in common with a text."""

    terms: int
    rare_terms: int
    share: float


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
        if not self._refers_in_brief(sentences):
            return []
        # A phrase that the user adds to every message would only bring back those messages.
        return self._terms(sentence for sentence in sentences if sentence.asks or self._pointers(sentence))

    def _refers_in_brief(self, sentences: Sequence[Sentence]) -> bool:
        # A brief question may well ask for a value of the present topic, whose name is neither rare nor hidden.
        names = ((one, self._terms([one]) if one.asks else self._rare_pointers(one)) for one in sentences)
        return any(self._share_beside_value(one, terms) >= A_FIFTH for one, terms in names) or any(
            overlap.share >= (A_TRACE if overlap.terms >= 2 else NEARLY_ALL) for overlap in self._overlaps(sentences)
        )

    def _refers_in_long_message(self, sentence: Sentence) -> bool:
        beside_value, rare_terms, share = (A_THIRD, 1, MOST) if sentence.asks else (ABOUT_HALF, 2, NEARLY_ALL)
        return self._share_beside_value(sentence, self._rare_pointers(sentence)) >= beside_value or any(
            overlap.terms >= 2 and overlap.rare_terms >= rare_terms and overlap.share >= share
            for overlap in self._overlaps([sentence])
        )

    def _overlaps(self, sentences: Sequence[Sentence]) -> Iterator[Overlap]:
        terms = self._terms(sentences)
        pointers = {term for sentence in sentences for term in self._pointers(sentence)}
        shared: dict[int, tuple[str, ...]] = defaultdict(tuple)
        for term in terms:
            for passage in self.found[term].scores:
                shared[passage] += (term,)
        # Thousands of passages share the same few combinations of terms, so each is weighed once.
        hidden: set[tuple[str, ...]] = set()
        shown: set[tuple[str, ...]] = set()
        for passage, common in shared.items():
            (hidden if self.is_hidden(passage) else shown).add(common)
        whole, best_shown = self._weight(terms), max(map(self._weight, shown), default=0)
        for common in hidden:
            if self._weight(common) > SHARE_OF_BEST_SHOWN * best_shown:
                pointing = pointers.intersection(common)
                yield Overlap(len(common), sum(map(self._is_rare, pointing)), self._weight(pointing) / whole)

    def _share_beside_value(self, sentence: Sentence, names: list[str]) -> float:
        """Asked for in other words, an exact value may share a single word with the request."""
        shared: dict[int, list[str]] = defaultdict(list)
        for term in names:
            for passage in self._values_named_by(term):
                shared[passage].append(term)
        whole = self._weight(self._terms([sentence]))
        return max((self._weight(common) / whole for common in shared.values()), default=0)

    def _values_named_by(self, term: str) -> list[int]:
        """The passages in which the term stands beside an exact value, if they are few and all hidden."""
        mentions = self.found[term].scores
        if len(mentions) > MAX_MENTIONS_READ or is_vague(term):
            return []
        passages = [at for at in mentions if stands_beside_value(term, self.index.text(self.log, at))]
        return passages if len(passages) <= RARE_MENTIONS and all(map(self.is_hidden, passages)) else []

    def _pointers(self, sentence: Sentence) -> list[str]:
        """The terms that are not the present topic: for a question, the last exchange; else, all that is shown."""
        since = self.log.last_exchange if sentence.asks else 0
        return [
            term
            for term in self._terms([sentence])
            if not is_vague(term)
            and all(self.is_hidden(at) or self.index.entry_of[at] < since for at in self.found[term].scores)
        ]

    def _rare_pointers(self, sentence: Sentence) -> list[str]:
        return list(filter(self._is_rare, self._pointers(sentence)))

    def _terms(self, sentences: Iterable[Sentence]) -> list[str]:
        return list(dict.fromkeys(term for sentence in sentences for term in sentence.terms if term in self.found))

    def _is_rare(self, term: str) -> bool:
        return len(self.found[term].scores) <= RARE_MENTIONS

    def _weight(self, terms: Iterable[str]) -> float:
        return fsum(self.found[term].weight for term in terms)
