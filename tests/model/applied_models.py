"""Models as their users write them, each with its log joint density computed independently, in SciPy.

`@joint(model)` marks such a density. It takes the latents by name, on their own scales.
"""

import itertools

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import interpolate, signal, sparse, special, stats

import fastelbo as fe
from fastelbo import distributions as dist

JOINTS = {}
rng = np.random.default_rng(0)
N = 12
X, Y, PANEL = rng.normal(size=(N, 3)), rng.normal(size=N), rng.normal(size=(N, 3))
TIME, COUNTS, GROUP = np.sort(rng.uniform(0, 3, N)), rng.poisson(3, N), np.arange(N) % 4
EVENT = rng.random(N) < 0.6
SEEN = np.c_[np.ones(N, int), rng.random((N, 3)) < 0.5]
FRAME = pd.DataFrame({"x": X[:, 0], "y": Y, "arm": list("abc") * 4}, index=rng.permutation(N))
KNOTS = np.r_[0, 0, 0, 0, 1, 2, 3, 3, 3, 3.0]
RING = sparse.csr_array(np.roll(np.eye(N), 1, 0) + np.roll(np.eye(N), -1, 0))


def register_joint(model):
    return lambda density: JOINTS.update({model: density})


def sample_normal(name, *shape):
    return fe.sample(name, dist.Normal(0, 1), sample_shape=shape)


def sample_positive(name, *shape):
    return fe.sample(name, dist.Exponential(1), sample_shape=shape)


def sample_uniform(name, *shape):
    return fe.sample(name, dist.Uniform(0, 1), sample_shape=shape)


def sum_standard_log_pdf(*values):
    return sum(stats.norm.logpdf(x).sum() for x in values)


def sum_normal_log_likelihood(y, mean, sd=1.0):
    return stats.norm.logpdf(y, mean, sd).sum()


def kalman_trend():
    q, r = sample_positive("q", 2), sample_positive("r")
    F, H = np.array([[1.0, 1], [0, 1]]), np.array([1.0, 0])

    def step(state, y):
        mean, P = state
        S = H @ P @ H + r
        gain = P @ H / S
        updated = mean + gain * (y - H @ mean), P - np.outer(gain, gain) * S
        return (F @ updated[0], F @ updated[1] @ F.T + np.diag(q)), (H @ mean, S)

    _, (mean, variance) = fe.scan(step, (np.zeros(2), np.eye(2)), Y)
    fe.sample("y", dist.Normal(mean, np.sqrt(variance)), obs=Y)


@register_joint(kalman_trend)
def _(q, r):
    lag = np.subtract.outer(np.arange(N), np.arange(N))
    level, slope = (lag >= 0) * 1.0, np.maximum(lag, 0)
    cov = (level * np.r_[1, [q[0]] * (N - 1)]) @ level.T + (slope * np.r_[1, [q[1]] * (N - 1)]) @ slope.T
    return stats.multivariate_normal(cov=cov + r * np.eye(N)).logpdf(Y) - q.sum() - r


def stationary_var():
    A = 0.2 * np.tanh(sample_normal("A", 3, 3))
    Q = np.diag(sample_positive("q", 3))
    start = scipy.linalg.solve_discrete_lyapunov(A, Q)
    fe.sample("first", dist.MultivariateNormal(np.zeros(3), start), obs=PANEL[0])
    fe.sample("rest", dist.MultivariateNormal(PANEL[:-1] @ A.T, Q), obs=PANEL[1:])


@register_joint(stationary_var)
def _(A, q):
    B = 0.2 * np.tanh(A)
    start = sum((power := np.linalg.matrix_power(B, k)) * q @ power.T for k in range(80))
    first = stats.multivariate_normal(cov=start).logpdf(PANEL[0])
    return (
        first
        + sum_normal_log_likelihood(PANEL[1:], PANEL[:-1] @ B.T, np.sqrt(q))
        + sum_standard_log_pdf(A)
        - q.sum()
    )


def arma():
    phi, theta = sample_uniform("phi"), sample_uniform("theta")

    def step(last, y):
        error = y - phi * last["y"] - theta * last["error"]
        return {"y": y, "error": error}, error

    fe.factor("errors", dist.Normal(0, 1).log_prob(fe.scan(step, {"y": 0, "error": 0}, Y)[1]))


register_joint(arma)(lambda phi, theta: sum_standard_log_pdf(signal.lfilter([1, -phi], [1, theta], Y)))


def holt_winters():
    alpha, gamma, first = sample_uniform("alpha"), sample_uniform("gamma"), sample_normal("first", 4)

    def step(state, t):
        level, season = state
        error = Y[t] - level - season[t % 4]
        return (level + alpha * error, season.at[t % 4].add(gamma * error)), Y[t] - error

    fe.sample("y", dist.Normal(fe.scan(step, (0.0, first), np.arange(N))[1], 1), obs=Y)


@register_joint(holt_winters)
def _(alpha, gamma, first):
    level, season, total = 0, first.copy(), sum_standard_log_pdf(first)
    for t, y in enumerate(Y):
        error = y - level - season[t % 4]
        level, total = level + alpha * error, total + sum_standard_log_pdf(error)
        season[t % 4] += gamma * error
    return total


def penalised_spline():
    w, tau = sample_normal("w", 6), sample_positive("tau")
    fe.factor("smooth", dist.Normal(0, tau).log_prob(np.diff(w, 2)))
    fe.sample("y", dist.Normal(interpolate.BSpline.design_matrix(TIME, KNOTS, 3) @ w, 1), obs=Y)


@register_joint(penalised_spline)
def _(w, tau):
    return (
        sum_normal_log_likelihood(Y, interpolate.BSpline(KNOTS, w, 3)(TIME))
        + sum_normal_log_likelihood(np.diff(w, 2), 0, tau)
        + sum_standard_log_pdf(w)
        - tau
    )


def free_knots():
    gaps = fe.sample("gaps", dist.Dirichlet(np.ones(3)))
    knots = np.r_[0, 3 * np.cumsum(gaps)]
    fe.sample("y", dist.Normal(np.interp(TIME, knots, sample_normal("height", 4)), 1), obs=Y)


@register_joint(free_knots)
def _(gaps, height):
    line = interpolate.make_interp_spline(np.r_[0, 3 * np.cumsum(gaps)], height, k=1)
    return sum_normal_log_likelihood(Y, line(TIME)) + sum_standard_log_pdf(height) + np.log(2)


def factor_analysis():
    rows, columns = np.tril_indices(3, -1, 2)
    loadings = np.zeros((3, 2)).at[rows, columns].set(sample_normal("below", 3))
    loadings = loadings.at[np.diag_indices(2)].set(sample_positive("leading", 2))
    cov = loadings @ loadings.T + np.diag(sample_positive("noise", 3))
    with fe.plate("row", N):
        fe.sample("y", dist.MultivariateNormal(np.zeros(3), covariance_matrix=cov), obs=PANEL)


@register_joint(factor_analysis)
def _(below, leading, noise):
    W = np.array([[leading[0], 0], [below[0], leading[1]], below[1:]])
    terms = stats.multivariate_normal(cov=W @ W.T + np.diag(noise)).logpdf(PANEL)
    return terms.sum() + sum_standard_log_pdf(below) - leading.sum() - noise.sum()


def varying_slopes():
    sd, rho = sample_positive("sd", 2), 2 * sample_uniform("rho") - 1
    cov = np.diag([sd[0], sd[1]]) @ np.array([[1, rho], [rho, 1]]) @ np.diag(sd)
    with fe.plate("group", 4):
        effects = fe.sample("effects", dist.MultivariateNormal(np.zeros(2), cov))
    intercept, slope = effects[GROUP].T
    fe.sample("y", dist.Normal(intercept + slope * TIME, 1), obs=Y)


@register_joint(varying_slopes)
def _(sd, rho, effects):
    cov = np.outer(sd, sd) * np.where(np.eye(2), 1, 2 * rho - 1)
    prior = stats.multivariate_normal(cov=cov).logpdf(effects).sum() - sd.sum()
    return prior + sum_normal_log_likelihood(Y, effects[GROUP, 0] + effects[GROUP, 1] * TIME)


def tensor_factors():
    mean = np.einsum(
        "ir,jr,kr->ijk", sample_normal("a", 4, 2), sample_normal("b", 3, 2), sample_normal("c", 3, 2)
    )
    cube = np.ma.masked_greater(PANEL.reshape(4, 3, 3), 1)
    fe.sample("y", dist.Normal(mean, 1), obs=cube)


@register_joint(tensor_factors)
def _(a, b, c):
    cells = [(y, a[i] * b[j] @ c[k]) for (i, j, k), y in np.ndenumerate(PANEL.reshape(4, 3, 3)) if y <= 1]
    return sum_normal_log_likelihood(*np.transpose(cells)) + sum_standard_log_pdf(a, b, c)


def sparse_gp():
    length, inducing = sample_positive("length"), np.array([0.0, 1.5, 3.0]) + 0.1 * sample_normal("shift", 3)

    def kernel(s, t):
        return np.exp(-np.abs(np.subtract.outer(s, t)) / length)

    cross = kernel(TIME, inducing)
    Q = cross @ np.linalg.solve(kernel(inducing, inducing), cross.T)
    fe.sample("y", dist.MultivariateNormal(np.zeros(N), Q + np.eye(N)), obs=Y)
    fe.factor("trace", -0.5 * (N - np.trace(Q)))


@register_joint(sparse_gp)
def _(length, shift):
    u = np.array([0.0, 1.5, 3.0]) + 0.1 * shift
    cross, inner = np.exp(-abs(TIME[:, None] - u) / length), np.exp(-abs(u[:, None] - u) / length)
    Q = cross @ np.linalg.inv(inner) @ cross.T
    value = stats.multivariate_normal(cov=Q + np.eye(N)).logpdf(Y)
    return value - 0.5 * (1 - Q.diagonal()).sum() + sum_standard_log_pdf(shift) - length


def runge_kutta(slope, state, dt):
    k1 = slope(state)
    k2 = slope(state + dt / 2 * k1)
    k3 = slope(state + dt / 2 * k2)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + dt * k3))


def epidemic():
    beta, gamma = sample_positive("beta"), sample_positive("gamma")

    def slope(state):
        s, i, _ = state
        return np.array([-beta * s * i, beta * s * i - gamma * i, gamma * i])

    def day(state, _):
        state, _ = fe.scan(lambda x, _: (runge_kutta(slope, x, 0.1), None), state, length=3)
        return state, state

    _, path = fe.scan(day, np.array([0.9, 0.1, 0]), length=N)
    fe.sample("cases", dist.Poisson(100 * -np.diff(path[:, 0], prepend=0.9)), obs=COUNTS)


@register_joint(epidemic)
def _(beta, gamma):
    path = [np.array([0.9, 0.1])]
    for _ in range(3 * N):
        path.append(
            runge_kutta(lambda x: x[1] * (beta * x[0] * np.array([-1, 1]) - [0, gamma]), path[-1], 0.1)
        )
    return stats.poisson.logpmf(COUNTS, -100 * np.diff(np.array(path)[::3, 0])).sum() - beta - gamma


def two_compartments():
    absorption, clearance = sample_positive("absorption"), sample_positive("clearance")
    rates = np.array([[-absorption, 0], [absorption, -clearance]])
    amounts = scipy.linalg.expm(TIME[:, None, None] * rates) @ np.array([10.0, 0])
    fe.sample("y", dist.LogNormal(np.log(amounts[:, 1]), 1), obs=np.exp(Y))


@register_joint(two_compartments)
def _(absorption, clearance):
    curve = (
        10 * absorption / (absorption - clearance) * (np.exp(-clearance * TIME) - np.exp(-absorption * TIME))
    )
    return stats.lognorm.logpdf(np.exp(Y), 1, scale=curve).sum() - absorption - clearance


def cormack_jolly_seber():
    survival, capture = sample_uniform("survival", 3), sample_uniform("capture")
    never_again = [1.0]
    for phi in survival[::-1]:
        never_again.insert(0, 1 - phi + phi * (1 - capture) * never_again[0])
    last = 3 - np.argmax(SEEN[:, ::-1], axis=1)
    alive = np.arange(1, 4) <= last[:, None]
    fe.factor("survived", np.where(alive, np.log(survival), 0))
    fe.sample("seen", dist.Bernoulli(capture).mask(alive), obs=SEEN[:, 1:])
    fe.factor("lost", np.log(never_again)[last])


@register_joint(cormack_jolly_seber)
def _(survival, capture):
    lives = np.tri(4, 3, -1)  # alive or not at each later visit, for each age at death
    prior = np.r_[1, np.cumprod(survival)] * np.r_[1 - survival, 1]
    return sum(np.log(prior @ stats.bernoulli.pmf(row[1:], capture * lives).prod(1)) for row in SEEN)


def closed_population():
    p, extra = sample_uniform("p"), sample_positive("extra")
    total = N + extra
    fe.factor("ways", np.log(special.comb(total, N)))
    fe.factor("captures", special.xlogy(SEEN.sum(), p) + special.xlog1py(4 * total - SEEN.sum(), -p))


@register_joint(closed_population)
def _(p, extra):
    ways = np.log((extra + np.arange(1, N + 1)) / np.arange(1, N + 1)).sum()
    return ways + SEEN.sum() * np.log(p) + (4 * (N + extra) - SEEN.sum()) * np.log(1 - p) - extra


def gaussian_copula():
    rate, shape, rho = sample_positive("rate"), sample_positive("shape"), sample_uniform("rho")
    margins = dist.Exponential(rate), dist.Gamma(shape, 1)
    data = TIME, np.exp(Y / 2)
    scores = np.column_stack([special.ndtri(fn.cdf(x)) for fn, x in zip(margins, data, strict=True)])
    copula = dist.MultivariateNormal(np.zeros(2), scale_tril=np.linalg.cholesky([[1, rho], [rho, 1]]))
    fe.factor("copula", copula.log_prob(scores) - dist.Normal(0, 1).log_prob(scores).sum(-1))
    fe.factor("margins", np.sum([fn.log_prob(x) for fn, x in zip(margins, data, strict=True)]))


@register_joint(gaussian_copula)
def _(rate, shape, rho):
    first, second = stats.expon(scale=1 / rate), stats.gamma(shape)
    a, b = stats.norm.ppf(first.cdf(TIME)), stats.norm.ppf(second.cdf(np.exp(Y / 2)))
    margins = first.logpdf(TIME).sum() + second.logpdf(np.exp(Y / 2)).sum()
    return (
        sum_normal_log_likelihood(b, rho * a, np.sqrt(1 - rho**2))
        - sum_standard_log_pdf(b)
        + margins
        - rate
        - shape
    )


def cox():
    eta = X @ sample_normal("beta", 3)
    at_risk = np.logaddexp.accumulate(eta[::-1])[::-1]
    fe.factor("partial", (eta - at_risk)[EVENT])


@register_joint(cox)
def _(beta):
    risk = np.exp(X @ beta)
    return sum(
        np.log(risk[i] / risk[TIME[i] <= TIME].sum()) for i in np.flatnonzero(EVENT)
    ) + sum_standard_log_pdf(beta)


def piecewise_hazard():
    hazard, edges = sample_positive("hazard", 3), np.arange(4.0)
    exposure = np.clip(TIME[:, None] - edges[:-1], 0, np.diff(edges))
    fe.factor("times", EVENT * np.log(hazard[np.digitize(TIME, edges) - 1]) - exposure @ hazard)


@register_joint(piecewise_hazard)
def _(hazard):
    cumulative = np.interp(TIME, np.arange(4), np.r_[0, hazard.cumsum()])
    return np.log(hazard[TIME[EVENT].astype(int)]).sum() - cumulative.sum() - hazard.sum()


def conditional_logit():
    utility, starts = X @ sample_normal("beta", 3), np.array([0, 3, 5, 9])
    fe.factor("choices", utility[starts + 1] - np.log(np.add.reduceat(np.exp(utility), starts)))


@register_joint(conditional_logit)
def _(beta):
    return sum(special.log_softmax(rows @ beta)[1] for rows in np.split(X, [3, 5, 9])) + sum_standard_log_pdf(
        beta
    )


def ordered_probit():
    cuts = np.cumsum(sample_positive("steps", 3)) - 1
    below = special.ndtr(cuts - (X @ sample_normal("beta", 3))[:, None] / 4)
    probs = np.diff(np.pad(below, ((0, 0), (1, 1)), constant_values=(0, 1)))
    fe.sample("grade", dist.Categorical(probs), obs=GROUP)


@register_joint(ordered_probit)
def _(steps, beta):
    edges, latent = np.r_[-np.inf, steps.cumsum() - 1, np.inf], stats.norm(X @ beta / 4)
    return (
        np.log(latent.cdf(edges[GROUP + 1]) - latent.cdf(edges[GROUP])).sum()
        + sum_standard_log_pdf(beta)
        - steps.sum()
    )


def hidden_markov():
    moves = fe.sample("moves", dist.Dirichlet(np.ones((2, 2))).to_event(1))
    emitted = dist.Normal(sample_normal("means", 2), 1).log_prob(Y[:6, None])

    def forward(alpha, row):
        return special.logsumexp(alpha[:, None] + np.log(moves), axis=0) + row, None

    fe.factor("y", special.logsumexp(fe.scan(forward, np.log(0.5) + emitted[0], emitted[1:])[0]))


@register_joint(hidden_markov)
def _(moves, means):
    paths = np.array(list(itertools.product([0, 1], repeat=6)))
    weights = 0.5 * moves[paths[:, :-1], paths[:, 1:]].prod(1) * stats.norm.pdf(Y[:6], means[paths]).prod(1)
    return np.log(weights.sum()) + sum_standard_log_pdf(means)


def autoregressive_map():
    alpha, field = sample_uniform("alpha"), sample_normal("field", N)
    spectrum = np.linalg.eigvalsh(RING.toarray() / 2)
    quadratic = field @ (RING.sum(1) * field - alpha * (RING @ field))
    fe.factor("car", 0.5 * (np.log1p(-alpha * spectrum).sum() - quadratic))
    fe.sample("counts", dist.Poisson(np.exp(field - field.mean())), obs=COUNTS)


@register_joint(autoregressive_map)
def _(alpha, field):
    prior = stats.multivariate_normal(cov=np.linalg.inv(2 * np.eye(N) - alpha * RING.toarray()))
    counts = stats.poisson.logpmf(COUNTS, np.exp(field - field.mean())).sum()
    return prior.logpdf(field) + N / 2 * np.log(np.pi) + counts + sum_standard_log_pdf(field)


def box_cox():
    power = sample_normal("power")
    trend = np.polynomial.legendre.legval(TIME / 1.5 - 1, sample_normal("c", 4))
    fe.factor("y", dist.Normal(trend, 1).log_prob(special.boxcox(COUNTS + 1.0, power)))
    fe.factor("jacobian", (power - 1) * np.log1p(COUNTS))


@register_joint(box_cox)
def _(power, c):
    trend = sum(w * special.eval_legendre(k, TIME / 1.5 - 1) for k, w in enumerate(c))
    y = COUNTS + 1.0
    return (
        sum_normal_log_likelihood((y**power - 1) / power, trend)
        + np.log(y ** (power - 1)).sum()
        + sum_standard_log_pdf(power, c)
    )


def adstock():
    decay, half = sample_uniform("decay"), sample_positive("half")
    weights = decay ** np.arange(4)
    weights /= weights.sum()
    carried = np.convolve(COUNTS, weights)[:N]
    mean = np.zeros(N)
    mean += carried / (carried + half)
    mean += np.tile(sample_normal("season", 4), 3)
    fe.sample("y", dist.Normal(mean, 1), obs=Y)


@register_joint(adstock)
def _(decay, half, season):
    carried = signal.lfilter(decay ** np.arange(4), (1 - decay**4) / (1 - decay), COUNTS)
    return (
        sum_normal_log_likelihood(Y, carried / (carried + half) + season[GROUP])
        + sum_standard_log_pdf(season)
        - half
    )


def broken_stick():
    change, slopes = 3 * sample_uniform("change"), sample_normal("slopes", 2)
    t = TIME - change
    mean = np.piecewise(t, [t < 0], [lambda t: slopes[0] * t, lambda t: slopes[1] * np.sqrt(t)])
    fe.sample("y", dist.Normal(mean, 1), obs=Y)


@register_joint(broken_stick)
def _(change, slopes):
    mean = [slopes[0] * t if t < 0 else slopes[1] * t**0.5 for t in TIME - 3 * change]
    return sum_normal_log_likelihood(Y, mean) + sum_standard_log_pdf(slopes)


def trial_in_pandas():
    centred = FRAME.x - FRAME.groupby("arm").x.transform("mean")
    mean = pd.get_dummies(FRAME.arm, drop_first=True) @ sample_normal("arm", 2) + FRAME[["x"]].dot(
        sample_normal("b", 1)
    )
    sd = sample_positive("sd", 3)[FRAME.arm.astype("category").cat.codes]
    fe.sample("y", dist.Normal(mean + centred * sample_normal("within"), sd), obs=FRAME.y)


@register_joint(trial_in_pandas)
def _(arm, b, sd, within):
    x = X[:, 0].reshape(4, 3)
    mean = np.r_[0, arm] + b * x + within * (x - x.mean(0))
    return (
        sum_normal_log_likelihood(Y.reshape(4, 3), mean, sd) + sum_standard_log_pdf(arm, b, within) - sd.sum()
    )


def zero_inflated_mixture():
    rates, weight = sample_positive("rates", 2), sample_uniform("weight")
    with fe.plate("row", N):
        kind = fe.sample("kind", dist.Categorical(np.array([weight, 1 - weight])))
        present = fe.sample("present", dist.Bernoulli(0.8))
        fe.sample("counts", dist.Poisson(present * np.choose(kind, [rates[0], rates.sum()])), obs=COUNTS)


@register_joint(zero_inflated_mixture)
def _(rates, weight):
    mixed = stats.poisson.pmf(COUNTS[:, None], rates.cumsum()) @ [weight, 1 - weight]
    return np.log(0.8 * mixed + 0.2 * (COUNTS == 0)).sum() - rates.sum()
