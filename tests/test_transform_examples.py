import numpy as np

from examples import cross_validate, joint_model


def test_cross_validation_stays_above_the_noise_and_the_interval_covers(tmp_path):
    _, errors, coverage = cross_validate.main(n_rates=5, picture=tmp_path / "picture.png")
    assert 0 < errors.argmin() < 4  # held-out rows that leaked into the fit would favour the highest rate
    assert 1 < errors.min() / cross_validate.NOISE**2 < 1.3
    assert 0.6 < coverage < 0.97


def test_joint_training_recovers_the_curve_that_fitting_in_turn_misses(tmp_path):
    (alone, worse), (joint, better) = joint_model.main(steps=50, picture=tmp_path / "picture.png").values()
    np.testing.assert_allclose(joint, joint_model.TRUTH, rtol=0.15)
    assert alone[0] < 0.8 * joint_model.TRUTH[0]
    assert better < 0.8 * worse
