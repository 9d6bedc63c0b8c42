"""Draws the page's charts as SVG. No text of the user's goes into them: names are in the page's own legend."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from internvl_train.config.sections import VALIDATION_KEY_PREFIX
from internvl_train.data.plan.plan import Plan
from internvl_train.report.pages import data_url

# The palette "tab20" has ten hues, each in a strong shade followed by a pale one.
_HUES = 10
# The mix is drawn for this many ranges of steps, and a range with more samples than this is estimated from a draw.
_MAX_STEP_RANGES = 60
_MAX_SAMPLES_PER_RANGE = 50_000
# By their key in metrics.jsonl. `speed` is computed here.
_CURVE_TITLES = {
    "loss": "Loss",
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "reward_chosen": "Reward of the chosen answers",
    "reward_rejected": "Reward of the rejected answers",
    "dpo_loss": "DPO term",
    "bco_loss": "BCO term",
    "sft_loss": "SFT term",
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


def factor_chart(bounds: Sequence[int], factors_by_category: Sequence[Sequence[float]]) -> str:
    """Draw each category's factor between each two of these steps, and return the chart's data URL."""
    axes = _new_axes(width=11, height=2.4)
    for number, factors in enumerate(factors_by_category):
        axes.stairs(factors, bounds, baseline=None, color=source_colour(number), linewidth=1.5)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    return _svg_url(axes)


def metric_charts(runs: Sequence[Iterable[dict[str, Any]]]) -> dict[str, str]:
    """Draw the curves of each run's metrics.jsonl in that run's colour, and return the charts' data URLs by title."""
    points_by_key: dict[str, list[list[tuple[int, float]]]] = {}
    for number, metric_lines in enumerate(runs):
        for line in metric_lines:
            for key, value in (line | {"speed": line["tokens"] / line["seconds"]}).items():
                # A skipped step has no loss, and most steps have no validation.
                if value is not None and (key in _CURVE_TITLES or is_validation_figure(key)):
                    points_by_key.setdefault(key, [[] for _ in runs])[number].append((line["step"], value))
    keys = sorted(points_by_key, key=lambda key: (key != "loss", not is_validation_figure(key)))
    return {
        _CURVE_TITLES.get(key, key.replace("_", " ").capitalize()): _curve_chart(points_by_key[key]) for key in keys
    }


def is_validation_figure(key: str) -> bool:
    """Return whether this key of metrics.jsonl is a figure of the whole validation, and not of one source."""
    return key.startswith(VALIDATION_KEY_PREFIX) and "/" not in key


def _curve_chart(points_by_run: list[list[tuple[int, float]]]) -> str:
    axes = _new_axes(width=5.4, height=2.4)
    for number, points in enumerate(points_by_run):
        if points:
            _draw_curve(axes, points, source_colour(number))
    axes.set_ylim(bottom=min(0, *(value for points in points_by_run for _, value in points)))
    axes.grid(alpha=0.25)
    return _svg_url(axes)


def _draw_curve(axes: Axes, points: list[tuple[int, float]], colour: str) -> None:
    """Draw values by step. A long run is averaged down, inside a band of its extremes, so that a spike still shows."""
    all_steps, all_values = np.array(points).T
    num_groups = min(len(points), _MAX_CURVE_POINTS)
    steps = [group[-1] for group in np.array_split(all_steps, num_groups)]
    value_groups = np.array_split(all_values, num_groups)
    lowest = [group.min() for group in value_groups]
    means = [group.mean() for group in value_groups]
    highest = [group.max() for group in value_groups]
    axes.fill_between(steps, lowest, highest, color=colour, alpha=0.3, linewidth=0)
    axes.plot(steps, means, color=colour, linewidth=1.2, marker="." if len(steps) < _MARK_POINTS_BELOW else None)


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
