"""Draws prompt size and wait by turn."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .clock import Score
from .workloads import Workload

COLOURS = {"no compaction": "#b0b0b0", "built-in": "#d0873a", "Context Compactor": "#2f7fd0"}


def draw(results: list[tuple[Workload, dict[str, Score]]], path: Path) -> None:
    figure = Figure(figsize=(11, 2.1 * len(results) + 0.5), layout="constrained")
    for (sizes, waits), (workload, scores) in zip(
        figure.subplots(len(results), 2, squeeze=False), results, strict=True
    ):
        for name, score in scores.items():
            turns = range(1, len(score.prompts) + 1)
            sizes.plot(turns, score.prompts, label=name, color=COLOURS.get(name), linewidth=1.2)
            waits.plot(turns, score.waits, color=COLOURS.get(name), linewidth=1.2)
        sizes.axhline(workload.window, color="#e0564a", linestyle="--", linewidth=0.8, label="window")
        sizes.set(title=f"{workload.title}: prompt tokens", ylim=(0, workload.window * 1.1))
        waits.set(title=f"{workload.title}: seconds to the first token", ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.supxlabel("turn")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
