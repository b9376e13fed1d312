"""Structured control flow. In a kernel, divergent threads execute under a mask."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from passlens.compiler.dialects.hlo.control_flow import BRANCH
from passlens.compiler.dialects.mlir.view_shapes import GENERAL, INDEX_TYPE, require_indices
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import VOID, MemRefType, Op, Region, ScalarType, TensorType, Type
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ir.types import get_shape, pack_types, unpack_type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Loop, Trait, Value
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.constraints import (
    require,
    require_lengths,
    require_param_types,
    require_result_type,
    require_same_type,
)
from passlens.compiler.ops.op_queries import is_pure

from .loop_vectorizer import LoopRange, is_independent, iter_induction_values, run_parallel_loop

dialect = Dialect()

_BOOLEAN = ScalarType(PRED)
_CYCLE_CHECK_INTERVAL = 64


def run_region_unpacked(ctx: EvalContext, region: int, *args: Value) -> Sequence[Value]:
    """Run the instruction's region with index `region` on `args`, and return its results as a sequence."""
    value = ctx.run_region(region, *args)
    return (value,) if len(ctx.op.regions[region].results) == 1 else value


def is_any_active(ctx: EvalContext, condition: Array) -> bool:
    """Return whether `condition` is true in any active thread or lane."""
    return bool(ctx.to_python(ctx.evaluator.threads.apply_mask(condition).any() if condition.ndim else condition))


@contextmanager
def mask_threads(ctx: EvalContext, condition: Array) -> Iterator[None]:
    """Deactivate, within the context, the threads or lanes in which `condition` is false."""
    threads = ctx.evaluator.threads
    if not condition.ndim:
        yield
        return
    outer, threads.mask = threads.mask, threads.apply_mask(condition)
    try:
        yield
    finally:
        threads.mask = outer


def _merge_values(ctx: EvalContext, condition: Array, new: Sequence[Value], old: Sequence[Value]) -> Sequence[Value]:
    if not condition.ndim:
        return new
    if merge_values := getattr(ctx.evaluator.threads, "merge_values", None):
        return list(merge_values(condition, new, old))
    if any(get_shape(type) or isinstance(type, MemRefType) for type in unpack_type(ctx.op.type)):
        raise CannotExecute(f"{ctx.op.name} returns a different array in each thread")
    return [ctx.xp.where(condition, a, b) for a, b in zip(new, old)]


def require_branch_types(op: Op) -> None:
    """Raise InvalidIR unless each region of `op` has no parameters and returns the type of `op`."""
    for index, region in enumerate(op.regions):
        role = f"{('then', 'else')[index]} region" if op.kind.endswith(".if") else f"region {index}"
        require_param_types(region, (), role)
        require_result_type(region, op.type, role)


@dialect.define_op("scf.if", regions=("then", "else"), traits=GENERAL | Trait.CONTROL_FLOW, branch=BRANCH)
def _infer_if_type(op: Op, condition: Type) -> Type:
    require_same_type(condition, _BOOLEAN, "condition and i1")
    require_branch_types(op)
    return op.type


@_infer_if_type.define_eval
def evaluate_if(ctx: EvalContext, condition: Array) -> Value:
    """Run the then region where `condition` is true and the else region elsewhere, and merge their results."""
    return _run_selected_regions(ctx, (condition, ~condition))


def _run_selected_regions(ctx: EvalContext, conditions: Sequence[Array]) -> Value:
    results: Sequence[Value] | None = None
    for region, taken in enumerate(conditions):
        if is_any_active(ctx, taken):
            with mask_threads(ctx, taken):
                values = run_region_unpacked(ctx, region)
            results = values if results is None else _merge_values(ctx, taken, values, results)
    return pack_values(results or ())


@dialect.define_op(
    "scf.for", regions=("body",), traits=GENERAL | Trait.CONTROL_FLOW, loop=Loop(has_bound_operands=True)
)
def _infer_for_type(op: Op, lower: ScalarType, upper: Type, step: Type, *state: Type) -> Type:
    require(isinstance(lower, ScalarType) and lower.dtype.is_integer, f"loop bounds must be integers, not {lower}")
    require(lower == upper == step, f"the bounds and the step must have one type, but have {lower}, {upper} and {step}")
    require_param_types(op.regions[0], (lower, *state), "loop body")
    require_result_type(op.regions[0], pack_types(state), "loop body")
    return pack_types(state)


@_infer_for_type.define_eval
def evaluate_for(ctx: EvalContext, counter: Array, upper: Array, step: Array, *initial: Value) -> Value:
    """Run the body from `counter` to `upper` by `step`, carrying `initial`, and return the final state."""
    if is_any_active(ctx, (step <= 0) & (counter < upper)):
        raise ProgramFault(f"the step of {ctx.op.name} is not positive")
    if not initial and not step.ndim and ctx.to_python(step) > 0 and is_independent(ctx, ctx.op.regions[0]):
        run_parallel_loop(ctx, ctx.op.regions[0], [LoopRange(counter, upper, step)])
        return ()
    state: Sequence[Value] = initial
    active = counter < upper
    while is_any_active(ctx, active):
        ctx.evaluator.count_iteration(ctx)
        with mask_threads(ctx, active):
            state = _merge_values(ctx, active, run_region_unpacked(ctx, 0, counter, *state), state)
        next_counter = counter + step
        counter, active = next_counter, active & (next_counter < upper) & (next_counter > counter)
    return pack_values(state)


@dialect.define_op(
    "scf.while",
    regions=("before", "after"),
    traits=GENERAL | Trait.CONTROL_FLOW,
    loop=Loop(body=1, condition=0, forwards_results=True),
)
def _infer_while_type(op: Op, *state: Type) -> Type:
    before, after = op.regions
    require_param_types(before, state, "condition region")
    require(
        before.result_types[:1] == (_BOOLEAN,), f"the condition region must end in scf.condition, not {before.type}"
    )
    require_param_types(after, before.result_types[1:], "loop body")
    require_result_type(after, pack_types(state), "loop body")
    return pack_types(before.result_types[1:])


class CycleDetector:
    """Detects an infinite loop by Brent's algorithm, which saves the state at each power-of-two iteration."""

    def __init__(self, ctx: EvalContext, is_pure: bool) -> None:
        self._ctx, self._count = ctx, 0
        self._is_enabled = is_pure and not ctx.evaluator.threads
        self._saved_state: object = None

    def check_state(self, block_index: int, values: Iterable[Value]) -> None:
        """Raise ProgramFault if `block_index` and `values`, which must determine all later execution, recur."""
        self._count += 1
        if self._is_enabled and self._count % _CYCLE_CHECK_INTERVAL == 0:
            state = block_index, [x.tobytes() if hasattr(x, "tobytes") else id(x) for x in values]
            if state == self._saved_state:
                raise ProgramFault(f"{self._ctx.op.name} never ends: it repeats an earlier state")
            if self._count.bit_count() == 1:
                self._saved_state = state


@_infer_while_type.define_eval
def _evaluate_while(ctx: EvalContext, *state: Value) -> Value:
    results: Sequence[Value]
    active, *results = run_region_unpacked(ctx, 0, *state)
    cycle_detector = CycleDetector(ctx, is_pure(ctx.op))
    while is_any_active(ctx, active):
        ctx.evaluator.count_iteration(ctx)
        cycle_detector.check_state(0, results)
        with mask_threads(ctx, active):
            condition, *values = run_region_unpacked(ctx, 0, *run_region_unpacked(ctx, 1, *results))
        results, active = _merge_values(ctx, active, values, results), active & condition
    return pack_values(results)


BOUNDS = ("lower", "upper", "steps")


@dialect.define_op(
    "scf.forall",
    attrs=[*(Attr(name, "raw", mlir=None) for name in BOUNDS), Attr("mapping", "raw", None)],
    regions=("body",),
    traits=GENERAL | Trait.CONTROL_FLOW,
)
def _infer_forall_type(op: Op, *operands: Type) -> Type:
    count, rank = sum(op.attrs[name].count(None) for name in BOUNDS), len(op.attrs["upper"])
    require_lengths(rank, lower=op.attrs["lower"], steps=op.attrs["steps"])
    require_indices(operands[:count], count)
    for x in operands[count:]:
        require(isinstance(x, TensorType), f"shared_outs must be tensors, not {x}")
    require_param_types(op.regions[0], (*[INDEX_TYPE] * rank, *operands[count:]), "loop body")
    shared = {param.name for param in op.regions[0].params[rank:]}
    for terminator in op.regions[0].ops[-1:]:
        regions = terminator.regions if terminator.kind == "scf.forall.in_parallel" else ()
        targets = {name for region in regions for insert in region.ops for name in insert.operands[1:2]}
        require(targets <= shared, f"the insert destinations {sorted(targets - shared)} are not shared_outs")
    return pack_types(operands[count:])


@_infer_forall_type.define_eval
def _evaluate_forall(ctx: EvalContext, *operands: Value) -> Value:
    remaining = iter(operands)
    bounds = [[next(remaining) if n is None else ctx.xp.asarray(n, "i8") for n in ctx.attrs[name]] for name in BOUNDS]
    shared = [ctx.xp.array(x) for x in remaining]
    run_parallel_loop(ctx, ctx.op.regions[0], list(map(LoopRange, *bounds)), *shared)
    return pack_values(shared)


@dialect.define_op("scf.forall.in_parallel", regions=("inserts",), traits=GENERAL | Trait.EFFECTS | Trait.CONTROL_FLOW)
def _infer_in_parallel_type(op: Op) -> Type:
    return VOID


_infer_in_parallel_type.define_eval(lambda ctx: ctx.run_region(0))


def _get_reductions(op: Op) -> list[tuple[str, Region]]:
    """Return (value name, combiner) for each operand of the `scf.reduce` in the body of `op`."""
    terminators = [inner for inner in op.regions[0].ops if inner.kind == "scf.reduce"]
    return [pair for terminator in terminators for pair in zip(terminator.operands, terminator.regions)]


@dialect.define_op(
    "scf.parallel", attrs=[Attr("mapping", "raw", None)], regions=("body",), traits=GENERAL | Trait.CONTROL_FLOW
)
def _infer_parallel_type(op: Op, *operands: Type) -> Type:
    count = 3 * len(op.regions[0].params)
    require_indices(operands[:count], count)
    require_param_types(op.regions[0], [INDEX_TYPE] * (count // 3), "loop body")
    require_same_type(
        pack_types([combiner.type for _, combiner in _get_reductions(op)]), pack_types(operands[count:]), "reductions"
    )
    return pack_types(operands[count:])


@_infer_parallel_type.define_eval
def _evaluate_parallel(ctx: EvalContext, *operands: Value) -> Value:
    body, reductions = ctx.op.regions[0], _get_reductions(ctx.op)
    rank = len(body.params)
    ranges, totals = [LoopRange(*operands[axis : 3 * rank : rank]) for axis in range(rank)], operands[3 * rank :]
    if not reductions:
        run_parallel_loop(ctx, body, ranges)
        return ()
    if any(name in body.by_name for _, combiner in reductions for name in combiner.captures):
        raise CannotExecute(f"a combiner of {ctx.op.name} reads values of the loop's body")
    term_region = replace(body, results=tuple(name for name, _ in reductions))
    for index in iter_induction_values(ctx, ranges):
        value = ctx.evaluator.run_region(term_region, index, ctx)
        pairs = zip(totals, (value,) if len(totals) == 1 else value)
        totals = tuple(ctx.evaluator.run_region(combiner, pair, ctx) for (_, combiner), pair in zip(reductions, pairs))
    return pack_values(totals)


@dialect.define_op("scf.reduce", regions=("combiners*",), traits=GENERAL | Trait.EFFECTS | Trait.CONTROL_FLOW)
def _infer_reduce_type(op: Op, *values: Type) -> Type:
    require_lengths(len(values), combiners=op.regions)
    for value, combiner in zip(values, op.regions):
        require_param_types(combiner, (value, value), "combiner")
        require_result_type(combiner, value, "combiner")
    return VOID


_infer_reduce_type.define_eval(lambda ctx, *values: ())  # scf.parallel applies the combiners


def _infer_scope_type(op: Op) -> Type:
    require_branch_types(op)
    return op.type


SCOPES = ("scf.execute_region", "memref.alloca_scope")
for _kind in SCOPES:
    _register = dialect.define_op(
        _kind, attrs=[Attr("no_inline", "flag", False)], regions=("body",), traits=GENERAL | Trait.CONTROL_FLOW
    )
    _register(_infer_scope_type).define_eval(lambda ctx: ctx.run_region(0))


@dialect.define_op(
    "scf.index_switch", attrs=[Attr("cases", "ints", ())], regions=("cases*",), traits=GENERAL | Trait.CONTROL_FLOW
)
def _infer_index_switch_type(op: Op, index: Type) -> Type:
    require_indices([index], 1)
    require_lengths(len(op.attrs["cases"]) + 1, regions=op.regions)
    return _infer_scope_type(op)


@_infer_index_switch_type.define_eval
def _evaluate_index_switch(ctx: EvalContext, index: Array) -> Value:
    """The default region is last in the custom form, and first in the generic form."""
    matches = [index == case for case in ctx.attrs["cases"]]
    default = [~ctx.xp.asarray(sum(matches), bool)]
    return _run_selected_regions(
        ctx, default + matches if ctx.attrs["template"][0].startswith('"') else matches + default
    )
