import pickle

import numpy as np
import pytest

from jaxboost import losses
from jaxboost.losses.catalog import BUILT_INS, as_loss, is_built_in
from tests.common import squared

SIZES = {"n": 2, "n_classes": 3, "levels": [0.1, 0.9]}


def test_every_built_in_is_exported():
    assert set(losses.__all__) - set(BUILT_INS) == {"Domain", "Loss", "as_loss", "derivatives"}
    assert all(getattr(losses, name) is function for name, function in BUILT_INS.items())


@pytest.mark.parametrize("name", [name for name in BUILT_INS if not name.endswith("_nll")])
def test_built_ins_can_be_pickled(name):
    loss = as_loss(name, **SIZES)
    copy = pickle.loads(pickle.dumps(loss))
    assert (copy.n_outputs, copy.over, copy.inverse_link) == (loss.n_outputs, loss.over, loss.inverse_link)
    np.testing.assert_equal(copy.params, loss.params)


def test_parameters_are_a_built_ins_arguments_or_join_those_of_a_loss():
    assert (
        as_loss("quantile", {"alpha": 0.9}).params == as_loss(losses.quantile, {"alpha": 0.9}).params == {"alpha": 0.9}
    )
    assert as_loss(losses.focal(1.0, 0.2), {"gamma": 3.0}).params == {"alpha": 0.2, "gamma": 3.0}
    assert is_built_in(as_loss("huber"))
    assert not is_built_in(as_loss(squared))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: as_loss("mse"), ValueError, "no built-in loss named 'mse'.*squared"),
        (lambda: as_loss("count:poisson"), ValueError, "mean 'poisson'"),
        (lambda: as_loss("reg:squarederror"), ValueError, "mean 'squared'"),
        (lambda: as_loss("zzz"), ValueError, "There are: absolute"),
        (lambda: as_loss("quantile", {"alpha": [0.1, 0.9]}), TypeError, r"one number.*quantiles\(levels\)"),
        (lambda: as_loss("softmax"), TypeError, r"softmax\(n_classes\)"),
        (lambda: as_loss("huber", {"alpha": 1}), TypeError, r"huber\(delta\)"),
        (lambda: as_loss(lambda y_true, y_pred: 0), TypeError, "prediction comes first"),
        (lambda: losses.quantile(90), ValueError, "alpha"),
        (lambda: losses.tweedie(2), ValueError, "power"),
        (lambda: losses.aft("weibull"), ValueError, "'extreme'"),
        (lambda: losses.softmax(1), ValueError, "n_classes"),
        (lambda: losses.quantiles([0.9, 0.1]), ValueError, "ascending"),
        (lambda: losses.quantiles([0.5, 1]), ValueError, "levels"),
        (lambda: losses.multi_target(2, "pairwise"), ValueError, "one score for one row"),
        (lambda: losses.lambdarank(0), ValueError, "k must"),
    ],
)
def test_a_loss_that_makes_no_sense_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
