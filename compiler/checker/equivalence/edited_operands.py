"""Finds an edit that has no expression of its own: one that became a copy, another layout or a duplicate."""

from passlens.compiler.checker.regions.cut_points import GraphMatch
from passlens.compiler.checker.regions.expression_graph import get_leaves
from passlens.compiler.ir import Op
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.trace.step import Culprit


def _is_same_operation(old: Op, new: Op) -> bool:
    return (old.kind, old.attrs, len(old.operands)) == (new.kind, new.attrs, len(new.operands))


def _has_same_value(old: Op, new: Op, match: GraphMatch) -> bool:
    before, after = match.before.values.get(old.name), match.after.values.get(new.name)
    if not (before and after):
        return True
    return [match.equivalents.get(x) for x in get_leaves(after[0])] == get_leaves(before[0])


def blame_edited_operand(culprit: Culprit, match: GraphMatch) -> Culprit:
    """Return the instruction that the pass edited, if `culprit` only reads its result, and otherwise `culprit`."""
    if match.after.module.dialect != "hlo":
        return culprit
    old_ops, new_ops = ({op.name: op for op in graph.module.iter_ops()} for graph in (match.before, match.after))
    old, new = old_ops.get(culprit.counterpart or ""), new_ops.get(culprit.instruction or "")
    while old and new:
        pairs = [(old_ops.get(x), new_ops.get(y)) for x, y in zip(old.operands, new.operands)]
        operands = [(before, after) for before, after in pairs if before and after]
        for before, after in operands if has_trait(new, Trait.LAYOUTS) else ():
            is_new_copy = has_trait(after, Trait.IDENTITY) and after.name not in old_ops
            if before.layout != after.layout and (
                is_new_copy or before.name == after.name or _is_same_operation(old, new)
            ):
                return Culprit(after.name, before.name, culprit.iteration)
        bypassed = [x for x in operands if x[0].name == x[1].name and has_trait(x[1], Trait.IDENTITY)]
        changed = [x for x in bypassed if not has_trait(x[0], Trait.IDENTITY)]
        changed = changed or [x for x in operands if not _has_same_value(*x, match)]
        if not _is_same_operation(old, new) or len(set(changed)) != 1:
            break
        old, new = changed[0]
        # An instruction that now reads another existing value is itself the edit.
        if new.name != old.name and (new.name in old_ops or new.kind != old.kind):
            break
        if not _is_same_operation(old, new):
            return Culprit(new.name, old.name, culprit.iteration)
    return culprit
