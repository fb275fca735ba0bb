"""The graph's one node type, and the few ops that its arithmetic operators need.

A node is a float64 array of known shape. Nodes are immutable and interned, so equal expressions are
the same object. Whatever depends on data alone is computed when its node is made.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastelbo.errors import LimitError, ModelError

type Shape = tuple[int, ...]
type Operand = Node | float | np.ndarray
type Adjoints = Sequence[Node | None]

# Scalars that simplifications look for. They are written into generated source; all others are data.
LITERALS = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, math.inf, -math.inf)


# An op may not give more elements than this if that is also _MAX_EXPANSION times its largest input.
# Arrays that are only long, as streamed data and their activations are, never exist in full.
MAX_EXPANDED_ELEMENTS, _MAX_EXPANSION = 10**10, 10**4


class Op:
    """One kind of operation: its NumPy meaning, its gradient rule and how it is compiled."""

    # True if the op can ignore an input element, whose adjoint is then an exact zero.
    discards: bool = False

    def evaluate(self, node: Node, *values: Any) -> Any:
        """Compute `node` in NumPy. Every value has one extra leading axis, of draws or of length 1."""
        raise NotImplementedError

    def build_adjoints(self, node: Node, adjoint: Any) -> Adjoints:
        """Return each input's adjoint, or None. The caller undoes any broadcasting."""
        raise NotImplementedError

    def build_guarded_adjoints(self, node: Node, adjoint: Any) -> Adjoints:
        """`build_adjoints` for an `adjoint` with exact zeros, which stay zero where an input is NaN."""
        return self.build_adjoints(node, adjoint)

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None] | None:
        """If slice i along `axis` needs only slice i of each input, give the inputs' matching axes.

        An input that is the same for every slice gets None.
        """
        return None

    def rebuild(self, node: Node, inputs: Sequence[Node]) -> Node:
        """Apply this op to other inputs of the same shapes."""
        return make_node(self, inputs, node.shape)


class Node:
    """An op applied to inputs. Build nodes through the ops' functions, which intern them."""

    __slots__ = ("__weakref__", "inputs", "op", "shape", "varies")
    __array_ufunc__: ClassVar[None] = None

    def __init__(self, op: Op, inputs: tuple[Node, ...], shape: Shape, varies: bool) -> None:
        self.op, self.inputs, self.shape = op, inputs, shape
        self.varies = varies  # whether it depends on a latent

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"Node({getattr(self.op, 'name', type(self.op).__name__)}, {self.shape})"

    def __add__(self, other: Operand) -> Node:
        return add(self, other)

    def __radd__(self, other: Operand) -> Node:
        return add(other, self)

    def __sub__(self, other: Operand) -> Node:
        return subtract(self, other)

    def __rsub__(self, other: Operand) -> Node:
        return subtract(other, self)

    def __mul__(self, other: Operand) -> Node:
        return multiply(self, other)

    def __rmul__(self, other: Operand) -> Node:
        return multiply(other, self)

    def __truediv__(self, other: Operand) -> Node:
        return divide(self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return divide(other, self)

    def __neg__(self) -> Node:
        return negative(self)


_interned: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()


def make_node(op: Op, inputs: Sequence[Node], shape: Shape) -> Node:
    """Return the one node for `op` on `inputs`, or its value if all inputs are data."""
    if 0 in shape:
        return constant(np.zeros(shape))
    key = (op, shape, *map(id, inputs))
    node = _interned.get(key)
    if node is None:
        node = Node(op, tuple(inputs), shape, any(x.varies for x in inputs))
        if not isinstance(op, Broadcast):
            _check_expansion(node)
            values = [None] if node.varies else [get_constant_value(x) for x in inputs]
            if all(value is not None for value in values):
                with np.errstate(all="ignore"):
                    result = op.evaluate(node, *(value[None] for value in values if value is not None))
                if isinstance(result, tuple):
                    return Node(ConstantLoopResults(result), (), shape, False)
                return constant(result[0], owned=True)
        _interned[key] = node
    return node


def _check_expansion(node: Node) -> None:
    if node.size <= MAX_EXPANDED_ELEMENTS:
        return
    inputs = [unbroadcast(x) for x in node.inputs]
    max_input_size = max((x.size for x in inputs), default=1)
    # A loop's node counts as a scalar. The compiler limits its length.
    if max_input_size > 1 and node.size > _MAX_EXPANSION * max_input_size:
        raise LimitError(
            f"an operation on shapes {' and '.join(str(x.shape) for x in inputs)} gives {node.size:,} "
            f"elements, and the limit is {MAX_EXPANDED_ELEMENTS:,}. Look for a column that broadcasts "
            "against a row"
        )


@dataclass(frozen=True, eq=False)
class Input(Op):
    """A value given from outside: a latent, or a loop's variable."""

    name: str


def placeholder(name: str, shape: Shape, varies: bool = True) -> Node:
    """Make a new input node. `varies` is false for a loop variable that holds only data."""
    return Node(Input(name), (), tuple(shape), varies)


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Data: float64, or int64 for indices. The array is never modified."""

    value: np.ndarray

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return self.value[None]


@dataclass(frozen=True, eq=False)
class ConstantLoopResults(Op):
    """The results of a constant-folded loop, each with its leading axis of length 1."""

    values: tuple[np.ndarray, ...]


_literals = {value: Node(Constant(np.array(value)), (), (), False) for value in LITERALS}


def _is_frozen(array: np.ndarray) -> bool:
    base = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    return base.flags.owndata and not base.flags.writeable


def constant(value: Any, dtype: type = np.float64, owned: bool = False) -> Node:
    """Make a node of data. The array is copied unless it is `owned` by the caller or read-only."""
    array = np.asarray(value)
    shape = array.shape
    if array.size > 1 and 0 in array.strides:
        array = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    if array.size == 1 and dtype is np.float64:
        scalar = float(array.item())
        if scalar in _literals and (scalar != 0 or math.copysign(1, scalar) > 0):
            return broadcast(_literals[scalar], shape)
        array = array.reshape(())
    if array.dtype != dtype or not (owned or _is_frozen(array)):
        array = np.array(array, dtype, order="C")
    key = (Constant, array.ctypes.data, array.shape, array.strides, dtype)
    node = _interned.setdefault(key, Node(Constant(array), (), array.shape, False))
    return broadcast(node, shape)


def make_opaque_constant(value: np.ndarray) -> Node:
    """Make a node of data that is never a literal, so that the kernel source does not depend on `value`."""
    if value.size > 1:
        return constant(value)
    return broadcast(Node(Constant(np.array(value.item(), np.float64)), (), (), False), value.shape)


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else constant(value)


def get_constant_value(node: Node) -> np.ndarray | None:
    """Return a node's value if it is data, else None."""
    source = unbroadcast(node)
    if not isinstance(source.op, Constant):
        return None
    return source.op.value if source is node else np.broadcast_to(source.op.value, node.shape)


def is_literal(node: Node, value: float) -> bool:
    return _literals.get(value) is node


def align_ndim(value: np.ndarray, ndim: int) -> np.ndarray:
    """Insert axes of length 1 so that `value` has `ndim` axes after its leading axis of draws."""
    return value.reshape(value.shape[:1] + (1,) * (ndim + 1 - value.ndim) + value.shape[1:])


def get_broadcast_axes(node: Node, axis: int) -> list[int | None]:
    """`Op.input_axes` for inputs that broadcast against each other."""
    axis_from_end = node.ndim - axis
    return [
        x.ndim - axis_from_end if x.ndim >= axis_from_end and x.shape[-axis_from_end] > 1 else None
        for x in node.inputs
    ]


class View(Op):
    """An op that only rearranges elements, so a kernel reads through it and stores nothing."""

    def map_source_index(
        self, source: Shape, shape: Shape, index: Sequence[Any], *lookups: Any
    ) -> Sequence[Any]:
        """Map an index of the result to one of the first input. `lookups` read any further inputs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats along axes of length 1. Elementwise ops look through it, and so never repeat work."""

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return np.broadcast_to(align_ndim(values[0], node.ndim), (len(values[0]), *node.shape))

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return [adjoint]

    def map_source_index(
        self, source: Shape, shape: Shape, index: Sequence[Any], *lookups: Any
    ) -> Sequence[Any]:
        return [i if n > 1 else 0 for n, i in zip(source, index[len(index) - len(source) :], strict=True)]

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None]:
        return get_broadcast_axes(node, axis)

    def rebuild(self, node: Node, inputs: Sequence[Node]) -> Node:
        return broadcast(inputs[0], node.shape)


def get_broadcast_shape(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to."""
    distinct = set(shapes) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def broadcast(x: Node, shape: Shape) -> Node:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if get_broadcast_shape(x.shape, shape) != shape:
        raise ModelError(f"shape {x.shape} does not broadcast to {shape}")
    return make_node(Broadcast(), [unbroadcast(x)], shape)


def unbroadcast(x: Node) -> Node:
    """Return the node that `x` repeats, or `x` itself."""
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


# Identities tried, in order, whenever an elementwise node is made. One gives a node or None.
IDENTITIES: defaultdict[Op, list[Callable[..., Node | None]]] = defaultdict(list)


class SingletonOp(Op):
    """An op that is defined once, on import, and compared by identity. It is pickled by reference."""

    name: str
    _by_name: ClassVar[defaultdict[str, list[SingletonOp]]] = defaultdict(list)

    def __post_init__(self) -> None:
        self._by_name[self.name].append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_singleton_op, (self.name, self._by_name[self.name].index(self))


def _get_singleton_op(name: str, index: int) -> SingletonOp:
    return SingletonOp._by_name[name][index]


@dataclass(frozen=True, eq=False)
class Elementwise(SingletonOp):
    """A function of one element from each input, with NumPy's broadcasting. Call it to make a node.

    `rule(g, out, *inputs)` gives a tuple of the inputs' adjoints from the result's adjoint `g`; an op
    with no rule is piecewise constant. A kernel computes it by the `code` template, by default a call
    of the lanes function `name`, or as the ops that `expand` builds.
    """

    name: str
    numpy: Callable[..., Any]
    rule: Callable[..., Adjoints] | None
    code: str | None = None
    expand: Callable[..., Node] | None = None
    discards: bool = False

    def __call__(self, *operands: Operand) -> Node:
        nodes = [as_node(x) for x in operands]
        shape = get_broadcast_shape(*[x.shape for x in nodes])
        inputs = [unbroadcast(x) for x in nodes]
        for identity in IDENTITIES.get(self, ()):
            if (simplified := identity(*inputs)) is not None:
                return broadcast(simplified, shape)
        inner_shape = shape if inputs == nodes else get_broadcast_shape(*[x.shape for x in inputs])
        return broadcast(make_node(self, inputs, inner_shape), shape)

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return np.asarray(self.numpy(*(align_ndim(value, node.ndim) for value in values)), dtype=np.float64)

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return self.rule(adjoint, node, *node.inputs) if self.rule else [None] * len(node.inputs)

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None]:
        return get_broadcast_axes(node, axis)

    def rebuild(self, node: Node, inputs: Sequence[Node]) -> Node:
        return broadcast(self(*inputs), node.shape)


def define_composite_op(
    name: str, formula: Callable[..., Node], rule: Callable[..., Adjoints], discards: bool = False
) -> Elementwise:
    """An op that NumPy and kernels both compute by `formula`, with a better gradient than the formula's."""

    def evaluate_formula(*values: Any) -> Any:
        return get_constant_value(formula(*map(constant, values)))

    return Elementwise(name, evaluate_formula, rule, expand=formula, discards=discards)


add = Elementwise("add", np.add, lambda g, out, x, y: (g, g), "{0} + {1}")
subtract = Elementwise("subtract", np.subtract, lambda g, out, x, y: (g, -g), "{0} - {1}")
multiply = Elementwise("multiply", np.multiply, lambda g, out, x, y: (g * y, g * x), "{0} * {1}")
divide = Elementwise("divide", np.divide, lambda g, out, x, y: (g / y, -(g / y * out)), "{0} / {1}")
negative = Elementwise("negative", np.negative, lambda g, out, x: (-g,), "-{0}")
