"""The comparison of a translated model with its library's own log density and gradient.

A mistranslation shows at almost every point, whereas a library's own rounding shows only in the tails, where
it computes log(1 - p) for p near 1, clamps p, or underflows. A difference at such a point is therefore
retested closer to the origin, and counts only if it persists.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.flat_layout import join_points, split_points
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.node import constant
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.interop.operations import UntranslatedError
from fastelbo.model import Model
from fastelbo.model.evaluation import Evaluator

# Maps a point and the values of the discrete sites to the joint log density and its gradient. The gradient
# is NaN where the library has none.
type JointDensity = Callable[[Array, Mapping[str, np.ndarray]], tuple[float, Array]]

_POINT_RADII = (0.3, 1.0, 2.0)
_SHRINK_FACTORS = (0.1, 0.1, 0.01, 0.01, 0.01)  # one for each comparison that fails in a tail
_TAIL_LOG_DENSITY = -12.0  # below this, log(1 - p) has lost five digits
_ROUNDING_MARGIN = 30.0  # multiples of the measured rounding error that a difference may reach


class _Evaluation(NamedTuple):
    """The translation's results at one point, with the absolute tolerance of each."""

    z: Array
    labels: dict[str, np.ndarray]
    value: float
    gradient: Array
    value_tolerance: float
    gradient_tolerance: Array
    has_tail_term: bool
    has_discrete_tail_term: bool


def verify_translation(model: Model, references: Iterable[JointDensity], library: str, dtype: type) -> None:
    """Raise `UntranslatedError` unless `model` agrees with one of the `references`.

    Each reference is built only if the one before it disagrees. `dtype` is the precision that they use.
    """
    comparison, error = _Comparison(model, library, float(np.finfo(dtype).eps)), None
    for reference in references:
        if (error := comparison.find_difference(reference)) is None:
            return
    if error:
        raise error


class _Comparison:
    """Interprets the joint density in NumPy, so that no kernel is compiled."""

    def __init__(self, model: Model, library: str, epsilon: float) -> None:
        self._model, self._library = model, library
        self._relative_tolerance, self._perturbation = epsilon ** (1 / 3), epsilon**0.8
        sites = model.sites.values()
        self._labels = {
            site.name: site.value for site in sites if site.kind == "discrete" and site.value.size
        }
        terms = [term for site in sites for term in site.terms]
        is_discrete = [
            bool(site.distribution and site.distribution.is_discrete) for site in sites for _ in site.terms
        ]
        self._term_count = len(terms)
        self._is_discrete = np.repeat(np.array(is_discrete, bool), [term.size for term in terms])
        gradients = build_gradient(sum(map(sum_all, terms), constant(0.0)), model.latents)
        self._evaluator = Evaluator([*model.latents, *self._labels.values()], [*terms, *gradients])

    def find_difference(self, reference: JointDensity) -> UntranslatedError | None:
        rng = np.random.default_rng(0)
        points = [rng.uniform(-radius, radius, self._model.dim) for radius in _POINT_RADII]
        for factor in _SHRINK_FACTORS:
            evaluations = self._evaluate_points(np.array(points), rng)
            points, error = [], None
            for evaluation in evaluations:
                value, gradient = reference(evaluation.z, evaluation.labels)
                if difference := self._compare_results(evaluation, float(value), gradient):
                    has_underflow = evaluation.has_tail_term and not np.isfinite(value)
                    if not (evaluation.has_discrete_tail_term or has_underflow):
                        return difference
                    points.append(factor * evaluation.z)
                    error = difference
            if error is None:
                break
        return error

    def _sample_labels(self, z: Array, rng: np.random.Generator) -> dict[str, np.ndarray] | None:
        """Sample the discrete sites given `z`. Return None if the model has no density there."""
        if not self._labels:
            return {}
        try:
            values = self._model._compute_site_values(z[None], rng, list(self._labels))
        except ModelError, LimitError:
            return None
        return {name: value[0] for name, value in values.items()}

    @np.errstate(all="ignore")
    def _evaluate_points(self, points: Array, rng: np.random.Generator) -> list[_Evaluation]:
        cases = [(z, labels) for z in points if (labels := self._sample_labels(z, rng)) is not None]
        if not cases:
            return []
        # The results at a perturbed copy of each point measure the rounding error of ill-conditioned models.
        batch = np.repeat([z for z, _ in cases], 2, axis=0)
        batch[1::2] += self._perturbation * rng.uniform(-1, 1, batch[1::2].shape)
        inputs = [*split_points(batch, self._model.latents).values()]
        inputs += [np.repeat([labels[name] for _, labels in cases], 2, axis=0) for name in self._labels]
        results = self._evaluator(len(batch), inputs)
        terms, gradients = (
            np.split(join_points(arrays, len(batch)), len(cases))
            for arrays in (results[: self._term_count], results[self._term_count :])
        )
        return [self._summarise_point(*case, terms[k], gradients[k]) for k, case in enumerate(cases)]

    def _summarise_point(
        self, z: Array, labels: dict[str, np.ndarray], terms: Array, gradients: Array
    ) -> _Evaluation:
        """`terms` and `gradients` each have one row for a point, and one for its perturbed copy."""
        values, magnitudes = terms.sum(axis=1), np.nan_to_num(np.abs(gradients[0]), posinf=0.0)
        value_scale = np.nan_to_num(np.abs(terms[0]), posinf=0.0).sum() + terms.shape[1]
        gradient_scale = 10 * magnitudes + 0.1 * magnitudes.max(initial=0.0) + 1
        value_error, gradient_error = (np.nan_to_num(np.abs(x[1] - x[0])) for x in (values, gradients))
        is_tail = np.isfinite(terms[0]) & (terms[0] < _TAIL_LOG_DENSITY)
        return _Evaluation(
            z,
            labels,
            values[0],
            gradients[0],
            self._relative_tolerance * value_scale + _ROUNDING_MARGIN * value_error,
            self._relative_tolerance * gradient_scale + _ROUNDING_MARGIN * gradient_error,
            is_tail.any(),
            is_tail[self._is_discrete].any(),
        )

    @np.errstate(all="ignore")
    def _compare_results(
        self, evaluation: _Evaluation, value: float, gradient: Array
    ) -> UntranslatedError | None:
        if not (np.isfinite(value) or np.isfinite(evaluation.value)):
            return None
        if not abs(evaluation.value - value) <= evaluation.value_tolerance:
            return self._make_error("the log density", evaluation.value, value)
        is_close = np.abs(evaluation.gradient - gradient) <= evaluation.gradient_tolerance
        if not (is_different := np.isfinite(gradient) & ~is_close).any():
            return None
        index, shapes = is_different.argmax(), self._model.site_shapes
        name = np.repeat(list(shapes), [np.prod(shape, dtype=int) for shape in shapes.values()])[index]
        return self._make_error(f"the gradient in {str(name)!r}", evaluation.gradient[index], gradient[index])

    def _make_error(self, quantity: str, actual: float, expected: float) -> UntranslatedError:
        problem = f"is {expected:.7g} in {self._library} but {actual:.7g} in translation, at a test point"
        return UntranslatedError(quantity, problem)
