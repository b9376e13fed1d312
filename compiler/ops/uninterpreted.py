"""Instructions whose results Passlens cannot compute: unknown custom calls, Python callbacks and host transfers."""

import re
from collections.abc import Sequence

from passlens.compiler.ir import Op, Region, Type
from passlens.compiler.ir.types import is_shaped, iter_leaves

from .definition import Trait
from .dialect import REGISTRY
from .op_queries import has_trait

_PYTHON_CALLBACK = re.compile(r"xla_\w*python_\w+_callback")
_DIMENSION_ORDER = re.compile(r"(?:\]\{|dense<\[)([\d, ]*)")
_SCHEDULING_OPTION = re.compile(
    r'"(operation_queue_id|wait_on_operation_queues|force_earliest_schedule|reification_cost|device_type'
    r'|outer_dimension_partitions)":(\[[^\]]*\]|[^,}]*),?'
)
"""The entries that XLA adds to any backend configuration."""


def get_assumed_target(op: Op) -> str | None:
    """Return the target of `op` if it is a custom call whose code is not known, and None otherwise."""
    if op.kind != "custom-call":
        return None
    target: str = op.attrs["target"]
    return target if target not in REGISTRY.custom_calls or _PYTHON_CALLBACK.fullmatch(target) else None


def _is_host_transfer(op: Op) -> bool:
    return has_trait(op, Trait.HOST_TRANSFER) and op.attrs.get("is_host_transfer", True)


def is_uninterpreted(op: Op) -> bool:
    """Return whether the results of `op` are an unknown function of its operands."""
    return get_assumed_target(op) is not None or _is_host_transfer(op)


def is_observable(op: Op) -> bool:
    """Return whether the host sees each execution of `op` and its operands."""
    if get_assumed_target(op) is None:
        return _is_host_transfer(op)
    return op.attrs["has_side_effect"] or not any(map(is_shaped, iter_leaves(op.type)))


def get_call_identity(op: Op) -> str:
    """Return the canonical text of the function that the uninterpreted instruction `op` calls."""
    if op.kind != "custom-call":
        return repr((op.kind, [value for name, value in op.attrs.items() if name.endswith(("config", "channel"))]))
    texts = (text for name, text in op.extra if name.endswith("backend_config"))
    configuration = re.findall(r'[^\s"{},]+', _SCHEDULING_OPTION.sub("", "".join(texts)))
    return repr((op.attrs["target"], configuration, [_list_dataflow(region) for region in op.regions]))


def list_call_dtypes(op: Op, operand_types: Sequence[Type]) -> list[str]:
    """Return the element types of the arrays that the call `op` takes, given `operand_types`, and returns."""
    return [str(x.dtype) for type in (*operand_types, op.type) for x in iter_leaves(type) if is_shaped(x)]


def list_layout_constraints(op: Op) -> list[list[str]]:
    """Return the order of dimensions that the custom call `op` requires of each array of rank 2 or more."""
    text = "".join(op.attrs.get(name) or "" for name in ("operand_layouts", "result_layouts"))
    return [dimensions for order in _DIMENSION_ORDER.findall(text) if (dimensions := re.findall(r"\d+", order))[1:]]


def _list_dataflow(region: Region) -> list[object]:
    """Return the operations of `region` with their attributes and operand indices. Types and layouts do not count."""
    indices = {name: index for index, name in enumerate(region.by_name)}
    return [(op.kind, *op.attrs.values(), [indices.get(name) for name in op.operands]) for op in region.ops]
