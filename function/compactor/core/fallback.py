"""The simplest request that fits, for when our own code has failed. It shares as little with that code as it can."""

from typing import Any

from .messages import Message, is_from_user, is_system, mended, rewritten, text_of, user_says
from .quoting import shortened
from .reply_room import reply_limit, with_reply_limit
from .tokens import ESTIMATE
from .toolset import tool_tokens


def plain_fit(body: dict[str, Any], window: int, model_prompt: str) -> dict[str, Any]:
    """Keeps the system prompt and the newest whole turns; of one oversized turn, the ends of its question."""
    body = with_reply_limit(body, window // 2)
    room = window - (reply_limit(body) or window // 8) - window // 20 - ESTIMATE.text(model_prompt)
    system = [message for message in body["messages"] if is_system(message)]
    history = [message for message in body["messages"] if not is_system(message)]
    tools = tool_tokens(body.get("tools") or [])
    if tools + sum(map(ESTIMATE.message, body["messages"])) <= room:
        return body
    if tools > room // 2:
        body, tools = {key: value for key, value in body.items() if key not in ("tools", "tool_choice")}, 0
    room -= tools + sum(map(ESTIMATE.message, system))

    kept: list[Message] = []
    left = room
    for start in reversed(range(len(history))):
        left -= ESTIMATE.message(history[start])
        if left < 0:
            break
        if is_from_user(history[start]):
            kept = history[start:]
    if not kept:
        question = next(filter(is_from_user, reversed(history)), user_says("Go on."))
        kept = [rewritten(question, shortened(text_of(question), max(room - 20, 50)))]
    return {**body, "messages": mended([*system, *kept])}
