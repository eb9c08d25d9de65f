import multiprocessing
import os

import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def in_child(call):
    """What `call` returns or raises in a forked process."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run():
        try:
            writer.send(call())
        except Exception as error:
            writer.send(error)

    child = context.Process(target=run)
    child.start()
    try:
        assert reader.poll(60), "the child hangs"
        return reader.recv()
    finally:
        child.kill()
        child.join()


def test_a_forked_child_predicts_on_the_host_and_refuses_what_would_hang():
    X, y = np.array([[0.0], [1.0]]), np.array([0, 1])
    data, on_device = jb.dataset(X, y), jnp.asarray(X)
    model = jb.Model.from_trees([jb.Tree.split(0, 0.5, 2.0, 3.0)])
    linked = jb.Model.from_trees([1.0], inverse_link=jnp.exp)
    model.predict(X)
    assert in_child(lambda: model.predict(X, offset=y).tolist()) == [2, 4]
    for call in (
        lambda: jb.fit("squared", data),
        lambda: jb.init("squared", data),
        lambda: jb.dataset(X, y),
        lambda: jb.JaxBoostClassifier().fit(X, y),
        lambda: model.predict(on_device),
        lambda: model.predict(X, temperature=1.0),
        lambda: linked.predict(X),
    ):
        error = in_child(call)
        assert isinstance(error, RuntimeError) and "spawn" in str(error)
