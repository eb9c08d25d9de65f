"""Learning to order the rows of each group."""

import dataclasses
from typing import ClassVar

import numpy as np

from jaxboost.data.arrays import Array, ColumnLike, TableLike
from jaxboost.data.dataset import Dataset
from jaxboost.data.groups import group_numbers
from jaxboost.data.rows import checked_scores
from jaxboost.estimators.base import JaxBoostEstimator, LossLike, Rows
from jaxboost.estimators.targets import is_bare
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.selection.measures import ndcg


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostRanker(JaxBoostEstimator):
    """Boosted trees for ranking. It takes every field of `Config`, and those of `JaxBoostEstimator`.

    `fit` needs `groups`: each row's query id, of any type and in any order. y is the row's relevance.

    Attributes:
        loss: "lambdarank", "pairwise", "listwise", a `Loss`, or a function `fn(raw, y, where, **named)` of one group.
        model_: The fitted `Model`.
    """

    loss: LossLike = "lambdarank"

    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"groups": True, "offset": True}

    def _loss_for(self, y: Array) -> Loss:
        loss = super()._loss_for(y)
        return dataclasses.replace(loss, over="group") if is_bare(self.loss) else loss

    def _dataset(self, rows: Rows, like: Dataset | Model | None = None) -> Dataset:
        _require(rows.groups, "groups_val" if isinstance(like, Dataset) else "groups")
        return super()._dataset(rows, like)

    def predict(self, X: TableLike, *, offset: ColumnLike = None) -> np.ndarray:
        """(rows,) scores: within a group, the highest comes first."""
        return self._predictions(X, offset)

    def score(self, X: TableLike, y: ColumnLike, *, groups: ColumnLike = None, offset: ColumnLike = None) -> float:
        """The mean NDCG of the groups that have a relevant row, at `loss_params["k"]` if that is set."""
        _require(groups, "groups")
        self._check_scored(Rows(X, y, offset=offset, groups=groups))
        scores = self.predict(X, offset=offset)
        relevance = np.asarray(checked_scores(y, "y", len(scores), None), float).reshape(len(scores))
        if relevance.min() < 0 or not relevance.any():
            raise ValueError("NDCG needs a relevance y of 0 or more in every row, and above 0 in some.")
        group = group_numbers(groups, len(scores), None)
        k = (self._loss_for(relevance).params or {}).get("k", np.inf)
        return float(ndcg(scores, relevance, np.ones(len(scores)), group, k))


def _require(groups: ColumnLike, name: str) -> None:
    if groups is None:
        raise ValueError(
            f"A ranker needs {name}=, the query id of each row. In cross-validation, pass it after "
            "sklearn.set_config(enable_metadata_routing=True), or it reaches only the splitter."
        )
