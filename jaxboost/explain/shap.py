"""SHAP values: how much each feature moved each row's raw score away from the average."""

import functools
from collections.abc import Callable

import numpy as np

from jaxboost.data import records
from jaxboost.data.arrays import TableLike
from jaxboost.data.table import Table
from jaxboost.model.model import Model, as_model
from jaxboost.model.nodes import Nodes

_ROWS_PER_CALL = 2**15  # Ctrl-C is heard between calls
_LEAST_ROWS_PER_THREAD = 32
_CELLS_PER_READ = 2**22  # of the table that one thread holds at once: 32 MB of float64
_MOST_BLOCKS_PER_READ = 16


def shap_values(model: Model, X: TableLike, *, n_rounds: int | None = None, n_jobs: int | None = None) -> np.ndarray:
    """Exact path-dependent TreeSHAP values, which add up to `model.predict_raw(X)` along the last axis.

    A feature that is left out is averaged over the branches of its splits, in proportion to their cover. A split that
    no training weight reached counts its branches equally.

    Args:
        model: A fitted model.
        X: Rows, as for `Model.predict`.
        n_rounds: Explain only the first rounds.
        n_jobs: Threads. None uses every core.

    Returns:
        (rows, features + 1) float64 with the base value last, or (rows, outputs, features + 1).
    """
    return _explain(as_model(model), X, n_rounds, n_jobs, feature_axes=1)


def shap_interactions(
    model: Model, X: TableLike, *, n_rounds: int | None = None, n_jobs: int | None = None
) -> np.ndarray:
    """Exact SHAP interaction values, laid out as XGBoost's `pred_interactions`. The arguments are as in `shap_values`.

    Entries [i, j] and [j, i] each hold half of what two features do together, and [i, i] holds what is left to feature
    i alone. Summing over the last axis gives `shap_values`.

    Returns:
        (rows, features + 1, features + 1) float64 with the base value in the last corner, or (rows, outputs, ...).
    """
    return _explain(as_model(model), X, n_rounds, n_jobs, feature_axes=2)


def _explain(model: Model, X: TableLike, n_rounds: int | None, n_jobs: int | None, feature_axes: int) -> np.ndarray:
    from jaxboost.kernels.cpu.runtime.threads import in_parallel

    nodes = model.nodes(n_rounds)
    table = records.read(X, model.columns)
    share = _cover_shares(nodes)
    out = np.zeros((table.n_rows, nodes.n_outputs, *[len(model.columns) + 1] * feature_axes))
    base = out[..., -1] if feature_axes == 1 else out[..., -1, -1]
    base[:] = _expected_value(nodes, share) + model.intercept
    explain = _explainer(nodes, share, table, out)
    for first in range(0, table.n_rows, _ROWS_PER_CALL):
        size = min(_ROWS_PER_CALL, table.n_rows - first)
        in_parallel(functools.partial(explain, first), size, _LEAST_ROWS_PER_THREAD, n_jobs)
    return out if np.ndim(model.intercept) else out[:, 0]


def _cover_shares(nodes: Nodes) -> np.ndarray:
    """(nodes,) the part of its parent's cover that each node has: 1 for a root, and ½ if the parent has none."""
    siblings = nodes.children[nodes.feature >= 0]
    covers = nodes.cover[siblings]
    totals = covers.sum(1, keepdims=True)
    share = np.ones(len(nodes.feature))
    share[siblings] = np.divide(covers, totals, out=np.full(covers.shape, 0.5), where=totals > 0)
    return share


def _expected_value(nodes: Nodes, share: np.ndarray) -> np.ndarray:
    """(outputs,) the mean of the trees' sum, if rows take each branch by its share."""
    splits = np.flatnonzero(nodes.feature >= 0)
    level_starts = np.flatnonzero(np.diff(nodes.depth[splits])) + 1
    probability = share.copy()
    for parents in np.split(splits, level_starts):
        probability[nodes.children[parents]] *= probability[parents, None]
    outputs = nodes.output[nodes.tree, None] + np.arange(nodes.values.shape[1])
    return np.bincount(outputs.ravel(), (probability[:, None] * nodes.values).ravel(), nodes.n_outputs)


def _explainer(nodes: Nodes, share: np.ndarray, table: Table, out: np.ndarray) -> Callable[[int, int, int], None]:
    """A function that fills in the features' values for the rows from `first + start` to `first + stop`."""
    from jaxboost.kernels.cpu.predict.shap import BLOCK, Forest, add_contributions, quadrature

    # The kernel sees only the features that are split on, so its buffers stay small on a wide table.
    used = np.unique(nodes.feature[nodes.feature >= 0])
    feature = np.where(nodes.feature < 0, -1, np.searchsorted(used, nodes.feature))
    tests = (feature, nodes.categorical, nodes.threshold, nodes.left_set, nodes.sets, nodes.missing_left)
    forests = [Forest(*tests, nodes.children, share, value) for value in np.ascontiguousarray(nodes.values.T)]
    width = len(forests)
    roots = [nodes.roots[nodes.output == output // width] for output in range(nodes.n_outputs)]
    rule = quadrature(min(len(used), nodes.depth.max(initial=0)))
    rows_per_read = max(1, min(_MOST_BLOCKS_PER_READ * BLOCK, _CELLS_PER_READ // out.shape[-1]))
    paired = len(used) if out.ndim == 4 else 0
    rows_per_block = max(1, min(BLOCK, _CELLS_PER_READ // max(1, paired**2)))

    def explain_block(rows: np.ndarray, into: np.ndarray) -> None:
        x = np.array(rows.T, np.float64, order="C")
        for output in range(nodes.n_outputs):
            contributions = np.zeros_like(x)
            pairs = np.zeros((paired, paired, len(rows)))
            add_contributions(x, forests[output % width], roots[output], rule, contributions, pairs)
            if out.ndim == 3:
                into[:, output, used] = contributions.T
            else:
                pairs = pairs + pairs.swapaxes(0, 1)
                pairs[np.diag_indices(paired)] = contributions - pairs.sum(1)
                into[:, output, used[:, None], used] = pairs.T

    def explain(first: int, start: int, stop: int) -> None:
        for read_at in range(first + start, first + stop, rows_per_read):
            rows = table.block(read_at, min(read_at + rows_per_read, first + stop))[:, used]
            into = out[read_at : read_at + len(rows)]
            for at in range(0, len(rows), rows_per_block):
                block = slice(at, at + rows_per_block)
                explain_block(rows[block], into[block])

    return explain
