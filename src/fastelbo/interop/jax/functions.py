"""JAX's library functions that have stable or faster equivalents than their expansion into primitives."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from scipy import special

from fastelbo.interop.operations import softplus

CALL_PRIMITIVES = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}
JAX_DIRECTORY = Path(jax.__file__).parent

# For each function name in a jaxpr, the JAX function and its equivalent.
_FUNCTIONS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "softplus": (jax.nn.softplus, softplus),
    "log_sigmoid": (jax.nn.log_sigmoid, special.log_expit),
    "relu": (jax.nn.relu, lambda x: np.where(x <= 0, 0.0, x)),
    "gamma_real": (jax.scipy.special.gamma, special.gamma),
    "logaddexp": (jnp.logaddexp, np.logaddexp),
    **{
        name: (getattr(jax.scipy.special, name), getattr(special, name))
        for name in ("betaln", "erfcx", "log_ndtr", "logit", "ndtr", "ndtri", "xlog1py", "xlogy")
    },
    **{name: (getattr(jnp.linalg, name), getattr(np.linalg, name)) for name in ("det", "inv", "slogdet")},
}


def get_call_body(equation: Any) -> Any:
    return equation.params.get("call_jaxpr") or equation.params.get("jaxpr")


def is_defined_in(body: Any, path: Path) -> bool:
    """Whether the source of the function that `body` was traced from is at or below `path`."""
    return Path(body.debug_info.func_filename or "").is_relative_to(path)


def find_equivalent_function(equation: Any) -> Callable[..., Any] | None:
    """Return the equivalent of the function that a call `equation` computes, or None.

    A call keeps its name when `vmap` or `grad` transforms its body, so the name only selects a candidate.
    The body must equal a fresh trace of that candidate, optionally mapped over leading axes.
    """
    body = get_call_body(equation)
    name = body.debug_info.func_name.lstrip("_")
    if name not in _FUNCTIONS or not is_defined_in(body, JAX_DIRECTORY) or not equation.invars:
        return None
    candidate, equivalent = _FUNCTIONS[name]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in body.in_avals]
    mappable_axis_count = types[0].ndim if len({x.shape for x in types}) == 1 else 0
    for _ in range(mappable_axis_count + 1):
        try:
            expected = get_call_body(jax.make_jaxpr(candidate)(*types).eqns[-1])
        except TypeError, ValueError:  # the transformation changed the number or the shapes of the operands
            return None
        if expected is body or str(expected) == str(body):
            return equivalent
        candidate = jax.vmap(candidate)
    return None
