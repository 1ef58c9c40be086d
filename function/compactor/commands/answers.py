"""The replies to /context, /pin and /compact, as Markdown."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.notes import gaps_in
from ..core.notices import MORE_ROOM, compacted_turns, counted
from ..core.quoting import FRAME_NAMES
from ..core.record import CARRY_ON, PINS_SHARE, RECORD_LEAD
from ..core.scene import Scene
from ..core.state import Layout
from ..core.tokens import ESTIMATE
from ..core.view import View
from ..core.windows import Window
from .breakdown import checkpoints_so_far, size_by_turn, tokens_by_part
from .picture import context_picture

MAX_LISTED_COMPACTIONS = 6
SUMMARY_COLUMNS = 88  # the page doesn't wrap lines in a code block
OUR_OWN_LINE = re.compile(rf"</?(?:{'|'.join(FRAME_NAMES)})>|{re.escape(RECORD_LEAD)}|{re.escape(CARRY_ON)}")
BOTH_ARE_ON = (
    "Open WebUI's built-in compaction is on too. It takes a bare `/compact`, and cuts the chat before this filter "
    "sees it. An admin should switch off Context Compaction in Admin Panel > Settings > Interface."
)


@dataclass(frozen=True)
class Answer:
    text: str
    picture: str = ""


def context_answer(scene: Scene, view: View, window: Window, warnings: Sequence[str]) -> Answer:
    parts, budget = tokens_by_part(scene, view), scene.budget
    hint = " If that is wrong, an admin can set the `context_window` valve." if window.is_guess else ""
    trigger = f"{budget.window:,} - {budget.reply:,} reply - {budget.growth:,} growth - {budget.margin:,} margin"
    accuracy = "calibrated by the provider's own count" if scene.measured else "estimated, on the high side"
    lines = [
        f"- **In use:** {view.size:,} tokens, {accuracy}: "
        + ", ".join(f"{name.lower()} {tokens:,}" for name, tokens in parts.items() if tokens)
        + ".",
        f"- **Window:** {budget.window:,} tokens, from {window.source}.{hint}",
        f"- **Compacts at:** {budget.trigger:,} "
        + ("(the `compact_at` valve)." if scene.settings.compact_at else f"= {trigger}.")
        + (" The mode is manual: it summarises only on `/compact`." if scene.settings.mode == "manual" else ""),
        *_hidden_lines(scene, view),
    ]
    sections = [*warnings, "\n".join(lines), _compactions(scene, view), _pins(scene), _summary(scene, view)]
    return Answer("\n\n".join(filter(None, sections)), context_picture(parts, budget, size_by_turn(scene, view)))


def pin_answer(scene: Scene, text: str) -> Answer:
    if not text:
        return Answer("Nothing to pin. Write the text after the command: `/pin Always answer in French.`")
    if text in (pin for _, pin in scene.pins):
        return Answer("Pinned. It stays in every request, word for word. Delete the `/pin` message to unpin it.")
    room = int(scene.budget.ceiling * PINS_SHARE) - sum(ESTIMATE.text(pin) for _, pin in scene.pins)
    return Answer(
        f"Not pinned: this text takes about {ESTIMATE.text(text):,} tokens, and a {scene.budget.window:,}-token "
        f"window has room for about {max(0, room - 20):,} more in pins. Shorten it, or delete an earlier `/pin`."
    )


def compacted_answer(scene: Scene, view: View, before: int) -> Answer:
    return Answer(
        f"{compacted_turns(scene.log, view.layout)}: **{before:,} → {view.size:,} tokens**. "
        "Your messages are unchanged. `/context` shows the summary; deleting the `/compact` message undoes it."
    )


def nothing_to_compact_answer(scene: Scene) -> Answer:
    if len(scene.log.turn_starts) == 1:
        return Answer("Nothing to compact: this chat is empty.")
    return Answer("Nothing to compact: the turns before those that are kept whole are shorter than a summary.")


def failed_compaction_answer(model: str, cause: str, detail: str) -> Answer:
    text = f"Not compacted: the summariser {code_span(model)} failed, because {cause}. Nothing was changed."
    return Answer(f"{text}\n\n{code_block(detail[:500])}" if detail else text)


def code_block(text: str) -> str:
    """Chat text, fenced so that it can't become Markdown or HTML."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def code_span(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _hidden_lines(scene: Scene, view: View) -> list[str]:
    layout, toolset = view.layout, scene.toolset
    masked = sum(map(scene.is_maskable, scene.log.entries[layout.cut : layout.masked]))
    lines = [f"- **Masked:** {counted(masked, 'tool result')}."] if masked else []
    if layout.clips:
        lines.append(f"- **Cut to fit:** {counted(len(layout.clips), 'message')}. {MORE_ROOM}")
    if toolset.is_shortened:
        lines.append(f"- **Tools:** descriptions shortened, {len(toolset.withheld)} withheld. {MORE_ROOM}")
    return lines


def _compactions(scene: Scene, view: View) -> str:
    compactions = [checkpoint for checkpoint in checkpoints_so_far(scene, view) if checkpoint.after < checkpoint.before]
    if not compactions:
        return "**Compactions:** none yet."
    whole = scene.size(Layout())
    rows = [f"- turn {done.turn}: {done.before:,} → {done.after:,} tokens" for done in compactions]
    title = (
        f"**Compactions:** {len(compactions)}. Each request is {max(0, whole - view.size):,} tokens smaller for them."
    )
    return "\n".join([title, "", *rows[-MAX_LISTED_COMPACTIONS:]])


def _pins(scene: Scene) -> str:
    kept = [pin for _, pin in scene.pins]
    left_out = len({pin for _, pin in scene.log.pins}) - len(kept)
    title = "**Pins**" + (f" ({left_out} more left out, too large for this window)" if left_out else "")
    return "\n\n".join([title, *map(code_block, kept)]) if kept or left_out else ""


def _summary(scene: Scene, view: View) -> str:
    layout = view.layout
    if layout.cut <= layout.head:
        return ""
    is_partial = scene.settings.enable_llm_summary and gaps_in(scene.notes_in(layout), layout.cut)
    title = "**Summary**" + (" (a model has yet to write notes on some of these turns)" if is_partial else "")
    lines = [line for line in scene.record(layout).splitlines() if not OUR_OWN_LINE.fullmatch(line)]
    return f"{title}\n\n" + code_block("\n".join(textwrap.fill(line, SUMMARY_COLUMNS) for line in lines))
