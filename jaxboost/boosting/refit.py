"""New leaves for a model's splits."""

import dataclasses
from collections.abc import Callable

import jax

from jaxboost.boosting import collect, loop, resume
from jaxboost.boosting.checks import precision_for, raise_if_failed
from jaxboost.boosting.collect import first_losses, joined, on_host
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.run.flow import is_traced
from jaxboost.boosting.user_functions import with_functions_of
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset, checked
from jaxboost.data.shards import hosts_of
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import Loss
from jaxboost.losses.unread import warn_if_unread
from jaxboost.model.model import Model

_DEFAULTS = Config()


def refit(loss: Loss | Callable | str, model: Model, data: Dataset, config: Config = _DEFAULTS) -> Model:
    """`model`'s splits, with the intercept and leaves that boosting finds on `data`, which is made with `like=model`.

    Gains and covers stay those of the first fit. A leaf that no row reaches gets 0.
    """
    loss = as_loss(loss)
    data = checked(data)
    if config.monotone_constraints:
        raise ValueError("refit cannot keep monotone_constraints. Use fit.")
    with precision_for(data, may_switch=not is_traced(loss, data, config, model)):
        with hosts_of(data.mesh).together():
            trees = resume.kept_trees(model, loss, data)
        problem = prepare(loss, data, dataclasses.replace(config, early_stopping_rounds=None), None)
        warn_if_unread(loss, data)
        problem = with_functions_of(resume.with_limits_of(problem, trees), config, data.n_rows)
        with placed(problem, model) as problem:
            state = loop.start(problem)
            history = [first_losses(state)]
            if len(trees):
                state, records = resume.refitted(problem, state, data.edges, trees, model.kept_rounds)
                history.append(jax.tree.map(on_host, records.losses))
                steps = on_host(records.steps)[..., : trees.cover.shape[-1]]
                values = steps if trees.shape[1:] else steps.swapaxes(1, 2).reshape(trees.values.shape)
                trees = dataclasses.replace(trees, values=values)
        raise_if_failed(state, loss, data, None)
        return collect.model_of(loss, problem, state, trees, joined(history), model.kept_rounds, model)
