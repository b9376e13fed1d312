"""The `gpu` dialect: kernel launches, thread ids, barriers, shuffles and reductions."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from passlens.compiler.dialects.mlir.memory.memref import (
    EFFECTFUL,
    evaluate_noop,
    infer_buffer_use_type,
    require_buffer,
)
from passlens.compiler.dialects.mlir.simt_state import Threads
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE, require_indices
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import VOID, Literal, Op, Results, ScalarType, Type
from passlens.compiler.ir.dtypes import PRED, S32
from passlens.compiler.ops import DEFINITIONS, Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_param_types, require_result_type, require_same_type
from passlens.compiler.ops.numerics import round_to_type

dialect = Dialect()

MAX_BLOCK_THREADS = 1024
MAX_THREADS = 1 << 31
_THREADS_PER_BATCH = 1 << 18
AXES = ("x", "y", "z")
WORKGROUP = "#gpu.address_space<workgroup>"
LAUNCH_SIZE_COUNT = 6
"""The first operands of a launch are the three grid sizes and the three block sizes."""


class KernelParams(NamedTuple):
    """The parameters of a kernel's region, which captures nothing so that identical kernels can share it.

    Outer values that the kernel reads in MLIR text become extra operands of the launch, bound to `arguments`.
    """

    block_id: Sequence[Op]
    thread_id: Sequence[Op]
    grid_size: Sequence[Op]
    block_size: Sequence[Op]
    shared: Sequence[Op]
    private: Sequence[Op]
    arguments: Sequence[Op]

    @classmethod
    def from_launch(cls, launch: Op) -> "KernelParams":
        """Return the region parameters of the `gpu.launch` instruction `launch`, grouped by role."""
        params, shared = launch.regions[0].params, 12 + launch.attrs["shared"]
        private = shared + launch.attrs["private"]
        ids = (params[start : start + 3] for start in range(0, 12, 3))
        return cls(*ids, params[12:shared], params[shared:private], params[private:])  # type: ignore[call-arg]


@dialect.define_op(
    "gpu.launch",
    attrs=[Attr("shared", "int", 0, mlir=None), Attr("private", "int", 0, mlir=None)],
    regions=("kernel",),
    traits=EFFECTFUL | Trait.LAUNCH,
    label="kernel",
)
def infer_launch_type(op: Op, *operands: Type) -> Type:
    """Verify the sizes and kernel arguments in `operands` against the region of `op`, and return VOID."""
    require_indices(operands[:LAUNCH_SIZE_COUNT], LAUNCH_SIZE_COUNT)
    params = KernelParams.from_launch(op)
    memory = [param.type for param in (*params.shared, *params.private)]
    require_param_types(op.regions[0], [*[INDEX_TYPE] * 12, *memory, *operands[LAUNCH_SIZE_COUNT:]], "kernel")
    for param in (*params.shared, *params.private):
        require_buffer(param.type)
        require(min(param.shape, default=0) >= 0, f"shared or private memory {param.type} needs a static shape")
    return VOID


def get_constant_sizes(sizes: Sequence[Op]) -> tuple[int, ...]:
    """Return the values of the instructions `sizes` if all are constants, or else ()."""
    values = [op.attrs["value"] if op.kind == "arith.constant" else None for op in sizes]
    return tuple(int(v.array) for v in values if v) if all(isinstance(v, Literal) for v in values) else ()


@infer_launch_type.define_eval
def _evaluate_launch(ctx: EvalContext, *operands: Value) -> Value:
    evaluator, name, params = ctx.evaluator, ctx.op.name, KernelParams.from_launch(ctx.op)
    sizes = [ctx.to_python(size) for size in operands[:LAUNCH_SIZE_COUNT]]
    grid, block = sizes[:3], sizes[3:]
    if evaluator.threads:
        raise CannotExecute(f"{name} is launched from inside a kernel")
    if min(sizes) < 0 or not 0 < math.prod(block) <= MAX_BLOCK_THREADS:
        raise ProgramFault(f"{name} has {grid} blocks of {block} threads; a block holds 1 to {MAX_BLOCK_THREADS}")
    if math.prod(sizes) > MAX_THREADS:
        raise CannotExecute(f"{name} has {math.prod(sizes):,} threads, which is too many to simulate")
    blocks, batch_size = range(math.prod(grid)), _THREADS_PER_BATCH // math.prod(block)
    try:
        for first in blocks[::batch_size]:
            evaluator.threads = threads = Threads(ctx.xp, name, grid, block, blocks[first : first + batch_size])
            shared = [
                threads.allocate_shared(param.shape, ctx.get_compute_dtype(param.dtype)) for param in params.shared
            ]
            private = [
                threads.allocate_private(param.shape, ctx.get_compute_dtype(param.dtype)) for param in params.private
            ]
            ids = (*threads.block_id, *threads.thread_id, *operands[:LAUNCH_SIZE_COUNT])
            ctx.run_region(0, *ids, *shared, *private, *operands[LAUNCH_SIZE_COUNT:])
    finally:
        evaluator.threads = None
    return ()


def get_threads(ctx: EvalContext) -> Threads:
    """Return the threads that execute `ctx`, or raise CannotExecute outside a kernel."""
    if not isinstance(ctx.evaluator.threads, Threads):
        raise CannotExecute(f"{ctx.op.name} is outside a kernel")
    return ctx.evaluator.threads


def _infer_index_type(op: Op) -> Type:
    return INDEX_TYPE


def _create_coordinate_rule(field: str) -> Callable[[EvalContext], Array]:
    return lambda ctx: ctx.xp.asarray(getattr(get_threads(ctx), field)[AXES.index(ctx.attrs["dimension"])], "i8")


_BOUND = Attr("upper_bound", "int", None)
for _name, _field in (("thread_id",) * 2, ("block_id",) * 2, ("block_dim", "block"), ("grid_dim", "grid")):
    _attrs = [Attr("dimension", "enum", enum="dim", choices=AXES), _BOUND]
    _syntax = "{dimension}<< upper_bound {upper_bound}>> :none"
    dialect.define_op(f"gpu.{_name}", attrs=_attrs, syntax=_syntax, traits=EFFECTFUL)(_infer_index_type).define_eval(
        _create_coordinate_rule(_field)
    )
dialect.define_op("gpu.lane_id", attrs=[_BOUND], syntax="<< upper_bound {upper_bound}>> :none", traits=EFFECTFUL)(
    _infer_index_type
).define_eval(lambda ctx: get_threads(ctx).lane)

for _name in ("gpu.host_register", "gpu.host_unregister"):
    dialect.add_op(
        _name, infer_buffer_use_type, evaluate_noop, syntax="{operands} :operands", traits=EFFECTFUL, writes=()
    )


@dialect.define_op("gpu.barrier", syntax=" :none", traits=EFFECTFUL)
def _infer_barrier_type(op: Op) -> Type:
    return VOID


@_infer_barrier_type.define_eval
def _evaluate_barrier(ctx: EvalContext) -> Value:
    get_threads(ctx).require_whole_blocks(ctx)
    return ()


_SOURCE_LANE: dict[str, Callable[[Array, Array], Array]] = {
    "xor": operator.xor,
    "down": operator.add,
    "up": operator.sub,
    "idx": lambda lane, offset: offset,
}


@dialect.define_op(
    "gpu.shuffle", attrs=[Attr("mode", "enum", enum="shuffle_mode", choices=(*_SOURCE_LANE,))], traits=EFFECTFUL
)
def _infer_shuffle_type(op: Op, value: Type, offset: Type, width: Type) -> Type:
    require(isinstance(value, ScalarType), f"cannot shuffle {value}")
    require(offset == width == ScalarType(S32), f"the offset and the width must be i32, not {offset} and {width}")
    return Results((value, ScalarType(PRED)))


@_infer_shuffle_type.define_eval
def _evaluate_shuffle(ctx: EvalContext, value: Array, offset: Array, width: Array) -> Value:
    threads = get_threads(ctx)
    return threads.shuffle_lanes(value, _SOURCE_LANE[ctx.attrs["mode"]](threads.lane, offset), width)


_ON_FLOATS = {"add": "addf", "mul": "mulf", "max": "maximumf", "min": "minimumf", "maxf": "maxnumf", "minf": "minnumf"}
_ON_FLOATS |= {name: name for name in ("maximumf", "minimumf", "maxnumf", "minnumf")}
_ON_INTEGERS = {"add": "addi", "mul": "muli", "max": "maxsi", "min": "minsi", "and": "andi", "or": "ori", "xor": "xori"}
_ON_INTEGERS |= {name: name for name in ("maxsi", "minsi", "maxui", "minui")}


def get_reduction_name(kind: str) -> str:
    """Return the current `gpu.all_reduce` name of the `arith` operation `kind`."""
    name = kind.removeprefix("arith.")
    return name[:-1] if name[:-1] in ("add", "mul", "and", "or", "xor") else name


def get_named_combiner(op: Op) -> str | None:
    """Return the `arith` operation that the all-reduce `op` names, by its legacy or current name, or None."""
    name = (_ON_FLOATS if op.dtype.kind == "float" else _ON_INTEGERS).get(op.attrs["op"])
    return name and f"arith.{name}"


@dialect.define_op(
    "gpu.all_reduce",
    attrs=[Attr("op", "enum", None, enum="all_reduce_op"), Attr("uniform", "bool", False)],
    regions=("combiner",),
    traits=EFFECTFUL,
)
def _infer_all_reduce_type(op: Op, x: Type) -> Type:
    require(isinstance(x, ScalarType), f"cannot reduce {x}")
    require_same_type(x, op.type, "operand and the result")
    if op.attrs["op"]:
        require(not op.regions[0].results, f"an all-reduce of kind '{op.attrs['op']}' cannot also have a region")
        require(get_named_combiner(op), f"'{op.attrs['op']}' is not a reduction of {x}")
    else:
        require_param_types(op.regions[0], (x, x), "combiner")
        require_result_type(op.regions[0], x, "combiner")
    return x


@_infer_all_reduce_type.define_eval
def _evaluate_all_reduce(ctx: EvalContext, value: Array) -> Array:
    threads, evaluator, kind = get_threads(ctx), ctx.evaluator, get_named_combiner(ctx.op)
    if ctx.attrs["uniform"]:
        threads.require_whole_blocks(ctx)
    if kind is None:
        if ctx.op.regions[0].captures:
            raise CannotExecute(f"the combiner of {ctx.op.name} captures outer values")
        return threads.reduce_blocks(value, evaluator.vectorize_region(ctx.op.regions[0], ctx))
    rule = DEFINITIONS[kind].evaluate
    assert rule is not None
    return threads.reduce_blocks(
        value, lambda a, b: round_to_type(evaluator.device, rule(ctx, a, b), ctx.dtype, evaluator.is_float64)
    )
