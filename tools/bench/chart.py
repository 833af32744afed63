"""Draws the step times."""

import importlib
from pathlib import Path


def draw(seconds: dict[str, dict[str, float]], path: Path) -> None:
    """A panel for each shape, with a bar for each library."""
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "libfsdp", "font.size": 9})
    figure = importlib.import_module("matplotlib.figure").Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, len(seconds), sharey=True, squeeze=False)[0]
    names = sorted(next(iter(seconds.values())), key=lambda n: -sum(s[n] for s in seconds.values()))
    colors = ["#1f6fb2" if "libfsdp" in n else "#333" if n == "floor" else "#aaa" for n in names]
    for panel, (shape, steps) in zip(panels, seconds.items(), strict=True):
        bars = panel.barh(names, [steps[name] * 1e3 for name in names], color=colors)
        panel.bar_label(bars, fmt="%.0f", padding=2)
        panel.set(title=shape, xlabel="ms a step, on CPUs")
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
