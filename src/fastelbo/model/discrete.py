"""A model's discrete latents, summed out of its density and recovered afterwards.

If every term depends on at most one element of a site, then setting all its elements to one value
gives each term at that value. So a site costs one new axis, however many rows and values it has.
Elements that share a term are taken together, as one variable with a value for each combination.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.errors import ModelError
from fastelbo.graph.discrete.batching import vectorise_graph
from fastelbo.graph.discrete.element_dependence import MULTIPLE_DEPENDENCE, find_element_dependence
from fastelbo.graph.discrete.elimination import (
    Beliefs,
    Factor,
    Variable,
    check_table_size,
    eliminate_variables,
)
from fastelbo.graph.discrete.labels import Label
from fastelbo.graph.node import Node, Shape, broadcast, constant
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.graph.rewrites.terms import split_terms
from fastelbo.graph.tracing import Tracer
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model.evaluation import Evaluator
from fastelbo.model.sites import Site, describe_first_row

# The maximum number of combinations of elements that share one term: for example, 12 binary elements.
MAX_COMBINATIONS = 4096


def find_label_dependencies(outputs: Sequence[Node]) -> dict[Node, frozenset[Node]]:
    """Give, for each node that `outputs` need, the values of discrete sites that it depends on."""
    found: dict[Node, frozenset[Node]] = {}
    for node in sort_topologically(outputs):
        own = frozenset([node] if isinstance(node.op, Label) else ())
        found[node] = own.union(*(found[x] for x in node.inputs))
    return found


def _make_enumeration_error(site: Site, reason: str) -> ModelError:
    return ModelError(f"the discrete site {site.name!r} cannot be summed out: {reason}")


def _get_support_bounds(site: Site) -> tuple[np.ndarray, np.ndarray]:
    """Give each element's lowest and highest value, as arrays that broadcast to the site's shape."""
    assert site.distribution is not None
    support = site.distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    advice = (
        "Pass obs= if it is data. Otherwise give it fixed bounds, with DiscreteUniform and its log_prob in "
        "fe.factor, or draw it in an fe.Guide. As it is, the model can only be simulated"
    )
    if not isinstance(support, constraints.Range) or site.log_prob is None:
        raise _make_enumeration_error(
            site, f"the values in its support, {support}, cannot be listed. {advice}"
        )
    low, high = support.lower_bound, support.upper_bound
    if isinstance(low, Tracer) or isinstance(high, Tracer):
        raise _make_enumeration_error(site, f"its support depends on a latent. {advice}")
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise _make_enumeration_error(site, f"its support, {support}, is infinite. {advice}")
    low, high = (
        np.array(x if np.ptp(x) else np.max(x), np.int64, ndmin=len(site.shape)) for x in (low, high)
    )
    return low, high


def _make_flat_indices(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


class _EnumeratedSite:
    """A site as a variable, with the owners of the terms that depend on it.

    `values` stacks the site's value for each value of the variable. Where bounds differ by element,
    some are padding, and not `possible`.
    """

    def __init__(self, site: Site, position: int, terms: Mapping[Node, str]) -> None:
        self.site, (low, high) = site, _get_support_bounds(site)
        width, shape = int((high - low).max()) + 1, site.shape
        long_axes = [axis for axis, n in enumerate(shape) if n > 1]
        choices = (axes for n in range(len(long_axes) + 1) for axes in itertools.combinations(long_axes, n))
        coupling_site = ""
        for axes in sorted(choices, key=lambda axes: math.prod(shape[axis] for axis in axes)):
            joint = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
            if axes and math.prod(joint) * math.log2(max(width, 2)) > math.log2(MAX_COMBINATIONS):
                raise _make_enumeration_error(
                    site,
                    f"a term of site {coupling_site!r} depends on several of its elements at once, and they "
                    f"have more than {MAX_COMBINATIONS:,} combinations. Let each term depend on one element; "
                    "sum a Markov chain by the forward algorithm in fe.scan; or draw it in an fe.Guide",
                )
            rows = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
            self.owners = dict(
                zip(
                    terms,
                    find_element_dependence(list(terms), site.value, _make_flat_indices(rows)),
                    strict=True,
                )
            )
            if not (
                mixed := [
                    terms[x] for x, found in self.owners.items() if (found == MULTIPLE_DEPENDENCE).any()
                ]
            ):
                break
            coupling_site = mixed[0]
        self.variable = Variable(position, site.name, width ** math.prod(joint), rows)
        check_table_size([self.variable], shape)
        digits = np.indices((width,) * math.prod(joint)).reshape(math.prod(joint), -1)
        unclipped_values = low + digits.T.reshape(-1, *joint)
        self.values = np.minimum(unclipped_values, high)
        self.possible = (unclipped_values <= high).all(axis=tuple(axis + 1 for axis in axes), keepdims=True)
        self.lowest, self.highest = int(low.min()), int(high.max())

    def build_padding_factors(self) -> list[Factor]:
        """Give the factor that gives padding values zero probability, if there are any."""
        if self.possible.all():
            return []
        variable = self.variable
        table = broadcast(constant(np.where(self.possible, 0, -np.inf)), (variable.count, *variable.rows))
        return [Factor(table, variable.rows, {variable: _make_flat_indices(variable.rows)})]

    def marginalise_by_value(self, probabilities: np.ndarray) -> np.ndarray:
        """Turn probabilities of shape (count, *rows) into those of each element's values."""
        shape, width = self.site.shape, self.highest - self.lowest + 1
        flat_indices = _make_flat_indices(shape) * width + self.values - self.lowest
        weights = np.broadcast_to(probabilities, flat_indices.shape)
        return np.bincount(flat_indices.ravel(), weights.ravel(), math.prod(shape) * width).reshape(
            *shape, width
        )


def _enumerate_sites(
    discrete: Sequence[Site], split_parts: Mapping[Site, Sequence[Node]]
) -> list[_EnumeratedSite]:
    names = {x: site.name for site, terms in split_parts.items() for x in terms}
    dependencies = find_label_dependencies(list(names))
    return [
        _EnumeratedSite(site, k, {x: name for x, name in names.items() if site.value in dependencies[x]})
        for k, site in enumerate(discrete)
    ]


def _split_coupled_terms(terms: Mapping[Site, Node], rows: Mapping[Site, Shape]) -> dict[Site, list[Node]]:
    """Split each term that mixes the `rows` of a discrete site, as a sum over them does."""
    split_parts = {site: [term] for site, term in terms.items()}
    dependencies = find_label_dependencies(list(terms.values()))
    for discrete, shape in rows.items():
        users = {site: term for site, term in terms.items() if discrete.value in dependencies[term]}
        found = find_element_dependence(list(users.values()), discrete.value, _make_flat_indices(shape))
        for (site, term), own in zip(users.items(), found, strict=True):
            if (own == MULTIPLE_DEPENDENCE).any():
                split_parts[site] = [x.factor * x.array for x in split_terms(term)]
    return split_parts


def _check_supports(sites: Sequence[Site], discrete: Sequence[Site]) -> None:
    latents = [site for site in sites if site.kind == "latent"]
    dependencies = find_label_dependencies([site.value for site in latents])
    for site, latent in itertools.product(discrete, latents):
        if site.value in dependencies[latent.value]:
            raise _make_enumeration_error(
                site,
                f"the support of site {latent.name!r} depends on it. Sample {latent.name!r} on a fixed "
                "support, and then shift and scale it",
            )


class DiscreteMarginalisation:
    """The exact sum of a density over its discrete sites.

    `sites` holds the sites with the terms that are left, which depend on no discrete value. The sum for
    a group of linked discrete sites is the `log_prob` of one of them.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        discrete = [site for site in sites if site.kind == "discrete" and site.value.size]
        _check_supports(sites, discrete)
        dependencies = find_label_dependencies([x.log_prob for x in sites if x.log_prob and discrete])
        terms = {x: x.log_prob for x in sites if x.log_prob and dependencies.get(x.log_prob)}
        split_parts = _split_coupled_terms(terms, {site: site.shape for site in discrete})
        self._enumerated = _enumerate_sites(discrete, split_parts)
        if any(x.variable.rows != x.site.shape for x in self._enumerated):  # more terms can now stay whole
            split_parts = _split_coupled_terms(terms, {x.site: x.variable.rows for x in self._enumerated})
            self._enumerated = _enumerate_sites(discrete, split_parts)
        dependencies = find_label_dependencies([x for own in split_parts.values() for x in own])
        self._factors = self._tabulate(
            {site: [x for x in own if dependencies[x]] for site, own in split_parts.items()}
        )
        factors = [*self._factors.values(), *(x.build_padding_factors() for x in self._enumerated)]
        self._steps = eliminate_variables(
            [x.variable for x in self._enumerated], list(itertools.chain(*factors))
        )

        remaining = {site: [x for x in own if not dependencies[x]] for site, own in split_parts.items()}
        for step in self._steps:
            if not step.result.owners:
                site = discrete[step.variable.position]
                remaining.setdefault(site, site.terms).append(step.result.table)
        self.sites = [_replace_terms(site, remaining[site]) if site in remaining else site for site in sites]

    def _tabulate(self, terms: Mapping[Site, Sequence[Node]]) -> dict[Site, list[Factor]]:
        """Compute each term at every combination of the values that it depends on."""
        tables = {x: x for own in terms.values() for x in own}
        owners_by_term = {
            x: {e.variable: e.owners[x] for e in self._enumerated if x in e.owners} for x in tables
        }
        for term, variables in owners_by_term.items():
            check_table_size(variables, term.shape)
        for enumerated in reversed(self._enumerated):
            site, count = enumerated.site, enumerated.variable.count
            values = broadcast(constant(enumerated.values), (count, *site.shape))
            try:
                stacks = vectorise_graph([tables[x] for x in enumerated.owners], {site.value: values}, count)
            except ModelError as error:
                raise _make_enumeration_error(site, str(error)) from None
            tables.update(zip(enumerated.owners, stacks, strict=True))
        return {
            site: [Factor(tables[x], x.shape, owners_by_term[x]) for x in own] for site, own in terms.items()
        }

    @cached_property
    def _beliefs(self) -> Beliefs:
        return Beliefs(self._steps)

    def build_pointwise_log_prob(self, site: Site) -> Node:
        """Give the log density of each of a site's observations, given the others and continuous latents."""
        assert site.log_prob is not None
        if site not in self._factors:
            return site.log_prob
        if not any(site.log_prob in enumerated.owners for enumerated in self._enumerated):
            raise ModelError(
                f"site {site.name!r} has no pointwise log likelihood, since one observation spans several "
                "elements of a discrete site. Use a plate in place of to_event, or pass "
                "log_likelihood=False to to_arviz"
            )
        return self._beliefs.build_conditional_log_weights(self._factors[site][0])

    def compute_probabilities(
        self, known: Mapping[Node, np.ndarray], draw_count: int
    ) -> dict[str, np.ndarray]:
        """Give each site's probabilities by value, averaged over draws of the `known` continuous latents."""
        if not draw_count:
            raise ValueError("the probabilities need at least one draw")
        nodes = [self._beliefs.probabilities(x) for x in sorted(self._steps, key=lambda x: x.variable)]
        means = [np.zeros(node.shape) for node in nodes]
        for span, tables in Evaluator(list(known), nodes).iterate_chunks(draw_count, list(known.values())):
            for enumerated, mean, table in zip(self._enumerated, means, tables, strict=True):
                _check_possible(enumerated.site, ~np.isnan(table).any(axis=1))
                mean += table.mean(axis=0) * ((span.stop - span.start) / draw_count)
        return {
            enumerated.site.name: enumerated.marginalise_by_value(x)
            for enumerated, x in zip(self._enumerated, means, strict=True)
        }

    def draw(
        self, known: Mapping[Node, np.ndarray], draw_count: int, rng: np.random.Generator
    ) -> dict[Node, np.ndarray]:
        """Draw all the sites jointly, once for each draw of the `known` continuous latents."""
        results = {x.site.value: np.empty((draw_count, *x.site.shape), np.int64) for x in self._enumerated}
        steps = self._steps[::-1]
        evaluator = Evaluator(list(known), [step.total.table for step in steps])
        for span, tables in evaluator.iterate_chunks(draw_count, list(known.values())):
            count = span.stop - span.start
            chosen: dict[Variable, np.ndarray] = {}
            for step, table in zip(steps, tables, strict=True):
                variable, variables = step.variable, step.total.variables
                table = np.broadcast_to(table, (count, *step.total.table.shape))
                table = table.reshape(*table.shape[: len(variables) + 1], -1)
                for axis, other in enumerate(variables, 1):
                    if other != variable:
                        other_choices = chosen[other][:, np.maximum(step.total.owners[other], 0).ravel()]
                        table = np.take_along_axis(
                            table, other_choices.reshape(count, *[1] * len(variables), -1), axis
                        )
                table = table.reshape(count, variable.count, -1)
                enumerated = self._enumerated[variable.position]
                _check_possible(
                    enumerated.site, np.isfinite(table.max(axis=1)).reshape(count, *variable.rows)
                )
                chosen[variable] = (table + rng.gumbel(size=table.shape)).argmax(axis=1)
                choices = chosen[variable].reshape(count, *variable.rows)
                results[enumerated.site.value][span] = np.take_along_axis(enumerated.values, choices, 0)
        return results


def _check_possible(site: Site, is_possible: np.ndarray) -> None:
    if not is_possible.all():
        where = describe_first_row(~is_possible.all(axis=0))
        raise ModelError(f"no value of site {site.name!r} has a finite density{where}, at one of the draws")


def _replace_terms(site: Site, terms: Sequence[Node]) -> Site:
    """Replace a site's terms. Drop its distribution, whose parameters may depend on summed-out values."""
    if len({x.shape for x in terms}) > 1:
        terms = [sum_all(x) for x in terms]
    return replace(site, distribution=None, log_prob=sum(terms[1:], terms[0]) if terms else None)
