"""Detection of nonlinear regressions from the graph. The result only decides which starts a fit tries."""

from fastelbo.graph.node import Elementwise, Node, View, unbroadcast
from fastelbo.graph.ops import elementwise
from fastelbo.graph.ops.linalg import LinalgOp
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.ops.reductions import Contract
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Model

LOG_SUM_EXP = (elementwise.exp_relative, elementwise.logaddexp)
# Saturating or non-monotonic functions, except the logs and squares that make up log densities.
_LINKS = {"exp", "expm1", "expit", "softplus", "ndtr"}
_CURVES = _LINKS | {"power", "divide", "tanh", "arctan", "erf", "sin", "cos", "maximum", "minimum"}
_LINEAR = {"add", "subtract", "negative", "multiply", "where"}


def is_nonlinear_regression(model: Model, nodes: list[Node]) -> bool | None:
    """Whether a curve of latents and data goes into another nonlinear function, such as a residual's square.

    None if that curve may be just the link of a generalised linear model, or if a loop may compute one.
    """
    transforms = set(
        sort_topologically([site.value for site in model.sites.values() if site.kind == "latent"])
    )
    with_data = {node for node in nodes if not node.varies and unbroadcast(node).size > 1}
    with_design: set[Node] = set()
    with_link: set[Node] = set()
    with_curve: set[Node] = set()
    is_ambiguous = False
    for node in nodes:
        if isinstance(node.op, Loop):  # one that sums over states is a hidden Markov model's
            is_ambiguous |= not any(x.op in LOG_SUM_EXP for x in sort_topologically(node.op.body))
        # A curve in a matrix with more rows than there are latents is a marginal Gaussian process's kernel.
        if isinstance(node.op, LinalgOp) and max(node.inputs[0].shape, default=0) > model.dim:
            is_ambiguous |= bool((with_curve | with_link).intersection(node.inputs))
        if not node.varies or node in transforms or isinstance(node.op, Loop | LinalgOp):
            continue
        for marked in with_data, with_design, with_link, with_curve:
            if marked.intersection(node.inputs[:1] if isinstance(node.op, View) else node.inputs):
                marked.add(node)
        if isinstance(node.op, Contract) and not all(x.varies for x in node.inputs):
            with_design.add(node)
        if (name := _get_op_name(node)) is None or name in _LINEAR:
            continue
        operands = node.inputs[1:] if name == "divide" else node.inputs
        if with_curve.intersection(operands):
            return True
        is_ambiguous |= bool(with_link.intersection(operands))
        if name in _CURVES and with_data.intersection(operands) and any(x.varies for x in operands):
            is_link = node in with_design or node in with_link or (name in _LINKS and _is_sum(operands[0]))
            (with_link if is_link else with_curve).add(node)
    return None if is_ambiguous else False


def _get_op_name(node: Node) -> str | None:
    return node.op.name if isinstance(node.op, Elementwise) else None


def _is_sum(node: Node) -> bool:
    """Whether it has several terms, as a linear predictor with an intercept does."""
    if _get_op_name(node) == "negative":
        return _is_sum(node.inputs[0])
    return _get_op_name(node) in ("add", "subtract") and all(x.varies for x in node.inputs)
