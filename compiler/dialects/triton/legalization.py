"""Turns a Triton kernel into a function of tensors, which the checker treats like any other.

Layout encodings and scheduling annotations do not change values, and are dropped. Pure operations are merged and
put in a canonical order. So a pass that changes only such things leaves the legalized kernel structurally equal.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from passlens.compiler.dialects.hlo.data_movement import evaluate_constant
from passlens.compiler.dialects.mlir.loops.cf import BRANCHES
from passlens.compiler.dialects.mlir.view_shapes import GENERAL
from passlens.compiler.errors import CannotExecute, SignatureChanged
from passlens.compiler.ir import DYNAMIC, Function, Module, Op, Region, ScalarType, TensorType, Type, create_element_op
from passlens.compiler.ir.dtypes import S32
from passlens.compiler.ir.nodes import NO_ATTRS
from passlens.compiler.ir.types import FlatTensorType, get_dtype, get_shape, pack_types
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value, describe_unsupported
from passlens.compiler.ops.op_queries import is_pure

from .async_ops import UNMODELED_KINDS
from .async_results import ResultGuard, is_async_dot
from .instances import append_axes
from .launch import GivenLaunch, LaunchPlan, create_given_launch, get_memory_dtype, infer_launch_type
from .types import legalize_type

dialect = Dialect()

_KERNEL_OP_NAME = "tt.func"
_TABLE_SIZE = 4093
"""A prime, so that elements at any usual distance have different values."""
_ASSUMPTION = "llvm.intr.assume"
_DROPPED_KINDS = frozenset({*UNMODELED_KINDS, "gpu.barrier", "nvvm.griddepcontrol", _ASSUMPTION})


def _infer_declared_type(op: Op, *operands: Type) -> Type:
    return op.type


def _evaluate_tile_constant(ctx: EvalContext) -> Array:
    return evaluate_constant(ctx)[None]


def _evaluate_tile_select(ctx: EvalContext, condition: Array, on_true: Array, on_false: Array) -> Array:
    return ctx.xp.where(append_axes(condition, on_true.ndim), on_true, on_false)


def _evaluate_inlined_call(ctx: EvalContext, *operands: Value) -> Value:
    return ctx.run_region(0, *operands)


_TILE_KINDS = {
    kind: f"passlens.tile_{kind.partition('.')[2]}" for kind in ("arith.constant", "arith.select", "ub.poison")
}
"""The variants of operations whose own rules do not give a tensor its instance axis."""
_INLINED_CALL = "passlens.triton_call"
dialect.add_op(
    _TILE_KINDS["arith.constant"],
    _infer_declared_type,
    _evaluate_tile_constant,
    attrs=[Attr("value", "literal")],
    traits=GENERAL | Trait.CONSTANT,
)
dialect.add_op(_TILE_KINDS["arith.select"], _infer_declared_type, _evaluate_tile_select, traits=GENERAL)
dialect.add_op(
    _TILE_KINDS["ub.poison"],
    _infer_declared_type,
    lambda ctx: ctx.create_zeros((1, *ctx.shape), ctx.dtype),
    traits=GENERAL,
)
dialect.add_op(_INLINED_CALL, _infer_declared_type, _evaluate_inlined_call, regions=("body",), traits=GENERAL)


def _schedule_ops(ops: Sequence[Op], results: Sequence[str]) -> tuple[Op, ...]:
    """Return the effects among `ops` in order, each after the pure operations that it needs. Others are dead."""
    unscheduled, effects = {op.name: op for op in ops}, [op.name for op in ops if not is_pure(op)]
    branch = [effects.pop()] if ops and ops[-1].kind in BRANCHES else []
    stack, scheduled = [*effects, *results, *branch][::-1], []
    while stack:
        op = unscheduled.get(stack[-1])
        if op and (pending := [name for name in op.inputs if name in unscheduled]):
            stack += pending[::-1]
        elif stack.pop() and op:
            scheduled.append(unscheduled.pop(op.name))
    return tuple(scheduled)


class _BodyLegalizer:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._replacements: dict[str, str] = {}
        self._callees: dict[str, Region | None] = {}
        # In a cluster, a buffer's type has the size that all CTAs hold together, so its byte range is unknown.
        is_cluster = not dict(module.extra).get("ttg.num-ctas", "1 ").startswith("1 ")
        self._dropped_attrs = ("template", "allocation.offset") if is_cluster else ("template",)
        self._guard = ResultGuard({legalize_type(op.type) for op in module.iter_ops() if is_async_dot(op)})
        self.is_supported = True

    def _legalize_callee(self, name: str) -> Region | None:
        """Return None for a function that has no body, or whose legalization is in progress."""
        if name not in self._callees:
            function, self._callees[name] = self._module.functions[name], None
            self._callees[name] = None if function.is_external else self.legalize_region(function.body, {})
        return self._callees[name]

    def _legalize_op(self, op: Op, names: Mapping[Hashable, str]) -> Op:
        kind, type, attrs = op.kind, legalize_type(op.type), op.attrs
        regions = tuple([self.legalize_region(region, names) for region in op.regions])
        if kind.startswith(("tt.", "ttg.", "ttng.")):
            attrs = {name: None if name in self._dropped_attrs else value for name, value in attrs.items()}
        if kind == "tt.call" and (callee := self._legalize_callee(op.attrs["callee"])):
            kind, attrs, regions = _INLINED_CALL, NO_ATTRS, (callee,)
        elif kind in _TILE_KINDS and get_shape(type):
            kind = _TILE_KINDS[kind]
        operands = tuple([self._replacements.get(name, name) for name in op.operands])
        extra = tuple([item for item in op.extra if "." not in item[0]])
        legalized = Op(op.name, kind, type, operands, attrs, regions, extra, op.location)
        self.is_supported &= not describe_unsupported(legalized)
        return legalized

    def legalize_region(self, region: Region, outer_names: Mapping[Hashable, str]) -> Region:
        """`outer_names` has, by signature and operands, the pure operations that enclosing regions computed."""
        ops, names = [], dict(outer_names)
        params = tuple(replace(param, type=legalize_type(param.type), extra=()) for param in region.params)
        for param in params:
            self._guard.add_candidate(param)
        for original in region.ops:
            if original.kind == "ttg.convert_layout":
                self._replacements[original.name] = self._replacements.get(original.operands[0], original.operands[0])
            elif original.kind not in _DROPPED_KINDS:
                op = self._legalize_op(original, names)
                if not op.regions and is_pure(op):
                    self._replacements[op.name] = names.setdefault((op.get_signature(), op.operands), op.name)
                self._guard.add_candidate(op)
                ops.append(op)
        results = tuple(self._replacements.get(name, name) for name in region.results)
        types = tuple(map(legalize_type, region.result_types))
        ops = list(self._guard.insert_checks(ops, {op.name for op in _schedule_ops(ops, results)}))
        return Region(params, _schedule_ops(ops, results), results, types, region.name, region.terminator)


def list_kernel_inputs(kernel: Function) -> list[tuple[str, Type]]:
    """Return the name and type of each array that launches `kernel`: its arguments, and then its grid."""
    memories = [(param, get_memory_dtype(param.type)) for param in kernel.body.params]
    arguments = [(param.name, FlatTensorType(dtype, (DYNAMIC,)) if dtype else param.type) for param, dtype in memories]
    return [*arguments, ("grid", FlatTensorType(S32, (DYNAMIC,)))]


def _read_launch(params: Sequence[Op], inputs: Sequence[Array]) -> GivenLaunch:
    *arguments, grid = inputs
    if not 1 <= grid.size <= 3 or grid.min() < 1:
        raise CannotExecute(f"the grid must have 1 to 3 positive sizes, but is {grid.tolist()[:4]}")
    x, y, z = [*grid.tolist(), 1, 1][:3]
    scalars = tuple(None if get_memory_dtype(p.type) else array.item() for p, array in zip(params, arguments))
    return create_given_launch((x, y, z), scalars)


class KernelAdapter:
    """Legalizes the successive snapshots of one kernel."""

    def __init__(self, inputs: Sequence[Array] | None, is_traced: bool) -> None:
        """A trace samples the launch that `inputs` give, if any, and adds generated ones. Otherwise all of it runs."""
        self._inputs, self._runs_grid = inputs, inputs is not None and not is_traced
        self._plan: LaunchPlan | None = None
        self._signature: list[Type] = []

    def __call__(self, module: Module) -> Module:
        """Return a module that takes a table of contents for each pointer of the kernel, and returns what it stores."""
        kernels = [function for function in module.entries if getattr(function, "op_name", "") == _KERNEL_OP_NAME]
        if not kernels:
            raise CannotExecute("Triton kernels are checked up to their conversion to per-thread LLVM code")
        if len(kernels) > 1:
            raise CannotExecute(f"the module has {len(kernels)} public Triton functions, not 1")
        name, params, legalizer = kernels[0].name, kernels[0].body.params, _BodyLegalizer(module)
        dtypes = [(param, dtype) for param in params if (dtype := get_memory_dtype(param.type))]
        for param in params:
            if not get_memory_dtype(param.type) and not (isinstance(param.type, ScalarType) and param.dtype.bits):
                raise CannotExecute(f"Passlens cannot generate an argument of the type '{param.type}' ({param.name})")
        body = legalizer.legalize_region(kernels[0].body, {})
        signature = [param.type for param in body.params]
        self._signature = self._signature or (signature if self._inputs else [])
        if self._signature and signature != self._signature:
            raise SignatureChanged(f"@{name} takes other arguments than before")
        given = self._inputs and _read_launch(params, self._inputs)
        has_assumptions = any(op.kind == _ASSUMPTION for op in module.iter_ops())
        plan = self._plan or LaunchPlan(body, params, given or None, has_assumptions)
        if legalizer.is_supported:
            self._plan, self._signature = plan, signature
        inputs = tables = [Op(f"{p.name}#table", "parameter", TensorType(dtype, (_TABLE_SIZE,))) for p, dtype in dtypes]
        if self._inputs:
            # The plan holds the scalars and the grid, so that the checker's trials vary only the memory's contents.
            inputs = [
                Op(f"{input_name}#given", "parameter", TensorType(get_dtype(type) or S32, array.shape))
                for (input_name, type), array in zip(list_kernel_inputs(kernels[0]), self._inputs)
            ]
            tables = [table for table, param in zip(inputs, params) if get_memory_dtype(param.type)]
        types = tuple(
            TensorType(dtype, (DYNAMIC,))
            for index, (_, dtype) in enumerate(dtypes)
            if index in plan.written_allocations
        )
        operands, attrs = tuple(table.name for table in tables), {"plan": plan, "runs_grid": self._runs_grid}
        launch = Op(f"{name}#body", infer_launch_type.kind, pack_types(types), operands, attrs, (body,))
        elements = [] if len(types) == 1 else [create_element_op(launch, index) for index in range(len(types))]
        results = (launch.name,) if len(types) == 1 else tuple(element.name for element in elements)
        entry = Function(name, Region(tuple(inputs), (launch, *elements), results, types, name))
        return replace(module, functions={name: entry}, entry=name, declarations=())


dialect.entry_adapters.add_entry(KernelAdapter, _KERNEL_OP_NAME)
dialect.entry_inputs.add_entry(list_kernel_inputs, _KERNEL_OP_NAME)
