"""Unstructured control flow.

A `Region` has one block. For a multi-block MLIR region, the entry block's instructions stay in the region, and a final
`cf.blocks` holds the entry's branch and every other block as regions. A block's results are its terminator's operands,
then the values that later blocks read. Those blocks take them as extra parameters, which `imports` lists.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL, evaluate_noop
from passlens.compiler.dialects.mlir.view_shapes import GENERAL
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import VOID, Op, Region, ScalarType, Type
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ir.types import pack_types, unpack_type
from passlens.compiler.ops import DEFINITIONS, Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.op_queries import is_pure

from .cfg_structurizer import compute_reverse_postorder, iter_edges, structurize_blocks
from .scf import CycleDetector, is_any_active, mask_threads, run_region_unpacked

dialect = Dialect()

UNREACHABLE = "llvm.unreachable"

BLOCKS = "cf.blocks"
BRANCHES = ("cf.br", "cf.cond_br", "cf.switch")
_STRUCTURED: WeakKeyDictionary[Region, tuple[Sequence[Region], Region | None]] = WeakKeyDictionary()
"""By entry block: the other blocks, and the equivalent structured region if there is one."""
_BRANCH_ATTRS = [
    Attr("successors", "ints", mlir=None),
    Attr("counts", "ints", mlir=None),
    Attr("cases", "ints", (), mlir=None),
    Attr("branch_weights", "raw", None),
]


def _infer_branch_type(op: Op, *operands: Type) -> Type:
    """The operands are the selector, if any, and then `counts[i]` arguments for each successor i."""
    edge_count = 2 if op.kind == "cf.cond_br" else 1 + len(op.attrs["cases"])
    require(
        len(op.attrs["successors"]) == len(op.attrs["counts"]) == edge_count, f"{op.kind} needs {edge_count} successors"
    )
    expected = (op.kind != "cf.br") + sum(op.attrs["counts"])
    require(len(operands) == expected, f"{op.kind} needs {expected} operands for its successors, not {len(operands)}")
    if op.kind == "cf.cond_br":
        require_same_type(operands[0], ScalarType(PRED), "condition and i1")
    return VOID


for _kind in BRANCHES:
    dialect.add_op(_kind, _infer_branch_type, evaluate_noop, attrs=_BRANCH_ATTRS, traits=EFFECTFUL)


def _count_terminator_operands(op: Op, block: Region) -> int:
    """Return how many results of `block` are operands of its branch or terminator."""
    return len(unpack_type(op.type)) if block.terminator else len(block.ops[-1].operands) if block.ops else 0


def get_source_blocks(op: Op) -> list[Region]:
    """Return the blocks of the `cf.blocks` `op` as in MLIR text, reading each other's values directly."""
    result = []
    for block, imports in zip(op.regions, op.attrs["imports"]):
        count = len(block.params) - len(imports)
        names = {p.name: op.regions[source].results[index] for p, (source, index) in zip(block.params[count:], imports)}
        source_block = replace(
            block, params=block.params[:count], results=block.results[: _count_terminator_operands(op, block)]
        )
        result.append(source_block.substitute_captures(names))
    return result


@dialect.define_op(
    BLOCKS, attrs=[Attr("imports", "raw", mlir=None)], regions=("blocks*",), traits=GENERAL | Trait.CONTROL_FLOW
)
def _infer_blocks_type(op: Op) -> Type:
    for index, block in enumerate(op.regions):
        last_kind = block.ops[-1].kind if block.ops else BLOCKS
        require(
            block.terminator or last_kind in (*BRANCHES, UNREACHABLE) or last_kind not in DEFINITIONS,
            f"block {index} does not end in a branch",
        )
        if block.terminator:
            require_same_type(pack_types(block.result_types), op.type, "results of all blocks")
        elif block.ops[-1].kind in BRANCHES:
            for successor, operand_slice in iter_edges(block.ops[-1]):
                params = op.regions[successor].params
                expected = [param.type for param in params[: len(params) - len(op.attrs["imports"][successor])]]
                require(successor, f"block {index} branches to the entry block")
                require_same_type(
                    pack_types(block.result_types[operand_slice]),
                    pack_types(expected),
                    f"operands and block {successor}'s arguments",
                )
    return op.type


def _compute_edge_conditions(ctx: EvalContext, branch: Op, values: Sequence[Value]) -> list[Array]:
    if branch.kind == "cf.cond_br":
        return [values[0], ~values[0]]
    matches = [values[0] == case for case in branch.attrs["cases"]]
    return [~ctx.xp.asarray(sum(matches), bool), *matches]


def _merge_values(ctx: EvalContext, mask: Array, new: Sequence[Value], old: Sequence[Value] | None) -> Sequence[Value]:
    """Return `new` for the threads in `mask`, and `old` for the others."""
    if old is None or not mask.ndim:
        return new
    if merge_values := getattr(ctx.evaluator.threads, "merge_values", None):
        return list(merge_values(mask, new, old))
    if any(a is not b and getattr(a, "shape", None) not in ((), mask.shape) for a, b in zip(new, old)):
        raise CannotExecute(f"{ctx.op.name} returns a different array in each thread")
    return [a if a is b else ctx.xp.where(mask, a, b) for a, b in zip(new, old)]


@_infer_blocks_type.define_eval
def _evaluate_blocks(ctx: EvalContext) -> Value:
    first = ctx.op.regions[0]
    if first not in _STRUCTURED or _STRUCTURED[first][0] != ctx.op.regions[1:]:
        _STRUCTURED[first] = ctx.op.regions[1:], structurize_blocks(ctx.op, get_source_blocks(ctx.op))
    region = _STRUCTURED[first][1]
    return ctx.evaluator.run_region(region, (), ctx) if region else _interpret_blocks(ctx)


def _interpret_blocks(ctx: EvalContext) -> Value:
    """Run the pending block that is first in reverse postorder, so that divergent threads reconverge."""
    op, imports, order = ctx.op, ctx.attrs["imports"], compute_reverse_postorder(ctx.op.regions)
    pending: dict[int, tuple[Array, Sequence[Value]]] = {0: (ctx.xp.asarray(True), ())}
    queue, block_values = [(0, 0)], dict[int, Sequence[Value]]()
    results: Sequence[Value] | None = None
    cycle_detector = CycleDetector(
        ctx, all(inner.kind in BRANCHES or is_pure(inner) for b in op.regions for inner in b.ops)
    )
    while queue:
        ctx.evaluator.count_iteration(ctx)
        index = heapq.heappop(queue)[1]
        (mask, args), block = pending.pop(index), op.regions[index]
        cycle_detector.check_state(index, itertools.chain(args, *block_values.values()))
        with mask_threads(ctx, mask):
            values = run_region_unpacked(
                ctx, index, *args, *[block_values[source][slot] for source, slot in imports[index]]
            )
        if block.terminator:
            results = _merge_values(ctx, mask, values, results)
            continue
        branch = block.ops[-1]
        block_values[index] = _merge_values(ctx, mask, values, block_values.get(index))
        for (successor, operand_slice), condition in zip(
            iter_edges(branch), _compute_edge_conditions(ctx, branch, values)
        ):
            if is_any_active(ctx, edge_mask := mask & condition):
                pending_mask, pending_args = pending.get(successor, (edge_mask, None))
                if pending_args is None:
                    heapq.heappush(queue, (order[successor], successor))
                pending[successor] = (
                    edge_mask | pending_mask,
                    _merge_values(ctx, edge_mask, values[operand_slice], pending_args),
                )
    return pack_values(results or ())


@dialect.define_op("cf.assert", attrs=[Attr("msg", "string")], syntax="{operands}, {msg} :none", traits=EFFECTFUL)
def _infer_assert_type(op: Op, condition: Type) -> Type:
    require_same_type(condition, ScalarType(PRED), "condition and i1")
    return VOID


@_infer_assert_type.define_eval
def _evaluate_assert(ctx: EvalContext, condition: Array) -> Value:
    if is_any_active(ctx, ~condition):
        raise ProgramFault(f"the assertion {ctx.op.name} failed: {ctx.attrs['msg']}")
    return ()
