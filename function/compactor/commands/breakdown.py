"""The figures behind /context."""

from dataclasses import dataclass

from ..core.scene import Scene
from ..core.state import Checkpoint
from ..core.toolset import tool_tokens
from ..core.view import View

MAX_POINTS = 240
PART_OF_KIND = {
    "system": "System prompt",
    "record": "Summary and pins",
    "pins": "Summary and pins",
    "user": "Your messages",
    "assistant": "Replies",
    "tool": "Tool output",
}
PART_NAMES = ("System prompt", "Tool schemas", "Summary and pins", "Your messages", "Replies", "Tool output")


@dataclass(frozen=True)
class Point:
    turn: int
    tokens: int


def tokens_by_part(scene: Scene, view: View) -> dict[str, int]:
    parts = dict.fromkeys(PART_NAMES, 0.0)
    schemas = tool_tokens(scene.tools(view.layout), scene.counter)
    parts["Tool schemas"] = schemas * scene.measured_scale
    parts["System prompt"] = (scene.overhead(view.layout) - schemas) * scene.measured_scale
    for piece in scene.pieces(view.layout):
        parts[PART_OF_KIND.get(piece.kind, "Your messages")] += piece.size
    return {name: round(size) for name, size in parts.items()}


def checkpoints_so_far(scene: Scene, view: View) -> list[Checkpoint]:
    return [*scene.checkpoints, view.checkpoint] if view.is_new and view.checkpoint else scene.checkpoints


def size_by_turn(scene: Scene, view: View) -> list[Point]:
    """The prompt at each turn, worked back from today's size through the compactions on record."""
    starts = scene.log.turn_starts
    checkpoints = checkpoints_so_far(scene, view)
    points: list[Point] = []
    size = float(view.size)
    for turn in reversed(range(1, len(starts) + 1)):
        points.append(Point(turn, round(size)))
        for checkpoint in reversed(checkpoints):
            if checkpoint.turn == turn:
                size = checkpoint.before
                points.append(Point(turn, round(size)))
        if turn == 1 or len(points) >= MAX_POINTS:
            break
        added = scene.log.entries[starts[turn - 2] + 1 : starts[turn - 1] + 1]
        size -= scene.measured_scale * sum(entry.tokens for entry in added)
        if size <= 0:  # older compactions are no longer on record
            break
    return points[::-1]
