"""Splits a sum of sites' terms into independent rows and the rest, or says why it cannot be split."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastelbo.errors import ModelError
from fastelbo.graph.node import Input, Node
from fastelbo.graph.row_analysis import RowAxis, find_row_inputs, remove_identity_gather
from fastelbo.graph.streams import find_streams
from fastelbo.graph.traversal import sort_topologically, transform_graph
from fastelbo.model.sites import Plate, Site


@dataclass(frozen=True)
class RowSplit:
    """Terms with `length` rows each, and the `others`.

    `local` gives the axis of rows of each input, be it a latent, a param or noise, of which a term's
    row reads only its own. Nothing else reads those inputs.
    """

    length: int
    terms: list[RowAxis]
    others: list[Node]
    local: dict[Node, int]


def _find_plate_axis(site: Site, term: Node, plate: Plate) -> int | None:
    assert site.log_prob is not None
    for own in site.plates:
        axis = site.log_prob.ndim + own.dim
        if (own.name, own.size) == (plate.name, plate.size) and term.shape[axis : axis + 1] == (own.size,):
            return axis
    return None


def _find_axis_of_length(term: Node, length: int) -> int | None:
    return term.shape.index(length) if length in term.shape else None


def split_rows(sites: Sequence[Site], plate: Plate | int) -> RowSplit:
    """Split along a plate, or else along the observations' axes of a given length.

    Terms outside the plate join it if they read its local inputs row by row.
    """
    length = plate if isinstance(plate, int) else plate.size
    term_sites = [site for site in sites for _ in site.terms]
    terms = transform_graph([term for site in sites for term in site.terms], remove_identity_gather)
    axes: dict[int, int] = {}
    for k, (site, term) in enumerate(zip(term_sites, terms, strict=True)):
        if isinstance(plate, Plate):
            axis = _find_plate_axis(site, term, plate)
        else:
            axis = _find_axis_of_length(term, length) if site.kind != "latent" else None
        if axis is not None and (term.varies or find_streams([term])):
            axes[k] = axis

    local: dict[Node, int] = {}
    shared = {k: [term] for k, term in enumerate(terms)}  # what each term reads whole
    new_axes = dict(axes)
    while new_axes:
        for k, axis in new_axes.items():
            shared[k] = _collect_row_inputs(term_sites[k], (terms[k], axis), local)
        readers = (k for k, term in enumerate(terms) if k not in axes and _is_any_input_read(local, [term]))
        new_axes = {k: axis for k in readers if (axis := _find_axis_of_length(terms[k], length)) is not None}
        axes |= new_axes
    for k, nodes in shared.items():
        if _is_any_input_read(local, nodes):
            raise _make_cross_row_error(term_sites[k])
    others = [term for k, term in enumerate(terms) if k not in axes]
    return RowSplit(length, [(terms[k], axis) for k, axis in axes.items()], others, local)


def _is_any_input_read(inputs: dict[Node, int], nodes: Sequence[Node]) -> bool:
    return any(x in inputs for x in sort_topologically(nodes))


def _collect_row_inputs(site: Site, root: RowAxis, local: dict[Node, int]) -> list[Node]:
    """Add the inputs where a term's rows start to `local`, and give the nodes that all rows share."""
    sources, shared = find_row_inputs([root])
    for node, axis in sources:
        if isinstance(node.op, Input):
            if local.setdefault(node, axis) != axis:
                raise _make_cross_row_error(site)
        elif node.varies:
            raise ModelError(
                f"the rows of site {site.name!r} are computed together, as by a scan, a cumulative sum, "
                "a shift, a join, a solve or a sparse product, so no row can be computed alone"
            )
    return shared


def _make_cross_row_error(site: Site) -> ModelError:
    return ModelError(
        f"site {site.name!r} reads a latent or param that has an entry for each row, and reads it across "
        "rows, as a sum, an index or to_event does"
    )
