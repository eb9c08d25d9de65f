import pytest

from examples import custom_loss, log_loss_check, tree_by_hand


def test_training_on_the_cost_beats_squared_error_and_a_constant():
    constant, squared, custom = custom_loss.main().values()
    assert custom < 0.95 * min(constant, squared)


def test_log_loss_has_its_closed_forms():
    assert max(log_loss_check.main().values()) < 5e-6


def test_the_trees_by_hand():
    gains, tree = tree_by_hand.one_split()
    assert tree.levels[0].threshold[0] == max(gains, key=gains.get)
    assert tree.levels[0].gain[0] == pytest.approx(max(gains.values()))
    assert tree_by_hand.two_trees() == pytest.approx((2.9, -1.9))
