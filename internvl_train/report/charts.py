"""Draws the page's charts as SVG. No text of the user's goes into them: names are in the page's own legend."""

import base64
from collections.abc import Iterable
from io import BytesIO
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from internvl_train.data.plan.plan import Plan

# The palette "tab20" has ten hues, each in a strong shade followed by a pale one.
_HUES = 10
# The mix is drawn for this many ranges of steps, and a range with more samples than this is estimated from a draw.
_MAX_STEP_RANGES = 60
_MAX_SAMPLES_PER_RANGE = 50_000
# By their key in metrics.jsonl. `speed` is computed here.
_CURVE_TITLES = {
    "loss": "Loss",
    "validation_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "speed": "Tokens a second",
}
_MAX_CURVE_POINTS = 1000
_MARK_POINTS_BELOW = 30


def source_colour(source_number: int) -> str:
    """Return a source's colour. The first ten get the palette's strong shades, and the next ten its pale ones."""
    hue = source_number % _HUES
    shade = source_number // _HUES % 2
    return colors.to_hex(colormaps["tab20"](2 * hue + shade))


def data_url(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def mix_chart(plan: Plan) -> str:
    """Draw each source's share of the samples over the run, and return the chart's data URL."""
    num_ranges = min(plan.steps, _MAX_STEP_RANGES)
    bounds = np.linspace(0, plan.steps, num_ranges + 1).round().astype(int)
    shares = [_source_shares(plan, before + 1, last) for before, last in pairwise(bounds.tolist())]
    # A step plot needs a value at the last bound too.
    layers = np.array([*shares, shares[-1]]).T  # [sources, bounds]
    layer_colours = [source_colour(number) for number in range(len(layers))]

    axes = _new_axes(width=11, height=2.4)
    axes.stackplot(bounds + 0.5, layers, colors=layer_colours, step="post", linewidth=0)
    axes.margins(0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg_url(axes)


def _source_shares(plan: Plan, first_step: int, last_step: int) -> NDArray[np.float64]:
    """Return each source's share of the samples in those steps, both included."""
    source_numbers = plan.entries_of_steps(first_step, last_step)["source"]
    if len(source_numbers) > _MAX_SAMPLES_PER_RANGE:
        drawn = np.random.default_rng(0).integers(len(source_numbers), size=_MAX_SAMPLES_PER_RANGE)
        source_numbers = source_numbers[drawn]
    return np.bincount(source_numbers, minlength=len(plan.sources)) / len(source_numbers)


def metric_charts(metric_lines: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Draw the curves of a run's metrics.jsonl, and return their data URLs by title."""
    points_by_title: dict[str, list[tuple[int, float]]] = {title: [] for title in _CURVE_TITLES.values()}
    for line in metric_lines:
        values = line | {"speed": line["tokens"] / line["seconds"]}
        for key, title in _CURVE_TITLES.items():
            if values.get(key) is not None:  # A skipped step has no loss, and most steps have no validation.
                points_by_title[title].append((line["step"], values[key]))
    return {title: _curve_chart(points) for title, points in points_by_title.items() if points}


def _curve_chart(points: list[tuple[int, float]]) -> str:
    """Draw values by step. A long run is averaged down, inside a band of its extremes, so that a spike still shows."""
    all_steps, all_values = np.array(points).T
    num_groups = min(len(points), _MAX_CURVE_POINTS)
    steps = [group[-1] for group in np.array_split(all_steps, num_groups)]
    value_groups = np.array_split(all_values, num_groups)
    lowest = [group.min() for group in value_groups]
    means = [group.mean() for group in value_groups]
    highest = [group.max() for group in value_groups]

    strong_blue = source_colour(0)
    pale_blue = source_colour(_HUES)
    marker = "." if len(steps) < _MARK_POINTS_BELOW else None
    axes = _new_axes(width=5.4, height=2.4)
    axes.fill_between(steps, lowest, highest, color=pale_blue, linewidth=0)
    axes.plot(steps, means, color=strong_blue, linewidth=1.2, marker=marker)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    return _svg_url(axes)


def _new_axes(width: float, height: float) -> Axes:
    """Return empty axes of that size in inches, with steps along the bottom."""
    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return axes


def _svg_url(axes: Axes) -> str:
    figure = axes.figure
    assert isinstance(figure, Figure)
    svg = BytesIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(svg, format="svg", metadata=no_metadata)
    return data_url("svg+xml", svg.getvalue())
