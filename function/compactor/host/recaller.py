"""Keeps each chat's search index, and gives the model the recall tool."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..core.cache import BoundedCache
from ..core.log import RECALL_TOOL_NAME
from ..core.scene import Scene
from ..core.view import View
from ..recall.index import PassageIndex
from ..recall.search import recall_text
from ..recall.tool import RECALL_TOOL_SPEC, reopen_message, search_originals
from .webui import Json

INDEX_BYTES = 48_000_000
# Most of a short chat's index is SQLite's own, and it is built again in milliseconds, so hundreds aren't worth keeping.
LEAST_INDEX_WEIGHT = 1_000_000

_indexes: BoundedCache[PassageIndex] = BoundedCache(INDEX_BYTES)


def recalled_for(chat: str, scene: Scene, view: View) -> str:
    """Blocks: call it in a thread."""
    tokens = min(scene.budget.recall, scene.budget.ceiling - view.size) / max(1, scene.measured_scale)
    if tokens <= 0 or not view.layout.anything_hidden:
        return ""
    with _index_of(chat) as index:
        return recall_text(index, scene, view.layout, int(tokens))


def register_recall_tool(metadata: Json, chat: str, current_scene: Callable[[], Scene]) -> None:
    def answer(query: Any, ref: Any, page: Any) -> str:
        if ref:
            return reopen_message(current_scene(), ref, page)
        with _index_of(chat) as index:
            return search_originals(index, current_scene(), query)

    async def recall_chat(query: Any = "", ref: Any = None, page: Any = 1) -> str:
        return await asyncio.to_thread(answer, query, ref, page)

    tool = {"tool_id": RECALL_TOOL_NAME, "spec": RECALL_TOOL_SPEC, "callable": recall_chat, "type": "builtin"}
    metadata["tools"][RECALL_TOOL_NAME] = tool


@contextlib.contextmanager
def _index_of(chat: str) -> Iterator[PassageIndex]:
    index = _indexes.get(chat) or PassageIndex()
    with index.lock:
        yield index
        _indexes.put(chat, index, max(index.bytes_used, LEAST_INDEX_WEIGHT))
