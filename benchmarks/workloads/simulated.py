"""Simulated arguments for every workload.

Where a real data set exists, the simulation has its shapes and types, and about its scales, group
sizes and number of distinct rows, since speed depends on all of these. RandomState is used because
NumPy never changes its stream.
"""

import numpy as np
from numpy.random import RandomState
from scipy.special import expit
from scipy.special import softmax as normalise


def _draw_bernoulli(rng, logits):
    return (rng.logistic(size=logits.shape) < logits).astype(int)


def _draw_uneven_groups(rng, groups, rows, log_size_sd):
    """Sorted group labels, none unused, with log-normal group sizes."""
    extra = rng.multinomial(rows - groups, normalise(log_size_sd * rng.standard_normal(groups)))
    return np.repeat(np.arange(groups), 1 + extra)


def simulate_eight_schools(schools=8):
    rng = RandomState(2)
    sigma = rng.randint(9, 19, schools)
    return np.rint(rng.normal(rng.normal(8, 4, schools), sigma)).astype(int), sigma


def simulate_earnings(rows=1192):
    rng = RandomState(3)
    height = np.rint(rng.normal(67, 3.8, rows).clip(58, 77)).astype(int)
    earn = rng.gamma(1.6, (1260 * height - 61_000) / 1.6)
    return height, 1000 * np.ceil(earn / 1000).astype(int)


def simulate_kidiq(rows=434):
    rng = RandomState(4)
    iq = rng.normal(100, 15, rows).round(1)
    school = _draw_bernoulli(rng, 1.4 + 0.05 * (iq - 100))
    score = rng.normal(-11 + 51 * school + iq - 0.5 * school * iq, 18)
    return school, iq, np.rint(score).astype(int)


def simulate_diamonds(rows=5000):
    """Nearly collinear sizes, contrasts of three grades, and interactions."""
    rng = RandomState(5)
    carat = rng.lognormal(-0.4, 0.58, rows).round(2)
    sides = np.log(6.45 * np.cbrt(carat)[:, None] * [1, 1, 0.62]) + rng.normal(0, 0.01, (rows, 3))
    contrasts = [
        np.linalg.qr(np.vander(np.arange(levels), increasing=True))[0][rng.randint(levels, size=rows), 1:]
        for levels in (5, 7, 8)
    ]
    X = np.column_stack([carat, sides, *contrasts, carat[:, None] * sides])
    beta = np.r_[0.2, 1.8, 1.8, 1.7, rng.normal(0, 0.2, 17), -0.03, -0.03, -0.03]
    return X, rng.normal(7.8 + (X - X.mean(axis=0)) @ beta, 0.12)


def simulate_wells(rows=3020):
    rng = RandomState(6)
    distance, arsenic = rng.gamma(1.6, 0.3, rows), (0.5 + rng.exponential(1.15, rows)).round(2)
    X = np.column_stack([distance, arsenic, rng.negative_binomial(2, 0.3, rows).clip(0, 17) / 4])
    return X, _draw_bernoulli(rng, X @ [-0.9, 0.47, 0.17] - 0.2)


def simulate_logistic_100k(rows=100_000, columns=50):
    rng = RandomState(0)
    X = rng.standard_normal((rows, columns))
    return X, _draw_bernoulli(rng, X @ rng.standard_normal(columns) / np.sqrt(columns))


def simulate_overdispersed(rows=5000):
    rng = RandomState(1)
    X = np.column_stack([np.ones(rows), rng.standard_normal((rows, 7))])
    mean = np.exp(X @ np.r_[2.0, 0.3 * rng.standard_normal(7)])
    return X, rng.negative_binomial(3, 3 / (3 + mean))


def simulate_seeds(dishes=21):
    rng = RandomState(7)
    seed, root = np.divmod(np.arange(dishes) * 4 // dishes, 2)
    X = np.column_stack([np.ones(dishes), seed, root, seed * root])
    trials = rng.randint(4, 82, dishes)
    return X, trials, rng.binomial(trials, expit(rng.normal(X @ [-0.5, 0.1, 1.3, -0.8], 0.3)))


def simulate_radon(counties=386, rows=12_573):
    """Uranium is measured by district, and a few counties span two; radon is read to a tenth."""
    rng = RandomState(8)
    county = rng.permutation(counties)[_draw_uneven_groups(rng, counties, rows, 1.35)]
    district = county + counties * (rng.rand(rows) < 0.5 * (rng.rand(counties) < 0.25)[county])
    uranium = rng.normal(0.63, 0.53, 2 * counties)[district]
    floor = rng.choice([0, 1, 2, 3, 9], rows, p=[0.66, 0.314, 0.002, 0.002, 0.022])
    mean = rng.normal(0.5, 0.4, counties)[county] + 0.7 * uranium - 0.1 * floor
    return county, counties, uranium, floor, np.log(rng.lognormal(mean, 0.9).round(1).clip(0.1))


def simulate_election(rows=11_566):
    rng = RandomState(9)
    sizes = {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}
    age, edu = rng.choice(4, rows, p=[0.23, 0.36, 0.26, 0.15]), rng.choice(4, rows, p=[0.1, 0.37, 0.25, 0.28])
    state = rng.permutation(_draw_uneven_groups(rng, 51, rows, 1.2))
    groups = dict(zip(sizes, [age, edu, 4 * age + edu, state, state % 5], strict=True))
    black, female = rng.rand(rows) < 0.08, rng.rand(rows) < 0.57
    X = np.column_stack([np.ones(rows), black, female, rng.normal(0.54, 0.045, 51)[state], black & female])
    effects = sum(rng.normal(0, 0.2, sizes[name])[index] for name, index in groups.items())
    return X, groups, sizes, _draw_bernoulli(rng, X @ [-1.5, -1.7, -0.1, 3.5, -0.2] + effects)


def simulate_irt(items=20, people=100):
    rng = RandomState(10)
    slope, difficulty = rng.lognormal(0, 0.5, (items, 1)), rng.normal(-0.8, 1.5, (items, 1))
    return (_draw_bernoulli(rng, slope * (rng.standard_normal(people) - difficulty)),)


def simulate_horseshoe(rows=54, columns=1536):
    rng = RandomState(11)
    X = 0.8 * rng.standard_normal((rows, columns)) + rng.randn(rows, 4) @ rng.normal(0, 0.25, (4, columns))
    return X, _draw_bernoulli(rng, X[:, :3] @ [2.0, -2.0, 1.5]), 1 / ((columns - 1) * np.sqrt(rows) / 5)


def simulate_spatial(areas=1921, borders=5461):
    """Areas on a triangular lattice, with some borders dropped."""
    rng = RandomState(12)
    width = int(np.sqrt(areas))
    pairs = (np.arange(areas)[:, None, None] + [[0, 1], [0, width], [0, width + 1]]).reshape(-1, 2)
    pairs = pairs[pairs[:, 1] < areas]
    left, right = pairs[np.sort(rng.choice(len(pairs), borders, replace=False))].T.copy()
    exposure = np.ceil(rng.gamma(2.8, 1300, areas)).astype(int)
    row, column = np.divmod(np.arange(areas), width)
    effect = np.sin(row / 5) + np.cos(column / 4) + rng.normal(0, 0.5, areas)
    return left, right, exposure, 0.7, rng.poisson(exposure * np.exp(effect - 6.7))


def simulate_mixture(rows=1000):
    rng = RandomState(13)
    return (rng.normal(np.where(rng.rand(rows) < 0.6, -2.75, 2.75), 1.0),)


def simulate_topics(vocabulary=249):
    """Two long documents and four short ones; most words occur in only a few of them."""
    rng = RandomState(14)
    lengths = [2100, 1850, 300, 250, 250, 249]
    frequency = rng.normal(0, 0.8, vocabulary)
    words = [rng.choice(vocabulary, n, p=normalise(rng.normal(frequency, 2.0))) for n in lengths]
    return np.repeat(np.arange(len(lengths)), lengths), np.concatenate(words), len(lengths), vocabulary


def simulate_garch(steps=200):
    rng, first_sd = RandomState(15), 0.5
    y, variance = np.empty(steps), first_sd**2
    for t in range(steps):
        y[t] = rng.normal(5, np.sqrt(variance))
        variance = 1.5 + 0.5 * (y[t] - 5) ** 2 + 0.3 * variance
    return y, first_sd


def simulate_hmm(steps=100):
    rng = RandomState(16)
    y, high = np.empty(steps), False
    for t in range(steps):
        y[t] = rng.normal(9 if high else 3, 1)
        high = rng.rand() < (0.92 if high else 0.33)
    return (y,)


def simulate_gp_poisson():
    x = np.arange(-10, 11, 2)
    return x, RandomState(17).poisson(np.exp(3 + 1.4 * np.sin(x / 3)))


def simulate_softmax(rows=5000, columns=20, classes=5):
    rng = RandomState(18)
    X = rng.standard_normal((rows, columns))
    logits = rng.normal(0, 0.5, classes) + X @ rng.normal(0, 0.3, (columns, classes))
    return X, rng.gumbel(logits).argmax(axis=1), classes


def simulate_ordinal(rows=3000, columns=8, levels=5):
    rng = RandomState(19)
    X = rng.standard_normal((rows, columns))
    latent = rng.logistic(X @ rng.normal(0, 0.5, columns))
    return X, np.searchsorted(np.linspace(-2, 2, levels - 1), latent), levels


def simulate_survival(rows=4000, columns=6):
    rng = RandomState(20)
    X = rng.standard_normal((rows, columns))
    death = np.exp(1 + X @ rng.normal(0, 0.3, columns)) * rng.weibull(1.5, rows)
    last_seen = rng.uniform(0.5, 8, rows)
    return X, np.minimum(death, last_seen), death > last_seen


def simulate_slopes(groups=100, rows=5000):
    rng = RandomState(21)
    group, x = _draw_uneven_groups(rng, groups, rows, 0.7), rng.standard_normal(rows)
    mean = rng.normal(1, 0.7, groups)[group] + rng.normal(0.5, 0.3, groups)[group] * x
    return group, groups, x, mean + 0.6 * rng.standard_t(4, rows)


def simulate_wide(rows=200, columns=2000):
    rng = RandomState(22)
    X = rng.standard_normal((rows, columns))
    return X, rng.normal(X @ rng.normal(0, 0.03, columns), 0.5)


def simulate_gp_200(points=200):
    rng = RandomState(23)
    x = np.sort(rng.uniform(0, 10, points))
    return x, rng.normal(np.sin(1.5 * x) + 0.5 * np.cos(0.6 * x), 0.3)


def simulate_network(rows=500, columns=10, units=32):
    rng = RandomState(24)
    X = rng.standard_normal((rows, columns))
    return X, rng.normal(np.sin(X[:, 0]) + X[:, 1] * X[:, 2], 0.3), units
