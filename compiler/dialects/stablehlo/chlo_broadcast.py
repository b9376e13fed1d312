"""CHLO's operations that broadcast their operands, and its constants."""

from collections.abc import Sequence

import numpy as np

from passlens.compiler.dialects.hlo import data_movement, elementwise
from passlens.compiler.dialects.hlo.data_movement import broadcast_in_dim
from passlens.compiler.ir import DYNAMIC, Op, Shape, TensorType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, OpDef, Trait
from passlens.compiler.ops.constraints import require, require_dimensions, require_lengths
from passlens.compiler.ops.numerics import get_unsigned_dtype

from . import chlo_special

dialect = Dialect()


def _get_broadcast_dimensions(op: Op, rank: int, result_rank: int) -> Sequence[int]:
    """Return the result dimensions of an operand of `rank`: `broadcast_dimensions`, or else the trailing ones."""
    dimensions: Sequence[int] | None = op.attrs["broadcast_dimensions"]
    return dimensions if dimensions and 0 < rank < result_rank else range(result_rank - rank, result_rank)


def _infer_broadcast_shape(op: Op, shapes: Sequence[Shape]) -> Shape:
    common = [1] * max(map(len, shapes))
    for shape in shapes:
        dimensions = _get_broadcast_dimensions(op, len(shape), len(common))
        require_lengths(len(shape), broadcast_dimensions=dimensions)
        require_dimensions(dimensions, len(common))
        for dimension, size in zip(dimensions, shape):
            fixed = {size, common[dimension]} - {1, DYNAMIC}
            require(len(fixed) < 2, f"the sizes {sorted(fixed)} do not broadcast")
            common[dimension] = fixed.pop() if fixed else min(size, common[dimension])
    return tuple(common)


def _define_broadcasting(name: str, base: OpDef) -> None:
    def infer_type(op: Op, *operands: TensorType) -> Type:
        require(len(operands) in base.arity, f"{op.kind} does not take {len(operands)} operands")
        shape = _infer_broadcast_shape(op, [x.shape for x in operands])
        return base.infer(op, *(x.with_shape(shape) for x in operands))

    def evaluate_op(ctx: EvalContext, *operands: Array) -> Array:
        assert base.evaluate is not None
        shape = _infer_broadcast_shape(ctx.op, [x.shape for x in operands])
        broadcasts = [
            broadcast_in_dim(ctx.xp, x, _get_broadcast_dimensions(ctx.op, x.ndim, len(shape)), shape) for x in operands
        ]
        return base.evaluate(ctx, *broadcasts)

    attrs = [*(a._replace(dialect="chlo") for a in base.attrs), Attr("broadcast_dimensions", "ints", None)]
    register = dialect.define_op(
        f"chlo.broadcast_{name}", attrs=attrs, syntax="{operands} :function", traits=Trait.DYNAMIC
    )
    register(infer_type).define_eval(evaluate_op)


for _name in (
    *("add", "subtract", "multiply", "divide", "remainder", "power", "maximum", "minimum", "atan2", "complex"),
    *("and", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical", "compare", "select"),
):
    _define_broadcasting(_name, elementwise.dialect.mlir_definitions[f"stablehlo.{_name}"])
for _name in ("next_after", "polygamma", "zeta"):
    _define_broadcasting(_name, chlo_special.dialect.definitions[f"chlo.{_name}"])
dialect.mlir_definitions.add_entry(data_movement.infer_constant_type, "chlo.constant")


@dialect.define_op("chlo.constant_like", attrs=[Attr("element", "raw", mlir="value")], traits=Trait.DYNAMIC)
def _infer_constant_like_type(op: Op, x: TensorType) -> Type:
    require(_parse_element(op) is not None, f"the value must be a number, not {op.attrs['element']}")
    return x.with_dtype(op.dtype)


def _parse_element(op: Op) -> Array | None:
    """Parse the value attribute, such as `1.5 : f32` or a hexadecimal bit pattern; return None if it is invalid."""
    text = op.attrs["element"].partition(":")[0].strip().replace("true", "1").replace("false", "0")
    try:
        if text.startswith("0x"):
            bits = np.array(int(text, 16), get_unsigned_dtype(op.dtype.bits))
            return bits.view(op.dtype.storage).astype(op.dtype.compute_dtype)
        return np.array(float(text) if op.dtype.is_inexact else int(text), op.dtype.compute_dtype)
    except (ValueError, OverflowError):
        return None


_infer_constant_like_type.define_eval(
    lambda ctx, x: ctx.xp.broadcast_to(ctx.xp.asarray(_parse_element(ctx.op)), x.shape)
)
