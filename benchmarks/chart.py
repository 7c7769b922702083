"""Draws docs/speed.svg from the first table of docs/measurements.md. It needs the `examples` extra."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"jax-engine": "#0b62c4", "vLLM": "#e69f00", "llama.cpp": "#8a8a8a", "OpenVINO": "#009e73"}
BAR = 0.23  # the width of one
WORK = ["Prefill", "Decode\n1", "Decode\n8", "Decode\n32"]


def read_rates():
    """Tokens a second, by model and then engine."""
    lines = dropwhile(lambda line: line[:1] != "|", (DOCS / "measurements.md").read_text("utf-8").splitlines())
    rates = {}
    for line in list(takewhile(bool, lines))[2:]:
        model, engine, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        if model:
            engines = rates[model] = {}
        if engine in COLOURS:
            engines[engine] = [float(cell.replace(",", "")) for cell in cells]
    return rates


def main():
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, panels = plt.subplots(2, 3, figsize=(12, 5.6), sharey=True, layout="constrained")
    for panel, (model, engines) in zip(panels.flat, read_rates().items(), strict=True):
        for place, (engine, rates) in enumerate(engines.items()):
            positions = np.arange(len(WORK)) + BAR * (place - (len(engines) - 1) / 2)
            bars = panel.bar(positions, rates, BAR, color=COLOURS[engine], label=engine)
            panel.bar_label(bars, fmt="%.0f", fontsize=7)
        panel.set(title=model, xticks=range(len(WORK)), xticklabels=WORK)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Tokens a second")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(COLOURS), frameon=False
    )
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
