"""What happens while the user reads: learn from the reply, then summarise, compact and warm for the next turn."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any

from ..core.gauge import new_gauge, reported_prompt_tokens
from ..core.messages import Message, as_text, text_of
from ..core.notes import covering, gaps_in
from ..core.reply_room import options_of
from ..core.scene import Scene
from ..core.state import Anchor, Checkpoint, State
from ..core.view import View, make_view
from ..core.windows import learn_limit
from ..summary.replies import SummaryError
from .calls import Line
from .jobs import JOBS, Job
from .models import note_ollama_allocation
from .passes import run_pass, summariser_id
from .turn import Turn, learned_limits
from .webui import Json, stored_error

TURNS_THAT_PREDICT_A_MESSAGE = 6


async def after_turn(turn: Turn) -> None:
    """Quick, and the chat's next turn waits for it; the slow part is started as a job."""
    caller = turn.caller
    error = (
        await stored_error(caller.chat_id, as_text(caller.metadata.get("message_id"))) if turn.store.is_saved else ""
    )
    if facts := await _facts_learned(turn, error):
        turn.state = turn.state.with_facts(turn.model.id, facts)
        await turn.store.change(lambda state: state.with_facts(turn.model.id, facts))
    if "allocated" in facts and turn.window.is_guess:
        turn.window = replace(turn.window, tokens=facts["allocated"])
    if not error and not caller.is_direct:
        job = Job(turn.store.key, turn.model.id, Anchor.of(turn.scene.log, turn.scene.log.question))
        JOBS.start(job, lambda: _prepare_next_turn(turn), debug=caller.debug)


def lacks_notes(turn: Turn, scene: Scene, view: View) -> bool:
    settings, cut = turn.settings, view.layout.cut
    is_wanted = settings.enable_llm_summary and settings.mode == "auto" and cut > view.layout.head
    is_paused = JOBS.is_paused(turn.store.key, summariser_id(turn))
    return is_wanted and not is_paused and bool(gaps_in(covering(scene.notes, scene.log, cut), cut))


async def _facts_learned(turn: Turn, error: str) -> dict[str, Any]:
    caller, scene, known = turn.caller, turn.scene, turn.state.facts(turn.model.id)
    facts: dict[str, Any] = {}
    usage = (turn.reply or {}).get("usage") or {}
    if error:
        accepted = known.gauge.tokens if known.gauge else 0
        used = turn.window.tokens
        if limit := learn_limit(
            error, found=turn.found_window.tokens, used=used, sent=turn.view.size, accepted=accepted
        ):
            facts["limit"] = limit
            if limit.is_stated:
                learned_limits.put((caller.user["id"], turn.model.id), limit)
    elif reported_prompt_tokens(usage) and (
        gauge := await asyncio.to_thread(new_gauge, scene, turn.view.layout, usage)
    ):
        facts["gauge"] = gauge
    if turn.model.is_ollama and not options_of(turn.first_body).get("num_ctx"):
        allocated = await note_ollama_allocation(caller.request, caller.user, turn.model)
        if allocated and allocated != known.allocated:
            facts["allocated"] = allocated
    return facts


async def _prepare_next_turn(turn: Turn) -> None:
    answer = _final_answer(turn.reply)
    if answer is None:  # stopped, or waiting for the caller's tools: what comes next is not a new question
        if lacks_notes(turn, turn.scene, turn.view):
            with contextlib.suppress(SummaryError):
                await run_pass(turn, replace(turn.scene, state=turn.state), turn.view.layout.cut, in_background=True)
        return

    scene = await asyncio.to_thread(turn.scene_after, [*turn.history(), answer])
    view = await asyncio.to_thread(_foreseen, scene)
    should_warm = turn.model.is_self_hosted if turn.settings.warm_cache is None else turn.settings.warm_cache
    if lacks_notes(turn, scene, view):
        try:
            await run_pass(turn, scene, view.layout.cut, in_background=True)
        except SummaryError:
            if not should_warm:  # else the failed calls may have pushed the chat out of the cache
                return
        scene = replace(scene, state=await turn.store.load())
        view = await asyncio.to_thread(_foreseen, scene)
    if view.is_new and view.checkpoint:
        await _commit(turn, view.checkpoint)
        if should_warm:
            messages = await asyncio.to_thread(scene.messages, view.layout)
            async with asyncio.timeout(turn.settings.summarizer_timeout):
                await Line(turn, turn.model).call(messages, 1, chat_tools=scene.tools(view.layout))


def _foreseen(scene: Scene) -> View:
    log = scene.log
    recent = [log.entries[start].tokens for start in log.turn_starts[-TURNS_THAT_PREDICT_A_MESSAGE:]]
    return make_view(scene, headroom=min(2 * max(recent), scene.budget.trigger // 5))


async def _commit(turn: Turn, checkpoint: Checkpoint) -> None:
    def latest(state: State) -> list[Checkpoint]:
        return [found for found in state.checkpoints if found.model == turn.model.id][-1:]

    # A newer turn that has compacted in the meantime knows better.
    await turn.store.change(lambda now: now.with_checkpoint(checkpoint) if latest(now) == latest(turn.state) else now)


def _final_answer(reply: Json | None) -> Message | None:
    """The text after the reply's last tool round; the rounds themselves are already in the log."""
    if reply is None or reply.get("finish_reason") == "tool_calls":
        return None
    texts: list[str] = []
    for item in reply.get("output") or [{"type": "message", "content": reply.get("content")}]:
        if item.get("type") == "message":
            texts.append(text_of(item))
        elif item.get("type") in ("function_call", "function_call_output"):
            texts = []
    return {"role": "assistant", "content": "\n".join(filter(None, texts))} if any(texts) else None
