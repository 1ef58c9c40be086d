"""One Open WebUI in which the contenders take turns."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mean

from ..api import Api
from ..page import Chat, Tab
from ..sample import Exchange
from ..scripted.model import Call, Say, ScriptedModel
from ..scripted.prompt import passages_in
from ..scripted.server import FILE_TOOL_ID, Provider
from .workloads import Workload

BUILT_IN_THRESHOLD = 0.75
QUIET_SECONDS = 0.25  # background work that starts later than this is charged to the next turn's wait


@dataclass(frozen=True)
class Contender:
    name: str
    function_id: str = ""
    is_built_in: bool = False


@dataclass
class Played:
    """One turn, as the provider saw it."""

    exchange: Exchange
    calls: list[Call]
    """From this turn's start to the next one's, background work included."""
    error: str

    @property
    def requests(self) -> list[Call]:
        return [call for call in self.calls if call.kind == "chat"]


def share_with_passages(turns: list[Played]) -> float:
    """Of the turns after the first summary."""
    first = next((at for at, turn in enumerate(turns) if any(c.kind == "summary" for c in turn.calls)), len(turns))
    later = [turn.requests[0] for turn in turns[first + 1 :] if turn.requests]
    return mean(bool(passages_in(request.text)) for request in later) if later else 0


@dataclass
class Arena:
    admin: Api
    provider: Provider
    tab: Tab
    contenders: list[Contender]
    show_progress: Callable[[str], None]
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    _current: Contender | None = None
    _label: str = ""
    _turns: int = 0

    def switch_to(self, contender: Contender, window: int) -> None:
        for other in self.contenders:
            if other.function_id:
                self.admin.switch_function(other.function_id, is_active=other is contender, is_global=True)
        self.admin.set_built_in_compaction(int(window * BUILT_IN_THRESHOLD) if contender.is_built_in else None)
        self._current = contender

    def on_turn(self) -> None:
        self._turns += 1
        self.show_progress(f"{self._label}: turn {self._turns}")

    def enter(self, contender: Contender, workload: Workload) -> tuple[Chat, ScriptedModel]:
        """A new chat on a new model with an empty cache, which lists itself as llama.cpp does."""
        self.switch_to(contender, workload.window)
        self._label, self._turns = f"{workload.name}, {contender.name}", 0
        listing = {"owned_by": "llamacpp", "meta": {"n_ctx": workload.window}}
        model = ScriptedModel(
            f"model-{next(self._numbers)}", workload.window, listing, has_one_slot=workload.host_defaults
        )
        model.is_strict = False  # the built-in puts two user messages in a row, which most providers accept
        self.provider.models.clear()
        self.provider.add(self.admin, model, built_in_tools=workload.host_defaults)
        chat = Chat(self.tab, model.id)
        if any(exchange.reads for exchange in workload.exchanges):
            chat.extras["tool_ids"] = [FILE_TOOL_ID]
        if workload.host_defaults:
            chat.extras["background_tasks"] = {"follow_up_generation": True}
        return chat, model

    def play(self, chat: Chat, exchange: Exchange) -> Played:
        model = self.provider.models[chat.model]
        self.provider.files.update(exchange.reads)
        model.script.clear()
        model.script.extend(
            [*(Say(calls=[("read_file", {"path": path})]) for path, _ in exchange.reads), Say(exchange.answer)]
        )
        first = len(model.calls)
        reply = chat.send(exchange.question)
        if self._current and self._current.function_id:
            self.provider.wait_until_quiet(QUIET_SECONDS * (2 if model.window > 100_000 else 1))
        self.on_turn()
        return Played(exchange, model.calls[first:], reply.error)

    def ask_aside(self, chat: Chat, question: str) -> tuple[Call, str]:
        """Asks on a branch of its own, so that no question helps the next. Returns the request and the answer."""
        leaf = chat.leaf
        reply = chat.send(question)
        chat.leaf = leaf
        self.tab.api.call("DELETE", f"/api/v1/chats/{chat.id}/messages/{reply.question['id']}")
        self.on_turn()
        return self.provider.models[chat.model].of_kind("chat")[-1], reply.text
