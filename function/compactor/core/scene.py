"""Everything that one request is made from, and what that request looks like under a given layout."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..settings.resolve import Settings, matches_any
from .budget import Budget
from .log import RECALL_TOOL_NAME, Entry, Log
from .messages import (
    Message,
    is_signed,
    media_of,
    mended,
    rewritten,
    text_of,
    user_says,
    without_inline_images,
    without_reasoning,
)
from .notes import Note, covering, open_notes
from .quoting import head_and_tail
from .record import pins_text, pins_that_fit, record_text
from .state import Checkpoint, Clip, Layout, State
from .tokens import TokenCounter
from .toolset import Tool, Toolset, tool_tokens

TEMPLATE_TOKENS = 40  # a default system prompt, and the start of the reply
SMALLEST_MASKED_TOKENS = 120  # below this, a stub saves too little


class Piece(NamedTuple):
    """One message of a request."""

    message: Message
    kind: str
    """A role, or what we added: `record`, `pins` or `recall`."""
    tokens: int
    """Our own count."""
    scale: float
    """What the gauge makes of that count."""
    entry: int | None = None

    @property
    def size(self) -> float:
        return self.tokens * self.scale


@dataclass(frozen=True)
class Scene:
    log: Log
    state: State
    model: str
    settings: Settings
    budget: Budget
    counter: TokenCounter
    system: tuple[Message, ...] = ()
    model_prompt: str = ""
    """The model's own system prompt, when the host will add it after us."""
    toolset: Toolset = field(default_factory=Toolset)
    recall_tool: Tool | None = None
    """Offered once something has left the prompt, which is when the prefix changes anyway."""
    recalled: str = ""
    _records: dict[Any, str] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def checkpoints(self) -> list[Checkpoint]:
        """This model's compactions of this branch, oldest first. Another window starts afresh."""
        mine = (self.model, self.budget.window)
        return [
            found for found in self.state.checkpoints if (found.model, found.window) == mine and found.holds(self.log)
        ]

    @property
    def standing(self) -> Layout:
        return self.checkpoints[-1].layout if self.checkpoints else Layout()

    @cached_property
    def notes(self) -> list[Note]:
        return open_notes(self.state, self.log)

    @cached_property
    def pins(self) -> list[tuple[int, str]]:
        return pins_that_fit(self.log, self.budget.ceiling)

    @property
    def head(self) -> int:
        """Where the keep_first turns end."""
        starts = self.log.turn_starts
        return starts[min(self.settings.keep_first, len(starts) - 1)]

    def size(self, layout: Layout, *, end: int | None = None) -> int:
        """The tokens that the provider should count for the whole request."""
        messages = sum(piece.size for piece in self.pieces(layout, end=end))
        return round(self.overhead(layout) * self.measured_scale + messages)

    def overhead(self, layout: Layout) -> int:
        """Our count of all that is not in the messages."""
        return TEMPLATE_TOKENS + self.counter.text(self.model_prompt) + tool_tokens(self.tools(layout), self.counter)

    def messages(self, layout: Layout, *, end: int | None = None) -> list[Message]:
        return mended(piece.message for piece in self.pieces(layout, end=end))

    def tools(self, layout: Layout) -> list[Tool]:
        if self.recall_tool and layout.anything_hidden and not layout.is_bare:
            return [*self.toolset.tools, self.recall_tool]
        return list(self.toolset.tools)

    def pieces(self, layout: Layout, *, end: int | None = None) -> Iterator[Piece]:
        """The request in order, up to entry `end`. What we add joins the user message after it when mended."""
        for message in self._system(layout):
            yield Piece(message, "system", self.counter.message(message), self.measured_scale)
        yield from self._entries(layout, range(layout.head))
        if layout.cut > layout.head:
            yield from self._added("record", self.record(layout))
        opener = self.log.turn_starts[bisect_right(self.log.turn_starts, layout.cut) - 1]
        if layout.head <= opener < layout.cut:  # a cut inside a turn keeps that turn's question
            yield from self._entries(layout, [opener])
        yield from self._entries(layout, range(layout.cut, len(self.log) if end is None else end))

    def piece(self, layout: Layout, index: int) -> Piece:
        entry = self.log.entries[index]
        message = self._shown(layout, index, entry)
        tokens = entry.tokens if message is entry.message else self.counter.message(message)
        return Piece(message, entry.role, tokens, self._scale(index), index)

    def cut_at(self, layout: Layout, cut: int) -> Layout:
        """The same layout with another cut, and the notes that there are for it."""
        notes = tuple(note.address(self.log) for note in covering(self.notes, self.log, cut))
        return layout.but(cut=cut, head=min(layout.head, cut), notes=notes)

    def notes_in(self, layout: Layout) -> list[Note]:
        return covering((note for note in self.notes if note.address(self.log) in layout.notes), self.log, layout.cut)

    def record(self, layout: Layout) -> str:
        span = range(layout.head, layout.cut)
        pins = [pin for index, pin in self.pins if index in span]
        if layout.is_bare:
            return pins_text(pins)
        if (key := (span, layout.notes)) not in self._records:
            self._records[key] = record_text(
                self.log,
                span,
                self.notes_in(layout),
                pins=pins,
                ceiling=self.budget.ceiling,
                notes_budget=self.budget.notes,
                files=self.settings.file_references,
            )
        return self._records[key]

    def is_maskable(self, entry: Entry) -> bool:
        return (
            entry.role == "tool"
            and entry.tokens >= SMALLEST_MASKED_TOKENS
            and not any(matches_any([entry.tool], pattern) for pattern in self.settings.protected_tools)
        )

    @cached_property
    def measured(self) -> range:
        """The entries that the provider has counted for us."""
        gauge = self.state.facts(self.model).gauge
        if gauge is None or gauge.counter != self.counter.name:
            return range(0)
        return range(gauge.start, max((end.at for end in gauge.ends if end.holds(self.log)), default=0))

    @cached_property
    def measured_scale(self) -> float:
        gauge = self.state.facts(self.model).gauge
        if gauge is None:
            return 1
        return gauge.ratio if self.measured else max(1, gauge.ratio)

    def _scale(self, index: int | None) -> float:
        """New text may be of another kind than measured text, so it never gets a discount."""
        return self.measured_scale if index is not None and index in self.measured else max(1, self.measured_scale)

    def _system(self, layout: Layout) -> Sequence[Message]:
        if layout.system_chars is None or not self.system:
            return self.system
        text = "\n".join(map(text_of, self.system))
        return [rewritten(self.system[0], head_and_tail(text, layout.system_chars))]

    def _entries(self, layout: Layout, indexes: Sequence[int]) -> Iterator[Piece]:
        for index in indexes:
            if self.log.entries[index].pins and not layout.head <= index < layout.cut:
                yield from self._added("pins", pins_text([pin for at, pin in self.pins if at == index]))
            if index == self.log.question and not layout.is_bare:
                yield from self._added("recall", self.recalled)
            yield self.piece(layout, index)

    def _added(self, kind: str, text: str) -> Iterator[Piece]:
        if text:
            yield Piece(user_says(text), kind, self.counter.message(user_says(text)), self._scale(None))

    def _shown(self, layout: Layout, index: int, entry: Entry) -> Message:
        message = entry.message
        if entry.role == "assistant":
            # Some providers want the reasoning of a tool call back, so only an edit before it removes that.
            is_masked = index < layout.masked and not message.get("tool_calls")
            follows_edit = index < layout.unsigned or (index < self.log.question and layout.anything_hidden)
            if is_masked or index in layout.clips or (follows_edit and is_signed(message)):
                message = without_reasoning(message)
        if entry.tool == RECALL_TOOL_NAME and index < max(self.log.question, min(layout.masked, self.log.unread)):
            return rewritten(message, "[Recalled text is shown only once. Call the tool again if you need it.]")
        if index < layout.masked and self.is_maskable(entry):
            what = f"Output of {entry.tool} masked ({len(entry.text):,} characters)"
            return rewritten(message, f"[{what}. {self._way_back(index) or 'Call the tool again if you need it.'}]")
        if index < layout.blobs and (text := without_inline_images(text_of(message))) != text_of(message):
            message = rewritten(message, text, media_of(message))
        clip = layout.clips.get(index)
        if index < layout.images and media_of(message):
            clip = Clip(chars=clip.chars if clip else len(text_of(message)), images=0)
        return self._clipped(message, clip, index) if clip else message

    def _clipped(self, message: Message, clip: Clip, index: int) -> Message:
        text, media = text_of(message), media_of(message)
        marker = f"\n[… {len(text) - clip.chars:,} characters cut to fit. {self._way_back(index)}".rstrip() + "]\n"
        text = head_and_tail(text, clip.chars, marker)
        if (dropped := len(media) - clip.images) > 0:
            text += f"\n[{dropped} image(s) left out to fit.]"
        return rewritten(message, text, media[max(0, dropped) :])

    def _way_back(self, index: int) -> str:
        return f"To read it: {RECALL_TOOL_NAME}(ref={index + 1})" if self.recall_tool else ""
