"""Draws the manual's chart from the headline figures that the other scripts have kept."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from harness import HEADLINES

CHART = Path(__file__).parents[1] / "docs/benchmarks.svg"


def main() -> None:
    """One bar for each ratio, on a logarithmic axis. Where the peer wins, it points left."""
    found = json.loads(HEADLINES.read_text())
    labels = sorted(found, key=found.get)
    ratios = [found[label] for label in labels]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(labels) + 0.8), layout="constrained")
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:#.2g}".rstrip(".") + "x" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(0.2, 100), xlabel="Evenfeed's rate over the peer's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
