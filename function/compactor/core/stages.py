"""The gentle stages of a compaction. Each takes a layout and returns a smaller one, and none goes below a floor."""

from collections.abc import Sequence
from dataclasses import dataclass

from .messages import INLINE_IMAGE, media_of, reasoning_of, text_of
from .scene import Scene
from .state import Layout

MAX_AUTO_KEEP = 20_000  # about what a runtime can read again while the user is reading the reply
# Shares of the room between an empty chat and the trigger.
KEEP_SHARE = 0.3
ENOUGH_SHARE = 0.6
KEPT_TOOL_OUTPUT_SHARE = 0.2  # of the goal
SMALLEST_USEFUL_CUT = 150


@dataclass(frozen=True)
class Goal:
    size: int
    """A compaction may stop here, well below the trigger, so that the next one is far off."""
    keep: int
    """Recent text that stays whole."""
    earliest_cut: int = 0
    """Set by max_turns and max_messages."""
    latest_cut: int | None = None
    """Set by keep_recent."""

    def is_met(self, scene: Scene, layout: Layout) -> bool:
        return layout.cut >= self.earliest_cut and scene.size(layout) <= self.size


def auto_goal(scene: Scene, trigger: int) -> Goal:
    system = sum(map(scene.counter.message, scene.system))
    fixed = round((scene.overhead(Layout()) + system) * scene.measured_scale)
    room = max(0, trigger - fixed)
    return Goal(size=fixed + int(room * ENOUGH_SHARE), keep=min(int(room * KEEP_SHARE), MAX_AUTO_KEEP))


def mask_blobs(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """No model can see an image that was pasted as base64 text, so nothing is lost with it."""
    entries = enumerate(scene.log.entries[layout.cut :], start=layout.cut)
    ends = [index + 1 for index, entry in entries if INLINE_IMAGE.search(text_of(entry.message))]
    return layout.but(blobs=max([layout.blobs, *ends]))


def mask(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """Masks old tool output and images in one large step, so that the prompt cache breaks once."""
    log, limit = scene.log, scene.settings.tool_output_budget
    end = log.unread
    if limit is None and weight(scene, layout, range(log.last_exchange, len(log))) <= goal.keep:
        end = log.last_exchange
    allowance = limit.of(scene.budget.window) // 2 if limit else goal.size * KEPT_TOOL_OUTPUT_SHARE
    masked = layout.masked
    for index in reversed(range(max(layout.masked, layout.cut), len(log))):
        entry = log.entries[index]
        allowance -= entry.tokens if scene.is_maskable(entry) else scene.counter.text(reasoning_of(entry.message))
        if allowance < 0 and index < end and (scene.is_maskable(entry) or reasoning_of(entry.message)):
            masked = index + 1
            break
    return layout.but(masked=masked, images=max(layout.images, _image_boundary(scene, layout)))


def summarise(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """Cuts where finished notes end, if that is far enough."""
    furthest = _cut_for(scene, layout, goal)
    ends = [note.end for note in scene.notes if layout.cut < note.end <= furthest and scene.log.can_cut_at(note.end)]
    candidate = _with_cut(scene, layout, max(ends, default=layout.cut))
    return candidate if goal.is_met(scene, candidate) else layout


def slide(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """Keeps the newest turns behind the record. It needs no model: the notes follow when they are ready."""
    cut = _cut_for(scene, layout, goal)
    if weight(scene, layout, range(layout.cut, cut)) < SMALLEST_USEFUL_CUT and layout.cut >= goal.earliest_cut:
        return layout
    return _with_cut(scene, layout, cut)


def slide_rounds(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """Cuts inside a turn of so many tool rounds that even their stubs and arguments fill the window."""
    log = scene.log
    last = len(log) if goal.latest_cut is None else goal.latest_cut + 1
    rounds = [index for index in range(layout.cut + 1, last) if _follows_tool_round(scene, index)]
    if not rounds:
        return layout
    candidate = _with_cut(scene, layout, earliest_within(scene, layout, rounds, goal.keep))
    return candidate if scene.size(layout) - scene.size(candidate) > goal.keep else layout


GENTLE_STAGES = (mask_blobs, mask, summarise, slide, slide_rounds)


def weight(scene: Scene, layout: Layout, indexes: range) -> float:
    return sum(scene.piece(layout, index).size for index in indexes)


def earliest_within(scene: Scene, layout: Layout, cuts: Sequence[int], tokens: float) -> int:
    """The earliest of `cuts` that keeps no more than `tokens`; the last one if they all keep more."""
    chosen, end = cuts[-1], len(scene.log)
    for cut in reversed(cuts):
        tokens -= weight(scene, layout, range(cut, end))
        if tokens < 0:
            break
        chosen = end = cut
    return chosen


def _cut_for(scene: Scene, layout: Layout, goal: Goal) -> int:
    latest = scene.log.last_exchange if goal.latest_cut is None else goal.latest_cut
    starts = [start for start in scene.log.turn_starts if layout.cut < start <= latest]
    if not starts:
        return layout.cut
    return max(earliest_within(scene, layout, [layout.cut, *starts], goal.keep), min(goal.earliest_cut, starts[-1]))


def _with_cut(scene: Scene, layout: Layout, cut: int) -> Layout:
    if cut == layout.cut:
        return layout
    head = layout.head if layout.cut > layout.head else scene.head
    return scene.cut_at(layout.but(head=head), cut) if cut > head else layout


def _follows_tool_round(scene: Scene, index: int) -> bool:
    entries = scene.log.entries
    return entries[index].role == "assistant" and not entries[index - 1].opens_turn


def _image_boundary(scene: Scene, layout: Layout) -> int:
    log, room = scene.log, scene.settings.keep_images
    # Images in the question stay, and so does a tool's newest, which the model has yet to see.
    end = log.question if media_of(log.entries[log.question].message) else log.unread
    for index in reversed(range(layout.cut, end)):
        room -= len(media_of(log.entries[index].message))
        if room < 0:
            return index + 1
    return 0
