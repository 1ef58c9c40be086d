"""The tool with which a model searches the originals, or reopens a message that was masked or cut."""

from typing import Any

from ..core.log import RECALL_TOOL_NAME
from ..core.messages import as_text
from ..core.quoting import framed
from ..core.scene import Scene
from ..core.windows import as_tokens
from .index import PassageIndex, searchable_text
from .search import MAX_QUERY_TERMS, QUERY_CHARS, quoted_passages, ranked_passages
from .terms import terms_of

MAX_PAGE_TOKENS = 4_000
PAGE_CHARS_PER_TOKEN = 2

RECALL_TOOL_SPEC: dict[str, Any] = {
    "name": RECALL_TOOL_NAME,
    "description": "Search earlier text of this chat that is no longer shown, or reopen a message by its ref.",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string"}, "ref": {"type": "integer"}, "page": {"type": "integer"}},
    },
}


def search_originals(index: PassageIndex, scene: Scene, query: Any) -> str:
    log = scene.log
    terms = list(dict.fromkeys(terms_of(as_text(query)[:QUERY_CHARS])))[:MAX_QUERY_TERMS]
    if not terms:
        return "Give a query of a few key words, or the ref of a message."
    index.follow(log, log.unread)
    ranked = ranked_passages(index, log, list(index.matches(terms).values()), is_hidden=lambda _: True)
    quoted = quoted_passages(index, scene, ranked, _page_tokens(scene))
    lead = "Oldest first. The number after # is the message's ref."
    return framed("recalled_passages", quoted, lead) if quoted else "Nothing in this chat matches."


def reopen_message(scene: Scene, ref: Any, page: Any) -> str:
    number = as_tokens(str(ref).strip().lstrip("#"))
    if number is None or number > len(scene.log):
        return f"There is no such message: refs run from 1 to {len(scene.log)}."
    text = searchable_text(scene.log.entries[number - 1])
    size = _page_tokens(scene) * PAGE_CHARS_PER_TOKEN
    pages, wanted = max(1, -(-len(text) // size)), as_tokens(page) or 1
    if wanted > pages:
        return f"There is no such page: message {number} has {pages}."
    lead = f"Message {number}, page {wanted} of {pages}."
    return framed("recalled_passages", text[(wanted - 1) * size : wanted * size], lead)


def _page_tokens(scene: Scene) -> int:
    return min(scene.budget.ceiling // 5, MAX_PAGE_TOKENS)
