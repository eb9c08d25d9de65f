"""The job around the trees: rows, validation, resuming, and sameness."""

import dataclasses
import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from tests.common import absolute, by_group, log_loss, squared, table

X, Y = table()
X_VALID, Y_VALID = table(1)
DATA = jb.dataset(X, Y)
VALID = jb.dataset(X_VALID, Y_VALID, like=DATA)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_built_in_and_its_formula_give_identical_trees_under_sampling():
    config = jb.Config(subsample=0.5, colsample_bytree=0.5)
    model = jb.fit("squared", DATA, config)
    assert_same(model.trees, jb.fit(lambda f, y: (f - y) ** 2 / 2, DATA, config).trees)
    used = [{f for level in tree.levels for f in level.feature if f >= 0} for tree in model.trees]
    assert max(map(len, used)) == 2
    assert set().union(*used) == {0, 1, 2, 3}
    assert (jb.fit("squared", DATA, dataclasses.replace(config, random_state=1)).predict(X) != model.predict(X)).all()


def test_subsampling_fits_about_that_share_of_rows():
    y = np.random.default_rng(0).normal(size=200)
    config = jb.Config(
        n_estimators=1, learning_rate=1, max_depth=16, max_leaves=12, subsample=0.05, reg_lambda=0, min_child_weight=0
    )
    assert 4 <= np.isclose(jb.fit(squared, jb.dataset(X, y), config).predict(X), y, atol=1e-5).sum() <= 18


@pytest.mark.parametrize("subsample", [1, 0.5])
def test_extra_columns_reach_the_loss_by_name(subsample):
    extra = {"a": [1, 2, 4], "unused": [0, 0, 0]}
    scores, _ = by_group(lambda f, y, a: (a * f - y) ** 2, [0, 0, 0], [3, 6, 12], {"subsample": subsample}, extra=extra)
    assert scores[0] == pytest.approx(3, rel=1e-6)


@pytest.mark.parametrize("loss", [squared, absolute])
def test_rows_of_weight_zero_have_no_effect(loss):
    junk = jb.dataset(np.r_[X, 9 * X_VALID[:40]], np.r_[Y, np.full(40, 1e300)], weight=np.arange(240) < 200)
    config = jb.Config(n_estimators=20)
    np.testing.assert_allclose(
        jb.fit(loss, junk, config).predict(X_VALID), jb.fit(loss, DATA, config).predict(X_VALID), atol=1e-5
    )


def test_an_offset_is_a_head_start():
    offset = X[:, 0].astype(float)
    config = jb.Config(n_estimators=10)
    with_offset = jb.fit(squared, jb.dataset(X, Y, offset=offset), config).predict(X, offset=offset)
    np.testing.assert_allclose(
        with_offset, offset + jb.fit(squared, jb.dataset(X, Y - offset), config).predict(X), atol=1e-4
    )


def test_history_is_the_mean_loss_and_early_stopping_keeps_the_best_round():
    model = jb.fit(
        squared, DATA, jb.Config(n_estimators=10**6, learning_rate=0.5, early_stopping_rounds=7), valid=VALID
    )
    history = model.history["valid"]
    assert model.n_rounds == history.argmin() == len(history) - 8 == len(model.trees)
    for rounds in 0, 3, model.n_rounds:
        assert history[rounds] == pytest.approx(
            squared(model.predict(X_VALID, n_rounds=rounds), Y_VALID).mean(), rel=1e-5
        )
        assert model.history["train"][rounds] == pytest.approx(
            squared(model.predict(X, n_rounds=rounds), Y).mean(), abs=1e-6
        )


def test_a_validation_set_changes_nothing_else():
    model = jb.fit(squared, DATA, valid=VALID)
    assert_same(model.trees, jb.fit(squared, DATA).trees)
    assert (model.trees.levels[0].cover == len(Y)).all()


@pytest.mark.parametrize("loss", [squared, absolute])
def test_a_checkpoint_resumes_to_the_same_model(loss, tmp_path):
    config = jb.Config(n_estimators=30, subsample=0.7)
    jb.fit(loss, DATA, config, callback=lambda model: jb.save(model, tmp_path / "m") or model.n_rounds >= 10)
    part = jb.load(tmp_path / "m")
    assert 10 <= part.n_rounds < 30
    resumed = jb.fit(loss, DATA, dataclasses.replace(config, n_estimators=30 - part.n_rounds), init_model=part)
    whole = jb.fit(loss, DATA, config)
    assert_same(resumed.trees, whole.trees)
    np.testing.assert_allclose(resumed.history["train"], whole.history["train"], rtol=1e-6)


def test_training_goes_on_with_new_rows_and_another_depth():
    first = jb.fit(squared, DATA, jb.Config(n_estimators=10))
    with pytest.raises(ValueError, match="like=model"):
        jb.fit(squared, jb.dataset(X_VALID, Y_VALID), init_model=first)
    model = jb.fit(
        squared, jb.dataset(X_VALID, Y_VALID, like=first), jb.Config(n_estimators=20, max_depth=4), init_model=first
    )
    np.testing.assert_array_equal(model.predict(X, n_rounds=10), first.predict(X))
    assert model.history["train"][30] == pytest.approx(squared(model.predict(X_VALID), Y_VALID).mean(), rel=1e-5)


def test_ctrl_c_carries_the_trees_so_far():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores the signal for its background jobs
    with pytest.raises(KeyboardInterrupt) as caught:
        jb.fit(squared, DATA, callback=lambda model: model.n_rounds >= 20 and signal.raise_signal(signal.SIGINT))
    model = caught.value.model
    assert_same(model.trees, jb.fit(squared, DATA, jb.Config(n_estimators=model.n_rounds)).trees)


def test_progress_shows_only_when_asked(capsys):
    jb.fit(squared, DATA)
    assert not capsys.readouterr().err
    jb.fit(squared, DATA, progress=True)
    assert "100/100" in capsys.readouterr().err


def test_no_rounds_is_the_intercept():
    np.testing.assert_allclose(jb.fit(squared, DATA, jb.Config(n_estimators=0)).predict(X), Y.mean(), rtol=1e-5)


def test_new_numbers_do_not_recompile_and_closures_are_never_stale(compilations):
    target = np.zeros(1)

    def fit(data, **settings):
        return jb.fit(
            jb.Loss(lambda f, y, c: (f - y - c - jnp.asarray(target).sum()) ** 2, {"c": settings.pop("c", 0)}),
            data,
            jb.Config(**settings),
        )

    first = fit(DATA, subsample=0.5)
    assert compilations  # the listener does see them
    compilations.clear()
    target[0] = 5
    second = fit(
        jb.dataset(X[:197], Y[:197]),
        n_estimators=7,
        learning_rate=0.3,
        reg_lambda=2,
        subsample=0.9,
        random_state=3,
        c=2,
    )
    assert not compilations
    assert (first.intercept, second.intercept) == pytest.approx((Y.mean(), Y[:197].mean() + 7), abs=1e-5)


def test_a_changed_global_or_custom_derivative_is_another_formula():
    def traced(shift, slope):
        @jax.custom_jvp
        def inner(x):
            return jax.jit(lambda x: x + np.float32([shift]).sum() + jnp.asarray(np.float32([1, shift])).sum())(x)

        inner.defjvp(lambda x, t: (inner(*x), slope * t[0]))
        return jb.losses.formula.Formula.trace(
            lambda f, y: inner(f) * y, (jnp.float32(0),) * 2, {}, differentiated=True
        ).code

    assert traced(1, 1) == traced(1, 1)
    assert len({traced(1, 1), traced(1 + 1e-6, 1), traced(1, 2)}) == 3


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda x: jax.lax.cond(x > 0, f, f, x)])
def test_an_array_changed_under_a_reused_custom_derivative_is_another_formula(wrap):
    shift = np.zeros(2, np.float32)
    inner = jax.custom_vjp(lambda x: x * x / 2)
    inner.defvjp(lambda x: (x * x / 2, x), lambda x, cotangent: (cotangent * (x - jnp.sum(shift)),))
    loss, traced = wrap(inner), []
    for shift[0] in 0, 5:
        traced.append(jb.losses.formula.Formula.trace(loss, (jnp.float32(0),), {}, differentiated=True).code)
    assert traced[0] != traced[1]


def test_early_stopping_is_not_drowned_by_one_huge_validation_term():
    config = jb.Config(n_estimators=200, learning_rate=0.3, early_stopping_rounds=10)
    rounds = []
    for outlier in 100, 1e10:
        valid = dataclasses.replace(VALID, y=np.r_[outlier, Y_VALID[1:]], weight=np.r_[1e-4, np.ones(199)])
        rounds.append(jb.fit(absolute, DATA, config, valid=valid).n_rounds)
    assert rounds[0] == rounds[1] > 10


def test_a_validation_loss_that_turns_nan_names_the_row():
    def capped(raw, y, cap):
        return (raw - y) ** 2 + 0 * jnp.log(cap - raw)

    row = int(Y_VALID.argmax())
    train = dataclasses.replace(DATA, extra={"cap": np.full(200, 99.0)})
    valid = dataclasses.replace(VALID, extra={"cap": np.where(np.arange(200) == row, 1.0, 99.0)})
    with pytest.raises(ValueError, match=f"Row {row} of the validation data.*turned NaN"):
        jb.fit(capped, train, jb.Config(early_stopping_rounds=5), valid=valid)


def test_step_honours_a_changed_offset():
    before, after = (dataclasses.replace(DATA, offset=offset) for offset in (X[:, 0], 3 * X[:, 1]))
    config = jb.Config(learning_rate=1e-9, intercept=0.0)
    state, (_, losses) = jb.step(squared, after, config, jb.init(squared, before, config))
    assert losses["train"] == pytest.approx(squared(3 * X[:, 1], Y).mean(), rel=1e-5)
    np.testing.assert_allclose(state.raw[0, :200], 3 * X[:, 1], atol=1e-5)


def test_a_state_given_to_step_can_be_used_again():
    data = jb.dataset(*table(rows=40_000))  # large enough for its arrays to be reused
    config = jb.Config(max_depth=2)
    first = jb.init(squared, data, config)
    assert_same(*(jb.step(squared, data, config, first)[0].raw for _ in range(2)))


def test_the_backends_grow_the_same_trees():
    X, y = table(rows=3000, missing=0.1)
    data = jb.dataset(np.c_[X, np.arange(3000) % 40], y > np.arange(3000) % 3, categorical=[4])
    settings = {"n_estimators": 10, "subsample": 0.8, "colsample_bytree": 0.6}
    cpu, xla = (jb.fit(log_loss, data, jb.Config(**settings, backend=name)) for name in ("cpu", "xla"))
    for a, b in zip(*map(jax.tree.leaves, (cpu.trees, xla.trees)), strict=True):
        tolerance = 1e-4 * (a.dtype.kind == "f")
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


TIED_GAINS = """
import hashlib, sys, jax, numpy as np, jaxboost as jb
X = np.random.default_rng(0).normal(size=(200_000, 3))
data = jb.dataset(np.c_[X, X[:, 0]], X[:, 0] * X[:, 1] > X[:, 2])
for _ in range(3):
    model = jb.fit("logistic", data, jb.Config(n_estimators=10, subsample=0.8, n_jobs=int(sys.argv[1])))
    print(hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(model))).hexdigest())
"""


def test_fits_are_identical_across_processes_and_threads():
    run = [
        subprocess.check_output([sys.executable, "-c", TIED_GAINS, jobs], env=os.environ, text=True) for jobs in "12"
    ]
    assert len("".join(run).split()) == 6
    assert len(set("".join(run).split())) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.fit(squared, dataclasses.replace(DATA, y=np.where(np.arange(200) == 7, np.nan, Y))), "7"),
        (lambda: jb.fit(squared, X), "jaxboost.dataset"),
        (lambda: jb.fit(squared, DATA, valid=jb.dataset(X_VALID, Y_VALID)), "like=train"),
        (lambda: jb.fit(squared, DATA, jb.Config(early_stopping_rounds=3)), "validation set"),
        (lambda: jb.fit(squared, DATA, jb.Config(max_depth=30, n_estimators=10**9)), "limit"),
        (lambda: jb.fit(squared, DATA, jb.Config(monotone_constraints=[1])), "1 entries for 4"),
        (lambda: jb.fit(jb.Loss(squared, {"typo": 1}), DATA), "typo"),
        (lambda: jb.Config(learning_rate=0), "learning_rate"),
        (lambda: jb.Config(subsample=1.5), "subsample"),
        (lambda: jb.Config(reg_lambda=float("nan")), "reg_lambda"),
        (lambda: jb.Config(max_depth=2.5), "max_depth"),
        (lambda: jb.Config(method="hist"), "'newton'"),
        (lambda: jb.losses.quantile(90), "alpha"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
