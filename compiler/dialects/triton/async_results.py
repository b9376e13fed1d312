"""Detects a read of an asynchronous dot's result before its wait.

The dot is computed at once. Legalization marks its result as pending, and checks each value that may be such a result
where it is read. Loops, waits and the accumulator of the next dot only forward the array, which keeps its identity.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from passlens.compiler.dialects.mlir.loops.cf import BLOCKS, BRANCHES
from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir import VOID, Op, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value

from .instances import define_ops, get_instances

dialect = Dialect()

_DOT, _MARK, _CHECK = "ttng.warp_group_dot", "passlens.mark_dot_result", "passlens.check_dot_result"
_FORWARDING_KINDS = (
    *("parameter", "get-tuple-element", "ttng.warp_group_dot_wait"),
    *("scf.for", "scf.if", "scf.while", BLOCKS, *BRANCHES),
)
_ACCUMULATOR_INDEX = 2


@define_ops(dialect, _MARK, traits=EFFECTFUL)
def _evaluate_mark(ctx: EvalContext, result: Array) -> Value:
    instances = get_instances(ctx)
    queue, results = instances.shared.queues["dot"], instances.dot_results
    instances.dot_results = {key: x for key, x in results.items() if ctx.to_python((x[1] > queue.completed).any())}
    instances.dot_results[id(result)] = result, queue.issued.copy()
    return ()


@define_ops(dialect, _CHECK, attrs=[Attr("reader", "string")], traits=EFFECTFUL)
def _evaluate_check(ctx: EvalContext, value: Array) -> Value:
    instances = get_instances(ctx)
    is_pending = instances.get_dot_numbers(value) > instances.shared.queues["dot"].completed
    if ctx.to_python(instances.apply_mask(is_pending).any()):
        raise ProgramFault(f"a '{ctx.attrs['reader']}' reads {ctx.op.operands[0]} before its dot is waited for")
    return ()


def is_async_dot(op: Op) -> bool:
    """Return whether `op` is a dot whose result needs a wait."""
    return op.kind == _DOT and bool(op.attrs["isAsync"])


class ResultGuard:
    """Inserts the marks and checks into the regions of one kernel."""

    def __init__(self, result_types: Collection[Type]) -> None:
        """`result_types` are the legalized types of the kernel's asynchronous dots."""
        self._result_types, self._candidates = result_types, set[str]()

    def add_candidate(self, op: Op) -> None:
        """Take note of the legalized `op`, if its value may be a pending result."""
        if op.type in self._result_types and (op.kind in _FORWARDING_KINDS or is_async_dot(op)):
            self._candidates.add(op.name)

    def insert_checks(self, ops: Sequence[Op], live_names: Collection[str]) -> Iterator[Op]:
        """Yield those of `ops` that are in `live_names`, with their checks and marks."""
        for op in ops:
            if op.name not in live_names:
                continue
            guard = Op(f"{op.name}#mark", _MARK, VOID, (op.name,), location=op.location)
            for index, name in enumerate(() if op.kind in _FORWARDING_KINDS else op.operands):
                if name in self._candidates and (op.kind, index) != (_DOT, _ACCUMULATOR_INDEX):
                    attrs = {"reader": op.kind}
                    yield replace(guard, name=f"{op.name}#read{index}", kind=_CHECK, operands=(name,), attrs=attrs)
            yield from (op, guard) if is_async_dot(op) else (op,)
