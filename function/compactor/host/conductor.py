"""Takes a request from the hook to the provider, and sees to what must happen when its turn ends."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.requests import Request

from ..core.fallback import plain_fit
from ..core.messages import as_text
from ..core.reply_room import options_of
from ..core.windows import OLLAMA_GUESS, as_tokens
from ..summary.replies import SummaryError
from .aftercare import after_turn, lacks_notes
from .caller import Caller
from .chat_commands import answer_command, command_text
from .jobs import JOBS
from .models import reported_window
from .passes import run_pass
from .store import store_for
from .turn import Turn
from .webui import Json

LEARNING_WAIT_SECONDS = 2

_learning: dict[str, asyncio.Task[None]] = {}


async def fit_request(caller: Caller, body: Json) -> Json:
    turn = turn_of(caller.request, caller.metadata)
    is_first_round = turn is None
    if turn is None:
        turn = await _begin_turn(caller, body)
    if text := command_text(body, caller.metadata):
        return await answer_command(turn, body, text)
    await turn.look(body)
    if is_first_round:
        # A paid summary is left to finish, unless the history that it reads has been edited.
        JOBS.cancel(turn.store.key, unless_reading=None if turn.model.is_self_hosted else turn.scene.log)
        _when_turn_ends(lambda: _start_aftercare(turn))
    if caller.is_direct and lacks_notes(turn, turn.scene, turn.view):
        with contextlib.suppress(SummaryError):
            await run_pass(turn, turn.scene, turn.view.layout.cut, in_background=False)
            turn.state = await turn.store.load()
            await turn.look(body)
    return await turn.send(body)


async def fit_plainly(caller: Caller, body: Json) -> Json:
    """For when `fit_request` has failed, so it leans on none of that path's work but the window."""
    if turn := turn_of(caller.request, caller.metadata):
        window = turn.window.tokens
    elif caller.listing.get("owned_by") == "ollama":
        window = as_tokens(options_of(body).get("num_ctx")) or OLLAMA_GUESS
    else:
        window = reported_window(caller.listing).tokens
    return await asyncio.to_thread(plain_fit, body, window, as_text(caller.metadata.get("base_system_prompt")))


def turn_of(request: Request, metadata: Json) -> Turn | None:
    return _turns(request).get(id(metadata))


def _turns(request: Request) -> dict[int, Turn]:
    """Turns live and die with their request. The module's name keeps an upgraded function from finding old ones."""
    turns: dict[int, Turn] = request.scope["state"].setdefault(__name__, {})
    return turns


async def _begin_turn(caller: Caller, body: Json) -> Turn:
    store = await store_for(caller, body["messages"])
    if learning := _learning.get(store.key):
        await asyncio.wait([learning], timeout=LEARNING_WAIT_SECONDS)
    turn = _turns(caller.request)[id(caller.metadata)] = await Turn.begin(caller, store, body)
    if slot := turn.model.shared_slot:
        _when_turn_ends(slot.end_turn)
        await slot.begin_turn()
    return turn


def _when_turn_ends(callback: Callable[[], None]) -> None:
    """The host runs a turn as one task. It ends after the host's own follow-up calls, and after errors and Stop too."""
    if task := asyncio.current_task():
        task.add_done_callback(lambda _: callback())


def _start_aftercare(turn: Turn) -> None:
    chat = turn.store.key
    _turns(turn.caller.request).pop(id(turn.caller.metadata), None)  # or the two would keep each other alive
    task = _learning[chat] = JOBS.spawn(after_turn(turn), debug=turn.caller.debug)
    task.add_done_callback(lambda _: _learning.get(chat) is task and _learning.pop(chat))
