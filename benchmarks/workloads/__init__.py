"""The models that fastelbo is timed and tested on, with their data.

`load_workload("radon").model()` is a `fastelbo.Model` on simulated data. With `data_directory`, it takes the
real data from a copy of posteriordb.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fastelbo as fe

from . import further_models, hard_models, hard_simulated, models, posteriordb, simulated

MAIN = (
    *("eight_schools", "earnings", "kidiq", "diamonds", "wells", "logistic_100k", "overdispersed"),
    *("seeds", "radon", "election", "irt", "horseshoe", "spatial", "mixture", "topics", "garch", "hmm"),
    "gp_poisson",
)
FURTHER = ("softmax", "ordinal", "survival", "slopes", "wide", "gp_200", "network")
NAMES = MAIN + FURTHER
HARD = tuple(hard_simulated.SIMULATORS)  # posteriors that are far from Gaussian

FUNCTIONS = (
    vars(models)
    | vars(further_models)
    | vars(hard_models)
    | dict.fromkeys(["wells", "logistic_100k"], models.logistic)
)


class Workload(NamedTuple):
    """A model function and its arguments."""

    function: Callable
    args: tuple

    def model(self):
        return fe.Model(self.function, *self.args)


def load_workload(name, data_directory=None):
    """Return a workload, with real data if the posteriordb copy in `data_directory` has them."""
    if data_directory is not None and name in posteriordb.SOURCES:
        return Workload(FUNCTIONS[name], posteriordb.read_arguments(name, data_directory))
    return simulate_workload(name)


def simulate_workload(name, **sizes):
    """Return a workload with simulated data; `sizes` are the arguments of its function in simulated.py."""
    if name in HARD:
        return Workload(FUNCTIONS[name], hard_simulated.SIMULATORS[name](**sizes))
    if name not in NAMES:
        raise ValueError(f"unknown workload {name!r}; choose from {', '.join(NAMES)}")
    return Workload(FUNCTIONS[name], getattr(simulated, f"simulate_{name}")(**sizes))


def make_probe_points(dim):
    """Two unconstrained points at which implementations are compared."""
    index = np.arange(1, dim + 1)
    return np.stack([0.1 * np.sin(index), 0.5 * np.cos(3.0 * index)])


def make_meanfield(dim):
    """The mean-field q at which gradients are timed."""
    return fe.MeanField(make_probe_points(dim)[0], np.full(dim, 0.1))


def make_fullrank(dim):
    """The full-rank q at which gradients are timed; its factor is dense below the diagonal."""
    return fe.FullRank(make_probe_points(dim)[0], 0.1 * np.eye(dim) + np.tri(dim, k=-1) * 0.01 / dim)
