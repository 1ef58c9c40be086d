"""A scripted model: a hard window, a block prefix cache, and a record of every call."""

import hashlib
import json
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from uuid import uuid4

from ..api import Json
from .prompt import first_tokens, history_faults, message_text, message_tokens, prompt_tokens, tokens_of

BLOCK_TOKENS = 16
LONGEST_SUMMARY = 1_000
FILLER = "The earlier turns were discussed, and their questions were answered in order. "
OVERFLOW = "This model's maximum context length is {limit} tokens. However, your messages resulted in {size} tokens."


@dataclass
class Say:
    """What the model answers."""

    text: str = ""
    calls: list[tuple[str, Json]] = field(default_factory=list)
    finish_reason: str = "stop"
    extra: Json = field(default_factory=dict)
    """More fields for the message, such as `reasoning_content`."""
    usage: Json | None = None
    """In place of the true usage."""
    error: tuple[int, Json] | None = None
    """An HTTP status and body, in place of an answer."""

    def message(self) -> Json:
        calls = [
            {
                "id": f"call_{uuid4().hex[:8]}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given)},
            }
            for name, given in self.calls
        ]
        return {"role": "assistant", "content": self.text, **({"tool_calls": calls} if calls else {}), **self.extra}


@dataclass
class Call:
    body: Json
    kind: str
    """`chat` (streamed, as the page's turns are), `task` (the host's titles and follow-ups), `warm` or `summary`."""
    prompt: int = 0
    cached: int = 0
    output: int = 0
    refusal: str = ""

    @property
    def text(self) -> str:
        return "\n".join(map(message_text, self.body["messages"]))


def stand_in_summary(call: Call) -> Say:
    """Fills the allowance that it is given, up to 1,000 tokens, and keeps no fact."""
    allowance = call.body.get("max_tokens") or call.body.get("options", {}).get("num_predict") or LONGEST_SUMMARY
    # Like real summaries, no two start alike, so that none is found in the prompt cache.
    text = f"GOAL: Notes on {call.prompt} tokens by a scripted stand-in, not by a model.\nDONE: {FILLER * 80}"
    return Say(first_tokens(text, min(allowance, LONGEST_SUMMARY)))


@dataclass
class ScriptedModel:
    id: str
    window: int
    listing: Json | None = None
    """Its fields in /v1/models. By default, a hosted model's that states its window."""
    is_ollama: bool = False
    has_one_slot: bool = False
    is_strict: bool = True
    """Whether roles must alternate, as some chat templates demand."""
    overflow: str = OVERFLOW
    script: deque[Say] = field(default_factory=deque)
    """The next chat replies. When they run out, `chat` answers."""
    chat: Callable[[Call], Say] = lambda call: Say("Noted.")
    summarise: Callable[[Call], Say] = stand_in_summary
    calls: list[Call] = field(default_factory=list)
    loaded_window: int | None = None
    _blocks: set[bytes] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def of_kind(self, kind: str) -> list[Call]:
        return [call for call in self.calls if call.kind == kind]

    def answer(self, body: Json) -> tuple[Call, Say]:
        call = Call(body, _kind_of(body))
        options = body.get("options") or {}
        window = self.loaded_window = options.get("num_ctx") or self.window
        call.refusal = next(history_faults(body, alternating=self.is_strict), "")
        tokens = array("H") if call.refusal else prompt_tokens(body)
        call.prompt = len(tokens)
        if (size := call.prompt + (body.get("max_tokens") or 0)) > window:
            call.refusal = self.overflow.format(limit=window, size=size)
        if call.refusal:
            self.calls.append(call)
            return call, Say(error=(400, {"error": {"message": call.refusal}}))
        with self._lock:
            call.cached = BLOCK_TOKENS * sum(block in self._blocks for block in _blocks_of(tokens))
            self.calls.append(call)
        say = self._say(call)
        reply = message_tokens(say.message())[len(tokens_of("<|im_start|>assistant\n")) :]
        call.output = 0 if say.error else 1 if call.kind == "warm" else len(reply)
        with self._lock:
            if self.has_one_slot:
                self._blocks.clear()
            self._blocks.update(_blocks_of(tokens + reply))
        return call, say

    def _say(self, call: Call) -> Say:
        if call.kind == "chat":
            return self.script.popleft() if self.script else self.chat(call)
        if call.kind == "task":
            questions = ["What should I do next?", "Can you give an example?", "What could go wrong?"]
            wanted = {"title": "Scripted chat", "tags": ["General"], "queries": ["web shop"], "follow_ups": questions}
            return Say(json.dumps({key: value for key, value in wanted.items() if f'"{key}"' in call.text}))
        return Say("OK", finish_reason="length") if call.kind == "warm" else self.summarise(call)


def _kind_of(body: Json) -> str:
    if body.get("stream"):
        return "chat"
    if 1 in (body.get("max_tokens"), (body.get("options") or {}).get("num_predict")):
        return "warm"
    text = message_text(body["messages"][-1]) if body["messages"] else ""
    return "task" if text.startswith("### Task:") and "<chat_history>" in text else "summary"


def _blocks_of(tokens: "array[int]") -> Iterator[bytes]:
    digest = hashlib.blake2b(digest_size=12)
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        digest.update(tokens[end - BLOCK_TOKENS : end])
        yield digest.digest()
