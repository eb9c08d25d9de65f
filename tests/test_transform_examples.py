import numpy as np

from examples import cross_validate, joint_model, label_noise, learned_embedding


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


def test_a_learned_axis_turns_towards_the_direction_that_the_target_depends_on():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 4))
    direction = np.array([0.5, -0.5, 0.5, 0.5])
    W = learned_embedding.learn_embedding(X, np.sin(2 * X @ direction), rng, steps=40)
    assert (abs(direction @ W) / np.linalg.norm(W, axis=0)).max() > 0.97  # from 0.5


def test_robust_losses_beat_squared_error_on_wrong_targets():
    X = np.random.default_rng(0).normal(size=(1000, 2))
    errors = label_noise.errors_of(X, X[:, 0] + np.sin(2 * X[:, 1]), share=0.3, seed=0)
    for robust in ("Cauchy, learned scale", "mixture, learned scale"):
        assert errors[robust] < 0.7 * errors["XGBoost, squared"]
        assert errors[robust] < errors["squared"]
