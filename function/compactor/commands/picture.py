"""The picture above a /context reply. It holds figures and our own labels, never chat text."""

from ..core.budget import Budget
from .breakdown import Point

# The frame can't see the page's theme, so it is transparent, and every colour reads on white and on near-black.
PART_COLOURS = ("#8b7ec8", "#d0873a", "#3aa58c", "#4a90d9", "#8fbce6", "#c9668f")
STYLE = """
html { font: 13px/1.4 system-ui, sans-serif; color: #7d838c }
body { margin: 0; padding: 8px 12px 12px; max-width: 720px }
p { margin: 0 0 4px } b { font-size: 15px }
.bar { position: relative; display: flex; height: 26px; margin: 22px 0 8px; background: #8882; border-radius: 4px }
.reserve { background: repeating-linear-gradient(135deg, #8888 0 2px, #8881 2px 6px) }
.bar .reserve { margin-left: auto }
.trigger { position: absolute; top: -20px; bottom: -3px; padding-right: 4px; border-right: 2px solid #e0564a;
  color: #e0564a; white-space: nowrap }
ul { display: flex; flex-wrap: wrap; gap: 2px 14px; margin: 0 0 14px; padding: 0; list-style: none }
i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 2px }
svg { display: block; width: 100%; height: 90px; border-bottom: 1px solid #8886 }
svg * { vector-effect: non-scaling-stroke }
.axis { display: flex; justify-content: space-between }
"""
# The host sizes a sandboxed frame only when the frame reports its height.
REPORT_HEIGHT = """
new ResizeObserver(() => parent.postMessage({type: "iframe:height", height: document.body.offsetHeight}, "*"))
  .observe(document.body)
"""


def context_picture(parts: dict[str, int], budget: Budget, points: list[Point]) -> str:
    used = sum(parts.values())
    title = f"<p><b>{used:,} of {budget.window:,} tokens</b> in use ({used / budget.window:.0%})</p>"
    return (
        '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<style>{STYLE}</style><body>{title}{_bar(parts, budget)}{_history(points, budget)}"
        f"<script>{REPORT_HEIGHT}</script></body>"
    )


def _bar(parts: dict[str, int], budget: Budget) -> str:
    reserved = budget.reply + budget.margin + budget.growth
    fills = [f'style="background:{colour};' for colour in PART_COLOURS] + ['class="reserve" style="']
    shown = [part for part in zip([*parts.items(), ("Reserves", reserved)], fills, strict=True) if part[0][1]]
    segments = "".join(f'<span {fill}width:{tokens / budget.window:.2%}"></span>' for (_, tokens), fill in shown)
    legend = "".join(f'<li><i {fill}"></i>{name} {tokens:,}</li>' for (name, tokens), fill in shown)
    right = 1 - budget.trigger / budget.window
    label = f"compacts at {budget.trigger:,}" if right < 0.6 else ""
    trigger = f'<span class="trigger" style="right:{right:.2%}">{label}</span>'
    return f'<div class="bar">{segments}{trigger}</div><ul>{legend}</ul>'


def _history(points: list[Point], budget: Budget) -> str:
    if len(points) < 2 or points[0].turn == points[-1].turn:
        return ""
    first, last = points[0].turn, points[-1].turn
    top = min(budget.window, max(point.tokens for point in points) * 1.5)

    def y(tokens: int) -> str:
        return f"{100 - 100 * min(tokens, budget.window) / top:.1f}"

    line = " ".join(f"{100 * (point.turn - first) / (last - first):.1f},{y(point.tokens)}" for point in points)
    return (
        '<p>Prompt size by turn</p><svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" '
        f'aria-label="Prompt size by turn"><polygon points="0,100 {line} 100,100" fill="#4a90d933"/>'
        f'<polyline points="{line}" fill="none" stroke="#4a90d9" stroke-width="2"/>'
        f'<path d="M0 {y(budget.trigger)}H100" stroke="#e0564a" stroke-dasharray="4 4"/></svg>'
        f'<div class="axis"><span>turn {first}</span><span>now</span></div>'
    )
