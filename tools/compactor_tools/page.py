"""Chats with Open WebUI the way its page does: a socket, and posts that carry no history."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import uuid4

import socketio

from .api import Api, HostError, Json

TURN_TIMEOUT_SECONDS = 1_200


@dataclass
class Reply:
    id: str
    question: Json
    events: list[Json]
    """Goes on growing after the turn, with what background work reports."""
    seconds: float = 0

    def data(self, kind: str) -> list[Json]:
        return [event.get("data") or {} for event in self.events if event.get("type") == kind]

    @property
    def text(self) -> str:
        outputs = [data["output"] for data in self.data("chat:completion") if data.get("output")]
        messages = [item for output in outputs[-1:] for item in output if item["type"] == "message"]
        return "".join(part.get("text", "") for item in messages[-1:] for part in item["content"])

    @property
    def error(self) -> str:
        errors = [
            data["error"]
            for data in self.data("chat:message:error") + self.data("chat:completion")
            if data.get("error")
        ]
        return str(errors[0]) if errors else ""

    @property
    def statuses(self) -> list[str]:
        return [data.get("description", "") for data in self.data("status")]

    @property
    def usage(self) -> Json:
        return next((data["usage"] for data in reversed(self.data("chat:completion")) if data.get("usage")), {})


class Tab:
    """One browser tab: a user's socket, and the events that it has received."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self.events: dict[str, list[Json]] = defaultdict(list)
        self._arrived = threading.Condition()
        self.socket = socketio.Client(reconnection=False, handle_sigint=False)
        self.socket.on("events", self._receive)
        auth = {"token": api.token}
        self.socket.connect(
            api.url, socketio_path="/ws/socket.io", transports=["websocket"], auth=auth, wait_timeout=30
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.disconnect()

    def wait_for_end(self, replies: Sequence[Reply]) -> None:
        def has_ended() -> bool:
            idle = any(data.get("active") is False for reply in replies for data in reply.data("chat:active"))
            return idle and all(map(_is_finished, replies))

        with self._arrived:
            if not self._arrived.wait_for(has_ended, TURN_TIMEOUT_SECONDS):
                raise HostError(f"A turn did not end within {TURN_TIMEOUT_SECONDS} seconds.")

    def _receive(self, event: Json) -> None:
        with self._arrived:
            self.events[event.get("message_id") or ""].append(event["data"])
            self._arrived.notify_all()


def _is_finished(reply: Reply) -> bool:
    """The client hands events to threads, so the turn's end can overtake its last words."""
    is_done = any(data.get("done") for data in reply.data("chat:completion"))
    return is_done or bool(reply.error or reply.data("chat:tasks:cancel"))


@dataclass
class Chat:
    tab: Tab
    model: str
    id: str = ""
    leaf: str | None = None
    """The reply that the next message follows."""
    extras: Json = field(default_factory=dict)
    """Sent with every turn: `params`, `tool_ids`, `background_tasks` and the like."""
    is_temporary: bool = False
    _messages: list[Json] = field(default_factory=list)

    def send(self, text: str, *, files: Sequence[Json] = (), **extras: Any) -> Reply:
        return self.ask(self.question(text, files), **extras)[0]

    def regenerate(self, reply: Reply, **extras: Any) -> Reply:
        return self.ask(reply.question, **extras)[0]

    def question(self, text: str, files: Sequence[Json] = ()) -> Json:
        message: Json = {"id": str(uuid4()), "parentId": self.leaf, "childrenIds": [], "role": "user", "content": text}
        return {**message, "timestamp": int(time.time()), **({"files": list(files)} if files else {})}

    def ask(self, question: Json, *, models: Sequence[str] = (), **extras: Any) -> list[Reply]:
        """Several models answer side by side."""
        started = time.perf_counter()
        replies = self.post(question, models=models, **extras)
        self.tab.wait_for_end(replies)
        replies[0].seconds = time.perf_counter() - started
        if self.is_temporary:
            self._messages += [{"role": "user", "content": question["content"]}]
            self._messages += [{"role": "assistant", "content": replies[0].text}]
        return replies

    def post(self, question: Json, *, models: Sequence[str] = (), **extras: Any) -> list[Reply]:
        """Starts a turn without waiting for it."""
        ids = [{"model_id": model, "message_id": extras.get("id") or str(uuid4())} for model in models or [self.model]]
        body = {"stream": True, "model": ids[0]["model_id"], "id": ids[0]["message_id"], "message_ids": ids}
        if self.is_temporary:
            self.id = f"temporary:{self.tab.socket.get_sid()}"
            extras = {"messages": [*self._messages, {"role": "user", "content": question["content"]}], **extras}
        body["features"] = {"memory": True}  # as on the page; it brings built-in tools of its own
        turn = {"session_id": self.tab.socket.get_sid(), "parent_id": question["parentId"], "user_message": question}
        replies = [Reply(entry["message_id"], question, self.tab.events[entry["message_id"]]) for entry in ids]
        for reply in replies:
            reply.events.clear()
        answer = self.tab.api.post("/api/chat/completions", body | turn | {"chat_id": self.id} | self.extras | extras)
        self.id, self.leaf = answer["chat_id"], replies[0].id
        return replies

    def load(self, messages: Sequence[Json], title: str = "Imported chat") -> list[str]:
        """Starts this chat from an existing history, and returns its messages' ids."""
        ids = [str(uuid4()) for _ in messages]
        now = int(time.time())
        history = {
            own: {"id": own, "parentId": parent, "childrenIds": [child] if child else [], "timestamp": now, **message}
            | ({"model": self.model, "done": True} if message["role"] == "assistant" else {})
            for own, parent, child, message in zip(ids, [None, *ids], [*ids[1:], None], messages, strict=False)
        }
        chat = {"title": title, "models": [self.model], "history": {"messages": history, "currentId": ids[-1]}}
        self.id, self.leaf = self.tab.api.post("/api/v1/chats/new", {"chat": chat})["id"], ids[-1]
        return ids

    def stored(self) -> Json:
        return dict(self.tab.api.get(f"/api/v1/chats/{self.id}"))
