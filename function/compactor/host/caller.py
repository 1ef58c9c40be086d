"""Who is asking, and how to tell them things."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request

from ..core.messages import as_text
from .webui import Emitter, Json


@dataclass(frozen=True)
class Caller:
    """A hook's arguments, read once on entry: one Filter serves all requests, and the host swaps its valves."""

    request: Request
    user: Json
    metadata: Json
    listing: Json
    """The model, as the host lists it."""
    emit: Emitter | None
    function_id: str
    valves: Json

    @property
    def personal_valves(self) -> Json:
        valves = self.user.get("valves")
        return valves.model_dump() if isinstance(valves, BaseModel) else {}

    @property
    def chat_id(self) -> str:
        return as_text(self.metadata.get("chat_id"))

    @property
    def has_page(self) -> bool:
        return bool(self.chat_id and self.metadata.get("session_id")) and not self.chat_id.startswith("channel:")

    @property
    def is_direct(self) -> bool:
        """Whether the browser itself talks to the model, which it does only while a turn is live."""
        return bool(self.metadata.get("direct"))

    @property
    def debug(self) -> bool:
        return bool(self.valves.get("debug_logging"))

    @property
    def attachments(self) -> list[str]:
        names = ((source.get("source") or {}).get("name") for source in self.metadata.get("sources") or [])
        return [as_text(name)[:80] for name in names if name]

    async def say(self, text: str) -> None:
        if self.emit and self.has_page:
            await self.emit(status_event(text, done=True))


def typed_text(metadata: Json) -> str:
    """What the user typed, which the host or another filter may have wrapped by the time we see it."""
    content: Any = (metadata.get("user_message") or {}).get("content")
    return content if isinstance(content, str) else ""


def status_event(text: str, *, done: bool) -> Json:
    return {"type": "status", "data": {"description": text, "done": done}}
