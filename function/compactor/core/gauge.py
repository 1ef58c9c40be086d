"""Corrects our counts by the usage that the provider reports."""

from collections.abc import Mapping
from typing import Any

from .messages import text_of
from .scene import Scene
from .state import Anchor, Gauge, Layout
from .windows import as_tokens

FLOOR_CHARS_PER_TOKEN = 6.5
NEAR_THE_WINDOW = 0.95
WORTH_STORING = 0.02  # share of the window that must be unmeasured, since each gauge costs a database write


def reported_prompt_tokens(usage: Mapping[str, Any]) -> int:
    """The last call's prompt, cached tokens counted once. The host's `input_tokens` sums all calls, so it is last."""

    def total(*keys: str) -> int:
        return sum(as_tokens(usage.get(key)) or 0 for key in keys)

    return (
        total("prompt_tokens")
        or total("prompt_eval_count")
        or total("prompt_n", "cache_n")
        or total("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    )


def new_gauge(scene: Scene, layout: Layout, usage: Mapping[str, Any]) -> Gauge | None:
    """None when the report can't be trusted, or tells us too little that is new."""
    reported, window = reported_prompt_tokens(usage), scene.budget.window
    pieces = list(scene.pieces(layout))
    # Ollama drops what doesn't fit and then counts, so a count at the window or below the text's own floor lies.
    floor = sum(len(text_of(piece.message)) for piece in pieces) / FLOOR_CHARS_PER_TOKEN
    if not floor < reported < window * NEAR_THE_WINDOW:
        return None
    unmeasured = sum(piece.tokens for piece in pieces if piece.entry is not None and piece.entry not in scene.measured)
    if max(unmeasured, abs(scene.size(layout) - reported)) < window * WORTH_STORING:
        return None
    ratio = reported / (scene.overhead(layout) + sum(piece.tokens for piece in pieces))
    ends = (Anchor.of(scene.log, scene.log.question), Anchor.of(scene.log, len(scene.log)))
    return Gauge(
        counter=scene.counter.name, tokens=reported, ratio=min(max(ratio, 0.1), 8), start=layout.cut, ends=ends
    )
