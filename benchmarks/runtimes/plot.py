"""A panel of bars for each measure and model."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.runtimes.loaders import OURS

Results = Mapping[str, Mapping[str, Mapping[str, float]]]  # by measure, model and runtime


def spelt(figure: float) -> str:
    return f"{figure:.1f}" if figure < 99.95 else f"{figure:.0f}"


def draw(results: Results, path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hlo-export", "font.size": 9})
    columns = len(next(iter(results.values())))
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for panel, (measure, models) in zip(figure.subfigures(len(results)), results.items(), strict=True):
        panel.suptitle(f"{measure} (shorter is better)", x=0.005, ha="left", weight="bold")
        plots = panel.subplots(1, columns, sharey=True, squeeze=False)[0]
        for plot, (model, figures) in zip(plots, models.items(), strict=True):
            colours = ["tab:blue" if runtime in OURS else "darkgray" for runtime in figures]
            bars = plot.barh(list(figures), list(figures.values()), color=colours)
            plot.bar_label(bars, fmt=spelt, padding=2)
            plot.set_title(model, loc="left", size="medium")
            plot.set(xticks=[], xlim=(0, 1.3 * max(figures.values())), yinverted=True)
            plot.spines[["top", "right", "bottom"]].set_visible(False)
            plot.tick_params(left=False)
    figure.savefig(path, metadata={"Date": None})
