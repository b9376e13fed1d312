"""Kernels that have been outlined into a `gpu.module`."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.dialects.mlir.symbol_table import ForeignFunction
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE, require_indices
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import VOID, Function, Module, Op, Region, ScalarType, Type
from passlens.compiler.ir.types import pack_types, types_match
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require

from .ops import AXES, LAUNCH_SIZE_COUNT, get_threads, infer_launch_type

dialect = Dialect()

_BODIES: WeakKeyDictionary[Function, Region] = WeakKeyDictionary()
_IDS = tuple(Op(f"kernel/{number}", "parameter", INDEX_TYPE) for number in range(12))


@dialect.define_op(
    "gpu.launch_func", attrs=[Attr("callees", "symbols", mlir=None)], traits=EFFECTFUL | Trait.LAUNCH, label="kernel"
)
def _infer_launch_func_type(op: Op, *operands: Type) -> Type:
    for size in operands[:LAUNCH_SIZE_COUNT]:
        require(isinstance(size, ScalarType) and size.dtype.is_integer, f"launch sizes must be integers, not {size}")
    require(
        len(operands) >= LAUNCH_SIZE_COUNT, f"a launch needs 3 grid and 3 block sizes, but has {len(operands)} operands"
    )
    return VOID


def inline_kernel(op: Op, operands: Sequence[Type], module: Module) -> Op:
    """Return the `gpu.launch` equivalent to the `gpu.launch_func` `op`, given its `operands` types and `module`."""
    kernel = module.functions[op.attrs["callees"][0]]
    if not isinstance(kernel, ForeignFunction) or kernel.op_name != "gpu.func":
        raise CannotExecute(f"Passlens does not know the operation '{getattr(kernel, 'op_name', 'func.func')}'")
    params, count = kernel.body.params, len(kernel.body.params) - kernel.shared - kernel.private
    if not types_match(pack_types(operands[LAUNCH_SIZE_COUNT:]), pack_types([param.type for param in params[:count]])):
        raise CannotExecute(f"the operands of {op.name} do not match the parameters of @{kernel.name}")
    if kernel not in _BODIES:
        _BODIES[kernel] = replace(kernel.body, params=(*_IDS, *params[count:], *params[:count]))
    attrs = {"shared": kernel.shared, "private": kernel.private}
    return Op(op.name, "gpu.launch", VOID, op.operands, attrs, (_BODIES[kernel],))


@_infer_launch_func_type.define_eval
def _evaluate_launch_func(ctx: EvalContext, *operands: Value) -> Value:
    op = inline_kernel(ctx.op, [ctx.producers[name].type for name in ctx.op.operands], ctx.evaluator.module)
    assert infer_launch_type.evaluate is not None
    return infer_launch_type.evaluate(replace(ctx, op=op, attrs=op.attrs), *operands)


@dialect.define_op(
    "gpu.global_id",
    attrs=[Attr("dimension", "enum", enum="dim", choices=AXES), Attr("upper_bound", "int", None)],
    syntax="{dimension}<< upper_bound {upper_bound}>> :none",
    traits=EFFECTFUL,
)
def _infer_global_id_type(op: Op, *operands: Type) -> Type:
    require_indices(operands, 0)
    return INDEX_TYPE


@_infer_global_id_type.define_eval
def _evaluate_global_id(ctx: EvalContext) -> Array:
    threads, axis = get_threads(ctx), AXES.index(ctx.attrs["dimension"])
    return threads.block_id[axis] * threads.block[axis] + threads.thread_id[axis]
