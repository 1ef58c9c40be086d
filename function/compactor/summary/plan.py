"""Splits summary work into calls that fit the summariser's window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.log import Entry, Log
from ..core.messages import calls_of, media_of
from ..core.notes import Note
from ..core.quoting import shortened
from ..core.scene import Scene
from ..core.tokens import ESTIMATE

INSTRUCTION_TOKENS = 300
RETRY_ROOM = 3  # a reply that was cut off gets one more try, with this many times the allowance
MAX_AUTO_CHUNK = 24_000
MAX_OLLAMA_CHUNK = 8_000  # Ollama finishes reading a prompt even after we hang up to let a user through
TOOL_RESULT_TOKENS = 250  # the ends of a result say what it was; the rest is not worth a model's time
ARGUMENT_TOKENS = 80
SMALLEST_ALLOWANCE = 160


@dataclass(frozen=True)
class Chunk:
    span: range
    transcript: str


class SummarySizes(NamedTuple):
    note: int
    chunk: int


def summary_sizes(scene: Scene, summariser_window: int, guidance: str, *, is_ollama: bool) -> SummarySizes:
    """In tokens. Decoding is the cost, so a note is short: recall has what it leaves out."""
    budget = scene.budget
    allowance = budget.notes // 4 if scene.settings.summary_budget else SMALLEST_ALLOWANCE + budget.notes // 16
    allowance = min(max(SMALLEST_ALLOWANCE, allowance), summariser_window // 10)
    room = summariser_window * 9 // 10 - allowance * RETRY_ROOM - INSTRUCTION_TOKENS - ESTIMATE.text(guidance)
    wanted = MAX_OLLAMA_CHUNK if is_ollama else MAX_AUTO_CHUNK
    if scene.settings.summarizer_chunk:
        wanted = scene.settings.summarizer_chunk.of(summariser_window)
    return SummarySizes(allowance, max(SMALLEST_ALLOWANCE, min(wanted, int(room / max(1, scene.measured_scale)))))


def chunks_of(log: Log, span: range, tokens: int) -> Iterator[Chunk]:
    start, used = span.start, 0
    lines: list[str] = []
    for index in span:
        line = shortened(_transcript_line(log.entries[index]), tokens)
        size = ESTIMATE.text(line) + 2
        if lines and used + size > tokens:
            yield Chunk(range(start, index), "\n\n".join(lines))
            start, used, lines = index, 0, []
        lines.append(line)
        used += size
    yield Chunk(range(start, span.stop), "\n\n".join(lines))


def groups_to_merge(cover: Sequence[Note], budget: int, chunk: int) -> list[list[Note]]:
    """One level of the merge tree; nothing while the notes fit. The newest note is merged last."""
    if len(cover) < 2 or sum(ESTIMATE.text(note.text) + 2 for note in cover) <= budget:
        return []
    groups: list[list[Note]] = []
    used = 0
    for note in cover[:-1] if len(cover) > 2 else cover:
        size = ESTIMATE.text(note.text)
        if not groups or groups[-1][-1].end != note.start or (used + size > chunk and len(groups[-1]) > 1):
            groups.append([])
            used = 0
        groups[-1].append(note)
        used += size
    return [group for group in groups if len(group) > 1]


def _transcript_line(entry: Entry) -> str:
    text = entry.text
    if entry.role == "tool":
        return f"[{entry.tool} returned] {shortened(text, TOOL_RESULT_TOKENS)}"
    calls = [
        f"(called {name} {shortened(arguments, ARGUMENT_TOKENS)})" for _, name, arguments in calls_of(entry.message)
    ]
    images = ["(image)"] * len(media_of(entry.message))
    return " ".join(filter(None, [f"[{entry.role}]", text, *images, *calls]))
