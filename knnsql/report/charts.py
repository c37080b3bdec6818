"""The report's charts, drawn by Matplotlib as SVG whose text stays text."""

import functools
import io
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from knnsql.evaluation.importance import Importance
from knnsql.evaluation.summaries import Threshold
from knnsql.evaluation.tuning import Candidate, best_of
from knnsql.learned.effects import Scale
from knnsql.report.curves import Panel
from knnsql.report.periods import Period, Series
from knnsql.report.regions import Axis, Regions
from knnsql.report.reliability import Reliability

BLUE, ORANGE, GREEN, GREY, INK = "#1f6fb2", "#d9730d", "#2a9474", "#8a94a0", "#1d2733"
COLOURS = [BLUE, ORANGE, GREEN, "#b5487f", "#7a5cc0", "#a08a00", "#3aa6c9", "#8c564b", "#c23b3b"]
MARKERS = "o^sDvP<X>o"
PALETTE = [*COLOURS, GREY]
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e7eaee",
    "legend.frameon": False,
    "legend.columnspacing": 1.1,
    "legend.handletextpad": 0.4,
    "legend.handlelength": 1.4,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
}


def chart(draw: Callable[..., None]) -> Callable[..., Markup]:
    """Turn a function that draws on its first argument into one that returns an <svg> element."""

    @functools.wraps(draw)
    def svg(*arguments: Any) -> Markup:
        text = io.StringIO()
        with matplotlib.rc_context(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(STYLE | {"svg.hashsalt": draw.__name__})
            figure = Figure(figsize=(5, 3.6), layout="constrained")
            draw(figure.subplots(), *arguments)
            figure.savefig(text, format="svg", dpi=160, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return Markup(re.sub(r"(?s)^.*?(?=<svg)", "", text.getvalue()))

    return svg


def _short(text: str, most: int = 22) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else text[: most - 1] + "…"


def _number(value: float, _: object = None) -> str:
    for size, letter in (1e12, "T"), (1e9, "bn"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < size * 1e3 and value % (size / 100 if abs(value) >= 1e4 else 2500) == 0:
            return f"{value / size:g}{letter}"
    return f"{round(value, 300):.10g}" if abs(value) < 1e4 else f"{value:,.12g}"


def _scores(objective: str) -> Any:
    return PercentFormatter(1) if objective.endswith("error") else FuncFormatter(_number)


def _legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=5 if max(map(len, labels)) < 5 else 3)


@chart
def by_k(axes: Axes, candidates: Sequence[Candidate], objective: str, name: str, in_use: tuple[int, str]) -> None:
    weightings = dict.fromkeys(c.weights for c in candidates)
    for weights, colour, dashes in zip(weightings, COLOURS, itertools.cycle(["-", "--", ":"]), strict=False):
        points = np.array([(c.k, c.score) for c in candidates if c.weights == weights])
        axes.plot(*points.T, dashes, color=colour, label=weights.replace("_", " "), linewidth=1.8)
    best = best_of(candidates)
    for k, weights, score, _ in candidates:
        if (k, weights) == in_use:
            axes.plot(k, score, "o", color=INK, markerfacecolor="white", markersize=9, label=f"in use, k = {k}")
    axes.plot(best.k, best.score, "*", color=INK, markersize=10, label=f"best, k = {best.k}")
    axes.set(xlabel="k, the number of neighbours", ylabel=name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(_scores(objective))
    _legend(axes, *axes.get_legend_handles_labels())


@chart
def trade_off(axes: Axes, thresholds: Sequence[Threshold], label: str, end: float, stored: float | None) -> None:
    rows = np.array([thresholds[i] for i in np.unique(np.linspace(0, len(thresholds) - 1, 400).astype(int))], float)
    for column, name, colour, dashes in (
        (3, "caught", BLUE, "-"),
        (2, "flags right", ORANGE, "--"),
        (4, "false alarms", GREY, ":"),
    ):
        axes.step(rows[:, 0], rows[:, column], dashes, where="pre", color=colour, label=name, linewidth=1.8)
    if stored is not None:
        axes.axvline(stored, color=INK, linewidth=1, label="threshold in use")
    axes.set(xlabel=f"flag at this probability of {_short(label)} or more", xlim=(0, end), ylim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, *axes.get_legend_handles_labels())


@chart
def calibration(axes: Axes, found: Reliability, label: str, end: float) -> None:
    axes.plot([0, end], [0, end], color=ORANGE, linewidth=1.5, label="perfect calibration")
    axes.vlines(found.predicted, found.low, found.high, color=BLUE, alpha=0.35, linewidth=2.5)
    axes.plot(found.predicted, found.observed, "o", color=BLUE, label="a group of rows")
    axes.set(xlabel=f"predicted probability of {_short(label)}", ylabel="share that really were")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, *axes.get_legend_handles_labels())


@chart
def predicted_against_actual(axes: Axes, actual: np.ndarray, predicted: np.ndarray, label: str) -> None:
    many = len(actual) > 300
    dots = axes.scatter(actual, predicted, 7 if many else 20, BLUE, alpha=0.3 if many else 0.7, lw=0, rasterized=True)
    ends = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    (line,) = axes.plot(ends, ends, color=ORANGE, linewidth=1.5)
    axes.set(xlabel=f"actual {_short(label, 30)}", ylabel="predicted")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(FuncFormatter(_number))
        axis.set_major_locator(MaxNLocator(6))
    _legend(axes, [dots, line], ["a row", "a perfect prediction"])


def _time_axes(axes: Axes, times: np.ndarray, column: str, height: float) -> None:
    axes.get_figure(root=True).set_size_inches(10, height)  # type: ignore[union-attr]
    if times.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator())
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        axes.xaxis.set_major_formatter("{x:.12g}")
        axes.set_xlabel(_short(column, 40))
    axes.margins(x=0.01)
    axes.yaxis.set_major_formatter(FuncFormatter(_number))
    axes.figure.legend(loc="outside upper center", ncols=5)


@chart
def over_time(axes: Axes, found: Series, column: str, label: str, is_share: bool, refits: np.ndarray) -> None:
    """`refits` are the times at which the model was given the earlier rows."""
    axes.plot(found.times, found.actual, ".-", color=INK, linewidth=1.4, markersize=4, label="actual")
    axes.plot(found.times, found.predicted, ".-", color=BLUE, linewidth=1.8, markersize=4, label="predicted")
    if np.isfinite(found.low).any():
        axes.fill_between(found.times, found.low, found.high, color=BLUE, alpha=0.15, linewidth=0, label="range")
    if len(refits):
        axes.axvspan(min(found.times[0], refits[0]), refits[0], color=GREY, alpha=0.15, lw=0, label="only teaches")
    for time in refits:
        axes.axvline(time, color=INK, linestyle=":", linewidth=1)
    axes.set_ylabel(_short(label, 30))
    _time_axes(axes, found.times, column, 3.4)
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


@chart
def one_by_one(axes: Axes, found: Series, column: str, label: str) -> None:
    outside = (found.actual < found.low) | (found.actual > found.high)
    axes.plot(found.times[~outside], found.actual[~outside], "o", color=INK, markersize=4, zorder=3, label="actual")
    axes.plot(found.times[outside], found.actual[outside], "X", color=ORANGE, zorder=3, label="actual, out of range")
    axes.plot(found.times, found.predicted, "_", color=BLUE, markersize=9, markeredgewidth=2, label="predicted")
    axes.vlines(found.times, found.low, found.high, color=BLUE, alpha=0.2, linewidth=7, label="range")
    axes.set_ylabel(_short(label, 30))
    _time_axes(axes, found.times, column, 3.1)


@chart
def by_period(axes: Axes, periods: Sequence[Period], metric: str, baseline: str) -> None:
    places, every = np.arange(len(periods)), -(-len(periods) * len(periods[-1].name) // 30)
    bars = axes.bar(places, [period.error for period in periods], 0.65, color=BLUE)
    (line,) = axes.plot(places, [period.baseline for period in periods], "o--", color=GREY, markersize=4)
    axes.set_xticks(places[::every], [period.name for period in periods[::every]])
    axes.set_ylabel("wrong answers" if metric == "error" else "average miss")
    axes.grid(False, axis="x")
    axes.yaxis.set_major_formatter(_scores(metric))
    _legend(axes, [bars, line], ["the model", _short(baseline)])


def _bars(axes: Axes, names: Sequence[str], worth: Sequence[float]) -> None:
    axes.get_figure(root=True).set_figheight(max(1.9, 0.9 + 0.27 * len(names)))  # type: ignore[union-attr]
    axes.barh(range(len(names)), worth, 0.65, color=[BLUE if value > 0 else GREY for value in worth])
    axes.set_yticks(range(len(names)), [_short(name) for name in names])
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


@chart
def importance(axes: Axes, rows: Sequence[Importance], objective: str, name: str) -> None:
    worth = [row.importance or 0.0 for row in rows]
    _bars(axes, [row.feature for row in rows], worth)
    if any(errors := [row.standard_error or 0.0 for row in rows]):
        axes.errorbar(worth, range(len(rows)), xerr=errors, fmt="none", color=INK, linewidth=1, capsize=2.5)
    axes.xaxis.set_major_formatter(_scores(objective))
    axes.figure.supxlabel(f"{'fall' if objective == 'auc' else 'rise'} in {name} without the feature", fontsize=10.5)


@chart
def feature_weights(axes: Axes, weights: dict[str, float]) -> None:
    _bars(axes, list(weights), list(weights.values()))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0 if max(weights.values()) > 0.05 else None))
    axes.set_xlabel("weight in the distance")


def _mark_effects(axis: Any, scale: Scale, low: float, high: float) -> None:
    if not scale.is_factor:
        unit = 100 if scale.kind == "probability" else 1
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: ("+" if value > 0 else "") + _number(value * unit)))
        return
    # The smallest round factor whose powers give at most five ticks.
    step = next((one for one in (1.02, 1.05, 1.1, 1.25, 1.5, 2, 3, 5, 10) if high - low < 4.5 * np.log(one)), 100)
    powers = np.arange(np.ceil(low / np.log(step)), np.floor(high / np.log(step)) + 1)
    rounded = [float(f"{factor:.3g}" if 1 < factor < 2 else f"{factor:.2g}") for factor in step**powers]
    axis.set_ticks(powers * np.log(step), [f"×{factor:g}" for factor in rounded])


def _mark_dates(axis: Any, microseconds: np.ndarray) -> None:
    unit: Any = "D" if np.ptp(microseconds) > 4e11 else "m"
    ticks = microseconds.min() + np.ptp(microseconds) * np.array([0.15, 0.5, 0.85])
    axis.set_ticks(ticks, [text[-11:] for text in np.datetime_as_string(ticks.astype("M8[us]"), unit)])


@chart
def effect_curve(axes: Axes, panel: Panel, scale: Scale, ends: tuple[float, float]) -> None:
    """A number's effect runs up the chart and a category's across it, both between `ends`."""
    axes.get_figure(root=True).set_size_inches(3.3, 2.2)  # type: ignore[union-attr]
    axes.tick_params(labelsize=9)
    if panel.categories is not None:
        if len(panel.effects) == 1:
            axes.barh(panel.values, panel.effects[0], 0.65, color=BLUE)
        else:
            for effects, colour in zip(panel.effects, PALETTE, strict=False):
                axes.plot(effects, panel.values, "o", color=colour, markersize=5)
        axes.set_yticks(panel.values, [_short(name, 16) for name in panel.categories])
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.grid(False, axis="y")
        axes.set(xlim=ends, ylim=(len(panel.values) - 0.3, -0.7))
        _mark_effects(axes.xaxis, scale, *ends)
        return
    axes.axhline(0, color=GREY, linewidth=0.8)
    for effects, colour in zip(panel.effects, PALETTE, strict=False):
        axes.plot(panel.values, effects, "o-" if len(effects) < 8 else "-", color=colour, linewidth=1.8, markersize=3)
    axes.set_ylim(ends)
    _mark_effects(axes.yaxis, scale, *ends)
    if panel.is_date:
        _mark_dates(axes.xaxis, panel.values)
        axes.tick_params("x", labelsize=7.5)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=not (panel.values % 1).any()))
        is_large = np.abs(panel.values).max() >= 1e4
        axes.xaxis.set_major_formatter(FuncFormatter(_number) if is_large else "{x:.10g}")
    if panel.gap is not None:
        side = axes.inset_axes((1.07, 0, 0.08, 1), xlim=(-1, 1), ylim=ends, yticks=[], frameon=False)
        side.scatter(np.zeros(len(panel.gap)), panel.gap, 25, PALETTE[: len(panel.gap)], marker="D", zorder=3)
        side.axhline(0, color=GREY, linewidth=0.8)
        side.set_xticks([0], ["gap"], fontsize=9)


def _mark_feature(axis: Any, of: Axis) -> None:
    axis.set_label_text(_short(of.name, 34))
    if of.categories is not None:
        slanted = axis.axis_name == "x" and len(of.categories) * max(map(len, of.categories)) > 36
        style: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
        axis.set_ticks(range(len(of.categories)), [_short(name, 14) for name in of.categories], **style)
    elif of.is_date:
        _mark_dates(axis, of.edges)
    else:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(_number))


@chart
def decision_map(axes: Axes, found: Regions, classes: Sequence[str] | None, label: str) -> None:
    x, y, answers, outcomes = found
    axes.get_figure(root=True).set_figheight(4.3)  # type: ignore[union-attr]
    box: Any = {"extent": (*x.edges[[0, -1]], *y.edges[[0, -1]]), "origin": "lower", "aspect": "auto"}
    dot: Any = {"s": 13 if len(outcomes) > 200 else 30, "edgecolors": "white", "linewidths": 0.4}
    if classes is None:
        colours: Any = {"cmap": "viridis", "norm": Normalize(*np.quantile(outcomes, [0.02, 0.98]))}
        axes.imshow(answers, alpha=0.6, interpolation="nearest", **box, **colours)
        dots = axes.scatter(x.dots, y.dots, c=outcomes, **dot, **colours)
        bar = axes.figure.colorbar(dots, location="top", format=FuncFormatter(_number), ticks=MaxNLocator(5), aspect=35)
        bar.set_label(_short(label, 34))
    else:
        # The commonest classes get a colour each, and any others share grey.
        sizes = np.bincount(outcomes, minlength=len(classes))
        named = np.argsort(-sizes, kind="stable")[: len(COLOURS) + (len(classes) == len(COLOURS) + 1)]
        named = np.sort(named) if len(named) > 2 else named
        slot = np.full(len(classes), len(COLOURS))
        slot[named] = np.arange(len(named))
        painted = np.ma.masked_array(slot[np.nan_to_num(answers).astype(np.intp)], np.isnan(answers))
        limits: Any = {"vmin": -0.5, "vmax": len(PALETTE) - 0.5}
        axes.imshow(painted, ListedColormap(PALETTE), alpha=0.22, interpolation="nearest", **box, **limits)
        labels, handles = [_short(classes[code], 13) for code in named], []
        if len(classes) > len(named):
            labels.append("others")
        for place in range(len(labels)):
            own = slot[outcomes] == place
            axes.scatter(x.dots[own], y.dots[own], color=PALETTE[place], marker=MARKERS[place], **dot)
            handles.append(Line2D([], [], color=PALETTE[place], marker=MARKERS[place], linestyle=""))
        _legend(axes, handles, labels)
    axes.set(xlim=x.edges[[0, -1]], ylim=y.edges[[0, -1]])
    axes.grid(False)
    _mark_feature(axes.xaxis, x)
    _mark_feature(axes.yaxis, y)
