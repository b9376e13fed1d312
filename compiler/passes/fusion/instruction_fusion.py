"""Groups elementwise, shape and reduce operations into fusions, each of which can be one kernel."""

from collections import Counter
from dataclasses import dataclass, field

from passlens.compiler.ir import Op, Region
from passlens.compiler.ops import DEFINITIONS, Trait, get_label, has_trait, is_pure
from passlens.compiler.passes.rewriting.matchers import is_static
from passlens.compiler.passes.rewriting.pattern_driver import Pass, is_outside_kernels, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import Rewriter

MAX_INSTRUCTIONS = 128
_SHAPE_KINDS = ("broadcast", "reshape", "transpose", "slice", "reverse", "pad", "concatenate", "iota", "constant")


@dataclass(eq=False)
class _Group:
    members: list[Op] = field(default_factory=list)
    """The instructions in reverse order, starting with the root."""
    repeated: set[str] = field(default_factory=set)
    """The members that a broadcast reads, so that each element would be computed many times."""


def _is_fusible(op: Op, rewriter: Rewriter) -> bool:
    is_known = op.kind in _SHAPE_KINDS or op.kind == "reduce" or has_trait(op, Trait.ELEMENTWISE)
    is_tensor_level = is_known and not DEFINITIONS[op.kind].mlir.startswith(("arith.", "math."))
    if not is_tensor_level or not is_pure(op) or not is_static(op, *rewriter.get_operands(op)):
        return False
    return not (op.kind == "constant" and op.shape) and op.inputs == op.operands


def _is_duplicable(op: Op) -> bool:
    """Return whether recomputing `op` in each fusion is cheaper than materializing it in memory."""
    return op.kind in ("constant", "iota", "broadcast", "reshape")


def _find_groups(rewriter: Rewriter) -> list[_Group]:
    """Group instructions in reverse order: each joins its users' group if they all have the same one."""
    groups: list[_Group] = []
    groups_by_op: dict[str, list[_Group]] = {}
    for original in reversed(rewriter.region.ops):
        op = rewriter.find_op(original.name)
        if op is None or not rewriter.count_users(op) or not _is_fusible(op, rewriter):
            continue
        users = rewriter.get_users(op)
        user_groups = list({group: None for user in users for group in groups_by_op.get(user.name, ())})
        is_needed_outside = len(users) < rewriter.count_users(op) or any(u.name not in groups_by_op for u in users)
        if _is_duplicable(op) or (
            not is_needed_outside and len(user_groups) == 1 and _may_join(op, user_groups[0], rewriter)
        ):
            groups_by_op[op.name] = user_groups
        else:
            groups_by_op[op.name], is_needed_outside = [], True
        if is_needed_outside:
            groups.append(_Group())
            groups_by_op[op.name] = [*groups_by_op[op.name], groups[-1]]
        for group in groups_by_op[op.name]:
            group.members.append(op)
            if op.kind == "broadcast" or op.name in group.repeated:
                group.repeated.update(op.operands)
    return groups


def _may_join(op: Op, group: _Group, rewriter: Rewriter) -> bool:
    if op.kind == "reduce":
        return False
    if has_trait(op, Trait.COSTLY) and op.name in group.repeated:
        rewriter.begin_rewrite("fuse", op)
        rewriter.decline_match("a broadcast reads it, so each element would be computed many times")
        return False
    return len(group.members) < MAX_INSTRUCTIONS


def _choose_fusion_stem(members: list[Op]) -> str:
    """Name a fusion after a costly or else the earliest arithmetic operation in `members`, and the last one."""
    arithmetic = [op for op in members if op.kind not in _SHAPE_KINDS] or members[:1]
    dominant = next((op for op in arithmetic[1:] if has_trait(op, Trait.COSTLY)), arithmetic[-1])
    return "-".join(dict.fromkeys([get_label(dominant), get_label(arithmetic[0]), "fusion"]))


def _fuse_group(group: _Group, moved: set[str], rewriter: Rewriter) -> None:
    """Replace `group` by a fusion. Its root and the instructions in `moved` keep their names; the rest are cloned."""
    root, namer, lineage = group.members[0], rewriter.context.namer, rewriter.context.lineage
    member_names = {op.name for op in group.members}
    members = [rewriter[op.name] for op in reversed(group.members)]
    operands = [
        rewriter[name] for name in dict.fromkeys(n for op in members for n in op.operands if n not in member_names)
    ]
    params = tuple(Op(namer.generate_name("param"), "parameter", x.type, layout=x.layout) for x in operands)
    names = {x.name: param.name for x, param in zip(operands, params)}
    body = []
    for op in members:
        if op.name in moved or op.name == root.name:
            body.append(op.substitute_inputs(names))
        else:
            body.append(namer.clone_op(op, names))
            lineage.copies[body[-1].name] = op.name
    name = namer.generate_name(_choose_fusion_stem(group.members))
    region = Region(params, tuple(body), (root.name,), (root.type,), f"fused-{name}")
    attrs = {"kind": "kInput" if root.kind == "reduce" else "kLoop"}
    with rewriter.record_rewrite("fuse", rewriter[root.name]):
        operand_names = tuple(x.name for x in operands)
        fusion = Op(name, "fusion", root.type, operand_names, attrs, (region,), (), root.location, root.layout)
        rewriter.replace_op(rewriter[root.name], rewriter.insert_op(fusion))


def _fuse_region(rewriter: Rewriter) -> None:
    groups = _find_groups(rewriter)
    group_counts = Counter(op.name for group in groups for op in group.members)
    moved = {name for name, count in group_counts.items() if count == 1}
    for group in groups:
        # A single instruction is already one kernel, and constants and reshapes need no computation.
        if sum(op.kind not in ("constant", "reshape") for op in group.members) > 1:
            _fuse_group(group, moved, rewriter)


PASS = Pass(
    "fusion",
    "Group elementwise, shape and reduce operations into fusions.",
    lambda context: rewrite_regions(context, _fuse_region, is_outside_kernels),
)
