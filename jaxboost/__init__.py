"""Gradient boosting in JAX: write the loss, and nothing else."""

from jaxboost import losses
from jaxboost.boosting.fit import fit, init, step
from jaxboost.boosting.model import Model
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset, dataset
from jaxboost.losses import Loss, derivatives
from jaxboost.trees.tree import Level, Tree
