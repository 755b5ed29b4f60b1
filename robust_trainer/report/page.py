"""The HTML page. It has no script and loads nothing, so it can be mailed, archived or opened on a closed network."""

import json
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from math import ceil, isfinite
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ..curves.curve import HUGE
from ..curves.log import Log, Series, count
from ..curves.metrics import direction, evaluation_losses, evaluation_measures
from ..curves.rewards import reward_functions
from ..runtime.text import printable, shorten
from . import replies, text
from .diagnosis import Diagnosis

_MOST_PLOTS = 40
_MOST_POINTS = 2000  # of a line
_MOST_MARKS = 60  # of one kind in a plot
_FEW_POINTS = 40  # below this, each point gets a dot
_LONGEST_LABEL = 40
_LONGEST_EVIDENCE = 2000
_SPAN_FOR_LOG_SCALE = 30  # the ratio of the largest value to the smallest
_LINE_COLORS = ("#2563a8", "#1a8a6b", "#8250b5", "#6b7280")
_SEVERITY_COLORS = {"info": "#8b95a3", "warning": "#d98304", "error": "#c92a2a"}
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
    """The whole page."""
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"printable": lambda value: printable(str(value)), "evidence": _evidence}
    templates.globals["replies"] = replies
    return templates.get_template("page.html.jinja").render(diagnosis=diagnosis, plots=_plots(diagnosis), text=text)


def _plots(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """A title and an image for each group of metrics that the log has."""
    log = diagnosis.run.log
    plots = []
    with rc_context(_STYLE):
        for title, keys in _groups(log):
            series = {key: points for key in keys if (points := log.series(key))}
            if series:
                plots.append((title, _data_uri(figure(series, diagnosis))))
    return plots


def _data_uri(drawing: Figure) -> str:
    image = BytesIO()
    drawing.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"


def _groups(log: Log) -> list[tuple[str, Sequence[str]]]:
    """The titles and keys of the plots. Metrics and rewards have scales of their own, so each has its own plot."""
    groups: list[tuple[str, Sequence[str]]] = list(_PLOTS.items())
    losses = [key for key in evaluation_losses(log) if key != "eval_loss"]
    for start in range(0, len(losses), len(_LINE_COLORS)):
        groups.append(("Loss of the evaluation sets", losses[start : start + len(_LINE_COLORS)]))
    for name, key in reward_functions(log).items():
        groups.append((f"Reward function {printable(name)}", [key]))
    measures = log.keys("eval_reward") if log.is_rl() else evaluation_measures(log)
    for key in sorted(measures, key=lambda key: not direction(key)):  # those of known meaning first
        if not key.endswith("_loss"):
            groups.append((f"Evaluation: {printable(key.removeprefix('eval_'))}", [key]))
    return groups[:_MOST_PLOTS]


def figure(series: dict[str, Series], diagnosis: Diagnosis) -> Figure:
    """One plot of these metrics, with marks for the non-finite values and for the findings."""
    drawing = Figure(figsize=(5.6, 2.3))
    axes = drawing.add_axes((0.11, 0.11, 0.86, 0.77))
    shown: list[float] = []
    for (key, points), color in zip(series.items(), _LINE_COLORS, strict=False):
        finite = thinned([(step, value) for step, value in points if abs(value) < HUGE])
        steps = [step for step, _ in finite]
        values = [value for _, value in finite]
        marker = "." if len(finite) < _FEW_POINTS else ""
        label = shorten(printable(key), _LONGEST_LABEL)
        axes.plot(steps, values, color=color, linewidth=1.1, marker=marker, label=label)
        shown += values
    _mark_non_finite(axes, series)
    _mark_findings(axes, diagnosis)
    _scale_values(axes, list(series), shown)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    axes.set_xlim(0, max(diagnosis.last_step, 1) * 1.01)
    axes.grid(axis="y", color="#eceef2")
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=7.5, borderaxespad=0, labelspacing=0.1
    )
    return drawing


def _scale_values(axes: Axes, keys: list[str], shown: list[float]) -> None:
    """Shows shares from 0 to 1, and positive values that span a wide range on a logarithmic scale."""
    if all("frac_" in key or "ratio" in key for key in keys):
        axes.set_ylim(-0.04, 1.04)
    elif "learning_rate" not in keys and shown and max(shown) > _SPAN_FOR_LOG_SCALE * min(shown) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))


def thinned(points: Series) -> Series:
    """At most about `_MOST_POINTS` of `points`. Each stretch keeps its extremes, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    size = ceil(2 * len(points) / _MOST_POINTS)
    kept = []
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        kept += sorted({min(stretch, key=lambda point: point[1]), max(stretch, key=lambda point: point[1])})
    return kept


def _mark_non_finite(axes: Axes, series: dict[str, Series]) -> None:
    """Draws crosses along the top."""
    steps = _spaced(sorted({step for points in series.values() for step, value in points if not isfinite(value)}))
    if not steps:
        return
    axes.plot(
        steps,
        [0.97] * len(steps),
        "x",
        color=_SEVERITY_COLORS["error"],
        markersize=4,
        label="not finite",
        transform=axes.get_xaxis_transform(),
        clip_on=False,
    )


def _mark_findings(axes: Axes, diagnosis: Diagnosis) -> None:
    """Draws a vertical line at each incident, the worst on top, and shades the steps since its onset."""
    for found in reversed(diagnosis.findings):
        color = _SEVERITY_COLORS[found.first.severity]
        linestyle = ":" if found.first.severity == "info" else "--"
        for step in _spaced([step for step in found.steps if step]):
            axes.axvline(step, color=color, linewidth=0.9, linestyle=linestyle)
        if onset := count(found.first.details.get("onset")):
            axes.axvspan(onset, found.first.step, color=color, alpha=0.13, linewidth=0)


def _spaced(steps: list[int]) -> list[int]:
    """At most `_MOST_MARKS` of the steps, evenly picked."""
    return steps[:: len(steps) // _MOST_MARKS + 1]


def _evidence(value: object) -> str:
    """One value of an incident's `details`, as the page shows it."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return shorten(printable(value), _LONGEST_EVIDENCE)
