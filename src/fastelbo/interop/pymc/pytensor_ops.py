"""PyTensor's ops as NumPy calls, by the name of their class or of a base class."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from pytensor.tensor.subtensor import indices_from_subtensor
from scipy import special

from fastelbo.distributions.range_analysis import is_ordered
from fastelbo.graph.tracing import Tracer
from fastelbo.graph.tracing.indexing import Updater, getitem
from fastelbo.interop.operations import UntranslatedError, pad_axis, reshape_array, select_elements, softplus

type Rule = Callable[..., Any]


def _make_variadic_rule(ufunc: np.ufunc) -> Rule:
    return lambda *operands: functools.reduce(ufunc, operands)


def _translate_clip(x: Any, low: Any, high: Any) -> Any:
    """PyTensor tests `low` first, whereas NumPy lets `high` win if the bounds cross."""
    return np.clip(x, low, high) if is_ordered(low, high) else np.where(x < low, low, np.minimum(x, high))


_NUMPY_OP_NAMES = """Abs Ceil Cos Cosh Exp Exp2 Expm1 Floor IsInf IsNan Log Log2 Log10 Log1p Sign Sin Sinh
    Sqrt Tan Tanh Trunc ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh Deg2Rad Rad2Deg Invert Maximum
    Minimum"""
_SPECIAL_OP_NAMES = "Erf Erfc Erfcx Erfinv Gamma GammaLn Psi GammaInc GammaIncC BetaInc I0 I1"

SCALAR_RULES: dict[str, Rule] = {
    **{name: getattr(np, name.lower()) for name in _NUMPY_OP_NAMES.split()},
    **{name: getattr(special, name.lower()) for name in _SPECIAL_OP_NAMES.split()},
    "Add": _make_variadic_rule(np.add), "Mul": _make_variadic_rule(np.multiply),
    "Sub": np.subtract, "Neg": np.negative,
    "TrueDiv": np.divide, "IntDiv": np.floor_divide, "Mod": np.remainder, "Pow": np.float_power,
    "Sqr": np.square, "ScalarMaximum": np.maximum, "ScalarMinimum": np.minimum, "RoundHalfToEven": np.rint,
    "EQ": np.equal, "NEQ": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater,
    "GE": np.greater_equal, "AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor,
    "Switch": select_elements, "Clip": _translate_clip, "Sigmoid": special.expit, "Softplus": softplus,
    "Reciprocal": lambda x: 1 / x,
    "Erfcinv": lambda x: -special.ndtri(0.5 * x) / np.sqrt(2),
    "Log1mexp": lambda x: np.log(-np.expm1(x)),
    "Second": lambda like, x: np.broadcast_to(x, np.broadcast_shapes(like.shape, x.shape)),
    "Identity": lambda x: x,
    "Cast": lambda x: x,  # every result is cast to the kind that the graph declares
}  # fmt: skip
_REDUCTION_RULES: dict[str, Rule] = {
    "Add": np.sum, "Mul": np.prod, "AND": np.all, "OR": np.any,
    "Maximum": np.max, "ScalarMaximum": np.max, "Minimum": np.min, "ScalarMinimum": np.min,
}  # fmt: skip


def _find_exact_rule(table: dict[str, Rule], op: Any) -> Rule:
    if (name := type(op).__name__) not in table or not type(op).__module__.startswith("pytensor."):
        raise UntranslatedError(name)
    return table[name]


def _translate_dimshuffle(op: Any, x: Any) -> Any:
    kept = [axis for axis in op.new_order if axis != "x"]
    transposed = np.transpose(x, kept + [axis for axis in range(x.ndim) if axis not in kept])
    return reshape_array(transposed, [1 if axis == "x" else x.shape[axis] for axis in op.new_order])


def _build_index_key(op: Any, indices: Any) -> tuple[Any, ...]:
    return tuple(indices_from_subtensor(indices, op.idx_list) if hasattr(op, "idx_list") else indices)


def _translate_subtensor(op: Any, x: Any, *indices: Any) -> Any:
    return getitem(x, _build_index_key(op, indices))


def _translate_inc_subtensor(op: Any, x: Any, y: Any, *indices: Any) -> Any:
    if getattr(op, "ignore_duplicates", False) and not op.set_instead_of_inc:
        raise UntranslatedError("inc_subtensor with ignore_duplicates")
    updater = Updater(x)[_build_index_key(op, indices)]
    return updater.set(y) if op.set_instead_of_inc else updater.add(y)


def _translate_parameter_check(op: Any, value: Any, *conditions: Any) -> Any:
    """PyMC's log density is -inf where a parameter is out of range."""
    if not op.can_be_replaced_by_ninf:
        return _translate_assertion(op, value, *conditions)
    return select_elements(functools.reduce(np.logical_and, conditions), value, -np.inf)


def _translate_convolve1d(op: Any, x: Any, y: Any, is_full: Any) -> Any:
    """Convolve along the last axes, as a product of the longer operand's windows with the shorter."""
    kernel, signal = sorted((y, x), key=lambda operand: operand.shape[-1])
    width = kernel.shape[-1]
    if np.asarray(is_full).item():
        signal = pad_axis(signal, signal.ndim - 1, width - 1, width - 1)
    windows = np.lib.stride_tricks.sliding_window_view(signal, width, axis=-1)
    return np.einsum("...tk,...k->...t", windows, kernel[..., ::-1])


def _translate_assertion(op: Any, value: Any, *conditions: Any) -> Any:
    if not all(isinstance(x, Tracer) or x for x in conditions):
        raise op.exc_type(op.msg)
    return select_elements(functools.reduce(np.logical_and, conditions), value, np.nan)


def _make_solve_rule(solve: Rule) -> Rule:
    """`b_ndim` states whether the right-hand side is a batch of vectors or of matrices."""
    return lambda op, a, b: solve(op, a, b[..., None])[..., 0] if op.b_ndim == 1 else solve(op, a, b)


def _translate_solve(op: Any, a: Any, b: Any) -> Any:
    if op.assume_a not in ("gen", "pos", "sym"):
        raise UntranslatedError(f"Solve with assume_a={op.assume_a!r}")
    return scipy.linalg.solve(a, b, lower=op.lower, assume_a=op.assume_a, check_finite=False)


def _translate_identity(op: Any, x: Any, *_: Any) -> Any:
    return x


def _share_rule(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# These rules also accept the batched operands of Blockwise.
BATCHED_RULES: dict[str, Rule] = {
    "Dot": lambda op, x, y: x @ y,
    "Cholesky": lambda op, x: np.linalg.cholesky(x) if op.lower else np.linalg.cholesky(x.mT).mT,
    "SolveTriangular": _make_solve_rule(
        lambda op, a, b: scipy.linalg.solve_triangular(
            a, b, lower=op.lower, unit_diagonal=op.unit_diagonal, check_finite=False
        )
    ),
    "CholeskySolve": _make_solve_rule(
        lambda op, a, b: scipy.linalg.cho_solve((a, op.lower), b, check_finite=False)
    ),
    "Solve": _make_solve_rule(_translate_solve),
    "Convolve1d": _translate_convolve1d,
    "MatrixInverse": lambda op, x: np.linalg.inv(x),
    "Det": lambda op, x: np.linalg.det(x),
    "SLogDet": lambda op, x: list(np.linalg.slogdet(x)),
}


def _translate_blockwise(op: Any, *operands: Any) -> Any:
    return _find_exact_rule(BATCHED_RULES, op.core_op)(op.core_op, *operands)


OP_RULES: dict[str, Any] = {
    **BATCHED_RULES,
    **_share_rule("Subtensor AdvancedSubtensor AdvancedSubtensor1", _translate_subtensor),
    **_share_rule("IncSubtensor AdvancedIncSubtensor AdvancedIncSubtensor1", _translate_inc_subtensor),
    **_share_rule("SpecifyShape ViewOp DeepCopyOp ScalarFromTensor TensorFromScalar", _translate_identity),
    **_share_rule("TypeCastingOp TransformedValue", _translate_identity),
    "Elemwise": lambda op, *operands: _find_exact_rule(SCALAR_RULES, op.scalar_op)(*operands),
    "ScalarOp": lambda op, *operands: _find_exact_rule(SCALAR_RULES, op)(*operands),
    "CAReduce": lambda op, x: _find_exact_rule(_REDUCTION_RULES, op.scalar_op)(x, axis=op.axis),
    "Blockwise": _translate_blockwise,
    "DimShuffle": _translate_dimshuffle,
    "Shape": lambda op, x: np.array(x.shape, int),
    "Shape_i": lambda op, x: np.array(x.shape[op.i]),
    "Reshape": lambda op, x, shape: reshape_array(x, np.broadcast_to(0, x.shape).reshape(shape).shape),
    "Alloc": lambda op, x, *shape: np.broadcast_to(x, tuple(map(int, shape))),
    "AllocEmpty": lambda op, *shape: np.zeros(tuple(map(int, shape))),
    "MakeVector": lambda op, *items: np.stack(items) if items else np.zeros(0),
    "MakeSlice": lambda op, *ends: slice(*(None if end is None else int(end) for end in ends)),
    "Join": lambda op, *operands: np.concatenate(operands, op.axis),
    "Split": lambda op, x, sizes: np.split(x, np.cumsum(sizes)[:-1], op.axis),
    "ExtractDiag": lambda op, x: np.diagonal(x, op.offset, op.axis1, op.axis2),
    "FillDiagonal": lambda op, x, value: Updater(x)[(np.arange(min(x.shape)),) * x.ndim].set(value),
    "CumOp": lambda op, x: (np.cumsum if op.mode == "add" else np.cumprod)(x, op.axis),
    "SortOp": lambda op, x, *axis: np.sort(x, int(axis[0]) if axis else op.axis),
    "Softmax": lambda op, x: special.softmax(x, op.axis),
    "LogSoftmax": lambda op, x: special.log_softmax(x, op.axis),
    "IfElse": lambda op, test, *cases: list(
        map(select_elements, [test] * op.n_outs, cases, cases[op.n_outs :], strict=False)
    ),
    "CheckParameterValue": _translate_parameter_check,
    "CheckAndRaise": _translate_assertion,
}
