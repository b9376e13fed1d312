"""The bounds of HLO's dynamic sizes. A type has only `DYNAMIC`; the sizes as written end the instruction's layout."""

from .nodes import Layout, Op
from .types import DYNAMIC, Shape

_SEPARATOR = ":bounds="


def attach_bounds(layout: str, sizes: str) -> str:
    """Return `layout` followed by `sizes`, such as `<=8,3`."""
    return layout + _SEPARATOR + sizes


def split_bounds(layout: Layout) -> tuple[str, str]:
    """Return the arguments of `attach_bounds` that give `layout`; the second is empty if it has no bounds."""
    order, _, sizes = layout.partition(_SEPARATOR) if isinstance(layout, str) else ("", "", "")
    return order, sizes


def get_bounds(op: Op) -> Shape:
    """Return the largest size of each dimension of the result of `op`, or DYNAMIC where it has no bound."""
    sizes = split_bounds(op.layout)[1]
    return tuple(DYNAMIC if x == "?" else int(x.removeprefix("<=")) for x in sizes.split(",")) if sizes else op.shape
