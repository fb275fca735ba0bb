"""The context manager in which traced code runs."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType

from fastelbo.errors import TracingError
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.redirects import redirect_functions
from fastelbo.graph.tracing.tracer import RECORDING, Recording, Tracer


def _get_public_name(frame: FrameType) -> str | None:
    """Name the SciPy function or class that a frame runs. A decorator's frame holds it in a closure."""
    closure = (frame.f_locals.get(cell) for cell in frame.f_code.co_freevars)
    wrapped = [(x.__module__, x.__name__) for x in closure if isinstance(x, FunctionType)]
    owner, current = frame.f_locals.get("self"), (frame.f_globals["__name__"], frame.f_code.co_name)
    if current[0].startswith("scipy.stats") and isinstance(family := getattr(owner, "name", None), str):
        return f"scipy.stats.{family}.{current[1]}"
    for module, name in current, *wrapped, (type(owner).__module__, type(owner).__name__):
        package = module.partition("._")[0]
        if package.startswith("scipy.") and name in getattr(sys.modules.get(package), "__all__", ()):
            return f"{package}.{name}"
    return None


def _find_failed_scipy_function(error: Exception) -> str | None:
    """Find the SciPy call in which a traced value failed. SciPy has no dispatch protocol."""
    name = None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("scipy."):
            name = _get_public_name(frame) or name
        elif module != Tracer.__module__ and not module.startswith("numpy."):
            break
    return name


@contextlib.contextmanager
def record_operations() -> Iterator[Recording]:
    """Count the ops that this thread records, and let SciPy's functions take traced values.

    A block inside another continues the outer one's recording.
    """
    if (recording := RECORDING.get()) is not None:
        yield recording
        return
    recording = Recording()
    token = RECORDING.set(recording)
    try:
        with redirect_functions(), recording.exit_stack:
            yield recording
    except (TracingError, AttributeError) as error:
        is_from_tracer = isinstance(error, TracingError) or isinstance(error.obj, Tracer)
        if is_from_tracer and (name := _find_failed_scipy_function(error)):
            raise make_unsupported_error(name).with_traceback(error.__traceback__) from None
        raise
    except ValueError as error:
        # NumPy hides a failed `array[i] = tracer` behind "setting an array element with a sequence".
        if isinstance(error.__cause__, TracingError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise
    finally:
        RECORDING.reset(token)
