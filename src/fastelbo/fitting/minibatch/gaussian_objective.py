"""Fits a Gaussian q, and any params of the model, by stochastic gradients.

Latents that all rows share are z = centre + basis @ (shift + S @ noise). The optimiser moves shift and S
from 0 and I, and after each round they are folded into the centre and the basis. So its steps are in
units of q's own SDs, whatever the model's scales and correlations.

If every latent is shared, the batch's linearisation at the centre is replaced by that of all the data, as in
SVRG (Johnson and Zhang, 2013). The remaining batch noise is proportional to the distance from the centre.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fastelbo.approximations.gaussian import Family, FullRank, MeanField
from fastelbo.fitting.full_batch.parameterisations.base import compute_cholesky_from_root
from fastelbo.fitting.initialisation.initial_point import Init, InitialPoint
from fastelbo.fitting.minibatch.latent_partition import MAX_DENSE_DIM, LatentPartition
from fastelbo.fitting.minibatch.local_latents import (
    LocalLatent,
    build_arrowhead_precision,
    build_negative_log_q,
    draw_independent_normal,
)
from fastelbo.fitting.minibatch.objective import StochasticObjective, constrain_params, unconstrain_params
from fastelbo.graph.feeds import make_feed
from fastelbo.graph.flat_layout import concatenate_flat, get_flat_indices, split_node
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.node import Node, constant, placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.linalg import solve_lower_transposed
from fastelbo.graph.ops.reductions import contract, sum_all
from fastelbo.graph.ops.views import reshape
from fastelbo.graph.traversal import transform_graph
from fastelbo.model.evaluation import split_points
from fastelbo.optimisers.context import OptimisationStopped, Reason

_MAX_ABS_LOG_SD = 200
_DRAWS_PER_DIMENSION = 64
_DIAGNOSIS_DRAW_COUNT = 16


def _multiply_matrix_vector(matrix: Node, vector: Node) -> Node:
    return reshape(contract(matrix, vector, [1]), vector.shape)


class GaussianObjective(StochasticObjective):
    def __init__(self, partition: LatentPartition, threads: int | None) -> None:
        model, run, batch = partition.model, partition.run, partition.batch
        self._model, self._run, self._threads = model, run, threads
        self._latents, self._shared = partition.latents, partition.shared
        self._dim = dim = sum(x.size for x in self._shared)
        self._dense, self.family = dim <= MAX_DENSE_DIM, partition.family
        self._has_control_variate = (
            batch.split is not None and dim == model.dim and not batch.local and not run.inputs
        )

        # The keys are those of saved checkpoints. "height" and "slope" are the log density and its gradient.
        frame: dict[str, np.ndarray] = {"basis": np.eye(dim) if self._dense else np.ones(dim)}
        frame |= {
            "centre": np.zeros(dim),
            "log_sd": np.zeros(dim),
            "slope": np.zeros(dim),
            "height": np.zeros(()),
        }
        self._shared_inputs: dict[str, Node] = {}
        shared_noise = placeholder("noise", (dim,))
        coupled_noise = shared_noise if self.family == "sparse" else None
        self._local = {
            x: LocalLatent(batch, x, coupled_noise) for x in self._latents if x not in self._shared
        }
        local = self._local.values()
        draws = {batch.local.get(x, x): own.draw for x, own in self._local.items()}
        value = sum((own.entropy for own in local), batch.value)
        if dim:
            feeds = {name: make_feed(array, is_data=False) for name, array in frame.items()}
            z, entropy = self._draw_shared_latents(
                feeds, shared_noise, sum((own.gradient for own in local), shared_noise)
            )
            draws |= split_node(z, self._shared)
            value += entropy + (
                self._build_control_variate(batch.value, z, feeds) if self._has_control_variate else 0
            )
        inputs = [*self._shared_inputs.values(), *(x for own in local for x in own.inputs)]
        noise = [shared_noise] * bool(dim) + [own.noise for own in local]
        super().__init__(
            batch,
            transform_graph([value], replacements=draws)[0],
            [*inputs, *run.inputs.values()],
            noise,
            threads,
        )
        self.frame = frame
        self.period = 1 if self._has_control_variate else self.period
        # A row of the shear, or of a coupling, has dim entries that all add to one latent's variance.
        step_scales = self.unpack(self.step_scales) | dict.fromkeys(self._shared_inputs.values(), 1.0)
        off_diagonal = [
            *list(self._shared_inputs.values())[2:],
            *(x for own in local for x in own.inputs[2:]),
        ]
        self.step_scales = self.pack(step_scales | dict.fromkeys(off_diagonal, max(dim, 1) ** -0.5))
        self.is_param = self.pack(dict.fromkeys(run.inputs.values(), 1.0)) > 0
        self.is_whitened = self._dense and not run.inputs
        self.known_curvature = self.pack(dict.fromkeys(off_diagonal, 1.0))
        self.tolerance = 0.01 + 1e-3 * (model.dim + sum(x.size for x in run.inputs.values()))
        self.tolerance += 2e-4 * sum(x.size for x in off_diagonal[1:])

    def _draw_shared_latents(
        self, feeds: dict[str, Node], noise: Node, noise_gradient: Node
    ) -> tuple[Node, Node]:
        """Give the flat shared latents and their -log q, whose total gradient in `noise` is supplied."""
        dim = self._dim
        shift, log_scale = placeholder("shift", (dim,)), placeholder("log_scale", (dim,))
        self._shared_inputs = {"shift": shift, "log_scale": log_scale}
        if self.family == "meanfield":
            offset = _multiply_matrix_vector(feeds["basis"], shift) if self._dense else feeds["basis"] * shift
            return draw_independent_normal(feeds["centre"] + offset, feeds["log_sd"] + log_scale, noise)
        self._shared_inputs["shear"] = shear = placeholder("shear", (dim, dim))
        factor = shear * np.tri(dim, k=-1) + ew.exp(log_scale) * constant(np.eye(dim))
        whitened = shift + _multiply_matrix_vector(factor, noise)
        gradient = reshape(solve_lower_transposed(factor, reshape(noise_gradient, (dim, 1))), (dim,))
        entropy = build_negative_log_q(whitened, gradient, noise, feeds["log_sd"] + log_scale)
        return feeds["centre"] + _multiply_matrix_vector(feeds["basis"], whitened), entropy

    def _build_control_variate(self, value: Node, z: Node, feeds: dict[str, Node]) -> Node:
        """Give the full log density's linearisation at the centre, minus the batch's."""
        centre_value, *gradients = transform_graph(
            [value, *build_gradient(value, self._shared)],
            replacements=split_node(feeds["centre"], self._shared),
        )
        offset = z - feeds["centre"]
        own = [
            sum_all(gradient * x)
            for gradient, x in zip(gradients, split_node(offset, self._shared).values(), strict=True)
        ]
        return feeds["height"] + sum_all(feeds["slope"] * offset) - sum(own, centre_value)

    def make_initial_point(
        self,
        init: Init,
        start: InitialPoint,
        shared_marginal: tuple[Family, np.ndarray] | None,
        params: Mapping[str, np.ndarray],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Start at `init` if it is a q, and else at `start`.

        `shared_marginal` is a q and the indices in it of the shared latents, whose covariance it gives.
        """
        q = init if isinstance(init, Family) else MeanField(*start)
        if self._dim:
            self._initialise_frame(*(shared_marginal or (q, self._get_latent_indices(self._shared))), rng)
        moments = split_points(np.stack([q.mean, np.log(q.sd)]), self._latents)
        local = {own.inputs[k]: moments[x][k] for x, own in self._local.items() for k in range(2)}
        return self.update_frame(
            self.pack(local | unconstrain_params(self._run.params, self._run.inputs, params))
        )

    def _initialise_frame(self, q: Family, columns: np.ndarray, rng: np.random.Generator) -> None:
        """Take the frame from some coordinates of a q."""
        basis = sd = q.sd[columns]
        if isinstance(q, FullRank):
            basis = compute_cholesky_from_root(q.scale_tril[columns])
        elif self._dense and not isinstance(q, MeanField):
            draws = [q.sample(_DRAWS_PER_DIMENSION, seed=rng)[:, columns] for _ in columns]
            basis = compute_cholesky_from_root((np.vstack(draws) - q.mean[columns]).T)
            basis /= math.sqrt(_DRAWS_PER_DIMENSION * len(columns))
        if basis.ndim == 2:
            sd = 1 / np.linalg.norm(np.linalg.inv(basis), axis=0)  # given all the other coordinates
            sd = sd if self.family == "meanfield" else basis.diagonal()
        self.frame["basis"][...] = (np.diag(sd) if basis.ndim == 1 else basis) if self._dense else sd
        self.frame["centre"][...], self.frame["log_sd"][...] = q.mean[columns], np.log(sd)

    def _compute_updated_frame(self, values: dict[Node, np.ndarray]) -> dict[str, np.ndarray]:
        """Give the frame in which the shared part of a point is zero."""
        if not self._dim:
            return self.frame
        basis, (shift, log_scale, *shear) = (
            self.frame["basis"],
            (values[x] for x in self._shared_inputs.values()),
        )
        centre = self.frame["centre"] + (basis @ shift if self._dense else basis * shift)
        if shear:
            basis = basis @ (np.tril(shear[0], -1) + np.diag(np.exp(log_scale)))
        else:  # a dense basis keeps its shape, which stands for correlations that q lacks
            basis = basis * np.exp(log_scale.mean() if self._dense else log_scale)
        return {"centre": centre, "basis": basis, "log_sd": self.frame["log_sd"] + log_scale}

    def update_frame(self, point: np.ndarray) -> np.ndarray:
        values = self.unpack(point)
        frame = self._compute_updated_frame(values)
        if not (np.abs(frame["log_sd"]) < _MAX_ABS_LOG_SD).all():
            raise OptimisationStopped(
                Reason.IMPROPER, "An SD diverged to zero or infinity, so the posterior is improper."
            )
        for name, array in frame.items():
            self.frame[name][...] = array
        if self._has_control_variate:
            value, gradient = self._model._target(True, False)(
                self.frame["centre"][None], threads=self._threads
            )
            assert gradient is not None
            self.frame["height"][...], self.frame["slope"][...] = value[0], gradient[0]
        return self.pack({x: own for x, own in values.items() if x not in self._shared_inputs.values()})

    def build_result(self, point: np.ndarray) -> tuple[Family, dict[str, np.ndarray]]:
        values = self.unpack(point)
        frame, params = (
            self._compute_updated_frame(values),
            constrain_params(self._run.params, self._run.inputs, values),
        )
        if self.family == "fullrank":
            return FullRank(frame["centre"], frame["basis"]), params
        moments = split_points(np.stack([frame["centre"], frame["log_sd"]]), self._shared)
        moments |= {x: np.stack([values[part] for part in own.inputs[:2]]) for x, own in self._local.items()}
        loc, log_sd = (concatenate_flat([moments[x][k] for x in self._latents]) for k in range(2))
        if self.family == "meanfield":
            return MeanField(loc, np.exp(log_sd)), params
        local = [(self._get_latent_indices([x]), own) for x, own in self._local.items()]
        return build_arrowhead_precision(
            loc, frame["basis"], self._get_latent_indices(self._shared), local, values
        ), params

    def _get_latent_indices(self, latents: Sequence[Node]) -> np.ndarray:
        """Give the indices of some latents among the model's coordinates."""
        return get_flat_indices(self._latents, latents)

    def explain_non_finite(self, point: np.ndarray, rng: np.random.Generator) -> str:
        q, params = self.build_result(point)
        model = self._model.with_params(params)
        return next(
            filter(
                None, (model._explain_non_finite(q.sample(seed=rng)) for _ in range(_DIAGNOSIS_DRAW_COUNT))
            ),
            "",
        )
