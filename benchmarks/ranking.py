"""Cross-validated NDCG@10 and concordance, beside XGBoost's and LightGBM's.

    python benchmarks/ranking.py DATA_FOLDER

The folder holds lambdarank.parquet and flchain.parquet. Every library keeps its default settings.
"""

import argparse
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GroupKFold, KFold

import jaxboost as jb


def ndcg_at_10(relevance, scores, query):
    """The mean over queries that have two rows or more, one of them relevant."""
    queries = [query == one for one in np.unique(query)]
    useful = [rows for rows in queries if rows.sum() > 1 and relevance[rows].any()]
    return np.mean([ndcg_score([2.0 ** relevance[rows] - 1], [scores[rows]], k=10) for rows in useful])


def concordance(time, event, hazard):
    """Harrell's C: of the pairs whose order is known, the share in which the first to fail has the higher hazard."""
    is_known = event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))
    return (np.sign(hazard[:, None] - hazard)[is_known].mean() + 1) / 2


def ranking(folder, seed, losses):
    frame = pd.read_parquet(folder / "lambdarank.parquet").sort_values("qid", kind="stable")
    X, y, query = frame.filter(regex=r"^f\d").to_numpy(), frame["relevance"].to_numpy(), frame["qid"].to_numpy()
    for train, test in GroupKFold(5, shuffle=True, random_state=seed).split(X, groups=query):
        fitted = {"xgboost rank:ndcg": xgboost.XGBRanker().fit(X[train], y[train], qid=query[train])}
        sizes = np.unique(query[train], return_counts=True)[1]
        fitted["lightgbm lambdarank"] = lightgbm.LGBMRanker(verbose=-1).fit(X[train], y[train], group=sizes)
        for loss in losses:
            ranker = jb.JaxBoostRanker(loss=loss)
            fitted[f"jaxboost {loss}"] = ranker.fit(X[train], y[train], groups=query[train])
        yield {name: ndcg_at_10(y[test], model.predict(X[test]), query[test]) for name, model in fitted.items()}


def survival(folder, seed):
    frame = pd.read_parquet(folder / "flchain.parquet").astype({"sex": "category"})
    time, event = frame.pop("futime").to_numpy() + 1, frame.pop("death").to_numpy() > 0  # XGBoost cannot censor a 0
    for train, test in KFold(5, shuffle=True, random_state=seed).split(frame):
        X, signed = frame.iloc[train], np.where(event, time, -time)[train]
        theirs = xgboost.XGBRegressor(objective="survival:cox", enable_categorical=True).fit(X, signed)
        ours = jb.JaxBoostRegressor(loss="cox").fit(X, time[train], extra={"event": event[train]})
        fitted = {"xgboost survival:cox": theirs, "jaxboost cox": ours}
        yield {name: concordance(time[test], event[test], m.predict(frame.iloc[test])) for name, m in fitted.items()}


def report(title, folds):
    scores = pd.DataFrame(folds)
    gap = scores.sub(scores.iloc[:, 0], axis=0)
    summary = pd.DataFrame({"mean": scores.mean(), "less XGBoost's": gap.mean(), "sd of that over folds": gap.std()})
    print(f"{title}, {len(scores)} folds\n{summary.round(4)}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=2, help="of five-fold cross-validation")
    parser.add_argument("--losses", nargs="+", default=["lambdarank"])
    given = parser.parse_args()
    seeds = range(given.repeats)
    report("flchain: concordance", [fold for seed in seeds for fold in survival(given.folder, seed)])
    report("lambdarank: NDCG@10", [fold for seed in seeds for fold in ranking(given.folder, seed, given.losses)])
