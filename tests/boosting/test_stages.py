"""What a change compiles, the disk cache, and the ways in which a plain fit saves time."""

import logging
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost import cache
from jaxboost.boosting import loop
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.buffers import BufferPool
from tests.common import absolute, squared, table

X, Y = table()
DATA = jb.dataset(X, Y)
LOSS_STAGES = {"evaluate", "gradient_after"}


@pytest.fixture
def compiled(caplog):
    """A function that runs a fit, and returns the names of what it compiled."""

    def names(*args, **named):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            jb.fit(*args, **named)
        return set(re.findall(r"Compiling jit\((\w+)\)", caplog.text))

    return names


def test_a_new_loss_compiles_only_the_stages_that_hold_it_and_stores_none(compiled, monkeypatch, tmp_path):
    jb.fit(squared, DATA)
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    assert compiled(lambda raw, y: 1.2345 * (raw - y) ** 2, DATA) == LOSS_STAGES
    assert not list(tmp_path.iterdir())


def test_another_depth_or_constraint_does_not_compile_the_loss(compiled, monkeypatch):
    jb.fit(squared, DATA)
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", "")
    first = compiled(squared, DATA, jb.Config(max_depth=5, max_leaves=23, monotone_constraints={0: 1}))
    assert "_grow" in first and not first & LOSS_STAGES
    assert not compiled(squared, DATA, jb.Config(max_depth=5, max_leaves=23, monotone_constraints={2: -1}))


SCRIPT = """
import hashlib, jax, jaxboost as jb
from tests.common import table
compiled = []
listen = jax.monitoring.register_event_duration_secs_listener
listen(lambda event, *_, **__: compiled.append("backend_compile" in event))
X, y = table()
scores = jb.fit(lambda raw, y: (raw - y) ** 2, jb.dataset(X, y), jb.Config(n_estimators=5)).predict(X)
print(hashlib.sha256(scores.tobytes()).hexdigest(), sum(compiled))
"""


def test_racing_processes_fill_the_cache_later_ones_use_it_and_damage_costs_only_time(tmp_path):
    def start():
        environment = os.environ | {"JAXBOOST_CACHE_DIR": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True)

    def result(process):
        scores, compilations = process.communicate()[0].split()
        return scores, int(compilations)

    (scores, first), (other_scores, second) = map(result, [start(), start()])
    assert scores == other_scores and first + second > 20
    assert result(start()) == (scores, len(LOSS_STAGES))
    for index, entry in enumerate(sorted(tmp_path.iterdir(), key=lambda entry: entry.stat().st_size)[::6]):
        entry.write_bytes(entry.read_bytes()[: 100 * (index % 2)])
    mended, compilations = result(start())
    assert mended == scores and compilations > len(LOSS_STAGES)


def test_the_cache_is_bounded_and_touches_no_other_file(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    for key in "abc":
        cache.write(key, bytes(1000))
        for entry in tmp_path.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert [cache.read(key) for key in "abc"] == [None, bytes(1000), bytes(1000)]
    assert (tmp_path / "notes.txt").exists()


def test_a_folder_that_others_can_write_or_that_cannot_be_made_is_no_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    tmp_path.chmod(0o777)
    assert cache.read("key") is None
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(next(tmp_path.iterdir()) / "under a file"))
    cache.write("key", b"code")
    assert cache.read("key") is None


def test_only_an_array_that_nothing_refers_to_is_reused():
    like = jax.ShapeDtypeStruct((3,), np.float32)
    pool = BufferPool(lambda like: jnp.zeros(like.shape, like.dtype))
    kept = jnp.ones(3)
    pool.watch(kept)
    pool.watch(jnp.full(3, 2.0, np.float32))
    assert [pool.take(like)[0] for _ in range(2)] == [2, 0]
    del kept
    assert pool.take(like)[0] == 1


@pytest.mark.parametrize(("loss", "rate"), [(squared, 0.1), (squared, 2.01), (absolute, 0.3)])
def test_replayed_and_guessed_rounds_give_the_model_of_the_plain_loop(loss, rate, monkeypatch):
    """At the high rate, some steps are shortened."""
    valid = jb.dataset(*table(1), like=DATA)
    config = jb.Config(n_estimators=70, learning_rate=rate, subsample=0.8, early_stopping_rounds=25)
    quick = jb.fit(loss, DATA, config, valid=valid)
    monkeypatch.setattr(loop, "is_small", lambda problem: False)
    jax.tree.map(np.testing.assert_array_equal, quick, jb.fit(loss, DATA, config, valid=valid))


def test_on_an_accelerator_a_newton_round_reads_nothing_before_the_next_has_started(monkeypatch):
    events = []
    advance, read = loop.advance, flow.read

    def noted_advance(*args):
        events.append("round")
        result = advance(*args)
        events.append("started")
        return result

    monkeypatch.setattr(loop, "is_small", lambda problem: False)
    monkeypatch.setattr(loop, "_is_on_accelerator", lambda problem: True)
    monkeypatch.setattr(loop, "advance", noted_advance)
    monkeypatch.setattr(flow, "read", lambda scalar: events.append("read") or read(scalar))
    jb.fit(squared, DATA, jb.Config(n_estimators=6), valid=DATA)
    guessed = " ".join(events[events.index("round") :])
    assert guessed.startswith("round started round started read")
    assert guessed.count("round started") == 5
