"""Queries about an instruction, which also accept unknown operations."""

from collections.abc import Sequence
from dataclasses import replace

from passlens.compiler.ir import DType, Op, Region, TensorType, Type
from passlens.compiler.ir.dtypes import F64, Quantization
from passlens.compiler.ir.names import sanitize_name
from passlens.compiler.ir.types import pack_types, unpack_type

from .definition import Branch, Loop, Trait, Unspecified
from .dialect import DEFINITIONS
from .indexing import IndexingMap, map_elementwise

# Attributes that do not affect the value. In MLIR, neither does any attribute with a dialect prefix.
_ANNOTATIONS = frozenset(
    {
        "async_execution_thread",
        "backend_config",
        "constrain_layout",
        "control-predecessors",
        "error_message",
        "frontend_attributes",
        "is_composite",
        "origin",
        "output_to_operand_aliasing",
        "parameter_replication",
        "result_accuracy",
        "result_layout",
        "schedule",
        "sharding",
        "statistics",
        "xla_shape",
    }
)
_TAGGED = ("scf.", "affine.for", "affine.if", "gpu.launch", "linalg.", "cf.")
"""All inherent attributes of these operations are parsed, so any other is an annotation for a later pass."""


def has_trait(op: Op, trait: int) -> bool:
    """Return whether `op` is a known operation with every bit of `trait`."""
    definition = DEFINITIONS.get(op.kind)
    return definition is not None and definition.traits & trait == trait


def get_indexing_maps(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap] | None:
    """Return what the `IndexingRule` of the known instruction `op` gives for the producers `operands`."""
    definition = DEFINITIONS[op.kind]
    if definition.indexing_maps:
        return definition.indexing_maps(op, operands)  # type: ignore[no-any-return]
    return map_elementwise(op, operands) if definition.has_trait(Trait.ELEMENTWISE) else None


def get_loop(op: Op) -> Loop | None:
    """Return the loop interface of `op`, or None if it is not a sequential loop."""
    return DEFINITIONS[op.kind].loop if op.kind in DEFINITIONS else None


def is_open_ended_loop(op: Op) -> bool:
    """Return whether `op` is a loop that a condition region ends, so that its iteration count is unknown."""
    loop = get_loop(op)
    return loop is not None and loop.condition is not None


def get_branch(op: Op) -> Branch | None:
    """Return the branch interface of `op`, or None if its first operand selects no region."""
    return DEFINITIONS[op.kind].branch if op.kind in DEFINITIONS else None


def get_unspecified(op: Op) -> Unspecified | None:
    """Return the unspecified-behavior interface of `op`, or None if its result is fully specified."""
    return DEFINITIONS[op.kind].unspecified if op.kind in DEFINITIONS else None


def describe_unsupported(op: Op) -> str | None:
    """Return a description of the unknown operation or attribute of `op`, or None.

    An instruction that has one is neither evaluated nor rewritten.
    """
    if op.kind not in DEFINITIONS:
        return f"the operation '{op.kind}'"
    if op.kind != "parameter" and not (op.kind.startswith(_TAGGED) and "unsignedCmp" not in dict(op.extra)):
        for name, _ in op.extra:
            if name not in _ANNOTATIONS and "." not in name:
                return f"the attribute '{name}' of {op.kind}"
    return None


def get_semantic_extras(op: Op) -> list[tuple[str, str]]:
    """Return the undeclared attributes of `op` that may affect its value. An effect may read its configuration."""
    kept = ("backend_config",) if op.kind not in DEFINITIONS or has_trait(op, Trait.EFFECTS) else ()
    return [(name, text) for name, text in op.extra if name.endswith(kept) or name.split(".")[-1] not in _ANNOTATIONS]


def is_pure(op: Op) -> bool:
    """Return whether `op` has no side effects, so that it can be removed if unused and merged with a duplicate."""
    definition = DEFINITIONS.get(op.kind)
    if definition is None or definition.traits & Trait.EFFECTS or "callee" in op.attrs:
        return False
    return not (op.extra and describe_unsupported(op)) and all(map(_is_pure_region, op.regions))


def _is_pure_region(region: Region) -> bool:
    return all(map(is_pure, region.ops))


def get_label(op: Op) -> str:
    """Return the stem of the friendly name of `op`."""
    definition = DEFINITIONS.get(op.kind)
    if definition is None or not definition.label:
        return sanitize_name(op.kind.rpartition(".")[2].replace("_", "-"))
    return definition.label if isinstance(definition.label, str) else definition.label(op)


_PRODUCTS = ("dot", "convolution", "stablehlo.dot", "stablehlo.dynamic_conv")


def get_quantization(type: Type) -> Quantization | None:
    """Return the quantization parameters of `type`, or None if it is not a quantized tensor."""
    return type.dtype.quantization if isinstance(type, TensorType) else None


def _with_dtype(type: Type, dtype: DType | None) -> Type:
    return type.with_dtype(dtype) if dtype and isinstance(type, TensorType) else type


def get_stored_type(type: Type) -> Type:
    """Return `type` with a quantized element type replaced by its stored integer type."""
    quantization = get_quantization(type)
    return _with_dtype(type, quantization.stored if quantization else None)


def dequantize_types(op: Op, operands: Sequence[Type]) -> tuple[Op, tuple[Type, ...]]:
    """Return `op` and its `operands` types with each quantized element type replaced by the type that its rule uses."""
    definition = DEFINITIONS[op.kind]
    if definition.has_trait(Trait.ANY_TYPES) or definition.has_trait(Trait.COMBINERS):
        return op, tuple(operands)
    # Integers are multiplied and summed exactly, which float64 comes closest to.
    is_exact = op.kind in _PRODUCTS and all(map(get_quantization, operands[:2]))

    def get_computed_type(type: Type) -> Type:
        quantization = get_quantization(type)
        if quantization is None or op.kind == "bitcast-convert":
            return get_stored_type(type)
        return _with_dtype(type, F64 if is_exact else quantization.expressed)

    result_type = pack_types([get_computed_type(type) for type in unpack_type(op.type)])
    return replace(op, type=result_type), tuple(map(get_computed_type, operands))
