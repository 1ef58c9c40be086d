"""Picks the original passages that a new message refers to, if it refers to any."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest

from ..core.log import Log
from ..core.quoting import fenced, head_and_tail
from ..core.scene import Scene
from ..core.state import Layout
from .gate import Gate, IsHidden
from .index import PassageIndex, TermMatches
from .terms import holds_exact_value, sentences_of, terms_of

QUERY_CHARS = 1_500
MAX_QUERY_TERMS = 120
# What a term is worth to the passages around it, by distance. An answer follows its question, so later ones get more.
SHARE_AT_DISTANCE = {-3: 0.2, -2: 0.3, -1: 0.4, 0: 1, 1: 0.6, 2: 0.45, 3: 0.3}
VALUE_BONUS = 1.25  # of passages that match alike, the one with the number or path is likelier to be wanted
WEAKEST_SHARE = 0.12  # of the best passage's score
# When the best one holds an exact value, little prose is needed, but the message may ask for a second value.
WEAKEST_BESIDE_VALUE = (0.6, 0.25)
MAX_CANDIDATES = 80
LEADING_HITS = 2  # these come with their neighbours and corrections
MAX_VALUE_MENTIONS = 6
LABEL_TOKENS = 8
RECALL_LEAD = (
    "Quoted from earlier in this chat, oldest first, in case it helps. Where they differ, the later one holds."
)


def recall_text(index: PassageIndex, scene: Scene, layout: Layout, tokens: int) -> str:
    log = scene.log
    if not layout.anything_hidden:
        return ""
    message = log.entries[log.question].text
    index.follow(log, log.question)

    def is_hidden(passage: int) -> bool:
        at = index.entry_of[passage]
        is_masked = at < layout.masked and scene.is_maskable(log.entries[at])
        return layout.head <= at < layout.cut or is_masked or at in layout.clips

    sentences = sentences_of(head_and_tail(message, QUERY_CHARS))
    found = index.matches(list(dict.fromkeys(term for one in sentences for term in one.terms))[-MAX_QUERY_TERMS:])
    query = Gate(index, log, found, is_hidden).referring_terms(sentences)
    ranked = ranked_passages(index, log, [found[term] for term in query], is_hidden)
    record = scene.record(layout) if layout.cut > layout.head else ""
    unseen = (passage for passage in ranked if index.text(log, passage).strip() not in record)
    frame = scene.counter.text(fenced("", RECALL_LEAD)) + LABEL_TOKENS
    quoted = quoted_passages(index, scene, unseen, tokens - frame)
    return fenced(quoted, RECALL_LEAD) if quoted else ""


def ranked_passages(index: PassageIndex, log: Log, terms: Sequence[TermMatches], is_hidden: IsHidden) -> list[int]:
    def can_quote(passage: int) -> bool:
        return 0 <= passage < len(index.entry_of) and is_hidden(passage)

    scores = _scores_in_context(terms)
    ranked = nlargest(MAX_CANDIDATES, filter(can_quote, scores), key=lambda passage: (scores[passage], passage))
    with_value = {passage for passage in ranked if holds_exact_value(index.text(log, passage))}
    for passage in with_value:
        scores[passage] *= VALUE_BONUS
    ranked.sort(key=scores.__getitem__, reverse=True)
    is_lookup = bool(with_value.intersection(ranked[:1]))
    prose, value = WEAKEST_BESIDE_VALUE if is_lookup else (WEAKEST_SHARE, WEAKEST_SHARE)
    ranked = [at for at in ranked if scores[at] >= (value if at in with_value else prose) * scores[ranked[0]]]
    leading = ranked[:LEADING_HITS]
    corrections = [later for hit in leading for later in _later_mentions(index, log, hit) if is_hidden(later)]
    # A value needs only what was said in reply; more around it is a longer wait for nothing.
    around = [ranked[0] + 1] if is_lookup else [hit + step for hit in leading for step in (1, -1)]
    return list(dict.fromkeys([*leading, *corrections, *filter(can_quote, around), *ranked]))


def quoted_passages(index: PassageIndex, scene: Scene, ranked: Iterable[int], tokens: int) -> str:
    """The best passages that fit, in the order of the chat, with who said them."""
    log = scene.log
    texts: dict[int, str] = {}
    for passage in ranked:
        text = index.text(log, passage)
        follows_on = any(index.entry_of[other] == index.entry_of[passage] for other in texts)
        cost = scene.counter.text(text) + (2 if follows_on else LABEL_TOKENS)
        if cost <= tokens and text.strip():
            texts[passage] = text
            tokens -= cost
    quoted = ""
    speaker = None
    for passage in sorted(texts):
        at = index.entry_of[passage]
        if at != speaker:
            quoted = f"{quoted.rstrip()}\n[{log.entries[at].tool or log.entries[at].role} #{at + 1}] "
        elif passage - 1 not in texts:
            quoted = f"{quoted.rstrip()}\n… "
        quoted, speaker = quoted + texts[passage], at
    return quoted.strip()


def _scores_in_context(terms: Sequence[TermMatches]) -> dict[int, float]:
    """A term counts once for a passage, at its best nearby: a stretch with all the terms beats one that repeats one."""
    scores: dict[int, float] = defaultdict(float)
    for term in terms:
        best: dict[int, float] = defaultdict(float)
        for distance, share in SHARE_AT_DISTANCE.items():
            for passage, score in term.scores.items():
                if share * score > best[passage + distance]:
                    best[passage + distance] = share * score
        for passage, score in best.items():
            scores[passage] += score
    return scores


def _later_mentions(index: PassageIndex, log: Log, passage: int) -> list[int]:
    """A correction may share no word with the question, but it names the value that it replaces."""
    terms = terms_of(index.text(log, passage))
    values = [term for term in terms if len(term) > 2 and any(map(str.isdigit, term))][:8]
    mentions = [match.scores for match in index.matches(values).values() if len(match.scores) <= MAX_VALUE_MENTIONS]
    return sorted({later for scores in mentions for later in scores if later > passage}, reverse=True)[:2]
