"""The few lines that tell the user what happened to a request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .log import Log
from .messages import media_of, text_of
from .scene import Scene
from .state import Checkpoint, Layout
from .view import View

MORE_ROOM = "For more room, raise the model's context length (num_ctx on Ollama) or pick a larger model."


@dataclass(frozen=True)
class Notice:
    key: str
    """A notice is shown once in a chat for each key. Keys are stored, so they hold no chat text."""
    text: str


def notices_for(scene: Scene, view: View, attachments: Sequence[str], max_tokens: int | None) -> Iterator[Notice]:
    """The most important comes last, because the page shows only the last status unfolded."""
    toolset, window = scene.toolset, scene.budget.window
    if toolset.is_shortened:
        withheld = f" and {len(toolset.withheld)} unused tools withheld" if toolset.withheld else ""
        yield Notice(
            f"tools:{window}", f"Tool descriptions were shortened{withheld} to fit {window:,} tokens. {MORE_ROOM}"
        )
    if len({pin for _, pin in scene.log.pins}) > len(scene.pins):
        text = f"A pin is too large for this {window:,}-token window and was left out. See /context."
        yield Notice(f"pins:{window}:{len(scene.log.pins)}", text)
    if (checkpoint := view.checkpoint) and (change := _change(scene, view)):
        yield Notice(compaction_key(checkpoint), change)
    yield from _cuts(scene, view, attachments)
    if max_tokens and max_tokens > scene.budget.reply_room(view.size):
        text = f"max_tokens ({max_tokens:,}) leaves no room in a {window:,}-token window, so it was lowered."
        yield Notice(f"max_tokens:{max_tokens}", text)


def compaction_key(checkpoint: Checkpoint) -> str:
    return f"compacted:{checkpoint.model}:{checkpoint.anchor.address}"


def compacted_turns(log: Log, layout: Layout) -> str:
    return f"Compacted {counted(log.turns_before(layout.cut) - log.turns_before(layout.head), 'earlier turn')}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _change(scene: Scene, view: View) -> str:
    checkpoint = view.checkpoint
    earlier = scene.checkpoints if view.is_new else scene.checkpoints[:-1]
    if checkpoint is None or checkpoint.after >= checkpoint.before:
        return ""
    was, now = earlier[-1].layout if earlier else Layout(), view.layout
    figures = f"{checkpoint.before:,} → {checkpoint.after:,} tokens"
    if now.cut > was.cut:
        return f"{compacted_turns(scene.log, now)}: {figures}."
    if (now.masked, now.images, now.blobs) != (was.masked, was.images, was.blobs):
        return f"Masked older tool output, images or reasoning: {figures}."
    return ""


def _cuts(scene: Scene, view: View, attachments: Sequence[str]) -> Iterator[Notice]:
    log, layout, window = scene.log, view.layout, scene.budget.window
    if layout.system_chars is not None:
        yield Notice(
            f"system:{window}", f"The system prompt is too large for {window:,} tokens and was cut. {MORE_ROOM}"
        )
    for index in (index for index in layout.clips if index >= log.question):
        entry = log.entries[index]
        if attachments and entry.text != text_of(entry.message):
            key, what = "attachment", f"The text of {', '.join(attachments[:3])}"
        elif entry.role == "tool":
            key, what = f"cut:{log.question}", f"The output of {entry.tool}"
        else:
            key, what = f"cut:{log.question}", "This message"
        how = (
            "some images were left out"
            if layout.clips[index].images < len(media_of(entry.message))
            else "its middle was cut"
        )
        yield Notice(key, f"{what} is too large for {window:,} tokens, so {how}. {MORE_ROOM}")
