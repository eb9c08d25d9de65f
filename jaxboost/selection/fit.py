"""`fit`: plain, or after an automatic choice of its settings."""

from jaxboost.boosting.checks import checked_pair, precision_for
from jaxboost.boosting.run.flow import is_traced
from jaxboost.config import Config, checked_config
from jaxboost.data.dataset import Dataset
from jaxboost.data.messages import warn
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import LossLike
from jaxboost.losses.unread import warn_if_unread
from jaxboost.model.model import Model
from jaxboost.selection.automatic import fit_automatically
from jaxboost.selection.folds import Folds
from jaxboost.selection.metrics import Metrics, as_metrics, read_names
from jaxboost.selection.monitored import Callback, Monitors, fit_plainly

_DEFAULTS = Config()


def fit(
    loss: LossLike,
    data: Dataset,
    config: Config = _DEFAULTS,
    *,
    valid: Dataset | None = None,
    metrics: Metrics = None,
    cv: Folds | None = None,
    init_model: Model | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Model:
    """Boost trees to minimise `loss`. It may be called under `jax.jit`, `jax.vmap` and `jax.grad`.

    With `Config(n_estimators="auto")` it first chooses the settings on held-out rows, and then trains on all of `data`.
    `early_stopping_rounds`, `init_model` and `callback` turn that off, and "auto" is then 100 rounds.

    Args:
        loss: `fn(raw, y, **named)` for one row, a `Loss`, or the name of a built-in.
        data: From `dataset`.
        config: How to boost.
        valid: From `dataset(..., like=data)`. Its loss is recorded in `Model.history`, and early stopping watches it.
        metrics: The name of a built-in, a function `fn(prediction, y, **named)`, a `Metric`, or a list or dict of them.
            Each is recorded in every round as `history["valid_<name>"]`, or without `valid` as `"train_<name>"`. Early
            stopping and "auto" watch the first in place of the loss.
        cv: The folds of an automatic fit without `valid`, as `cv` takes them. None suits their number to the table.
        init_model: A model to add `config.n_estimators` rounds to.
        callback: Called with the model so far after every round. It returns true to stop.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the rounds so far as its `model`.
    """
    loss = as_loss(loss)
    config = checked_config(config)
    data, valid = checked_pair(data, valid)
    monitors = Monitors(as_metrics(metrics), callback, progress)
    is_plain = not is_traced(loss, data, config, valid, init_model)
    is_automatic = config.is_automatic and not config.early_stopping_rounds and init_model is None and callback is None
    if is_automatic and not is_plain:
        raise TypeError(
            "n_estimators='auto' cannot run under a JAX transform. Give a number, or all the settings of an automatic "
            "fit: Config(**model.best_params)."
        )
    has_folds = is_automatic and valid is None
    if cv is not None and not has_folds:
        warn("cv has no effect: only a fit with n_estimators='auto' and no validation set makes folds.")
    read = read_names(monitors.metrics, data)
    warn_if_unread(loss, data, read_elsewhere=read, splits_groups=has_folds or "groups" in read)
    with precision_for(data, may_switch=is_plain):
        if is_automatic:
            return fit_automatically(loss, data, config, valid, cv, monitors)
        return fit_plainly(loss, data, config, valid, init_model, monitors)
