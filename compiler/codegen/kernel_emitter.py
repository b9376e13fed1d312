"""Writes a `gpu.launch` as CUDA C++, whether our passes made it or a user did."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from passlens.compiler.dialects.mlir.gpu.ops import AXES, MAX_BLOCK_THREADS, KernelParams, get_named_combiner
from passlens.compiler.dialects.mlir.simt_state import WARP_SIZE
from passlens.compiler.errors import Declined
from passlens.compiler.ir import DYNAMIC, VOID, DType, Literal, MemRefType, Op, Region, ScalarType
from passlens.compiler.ir.dtypes import INDEX, PRED, S32
from passlens.compiler.ir.names import get_stem
from passlens.compiler.ir.types import unpack_type
from passlens.compiler.ops import describe_unsupported

from .device_functions import collect_device_functions
from .expressions import Scalar, create_literal, get_c_type, translate_op
from .printf import format_printf_call
from .range_analysis import Range

MAX_BLOCKS = (S32.limits[1], 65535, 65535)
_PACK_LANES = (2, 4, 8, 16)
_UNROLL_FACTOR = 8
_MAX_FULL_UNROLL = 32
_SAME_LAYOUT = ("memref.cast", "memref.collapse_shape", "memref.expand_shape")
_LANE = "thread_in_block() % 32"
_SOURCE_LANES = {
    "xor": _LANE + " ^ {}",
    "down": _LANE + " + (long long){}",
    "up": _LANE + " - (long long){}",
    "idx": "{}",
}
_WORDS = re.compile(r"\w+")


class CudaKernel(NamedTuple):
    """Its parameters are the launch's arguments, with each buffer's dynamic sizes after it, as 64-bit integers."""

    function: str
    source: str
    read: frozenset[int]
    written: frozenset[int]
    """Which of the arguments."""
    prints: bool


class _Buffer(NamedTuple):
    text: str
    dtype: DType
    sizes: Sequence[Scalar]
    is_flat: bool
    """Whether it is a pointer, and not an array with a subscript for each dimension."""


def make_identifier(name: str) -> str:
    """Lower-case letters, digits and single underscores."""
    words = re.findall(r"[a-z0-9]+", get_stem(name.partition("#")[0]).lower())
    return "_".join(words).lstrip("0123456789_")[:64].rstrip("_") or "value"


def generate_cuda(launch: Op, sizes: tuple[int, ...]) -> CudaKernel:
    """`sizes` are the grid's and the block's, or empty if they are not known. Identical kernels get one source."""
    return _generate_cached(
        make_identifier(launch.name), launch.regions[0], launch.attrs["shared"], launch.attrs["private"], sizes
    )


@lru_cache(maxsize=1 << 12)
def _generate_cached(name: str, body: Region, shared: int, private: int, sizes: tuple[int, ...]) -> CudaKernel:
    launch = Op(name, "gpu.launch", VOID, (), {"shared": shared, "private": private}, (body,))
    return _CudaEmitter(launch, sizes).write()


def _walk_region(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for nested in op.regions:
            yield from _walk_region(nested)


class _CudaEmitter:
    def __init__(self, launch: Op, sizes: tuple[int, ...]) -> None:
        self._launch, self._sizes, self._params = launch, sizes, KernelParams.from_launch(launch)
        self._scalars: dict[str, Scalar] = {}
        self._buffers: dict[str, _Buffer] = {}
        self._results: dict[str, Sequence[Scalar]] = {}
        self._packed: dict[str, str] = {}
        """For a load or store that is part of a wide one, its element of the pack."""
        self._coordinates: dict[tuple[str, str], Scalar] = {}
        self._lines: list[tuple[str, str]] = []
        """Each with the constant that it defines, if it does nothing else."""
        self._counts: Counter[str] = Counter()
        self._depth = 1
        self._reads: Counter[str] = Counter()
        self._writes: Counter[str] = Counter()
        view_sources: dict[str, str] = {}
        for op in _walk_region(launch.regions[0]):
            if op.kind in _SAME_LAYOUT:
                view_sources[op.name] = view_sources.get(op.operands[0], op.operands[0])
            elif op.kind in ("memref.load", "memref.store"):
                buffer = op.operands[op.kind == "memref.store"]
                (self._reads if op.kind == "memref.load" else self._writes)[view_sources.get(buffer, buffer)] += 1

    def write(self) -> CudaKernel:
        params, body = self._params, self._launch.regions[0]
        signature = ",\n    ".join(text for param in params.arguments for text in self._declare_parameter(param))
        self._bind_coordinates()
        for param in (*params.shared, *params.private):
            self._declare_array(param, "__shared__ " * (param in params.shared))
        self._emit_region(body)
        bounds = f"__launch_bounds__({math.prod(self._sizes[3:])}) " if self._sizes else ""
        function = f"{self._launch.name}_kernel"
        code = "\n".join(
            [f'extern "C" __global__ void {bounds}{function}(\n    {signature}) {{', *self._get_live_lines(), "}\n"]
        )
        read, written = (
            frozenset(index for index, param in enumerate(params.arguments) if param.name in accesses)
            for accesses in (self._reads, self._writes)
        )
        prints = any(op.kind == "gpu.printf" for op in _walk_region(body))
        return CudaKernel(function, "\n\n".join([*collect_device_functions(code), code]), read, written, prints)

    def _get_live_lines(self) -> list[str]:
        lines, used = [], {""}
        for line, defined in reversed(self._lines):
            if defined in used:
                lines.append(line)
                used.update(_WORDS.findall(line))
        return lines[::-1]

    # Names and lines

    def _create_name(self, name: str) -> str:
        """The number keeps it apart from keywords and helpers."""
        word = make_identifier(name)
        self._counts[word] += 1
        return f"{word}_{self._counts[word]}"

    def _emit_line(self, text: str, defines: str = "") -> None:
        self._lines.append(("  " * self._depth + text, defines))

    @contextmanager
    def _emit_block(self, head: str, tail: str = "}") -> Iterator[None]:
        self._emit_line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._emit_line(tail)

    def _define_constant(self, name: str, value: Scalar, is_pure: bool = True) -> Scalar:
        unique_name = self._create_name(name)
        self._emit_line(f"const {value.type} {unique_name} = {value.text};", unique_name * is_pure)
        return value._replace(text=unique_name)

    def _declare_variables(self, name: str, types: Sequence[object], values: Sequence[Scalar] = ()) -> list[Scalar]:
        variables = []
        for index, type in enumerate(types):
            if not isinstance(type, ScalarType):
                raise Declined(f"control flow in a CUDA kernel carries only scalars, not {type}")
            variables.append(Scalar(self._create_name(name), type.dtype))
            self._emit_line(f"{variables[-1].type} {variables[-1].text}{f' = {values[index].text}' if values else ''};")
        return variables

    def _emit_assignments(self, variables: Sequence[Scalar], values: Sequence[Scalar]) -> None:
        if len(variables) > 1:
            values = [self._define_constant("next", value) if value in variables else value for value in values]
        for variable, value in zip(variables, values):
            self._emit_line(f"{variable.text} = {value.text};")

    def _get_scalars(self, names: Sequence[str]) -> list[Scalar]:
        if not self._scalars.keys() >= set(names):
            raise Declined("a CUDA kernel computes only on scalars")
        return [self._scalars[name] for name in names]

    def _bind_results(self, op: Op, values: Sequence[Scalar]) -> None:
        self._results[op.name] = values
        if len(values) == 1:
            self._scalars[op.name] = values[0]

    # The kernel's head

    def _declare_parameter(self, param: Op) -> list[str]:
        type, name = param.type, self._create_name(param.name)
        if isinstance(type, ScalarType):
            self._scalars[param.name] = Scalar(name, type.dtype)
            return [f"const {get_c_type(type.dtype)} {name}"]
        if not isinstance(type, MemRefType) or not type.ranked:
            raise Declined(f"a CUDA kernel takes scalars and ranked buffers, not {type}")
        sizes = [
            Scalar(self._create_name("size"), INDEX) if n == DYNAMIC else create_literal(n, INDEX) for n in type.shape
        ]
        self._buffers[param.name] = _Buffer(name, type.dtype, sizes, is_flat=True)
        pointer = f"{'const ' * (param.name not in self._writes)}{get_c_type(type.dtype)}* __restrict__ {name}"
        return [pointer, *(f"const long long {size.text}" for size in sizes if not size.known)]

    def _bind_coordinates(self) -> None:
        params = self._params
        groups = (
            ("block_id", "blockIdx", params.block_id, "grid_dim", "gridDim", params.grid_size, MAX_BLOCKS),
            (
                "thread_id",
                "threadIdx",
                params.thread_id,
                "block_dim",
                "blockDim",
                params.block_size,
                (MAX_BLOCK_THREADS,) * 3,
            ),
        )
        known = iter(self._sizes)
        for id_kind, id_text, ids, size_kind, size_text, sizes, limits in groups:
            for axis, id_param, size_param, max_size in zip(AXES, ids, sizes, limits):
                count = next(known, None)
                size = (
                    create_literal(count, INDEX)
                    if count
                    else Scalar(f"(int){size_text}.{axis}", INDEX, Range(1, max_size))
                )
                position = Scalar(f"{id_text}.{axis}", INDEX, Range(0, (count or max_size) - 1))
                position = self._define_constant(f"{id_kind[:-3]}_{axis}", position)
                self._scalars |= {id_param.name: position, size_param.name: size}
                self._coordinates |= {(f"gpu.{id_kind}", axis): position, (f"gpu.{size_kind}", axis): size}

    def _declare_array(self, op: Op, storage: str = "") -> None:
        if min(op.shape, default=1) <= 0:
            raise Declined("memory inside a CUDA kernel must have a static size that is not 0")
        sizes = [create_literal(size, INDEX) for size in op.shape]
        buffer = self._buffers[op.name] = _Buffer(self._create_name(op.name), op.dtype, sizes, is_flat=False)
        self._emit_line(f"{storage}{get_c_type(op.dtype)} {buffer.text}{''.join(f'[{size}]' for size in op.shape)};")

    # Statements

    def _emit_region(self, region: Region, args: Sequence[Scalar] = ()) -> list[Scalar]:
        self._scalars.update((param.name, arg) for param, arg in zip(region.params, args))
        for op in region.ops:
            if part := describe_unsupported(op):
                raise Declined(f"Passlens does not know {part}")
            if op.kind in _STATEMENTS:
                _STATEMENTS[op.kind](self, op)
            elif (key := (op.kind, op.attrs.get("dimension", ""))) in self._coordinates:
                self._scalars[op.name] = self._coordinates[key]
            elif op.kind.startswith(("arith.", "math.")) and isinstance(op.type, ScalarType):
                self._scalars[op.name] = self._define_constant(
                    op.name, translate_op(op, self._get_scalars(op.operands))
                )
            else:
                raise Declined(f"there is no CUDA for {op.kind}")
        return self._get_scalars(region.results)

    def _emit_constant(self, op: Op) -> None:
        if not isinstance(op.type, ScalarType) or not isinstance(op.attrs["value"], Literal):
            raise Declined("a CUDA kernel holds only scalar constants")
        self._scalars[op.name] = create_literal(op.attrs["value"].array.item(), op.dtype)

    def _emit_element(self, op: Op) -> None:
        self._scalars[op.name] = self._results[op.operands[0]][op.attrs["index"]]

    def _emit_view(self, op: Op) -> None:
        buffer, sizes = self._buffers[op.operands[0]], [create_literal(size, INDEX) for size in op.shape]
        if op.kind != "memref.cast":
            if DYNAMIC in op.shape:
                raise Declined(f"there is no CUDA for {op.kind} with dynamic sizes")
            pointer = buffer.text if buffer.is_flat else f"(({get_c_type(op.dtype)}*)&{buffer.text})"
            buffer = _Buffer(pointer, op.dtype, sizes, is_flat=True)
        self._buffers[op.name] = buffer

    def _emit_dim(self, op: Op) -> None:
        sizes, dimension = self._buffers[op.operands[0]].sizes, self._scalars[op.operands[1]].range.value
        if dimension not in range(len(sizes)):
            raise Declined("there is no CUDA for memref.dim of a dimension that is not a constant")
        self._scalars[op.name] = sizes[dimension or 0]

    def _format_access(self, name: str, indices: Sequence[str]) -> str:
        buffer, position = self._buffers[name], self._get_scalars(indices)
        if not buffer.is_flat:
            return buffer.text + "".join(f"[{x.text}]" for x in position)
        if len(position) < 2:
            return f"{buffer.text}[{position[0].text if position else 0}]"
        is_small = math.prod(size.range.high for size in buffer.sizes) <= S32.limits[1]
        text = position[0].text if is_small else position[0].cast("long long")
        for depth, (x, size) in enumerate(zip(position[1:], buffer.sizes[1:])):
            text = f"{f'({text})' if depth else text} * {size.text} + {x.text}"
        return f"{buffer.text}[{text}]"

    def _emit_load(self, op: Op) -> None:
        access = self._packed.get(op.name) or self._format_access(op.operands[0], op.operands[1:])
        self._scalars[op.name] = self._define_constant(op.name, Scalar(access, op.dtype))

    def _emit_store(self, op: Op) -> None:
        access = self._packed.get(op.name) or self._format_access(op.operands[1], op.operands[2:])
        self._emit_line(f"{access} = {self._scalars[op.operands[0]].text};")

    def _emit_if(self, op: Op) -> None:
        results, (then, otherwise) = self._declare_variables(op.name, unpack_type(op.type)), op.regions
        with self._emit_block(f"if ({self._scalars[op.operands[0]].text})"):
            self._emit_assignments(results, self._emit_region(then))
        if otherwise.ops or otherwise.results:
            self._lines.pop()
            with self._emit_block("} else"):
                self._emit_assignments(results, self._emit_region(otherwise))
        self._bind_results(op, results)

    def _emit_for(self, op: Op) -> None:
        (body,), (start, stop, step, *initial) = op.regions, self._get_scalars(op.operands)
        state = self._declare_variables(op.name, unpack_type(op.type), initial)
        counter_range = Range(start.range.low, max(start.range.high, stop.range.high - 1 + step.range.high))
        if not counter_range.fits(start.dtype):
            counter_range = Range.of(start.dtype)
        name = self._create_name(body.params[0].name)
        declared = Scalar(name, start.dtype, counter_range)
        body_range = Range(
            counter_range.low,
            max(counter_range.low, stop.range.high - 1),
            math.gcd(start.range.factor, step.range.factor),
        )
        counter = Scalar(name, start.dtype, body_range if body_range.fits() == counter_range.fits() else counter_range)
        count = stop.range.value if (start.range.value, step.range.value) == (0, 1) else None
        stores = self._vectorize_accesses(body, name, count) if count in _PACK_LANES else []
        if count:
            self._emit_line("#pragma unroll" + ("" if count <= self._get_unroll_limit(body) else f" {_UNROLL_FACTOR}"))
        advance = f"++{name}" if step.range.value == 1 else f"{name} += {step.text}"
        with self._emit_block(f"for ({declared.type} {name} = {start.text}; {name} < {stop.text}; {advance})"):
            self._emit_assignments(state, self._emit_region(body, [counter, *state]))
        for line in stores:
            self._emit_line(line)
        self._bind_results(op, state)

    def _get_unroll_limit(self, body: Region) -> int:
        """Return the most iterations to unroll fully. An array that the counter indexes needs that to be in registers.

        Other loops get a lower limit, since the compiler keeps values that unrolled loops share live, and may spill.
        """
        counter, arrays = body.params[0].name, {name for name, buffer in self._buffers.items() if not buffer.is_flat}
        indexes_array = any(counter in op.operands and not arrays.isdisjoint(op.operands) for op in _walk_region(body))
        return _MAX_FULL_UNROLL if indexes_array or any(op.name in self._packed for op in body.ops) else _UNROLL_FACTOR

    def _vectorize_accesses(self, body: Region, lane: str, lanes: int | None) -> list[str]:
        """A loop over aligned neighbours reads them all before it starts. Gives the lines that write them after."""
        stores, counter = [], body.params[0].name
        arguments = {param.name for param in self._params.arguments}
        effect_count = sum(op.kind == "memref.store" or op.kind.startswith("gpu.") for op in _walk_region(body))
        for op in body.ops:
            is_store = op.kind == "memref.store"
            if not (is_store or op.kind == "memref.load") or len(op.operands) != 2 + is_store:
                continue
            name, index = op.operands[is_store:]
            sum_ = body.by_name.get(index)
            base = create_literal(0, INDEX) if index == counter else None
            if sum_ and sum_.kind == "arith.addi" and sum_.operands[1] == counter:
                base = None if sum_.operands[0] in body.by_name else self._scalars[sum_.operands[0]]
            # A store may wait for the loop's end if it is the buffer's only one, or the loop's only effect.
            is_only_store = self._writes[name] == 1 or effect_count == 1
            is_exclusive = is_only_store and name not in self._reads if is_store else name not in self._writes
            if base and lanes and base.range.factor % lanes == 0 and name in arguments and is_exclusive:
                buffer = self._buffers[name]
                type, pack = (
                    f"Pack<{get_c_type(buffer.dtype)}, {lanes}>",
                    self._create_name(f"{make_identifier(name)}-pack"),
                )
                self._packed[op.name] = f"{pack}.at[{lane}]"
                if is_store:
                    self._emit_line(f"{type} {pack};")
                    stores.append(f"*({type}*)&{buffer.text}[{base.text}] = {pack};")
                else:
                    self._emit_line(f"const {type} {pack} = *(const {type}*)&{buffer.text}[{base.text}];")
        return stores

    def _emit_while(self, op: Op) -> None:
        before, after = op.regions
        state = self._declare_variables(
            "state", [param.type for param in before.params], self._get_scalars(op.operands)
        )
        results = self._declare_variables(op.name, unpack_type(op.type))
        with self._emit_block("while (true)"):
            condition, *values = self._emit_region(before, state)
            self._emit_assignments(results, values)
            self._emit_line(f"if (!{condition.text}) break;")
            self._emit_assignments(state, self._emit_region(after, results))
        self._bind_results(op, results)

    def _emit_shuffle(self, op: Op) -> None:
        (value, offset, width), mode = self._get_scalars(op.operands), op.attrs["mode"]
        source = _SOURCE_LANES[mode].format(offset.text)
        has_full_warps = self._sizes and math.prod(self._sizes[3:]) % WARP_SIZE == 0 and width.range.low >= WARP_SIZE
        if has_full_warps and 0 <= offset.range.low <= offset.range.high < WARP_SIZE:
            text = f"__shfl{'' if mode == 'idx' else '_' + mode}_sync(0xffffffffu, {value.text}, {offset.text})"
        else:
            active_lanes = width.text if self._depth > 1 else WARP_SIZE
            text = f"shuffle({value.cast(get_c_type(value.dtype))}, {source}, {width.text}, {active_lanes})"
        shuffled = self._define_constant(op.name, Scalar(text, value.dtype), is_pure=False)
        lane = self._define_constant("source", Scalar(source, INDEX)).text
        exists = self._define_constant(
            "exists", Scalar(f"{lane} >= 0 && {lane} < {WARP_SIZE} && {lane} < {width.text}", PRED)
        )
        self._bind_results(op, [shuffled, exists])

    def _emit_all_reduce(self, op: Op) -> None:
        if self._depth > 1 and not op.attrs["uniform"]:
            raise Declined("an all-reduce is inside control flow and not marked uniform, so a barrier could hang")
        type, (value,), kind = get_c_type(op.dtype), self._get_scalars(op.operands), get_named_combiner(op)
        slots, name = self._create_name("slots"), self._create_name(op.name)
        a, b = (Scalar(self._create_name(word), op.dtype) for word in ("lhs", "rhs"))
        self._emit_line(f"__shared__ {type} {slots}[{MAX_BLOCK_THREADS // WARP_SIZE}];")
        combiner = f"[&]({type} {a.text}, {type} {b.text}) -> {type}"
        with self._emit_block(f"const {type} {name} = all_reduce<{type}>({value.text}, {slots}, {combiner}", "});"):
            (total,) = (
                [translate_op(Op("", kind, op.type), [a, b])] if kind else self._emit_region(op.regions[0], [a, b])
            )
            self._emit_line(f"return {total.text};")
        self._scalars[op.name] = Scalar(name, op.dtype)

    def _emit_global_id(self, op: Op) -> None:
        block, size, thread = (
            self._coordinates[f"gpu.{k}", op.attrs["dimension"]] for k in ("block_id", "block_dim", "thread_id")
        )
        start = self._define_constant("index", translate_op(Op("", "arith.muli", op.type), [block, size]))
        self._scalars[op.name] = self._define_constant(
            op.name, translate_op(Op("", "arith.addi", op.type), [start, thread])
        )

    def _emit_lane_id(self, op: Op) -> None:
        self._scalars[op.name] = self._define_constant("lane", Scalar(_LANE, INDEX, Range(0, WARP_SIZE - 1)))


_STATEMENTS: dict[str, Callable[[_CudaEmitter, Op], None]] = {
    "arith.constant": _CudaEmitter._emit_constant,
    "get-tuple-element": _CudaEmitter._emit_element,
    **dict.fromkeys(_SAME_LAYOUT, _CudaEmitter._emit_view),
    "memref.alloca": _CudaEmitter._declare_array,
    "memref.dim": _CudaEmitter._emit_dim,
    "memref.load": _CudaEmitter._emit_load,
    "memref.store": _CudaEmitter._emit_store,
    "scf.if": _CudaEmitter._emit_if,
    "scf.for": _CudaEmitter._emit_for,
    "scf.while": _CudaEmitter._emit_while,
    "gpu.barrier": lambda emitter, op: emitter._emit_line("__syncthreads();"),
    "gpu.shuffle": _CudaEmitter._emit_shuffle,
    "gpu.all_reduce": _CudaEmitter._emit_all_reduce,
    "gpu.global_id": _CudaEmitter._emit_global_id,
    "gpu.lane_id": _CudaEmitter._emit_lane_id,
    "gpu.printf": lambda emitter, op: emitter._emit_line(
        format_printf_call(op.attrs["format"], emitter._get_scalars(op.operands))
    ),
}
