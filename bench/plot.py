"""Draws the benchmark's epochs as bars."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(panels: dict[str, dict[str, float]], caption: str, file: Path) -> None:
    """`panels` has each workload's contestants, with their seconds an epoch."""
    bars = [len(seconds) for seconds in panels.values()]
    figure = Figure((8, 0.6 + 0.45 * len(bars) + 0.22 * sum(bars)), layout="constrained")
    axes = figure.subplots(len(bars), squeeze=False, height_ratios=bars)[:, 0]
    for axis, (workload, seconds) in zip(axes, panels.items(), strict=True):
        names = sorted(seconds, key=seconds.__getitem__, reverse=True)
        colours = ["#d9480f" if name.startswith("ddp_mnist") else "#868e96" for name in names]
        drawn = axis.barh(names, [1 / seconds[name] for name in names], color=colours)
        axis.bar_label(drawn, [f"{seconds[name]:.3g} s" for name in names], padding=3)
        axis.set_title(f"{workload}: speed, and seconds an epoch", loc="left", weight="bold")
        axis.set_xticks([])
        axis.margins(x=0.14, y=0.02)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(caption, fontsize=7)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(file, metadata={"Date": None})
