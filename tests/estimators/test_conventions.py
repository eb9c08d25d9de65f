"""Those of scikit-learn's checks that need few compiled programs. `check_estimator` compiles one for each shape."""

import inspect

import pytest
from sklearn.utils import estimator_checks

import jaxboost as jb

CHECKS = [
    "check_complex_data",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_dtype_object",
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_estimators_empty_data_messages",
    "check_estimators_unfitted",
    "check_fit1d",
    "check_get_params_invariance",
    "check_mixin_order",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_requires_y_none",
    "check_set_params",
    "check_valid_tag_types",
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("estimator", [jb.JaxBoostRegressor, jb.JaxBoostClassifier])
def test_scikit_learn_check(estimator, check):
    getattr(estimator_checks, check)(estimator.__name__, estimator())


def test_other_libraries_names_get_a_hint_and_stay_out_of_signatures():
    with pytest.raises(TypeError, match=r"eta, use learning_rate.*objective, use loss"):
        jb.JaxBoostClassifier(objective="binary", eta=0.1)
    with pytest.raises(ValueError, match="gamma, use leaf_penalty"):
        jb.JaxBoostRegressor().set_params(gamma=1)
    with pytest.raises(TypeError, match="base_margin, use offset"):
        jb.JaxBoostRegressor().fit([[0]], [0], base_margin=[0])
    assert set(inspect.signature(jb.JaxBoostRegressor).parameters) == set(jb.JaxBoostRegressor().get_params())
    assert "sample_weight" in inspect.signature(jb.JaxBoostRegressor.fit).parameters
