"""From a graph to statements, each with loops of its own and a buffer for its result.

Views cost nothing here: they become index arithmetic in whatever reads them. Fusion later merges
the loops, and most buffers then shrink to one variable.
"""

import collections
from collections.abc import Sequence
from typing import Any

from fastelbo.compiler.arrays import (
    LoopOrder,
    Value,
    make_counters,
    make_data_value,
    make_matrix_pointer,
    make_stored_value,
    make_temporary,
    map_view_index,
    order_longest_first,
    slice_step,
)
from fastelbo.compiler.kernel_ops import SumOfLogs, TiledProduct, is_data
from fastelbo.compiler.loop_ir import (
    Access,
    Buffer,
    Call,
    Counter,
    Expression,
    Index,
    Length,
    MemorySpace,
    Recurrence,
    Statement,
    Step,
)
from fastelbo.compiler.matrix_products import MatrixProduct, get_dgemm_address
from fastelbo.graph.feeds import Feed
from fastelbo.graph.node import Constant, Elementwise, Node, View, add, get_broadcast_shape, is_literal
from fastelbo.graph.ops.elementwise import equal, is_slow, less
from fastelbo.graph.ops.linalg import LinalgOp
from fastelbo.graph.ops.loops import Loop, LoopResult
from fastelbo.graph.ops.reductions import Contract, Reduction
from fastelbo.graph.ops.views import Accumulation, Reshape, squeeze_shape
from fastelbo.graph.traversal import sort_topologically

# Expressions nest at most this deep, which keeps generated lines readable.
_MAX_EXPRESSION_DEPTH = 6


def _get_template(op: Elementwise, arity: int) -> str:
    return op.code or f"{op.name}({', '.join(f'{{{k}}}' for k in range(arity))})"


def _get_label(node: Node) -> str:
    return getattr(node.op, "name", type(node.op).__name__.lower())


class Block:
    """Lowers a graph, or a loop's body, into `steps`.

    `input_values` has the values of its inputs. `assigned` and `added` pair outputs with where they go.
    """

    def __init__(
        self,
        input_values: dict[Node, Value],
        assigned: Sequence[tuple[Node, Value]],
        added: Sequence[tuple[Node, Value]] = (),
        loop_order: LoopOrder = order_longest_first,
    ) -> None:
        self._order = loop_order
        self.steps: list[Step] = []
        self._values: dict[Node, Any] = dict(input_values)
        outputs = [node for node, _ in (*assigned, *added)]
        order = sort_topologically(outputs)
        self._users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for node in order:
            for x in node.inputs:
                self._users[x].append(node)
        for node in outputs:
            self._users[node].append(None)
        self._destinations: dict[Node, Value] = {}
        for node, destination in assigned:
            self._plan_destination(node, destination)
        self._absorbed: set[Node] = set()  # parts of a sum that are added straight into its buffer
        self._plan_sums(order, [node for node, _ in added])

        for node in order:
            if node not in self._values and node not in self._absorbed:
                self._values[node] = self._lower_node(node)
        for node, destination in assigned:
            if destination.buffer is None or self._values[node].buffer is not destination.buffer:
                self.emit_copy(self._values[node], destination)
        for node, destination in added:
            for part in self._list_addends(node):
                self._add_into(part, destination)

    def emit_copy(
        self, source: Value, destination: Value, accumulates: bool = False, slow: bool = False
    ) -> Value:
        counters, index = make_counters(destination.shape, self._order)
        template = "{0} += {1}" if accumulates else "{0} = {1}"
        operands = [destination.read(index), source.read_broadcast(index)]
        self.steps.append(Statement(counters, template, operands, accumulates=accumulates, slow=slow))
        return destination

    def _plan_destination(self, node: Node, destination: Value) -> None:
        """Compute an output directly in `destination`, if nothing else reads it."""
        while isinstance(node.op, Reshape) and len(self._users[node]) == 1:
            node = node.inputs[0]
        buffer = destination.buffer
        if buffer and buffer.shape == squeeze_shape(node.shape) and len(self._users[node]) == 1:
            self._destinations[node] = make_stored_value(buffer, node.shape)

    def _plan_sums(self, order: Sequence[Node], added: Sequence[Node]) -> None:
        """Find the sums of scatters and pads, whose parts need no zeroed array each."""
        self._scatter_sums: set[Node] = set()
        for node in order:
            if isinstance(node.op, Accumulation) and not isinstance(node.op, Reduction):
                self._scatter_sums.add(node)
            elif node.op is add:
                parts = [x for x in node.inputs if x.shape == node.shape and self._is_single_use_scatter(x)]
                self._absorbed.update(parts)
                if parts:
                    self._scatter_sums.add(node)
        self._absorbed.update(filter(self._is_single_use_scatter, added))

    def _is_single_use_scatter(self, node: Node) -> bool:
        return node in self._scatter_sums and len(self._users[node]) == 1

    def _list_addends(self, *nodes: Node) -> list[Node]:
        parts, pending = [], list(reversed(nodes))
        while pending:
            node = pending.pop()
            if node in self._absorbed and node.op is add:
                pending += reversed(node.inputs)
            else:
                parts.append(node)
        return parts

    def _add_into(self, part: Node, destination: Value) -> None:
        if part in self._absorbed:
            self._lower_accumulation(part, destination)
        else:
            self.emit_copy(self._values[part], destination, accumulates=True)

    def _get_result_storage(self, node: Node) -> Value:
        return self._destinations.get(node) or make_temporary(node.shape, _get_label(node))

    def _materialise_node(self, node: Node) -> Value:
        """Return a node's value as lanes in a C-ordered buffer, copying it if necessary."""
        value = self._values[node]
        if value.buffer is None or value.buffer.memory is MemorySpace.DATA:
            value = self._values[node] = self.emit_copy(value, make_temporary(node.shape, _get_label(node)))
        return value

    def _lower_node(self, node: Node) -> Any:
        match node.op:
            case Constant(value=data) if not data.ndim and is_literal(node, float(data)):
                return Value((), lambda index: float(data))
            case Constant(value=data):
                return make_data_value(data, self._order)
            case Feed(array=data):
                return make_stored_value(
                    Buffer(MemorySpace.DATA, squeeze_shape(node.shape), data=data.reshape(-1)), node.shape
                )
            case _ if node in self._scatter_sums:
                return self._lower_scatter_sum(node)
            case Elementwise() as op:
                return self._lower_elementwise(node, op)
            case View() as op:
                return self._lower_view(node, op)
            case Reduction() as op:
                return self._lower_accumulation(
                    node, make_temporary(node.shape, _get_label(node), op.initial)
                )
            case SumOfLogs(function):
                return self._lower_sum_of_logs(node, function)
            case TiledProduct() as op:
                return self._lower_tiled_product(node, op)
            case MatrixProduct() as op:
                return self._lower_matrix_product(node, op)
            case LinalgOp() as op:
                return self._lower_routine(node, op)
            case Loop() as op:
                return self._lower_loop(node, op)
            case LoopResult(position=position):
                return self._values[node.inputs[0]][position]
        raise ValueError(f"{node} is neither a latent nor computed from one")

    def _lower_elementwise(self, node: Node, op: Elementwise) -> Value:
        operands: list[Value] = [self._values[x] for x in node.inputs]
        template = _get_template(op, len(operands))
        depth = 1 + max(x.depth for x in operands)
        value = Value(
            node.shape, lambda i: Call(template, tuple(x.read_broadcast(i) for x in operands)), depth=depth
        )
        user = self._users[node][0]
        if op in (less, equal) and depth == 1:  # cheaper to repeat than to store between stages
            return value
        slow = is_slow(op)
        if (
            not slow
            and len(self._users[node]) == 1
            and depth < _MAX_EXPRESSION_DEPTH
            and self._is_read_once(user, node)
        ):
            return value
        return self.emit_copy(value, self._get_result_storage(node), slow=slow)

    def _is_read_once(self, user: Node | None, node: Node) -> bool:
        """Whether `user` reads each element of `node` once, so that `node` can be inlined."""
        if user is None:
            return node not in self._destinations
        if isinstance(user.op, Elementwise | Contract):
            return get_broadcast_shape(*(x.shape for x in user.inputs)) == node.shape
        return isinstance(user.op, Accumulation | SumOfLogs) and node is user.inputs[0]

    def _lower_view(self, node: Node, op: View) -> Value:
        source, *indices = (self._values[x] for x in node.inputs)
        if isinstance(op, Reshape) and (
            source.buffer or squeeze_shape(source.shape) != squeeze_shape(node.shape)
        ):
            buffer = source.buffer or self._materialise_node(node.inputs[0]).buffer
            assert buffer is not None
            return make_stored_value(buffer, node.shape)
        if source.depth > _MAX_EXPRESSION_DEPTH:
            source = self._materialise_node(node.inputs[0])
        return Value(
            node.shape,
            lambda index: source.read(map_view_index(op, source.shape, node.shape, index, *indices)),
            depth=source.depth + 1,
        )

    def _lower_scatter_sum(self, node: Node) -> Value:
        result = self._get_result_storage(node)
        assert result.buffer is not None
        if node.op is not add:
            result.buffer.initial = 0.0
            return self._lower_accumulation(node, result)
        parts = self._list_addends(*node.inputs)
        first = next((part for part in parts if part not in self._absorbed), None)
        if first:
            parts.remove(first)
            self.emit_copy(self._values[first], result)
        else:
            result.buffer.initial = 0.0
        for part in parts:
            self._add_into(part, result)
        return result

    def _lower_accumulation(self, node: Node, result: Value) -> Value:
        op = node.op
        assert isinstance(op, Accumulation)
        source, *others = (self._values[x] for x in node.inputs)
        if isinstance(op, Contract):
            x, y, others = source, others[0], []
            source = Value(
                get_broadcast_shape(x.shape, y.shape),
                lambda i: Call("{0} * {1}", (x.read_broadcast(i), y.read_broadcast(i))),
            )
        counters, index = make_counters(source.shape, self._order)
        target = result.read(map_view_index(op.view, node.shape, source.shape, index, *others))
        self.steps.append(Statement(counters, op.update, [target, source.read(index)], accumulates=True))
        return result

    def _lower_sum_of_logs(self, node: Node, log: str) -> Value:
        source = self._values[node.inputs[0]]
        counters, index = make_counters(source.shape, self._order)
        pair = (
            make_temporary((), "logs", 0.0).read(()),
            make_temporary((), "product", float(log == "log")).read(()),
        )
        template = f"{{0}}, {{1}} = accumulate_{log}({{0}}, {{1}}, {{2}})"
        self.steps.append(Statement(counters, template, [*pair, source.read(index)], 2, accumulates=True))
        return Value((), lambda index: Call(f"finish_{log}({{0}}, {{1}})", pair), depth=2)

    def _lower_tiled_product(self, node: Node, op: TiledProduct) -> Value:
        in_place = is_data(node.inputs[0])
        matrix = self._values[node.inputs[0]] if in_place else self._materialise_node(node.inputs[0])
        other = self._materialise_node(node.inputs[1])
        result = make_temporary(node.shape, "product", 0.0 if op.transposed else None)
        rows = Counter(matrix.shape[0])

        def make_pointer(value: Value, by_row: bool) -> Access:
            assert value.buffer is not None
            return Access(value.buffer, squeeze_shape(value.shape), (Index(rows),) if by_row else (), True)

        name = ("data_matmul" if in_place else "matmul") + ("_transposed" if op.transposed else "")
        pointers = [
            make_pointer(result, not op.transposed),
            make_pointer(matrix, True),
            make_pointer(other, op.transposed),
        ]
        operands: list[Expression] = [*pointers, Length(matrix.shape[1]), Length(node.shape[1])]
        template = name + "({0}, {1}, {2}, {rows}, {3}, {4})"
        self.steps.append(Statement([rows], template, operands, accumulates=op.transposed, tiled=True))
        return result

    def _lower_matrix_product(self, node: Node, op: MatrixProduct) -> Value:
        factors = [
            self._values[x] if self._values[x].buffer else self._materialise_node(x) for x in node.inputs
        ]
        result, (rows, columns) = self._get_result_storage(node), node.shape
        integers = (get_dgemm_address(), *map(int, op.transposed), rows, node.inputs[0].size // rows, columns)
        operands: list[Expression] = [
            *(make_matrix_pointer(x, ()) for x in (result, *factors)),
            *map(Length, integers),
        ]
        self.steps.append(Statement([], "dgemm({0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8})", operands))
        return result

    def _lower_routine(self, node: Node, op: LinalgOp) -> Value:
        result, n = make_temporary(node.shape, op.name), node.inputs[0].shape[-1]
        counters, index = make_counters(node.shape[:-2], self._order)
        pointers = [
            make_matrix_pointer(x, index) for x in (result, *map(self._materialise_node, node.inputs))
        ]
        slots = [f"{{{k}}}" for k in range(len(pointers) + 3)]
        template = op.code.format(*slots, scratch=slots[-3], n=slots[-2], columns=slots[-1])
        scratch = (
            make_matrix_pointer(make_temporary((n, n), "scratch"), ()) if "{scratch}" in op.code else 0.0
        )
        self.steps.append(
            Statement(counters, template, [*pointers, scratch, Length(n), Length(node.shape[-1])])
        )
        return result

    def _lower_loop(self, node: Node, op: Loop) -> dict[int, Value]:
        first, sequences, shared = op.split_inputs([self._values[x] for x in node.inputs])
        counter = Counter(op.length)
        carries = [self.emit_copy(x, make_temporary(x.shape, "carry")) for x in first]
        input_values = dict(
            zip(
                op.carries + op.steps + op.shared,
                [*carries, *(slice_step(x, counter) for x in sequences), *shared],
                strict=True,
            )
        )
        updates = [make_temporary(x.shape, "next") for x in carries]
        results, assigned, added = dict(enumerate(carries)), list(zip(op.updates, updates, strict=True)), []
        for user in self._users[node]:
            assert user is not None and isinstance(user.op, LoopResult)
            position = user.op.position
            if position >= len(carries) + len(op.stacked):
                results[position] = make_temporary(user.shape, "total", 0.0)
                added.append((op.body[position], results[position]))
            elif position >= len(carries):
                results[position] = make_temporary(user.shape, "history")
                assigned.append((op.body[position], slice_step(results[position], counter)))
        advance = Block({}, [])
        for update, carry in zip(updates, carries, strict=True):
            advance.emit_copy(update, carry)
        self.steps.append(
            Recurrence(counter, op.reverse, Block(input_values, assigned, added).steps, advance.steps)
        )
        return results


def lower_graph(
    latents: Sequence[Node],
    value: Node,
    gradients: Sequence[Node],
    loop_order: LoopOrder = order_longest_first,
) -> list[Step]:
    """Return the steps that write a scalar `value` and the `gradients` of as many latents as have one."""
    input_values, assigned, offset = {}, [(value, make_stored_value(Buffer(MemorySpace.VALUE, ()), ()))], 0
    for k, latent in enumerate(latents):
        shape, name = squeeze_shape(latent.shape), _get_label(latent)
        input_values[latent] = make_stored_value(
            Buffer(MemorySpace.LATENT, shape, name, offset=offset), latent.shape
        )
        if k < len(gradients) and latent.size:
            destination = make_stored_value(
                Buffer(MemorySpace.GRADIENT, shape, name, offset=offset), latent.shape
            )
            assigned.append((gradients[k], destination))
        offset += latent.size
    return Block(input_values, assigned, (), loop_order).steps
