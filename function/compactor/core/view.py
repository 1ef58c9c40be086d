"""Decides what a request shows: the last checkpoint's layout, until something triggers the next compaction."""

from dataclasses import dataclass, replace

from .log import CompactOrder
from .messages import is_signed
from .notes import covering, gaps_in
from .scene import Scene
from .squeeze import HARD_STAGES
from .stages import GENTLE_STAGES, Goal, auto_goal, earliest_within, mask, weight
from .state import Anchor, Checkpoint, Layout, order_address

SMALLEST_ORDERED_CUT = 300  # below this, a summary would be as long as the turns that it replaces
AUTO_MIN_GAIN = 0.1


@dataclass(frozen=True)
class View:
    layout: Layout
    size: int
    checkpoint: Checkpoint | None
    """What holds this layout still."""
    is_new: bool = False
    """Whether that checkpoint has yet to be stored."""


def make_view(scene: Scene, *, headroom: int = 0) -> View:
    """`headroom` brings the trigger forward, to see what a coming message of that size would set off."""
    last = scene.checkpoints[-1] if scene.checkpoints else None
    standing = scene.standing
    before = scene.size(standing)
    layout, order = _obeying_order(scene, standing, last.order if last else "")
    layout = _with_late_notes(scene, layout)
    layout = _compacted(scene, layout, last, headroom)
    if layout == standing and order == (last.order if last else ""):
        return View(standing, before, last)

    log = scene.log
    if any(is_signed(entry.message) for entry in log.entries[log.question :]):
        layout = layout.but(unsigned=len(log))
    shown = {piece.entry for piece in scene.pieces(layout)}
    layout = layout.but(clips={index: clip for index, clip in layout.clips.items() if index in shown})
    after = scene.size(layout)
    checkpoint = Checkpoint(
        model=scene.model,
        window=scene.budget.window,
        layout=layout,
        anchor=Anchor.of(log, layout.reach),
        order=order,
        turn=len(log.turn_starts),
        before=before,
        after=after,
    )
    return View(layout, after, checkpoint, is_new=True)


def ordered_cut(scene: Scene, order: CompactOrder) -> int:
    """Where a /compact cuts: before the last exchange, or keep_recent if that is set. 0 if there is too little."""
    log, whole = scene.log, Layout()
    starts = [start for start in log.turn_starts if start < order.at] or [0]
    cut = starts[-1]
    if keep := scene.settings.keep_recent:
        since_order = weight(scene, whole, range(order.at, len(log)))
        cut = earliest_within(scene, whole, starts, keep.of(scene.budget.window) + since_order)
    return cut if sum(entry.tokens for entry in log.entries[scene.head : cut]) >= SMALLEST_ORDERED_CUT else 0


def _obeying_order(scene: Scene, layout: Layout, honoured: str) -> tuple[Layout, str]:
    """A /compact takes effect only with its notes, so one that failed or was stopped costs no context."""
    log = scene.log
    if not log.orders or (address := order_address(log, log.orders[-1])) == honoured:
        return layout, honoured
    cut = ordered_cut(scene, log.orders[-1])
    if not cut or cut < layout.cut:
        return layout, honoured
    focused = [note for note in scene.notes if note.focus == log.focuses[-1]]
    if scene.settings.enable_llm_summary and gaps_in(covering(focused, log, cut), cut):
        return layout, honoured
    return scene.cut_at(layout.but(head=scene.head), cut), address


def _with_late_notes(scene: Scene, layout: Layout) -> Layout:
    """Notes join the record once they are all there, so that the prefix changes once and not for each chunk."""
    if layout.is_bare or not gaps_in(scene.notes_in(layout), layout.cut):
        return layout
    complete = scene.cut_at(layout, layout.cut)
    if gaps_in(scene.notes_in(complete), layout.cut):
        return layout
    # All that follows the record is read again anyway, so this is the moment to make it short.
    return mask(scene, complete, auto_goal(scene, scene.budget.trigger))


def _compacted(scene: Scene, layout: Layout, last: Checkpoint | None, headroom: int) -> Layout:
    settings, ceiling = scene.settings, scene.budget.ceiling
    size, trigger = scene.size(layout), _trigger(scene, last)
    if size > ceiling or layout.is_bare:
        # The last resorts are chosen afresh each time: what called for them may be gone.
        layout = layout.but(is_bare=False, system_chars=None)
        if scene.size(layout) <= ceiling:
            return layout
        goal = _goal(scene, layout, trigger)
        layout = _gently(scene, layout, goal)
        for stage in HARD_STAGES:
            if scene.size(layout) <= ceiling:
                break
            layout = stage(scene, layout, goal)
        return layout

    if settings.mode == "manual" or (last and 0 <= len(scene.log.turn_starts) - last.turn < settings.min_turns):
        return layout
    is_too_long = _earliest_cut(scene, layout) > layout.cut
    if size + headroom > trigger or is_too_long:
        candidate = _gently(scene, layout, _goal(scene, layout, trigger))
        auto_gain = -ceiling if is_too_long else size * AUTO_MIN_GAIN
        min_gain = settings.min_gain.of(scene.budget.window) if settings.min_gain else auto_gain
        if scene.size(candidate) <= min(size - min_gain, ceiling):
            return candidate
    if _has_too_much_tool_output(scene, layout):
        return mask(scene, layout, auto_goal(scene, trigger))
    return layout


def _gently(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    for stage in GENTLE_STAGES:
        layout = stage(scene, layout, goal)
        if goal.is_met(scene, layout):
            break
    return layout


def _trigger(scene: Scene, last: Checkpoint | None) -> int:
    if scene.settings.grow_by is None:
        return scene.budget.trigger
    floor = last.after if last else scene.overhead(Layout())
    return min(scene.budget.trigger, floor + scene.settings.grow_by.of(scene.budget.window))


def _goal(scene: Scene, layout: Layout, trigger: int) -> Goal:
    goal = replace(auto_goal(scene, trigger), earliest_cut=_earliest_cut(scene, layout))
    if scene.settings.keep_recent is None:
        return goal
    log, keep = scene.log, scene.settings.keep_recent.of(scene.budget.window)
    starts = [start for start in log.turn_starts if start <= log.last_exchange]
    latest = earliest_within(scene, layout, starts, keep)
    return replace(goal, keep=min(goal.keep, keep), latest_cut=latest)


def _earliest_cut(scene: Scene, layout: Layout) -> int:
    """Past max_turns or max_messages, the cut that halves the count; else 0."""
    log, settings = scene.log, scene.settings
    starts = [start for start in log.turn_starts if start >= layout.cut]
    wanted = 0
    if 0 < settings.max_turns < len(starts):
        wanted = starts[-max(1, settings.max_turns // 2)]
    if 0 < settings.max_messages < len(log) - layout.cut:
        wanted = max(wanted, len(log) - settings.max_messages // 2)
    return min(next((start for start in starts if start >= wanted), len(log)), log.last_exchange) if wanted else 0


def _has_too_much_tool_output(scene: Scene, layout: Layout) -> bool:
    if (limit := scene.settings.tool_output_budget) is None:
        return False
    unmasked = scene.log.entries[max(layout.masked, layout.cut) :]
    return sum(entry.tokens for entry in unmasked if scene.is_maskable(entry)) > limit.of(scene.budget.window)
