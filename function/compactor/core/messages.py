"""Reads and rewrites chat messages in all their shapes. No message is ever changed in place."""

import json
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

Message = dict[str, Any]
Part = dict[str, Any]

REASONING_KEYS = ("thinking", "reasoning", "reasoning_content", "reasoning_details")
TEXT_PARTS = ("text", "input_text", "output_text")
TOOL_IMAGES_LEAD = "Here are the images from the tool results above."
INLINE_IMAGE = re.compile(r"data:image/[\w.+-]{1,20};base64,[A-Za-z0-9+/=]{2000,}")


def user_says(text: str) -> Message:
    return {"role": "user", "content": text}


def is_system(message: Message) -> bool:
    return message.get("role") in ("system", "developer")


def is_from_user(message: Message) -> bool:
    """False for the user-role message in which the host hands over a tool's images."""
    if message.get("role") != "user":
        return False
    return not (isinstance(message.get("content"), list) and text_of(message).startswith(TOOL_IMAGES_LEAD))


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def parts_of(message: Message) -> list[Part]:
    content = message.get("content")
    items = content if isinstance(content, list) else [as_text(content)]
    return [item if isinstance(item, dict) else _text_part(as_text(item)) for item in items]


def text_of(message: Message) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    return "\n".join(as_text(part.get("text")) for part in parts_of(message) if _is_text(part))


def media_of(message: Message) -> list[Part]:
    """Images, and whatever else is not text: audio and files are priced and masked the same way."""
    if isinstance(message.get("content"), str):
        return []
    return [part for part in parts_of(message) if not _is_text(part)]


def calls_of(message: Message) -> list[tuple[str, str, str]]:
    """The id, name and arguments of each tool call."""
    calls = message.get("tool_calls")
    found = []
    for call in calls if isinstance(calls, list) else []:
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            found.append((as_text(call.get("id")), as_text(function.get("name")), as_text(function.get("arguments"))))
    return found


def reasoning_of(message: Message) -> str:
    return "".join(as_text(message[key]) for key in REASONING_KEYS if key in message)


def is_signed(message: Message) -> bool:
    """Claude's signed thinking is bound to all that precedes it, and is refused after any edit."""
    details = message.get("reasoning_details")
    return isinstance(details, list) and any(
        isinstance(detail, dict) and str(detail.get("format", "anthropic")).startswith("anthropic")
        for detail in details
    )


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def without_inline_images(text: str) -> str:
    return INLINE_IMAGE.sub("[image data left out]", text) if "data:image/" in text else text


def rewritten(message: Message, text: str, media: Iterable[Part] = ()) -> Message:
    parts = list(media)
    return {**message, "content": [_text_part(text), *parts] if parts else text}


def mended(messages: Iterable[Message]) -> list[Message]:
    """What strict chat templates accept: no blank message, and no two in a row from one speaker."""
    result: list[Message] = []
    for _, run in groupby(filter(_says_something, messages), key=_speaker):
        result += _joined(list(run))
    return result


def _says_something(message: Message) -> bool:
    return message.get("role") != "assistant" or bool(message.get("tool_calls")) or not _is_blank(message)


def _speaker(message: Message) -> str:
    return as_text(message.get("role"))


def _joined(run: list[Message]) -> list[Message]:
    if run[0].get("role") == "tool":
        return [rewritten(result, "(no output)") if _is_blank(result) else result for result in run]
    if len(run) == 1 or is_system(run[0]) or any(message.get("tool_calls") for message in run[:-1]):
        return run
    text = "\n\n".join(filter(None, map(text_of, run)))
    return [rewritten(run[-1], text, [part for message in run for part in media_of(message)])]


def _is_blank(message: Message) -> bool:
    text = text_of(message)
    return (not text or text.isspace()) and not media_of(message)


def _is_text(part: Part) -> bool:
    return part.get("type") in TEXT_PARTS


def _text_part(text: str) -> Part:
    return {"type": "text", "text": text}
