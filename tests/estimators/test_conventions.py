"""Those of scikit-learn's checks that need few compiled programs. `check_estimator` compiles one for each shape."""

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
