"""One pass of summary work: alone on its chat, within its time limit, and with a status that always ends."""

import asyncio
from dataclasses import replace

from ..core.scene import Scene
from ..summary.replies import SummaryError
from .caller import status_event
from .jobs import JOBS
from .locks import alone_on
from .logs import logger
from .summariser import Summariser
from .turn import Turn
from .webui import unsaved_emitter


async def run_pass(turn: Turn, scene: Scene, end: int, *, in_background: bool, refocus: bool = False) -> None:
    """Raises SummaryError. `refocus` sets aside the notes that were written for an earlier focus."""
    caller, limit = turn.caller, turn.settings.summarizer_timeout
    emit = await unsaved_emitter(caller.metadata) if caller.has_page and turn.settings.show_status else None
    last_word = None

    async def progress(done: int, total: int) -> None:
        nonlocal last_word
        if emit and (total > 1 or not in_background):
            last_word = "Summarising stopped. Finished parts are kept."
            await emit(status_event(f"Summarising earlier turns: {min(done + 1, total)} of {total}", done=False))

    try:
        try:
            async with asyncio.timeout(limit), alone_on(turn.store.key, caller.request.app.state.redis):
                scene = replace(scene, state=await turn.store.load())  # whoever held the lock may have done the work
                summariser = await Summariser.for_scene(turn, scene, in_background=in_background)
                notes = [note for note in scene.notes if not refocus or note.focus == scene.log.focuses[-1]]
                await summariser.cover(end, notes, progress)
        except TimeoutError:
            raise SummaryError(f"it took longer than summarizer_timeout ({limit:g} s)") from None
    except SummaryError as error:
        JOBS.note_outcome(turn.store.key, summariser_id(turn), failure=str(error))
        logger.warning("Context Compactor: %s failed: %s %s", summariser_id(turn), error, error.detail * caller.debug)
        last_word = last_word and f"Summarising failed, because {error}."
        raise
    else:
        JOBS.note_outcome(turn.store.key, summariser_id(turn), failure=None)
        last_word = last_word and "Earlier turns summarised."
    finally:
        if emit and last_word:
            await asyncio.shield(emit(status_event(last_word, done=True)))


def summariser_id(turn: Turn) -> str:
    return turn.settings.summarizer_model.id or turn.model.id
