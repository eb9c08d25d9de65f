"""Train a dose-response curve together with trees, which stand for everything else about a patient.

Sicker patients get higher doses, so a curve that is fitted alone makes the drug look weak. Here the curve
is the trees' offset, and its parameters follow the gradient of the validation loss through the whole fit.
"""

import dataclasses

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy.optimize import curve_fit

import jaxboost as jb

TRUTH = np.array([3.0, 1.0])


def response(dose, most, half_dose):
    return most * dose / (dose + half_dose)


def patients(rng, rows):
    X = rng.normal(size=(rows, 4))
    sickness = np.tanh(2 * X[:, 0]) + (X[:, 1] > 0) * (X[:, 2] > 0)
    dose = np.exp(0.3 * sickness + rng.normal(size=rows))
    return X, dose, response(dose, *TRUTH) - sickness + 0.3 * rng.normal(size=rows)


def main(rows=2000, steps=100, picture="joint_model.png"):
    """The curve's parameters and the test error of curve plus trees, fitted one after the other and jointly."""
    rng = np.random.default_rng(0)
    (X, dose, y), valid, test = (patients(rng, rows) for _ in range(3))
    data = jb.dataset(X, y)

    @jax.jit
    @jax.value_and_grad
    def error(log_curve, X_new, dose_new, y_new):
        curve = jnp.exp(log_curve)
        train = dataclasses.replace(data, offset=response(dose, *curve))
        model = jb.fit("squared", train, jb.Config(n_estimators=60, max_depth=3))
        return jnp.mean((model.predict(X_new, offset=response(dose_new, *curve)) - y_new) ** 2)

    alone = curve_fit(lambda dose, base, *curve: base + response(dose, *curve), dose, y, np.ones(3))[0][1:]
    optimiser, log_curve = optax.adam(optax.cosine_decay_schedule(0.1, steps)), jnp.log(alone)
    state = optimiser.init(log_curve)
    for _ in range(steps):
        change, state = optimiser.update(error(log_curve, *valid)[1], state)
        log_curve += change
    curves = {"curve first, then trees": alone, "jointly": np.exp(log_curve)}
    results = {name: (curve, float(error(jnp.log(curve), *test)[0])) for name, curve in curves.items()}

    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    doses = np.linspace(0, 8, 100)
    for name, (curve, squared) in results.items():
        print(f"{name}: most {curve[0]:.2f}, half dose {curve[1]:.2f}, test squared error {squared:.3f}")
        axes.plot(doses, response(doses, *curve), label=name)
    axes.plot(doses, response(doses, *TRUTH), "k:", label="true curve")
    axes.set(xlabel="dose", ylabel="response")
    axes.legend()
    figure.savefig(picture, dpi=90)
    plt.close(figure)
    return results


if __name__ == "__main__":
    main()
