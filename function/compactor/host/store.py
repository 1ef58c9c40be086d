"""Where a chat's state lives: in a saved chat's own metadata, and for every other chat in memory alone."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import filterfalse, islice

from sqlalchemy.exc import SQLAlchemyError

from ..core.cache import BoundedCache
from ..core.log import empty_log
from ..core.messages import Message, is_system
from ..core.state import State
from ..core.tokens import ESTIMATE
from .caller import Caller
from .logs import log_fault
from .webui import SERVER_SECRET, change_chat_state, is_saved_chat, read_chat_state

UNSAVED_STATE_BYTES = 12_000_000

_unsaved: BoundedCache[str] = BoundedCache(UNSAVED_STATE_BYTES)


@dataclass(frozen=True)
class Store:
    chat_id: str
    key: str
    """Names this chat in every cache: a saved chat's id, else its user and the hash of its opening."""

    @property
    def is_saved(self) -> bool:
        return is_saved_chat(self.chat_id)

    async def load(self) -> State:
        if self.is_saved:
            return State.read(await read_chat_state(self.chat_id))
        return State.model_validate_json(_unsaved.get(self.key) or "{}")

    async def change(self, change: Callable[[State], State]) -> None:
        """A write that fails costs a rebuild, never a turn."""
        if not self.is_saved:
            stored = change(await self.load()).model_dump_json()
            _unsaved.put(self.key, stored, len(stored) + 500)
            return
        try:
            await change_chat_state(self.chat_id, lambda stored: change(State.read(stored)).model_dump(mode="json"))
        except SQLAlchemyError as error:
            log_fault("saving a chat's state", error)


async def store_for(caller: Caller, messages: list[Message]) -> Store:
    if is_saved_chat(caller.chat_id):
        return Store(caller.chat_id, caller.chat_id)
    # A temporary chat's id is its tab's, and an API call has none; many of those open with the same message.
    opening = islice(filterfalse(is_system, messages), 1 if caller.chat_id else 2)
    log = await asyncio.to_thread(empty_log(SERVER_SECRET).extended, opening, ESTIMATE)
    return Store(caller.chat_id, f"{caller.user['id']}:{caller.chat_id}:{log.digest(len(log)).hex()}")
