"""Gets one note's text from a model, with a second try if it is cut off."""

import time
from dataclasses import dataclass

from ..core.cache import BoundedCache
from ..core.messages import Message
from ..core.toolset import Tool
from ..summary.plan import RETRY_ROOM
from ..summary.replies import CutOffError, Draft, notes_from
from .calls import Line

THINKING_ROOM = 4_096
QUIRK_LIFETIME_SECONDS = 3_600


@dataclass
class Quirks:
    """What a model's failures have taught us, so that the next summary doesn't pay for them again."""

    needs_transcript: bool = False
    room: int = 0


_quirks: BoundedCache[Quirks] = BoundedCache(500)


def quirks_of(model_id: str) -> Quirks:
    key = (model_id, time.monotonic() // QUIRK_LIFETIME_SECONDS)
    _quirks.put(key, quirks := _quirks.get(key) or Quirks())
    return quirks


@dataclass(frozen=True)
class Drafter:
    line: Line
    window: int
    allowance: int
    quirks: Quirks

    async def draft(self, messages: list[Message], size: int, tools: list[Tool] | None, language: str | None) -> Draft:
        async def attempt() -> Draft:
            room = min(self.quirks.room, self.window * 19 // 20 - size)
            return notes_from(await self.line.call(messages, max(self.allowance, room), chat_tools=tools), language)

        had = self.quirks.room
        try:
            return await attempt()
        except CutOffError as error:
            room = self.allowance * RETRY_ROOM + THINKING_ROOM * error.was_thinking
            if room <= had:
                raise
            self.quirks.room = room
            return await attempt()
