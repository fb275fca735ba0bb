"""Log densities and their gradients, with no compiled kernel."""

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_points
from fastelbo.approximations.gaussian.base import Array
from fastelbo.model.density import Density


def log_density(model: Density, z: ArrayLike) -> Array | float:
    """Evaluate log p(x, z) at z of shape (dim,) or (n, dim), as `Density.log_density` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> log_density(fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2), [1.0, 2.0])
    -2.5
    """
    z = check_points(z, model.dim)
    rows = np.atleast_2d(z)
    values, _ = model._evaluate_in_numpy(rows, False)
    raise_non_finite_error(model, rows, np.isnan(values), "the log density is NaN")
    return float(values[0]) if z.ndim == 1 else values


def log_density_and_grad(model: Density, z: ArrayLike) -> tuple[Array | float, Array]:
    """Evaluate log p(x, z) and its gradient in z, as `Density.log_density_and_grad` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> log_density_and_grad(fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2), [1.0, 2.0])
    (-2.5, array([-1., -2.]))
    """
    z = check_points(z, model.dim)
    rows = np.atleast_2d(z)
    values, gradients = model._evaluate_in_numpy(rows, True)
    assert gradients is not None
    raise_non_finite_error(model, rows, np.isnan(values), "the log density is NaN")
    raise_non_finite_error(model, rows, np.isnan(gradients).any(axis=1), "the gradient is NaN")
    return (float(values[0]), gradients[0]) if z.ndim == 1 else (values, gradients)


def raise_non_finite_error(
    model: Density, rows: Array, is_non_finite: np.ndarray | np.bool_, problem: str
) -> None:
    """Raise the model's error for the first row at which `is_non_finite` is true."""
    if is_non_finite.any():
        raise model._make_non_finite_error(problem, rows[is_non_finite.argmax()])
