"""One reply in the making: fits each of its model calls to the window."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ..core.budget import make_budget
from ..core.cache import BoundedCache
from ..core.log import RECALL_TOOL_NAME, empty_log
from ..core.messages import Message, as_text, calls_of, is_system, parts_of, rewritten, text_of, user_says
from ..core.notices import Notice, notices_for
from ..core.reply_room import options_of, reply_limit, with_reply_limit
from ..core.rounds import Rounds
from ..core.scene import Scene
from ..core.state import Layout, Limit, State
from ..core.toolset import Tool, cap_tools, tool_name, with_tools
from ..core.view import View, make_view
from ..core.windows import Window, corrected
from ..recall.tool import RECALL_TOOL_SPEC
from ..settings.resolve import Problem, Settings
from .caller import Caller
from .choices import settings_for
from .logs import logger
from .models import Model, describe_model, find_window
from .recaller import recalled_for, register_recall_tool
from .store import Store
from .vocabulary import counter_for
from .webui import SERVER_SECRET, Json

NEXT_MESSAGE = user_says(".")  # stands for the message that the user has yet to write

learned_limits: BoundedCache[Limit] = BoundedCache(5_000)
"""By user and model, so that one overflow teaches that user's other chats too."""


@dataclass
class Turn:
    caller: Caller
    model: Model
    settings: Settings
    store: Store
    state: State
    found_window: Window
    """Before any lesson from an overflow error."""
    window: Window
    first_body: Json
    rounds: Rounds = field(default_factory=Rounds)
    recalled: str | None = None
    scene: Scene = field(init=False)
    view: View = field(init=False)
    """With `scene`, the latest request."""
    reply: Json | None = None
    """Set by `outlet`, which a failed or stopped turn never reaches."""

    @classmethod
    async def begin(cls, caller: Caller, store: Store, body: Json) -> Self:
        model = await describe_model(caller.request, caller.listing)
        settings = await settings_for(caller, model)
        state = await store.load()
        facts = state.facts(model.id)
        num_ctx = options_of(body).get("num_ctx")
        found = await find_window(
            caller.request, caller.user, model, settings, num_ctx=num_ctx, allocated=facts.allocated
        )
        window = corrected(found, [facts.limit, learned_limits.get((caller.user["id"], model.id))])
        # The host will add the model's prompt to its system message in place.
        first_body = {**body, "messages": [{**message} for message in body["messages"] if is_system(message)]}
        return cls(caller, model, settings, store, state, found, window, first_body)

    async def look(self, body: Json) -> None:
        """Works out the request, off the event loop, and changes nothing yet."""
        await asyncio.to_thread(self._look, body)

    async def send(self, body: Json) -> Json:
        """Stores what `look` chose, tells the user of it, and returns the request."""
        fitted, notices = await asyncio.to_thread(lambda: (self._fitted(body), self._notices(body)))
        checkpoint = self.view.checkpoint if self.view.is_new else None

        def change(state: State) -> State:
            state = state.with_checkpoint(checkpoint) if checkpoint else state
            return state.with_told([notice.key for notice in notices])

        if checkpoint or notices:
            self.state = change(self.state)
            await self.store.change(change)
        for notice in notices:
            await self.caller.say(notice.text)
        if self.caller.debug:
            logger.info("Context Compactor: %s tokens in %s, %s", self.view.size, self.scene.budget, self.view.layout)
        return fitted

    def scene_after(self, messages: Sequence[Message]) -> Scene:
        """What the next turn will start from, once the chat ends with `messages`. Blocks: call it in a thread."""
        return self._scene([*messages, NEXT_MESSAGE], self.first_body)

    def history(self) -> list[Message]:
        """The chat up to the latest request, as the next turn will see it: without this turn's retrieved text."""
        earlier, current = self.rounds.earlier, self.rounds.current
        if current and (typed := self._own_text(current[0])) != text_of(current[0]):
            current = [rewritten(current[0], typed, parts_of(current[0])[1:]), *current[1:]]
        return [*earlier, *current]

    def problems_for_user(self) -> list[Problem]:
        is_admin = self.caller.user.get("role") == "admin"
        return [problem for problem in self.settings.problems if problem.is_personal or is_admin]

    def _look(self, body: Json) -> None:
        self.rounds.read(body["messages"])
        earlier, current = self.rounds.earlier, self.rounds.current
        typed = (len(earlier), self._own_text(current[0]) if current else "")
        scene = replace(self._scene([*earlier, *current], body, typed), recalled=self.recalled or "")
        view = make_view(scene)
        if self.recalled is None:
            self.recalled = recalled_for(self.store.key, scene, view)
            if self.recalled:
                scene = replace(scene, recalled=self.recalled)
                view = replace(view, size=scene.size(view.layout))
        self.scene, self.view = scene, view

    def _scene(self, history: list[Message], body: Json, typed: tuple[int, str] | None = None) -> Scene:
        counter = counter_for(self.model.ids, self.settings)
        log = empty_log(SERVER_SECRET).extended(history, counter, typed=typed)
        budget = make_budget(self.window.tokens, self.settings, log, reply_limit(self.first_body))
        hosts_tools = self.caller.metadata.get("tools") or {}
        tools: list[Tool] = [tool for tool in self.first_body.get("tools") or [] if tool_name(tool) != RECALL_TOOL_NAME]
        toolset = cap_tools(
            tools,
            budget.ceiling,
            built_in={name for name, tool in hosts_tools.items() if tool.get("type") == "builtin"},
            used={name for entry in log.entries if entry.role == "assistant" for _, name, _ in calls_of(entry.message)},
            are_callers_own=not hosts_tools,
        )
        system = tuple(filter(is_system, body["messages"]))
        offers_recall = bool(tools and hosts_tools and budget.recall)
        return Scene(
            log,
            self.state,
            self.model.id,
            self.settings,
            budget,
            counter,
            system=system,
            model_prompt=self._prompt_still_to_come(system),
            toolset=toolset,
            recall_tool={"type": "function", "function": RECALL_TOOL_SPEC} if offers_recall else None,
        )

    def _fitted(self, body: Json) -> Json:
        scene, view = self.scene, self.view
        has_commands = len(scene.log) < len(self.rounds.earlier) + len(self.rounds.current)
        # The host's own history can have two user messages in a row; an API caller's is as they meant it.
        if view.layout != Layout() or has_commands or self.caller.has_page:
            body = {**body, "messages": scene.messages(view.layout)}
        self.rounds.remember(body["messages"])
        if scene.toolset.is_shortened or scene.recall_tool in scene.tools(view.layout):
            body = with_tools(body, scene.tools(view.layout))
        if scene.recall_tool:
            register_recall_tool(self.caller.metadata, self.store.key, lambda: self.scene)
        return with_reply_limit(body, scene.budget.reply_room(view.size))

    def _notices(self, body: Json) -> list[Notice]:
        """Those that this chat has yet to be shown."""
        if not self.caller.has_page:
            return []
        about_request = notices_for(self.scene, self.view, self.caller.attachments, reply_limit(body))
        about_valves = (Notice(problem.key, str(problem)) for problem in self.problems_for_user())
        notices = [*(about_request if self.settings.show_status else ()), *about_valves]
        return [notice for notice in notices if notice.key not in self.state.told]

    def _own_text(self, question: Message) -> str:
        """The question without the text that the host retrieved for it, which the next turn won't have."""
        before_retrieval, text = as_text(self.caller.metadata.get("base_user_prompt")), text_of(question)
        return before_retrieval if before_retrieval and text.endswith(before_retrieval) else text

    def _prompt_still_to_come(self, system: Sequence[Message]) -> str:
        """On a turn's first request, the host adds the model's system prompt after the filters have run."""
        whole = as_text(self.caller.metadata.get("base_system_prompt"))
        present = text_of(system[0]) if system else ""
        return "" if whole in present else whole.removesuffix(present)
