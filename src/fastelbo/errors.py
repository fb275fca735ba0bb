"""The errors that fastelbo raises for bad input."""


class ModelError(ValueError):
    """A model or its data cannot define a density: a wrong shape, index, parameter or observation."""


class TracingError(TypeError):
    """A model function does something with a latent value that cannot be compiled."""


class LimitError(ValueError):
    """A request exceeds one of the library's stated limits."""


class ConvergenceWarning(UserWarning):
    """A fit ended before it reached the optimum."""
