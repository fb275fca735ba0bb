"""NumPy and SciPy code that must return the same values on traced values as on arrays."""

import numpy as np
import scipy.linalg as sl
from scipy import sparse, special
from scipy.special import logsumexp as lse

# A case names its inputs by these letters. All lie between 0.1 and 0.9.
SHAPES = {"a": (), "b": (), "u": (3,), "v": (4,), "w": (4,), "m": (3, 4), "s": (3, 3), "t": (2, 3, 4)}
RNG = np.random.default_rng(1)
X, Y = RNG.normal(size=(5, 4)), RNG.normal(size=(3, 4))
SPARSE = sparse.random_array((6, 4), density=0.4, random_state=0)
ROWS, MASK = np.array([2, 0, 0, -1, 1]), np.array([True, False, True, True])
KNOTS = np.array([0.2, 0.3, 0.6, 0.8])


def make_positive_definite(s):
    return s @ np.swapaxes(s, -1, -2) + np.eye(3)


def update_in_place(v):
    total = np.ones(4)
    total += v
    total *= v
    v **= 2
    return total + v


def unpack_rows(u, m):
    first, second, third = u
    return sum(row * first for row in m) + second * third


CASES = {
    "operators": lambda v, w: (
        v + w,
        2 - v,
        v * X,
        1 / v,
        v**w,
        2**v,
        -v,
        +v,
        abs(v - 0.5),
        v % 0.3,
        v // 0.3,
    ),
    "in place": update_in_place,
    "comparisons": lambda v, w: (v < w, v <= w, v > 0.5, v >= w, v == v, v != w),
    "logic": lambda v, w: ((v < w) & MASK, (v < w) | (v > 0.5), ~(v < w), (v < w) ^ MASK, (v < w) + MASK),
    "logical": lambda v: (
        np.logical_and(v, MASK),
        np.logical_or(v > 0.5, 0),
        np.logical_not(v),
        np.logical_xor(v, MASK),
    ),
    "exponentials": lambda v: (
        np.exp(v),
        np.expm1(v),
        np.exp2(v),
        np.log(v),
        np.log1p(v),
        np.log2(v),
        np.log10(v),
    ),
    "roots": lambda v, w: (
        np.sqrt(v),
        np.cbrt(v),
        np.square(v),
        np.reciprocal(v),
        np.hypot(v, w),
        np.float_power(v, w),
    ),
    "circular": lambda v, w: (
        np.sin(v),
        np.cos(v),
        np.tan(v),
        np.arcsin(v),
        np.arccos(v),
        np.arctan(v),
        np.arctan2(v, w),
    ),
    "angles": lambda v: (np.deg2rad(v), np.radians(v), np.rad2deg(v), np.degrees(v), np.sinc(v)),
    "hyperbolic": lambda v: (
        np.sinh(v),
        np.cosh(v),
        np.tanh(v),
        np.arcsinh(v),
        np.arccosh(1 + v),
        np.arctanh(v),
    ),
    "rounding": lambda v: (
        np.floor(9 * v),
        np.ceil(9 * v),
        np.rint(9 * v),
        np.trunc(-9 * v),
        v.round(1),
        np.divmod(v, 0.3)[1],
    ),
    "signs": lambda v, w: (
        np.sign(v - w),
        np.fabs(v - w),
        np.copysign(v, v - w),
        np.heaviside(v - w, 0.5),
        np.fmod(-v, 0.3),
    ),
    "extremes": lambda v, w: (
        np.maximum(v, w),
        np.minimum(v, 0.5),
        np.fmax(v, [np.nan, 0, 1, 0]),
        np.fmin(v, w),
    ),
    "finite": lambda v: (
        np.isnan(v),
        np.isinf(v),
        np.isfinite(v),
        np.isneginf(v),
        np.isposinf(v),
        np.nan_to_num(v),
        np.isclose(v, 0.5, atol=0.2),
    ),
    "logistic": lambda v, w: (
        special.expit(v),
        special.logit(v),
        special.log_expit(v),
        np.logaddexp(v, w),
        special.entr(v),
    ),
    "xlogy": lambda v, w: (
        special.xlogy(v, w),
        special.xlogy(MASK, w),
        special.xlog1py(v, w),
        special.log1p(v),
        special.expm1(v),
    ),
    "special": lambda v, w: (
        special.gammaln(v),
        special.erf(v),
        special.ndtr(v),
        special.log_ndtr(v),
        special.betaln(v, w),
    ),
    "gamma family": lambda v, w: (special.beta(v, w), special.multigammaln(v + 1, 3)),
    "choices": lambda v, w: (
        np.where(v > w, v, 2),
        np.where(MASK, v, w),
        np.select([v > 0.6, v > 0.3], [v, w], 7),
    ),
    "clip": lambda v, a: (np.clip(v, 0.3, 0.6), v.clip(None, a), np.clip(X, a, None)),
    "types": lambda v: (
        (9 * v).astype(int),
        (v > 0.5).astype(float),
        (v - v[0]).astype(bool),
        np.real(v),
        v.copy(),
    ),
    "polyval": lambda u, v: (np.polyval(u, v), np.polyval([1.0, 2.0], v), np.polyval(u, X)),
    "sum": lambda t: (
        t.sum(),
        t.sum(1),
        np.sum(t, (0, -1), keepdims=True),
        t.sum(where=MASK),
        (t > 0.5).sum(0),
    ),
    "moments": lambda t: (
        t.mean(),
        t.mean(-1),
        t.var(1, ddof=1),
        np.std(t, axis=(0, 1)),
        t.mean(-1, where=MASK),
    ),
    "average": lambda m, u: (
        np.average(m),
        np.average(m, 0, u),
        np.average(Y, weights=m),
        np.nansum(m),
        np.nanmean(m, 0),
    ),
    "prod": lambda t: (t.prod(), t.prod(1), np.prod(t, (0, 2), keepdims=True), t[:0].prod(0)),
    "max": lambda t: (
        t.max(),
        t.min(1),
        np.amax(t, (0, 2), keepdims=True),
        np.ptp(t, -1),
        t.argmax(1),
        t.argmin(),
    ),
    "any": lambda m: ((m > 0.7).any(0), (m > 0.2).all(1), np.count_nonzero(m > 0.5)),
    "cumulative": lambda m: (m.cumsum(), m.cumsum(1), np.cumsum(m, 0), m.cumprod(-1), np.cumprod(m)),
    "ufunc methods": lambda m, v: (
        np.add.reduce(m),
        np.maximum.accumulate(v),
        np.logaddexp.accumulate(m, 1),
        np.subtract.outer(v, m),
    ),
    "diff": lambda m, a: (
        np.diff(m),
        np.diff(m, 2, 0),
        np.diff(m, prepend=a, append=0.0),
        np.trapezoid(m, KNOTS),
    ),
    "logsumexp": lambda t: (
        lse(t),
        lse(t, axis=0),
        lse(t, (1, 2), keepdims=True),
        lse([t[0], t[1] + 1], axis=0),
    ),
    "weighted logsumexp": lambda m, v: (
        lse(m, 1, v),
        lse(m, b=MASK),
        lse(Y, b=v, axis=0),
        *lse(v, b=[1, -9, 1, 1], return_sign=True),
    ),
    "softmax": lambda m: (special.softmax(m), special.softmax(m, axis=1), special.log_softmax(m, 0)),
    "sort": lambda m, v: (
        np.sort(m),
        np.sort(m, 0),
        np.median(v),
        np.median(m, 0),
        np.searchsorted(KNOTS, v),
    ),
    "interp": lambda v, w: (
        np.interp(v, KNOTS, w),
        np.interp(X, KNOTS, w),
        np.interp(v, KNOTS, X[0], left=-1, right=2),
    ),
    "slices": lambda t: (t[1], t[-1, 2, 3], t[:, 1:], t[..., ::-2], t[None, :, None, 0], t[:, 5:], t[()]),
    "one index": lambda t, u: (
        u[ROWS],
        t[:, ROWS],
        t[..., [[0, 1], [3, 3]]],
        t[0, :, ROWS],
        t[:, 1, ROWS],
        u[[]],
    ),
    "several indices": lambda m, t: (
        m[ROWS, ROWS],
        t[:, ROWS[:, None], [0, 3]],
        t[[0, 1, 1], :, [3, 0, 2]],
        m[np.tril_indices(3)],
    ),
    "one index per row": lambda m, t: (
        m[np.arange(3), [3, 0, -1]],
        m[[2, 2, 0, 1], np.arange(4)],
        t[np.arange(2)[:, None], np.arange(3), ROWS[:3]],
    ),
    "masks": lambda v, t: (v[MASK], t[..., MASK], t[:, Y > 0], t[1, :, MASK], v[np.zeros(4, bool)]),
    "take": lambda m: (
        m.take(ROWS),
        np.take(m, ROWS, 1),
        np.take(m, [5, -7], 0, mode="wrap"),
        np.take(m, [5, -7], 1, mode="clip"),
    ),
    "take along": lambda m: (
        np.take_along_axis(m, ROWS[:3, None], 1),
        np.take_along_axis(m, ROWS[None, :4], 0),
    ),
    "bincount": lambda v: (np.bincount([1, 1, 0, 3], v), np.bincount([0, 0, 0, 1], weights=v, minlength=5)),
    "iteration": unpack_rows,
    "reshape": lambda t: (
        t.reshape(6, -1),
        t.reshape((4, 6), order="F"),
        t.ravel(),
        t.flatten(),
        t[:1].squeeze(),
        np.expand_dims(t, (0, 2)),
    ),
    "at least": lambda a, v: (
        np.atleast_1d(a),
        np.atleast_2d(v),
        np.atleast_3d(v),
        np.broadcast_to(v, (2, 4)),
        *np.broadcast_arrays(a, v),
    ),
    "transposes": lambda t: (
        t.T,
        t.mT,
        t.transpose(1, 2, 0),
        t.swapaxes(0, 1),
        np.moveaxis(t, 0, -1),
        np.rollaxis(t, 2),
        t[:1].T,
    ),
    "joins": lambda m, v: (
        np.concatenate([m, X, v[None]]),
        np.concatenate([X, m])[len(X) :],
        np.concatenate([X, m])[len(X) : -1],
        np.concatenate((m, m), None),
        np.stack([v, X[0], 2 * v], -1),
        np.append(v, 1.0),
    ),
    "index tricks": lambda a, v, m: (
        np.r_[0, a, v, 1:3, 0:1:3j],
        np.r_[m, X],
        np.c_[v, X.T, 0:4],
        np.r_[1, 2.0].at[0].set(a) if hasattr(a, "at") else np.r_[a, 2.0],
    ),
    "quantiles": lambda v, t: (
        np.quantile(v, 0.3),
        np.quantile(t, [0, 0.45, 1], axis=1),
        np.percentile(t, [10, 90]),
    ),
    "covariances": lambda v, w, m: (np.cov(v), np.cov(m, v), np.cov(m, rowvar=False), np.corrcoef(v, w)),
    "vander": lambda v: (np.vander(v), np.vander(v, 3, increasing=True)),
    "stacks": lambda a, v: (
        np.hstack([a, v, 1]),
        np.vstack([v, X]),
        np.dstack([v, v]),
        np.column_stack([v, X.T]),
    ),
    "block": lambda s, u, a: (
        np.block([[s, u[:, None]], [u, a]]),
        np.insert(u, 1, a),
        np.insert(s, 0, 0.0, axis=1),
        np.delete(s, 1, 0),
    ),
    "splits": lambda m: (*np.split(m, 2, 1), *np.array_split(m, 2), *np.hsplit(m, [1, 9]), *np.vsplit(m, 3)),
    "repeats": lambda m: (np.tile(m, (2, 1, 2)), m.repeat(2), np.repeat(m, [1, 0, 2], 0), np.resize(m, 15)),
    "rolls": lambda m, v: (
        np.roll(v, 1),
        np.roll(m, 5),
        np.roll(m, -1, 0),
        np.flip(m),
        np.flipud(m),
        np.fliplr(m),
        np.rot90(m),
    ),
    "pad": lambda m, v: (
        np.pad(v, (1, 0)),
        np.pad(m, ((0, 1), (2, 0)), constant_values=3),
        np.pad(v, 2, "edge"),
        np.pad(m, 1, "reflect"),
    ),
    "diagonals": lambda t, m, u: (
        np.diag(u),
        np.diag(u, 1),
        np.diag(u, -2),
        np.diag(m, 2),
        np.diag(m, -1),
        t.diagonal(0, 1, 2),
        m.trace(),
    ),
    "triangles": lambda t, s: (
        np.tril(t),
        np.triu(t, 1),
        np.tril(s, -1),
        np.diagflat(s[:1]),
        np.linalg.trace(t),
        s[np.triu_indices_from(s)],
    ),
    "fills": lambda v, a: (
        np.zeros_like(v),
        np.ones_like(v),
        np.full_like(v, a),
        np.full((2, 2), a),
        np.linspace(a, 2, 4),
    ),
    "arrays": lambda a, b, v: (
        np.array([a, 1 - b, 2]),
        np.array([[a, 0], [b, a]]),
        np.asarray(v),
        np.array(v, dtype=float, ndmin=2),
    ),
    "grids": lambda u, v, m: (
        *np.meshgrid(u, v),
        *np.meshgrid(u, v, indexing="ij"),
        np.apply_along_axis(np.diff, 0, m),
    ),
    "matmul": lambda m, v, u, t: (X @ v, u @ m, v @ v, m @ X.T, t @ v, u @ t, t @ m.T, t.mT @ t),
    "dot": lambda m, v, t, a: (
        np.dot(X, v),
        m.dot(t.mT),
        np.dot(a, v),
        np.inner(m, t),
        np.vdot(m, Y),
        np.vecdot(m, v),
    ),
    "outer": lambda u, v, s, m: (
        np.outer(u, v),
        np.kron(s, m),
        np.kron(u, Y),
        np.linalg.multi_dot([s, m, v]),
    ),
    "tensordot": lambda t, m: (
        np.tensordot(t, m),
        np.tensordot(t, m, (1, 0)),
        np.tensordot(m, t, ([1, 0], [2, 1])),
        np.tensordot(m, m, 0),
    ),
    "einsum": lambda t, m, v: (
        np.einsum("ij,j->i", m, v),
        np.einsum("...j,kj", t, X),
        np.einsum("bij,ik,k->jb", t, m, v),
        np.einsum("ji", m),
    ),
    "einsum diagonals": lambda s, t: (
        np.einsum("ii", s),
        np.einsum("ii->i", s),
        np.einsum("ii,aib->ba", s, t),
        np.einsum("abc->b", t),
    ),
    "convolve": lambda u, v: tuple(
        f(x, y, mode)
        for f in (np.convolve, np.correlate)
        for x, y in ((X[:, 0], v), (u, v))
        for mode in ("full", "same", "valid")
    ),
    "sparse": lambda v, m: (
        SPARSE @ v,
        SPARSE.tocsr() @ m.T,
        v @ SPARSE.T,
        m @ SPARSE.T.tocsc(),
        sparse.csr_matrix(SPARSE) * v,
        SPARSE.dot(v),
        SPARSE.tocsr().dot(v),
    ),
    "norm": lambda m, v: (
        np.linalg.norm(m),
        np.linalg.norm(m, axis=1, keepdims=True),
        np.linalg.norm(v, 1),
        np.linalg.norm(v, np.inf),
        sl.norm(v, 3),
    ),
    "cholesky": lambda s, t: (
        np.linalg.cholesky(make_positive_definite(s)),
        np.linalg.cholesky(make_positive_definite(t)),
        sl.cholesky(make_positive_definite(s)),
        sl.cholesky(make_positive_definite(s), lower=True),
    ),
    "solve": lambda s, u, t: (
        np.linalg.solve(s + np.eye(3), u),
        np.linalg.solve(make_positive_definite(s), t),
        np.linalg.inv(make_positive_definite(t)),
        sl.inv(s + np.eye(3)),
    ),
    "scipy solve": lambda s, u: (
        sl.solve(s + np.eye(3), u, transposed=True),
        sl.solve(make_positive_definite(s), u, assume_a="pos"),
        sl.solve(s + 3 * np.eye(3), u, assume_a="sym"),
    ),
    "determinants": lambda s, t: (
        np.linalg.det(s),
        *np.linalg.slogdet(-make_positive_definite(t)),
        sl.det(s),
        np.linalg.matrix_power(s, 5),
        np.linalg.matrix_power(make_positive_definite(s), -1),
    ),
    "triangular": lambda s, u, m: (
        sl.solve_triangular(s, u),
        sl.solve_triangular(s, m, lower=True),
        sl.solve_triangular(s, u, "T"),
        sl.solve_triangular(s, m, 1, True, True),
    ),
    "cho_solve": lambda s, u, m: (
        sl.cho_solve((s, True), u),
        sl.cho_solve(sl.cho_factor(make_positive_definite(s)), m),
    ),
    "structured": lambda s, u, v: (sl.block_diag(s, u, Y), sl.toeplitz(u), sl.toeplitz(u, v)),
    "diagonal matrices": lambda u, s, m: (
        np.diag(u) @ m,
        m.T @ np.diag(u).T,
        np.diag(u) @ u,
        u @ np.diag(u),
        np.diag(u) @ np.diag(u),
        np.diag(u, 1)[:3, :3] @ s,
        np.diag(np.diag(u)),
        np.linalg.solve(np.diag(u), m),
        np.linalg.inv(np.diag(u)),
        np.linalg.cholesky(np.diag(u)),
        *np.linalg.slogdet(np.diag(-u)),
    ),
    "diagonals of products": lambda s, m, u: (
        np.trace(m @ Y.T),
        np.diag(s @ s),
        np.diag(m.T @ s @ m),
        np.diag(s @ m),
        np.trace(s @ s, 1),
        np.diag((s @ s).T),
        np.diag(np.einsum("ijk,k->ij", s[..., None] * u, u)),
    ),
    "series": lambda v, u: (
        np.polynomial.polynomial.polyval(X, u),
        np.polynomial.chebyshev.chebval(u, v),
        np.polynomial.legendre.legval(u, KNOTS),
    ),
    "power transforms": lambda v, a: (
        special.boxcox(v, a),
        special.boxcox1p(v, a),
        special.inv_boxcox(v, a),
        special.inv_boxcox1p(v, a),
        special.exprel(v),
        special.exp2(a),
        special.exp10(a),
        np.logaddexp2(v, a),
        np.logspace(a, 1, 3),
        np.geomspace(a, 2, 3),
    ),
    "counting and losses": lambda v, a: (
        special.comb(5 + a, v),
        special.binom(a, 2),
        special.factorial(a),
        special.loggamma(a),
        special.kl_div(v, a),
        special.huber(0.5, v),
        special.erfcinv(a),
    ),
    "named distribution functions": lambda a: (
        special.chdtr(3, a),
        special.chdtrc(3, a),
        special.gdtr(0.5, 1.5, 2 * a),
        special.gdtrc(0.5, 1.5, 2 * a),
        special.pdtr(2, a),
        special.pdtrc(2, a),
    ),
    "options of reductions": lambda m, v: (
        m.max(1, initial=0.7),
        np.min(v, where=MASK, initial=1.0),
        np.argmax(m, 0, keepdims=True),
        np.median(m, 1, keepdims=True),
        np.quantile(v, [0.2, 0.7], keepdims=True),
        np.cumsum(v, dtype=float),
        *(f(np.where(MASK, m, np.nan), 1) for f in (np.nanmax, np.nanmin, np.nanvar, np.nanstd)),
    ),
    "piecewise": lambda v, m, u: (
        np.piecewise(v, [v < 0.6, v < 0.3], [np.sin, 2.0, np.square]),
        np.choose(MASK * 1, [v, 0.5]),
        np.digitize(v, KNOTS),
        np.add.reduceat(m, [1, 3], 1),
        np.ediff1d(v, to_begin=1.0),
        np.cross(m.T, u),
        *np.atleast_2d(v, u),
        *divmod(v, 0.3),
    ),
    "matrix functions": lambda s, u, m: (
        sl.expm(3 * s),
        sl.solve_discrete_lyapunov(s / 4, np.diag(u)),
        sl.circulant(u),
        np.linalg.vector_norm(m, ord=1),
    ),
}
CASES["array API"] = lambda m, v, u: (
    np.matvec(m, v),
    np.vecmat(u, m),
    *np.unstack(m, axis=1),
    np.cumulative_sum(m, axis=1, include_initial=True),
    np.cumulative_prod(v),
)
