"""The HTML page. It has no script and loads nothing, so it can be mailed, archived or opened on a closed network."""

import json
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from math import isfinite
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ..curves.evaluations import evaluation_losses, is_measure
from ..curves.log import Log, count
from ..curves.meanings import direction
from ..curves.rewards import reward_functions
from ..incidents import printable, shorten
from . import text
from .diagnosis import Diagnosis

Points = list[tuple[int, float]]

_MOST_POINTS, _MOST_MARKS, _MOST_PLOTS = 2000, 60, 40
_LINES = ("#2563a8", "#1a8a6b", "#8250b5", "#6b7280")
_MARKS = {"info": "#8b95a3", "warning": "#d98304", "error": "#c92a2a"}
_STYLE: Any = {
    "font.size": 9,
    "axes.edgecolor": "#c5cad3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": "#566070",
    "ytick.color": "#566070",
    "text.parse_math": False,
    "svg.hashsalt": "robust_trainer",
}
_PLOTS = {
    "Loss": ("loss", "eval_loss"),
    "Gradient norm": ("grad_norm",),
    "Learning rate": ("learning_rate",),
    "Non-finite fractions": (
        "frac_non_finite_loss",
        "frac_non_finite_grad",
        "frac_non_finite_reward",
        "eval_frac_non_finite_loss",
    ),
    "Reward": ("reward", "reward_std"),
    "Groups without signal, and truncated completions": ("frac_reward_zero_std", "completions/clipped_ratio"),
    "Length of the completions": ("completions/mean_length",),
    "Log-probability of the chosen answers": ("logps/chosen",),
}


def render(diagnosis: Diagnosis) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"printable": lambda value: printable(str(value)), "evidence": _evidence}
    return templates.get_template("page.html.jinja").render(diagnosis=diagnosis, plots=plots(diagnosis), text=text)


def plots(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """A title and an image for each group of metrics that the log has."""
    made = []
    with rc_context(_STYLE):
        for title, keys in _groups(diagnosis.run.log):
            if series := {key: points for key in keys if (points := diagnosis.run.log.series(key))}:
                image = BytesIO()
                figure(series, diagnosis).savefig(image, format="svg", metadata={"Date": None})
                made.append((title, f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"))
    return made


def _groups(log: Log) -> list[tuple[str, Sequence[str]]]:
    """The titles and keys of the plots. Metrics and rewards have scales of their own, so each has its own plot."""
    losses = [key for key in evaluation_losses(log) if key != "eval_loss"]
    of_rewards = log.keys("eval_reward") if log.is_rl() else log.keys("eval_.*")
    metrics = [key for key in filter(is_measure, of_rewards) if not key.endswith("_loss")]
    metrics.sort(key=lambda key: not direction(key))
    return [
        *_PLOTS.items(),
        *(("Loss of the evaluation sets", losses[at : at + len(_LINES)]) for at in range(0, len(losses), len(_LINES))),
        *((f"Reward function {printable(name)}", [key]) for name, key in reward_functions(log).items()),
        *((f"Evaluation: {printable(key.removeprefix('eval_'))}", [key]) for key in metrics),
    ][:_MOST_PLOTS]


def figure(series: dict[str, Points], diagnosis: Diagnosis) -> Figure:
    drawing = Figure(figsize=(5.6, 2.3))
    axes = drawing.add_axes((0.11, 0.11, 0.86, 0.77))
    shown: list[float] = []
    for (key, points), color in zip(series.items(), _LINES, strict=False):
        finite = thinned([point for point in points if abs(point[1]) < 1e100])
        steps, values = [step for step, _ in finite], [value for _, value in finite]
        marker, label = "." if len(finite) < 40 else "", shorten(printable(key), 40)
        axes.plot(steps, values, color=color, linewidth=1.1, marker=marker, label=label)
        shown += values
    if lost := _spaced(sorted({step for points in series.values() for step, value in points if not isfinite(value)})):
        along_top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(lost, [0.97] * len(lost), "x", color=_MARKS["error"], markersize=4, label="not finite", **along_top)
    _mark(axes, diagnosis)

    if all("frac_" in key or "ratio" in key for key in series):
        axes.set_ylim(-0.04, 1.04)
    elif "learning_rate" not in series and shown and max(shown) > 30 * min(shown) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    axes.set_xlim(0, max(diagnosis.last_step, 1) * 1.01)
    axes.grid(axis="y", color="#eceef2")
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=7.5, borderaxespad=0, labelspacing=0.1
    )
    return drawing


def thinned(points: Points) -> Points:
    """At most about `_MOST_POINTS` of `points`. Each stretch keeps its extremes, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    size, kept = -(-2 * len(points) // _MOST_POINTS), []
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        kept += sorted({min(stretch, key=lambda point: point[1]), max(stretch, key=lambda point: point[1])})
    return kept


def _mark(axes: Axes, diagnosis: Diagnosis) -> None:
    for found in reversed(diagnosis.findings):
        color = _MARKS[found.first.severity]
        for step in _spaced([step for step in found.steps if step]):
            axes.axvline(step, color=color, linewidth=0.9, linestyle=":" if found.first.severity == "info" else "--")
        if onset := count(found.first.details.get("onset")):
            axes.axvspan(onset, found.first.step, color=color, alpha=0.13, linewidth=0)


def _spaced(steps: list[int]) -> list[int]:
    return steps[:: len(steps) // _MOST_MARKS + 1]


def _evidence(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return shorten(printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)), 2000)
