"""Carries out /compact, /context and /pin, and delivers the answer as an ordinary reply."""

import asyncio
from dataclasses import replace
from uuid import uuid4

from ..commands.answers import (
    BOTH_ARE_ON,
    Answer,
    code_span,
    compacted_answer,
    context_answer,
    failed_compaction_answer,
    nothing_to_compact_answer,
    pin_answer,
)
from ..core.log import MAX_FOCUS_CHARS, Command, parse_command
from ..core.messages import as_text, is_from_user, text_of, user_says
from ..core.notices import compaction_key
from ..core.rounds import split_at_question
from ..core.scene import Scene
from ..core.view import make_view, ordered_cut
from ..summary.replies import SummaryError
from .caller import Caller, typed_text
from .jobs import JOBS
from .passes import run_pass, summariser_id
from .turn import Turn
from .webui import Json, add_missing_prompt, is_built_in_compaction_on, route_to_own_pipe, store_reply

# The page keeps a bare /compact for itself, and completes a prompt for ever if its content equals its command.
MENU_ENTRIES = (
    {"command": "compact", "name": "Compact this chat", "content": "/compact now"},
    {"command": "context", "name": "Show the context window", "content": "/context show"},
    {"command": "pin", "name": "Pin a text", "content": "/pin {{text}}"},
)


async def register_commands(function_id: str) -> None:
    for entry in MENU_ENTRIES:
        await add_missing_prompt(function_id, **entry)


def command_text(body: Json, metadata: Json) -> str | None:
    """The newest user message, if it is a command."""
    question = next(filter(is_from_user, reversed(body.get("messages") or [])), None)
    if question is None:
        return None
    text, typed = text_of(question), typed_text(metadata)
    if parse_command(text):
        return text
    return typed if parse_command(typed) and typed in text else None


def without_side_work(body: Json, metadata: Json) -> Json:
    """A command is no query: the host must not search files or the web for it, or ask a model to pick tools."""
    is_legacy = (metadata.get("params") or {}).get("function_calling") == "legacy"
    unwanted = ("files", "features", "tool_ids") if is_legacy else ("files",)
    return {key: value for key, value in body.items() if key not in unwanted}


async def answer_command(turn: Turn, body: Json, text: str) -> Json:
    earlier, _ = split_at_question(body["messages"])
    scene = await asyncio.to_thread(turn.scene_after, [*earlier, user_says(text)])
    match parse_command(text):
        case Command("compact", focus):
            answer = await _compact(turn, scene, focus)
        case Command("pin", pin):
            answer = await asyncio.to_thread(pin_answer, scene, pin)
        case _:
            answer = await _context(turn, scene)
    return await _deliver(turn.caller, body, answer)


async def _context(turn: Turn, scene: Scene) -> Answer:
    warnings = [f"⚠️ {code_span(str(problem))}" for problem in turn.problems_for_user()]
    if failure := JOBS.last_failure(turn.store.key, summariser_id(turn)):
        warnings.append(f"⚠️ The last summary by {code_span(summariser_id(turn))} failed, because {failure}.")
    if await is_built_in_compaction_on():
        warnings.append(f"⚠️ {BOTH_ARE_ON}")
    return await asyncio.to_thread(lambda: context_answer(scene, make_view(scene), turn.window, warnings))


async def _compact(turn: Turn, scene: Scene, focus: str) -> Answer:
    if len(focus) > MAX_FOCUS_CHARS:
        return Answer(f"Not compacted: a focus can be up to {MAX_FOCUS_CHARS} characters long.")
    cut = await asyncio.to_thread(ordered_cut, scene, scene.log.orders[-1])
    if not cut:
        return nothing_to_compact_answer(scene)
    if turn.settings.enable_llm_summary:
        JOBS.cancel(turn.store.key)
        try:
            await run_pass(turn, scene, cut, in_background=False, refocus=True)
        except SummaryError as error:
            return failed_compaction_answer(summariser_id(turn), str(error), error.detail)
    scene = replace(scene, state=await turn.store.load())
    view = await asyncio.to_thread(make_view, scene)
    if (checkpoint := view.checkpoint) is None:
        return failed_compaction_answer(summariser_id(turn), "its notes could not be saved", "")
    if view.is_new:
        await turn.store.change(lambda state: state.with_checkpoint(checkpoint).with_told([compaction_key(checkpoint)]))
    return compacted_answer(scene, view, checkpoint.before)


async def _deliver(caller: Caller, body: Json, answer: Answer) -> Json:
    if not caller.has_page or caller.emit is None:
        route_to_own_pipe(caller.request, caller.function_id, caller.listing)
        return {**body, "model": caller.function_id, "messages": [{"role": "assistant", "content": answer.text}]}
    content = [{"type": "output_text", "text": answer.text}]
    message = {"type": "message", "id": f"msg_{uuid4().hex}", "role": "assistant", "status": "completed"}
    reply = {"content": answer.text, "output": [{**message, "content": content}], "done": True}
    if answer.picture:
        await caller.emit({"type": "embeds", "data": {"embeds": [answer.picture], "replace": True}})
    await store_reply(caller.chat_id, as_text(caller.metadata.get("message_id")), reply)
    await caller.emit({"type": "chat:completion", "data": reply})
    # The host's one way to end a turn with neither a model call nor an error.
    raise asyncio.CancelledError
