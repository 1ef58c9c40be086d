"""The hard stages, for a request that is still over the ceiling. Floors give way here, the question last."""

from collections.abc import Sequence
from dataclasses import replace

from .messages import media_of, text_of, without_inline_images
from .quoting import chars_within
from .scene import Piece, Scene
from .stages import SMALLEST_USEFUL_CUT, Goal, slide, slide_rounds, weight
from .state import Clip, Layout
from .tokens import IMAGE_TOKENS

SMALLEST_CLIP = 40
MARKER_TOKENS = 70  # a clipped message's own overhead and marker


def release_floors(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """Gives up keep_recent, then keep_first."""
    goal = replace(goal, latest_cut=None)
    layout = slide_rounds(scene, slide(scene, layout, goal), goal)
    if scene.size(layout) <= scene.budget.ceiling:
        return layout
    unfloored = replace(scene, settings=replace(scene.settings, keep_first=0))
    return slide(unfloored, layout.but(head=0), goal)


def mask_all_read(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    log = scene.log
    masked = [index + 1 for index in range(layout.cut, log.unread) if scene.is_maskable(log.entries[index])]
    images = [index + 1 for index in range(layout.cut, log.question) if media_of(log.entries[index].message)]
    return layout.but(masked=max([layout.masked, *masked]), images=max([layout.images, *images]))


def clamp_earlier_turns(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """An earlier paste shrinks before anything in the current turn does."""
    earlier = [piece for piece in _entry_pieces(scene, layout) if (piece.entry or 0) < scene.log.question]
    return _clamped(scene, layout, earlier, smallest=scene.budget.ceiling // 10)


def drop_earlier_turns(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """Only if that spares the current turn: otherwise it is clamped anyway, and the last exchange can stay."""
    question = scene.log.question
    if weight(scene, layout, range(layout.cut, question)) < SMALLEST_USEFUL_CUT:
        return layout
    candidate = scene.cut_at(layout, question)
    return candidate if scene.size(candidate) <= scene.budget.ceiling else layout


def clamp(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    return _clamped(scene, layout, _entry_pieces(scene, layout), smallest=scene.budget.ceiling // 10)


def keep_current_round(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    log = scene.log
    has_earlier_rounds = log.question + 1 < log.unread < len(log)
    layout = scene.cut_at(layout.but(clips={}), max(layout.cut, log.unread if has_earlier_rounds else log.question))
    return _clamped(scene, layout, _entry_pieces(scene, layout), smallest=SMALLEST_CLIP * 4)


def drop_record(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    layout = layout.but(is_bare=True, clips={})
    return _clamped(scene, layout, _entry_pieces(scene, layout), smallest=SMALLEST_CLIP)


def keep_only_question(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """Tool arguments are never shortened, because models copy the marker: an oversized call goes whole."""
    log = scene.log
    if weight(scene, layout, range(max(layout.cut, log.question + 1), len(log))) > scene.budget.ceiling // 4:
        layout = scene.cut_at(layout.but(is_bare=False, clips={}), len(log))
        layout = _clamped(scene, layout, _entry_pieces(scene, layout), smallest=SMALLEST_CLIP * 4)
    return layout if scene.size(layout) <= scene.budget.ceiling else drop_record(scene, layout, goal)


def clamp_system_prompt(scene: Scene, layout: Layout, goal: Goal) -> Layout:
    """The system prompt and the question share what is left."""
    layout = layout.but(clips={}, system_chars=None)
    text = "\n".join(map(text_of, scene.system))
    system = sum(piece.size for piece in scene.pieces(layout) if piece.kind == "system")
    turn = sum(piece.size for piece in _entry_pieces(scene, layout))
    room = scene.budget.ceiling - scene.size(layout) + system + turn
    allowance = (room - min(turn, room / 2)) / max(1, scene.measured_scale) - MARKER_TOKENS
    layout = layout.but(system_chars=chars_within(text, int(allowance), scene.counter))
    layout = _clamped(scene, layout, _entry_pieces(scene, layout), smallest=0)
    if scene.size(layout) > scene.budget.ceiling and layout.cut < len(scene.log):
        return clamp_system_prompt(scene, scene.cut_at(layout, len(scene.log)), goal)
    return layout


HARD_STAGES = (
    release_floors,
    mask_all_read,
    clamp_earlier_turns,
    drop_earlier_turns,
    clamp,
    keep_current_round,
    drop_record,
    keep_only_question,
    clamp_system_prompt,
)


def _entry_pieces(scene: Scene, layout: Layout) -> list[Piece]:
    return [piece for piece in scene.pieces(layout) if piece.entry is not None]


def _clamped(scene: Scene, layout: Layout, pieces: Sequence[Piece], *, smallest: int) -> Layout:
    """Lowers one cap over `pieces`, so that the largest lose most, until there is room to grow again."""
    goal = scene.budget.ceiling - scene.budget.growth
    candidate, slack = layout, 0
    while pieces and (excess := scene.size(candidate) - goal) > 0:
        slack += excess if candidate is layout else max(excess, goal // 50, slack // 50)
        cap = max(smallest, _cap_that_frees(slack, [piece.size for piece in pieces]))
        clips = {
            piece.entry: _clip(scene, piece.entry, int(cap / piece.scale))
            for piece in pieces
            if piece.size > cap and piece.entry is not None
        }
        candidate = layout.but(clips={**layout.clips, **clips})
        if cap <= smallest:
            break
    return candidate


def _cap_that_frees(tokens: float, sizes: list[float]) -> float:
    sizes = sorted(sizes, reverse=True)
    total = 0.0
    for count, (size, following) in enumerate(zip(sizes, [*sizes[1:], 0], strict=True), start=1):
        total += size
        if (cap := (total - tokens) / count) >= following:
            return cap
    return 0


def _clip(scene: Scene, index: int, tokens: int) -> Clip:
    message = scene.log.entries[index].message
    text, tokens = without_inline_images(text_of(message)), max(0, tokens - MARKER_TOKENS)
    images = min(len(media_of(message)), (tokens - min(scene.counter.text(text), tokens // 2)) // IMAGE_TOKENS)
    text_tokens = max(SMALLEST_CLIP // 2, tokens - images * IMAGE_TOKENS)
    return Clip(chars=chars_within(text, text_tokens, scene.counter), images=images)
