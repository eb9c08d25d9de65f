"""Learning to order the rows of each group."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import check_consistent_length

from jaxboost.data.cells import factorize
from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import checked_scores
from jaxboost.estimators.base import JaxBoostEstimator
from jaxboost.estimators.targets import is_bare
from jaxboost.losses.loss import Loss


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostRanker(JaxBoostEstimator):
    """Boosted trees for ranking. It takes every field of `Config`, and `loss_params`, `max_bins` and `categorical`.

    `fit` needs `groups`: each row's query id, of any type and in any order. y is the row's relevance.

    Attributes:
        loss: "lambdarank", "pairwise", "listwise", a `Loss`, or a function `fn(raw, y, where, **named)` of one group.
        model_: The fitted `Model`.
    """

    loss: Any = "lambdarank"

    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"groups": True, "offset": True}

    def _loss_for(self, y: Any) -> Loss:
        loss = super()._loss_for(y)
        return dataclasses.replace(loss, over="group") if is_bare(self.loss) else loss

    def _dataset(self, X: Any, y: Any, weight: Any = None, **named: Any) -> Dataset:
        _require(named["groups"], "groups_val" if isinstance(named["like"], Dataset) else "groups")
        return super()._dataset(X, y, weight, **named)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """(rows,) scores: within a group, the highest comes first."""
        return np.asarray(self._model_for(X).predict(X, offset=offset), np.float64)

    def score(self, X: Any, y: Any, *, groups: Any = None, offset: Any = None) -> float:
        """The mean NDCG of the groups that have a relevant row, at `loss_params["k"]` if that is set."""
        _require(groups, "groups")
        self._warn_if_left_out(offset=offset)
        scores, params = self.predict(X, offset=offset), self._loss_for(y).params or {}
        relevance = np.asarray(checked_scores(y, "y", len(scores), None), float).reshape(len(scores))
        if relevance.min() < 0 or not relevance.any():
            raise ValueError("NDCG needs a relevance y of 0 or more in every row, and above 0 in some.")
        check_consistent_length(scores, groups)
        group, gain = factorize(np.ravel(groups).tolist())[0], 2**relevance - 1
        found, best = (_discounted_gain(gain, order, group, params.get("k", np.inf)) for order in (scores, gain))
        return float(np.mean(found[best > 0] / best[best > 0]))


def _require(groups: Any, name: str) -> None:
    if groups is None:
        raise ValueError(
            f"A ranker needs {name}=, the query id of each row. In cross-validation, pass it after "
            "sklearn.set_config(enable_metadata_routing=True), or it reaches only the splitter."
        )


def _discounted_gain(gain: np.ndarray, scores: np.ndarray, group: np.ndarray, k: float) -> np.ndarray:
    """(groups,) DCG at k. Tied rows share their discounts, so that the order of the input cannot help."""
    order = np.lexsort((-scores, group))
    gain, scores, group = gain[order], scores[order], group[order]
    rank = np.arange(len(group)) - np.searchsorted(group, group)
    tie = np.cumsum((rank == 0) | (scores != np.roll(scores, 1))) - 1
    discount = np.bincount(tie, (rank < k) / np.log2(2 + rank)) / np.bincount(tie)
    return np.bincount(group, gain * discount[tie])
