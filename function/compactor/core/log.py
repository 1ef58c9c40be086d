"""The chat as a log: its messages without command turns, each with a hash of everything up to it."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from .messages import Message, as_text, calls_of, is_from_user, media_of, text_of, without_inline_images
from .tokens import TokenCounter

COMMAND = re.compile(r"\s{0,99}[/\uff0f] {0,9}(compact|context|pin)(?:[\s:]\s{0,99}|[.!]?$)", re.IGNORECASE)
ATTACHMENTS_END = "</attached_files>"
MAX_FOCUS_CHARS = 500
HASH_SLICE_CHARS = 1 << 20
RECALL_TOOL_NAME = "recall_chat"


@dataclass(frozen=True)
class Command:
    name: str
    argument: str = ""


@dataclass(frozen=True)
class CompactOrder:
    """A /compact on the branch."""

    at: int
    """How many entries came before it."""
    focus: str


@dataclass(frozen=True, slots=True)
class Entry:
    message: Message
    role: str
    text: str
    """As the chat holds it, less what the host retrieved for this turn and images pasted as base64."""
    tokens: int
    digest: bytes
    """Of this entry and all before it. Reasoning is left out, because it varies with the model."""
    opens_turn: bool
    tool: str
    """For a tool result, the tool's name."""
    pins: tuple[str, ...]
    """What was pinned just before this entry."""


@dataclass(frozen=True)
class Log:
    seed: bytes
    """From the server's secret, so that a stored hash can't be used to guess a deleted message."""
    entries: tuple[Entry, ...] = ()
    orders: tuple[CompactOrder, ...] = ()

    def __len__(self) -> int:
        return len(self.entries)

    def digest(self, end: int) -> bytes:
        return self.entries[end - 1].digest if end else self.seed

    @cached_property
    def turn_starts(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.opens_turn or index == 0] or [0]

    @property
    def question(self) -> int:
        return self.turn_starts[-1]

    @property
    def last_exchange(self) -> int:
        return self.turn_starts[-2:][0]

    @cached_property
    def unread(self) -> int:
        """Where the newest tool round starts, whose results the model has yet to read; else the end."""
        rounds = [index for index in range(self.question, len(self)) if self.entries[index].role == "assistant"]
        return rounds[-1] if rounds else len(self)

    @cached_property
    def pins(self) -> list[tuple[int, str]]:
        return [(index, pin) for index, entry in enumerate(self.entries) for pin in entry.pins]

    @property
    def focuses(self) -> list[str]:
        """Every focus that a note may have been written with, the one in force last."""
        return ["", *(order.focus for order in self.orders if order.focus)]

    def turns_before(self, end: int) -> int:
        return sum(start < end for start in self.turn_starts)

    def can_cut_at(self, index: int) -> bool:
        """Anywhere but between a tool call and its results."""
        if index in (0, len(self)):
            return True
        return self.entries[index].opens_turn or self.entries[index].role == "assistant"

    def extended(
        self, messages: Iterable[Message], counter: TokenCounter, *, typed: tuple[int, str] | None = None
    ) -> "Log":
        """`typed` is the position and own text of a question that the host has wrapped in retrieved text."""
        entries, orders = list(self.entries), list(self.orders)
        pins: list[str] = []
        tools: dict[str, str] = {}
        in_command_turn = False
        for position, message in enumerate(messages):
            text = typed[1] if typed and position == typed[0] else text_of(message)
            if opens_turn := is_from_user(message):
                command = parse_command(text)
                in_command_turn = command is not None
                if command and command.name == "pin" and command.argument:
                    pins.append(command.argument)
                elif command and command.name == "compact" and len(command.argument) <= MAX_FOCUS_CHARS:
                    orders.append(CompactOrder(len(entries), command.argument))
            if in_command_turn:
                continue
            calls = calls_of(message)
            tools |= {call_id: name for call_id, name, _ in calls}
            role = as_text(message.get("role"))
            tool = tools.get(as_text(message.get("tool_call_id")), "tool") if role == "tool" else ""
            # What our own tool quoted may since have been deleted, so it is no part of the history.
            text = "" if tool == RECALL_TOOL_NAME else without_inline_images(text)
            content = [role, text, *pins, *_image_sources(message), *(field for call in calls for field in call[1:])]
            digest = _chained(entries[-1].digest if entries else self.seed, content)
            entries.append(Entry(message, role, text, counter.message(message), digest, opens_turn, tool, tuple(pins)))
            pins = []
        return replace(self, entries=tuple(entries), orders=tuple(orders))


def empty_log(secret: str) -> Log:
    return Log(_chained(b"", [secret]))


def parse_command(text: str) -> Command | None:
    if text.startswith("<attached_files>"):
        text = text.partition(ATTACHMENTS_END)[2]
    if not (match := COMMAND.match(text)):
        return None
    name, argument = match[1].casefold(), text[match.end() :].strip()
    return Command(name, "" if name == "compact" and argument.casefold() == "now" else argument)


def _image_sources(message: Message) -> list[str]:
    sources = [part.get("image_url", part) for part in media_of(message)]
    return [as_text(source.get("url", source) if isinstance(source, dict) else source) for source in sources]


def _chained(previous: bytes, fields: list[str]) -> bytes:
    digest = hashlib.sha256(previous)
    for field in fields:
        digest.update(b"%d:" % len(field))
        for start in range(0, len(field), HASH_SLICE_CHARS):
            digest.update(field[start : start + HASH_SLICE_CHARS].encode(errors="surrogatepass"))
    return digest.digest()
