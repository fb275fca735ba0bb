"""The public entry point for fitting."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from numpy.typing import ArrayLike

from fastelbo._native.arguments import derive_seed_key
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.guides import Guide
from fastelbo.correction import correct_posterior, draw_more_points, should_correct
from fastelbo.errors import ConvergenceWarning
from fastelbo.fitting import Reason
from fastelbo.fitting.driver import run_pipeline
from fastelbo.fitting.request import read_request
from fastelbo.model import Density, Model
from fastelbo.model.opaque import OpaqueDensity
from fastelbo.optimisers.context import RunContext, check_callback
from fastelbo.results import verdict
from fastelbo.results.progress import Callback, check_progress, show_progress_bar
from fastelbo.results.result import Fit
from fastelbo.results.serialisation import storage
from fastelbo.results.serialisation.archive import FilePath
from fastelbo.results.serialisation.checkpoint_file import CheckpointFile
from fastelbo.seeds import Seed, make_generator


def fit(
    model: Density,
    *,
    family: str = "auto",
    guide: Guide | Callable[..., Any] | None = None,
    batch_size: int | None = None,
    rank: int | None = None,
    k: int = 1,
    alpha: float = 0.0,
    correct: bool | Literal["auto"] = "auto",
    seed: Seed = None,
    threads: int | None = None,
    progress: bool = True,
    init: Mapping[str, ArrayLike] | Family | Guide | Fit | None = None,
    starts: int | None = None,
    max_time: float | None = None,
    max_gradients: int | None = None,
    callback: Callback | None = None,
    checkpoint: FilePath | None = None,
) -> Fit:
    """Find the approximation with the highest ELBO, and correct it if needed. There is nothing to tune.

    Parameters
    ----------
    model : Density
    family : {"auto", "meanfield", "fullrank", "lowrank", "sparse", "flow"}
        "auto" keeps the posterior's correlations. If it cannot afford to, the fit's verdict says so.
        "flow" continues from that Gaussian to a `Flow`, which is not Gaussian.
    guide : Guide or callable, optional
        A q of your own, in place of a family. Its params are fitted, along with any of the model's.
    batch_size : int, optional
        Take each step on this many rows. By default, a plate's `subsample_size`, or else all rows.
    rank : int, optional
        The rank of the "lowrank" family.
    k : int, default 1
        Above one, maximise `iw_elbo` with groups of k draws in place of the ELBO. This widens q,
        towards a good proposal for importance sampling.
    alpha : float, default 0
        With k > 1, maximise `renyi_bound` of this order instead.
    correct : {"auto", True, False}
        Whether the fit's draws and summary are corrected, or q's own. "auto" corrects if `family` is "auto",
        there is no `guide`, and the marginals of q are inaccurate. See `Fit.correction`.
    seed : int, numpy.random.Generator or None
        Fixes the fit, its diagnostics and its summary.
    threads : int, optional
        The most threads to use. The result does not depend on it.
    progress : bool, default True
        Whether a fit that takes over two seconds shows its progress on stderr.
    init : dict, Family or Fit, optional
        Where to begin: values for some or all sites, a q, or an earlier fit. With a guide, a dict
        holds params.
    starts : int, optional
        How many starts to run, keeping the best.
    max_time : float, optional
        A budget in seconds, not counting compilation.
    max_gradients : int, optional
        A budget in gradients of single draws.
    callback : callable, optional
        Gets a `fastelbo.fitting.Progress` after each step, and may return True to stop.
    checkpoint : str or path, optional
        A file in which the fit saves its progress. If the file exists, the fit resumes from it.

    Returns
    -------
    Fit
        It has the best q so far whatever the reason for stopping, Ctrl-C included.

    Warns
    -----
    ConvergenceWarning
        If the fit or its correction did not converge, unless the callback stopped it.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def unit(y):
    ...     fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 0.5), obs=y)
    >>> result = fit(fe.Model(unit, 10.0), seed=0)
    >>> result.converged, result.q.mean.round(2), round(result.elbo.value, 2)
    (True, array([8.]), -41.03)
    """
    check_progress(progress)
    if not (isinstance(correct, bool) or (isinstance(correct, str) and correct == "auto")):
        raise ValueError(f"correct must be 'auto', True or False, not {correct!r}")
    check_callback(callback)
    if isinstance(init, Fit):
        model, init = model.with_own_params(init.params) if isinstance(model, Model) else model, init.q
    request = read_request(model, family, guide, batch_size, rank, k, alpha, threads, init, starts)
    request = replace(request, is_corrected=bool(correct) and family == "auto")
    store = None if checkpoint is None else CheckpointFile(checkpoint, request.model, request.guide)
    with show_progress_bar(callback) if progress else contextlib.nullcontext(callback) as report:
        context = RunContext(max_time, max_gradients, report)
        outcome = run_pipeline(request, context, make_generator(seed), store)
        if isinstance(model, Model):
            model = model.with_own_params(outcome.params)
        key, checked, stop_reason = derive_seed_key(seed), None, None
        if should_correct(correct, request, outcome):
            checked, stop_reason = correct_posterior(model, outcome, context, key, threads, correct is True)
    result = Fit(model, outcome, key, threads, checked, draw_more_points)
    if isinstance(model, OpaqueDensity) and not (stop_reason or verdict.is_stopped_by_user(outcome)):
        result._freeze_diagnostics((result.elbo, result._weights))
    has_failed = not result.converged or (result.correction is not None and not result.correction.converged)
    if has_failed and Reason.CALLBACK not in (outcome.reason, stop_reason):
        warnings.warn(result.verdict, ConvergenceWarning, stacklevel=2)
    return result


def load(
    path: FilePath, model: Density, guide: Guide | Callable[..., Any] | None = None, *, strict: bool = True
) -> Fit:
    """Read a fit that `Fit.save` wrote.

    Parameters
    ----------
    path : str or path
    model : Density
        The model that was fitted, with the same data.
    guide : Guide or callable, optional
        The guide that was fitted, if any. The file holds its params, but not its code.
    strict : bool, default True
        If False, a model or guide that is not recognised gets the saved q and params all the same, as long
        as they suit its latents. That fit is not `converged`, and its `message` says what differs.

    Raises
    ------
    ModelError
        If the model's sites, shapes, data or density differ from those of the fitted one.
    ValueError
        If the file is damaged, or was written in a newer format.

    Examples
    --------
    >>> import tempfile
    >>> import fastelbo as fe
    >>> model = fe.from_log_density(lambda z: -z @ z, dim=2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fe.fit(model, seed=0).save(f"{folder}/normal.fit")
    ...     load(f"{folder}/normal.fit", model).converged
    True
    """
    if not isinstance(model, Density):
        raise TypeError(f"model must be the model that was fitted, not a {type(model).__name__}")
    if strict not in (True, False):
        raise TypeError(f"strict must be True or False, not {strict!r}")
    saved = storage.restore_fit(path, model, guide, strict)
    result = Fit(saved.model, saved.outcome, saved.seed, None, saved.checked, draw_more_points)
    if saved.diagnostics and isinstance(model, OpaqueDensity):
        result._freeze_diagnostics(saved.diagnostics)
    return result
