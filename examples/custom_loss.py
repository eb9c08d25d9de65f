"""Train on a loss that no library ships: predicting a patient's disease too low costs three times as much."""

import jax.numpy as jnp
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import jaxboost as jb


def too_low_costs_more(raw, y, ratio=3.0):
    return jnp.maximum(ratio * (y - raw), raw - y)


def main():
    X, X_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
    data, config = jb.dataset(X, y), jb.Config(n_estimators=40, max_depth=3)
    model = jb.fit(too_low_costs_more, data, config)
    predictions = {
        "the best constant": model.intercept,
        "trees on squared error": jb.fit("squared", data, config).predict(X_test),
        "trees on the cost itself": model.predict(X_test),
    }
    costs = {name: float(too_low_costs_more(scores, y_test).mean()) for name, scores in predictions.items()}
    for name, cost in costs.items():
        print(f"Test cost of {name}: {cost:.1f}")
    return costs


if __name__ == "__main__":
    main()
