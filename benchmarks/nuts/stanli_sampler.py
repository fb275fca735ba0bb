"""stanli's NUTS, with `fast_math`."""

# ruff: noqa: C408 (`dict(N=...)` reads like the Stan data block)

import math

import numpy as np
import stanli

from ..peers.stanli import PROGRAMS
from . import CHAINS, KEPT_DRAWS, WARM_UP_DRAWS

# As `PROGRAMS`, for the workloads of hard_models.py.
HARD_PROGRAMS = {
    "centred_schools": (
        "vector[8] y; vector[8] s;",
        "real mu; real<lower=0> tau; vector[8] theta;",
        "mu ~ normal(0, 5); tau ~ cauchy(0, 5); theta ~ normal(mu, tau); y ~ normal(theta, s);",
        lambda y, s: dict(y=y, s=s),
    ),
    "noncentred_scores": (
        "int N; int J; array[N] int g; vector[N] y;",
        "real mu; real<lower=0> tau; vector[J] o;",
        "vector[J] e = mu + tau * o; mu ~ normal(0, 1000); tau ~ normal(0, 100); o ~ std_normal();"
        "y ~ normal(e[g], 10);",
        lambda g, J, y: dict(N=len(y), J=J, g=g + 1, y=y),
    ),
    "centred_volatility": (
        "int N; vector[N] y;",
        "real mu; real<lower=0> s; real<lower=0, upper=1> p; vector[N] h;",
        "real phi = 2 * p - 1; mu ~ normal(0, 10); s ~ inv_gamma(5, 0.05); p ~ beta(20, 1.5);"
        "h[1] ~ normal(mu, s / sqrt(1 - square(phi))); h[2:N] ~ normal(mu + phi * (h[1:(N - 1)] - mu), s);"
        "y ~ normal(0, exp(h / 2));",
        lambda y: dict(N=len(y), y=y),
    ),
    "growth": (
        "int N; vector[N] w; vector[N] h; array[N] int g; vector[N] y;",
        "real<lower=0, upper=1> e; vector<lower=0>[2] r; real<lower=0> s;",
        "r ~ normal(0, 10); s ~ cauchy(0, 50); y ~ normal(pow(pow(w, e) + r[g] .* h / 100, 1 / e), s);",
        lambda w, h, g, y: dict(N=len(y), w=w, h=h, g=g + 1, y=y),
    ),
    "sparse_regression": (
        "int N; int K; matrix[N, K] X; vector[N] y;",
        "real<lower=0> tau; real<lower=0> s; vector<lower=0>[K] l; vector[K] z;",
        "vector[K] c = tau * l; tau ~ normal(0, 0.1); s ~ normal(0, 2); l ~ cauchy(0, 1); z ~ std_normal();"
        "y ~ normal_id_glm(X, 0, z .* c ./ sqrt(1 + square(c) / 4), s);",
        lambda X, y: dict(N=len(y), K=X.shape[1], X=X, y=y),
    ),
    "predator_prey": (
        "int N; vector[N] y1; vector[N] y2;",
        "vector<lower=0>[4] r; real<lower=0> s;",
        "vector[N] u; vector[N] v; real a = 1; real b = 1; for (n in 1:N) {"
        "real p1 = a * (r[1] - r[2] * b); real q1 = b * (r[4] * a - r[3]);"
        + "".join(
            f"real a{k} = a + {step} * p{k - 1}; real b{k} = b + {step} * q{k - 1};"
            f"real p{k} = a{k} * (r[1] - r[2] * b{k}); real q{k} = b{k} * (r[4] * a{k} - r[3]);"
            for k, step in [(2, 0.05), (3, 0.05), (4, 0.1)]
        )
        + "a += (p1 + 2 * p2 + 2 * p3 + p4) / 60; b += (q1 + 2 * q2 + 2 * q3 + q4) / 60; u[n] = a; v[n] = b;}"
        "r ~ lognormal(0, 1); s ~ std_normal(); y1 ~ normal(u, s); y2 ~ normal(v, s);",
        lambda y: dict(N=len(y), y1=y[:, 0], y2=y[:, 1]),
    ),
    "local_trend": (
        "int N; vector[N] y;",
        "real<lower=0> a; real<lower=0> b; real<lower=0> s; real f; vector[N] u; vector[N] v;",
        "a ~ normal(0, 0.1); b ~ normal(0, 0.01); s ~ normal(0, 0.2); f ~ normal(7, 1); u ~ std_normal();"
        "v ~ std_normal(); y ~ normal(f + cumulative_sum(cumulative_sum(b * u) + a * v), s);",
        lambda y: dict(N=len(y), y=y),
    ),
}


def compile_sampler(name, args):
    from .. import workloads

    data, parameters, statements, convert = (PROGRAMS | HARD_PROGRAMS)[name]
    code = f"data {{{data}}} parameters {{{parameters}}} model {{{statements}}}"
    program = stanli.Model(stan_code=code, data=convert(*args), fast_math=True)

    def run_chains():
        return program.sample(chains=CHAINS, warmup=WARM_UP_DRAWS, samples=KEPT_DRAWS, refresh=0)

    def extract_draws(fit):
        """The parameters are declared in the order of the model's latents."""
        model = workloads.Workload(workloads.FUNCTIONS[name], args).model()
        columns = fit.draws().reshape(CHAINS * KEPT_DRAWS, -1)[:, : model.dim]
        return split_vectors_by_site(columns, model.site_shapes)

    return run_chains, extract_draws


def split_vectors_by_site(columns, shapes):
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    return dict(zip(shapes, np.split(columns, ends[:-1], axis=1), strict=True))
