"""Charts as SVG. No text of the user's goes into them: names are in the page's own legend."""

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

_STRETCHES = 60
_SAMPLES_PER_STRETCH = 50_000
_CURVES = {
    "loss": "Loss",
    "validation_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "speed": "Tokens a second",
}
_POINTS = 1000


def colour_of(source: int) -> str:
    """The strong colours of the palette first, then their pale twins."""
    return colors.to_hex(colormaps["tab20"](source * 2 % 20 + source // 10 % 2))


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _axes(width: float, height: float) -> Axes:
    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return axes


def _as_url(axes: Any) -> str:
    file = BytesIO()
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_url("svg+xml", file.getvalue())


def mix_over_the_run(plan: Plan) -> str:
    bounds = np.linspace(0, plan.steps, min(plan.steps, _STRETCHES) + 1).round().astype(int)
    shares = []
    for before, last in pairwise(bounds.tolist()):
        sources = plan.entries_of_steps(before + 1, last)["source"]
        if len(sources) > _SAMPLES_PER_STRETCH:
            sources = sources[np.random.default_rng(0).integers(len(sources), size=_SAMPLES_PER_STRETCH)]
        shares.append(np.bincount(sources, minlength=len(plan.sources)) / len(sources))
    axes = _axes(11, 2.4)
    layers = np.array([*shares, shares[-1]]).T
    axes.stackplot(bounds + 0.5, layers, colors=list(map(colour_of, range(len(layers)))), step="post", linewidth=0)
    axes.margins(0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_url(axes)


def curves(metrics: Iterable[dict[str, Any]]) -> dict[str, str]:
    """A long run is averaged down to a thousand points, inside a band of its extremes, so that a spike still shows."""
    series: dict[str, list[tuple[int, float]]] = {title: [] for title in _CURVES.values()}
    for line in metrics:
        values = line | {"speed": line["tokens"] / line["seconds"]}
        for key, title in _CURVES.items():
            if values.get(key) is not None:  # A skipped step has no loss, and most steps have no validation.
                series[title].append((line["step"], values[key]))
    return {title: _curve(np.array(points)) for title, points in series.items() if points}


def _curve(points: NDArray[np.float64]) -> str:
    groups, axes = np.array_split(points, min(len(points), _POINTS)), _axes(5.4, 2.4)
    steps = [group[-1, 0] for group in groups]
    low, mean, high = ([reduce(group[:, 1]) for group in groups] for reduce in (np.min, np.mean, np.max))
    axes.fill_between(steps, low, high, color=colour_of(10), linewidth=0)
    axes.plot(steps, mean, color=colour_of(0), linewidth=1.2, marker="." if len(steps) < 30 else None)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    return _as_url(axes)
