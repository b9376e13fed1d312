"""Custom calls, which are evaluated by their target."""

import re
from collections.abc import Sequence
from dataclasses import replace

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import TOKEN, Op, TensorType, TupleType, Type
from passlens.compiler.ir.names import sanitize_name
from passlens.compiler.ir.types import get_shape, iter_leaves, pack_types, shapes_match

from .definition import Attr, Trait
from .dialect import REGISTRY, Dialect
from .eval_context import Array, EvalContext, Value
from .indexing import IndexingMap
from .unspecified_behavior import EIGENVECTOR_SIGNS

dialect = Dialect()

_OPTION = re.compile(r'(\w+)\\?"?\s*[=:]\s*\\?"?([\w.+\-]+)')


def parse_backend_config(op: Op) -> dict[str, str]:
    """Return the scalar entries of the backend config of `op`, which is an MLIR dictionary or JSON, as text."""
    texts = [text for key, text in op.extra if key.endswith(("backend_config", "mhlo.attributes"))]
    return dict(_OPTION.findall(" ".join(texts)))


def get_result_types(op: Op) -> list[TensorType]:
    """Return the tensor types in the result of `op`, in order."""
    return [type for type in iter_leaves(op.type) if isinstance(type, TensorType)]


def create_placeholder(ctx: EvalContext, index: int) -> Array:
    """Return zeros for result `index`, whose contents are unspecified, such as scratch space."""
    type = get_result_types(ctx.op)[index]
    return ctx.xp.broadcast_to(ctx.xp.zeros((), type.dtype.compute_dtype), [max(size, 0) for size in type.shape])


def append_scratch(ctx: EvalContext, *results: Array) -> Value:
    """Return `results` followed by a placeholder for each remaining declared result."""
    return (*results, *(create_placeholder(ctx, index) for index in range(len(results), len(get_result_types(ctx.op)))))


@dialect.define_op(
    "custom-call",
    attrs=[
        Attr("target", "symbol", hlo='custom_call_target""', mlir='call_target_name""'),
        Attr("has_side_effect", "bool", False, hlo="custom_call_has_side_effect"),
        Attr("api_version", "raw", None),
        Attr("operand_layouts", "raw", None, hlo="operand_layout_constraints"),
        Attr("result_layouts", "raw", None, hlo=None),
        Attr("output_operand_aliases", "raw", None, hlo=None),
        Attr("shape_operands", "ints", (), hlo=None, mlir="indices_of_shape_operands"),
        Attr("rng_algorithm", "enum", None, hlo=None, enum="rng_algorithm"),
        Attr("callees", "symbols", (), hlo=None, mlir="called_computations"),
    ],
    syntax="{target}({operands}) :function",
    regions=("called_computations*",),
    traits=Trait.ANY_TYPES | Trait.DYNAMIC | Trait.EFFECTS,
    label=lambda op: sanitize_name(op.attrs["target"]).strip("_").lower().replace("_", "-") or "custom-call",
    unspecified=EIGENVECTOR_SIGNS,
)
def _infer_custom_call_type(op: Op, *operands: Type) -> Type:
    return op.type


@_infer_custom_call_type.define_indexing
def _map_custom_call_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap] | None:
    rule = REGISTRY.custom_call_indexing.get(op.attrs["target"])
    try:
        return rule(op, operands) if rule and not op.attrs["shape_operands"] else None
    except (TypeError, ValueError, LookupError, AttributeError):
        return None  # an unexpected signature, which the evaluation rule reports


def has_type(value: Value, type: Type) -> bool:
    """Return whether the runtime `value` has the tuple structure and shapes of `type`."""
    if isinstance(type, TupleType):
        elements = type.elements
        return isinstance(value, tuple) and len(value) == len(elements) and all(map(has_type, value, elements))
    if type == TOKEN or isinstance(value, tuple):
        return type == TOKEN and isinstance(value, tuple)
    return shapes_match(value.shape, get_shape(type))


@_infer_custom_call_type.define_eval
def _evaluate_custom_call(ctx: EvalContext, *operands: Value) -> Value:
    message = f"Passlens does not know the custom call '{ctx.attrs['target']}'"
    rule = REGISTRY.custom_calls.get(ctx.attrs["target"])
    if rule is None:
        raise CannotExecute(f"{message} ({ctx.op.name})")
    bad_signature = CannotExecute(f"{message} with these operands, options and results ({ctx.op.name})")
    try:
        shapes = [tuple(ctx.to_python(operands[index])) for index in ctx.attrs["shape_operands"]]
        if shapes:
            types = [type.with_shape(shape) for type, shape in zip(get_result_types(ctx.op), shapes, strict=True)]
            ctx = replace(ctx, op=replace(ctx.op, type=pack_types(types)))
        value = rule(ctx, *(x for index, x in enumerate(operands) if index not in ctx.attrs["shape_operands"]))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        # A custom call has no type inference rule, and its signature changes from one release of JAX to another.
        raise bad_signature from error
    if isinstance(ctx.op.type, TupleType) and not isinstance(value, tuple):
        value = (value,)
    if not has_type(value, ctx.op.type):
        raise bad_signature
    return value


@dialect.custom_calls.register_handler(
    *(f"xla_ffi{part}_python_{device}_callback" for part in ("", "_partitioned") for device in ("cpu", "gpu")),
    *(f"xla_python_{device}_callback" for device in ("cpu", "gpu")),
)
def _evaluate_callback(ctx: EvalContext, *operands: Value) -> Value:
    """A callback that returns no array, such as `jax.debug.print`, cannot affect the module's results."""
    if get_result_types(ctx.op):
        raise CannotExecute(f"{ctx.op.name} calls a Python function, which the module does not hold")
    return ((),) * len(ctx.op.type.elements) if isinstance(ctx.op.type, TupleType) else ()


@dialect.custom_call_indexing.register_handler("AllocateBuffer", "__nop")
def _map_allocation_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    return []


@dialect.custom_calls.register_handler("AllocateBuffer", "__nop")
def _evaluate_allocate(ctx: EvalContext) -> Value:
    return ctx.create_zeros(ctx.shape, ctx.dtype)
