"""The operation that launches a kernel on generated or given arguments, and returns what it stored."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from passlens.compiler.dialects.mlir.simt_state import use_lanes
from passlens.compiler.dialects.mlir.view_shapes import GENERAL
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DType, Op, Region, Type
from passlens.compiler.ir.names import get_stem
from passlens.compiler.ir.types import get_dtype
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.eval_context import EvaluatorProtocol

from .arguments import ArgumentUses, LaunchShape, generate_size, generate_stride
from .global_memory import Allocation, GlobalMemory, get_base_pointer, get_offsets
from .instances import Instances
from .memory_ops import create_descriptor
from .types import PointerDType, get_block_type

dialect = Dialect()

_FLOAT_ARGUMENTS = (0.375, 0.25, 0.625, 0.5)
"""Suitable as a scale, an epsilon or a probability, and exact in every float type."""
_BATCH_SIZE = 64


class GivenLaunch(NamedTuple):
    """A launch with the user's arguments."""

    program_ids: Sequence[tuple[int, int, int]]
    grid: tuple[int, int, int]
    scalars: tuple[float | None, ...]
    """By parameter index; None for a pointer."""


type _Launch = LaunchShape | GivenLaunch


def create_given_launch(grid: tuple[int, int, int], scalars: tuple[float | None, ...]) -> GivenLaunch:
    """Return the launch of the first, a middle and the last instance of `grid`, with `scalars`."""
    x, y, z = grid
    return GivenLaunch(
        tuple(dict.fromkeys([(0, 0, 0), (x // 2, y // 2, z // 2), (x - 1, y - 1, z - 1)])), grid, scalars
    )


class _Footprint(NamedTuple):
    """The sorted keys of the elements that one launch accessed, and of those that it wrote."""

    accessed: Array
    stored: Array
    contained: set[tuple[int, bool]]
    """The hashes of the accesses that are known to lie inside it, each with whether it is a store."""


def get_memory_dtype(type: Type) -> DType | None:
    """Return the element type behind a parameter of `type`, or None unless it is a pointer or a tensor descriptor."""
    dtype, block = get_dtype(type), get_block_type(type)
    return dtype.pointee if isinstance(dtype, PointerDType) else block.dtype if block else None


def _find_missing_key(ctx: EvalContext, keys: Array, sorted_keys: Array) -> int | None:
    if sorted_keys.size:
        keys = keys[sorted_keys[ctx.xp.minimum(ctx.xp.searchsorted(sorted_keys, keys), sorted_keys.size - 1)] != keys]
    return int(ctx.to_python(keys[0])) if keys.size else None


class LaunchPlan:
    """The launches that all snapshots of a kernel share. They derive from `reference`, its first legalized body."""

    def __init__(
        self, reference: Region, params: Sequence[Op], given: GivenLaunch | None, has_assumptions: bool
    ) -> None:
        """`params` are the kernel's parameters as written. With `has_assumptions`, no size is generated as zero."""
        self._reference, self._params, self._given = reference, params, given
        self._uses = ArgumentUses(reference, params)
        self._launches: list[_Launch] = [*filter(None, [given]), *self._uses.list_launches(has_assumptions)]
        self._memory_indices = [index for index, param in enumerate(params) if get_memory_dtype(param.type)]
        targets = [indices.intersection(self._memory_indices) for indices in self._uses.store_targets]
        written = set().union(*targets) if all(targets) else set(self._memory_indices)
        self.written_allocations = sorted(map(self._memory_indices.index, written))
        """The allocations that the kernel may write, whose stored values are the launch's results."""
        self._footprints: dict[tuple[str, _Launch], _Footprint] = {}
        """By device and launch, on the first memory contents that were tried."""

    def __repr__(self) -> str:
        return f"<launch of {self._reference.digest}: {self._launches}>"

    def _get_scalar(self, index: int, shape: _Launch) -> float | None:
        dtype = self._params[index].dtype
        if isinstance(shape, GivenLaunch):
            return shape.scalars[index]
        if dtype.kind == "bool":
            return bool(shape.tile_count)
        return self._uses.generate_integer(index, shape) if dtype.is_integer else _FLOAT_ARGUMENTS[index % 4]

    def _create_argument(self, ctx: EvalContext, index: int, shape: _Launch) -> Array:
        param = self._params[index]
        if index not in self._memory_indices:
            return ctx.xp.asarray(self._get_scalar(index, shape)).astype(ctx.get_compute_dtype(param.dtype))
        base = ctx.xp.asarray(get_base_pointer(self._memory_indices.index(index)), "i8")
        if (block := get_block_type(param.type)) is None:
            return base
        if isinstance(shape, GivenLaunch):
            raise CannotExecute(f"the inputs cannot give the tensor descriptor {param.name}")
        sizes = [generate_size(size, shape.iteration_count, 1, index) for size in block.shape]
        strides = [generate_stride(16, index + axis) << 8 * (block.rank - 2 - axis) for axis in range(block.rank - 1)]
        return create_descriptor(ctx, base, sizes, [*strides, 1], False)

    def _run_launch(
        self, ctx: EvalContext, body: Region, shape: _Launch, tables: Sequence[Array], is_bounded: bool = False
    ) -> GlobalMemory:
        allocations = []
        for index, table in zip(self._memory_indices, tables):
            param = self._params[index]
            dtype, is_lock = get_memory_dtype(param.type), index in self._uses.lock_indices
            assert dtype is not None
            if not is_bounded and (is_lock or not table.size):
                table = ctx.xp.zeros(1, table.dtype)
            allocations.append(Allocation(get_stem(param.name), dtype, table, is_bounded))
        memory = GlobalMemory(ctx.xp, allocations)
        instances = Instances(ctx.xp, shape.program_ids, shape.grid, memory)
        with use_lanes(ctx, instances):
            try:
                args = [self._create_argument(ctx, index, shape) for index in range(len(self._params))]
                ctx.evaluator.run_region(body, args)
            except (ValueError, LookupError, AttributeError) as error:
                # Triton's operations are not verified, so only their rules notice invalid operands.
                raise CannotExecute(f"an operation of the kernel has invalid operands: {error}") from None
        dots = instances.shared.queues["dot"]
        if ctx.to_python((dots.issued > dots.completed).any()):
            raise ProgramFault("the kernel ends before its last asynchronous dot is waited for")
        return memory

    def _measure_footprint(self, ctx: EvalContext, memory: GlobalMemory) -> _Footprint:
        def merge_keys(parts: Sequence[Array]) -> Array:
            return ctx.xp.sort(ctx.xp.concatenate([ctx.xp.zeros(0, "i8"), *parts]))

        stored = [memory.get_stored_elements(index)[0] for index in range(len(self._memory_indices))]
        return _Footprint(merge_keys([access.keys for access in memory.accesses]), merge_keys(stored), set())

    def _describe_violation(self, ctx: EvalContext, memory: GlobalMemory, footprint: _Footprint) -> str | None:
        for instruction, keys, is_store in memory.accesses:
            if (access_hash := (hash(ctx.device.to_host(keys).tobytes()), is_store)) in footprint.contained:
                continue
            key = _find_missing_key(ctx, keys, footprint.stored if is_store else footprint.accessed)
            if key is not None:
                verb, negated = ("writes", "write") if is_store else ("reads", "access")
                return f"{instruction} {verb} {memory.format_key(key)}, which the first snapshot does not {negated}"
            footprint.contained.add(access_hash)
        stored = [memory.get_stored_elements(index)[0] for index in range(len(self._memory_indices))]
        if sum(keys.size for keys in stored) == footprint.stored.size:
            return None
        key = _find_missing_key(ctx, footprint.stored, ctx.xp.sort(ctx.xp.concatenate(stored)))
        return f"the kernel no longer writes {memory.format_key(key or 0)}"

    def _check_footprint(self, ctx: EvalContext, shape: _Launch, tables: Sequence[Array], memory: GlobalMemory) -> None:
        """Raise ProgramFault unless `memory` was written where the reference writes, and read where it accesses."""
        key = ctx.device.name, shape
        if ctx.op.regions[0].digest == self._reference.digest:
            if key not in self._footprints:
                self._footprints[key] = self._measure_footprint(ctx, memory)
            return
        if key in self._footprints and not self._describe_violation(ctx, memory, self._footprints[key]):
            return
        # Addresses may depend on the memory's contents, so only a footprint on the same `tables` is evidence.
        evaluator: EvaluatorProtocol = ctx.evaluator.fork_process(None)
        reference_ctx = EvalContext(ctx.op, ctx.attrs, ctx.xp, evaluator, ctx.values, ctx.producers)
        footprint = self._measure_footprint(ctx, self._run_launch(reference_ctx, self._reference, shape, tables))
        self._footprints.setdefault(key, footprint)
        if violation := self._describe_violation(ctx, memory, footprint):
            raise ProgramFault(violation)

    def _format_arguments(self, shape: _Launch) -> str:
        integers = [
            f"{get_stem(param.name)} = {self._get_scalar(index, shape)}"
            for index, param in enumerate(self._params)
            if index not in self._memory_indices and param.dtype.is_integer
        ]
        return f" (with {', '.join(integers)})" if integers else ""

    def run_kernel(self, ctx: EvalContext, tables: Sequence[Array]) -> list[Array]:
        """Run the region of `ctx` in each launch, and return the values stored in each of `written_allocations`."""
        memories = []
        for shape in self._launches:
            try:
                memories.append(self._run_launch(ctx, ctx.op.regions[0], shape, tables))
                self._check_footprint(ctx, shape, tables, memories[-1])
            except ProgramFault as fault:
                raise ProgramFault(f"{fault}{self._format_arguments(shape)}") from None
        outputs = [
            ctx.xp.concatenate([memory.get_stored_elements(index)[1] for memory in memories])
            for index in range(len(tables))
        ]
        if any(output.size for index, output in enumerate(outputs) if index not in self.written_allocations):
            raise CannotExecute("the kernel stores through a pointer whose argument Passlens cannot determine")
        if not any(output.size for output in outputs):
            raise CannotExecute("the kernel stores nothing on the arguments that were generated for it")
        return [outputs[index] for index in self.written_allocations]

    def run_grid(self, ctx: EvalContext, tables: Sequence[Array]) -> list[Array]:
        """Run every instance of the given launch, and return the final contents of each of `written_allocations`.

        Instances run in batches, or one at a time if the kernel has atomics.
        """
        assert self._given
        contents, grid = [ctx.xp.array(table) for table in tables], self._given.grid
        batch_size = 1 if self._uses.has_atomics else _BATCH_SIZE
        for start in range(0, count := math.prod(grid), batch_size):
            numbers = range(start, min(start + batch_size, count))
            ids = [(n % grid[0], n // grid[0] % grid[1], n // grid[0] // grid[1]) for n in numbers]
            launch = self._given._replace(program_ids=ids)
            memory = self._run_launch(ctx, ctx.op.regions[0], launch, contents, is_bounded=True)
            for index, content in enumerate(contents):
                keys, values = memory.get_stored_elements(index)
                content[get_offsets(keys, index)] = values
        return [contents[index] for index in self.written_allocations]


@dialect.define_op(
    "passlens.triton_launch",
    attrs=[Attr("plan", "raw"), Attr("runs_grid", "bool")],
    regions=("kernel",),
    traits=GENERAL,
)
def infer_launch_type(op: Op, *tables: Type) -> Type:
    return op.type


@infer_launch_type.define_eval
def _evaluate_launch(ctx: EvalContext, *tables: Array) -> Value:
    plan = ctx.attrs["plan"]
    return pack_values((plan.run_grid if ctx.attrs["runs_grid"] else plan.run_kernel)(ctx, tables))
