"""Pictures of models and losses. Each draws on `ax`, or on a new figure, and returns the Axes. Needs matplotlib."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxboost.boosting.inspect import working_derivatives
from jaxboost.config import Feature
from jaxboost.data.arrays import ColumnLike, TableLike
from jaxboost.data.schema import Column, labels, position
from jaxboost.explain import summaries
from jaxboost.explain.dependence import dependence
from jaxboost.kernels.layout import Array
from jaxboost.losses import Loss, as_loss, derivatives
from jaxboost.losses.loss import LossLike
from jaxboost.losses.supplied import stand_ins
from jaxboost.model.model import Model, as_model
from jaxboost.model.nodes import Nodes
from jaxboost.model.recode import unordered
from jaxboost.model.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

__all__ = ["importances", "learning_curves", "loss", "partial_dependence", "tree"]

_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}  # users' names are text, never markup
_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}  # a legend that hides no curve
_MOST_OUTPUTS = 10  # matplotlib's default cycle has so many colours
_NANOSECONDS_PER_SECOND = 1e9
_LOSS_POINTS = 256
_LEAST_SCORE_RANGE = 4  # to each side of the centre: a sigmoid goes from 0.02 to 0.98

# A tree's picture. Lengths are in inches, and those of text in characters.
_LEVEL_WIDTH = 2.8
_BRANCH_HEIGHT = 0.7
_MARGIN_HEIGHT = 0.4
_BOX_WIDTH = 36
_LONGEST_CONDITION = 96
_LEAF_COLOR = "#e3f1df"
_SPLIT_COLOR = "#deebf7"
_HIDDEN_COLOR = "#eeeeee"


def learning_curves(model: Model, metric: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """The training and validation loss, or a recorded metric, after each round; and the round that was kept."""
    model = as_model(model)
    model.check()
    if not model.history:
        raise ValueError("This model has no history, since it was not made by fit.")
    curves = {name: values for name, values in model.history.items() if name.partition("_")[2] == (metric or "")}
    if not curves:
        raise ValueError(f"The model's history has no metric {metric!r}. It has {list(model.history)}.")
    ax = _axes(ax)
    for name, values in curves.items():
        ax.plot(np.asarray(values), label=name.partition("_")[0])
    if model.n_rounds < max(map(len, curves.values())) - 1:
        ax.axvline(model.n_rounds, color="gray", linestyle=":", label=f"kept: round {model.n_rounds}")
    ax.set_xlabel("round")
    ax.set_ylabel(_short(metric or "mean loss"), **_VERBATIM)
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def importances(
    model: Model, kind: summaries.Kind = "gain", *, max_features: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """Bars for the most important features, the largest on top."""
    model = as_model(model)
    if max_features < 1:
        raise ValueError(f"max_features must be at least 1, but is {max_features}.")
    totals = summaries.importances(model, kind)
    names = labels(model.columns)
    order = np.argsort(-totals, kind="stable")[:max_features][::-1]
    ax = _axes(ax)
    ax.barh(range(len(order)), totals[order])
    ax.set_yticks(range(len(order)), [_short(names[feature]) for feature in order], **_VERBATIM)
    ax.set_xlabel("splits" if kind == "count" else f"total {kind}")
    return ax


def tree(model: Model, round: int = 0, *, output: int = 0, max_depth: int = 3, ax: "Axes | None" = None) -> "Axes":
    """The top `max_depth` levels of splits of one round's tree. `output` picks among one tree for each output."""
    model = as_model(model)
    nodes = model.nodes()
    if not (0 <= round < model.n_rounds and 0 <= output < nodes.n_outputs):
        raise ValueError(
            f"The model has {model.n_rounds} rounds and {nodes.n_outputs} outputs, counted from 0, so there is no tree "
            f"for round {round} and output {output}."
        )
    width = nodes.values.shape[1]
    root = (round * nodes.n_outputs + output) // width
    heights = _tree_layout(nodes, root, max_depth)
    n_levels = nodes.depth[list(heights)].max() + 1
    n_branches = 1 - min(heights.values())
    ax = _axes(ax, figsize=(_LEVEL_WIDTH * n_levels, _MARGIN_HEIGHT + _BRANCH_HEIGHT * n_branches))
    for node, height in heights.items():
        centre = (nodes.depth[node], height)
        if nodes.feature[node] < 0:
            _draw_box(ax, centre, _leaf_text(nodes, node), _LEAF_COLOR)
        elif nodes.children[node, 0] in heights:
            _draw_box(ax, centre, _split_text(nodes, node), _SPLIT_COLOR)
            _draw_branches(ax, nodes, node, heights)
        else:
            _draw_box(ax, centre, f"more splits\ncover {nodes.cover[node]:.6g}", _HIDDEN_COLOR)
    ax.set(xlim=(-0.5, n_levels - 0.5), ylim=(0.5 - n_branches, 0.5))
    ax.set_axis_off()
    return ax


def _draw_box(ax: "Axes", centre: tuple[float, float], text: str, color: str) -> None:
    box = {"boxstyle": "round", "facecolor": color, "edgecolor": "gray"}
    ax.text(*centre, text, ha="center", va="center", color="black", fontsize=8, bbox=box, **_VERBATIM)


def _draw_branches(ax: "Axes", nodes: Nodes, node: int, heights: dict[int, float]) -> None:
    """The lines from a split to its children, with "yes" written above the left one and "no" below the right one."""
    x = nodes.depth[node]
    for is_left, child in zip((True, False), nodes.children[node], strict=True):
        answer = "yes" if is_left else "no"
        if nodes.missing_left[node] == is_left:
            answer += " or missing"
        offset = (3, 2) if is_left else (3, -8)
        ax.plot([x, x, x + 1], [heights[node], heights[child], heights[child]], color="gray", linewidth=1)
        ax.annotate(answer, (x, heights[child]), offset, textcoords="offset points", fontsize=7)


def _tree_layout(nodes: Nodes, root: int, max_depth: int) -> dict[int, float]:
    """The height of each node that is shown. Ends of branches lie at 0, -1, ..., and a split between its children."""
    heights: dict[int, float] = {}

    def place(node: int, top: int) -> int:
        """Place a subtree from the height `top` down, and return the next free height."""
        if nodes.feature[node] < 0 or nodes.depth[node] >= max_depth:
            heights[node] = top
            return top - 1
        left, right = nodes.children[node].tolist()
        top = place(left, top)
        top = place(right, top)
        heights[node] = (heights[left] + heights[right]) / 2
        return top

    place(root, 0)
    return heights


def _split_text(nodes: Nodes, node: int) -> str:
    name = _short(labels(nodes.columns)[nodes.feature[node]])
    condition = _short(summaries.brief_condition(nodes, node, most_categories=4), _LONGEST_CONDITION)
    return f"{name}\n{textwrap.fill(condition, _BOX_WIDTH)}"


def _leaf_text(nodes: Nodes, node: int) -> str:
    values = ", ".join(f"{value:.4g}" for value in nodes.values[node])
    return f"{_short(values, _BOX_WIDTH)}\ncover {nodes.cover[node]:.6g}"


def partial_dependence(
    model: Model,
    X: TableLike,
    feature: Feature | Sequence[Feature],
    *,
    weight: ColumnLike = None,
    raw: bool = False,
    output: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean prediction over at most 500 rows of X, as a feature is set to each of its values in turn.

    A number takes its quantiles, without outliers that would stretch the axis. A category takes its 20 most common
    values.

    Args:
        model: A fitted model.
        X: Rows, as for `Model.predict`.
        feature: A name or a position, for curves; or a pair of them, for a map of colours.
        weight: (rows,) how much each row counts, in the mean and in the choice of values.
        raw: Show the raw score instead.
        output: The output to show. By default each of the first 10 has a curve, and a map shows the first.
        ax: Where to draw.
    """
    model = unordered(as_model(model))
    given = feature if isinstance(feature, tuple | list) else [feature]
    features = [position([column.name for column in model.columns], each, "feature") for each in given]
    if not 1 <= len(set(features)) == len(features) <= 2:
        raise ValueError(f"feature must be one feature or two different ones, but is {feature!r}.")
    grids, means = dependence(model, X, features, weight, raw=raw)
    if output is not None and not 0 <= output < means.shape[-1]:
        raise ValueError(f"output must be from 0 to {means.shape[-1] - 1}, but is {output}.")

    ax = _axes(ax)
    names = labels(model.columns)
    places = [
        _set_up_axis(axis, names[index], model.columns[index], grid)
        for axis, index, grid in zip((ax.xaxis, ax.yaxis), features, grids, strict=False)
    ]
    title = "mean raw score" if raw else "mean prediction"
    if len(features) == 2:
        colours = ax.pcolormesh(*places, means[..., output or 0].T, shading="nearest")
        ax.figure.colorbar(colours, ax=ax, label=title)
        return ax
    curves = means[:, :_MOST_OUTPUTS] if output is None else means[:, output]
    lines = ax.plot(places[0], curves, "o" if model.columns[features[0]].kind == "category" else ".-")
    ax.set_ylabel(title)
    if len(lines) > 1:
        ax.legend(lines, [f"output {index}" for index in range(len(lines))], **_BESIDE)
    return ax


def _set_up_axis(axis: "Axis", name: str, column: Column, grid: np.ndarray) -> np.ndarray:
    """Label an axis in the column's own terms, and return where on it the values that trees see lie."""
    is_horizontal = axis is axis.axes.xaxis
    unit = " (seconds)" if column.kind == "duration" else ""
    axis.set_label_text(_short(name, most=60) + unit, **_VERBATIM)
    if column.kind == "category":
        ticks = [_short(str(column.categories[int(code)])) for code in grid]
        rotation = 45 if is_horizontal else 0
        axis.set_ticks(range(len(grid)), ticks, rotation=rotation, ha="right", rotation_mode="anchor", **_VERBATIM)
        return np.arange(len(grid))
    if column.kind == "datetime":
        axis.set_tick_params(labelrotation=90 if is_horizontal else 0)
        return (grid.astype(np.int64) + column.origin).astype("datetime64[ns]")
    return (grid + float(column.origin)) / (_NANOSECONDS_PER_SECOND if column.kind == "duration" else 1)


def loss(
    loss: LossLike,
    y: ArrayLike,
    raw: ArrayLike | None = None,
    *,
    output: int = 0,
    ax: "Axes | None" = None,
    **named: Any,
) -> "Axes":
    """One row's loss against its raw score, with the exact g and h and, dashed, those that trees are grown on.

    The dashed curves are what `method="auto"` makes of a data set whose rows have the plotted scores.

    Args:
        loss: A function, a `Loss` or a built-in's name.
        y: The row's target.
        raw: (points,) scores to plot at, by default a range around the target, or around 0 if the loss has a link.
            With several outputs, the others stay at that centre; or give them all, as (points, outputs).
        output: The output to vary.
        ax: Where to draw.
        named: The row's `extra` columns, or values for the loss's parameters.
    """
    loss = as_loss(loss)
    if loss.over != "row":
        raise ValueError(f"Only the loss of one row can be plotted, but this one is over a {loss.over}.")
    params = {**(loss.params or {}), **named}
    loss = dataclasses.replace(loss, params=params)
    target = jnp.asarray(y, float)
    scores = _scores(loss, np.asarray(target), raw, output)
    targets = jnp.broadcast_to(target, (len(scores), *target.shape))
    method, used_g, used_h = working_derivatives(loss, scores, targets)  # first, as it explains what is not a loss
    g, h = derivatives(loss, scores, targets)
    supplied = stand_ins(loss, target.shape)
    value = jax.vmap(lambda score: loss.fn(score, target, **params, **supplied))(jnp.asarray(scores, float))

    def of_output(array: Array) -> np.ndarray:
        """(points,) from (points,), (points, outputs) or (points, outputs, outputs)."""
        values = np.asarray(array)
        while values.ndim > 1:
            values = values[..., output]
        return values

    ax = _axes(ax)
    ax.axhline(0, color="gray", linewidth=0.5)
    ax.plot(of_output(scores), value, color="C7", label="loss")
    for name, color, exact, used in (("g", "C0", g, used_g), ("h", "C1", h, used_h)):
        ax.plot(of_output(scores), of_output(exact), color=color, linewidth=4, alpha=0.35, label=name)
        ax.plot(of_output(scores), of_output(used), color=color, linestyle="--", label=f"{name} used ({method})")
    ax.set_xlabel("raw score" if loss.n_outputs is None else f"raw score of output {output}")
    ax.legend(**_BESIDE)
    return ax


def _scores(loss: Loss, target: np.ndarray, raw: ArrayLike | None, output: int) -> np.ndarray:
    """The scores to plot at: (points,) or (points, outputs)."""
    shape = () if loss.n_outputs is None else (loss.n_outputs,)
    outputs = loss.n_outputs or 1
    if not 0 <= output < outputs:
        raise ValueError(f"output must be from 0 to {outputs - 1}, but is {output}.")
    is_on_target = loss.inverse_link in ("identity", "sort") and target.shape in ((), shape)
    centre = np.broadcast_to(target if is_on_target else 0.0, outputs).astype(float)
    if raw is None:
        reach = max(_LEAST_SCORE_RANGE, abs(centre[output]) / 2)
        raw = centre[output] + reach * np.linspace(-1, 1, _LOSS_POINTS)
    grid = np.asarray(raw, float)
    if grid.ndim == 1:
        return np.where(np.arange(outputs) == output, grid[:, None], centre).reshape(len(grid), *shape)
    if not grid.ndim or grid.shape[1:] != shape:
        raise ValueError(f"raw must list scores of the shape {shape}, or one number each, but has shape {grid.shape}.")
    return grid


def _axes(ax: "Axes | None", figsize: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    _, ax = pyplot.subplots(layout="constrained", figsize=figsize)
    return ax


def _short(text: str, most: int = 30) -> str:
    """One line of printable characters."""
    text = printable(text[: most + 1])
    return text if len(text) <= most else text[: most - 1] + "…"
