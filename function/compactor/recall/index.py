"""An in-memory FTS5 index of one chat's passages, which follows the branch as it grows or changes."""

import math
import sqlite3
import threading
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..core.log import RECALL_TOOL_NAME, Entry, Log
from ..core.messages import calls_of
from .terms import passage_spans, stem_prefix, terms_of

MAX_MESSAGE_CHARS = 2_500_000  # of a longer message, the two ends are indexed
MAX_CHAT_CHARS = 12_000_000  # past this, so is every further message, down to...
SMALLEST_INDEXED_CHARS = 2_000
MAX_SCORED_ROWS = 6_000  # bounds a query's time; the commonest terms are the ones left out


@dataclass(frozen=True)
class TermMatches:
    weight: float
    """How rare the term is: its inverse document frequency."""
    scores: dict[int, float]
    """By passage: the weight, and more where the term is repeated or the passage is short."""


def searchable_text(entry: Entry) -> str:
    calls = [f"\n{name}({arguments})" for _, name, arguments in calls_of(entry.message) if name != RECALL_TOOL_NAME]
    return entry.text + "".join(calls)


class PassageIndex:
    """Holds terms and offsets, not passages: their text always comes from the log in hand."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entry_of, self._starts, self._stops = array("I"), array("I"), array("I")
        self._digests: list[bytes] = []
        self._chars = 0
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        tokenizer = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
        self._db.execute(f'CREATE VIRTUAL TABLE passages USING fts5(terms, tokenize="{tokenizer}")')

    @property
    def bytes_used(self) -> int:
        (size,) = self._db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
        return int(size) + 12 * len(self.entry_of) + 100 * len(self._digests)

    def follow(self, log: Log, end: int) -> None:
        """Makes the index that of the first `end` entries, reading only those that it doesn't have."""
        shared = range(min(end, len(self._digests)))
        same = bisect_left(shared, True, key=lambda at: self._digests[at] != log.entries[at].digest)
        first_stale = bisect_left(self.entry_of, same)
        self._chars -= sum(self._stops[first_stale:]) - sum(self._starts[first_stale:])
        del self._digests[same:], self.entry_of[first_stale:], self._starts[first_stale:], self._stops[first_stale:]
        with self._db:
            self._db.execute("DELETE FROM passages WHERE rowid >= ?", (first_stale,))
            self._db.executemany("INSERT INTO passages(rowid, terms) VALUES (?, ?)", self._rows(log, range(same, end)))

    def text(self, log: Log, passage: int) -> str:
        return searchable_text(log.entries[self.entry_of[passage]])[self._starts[passage] : self._stops[passage]]

    def matches(self, terms: Iterable[str]) -> dict[str, TermMatches]:
        queries = {term: self._query(term) for term in terms}
        found = {}
        room = MAX_SCORED_ROWS
        for term, (query, count) in sorted(queries.items(), key=lambda item: item[1][1]):
            if (room := room - count) < 0:
                break
            weight = math.log(1 + (len(self.entry_of) - count + 0.5) / (max(count, 1) + 0.5))
            rows = self._db.execute("SELECT rowid, -bm25(passages) FROM passages WHERE passages MATCH ?", (query,))
            bm25 = dict(rows)
            # FTS5 gives a very common term next to no weight, so its score only compares one term's passages.
            usual = sum(bm25.values()) / max(1, count)
            found[term] = TermMatches(weight, {at: weight * math.sqrt(score / usual) for at, score in bm25.items()})
        return found

    def _query(self, term: str) -> tuple[str, int]:
        """A term holds only letters, digits and marks, so in quotes it is never FTS5 syntax."""
        query = f'"{term}"'
        count = self._count(query) if term.isascii() else 0
        if not count:
            query = f'"{prefix}"*' if (prefix := stem_prefix(term)) else query
            count = self._count(query)
        return query, count

    def _count(self, query: str) -> int:
        return int(self._db.execute("SELECT count(*) FROM passages WHERE passages MATCH ?", (query,)).fetchone()[0])

    def _rows(self, log: Log, indexes: range) -> Iterator[tuple[int, str]]:
        for index in indexes:
            text = searchable_text(log.entries[index])
            most = MAX_MESSAGE_CHARS if self._chars < MAX_CHAT_CHARS else SMALLEST_INDEXED_CHARS
            ends = [(0, most // 2), (len(text) - most // 2, len(text))] if len(text) > most else [(0, len(text))]
            for start, stop in (span for end in ends for span in passage_spans(text, *end)):
                self.entry_of.append(index)
                self._starts.append(start)
                self._stops.append(stop)
                self._chars += stop - start
                yield len(self.entry_of) - 1, " ".join(terms_of(text[start:stop]))
            self._digests.append(log.entries[index].digest)
