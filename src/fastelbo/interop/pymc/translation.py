"""The translation of a PyMC model into sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pymc.logprob.transforms import SimplexTransform
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from scipy import special

from fastelbo.distributions import Distribution, constraints
from fastelbo.distributions.range_analysis import simplex_exp
from fastelbo.graph.tracing import lift_node_function
from fastelbo.interop.operations import make_discrete_placeholder, make_latent_placeholder, widen_dtype
from fastelbo.interop.pymc.distributions import find_equivalent
from fastelbo.interop.pymc.pytensor_graph import translate_graph
from fastelbo.interop.translated import Bijection, DensityOnlyDistribution, TranslatableSource


def unconstrain_variable(model: Any, rv: Any, value: Any) -> Any:
    """Return the symbolic unconstrained coordinates at which the free variable `rv` equals `value`."""
    transform = model.rvs_to_transforms[rv]
    return value if transform is None else transform.forward(value, *rv.owner.inputs)


class ModelTranslator:
    """Assigns each random variable its traced value, and translates the sites from PyMC's graphs."""

    def __init__(self, source: TranslatableSource, model: Any) -> None:
        self._source, self._model = source, model
        self._known: dict[Any, Any] = {}

    def _translate_variables(
        self, variables: Sequence[Any], known: dict[Any, Any] | None = None
    ) -> list[Any]:
        known = self._known if known is None else known
        for x in list(ancestors(variables, blockers=known)):
            if isinstance(x, SharedVariable) and x not in known:
                value = x.get_value()
                known[x] = widen_dtype(value) if isinstance(value, np.ndarray | np.generic) else value
            elif x.owner and isinstance(x.owner.op, CheckParameterValue) and not self._model.check_bounds:
                known.update(dict.fromkeys(x.owner.inputs[1:], np.array(True)))
        return translate_graph(variables, known)

    def add_sites(self) -> None:
        source, model, known, bijections = self._source, self._model, self._known, {}
        for name, rv in model.named_vars.items():
            if name in source.discrete_sites:
                known[rv] = make_discrete_placeholder(name, source.value_shapes[name])
                known[model.rvs_to_values[rv]] = known[rv]
            elif rv in model.free_RVs:
                known[model.rvs_to_values[rv]] = z = make_latent_placeholder(name, source.shapes[name])
                bijections[rv] = self._build_bijection(rv, z)
                known[rv] = bijections[rv].value
            elif rv in model.observed_RVs:
                (known[rv],) = self._translate_variables([model.rvs_to_values[rv]])
        distributions = {rv: find_equivalent(rv, self._translate_variables) for rv in model.basic_RVs}
        distributions.update(self._translate_formulas([rv for rv, fn in distributions.items() if fn is None]))
        for name, x in model.named_vars.items():
            if x in distributions:
                kind: Any = "latent" if x in bijections else "discrete" if x in model.free_RVs else "observed"
                source.add_site(name, kind, known[x], distributions[x], bijections.get(x))
            elif x in model.potentials or x in model.deterministics:
                kind = "factor" if x in model.potentials else "deterministic"
                source.add_site(name, kind, *self._translate_variables([x]))

    def _translate_formulas(self, rvs: list[Any]) -> dict[Any, Distribution]:
        log_probs = self._translate_variables(self._model.logp(rvs, jacobian=False, sum=False)) if rvs else []
        return {
            rv: DensityOnlyDistribution.from_terms(type(rv.owner.op).__name__.removesuffix("RV"), "", terms)
            for rv, terms in zip(rvs, log_probs, strict=True)
        }

    def _build_bijection(self, rv: Any, z: Any) -> Bijection:
        transform, coordinates = self._model.rvs_to_transforms[rv], self._model.rvs_to_values[rv]
        if transform is None:
            return Bijection(z, z, 0.0, lambda value: value)
        value_input, known = rv.type(), dict(self._known)
        unconstrained = unconstrain_variable(self._model, rv, value_input)

        def invert_value(value: Any) -> Any:
            return self._translate_variables([unconstrained], {**known, value_input: value})[0]

        if type(transform) is SimplexTransform:
            logs = special.log_softmax(np.concatenate([z, -z.sum(-1, keepdims=True)], -1), -1)
            value = constraints.simplex.certify(lift_node_function(simplex_exp)(logs))
            return Bijection(z, value, np.log(logs.shape[-1]) + logs.sum(-1), invert_value)
        value, log_jacobian = self._translate_variables(
            [method(coordinates, *rv.owner.inputs) for method in (transform.backward, transform.log_jac_det)]
        )
        value = np.broadcast_to(value, self._source.value_shapes[rv.name])
        return Bijection(z, value, log_jacobian, invert_value)
