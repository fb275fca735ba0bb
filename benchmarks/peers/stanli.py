"""stanli: Stan programs with `fast_math`, called from a native loop.

Parameters are declared in the order and with the bijections of the workloads' models, so that
gradients agree coordinate by coordinate.
"""

# ruff: noqa: C408 (`dict(N=...)` reads like the Stan data block)

import ctypes

import numba
import numpy as np
import stanli

LOGISTIC = (
    "int N; int K; matrix[N, K] X; array[N] int y;",
    "real a; vector[K] b;",
    "a ~ normal(0, 10); b ~ normal(0, 10); y ~ bernoulli_logit_glm(X, a, b);",
    lambda X, y: dict(N=len(y), K=X.shape[1], X=X, y=y),
)

# workload: (data block, parameters block, model block, the model's arguments -> Stan's data)
PROGRAMS = {
    "eight_schools": (
        "vector[8] y; vector[8] s;",
        "real mu; real<lower=0> tau; vector[8] o;",
        "mu ~ normal(0, 5); tau ~ cauchy(0, 5); o ~ std_normal(); y ~ normal(mu + tau * o, s);",
        lambda y, s: dict(y=y, s=s),
    ),
    "earnings": (
        "int N; vector[N] x; vector[N] y;",
        "vector[2] b; real<lower=0> s;",
        "y ~ normal(b[1] + b[2] * x, s);",
        lambda x, y: dict(N=len(y), x=x, y=y),
    ),
    "kidiq": (
        "int N; matrix[N, 4] X; vector[N] y;",
        "vector[4] b; real<lower=0> s;",
        "s ~ cauchy(0, 2.5); y ~ normal_id_glm(X, 0, b, s);",
        lambda a, b, y: dict(N=len(y), X=np.column_stack([np.ones(len(y)), a, b, a * b]), y=y),
    ),
    "diamonds": (
        "int N; int K; matrix[N, K] X; vector[N] y;",
        "vector[K] b; real a; real<lower=0> s;",
        "b ~ std_normal(); a ~ student_t(3, 8, 10); s ~ student_t(3, 0, 10);y ~ normal_id_glm(X, a, b, s);",
        lambda X, y: dict(N=len(y), K=X.shape[1], X=X - X.mean(0), y=y),
    ),
    "overdispersed": (
        "int N; int K; matrix[N, K] X; array[N] int y;",
        "vector[K] b; real<lower=0> c;",
        "b ~ normal(0, 2.5); c ~ exponential(0.2); y ~ neg_binomial_2_log_glm(X, 0, b, c);",
        lambda X, y: dict(N=len(y), K=X.shape[1], X=X, y=y),
    ),
    "seeds": (
        "matrix[21, 4] X; array[21] int n; array[21] int y;",
        "vector[4] a; real<lower=0> tau; vector[21] b;",
        "a ~ normal(0, 1000); tau ~ gamma(0.001, 0.001); b ~ normal(0, inv_sqrt(tau));"
        "y ~ binomial_logit(n, X * a + b);",
        lambda X, n, y: dict(X=X, n=n, y=y),
    ),
    "radon": (
        "int N; int J; array[N] int c; vector[N] u; vector[N] f; vector[N] y;",
        "real m; real<lower=0> sa; real<lower=0> sy; vector[2] b; vector[J] o;",
        "vector[J] a = m + sa * o; m ~ normal(0, 10); sa ~ std_normal(); sy ~ std_normal();"
        "b ~ normal(0, 10); o ~ std_normal(); y ~ normal(a[c] + b[1] * u + b[2] * f, sy);",
        lambda c, J, u, f, y: dict(N=len(y), J=J, c=c + 1, u=u, f=f, y=y),
    ),
    "election": (
        "int N; matrix[N, 5] X; array[N] int y;" + "".join(f"int n{k}; array[N] int g{k};" for k in range(5)),
        "vector[5] b;" + "".join(f"real<lower=0, upper=100> s{k}; vector[n{k}] e{k};" for k in range(5)),
        "b ~ normal(0, 100);"
        + "".join(f"e{k} ~ normal(0, s{k});" for k in range(5))
        + "y ~ bernoulli_logit("
        + " + ".join(f"b[{k + 1}] * X[:, {k + 1}] + e{k}[g{k}]" for k in range(5))
        + ");",
        lambda X, groups, sizes, y: (
            dict(N=len(y), X=X, y=y)
            | {f"g{k}": g + 1 for k, g in enumerate(groups.values())}
            | {f"n{k}": n for k, n in enumerate(sizes.values())}
        ),
    ),
    "irt": (
        "int I; int P; array[I, P] int y;",
        "real<lower=0> st; real<lower=0> sa; real m; real<lower=0> sb;"
        "vector[P] t; vector<lower=0>[I] a; vector[I] b;",
        "st ~ cauchy(0, 2); sa ~ cauchy(0, 2); m ~ normal(0, 5); sb ~ cauchy(0, 2);"
        "t ~ normal(0, st); a ~ lognormal(0, sa); b ~ normal(m, sb);"
        "for (i in 1:I) y[i] ~ bernoulli_logit(a[i] * (t - b[i]));",
        lambda y: dict(I=y.shape[0], P=y.shape[1], y=y),
    ),
    "horseshoe": (
        "int N; int K; matrix[N, K] X; array[N] int y; real g;",
        "real a; real<lower=0> tau; real<lower=0> c; vector[K] z; vector<lower=0>[K] l;",
        "vector[K] l2 = square(l); a ~ normal(0, 5); tau ~ cauchy(0, 2 * g); c ~ inv_gamma(50, 50);"
        "z ~ std_normal(); l ~ cauchy(0, 1);"
        "y ~ bernoulli_logit_glm(X, a, tau * z .* sqrt(4 * c * l2 ./ (4 * c + square(tau) * l2)));",
        lambda X, y, g: dict(N=len(y), K=X.shape[1], X=X, y=y, g=g),
    ),
    "spatial": (
        "int N; int M; array[M] int l; array[M] int r; vector[N] e; real k; array[N] int y;",
        "real a; real<lower=0> s; real<lower=0, upper=1> rho; vector[N] t; vector[N] p;",
        "a ~ std_normal(); s ~ std_normal(); rho ~ beta(0.5, 0.5); t ~ std_normal();"
        "target += -dot_self(p[l] - p[r]) / 2; sum(p) ~ normal(0, 0.001 * N);"
        "y ~ poisson_log(e + a + s * sqrt(1 - rho) * t + s * sqrt(rho / k) * p);",
        lambda a, b, e, k, y: dict(N=len(y), M=len(a), l=a + 1, r=b + 1, e=np.log(e), k=k, y=y),
    ),
    "gp_poisson": (
        "int N; array[N] real x; array[N] int y;",
        "real<lower=0> rho; real<lower=0> a; vector[N] w;",
        "rho ~ gamma(25, 4); a ~ normal(0, 2); w ~ std_normal();"
        "y ~ poisson_log(cholesky_decompose(add_diag(gp_exp_quad_cov(x, a, rho), 1e-10)) * w);",
        lambda x, y: dict(N=len(y), x=x, y=y),
    ),
    "wells": LOGISTIC,
    "logistic_100k": LOGISTIC,
    "mixture": (
        "int N; vector[N] y;",
        "ordered[2] m; vector<lower=0>[2] s; real<lower=0, upper=1> t;",
        "m ~ normal(0, 2); s ~ normal(0, 2); t ~ beta(5, 5);"
        "for (n in 1:N)"
        " target += log_mix(t, normal_lpdf(y[n] | m[1], s[1]), normal_lpdf(y[n] | m[2], s[2]));",
        lambda y: dict(N=len(y), y=y),
    ),
    "garch": (
        "int N; vector[N] y; real first;",
        "real m; real<lower=0> a0; real<lower=0, upper=1> a1; real<lower=0, upper=1 - a1> b;",
        "vector[N] v; vector[N] push = a0 + a1 * square(y - m); v[1] = square(first);"
        "for (n in 2:N) v[n] = push[n - 1] + b * v[n - 1]; y ~ normal(m, sqrt(v));",
        lambda y, first: dict(N=len(y), y=y, first=first),
    ),
    "hmm": (
        "int N; vector[N] y;",
        "vector<lower=0, upper=1>[2] p; ordered[2] u;",
        "vector[2] m = exp(u); target += sum(u); m ~ normal([3, 10]', 1);"
        "vector[2] to1 = log(p); vector[2] to2 = log1m(p);"
        "vector[N] e1 = -0.5 * square(y - m[1]); vector[N] e2 = -0.5 * square(y - m[2]);"
        "real a = e1[1]; real b = e2[1];"
        "for (n in 2:N) { real c = log_sum_exp(a + to1[1], b + to1[2]) + e1[n];"
        "b = log_sum_exp(a + to2[1], b + to2[2]) + e2[n]; a = c; } target += log_sum_exp(a, b);",
        lambda y: dict(N=len(y), y=y),
    ),
    "softmax": (
        "int N; int K; int C; matrix[N, K] X; array[N] int y;",
        "vector[C] a; matrix[C, K] w;",
        "a ~ normal(0, 2.5); to_vector(w) ~ std_normal(); y ~ categorical_logit_glm(X, a, w');",
        lambda X, y, classes: dict(N=len(y), K=X.shape[1], C=classes, X=X, y=y + 1),
    ),
    "ordinal": (
        "int N; int K; int C; matrix[N, K] X; array[N] int y;",
        "vector[K] b; ordered[C - 1] c;",
        "b ~ normal(0, 2.5); c ~ normal(0, 5); y ~ ordered_logistic_glm(X, b, c);",
        lambda X, y, levels: dict(N=len(y), K=X.shape[1], C=levels, X=X, y=y + 1),
    ),
    "survival": (
        "int N; int K; matrix[N, K] X; vector[N] log_t; vector[N] died;",
        "real a; vector[K] b; real<lower=0> k;",
        "vector[N] r = log_t - a - X * b; a ~ normal(0, 5); b ~ std_normal(); k ~ lognormal(0, 1);"
        "target += sum(died) * log(k) + k * dot_product(died, r) - sum(exp(k * r));",
        lambda X, t, censored: dict(N=len(t), K=X.shape[1], X=X, log_t=np.log(t), died=1.0 - censored),
    ),
    "slopes": (
        "int N; int J; array[N] int g; vector[N] x; vector[N] y;",
        "vector[2] m; vector<lower=0>[2] t; real<lower=0> s; real<lower=0> nu; vector[J] u; vector[J] v;",
        "vector[J] a = m[1] + t[1] * u; vector[J] b = m[2] + t[2] * v; m ~ normal(0, 5); t ~ std_normal();"
        "s ~ std_normal(); nu ~ gamma(2, 0.1); u ~ std_normal(); v ~ std_normal();"
        "y ~ student_t(nu, a[g] + b[g] .* x, s);",
        lambda g, J, x, y: dict(N=len(y), J=J, g=g + 1, x=x, y=y),
    ),
    "wide": (
        "int N; int K; matrix[N, K] X; vector[N] y;",
        "real<lower=0> tau; real<lower=0> s; vector[K] z;",
        "tau ~ normal(0, 0.1); s ~ std_normal(); z ~ std_normal(); y ~ normal_id_glm(X, 0, tau * z, s);",
        lambda X, y: dict(N=len(y), K=X.shape[1], X=X, y=y),
    ),
    "gp_200": (
        "int N; array[N] real x; vector[N] y;",
        "real<lower=0> rho; real<lower=0> a; real<lower=0> s;",
        "rho ~ inv_gamma(5, 5); a ~ normal(0, 2); s ~ std_normal(); y ~ multi_normal_cholesky("
        "rep_vector(0, N), cholesky_decompose(add_diag(gp_exp_quad_cov(x, a, rho), square(s))));",
        lambda x, y: dict(N=len(y), x=x, y=y),
    ),
    "network": (
        "int N; int K; int H; matrix[N, K] X; vector[N] y;",
        "matrix[H, K] u; row_vector[H] b; matrix[H, H] v; vector[H] w; real<lower=0> s;",
        "to_vector(u) ~ normal(0, inv_sqrt(K)); b ~ normal(0, inv_sqrt(H)); s ~ std_normal();"
        "to_vector(v) ~ normal(0, inv_sqrt(H)); w ~ normal(0, inv_sqrt(H));"
        "y ~ normal(tanh(tanh(X * u' + rep_matrix(b, N)) * v') * w, s);",
        lambda X, y, units: dict(N=len(y), K=X.shape[1], H=units, X=X, y=y),
    ),
}
WORKLOADS = tuple(PROGRAMS)

# The C function behind `log_prob_grad`, whose Python wrapper takes longer than a small model does.
_GRADIENT = ctypes.cast(stanli._lib.stanli_grad, ctypes.CFUNCTYPE(ctypes.c_int, *4 * [ctypes.c_size_t]))


@numba.njit
def _evaluate_gradients(handle, points, value, gradient, count):
    for index in range(count):
        if _GRADIENT(handle, points[index % 2].ctypes.data, value.ctypes.data, gradient.ctypes.data):
            raise RuntimeError("stanli could not evaluate the log density")


class Peer:
    def __init__(self, name, workload):
        data, parameters, model, convert = PROGRAMS[name]
        code = f"data {{{data}}} parameters {{{parameters}}} model {{{model}}}"
        self._model = stanli.Model(stan_code=code, data=convert(*workload.args), fast_math=True)

    def compute_gradient(self, z):
        return self._model.log_prob_grad(z)[1]

    def make_point_loop(self, points):
        value, gradient = np.empty(1), np.empty(points.shape[1])
        return lambda count: _evaluate_gradients(self._model._m, points, value, gradient, count)
