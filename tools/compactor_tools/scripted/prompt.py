"""How the scripted provider reads a request: a chat template, SmolLM2's tokenizer, and strict history rules."""

import functools
import json
import re
from array import array
from collections.abc import Iterator
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

from ..api import Json

TOKENIZER = ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
IMAGE_TOKENS = 765
MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "images"}
MESSAGE_KEYS |= {"thinking", "reasoning_content", "reasoning_details"}
PASSAGES = re.compile(r'^Quoted from earlier in this chat.*\n"{5}\n((?s:.*?))\n"{5}$', re.MULTILINE)


@functools.cache
def _tokenizer() -> Any:
    cached = try_to_load_from_cache(*TOKENIZER)
    return Tokenizer.from_file(cached if isinstance(cached, str) else hf_hub_download(*TOKENIZER))


@functools.lru_cache(maxsize=20_000)
def tokens_of(text: str) -> "array[int]":
    return array("H", _tokenizer().encode(text.encode(errors="replace").decode()).ids)


def first_tokens(text: str, count: int) -> str:
    return str(_tokenizer().decode(tokens_of(text)[:count].tolist()))


def message_text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def passages_in(text: str) -> str:
    """What the filter's recall added, if anything."""
    return match[1] if (match := PASSAGES.search(text)) else ""


def image_count(message: Json) -> int:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return sum(part.get("type") == "image_url" for part in parts) + len(message.get("images") or [])


def message_tokens(message: Json) -> "array[int]":
    calls = [call["function"] for call in message.get("tool_calls") or []]
    arguments = [json.loads(raw) if isinstance(raw := call["arguments"], str) else raw for call in calls]
    shown = "".join(
        f"<tool_call>{call['name']}{json.dumps(given)}</tool_call>"
        for call, given in zip(calls, arguments, strict=True)
    )
    images = array("H", [0] * IMAGE_TOKENS * image_count(message))
    return (
        tokens_of(f"<|im_start|>{message['role']}\n")
        + images
        + tokens_of(f"{message_text(message)}{shown}<|im_end|>\n")
    )


def prompt_tokens(body: Json) -> "array[int]":
    tokens = array("H", tokens_of(f"<tools>{json.dumps(body['tools'])}</tools>") if body.get("tools") else [])
    for message in body["messages"]:
        tokens += message_tokens(message)
    return tokens + tokens_of("<|im_start|>assistant\n")


def history_faults(body: Json, *, alternating: bool = True) -> Iterator[str]:
    """The rules of every provider that we know of, all at once."""
    messages = body["messages"]
    history = messages[1:] if messages and messages[0]["role"] == "system" else messages
    if not history or history[0]["role"] != "user":
        yield "the first turn must be the user's"
    if body.get("tools") == []:
        yield "tools must not be empty"
    awaited: list[str] = []
    previous = ""
    for message in history:
        role, calls = message["role"], message.get("tool_calls") or []
        if role == "system":
            yield "only the first message may be a system message"
        if unknown := set(message) - MESSAGE_KEYS:
            yield f"unknown message keys: {sorted(unknown)}"
        if alternating and role == previous != "tool":
            yield "roles must alternate"
        if not (message_text(message).strip() or calls or image_count(message)):
            yield "a message is blank"
        if role == "tool" and message.get("tool_call_id") in awaited:
            awaited.remove(message["tool_call_id"])
        elif role == "tool" or awaited:
            yield "tool calls and results must be paired"
        if not all(_is_json_object(call["function"]["arguments"]) for call in calls):
            yield "arguments must be a JSON object"
        awaited += [call.get("id") for call in calls]
        previous = role
    if awaited:
        yield "a tool call has no result"


def _is_json_object(arguments: Any) -> bool:
    try:
        return isinstance(json.loads(arguments) if isinstance(arguments, str) else arguments, dict)
    except ValueError:
        return False
