"""Finds the changes that no evaluation can check: those to unknown code and to random number generators."""

from collections.abc import Sequence

from passlens.compiler.checker.regions.region_pair import RegionPair
from passlens.compiler.checker.regions.region_side import RegionSide, walk_expression
from passlens.compiler.ir import Op
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.uninterpreted import (
    get_assumed_target,
    get_call_identity,
    is_uninterpreted,
    list_call_dtypes,
    list_layout_constraints,
)

REPLACED_GENERATOR = "the pass replaced a random number generator, whose stream is not specified"


def replaces_generator(before: Sequence[Op], after: Sequence[Op]) -> bool:
    """Return whether the instructions `before` draw random numbers, and those `after` draw them in another way."""
    old, new = ({op.kind for op in ops if has_trait(op, Trait.RANDOM)} for ops in (before, after))
    return bool(old and new - old)


def reads_random_state(op: Op) -> bool:
    """Return whether `op` reads the global random state."""
    return has_trait(op, Trait.RANDOM) and not op.operands


def _get_call_interfaces(pair: RegionPair, side: RegionSide) -> dict[tuple[str, str], Op]:
    """Return the unknown custom calls of `side` by identity and by how their code reads and writes memory."""
    # A conversion to another dialect need not keep the layout constraints.
    has_layouts = pair.before.graph.module.dialect == pair.after.graph.module.dialect
    interfaces = {}
    for x in (x for x in side.expressions if x not in pair.shared):
        ops = [*walk_expression(side, x)]
        calls = [op for op in ops if get_assumed_target(op)]
        types = {y.name: y.type for op in ops for r in op.regions for y in r.by_name.values()} if calls else {}
        types |= {name: source.op.type for name, source in zip(x.op.inputs, x.inputs) if calls}
        for op in calls:
            dtypes = list_call_dtypes(op, [types[name] for name in op.operands if name in types])
            layouts = list_layout_constraints(op) if has_layouts else []
            interfaces[get_call_identity(op), repr((dtypes, layouts))] = op
    return interfaces


def find_changed_call(pair: RegionPair, before_ops: Sequence[Op], after_ops: Sequence[Op]) -> str | None:
    """Return a clause on the unknown code that differs between `before_ops` and `after_ops`, the changes in `pair`."""
    before, after = (
        {get_call_identity(op): op for op in ops if is_uninterpreted(op)} for ops in (before_ops, after_ops)
    )
    for identity, op in after.items():
        if identity not in before and (target := get_assumed_target(op)):
            return f"the pass created or changed {op.name}, and Passlens does not know the custom call '{target}'"
    old, new = (_get_call_interfaces(pair, side) for side in (pair.before, pair.after))
    for interface, op in new.items():
        if interface not in old and interface[0] in {identity for identity, _ in old}:
            unknown = f"Passlens does not know the custom call '{get_assumed_target(op)}'"
            return f"the pass changed an element type or a layout constraint of {op.name}, and {unknown}"
    for identity, op in before.items():
        is_replaced = identity not in after and pair.equality.value_count == 1
        if is_replaced and (target := get_assumed_target(op)) and target not in pair.after.graph.assumed_calls.values():
            return f"the pass replaced {op.name}, and Passlens does not know the custom call '{target}'"
    return REPLACED_GENERATOR if replaces_generator(before_ops, after_ops) else None
