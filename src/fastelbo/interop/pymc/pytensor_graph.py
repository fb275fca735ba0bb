"""Translates a PyTensor graph into NumPy calls on traced values."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.scalar import ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

from fastelbo.graph.tracing import Tracer, as_array, scan
from fastelbo.interop.operations import (
    Step,
    UntranslatedError,
    apply_rule,
    cast_to_dtype,
    translate_variables,
    widen_dtype,
)
from fastelbo.interop.pymc.pytensor_ops import OP_RULES


def translate_graph(variables: Sequence[Any], known: dict[Any, Any]) -> list[Any]:
    """Translate `variables`, given those that are `known`, which must include all shared variables."""
    return translate_variables(variables, known, functools.partial(_make_step, known))


def _make_step(known: dict[Any, Any], variable: Any) -> Step:
    if isinstance(variable, Constant):
        return Step([], [variable], lambda: [_copy_constant(variable.data)])
    node = variable.owner
    if node is None or isinstance(node.op, RNGConsumerOp):
        raise UntranslatedError(f"the use of {variable.name or variable} outside its own density")
    name = type(node.op).__name__
    if name in ("Shape", "Shape_i") and node.inputs[0] not in known and _is_random(node.inputs[0]):
        return _make_random_shape_step(node)
    return Step(node.inputs, node.outputs, functools.partial(_translate_node, node))


def _is_random(variable: Any) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, RandomVariable)


def _make_random_shape_step(node: Any) -> Step:
    """A mixture reads the shape of its components, which have no values."""
    draw = node.inputs[0].owner
    shape = list(draw.op._infer_shape(draw.inputs[1], draw.inputs[2:]))
    return Step(
        shape,
        node.outputs,
        lambda *n: _translate_node(node, np.broadcast_to(0.0, tuple(map(int, n)))),
    )


def _copy_constant(value: Any) -> Any:
    return widen_dtype(np.array(value)) if isinstance(value, np.ndarray | np.generic | int | float) else value


def _find_rule(op: Any) -> Any:
    """Return the rule for the class of `op` or its nearest base. A user's subclass may compute anything."""
    for cls in type(op).__mro__:
        if not cls.__module__.startswith(("pytensor.", "pymc.")):
            break
        if cls.__name__ in OP_RULES:
            return OP_RULES[cls.__name__]
    if isinstance(op, Scan):
        return _translate_scan
    if isinstance(op, OpFromGraph):
        return _translate_inner_graph
    raise UntranslatedError(type(op).__name__)


def _translate_node(node: Any, *operands: Any) -> list[Any]:
    name, types = type(node.op).__name__, [x.type for x in node.inputs + node.outputs]
    if any(type(x).__name__.startswith(("Sparse", "XTensor")) for x in types):
        raise UntranslatedError(f"{name} on a sparse or labelled tensor")
    if name == "CumOp" and types[0].dtype == "bool" and types[0].ndim > 1:
        raise UntranslatedError("a cumulative sum of a boolean matrix")  # PyTensor's backends disagree
    try:
        if any(getattr(x, "dtype", "").startswith("complex") for x in types):
            raise UntranslatedError("complex arithmetic")
        results = apply_rule(name, lambda: _find_rule(node.op)(node.op, *operands), operands)
    except UntranslatedError:
        if any(isinstance(x, Tracer | np.random.Generator) for x in operands):
            raise
        return _evaluate_in_pytensor(node, operands)
    results = results if isinstance(results, list) else [results]
    return [_cast_to_declared_type(x, y) for x, y in zip(results, node.outputs, strict=True)]


def _cast_to_declared_type(value: Any, variable: Any) -> Any:
    """Cast `value` to the dtype of `variable`, except that floats keep their full precision."""
    if not hasattr(variable.type, "dtype"):
        return value
    value, dtype = as_array(value), np.dtype(variable.type.dtype)
    # PyTensor declares a cumulative sum of booleans as boolean, but only elementwise ops cast their result.
    if dtype.kind == "b" and not isinstance(variable.owner.op, Elemwise | ScalarOp):
        return widen_dtype(value)
    return cast_to_dtype(value, np.float64 if dtype.kind == "f" else dtype)


def _evaluate_in_pytensor(node: Any, operands: Sequence[Any]) -> list[Any]:
    """Evaluate a node whose operands are all data."""
    inputs = [
        x.type.filter(value, allow_downcast=True) for x, value in zip(node.inputs, operands, strict=True)
    ]
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, inputs, storage)
    return [_copy_constant(value) for (value,) in storage]


def _translate_inner_graph(op: Any, *operands: Any) -> list[Any]:
    return translate_graph(op.inner_outputs, dict(zip(op.inner_inputs, operands, strict=True)))


def _translate_scan(op: Any, steps: Any, *operands: Any) -> list[Any]:
    """Each recurrence carries a window of its last values. Its result is its first values, then the rest."""
    info, outer = op.info, [steps, *operands]
    if info.as_while or info.mit_mot_in_slices or info.n_untraced_sit_sot or isinstance(steps, Tracer):
        raise UntranslatedError("this form of Scan")
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffers = [*op.outer_mitsot(outer), *op.outer_sitsot(outer)]
    initial_values = [buffer[: -min(lags)] for buffer, lags in zip(buffers, taps, strict=True)]

    def run_step(windows: list[list[Any]], x: list[Any]) -> tuple[list[list[Any]], list[Any]]:
        lagged_values = [window[lag] for window, lags in zip(windows, taps, strict=True) for lag in lags]
        results = _translate_inner_graph(op, *x, *lagged_values, *op.outer_non_seqs(outer))
        return [[*window[1:], new] for window, new in zip(windows, results, strict=False)], results

    sequences = [x[: int(steps)] for x in op.outer_seqs(outer)]
    _, stacks = scan(
        run_step, [list(initial_value) for initial_value in initial_values], sequences, int(steps)
    )
    return [np.concatenate(pair) for pair in zip(initial_values, stacks, strict=False)] + stacks[
        len(initial_values) :
    ]
