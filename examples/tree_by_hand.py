"""One split worked through by hand beside the library's, and a model built without any fitting."""

import numpy as np

import jaxboost as jb


def one_split():
    x, y, l2 = np.array([1, 2, 3, 4]), np.array([0, 0, 1, 1]), 1.0
    g, h = 0.5 - y, np.full(4, 0.25)  # log loss at the intercept, where p = ½

    def score(rows):
        return g[rows].sum() ** 2 / (h[rows].sum() + l2)

    gains = {cut: (score(x < cut) + score(x > cut) - score(x > 0)) / 2 for cut in (1.5, 2.5, 3.5)}
    for cut, gain in gains.items():
        print(f"By hand, x <= {cut} gains {gain:.3f}")
    config = jb.Config(n_estimators=1, learning_rate=1, reg_lambda=l2, min_child_weight=0, method="newton")
    tree = jb.fit("logistic", jb.dataset(x[:, None], y), config).trees[0]
    print(f"The library's split gains {tree.levels[0].gain[0]:.3f}:\n{tree}\n")
    return gains, tree


def two_trees():
    """Does someone like computer games?"""
    by_age = jb.Tree.split("age", 14.5, jb.Tree.split("male", 0.5, 0.1, 2.0), -1.0)
    by_habit = jb.Tree.split("daily_use", 0.5, -0.9, 0.9)
    model = jb.Model.from_trees([by_age, by_habit], columns=["age", "male", "daily_use"])
    boy, grandfather = model.predict([[10, 1, 1], [70, 1, 0]])
    print(f"{by_age}\n{by_habit}\nA boy scores {boy:.1f}, and a grandfather {grandfather:.1f}")
    return boy, grandfather


if __name__ == "__main__":
    one_split()
    two_trees()
