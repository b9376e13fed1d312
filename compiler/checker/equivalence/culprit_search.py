"""Names the instruction at which a divergence starts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from passlens.compiler.checker.regions.cut_points import GraphMatch
from passlens.compiler.checker.regions.expression_graph import Expression
from passlens.compiler.checker.regions.operation_keys import compute_operation_key
from passlens.compiler.checker.regions.region_pair import RegionPair
from passlens.compiler.checker.regions.region_side import RegionSide, walk_expression
from passlens.compiler.checker.tolerance.array_comparison import all_true, are_comparable
from passlens.compiler.checker.tolerance.policy import TolerancePolicy
from passlens.compiler.ir import Op
from passlens.compiler.ir.names import ValueReference
from passlens.compiler.ir.types import is_shaped
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, Device
from passlens.compiler.runtime.execution.functionalization import is_whole_body
from passlens.compiler.trace.array_summary import Difference
from passlens.compiler.trace.step import Culprit

_GROSS_ERROR, _GROSS_ROUNDING_COUNT = 1e-3, 8


def _find_counterpart_references(
    old: Expression, new: Expression, match: GraphMatch
) -> Iterator[tuple[ValueReference, ValueReference]]:
    """Yield each instruction with the value `old` that is the counterpart of one with the value `new`, and that one."""
    earlier = {reference.instruction: reference for reference in old.references}
    equivalent = None if new in match.cut_points else match.equivalents.get(new)
    unchanged = {reference.instruction for reference in equivalent.references} if equivalent else ()
    for reference in new.references:
        names = () if reference.instruction in unchanged else match.get_counterpart_names(reference.instruction)
        yield from ((earlier[name], reference) for name in names if name in earlier)


def _choose_references(old: Expression, new: Expression, match: GraphMatch) -> tuple[ValueReference, ValueReference]:
    """Return the instructions that stand for `old` and `new`. Equal instructions are one expression."""
    first = tuple(x.references[0] if x.references else ValueReference(x.op.name) for x in (old, new))
    if not (pairs := list(_find_counterpart_references(old, new, match))) or first[1].part:
        return first[0], first[1]
    old_kinds, new_kinds = ({op.name: op.kind for op in x.module.iter_ops()} for x in (match.before, match.after))
    # A fusion, a copy or a tuple element only passes the value on, unless the pass made it pass on another.
    own = [pair for pair in pairs if new_kinds.get(pair[1].instruction) == new.op.kind]
    is_forwarded = new in match.equivalents and new not in match.cut_points
    old_reference, reference = (own or (pairs if is_forwarded else [(pairs[0][0], first[1])]))[0]
    return old_reference if old_kinds.get(old_reference.instruction) == old.op.kind else first[0], reference


def locate_edit(pair: RegionPair, match: GraphMatch) -> tuple[Expression, Expression] | None:
    """Return the earlier and the later expression at which the sides of `pair` start to differ.

    From the roots, it follows two applications of one operation to their only differing operands.
    """
    if not pair.equality.before or not pair.equality.after:
        return None
    old, new, equivalents = pair.equality.before[0], pair.equality.after[0], match.equivalents
    while new.key == old.key and not new.control:
        old_values = [source for source in old.inputs if source not in map(equivalents.get, new.inputs)]
        new_values = [source for source in new.inputs if equivalents.get(source) not in old.inputs]
        if (
            len(set(old_values)) != 1
            or len(set(new_values)) != 1
            or not is_shaped(new_values[0].op.type)
            or new_values[0].is_leaf
        ):
            break
        is_swapped = old.inputs.index(old_values[0]) != new.inputs.index(new_values[0])
        if is_swapped and not has_trait(new.op, Trait.COMMUTATIVE):
            break
        is_redefined = any(_find_counterpart_references(old_values[0], new_values[0], match))
        if old_values[0].op.type != new_values[0].op.type or (new_values[0] in equivalents and not is_redefined):
            break
        old, new = old_values[0], new_values[0]
    return old, new


def _list_nested_ops(side: RegionSide, pair: RegionPair) -> list[tuple[tuple[str | None, ...], Op]]:
    """Return the instructions of `side` that have no regions, each with its key and those of its operands."""
    ops = [op for x in side.expressions if x not in pair.shared for op in walk_expression(side, x)]
    keys = {op.name: op.kind if op.regions else compute_operation_key(op) for op in ops}
    return [((keys[op.name], *(keys.get(name) for name in op.operands)), op) for op in ops if not op.regions]


def _find_edited_op(pair: RegionPair, root: Expression, is_named: bool) -> Op | None:
    """Return the first instruction in the regions of `root` that the earlier side lacks.

    If `root` `is_named` in the snapshot's text, it is the better culprit unless there is exactly one edit.
    """
    old, new = (_list_nested_ops(side, pair) for side in (pair.before, pair.after))
    nested = {*walk_expression(pair.after, root)} - {root.op}
    unmatched = Counter(keys for keys, _ in new) - Counter(keys for keys, _ in old)
    added = Counter(keys[0] for keys, _ in new) - Counter(keys[0] for keys, _ in old)
    rewired = [(keys[0], op) for keys, op in new if op in nested and keys in unmatched]
    edited = [op for key, op in rewired if key in added] or [op for _, op in rewired]
    if is_named:
        return edited[0] if edited and (added.total() or len(edited)) == 1 else None
    return next(iter(edited or [op for _, op in reversed(new) if op in nested]), None)


def describe_culprit(pair: RegionPair, match: GraphMatch, difference: Difference | None, iteration: int = 0) -> Culprit:
    """Return the instruction that `pair` blames. `difference` is that of `locate_edit`, in `iteration` of its loop."""
    equality = pair.equality
    if (edit := locate_edit(pair, match)) is None:
        added, removed = (roots[0].op.name if roots else None for roots in (equality.after, equality.before))
        return Culprit(added, removed)
    new, (counterpart, reference) = edit[1], _choose_references(*edit, match)
    name, iteration = ValueReference.from_name(reference.instruction).instruction, iteration or reference.iteration
    producers = (new, *new.inputs[:1]) if has_trait(new.op, Trait.UNPACKS) else (new,)
    is_named = new is not match.after.printed and not is_whole_body(producers[-1].op)
    own = [x for x in reversed(pair.after.expressions) if x.op.regions and x not in pair.shared]
    owner = next((x for x in own if not is_named or x in producers), None)
    if owner and not has_trait(owner.op, Trait.LAUNCH) and (edited := _find_edited_op(pair, owner, is_named)):
        return Culprit(edited.name, match.get_counterpart_names(edited.name)[0] or None, iteration)
    return Culprit(
        name, counterpart.instruction, iteration, difference, part=reference.part, counterpart_part=counterpart.part
    )


def find_first_difference(
    old: Expression, new: Expression, captured: Mapping[Expression, Sequence[Array]], device: Device
) -> tuple[int, Difference, bool] | None:
    """Return the first execution at which `old` and `new` differ in `captured`, how, and whether grossly."""
    policy = TolerancePolicy(device)
    for iteration, (before, after) in enumerate(zip(captured.get(old, ()), captured.get(new, ()))):
        if not are_comparable(before, after):
            return None
        agree = policy.is_within_base_tolerance(after, before, new.op.dtype)
        if not all_true(device, agree):
            scale = device.xp.where(device.xp.isfinite(before), abs(before), 0).max() if new.op.dtype.is_inexact else 0
            tolerance = max(_GROSS_ERROR, _GROSS_ROUNDING_COUNT * new.op.dtype.unit_roundoff) * scale
            is_near = policy.is_within_base_tolerance(after, before, new.op.dtype, tolerance)
            return iteration, Difference.find_first(device, agree, before, after), not all_true(device, is_near)
    return None
