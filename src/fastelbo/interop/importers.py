"""Models that are written for another library. Each library is imported on first use."""

import gc
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.interop.foreign import ForeignDensity
from fastelbo.interop.translated import import_model
from fastelbo.model import Density
from fastelbo.optional_imports import import_optional
lazy from fastelbo.interop.numpyro.model import NumPyroSource
lazy from fastelbo.interop.pymc.model import PyMCSource
lazy from fastelbo.interop.stan import StanSource


def from_numpyro(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Density:
    """Import an unchanged NumPyro model, in float64 and with NumPyro's unconstrained coordinates.

    Parameters
    ----------
    f : callable
        The model function. Its discrete latents are summed out. A subsampled plate covers all of its rows.
    *args, **kwargs
        Passed on to `f`.

    Returns
    -------
    Density
        A `Model` on fastelbo's kernels. If an operation has no translation, or the translation differs from
        NumPyro at a test point, a density that calls JAX's compiled gradient and prints the reason.

    Examples
    --------
    >>> import pytest
    >>> numpyro = pytest.importorskip("numpyro")
    >>> def unit(y):
    ...     mean = numpyro.sample("mean", numpyro.distributions.Normal(0, 1))
    ...     numpyro.sample("y", numpyro.distributions.Normal(mean, 1), obs=y)
    >>> from_numpyro(unit, np.array([1.0, 3.0])).log_density_and_grad([0.0])[1]
    array([4.])
    """
    import_optional("numpyro")
    if not callable(f):
        raise TypeError(f"the first argument must be the model function, not {type(f).__name__}")
    is_user_x64 = import_optional("jax").config.jax_enable_x64
    model = import_model(NumPyroSource(f, args, kwargs, is_user_x64))
    if not is_user_x64:
        # JAX reuses its view of a NumPy array while that view is alive, whatever the precision, so float64
        # views in unreachable jaxprs would break the user's next float32 trace of `f`.
        gc.collect()
    return model


def from_pymc(model: Any) -> Density:
    """Import an unchanged PyMC model, with PyMC's unconstrained coordinates and its present data.

    Parameters
    ----------
    model : pymc.Model or pymc.FrozenModel
        Its discrete free variables are summed out.

    Returns
    -------
    Density
        A `Model` on fastelbo's kernels. If an operation has no translation, or the translation differs from
        PyMC at a test point, a density that calls PyTensor's compiled gradient and prints the reason.

    Examples
    --------
    >>> import pytest
    >>> pm = pytest.importorskip("pymc")
    >>> with pm.Model() as unit:
    ...     y = pm.Normal("y", pm.Normal("mean"), observed=[1.0, 3.0])
    >>> from_pymc(unit).log_density_and_grad([0.0])[1]
    array([4.])
    """
    if not isinstance(model, import_optional("pymc").model.core.BaseModel):
        raise TypeError(f"model must be a pymc.Model, not {type(model).__name__}")
    return import_model(PyMCSource(model))


def from_stan(
    code: str | os.PathLike[str], data: Mapping[str, Any] | str | os.PathLike[str] | None = None
) -> Density:
    """Import a Stan program. It runs on stanli, which needs no C++ compiler.

    stanli drops constant terms, so the ELBO is known only up to a constant and `evidence` refuses.

    Parameters
    ----------
    code : str or path
        The program, or the path of its file.
    data : mapping, or the path of a Stan JSON file, optional

    Returns
    -------
    Density
        Its sites are the parameters and the transformed parameters.

    Examples
    --------
    >>> import pytest
    >>> _ = pytest.importorskip("stanli")
    >>> code = "data {real y;} parameters {real mu;} model {y ~ normal(mu, 1);}"
    >>> from_stan(code, {"y": 3}).log_density_and_grad([1.0])
    (-2.0, array([2.]))
    """
    stanli = import_optional("stanli")
    import_optional("bridgestan")
    if isinstance(code, str) and ("{" in code or "\n" in code):
        name, text, include_directory = "from text", code, Path.cwd()
    else:
        path = Path(code)
        name, text, include_directory = path.stem, path.read_text("utf-8-sig"), path.parent
    try:
        program = stanli.stan_to_mir(text, include_paths=[include_directory])
    except RuntimeError as error:
        raise ModelError(f"Stan cannot compile the program: {error}") from None
    return ForeignDensity(StanSource(name, program, _encode_stan_data(data), text))


def _encode_stan_data(data: Any) -> str:
    if isinstance(data, str | os.PathLike):
        try:
            data = json.loads(Path(data).read_bytes())
        except ValueError as error:
            raise ModelError(f"the data file {data} is not JSON: {error}") from None
    if not isinstance(data, Mapping | None):
        raise TypeError(f"data must be a dict or the path of a JSON file, not {type(data).__name__}")
    return json.dumps({name: _encode_stan_value(name, value) for name, value in (data or {}).items()})


def _encode_stan_value(name: str, value: Any) -> Any:
    """Stan encodes infinity and NaN as strings, and accepts 3 for a real but not 3.0 for an integer."""
    if isinstance(value, float | np.floating):
        if not math.isfinite(number := float(value)):
            return json.dumps(number)
        return int(number) if number.is_integer() and abs(number) < 2**31 else number
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [_encode_stan_value(name, part) for part in value]
    if (array := np.asarray(value)).dtype.kind not in "fiub" or np.ma.is_masked(value):
        raise ModelError(f"Stan's data must be numbers with none missing, but {name!r} holds {value!r}")
    return _encode_stan_value(name, array.tolist())
