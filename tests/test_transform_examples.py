import numpy as np
import pandas as pd

from examples import cross_validate, find_bad_labels, joint_model, tune_by_gradient


def test_descent_improves_on_its_starts(tmp_path):
    runs = tune_by_gradient.main(steps=8, starts=3, picture=tmp_path / "picture.png")
    gains = np.array([seen[0] - seen[-1] for seen in runs["gradient descent"]])
    assert (gains.mean(0) > 0.02).all()  # on the test rows as well
    assert all(np.isfinite(seen).all() for seen in runs["random search"])


def test_the_gradient_finds_flipped_labels_given_clean_validation_labels(tmp_path):
    clean, noisy, by_loss = find_bad_labels.main(picture=tmp_path / "picture.png").values()
    assert min(clean, by_loss) > 0.9
    assert clean > noisy


def test_a_parquet_target_of_two_names_becomes_0_and_1(tmp_path):
    pd.DataFrame({"x": [1, 2, 3], "answer": ["no", "yes", "no"]}).to_parquet(tmp_path / "table.parquet")
    X, y = find_bad_labels.load(tmp_path / "table.parquet", "answer")
    assert (list(X), list(y)) == (["x"], [0, 1, 0])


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
