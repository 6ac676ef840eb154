"""Drawing a report's panels with matplotlib."""

import io
from typing import Any

import numpy as np

from lengthwise.auditing.panels import Panel
from lengthwise.errors import import_extra

_TRUE, _ASSUMED, _LEAK = "#16a34a", "#f59e0b", "#dc2626"
# The close-up shows this many frames on each side of the two ends.
_MARGIN = 6
# Past this ratio the features' own means would drown all change over time, and are taken out.
_OFFSETS_DOMINATE = 2


def draw(panels: list[Panel], summary: str) -> Any:
    """A row for each panel: the whole padded utterance, and a close-up of its end."""
    figure_module = import_extra("matplotlib.figure", "plot", "Plotting a report")
    # Without pyplot there is no window and no global state, but a notebook must be told how.
    figure = figure_module.Figure(figsize=(10, 0.9 + 1.35 * len(panels)), layout="constrained")
    figure._repr_png_ = _Png(figure)
    figure.suptitle(summary, fontweight="bold", fontsize=11)
    if not panels:
        return figure
    grid = figure.subplots(len(panels), 2, squeeze=False, width_ratios=(4, 1))
    for panel, (whole, end) in zip(panels, grid, strict=True):
        colour = _LEAK if panel.is_faulty else "black"
        whole.set_title(f"{panel.title}  ·  {panel.utterance}", loc="left", size=9, color=colour)
        _draw_panel(whole, panel)
        if panel.width is None:
            whole.set_xticks([])
            end.axis("off")
            end.text(0, 0.5, "no time axis", size=9, va="center")
            continue
        _draw_panel(end, panel)
        low, high = sorted((panel.true, panel.assumed))
        margin = _MARGIN * panel.width / panel.values.shape[1]
        end.set_xlim(max(low - margin, 0), high + margin)
        end.locator_params(axis="x", integer=True, nbins=4)
        colour = "black" if panel.true == panel.assumed else "#b45309"
        end.set_title(f"true {panel.true}, assumed {panel.assumed}", size=9, color=colour)
    _add_legend(figure)
    return figure


class _Png:
    def __init__(self, figure: Any) -> None:
        self.figure = figure

    def __call__(self) -> bytes:
        stream = io.BytesIO()
        self.figure.savefig(stream, format="png")
        return stream.getvalue()


def _draw_panel(axes: Any, panel: Panel) -> None:
    values = np.ma.masked_invalid(panel.values.numpy())
    width = panel.width or values.shape[1]
    if len(values) == 1:
        steps = np.linspace(0, width, values.shape[1], endpoint=False)
        axes.plot(steps, values[0], color="#475569", linewidth=0.6)
    elif values.count():
        if values.mean(1).std() > _OFFSETS_DOMINATE * values.std(1).mean():
            values = values - values.mean(1, keepdims=True)
        low, high = np.percentile(values.compressed(), [1, 99])
        extent = (0, width, 0, len(values))
        options = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
        axes.imshow(values, extent=extent, vmin=low, vmax=high, cmap="Blues", **options)
    axes.set(xlim=(0, width), yticks=[])
    axes.tick_params(labelsize=8)
    if panel.width is None:
        return
    axes.axvspan(panel.true, width, facecolor="none", edgecolor="#94a3b8", hatch="//", linewidth=0)
    for first, last in panel.leaks:
        axes.axvspan(first, last + 1, color=_LEAK, alpha=0.15, linewidth=0)
        axes.axvspan(first, last + 1, ymax=0.12, color=_LEAK)
    axes.axvline(panel.true, color=_TRUE, linewidth=2)
    axes.axvline(panel.assumed, color=_ASSUMED, linewidth=2, linestyle=(0, (2, 2)))


def _add_legend(figure: Any) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    handles = [
        Line2D([], [], color=_TRUE, linewidth=2, label="true end"),
        Line2D([], [], color=_ASSUMED, linewidth=2, linestyle=(0, (2, 2)), label="assumed end"),
        Patch(facecolor="none", edgecolor="#94a3b8", hatch="//", label="padding"),
        Patch(color=_LEAK, label="frames that the leak changes"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
