"""One small model for all the tests of faults, so that they share its kernels, and a way to run scripts."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist


def grouped_model(group, y):
    mean = fe.sample("mean", dist.Normal(0, 5))
    spread = fe.sample("spread", dist.HalfNormal(1))
    with fe.plate("group", 3):
        offset = fe.sample("offset", dist.Normal(0, 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.StudentT(5, mean + spread * offset[group], 1), obs=y)


def grouped_guide(*data):
    scale = fe.param("scale", np.full(5, 0.3), constraint=dist.constraints.positive)
    loc = fe.param("loc", np.zeros(5))
    fe.sample("mean", dist.Normal(loc[0], scale[0]))
    fe.sample("spread", dist.LogNormal(loc[1], scale[1]))
    with fe.plate("group", 3):
        fe.sample("offset", dist.Normal(loc[2:], scale[2:]))


def make_data(seed=0, rows=30):
    rng = np.random.default_rng(seed)
    group = rng.integers(3, size=rows)
    return group, group + rng.normal(size=rows)


def make_model(seed=0):
    return fe.Model(grouped_model, *make_data(seed))


def make_standard_normal(density):
    return fe.MeanField(np.zeros(density.dim), np.ones(density.dim))


def summarise_fit(fit):
    """Give a fit's main results, as plain values that compare bit for bit."""
    return fit.elbo.value, fit.khat, fit.sample(3, seed=1)["offset"].tolist(), fit.summary()["spread"].mean


def fit_and_summarise(density, threads=None):
    return summarise_fit(fe.fit(density, seed=0, threads=threads, progress=False))


def start_script(code, *arguments, **environment):
    """Start a script in a new interpreter, with `np`, `fe` and `cases` imported."""
    imports = "import sys, numpy as np, fastelbo as fe, fault_cases as cases\n"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", imports + textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        text=True,
    )


def read_output(process):
    try:
        text = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return text.strip()
