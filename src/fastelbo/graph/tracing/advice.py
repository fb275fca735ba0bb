"""Error messages that suggest alternatives to code that cannot be traced."""

from fastelbo.errors import TracingError

_ALTERNATIVES = {
    "nonzero": "np.where(condition, a, b)",
    "argsort": "np.sort, or the ordered_vector constraint",
    "eigh": "np.linalg.cholesky",
    "eig": "np.linalg.cholesky",
    "svd": "np.linalg.cholesky",
    "pinv": "np.linalg.solve",
    "lstsq": "np.linalg.solve",
    "put": "x[i] = value",
    "putmask": "np.where(mask, values, x)",
    "place": "x[mask] = values",
    "at": "x.at[i] and its methods",
    "eigvalsh": "np.linalg.slogdet or np.linalg.cholesky",
    "lfilter": "fe.scan",
    "odeint": "fixed steps in fe.scan",
    "solve_ivp": "fixed steps in fe.scan",
    "trapezoid": "np.trapezoid",
    "cumulative_trapezoid": "np.cumsum",
    "convolve": "np.convolve",
    "gradient": "np.diff",
    "flat": "x.ravel() to read, and np.fill_diagonal or x[i, j] = value to write",
    **dict.fromkeys(("cdist", "pdist"), "np.linalg.norm(a[:, None] - b, axis=-1)"),
    **dict.fromkeys(
        ("CubicSpline", "BSpline", "interp1d"), "basis @ weights with a basis of data, or np.interp"
    ),
    **dict.fromkeys(("pdf", "pmf"), "np.exp of log_prob from fastelbo.distributions"),
    **dict.fromkeys(("logpdf", "logpmf"), "log_prob from fastelbo.distributions"),
    **dict.fromkeys(
        ("cdf", "logcdf", "sf", "logsf", "ppf"),
        "cdf, log_cdf, log_survival or icdf from fastelbo.distributions, or scipy.special.ndtr and ndtri",
    ),
    "partition": "np.sort",
    "compress": "x[mask], with a mask of data",
}


def make_unsupported_error(name: str) -> TracingError:
    alternative = _ALTERNATIVES.get(
        name.rpartition(".")[2], "arithmetic and the functions that the modelling guide lists"
    )
    return TracingError(
        f"{name} is not supported on values that depend on a latent. Use {alternative}; "
        "or give the density and its gradient to fe.from_gradient"
    )
