"""Default fits of other people's models: posteriordb's Stan programs, or NumPyro's example gallery."""

import argparse
import json
import sys
import warnings
import zipfile
from functools import partial
from importlib import import_module
from pathlib import Path
from time import process_time

import numpy as np

import fastelbo as fe

SECONDS = 25.0


def list_stan_programs(data_directory):
    """Each program that has data in `data_directory`, on the smallest of its data sets."""
    data = {}
    for path in sorted(data_directory.glob("posteriors/*.json")):
        posterior = json.loads(path.read_bytes())
        if (archive := data_directory / "data" / "data" / f"{posterior['data_name']}.json.zip").exists():
            data.setdefault(posterior["model_name"], []).append(archive)

    def load(name):
        with zipfile.ZipFile(min(data[name], key=lambda path: path.stat().st_size)) as archive:
            values = json.loads(archive.read(archive.namelist()[0]))
        return fe.from_stan(data_directory / "models" / "stan" / f"{name}.stan", values)

    return {name: partial(load, name) for name in sorted(data)}


def list_numpyro_examples(data_directory):
    """Unchanged model functions, on data from the example's own generator or else simulated here."""
    import jax

    sys.path.insert(0, str(data_directory))
    rng = np.random.default_rng(0)
    walk, noise = 0.3 * np.cumsum(rng.normal(size=60)), rng.normal(size=(60, 2))
    seasons = np.sin(np.arange(60) * np.pi / 5) + 0.03 * np.arange(60) + 0.2 * rng.normal(size=60)
    hits, returns = rng.binomial(45, 0.27, 18), 0.01 * rng.standard_t(5, 300)
    admitted = rng.binomial(300, np.repeat(rng.uniform(0.1, 0.7, 6), 2))
    pelts = np.array([[30, 4], [47, 6], [70, 10], [77, 35], [36, 59], [20, 41], [18, 19], [21, 13]], float)
    priors = {"alpha1": 3.0, "beta1": 1.0, "alpha2": 3.0, "beta2": 1.0, "alpha3": 1.0}
    priors |= {"expected_sparsity": 1.0, "c": 1.0}

    def words(example):
        data = example.simulate_data(jax.random.key(1), 3, 10, 30, 50)
        return *data[:2], *data[4:]

    cases = {
        "annotation": lambda x: (x.dawid_skene, *x.get_data()),
        "ar2": lambda x: (x.ar2_scan, jax.numpy.asarray(walk)),
        "baseball": lambda x: (x.partially_pooled, np.full(18, 45), hits),
        "bnn": lambda x: (x.model, *x.get_data()[:2], 5),
        "funnel": lambda x: (x.reparam_model,),
        "gp": lambda x: (x.model, *x.get_data()[:2]),
        "hmm": lambda x: (x.semi_supervised_hmm, *words(x)),
        "holt_winters": lambda x: (x.holt_winters, jax.numpy.asarray(seasons), 10),
        "horseshoe_regression": lambda x: (x.model_normal_likelihood, *x.get_data(100, 8)),
        "ode": lambda x: (x.model, len(pelts), pelts),
        "sparse_regression": lambda x: (x.model, *x.get_data()[:2], priors),
        "stochastic_volatility": lambda x: (x.model, returns),
        "ucbadmit": lambda x: (x.glmm, np.arange(12) // 2, np.arange(12) % 2, np.full(12, 300), admitted),
        "var2": lambda x: (x.var2_scan, jax.numpy.asarray(noise)),
    }
    return {name: lambda name=name: fe.from_numpyro(*cases[name](import_module(name))) for name in cases}


def fit_and_report(name, load, seconds):
    """Print how the fit went, and return whether it converged. The budget is in CPU time."""
    try:
        model = load()
        model._target(True, False)(np.zeros((1, model.dim)))  # compiles
        start = process_time()
        fit = fe.fit(model, seed=0, progress=False, callback=lambda _: process_time() - start > seconds)
    except fe.ModelError as error:
        print(f"{name}: refused, since {error}", flush=True)
        return False
    print(
        f"{name}: {'out of time' if fit.reason == 'callback' else fit.reason}; {model.dim:,} dimensions, "
        f"{'our kernels' if isinstance(model, fe.Model) else 'its own gradient'}, {fit.family}, "
        f"{fit.gradient_evaluations:,} gradients, {process_time() - start:.1f} s",
        flush=True,
    )
    return fit.converged


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outside_models", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--posteriordb", type=Path, metavar="FOLDER", help="a clone's posterior_database")
    source.add_argument("--numpyro", type=Path, metavar="FOLDER", help="a clone's examples, which are run")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="only these")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="of CPU time for each fit")
    options = parser.parse_args()
    models = (
        list_stan_programs(options.posteriordb)
        if options.posteriordb
        else list_numpyro_examples(options.numpyro)
    )
    if not models:
        parser.error(f"{options.posteriordb} has no posteriors/*.json with data in data/data")
    if unknown := set(options.models or ()) - set(models):
        parser.error(f"no model is named {unknown.pop()}")
    warnings.simplefilter("ignore", fe.ConvergenceWarning)
    results = [fit_and_report(name, models[name], options.seconds) for name in options.models or models]
    print(f"{sum(results)} of {len(results)} converged")


if __name__ == "__main__":
    main()
