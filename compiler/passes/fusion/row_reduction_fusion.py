"""Merges row reductions with the fusions that read them row by row, so that softmax or layer norm is one kernel."""

import heapq
from collections import defaultdict

from passlens.compiler.ir import Op
from passlens.compiler.ops import Trait, get_label, has_trait
from passlens.compiler.passes.kernels.fusion_view import FusionView, create_parameters, insert_fusion
from passlens.compiler.passes.kernels.index_expressions import Index, Variable, create_index, sum_weighted
from passlens.compiler.passes.kernels.indexing_maps import Reduction, find_reductions, map_operand_index
from passlens.compiler.passes.rewriting.pattern_driver import Pass, is_outside_kernels, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import Rewriter

MAX_MEMBERS = 32
MAX_ROW_LENGTH = 1 << 15
_MIN_ROWS = 256
"""With fewer rows, one block for each long row would leave most of a GPU idle."""
_TRAVERSED_KINDS = ("fusion", "reduce", "reshape", "broadcast")
Reads = defaultdict[str, set[Index | None]]


class _Merger:
    def __init__(self, rewriter: Rewriter) -> None:
        self._edit = rewriter
        self._order = {op.name: position for position, op in enumerate(rewriter.region.ops)}
        self._views: dict[Op, FusionView | None] = {}

    def _get_view(self, op: Op) -> FusionView | None:
        if op not in self._views:
            is_traversed = op.name in self._order and (op.kind in _TRAVERSED_KINDS or has_trait(op, Trait.ELEMENTWISE))
            self._views[op] = FusionView.from_op(op, self._edit) if is_traversed else None
        return self._views[op]

    def _find_row_reduction(self, root: Op) -> Reduction | None:
        """Return the nearest row reduction upstream of `root`, if its shape is compatible with the root's."""
        queue = [root]
        for op in queue:
            view = self._get_view(op) if len(queue) < MAX_MEMBERS else None
            for reduction in find_reductions([view.root], view.scope) if view else ():
                if reduction.kind and reduction.inner_size == 1 < reduction.length and op is not root:
                    rows = reduction.output_count
                    return reduction if root.tensor.size in (rows, rows * reduction.length) else None
            queue += [x for x in view.operands if x not in queue] if view else []
        return None

    def _collect_members(self, root: Op, rows: int, length: int) -> list[Op]:
        """Return `root`, then each producer that only members read, and only within their current row."""
        row, column = create_index(Variable("row", rows)), create_index(Variable("column", length))
        index_by_size = {rows: row, rows * length: sum_weighted([(row, length), (column, 1)])}
        reads: Reads = defaultdict(set, {root.name: {index_by_size[root.tensor.size]}})
        members: list[Op] = []
        pending = [(0, root.name)]
        while pending and len(members) < MAX_MEMBERS:
            op = self._edit[heapq.heappop(pending)[1]]
            view, users = self._get_view(op), self._edit.get_users(op)
            if view is None or op.tensor.size not in index_by_size or reads[op.name] != {index_by_size[op.tensor.size]}:
                continue
            view_reductions = find_reductions([*view.scope.values()], view.scope)
            if any(
                not r.kind or (r.inner_size, r.output_count, r.length) != (1, rows, length) for r in view_reductions
            ):
                continue
            if members and (len(users) < self._edit.count_users(op) or any(user not in members for user in users)):
                if view_reductions:
                    self._edit.decline_match(f"{op.name} is also needed elsewhere")
                continue
            members.append(op)
            view_reads = _propagate_reads(view, index_by_size[op.tensor.size], column)
            for operand, param in zip(view.operands, view.params):
                if operand.name not in reads and operand.name in self._order:
                    heapq.heappush(pending, (-self._order[operand.name], operand.name))
                reads[operand.name] |= view_reads[param.name]
        return members

    def merge_rows(self, root: Op) -> None:
        nearest = self._find_row_reduction(root)
        if nearest is None:
            return
        rewriter = self._edit
        if nearest.length > MAX_ROW_LENGTH and nearest.output_count < _MIN_ROWS:
            rewriter.decline_match(f"{nearest.output_count} rows of {nearest.length} elements are better split")
            return
        members = self._collect_members(root, nearest.output_count, nearest.length)[::-1]
        views = [view for view in map(self._get_view, members) if view]
        kinds = [get_label(op.regions[0].ops[0]) for view in views for op in view.scope.values() if op.kind == "reduce"]
        if not any(view.root.kind == "reduce" for view in views[:-1]):
            return
        operands = list(dict.fromkeys(x for view in views for x in view.operands if x not in members))
        params = create_parameters(rewriter, operands)
        names = {x.name: param.name for x, param in zip(operands, params)}
        ops: list[Op] = []
        for member, view in zip(members, views):
            names[member.name] = view.clone_ops(rewriter, [names[x.name] for x in view.operands], ops)
        if ops[-1].name == names[root.name]:
            stem = "-".join(["row", *dict.fromkeys(kinds), "fusion"])
            rewriter.replace_op(root, insert_fusion(rewriter, stem, operands, params, ops))


def _propagate_reads(view: FusionView, index: Index, column: Index) -> Reads:
    """Return the indices at which each instruction of `view` is read for the root's `index`. None means any index."""
    reads: Reads = defaultdict(set, {view.root.name: {index}})
    for op in reversed(view.scope.values()):
        for read_index in reads[op.name] if len(reads[op.name]) == 1 else {None}:
            if read_index is not None and op.kind == "reduce":
                reads[op.operands[0]].add(Reduction(op, view.scope).map_input_index(read_index, column))
                continue
            for name in op.operands:
                reads[name].add(
                    None if read_index is None else map_operand_index(op, view.scope[name].shape, read_index)
                )
    return reads


def _fuse_region(rewriter: Rewriter) -> None:
    merger = _Merger(rewriter)
    for original in reversed(rewriter.region.ops):
        op = rewriter.find_op(original.name)
        if op and op.kind not in ("reshape", "broadcast"):
            with rewriter.record_rewrite("fuse-rows", op):
                merger.merge_rows(op)


PASS = Pass(
    "fuse-rows",
    "Merge row reductions with the fusions that read them row by row.",
    lambda context: rewrite_regions(context, _fuse_region, is_outside_kernels),
)
