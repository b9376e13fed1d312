"""The `vector` operations that rearrange elements or create masks."""

from collections.abc import Sequence

from passlens.compiler.dialects.mlir.op_builders import define_rule
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ops import Array, Dialect, EvalContext

dialect = Dialect()


def _resolve_position(ctx: EvalContext, x: Array, indices: Sequence[Array]) -> tuple[int, ...]:
    dynamic = [ctx.to_python(index) for index in reversed(indices)]
    position = tuple(dynamic.pop() if entry is None else entry for entry in ctx.attrs["position"] or ())
    if not all(0 <= index < size for index, size in zip(position, x.shape)):
        raise CannotExecute(f"{ctx.op.name} is poison: the position is {list(position)}, and the shape {list(x.shape)}")
    return position


def extract_element(ctx: EvalContext, x: Array, *indices: Array) -> Array:
    """Return the part of `x` at the `position` attribute, whose dynamic entries are `indices`."""
    return x[(*_resolve_position(ctx, x, indices), ...)]


def insert_element(ctx: EvalContext, value: Array, x: Array, *indices: Array) -> Array:
    """Return a copy of `x` with `value` at the `position` attribute, whose dynamic entries are `indices`."""
    result = ctx.xp.array(x)
    result[_resolve_position(ctx, x, indices)] = value
    return result


def shuffle_vectors(ctx: EvalContext, x: Array, y: Array) -> Array:
    """Return the rows of `x` and then `y` that the `position` attribute lists."""
    rows = ctx.xp.concatenate([ctx.xp.atleast_1d(x), ctx.xp.atleast_1d(y)])
    return rows[ctx.xp.asarray(ctx.attrs["position"])]


for _name in ("extract", "extractelement"):
    define_rule(dialect, f"vector.{_name}", "position")(extract_element)
for _name in ("insert", "insertelement"):
    define_rule(dialect, f"vector.{_name}", "position")(insert_element)
for _name in ("broadcast", "splat"):
    define_rule(dialect, f"vector.{_name}")(lambda ctx, x: ctx.xp.broadcast_to(x, ctx.shape))
define_rule(dialect, "vector.shuffle", "position")(shuffle_vectors)
define_rule(dialect, "vector.transpose", "position")(lambda ctx, x: x.transpose(ctx.attrs["position"]))
define_rule(dialect, "vector.shape_cast")(lambda ctx, x: x.reshape(ctx.shape))
define_rule(dialect, "vector.from_elements")(lambda ctx, *elements: ctx.xp.stack(elements))
define_rule(dialect, "vector.to_elements")(lambda ctx, x: tuple(x.reshape(-1)) if x.size > 1 else x)
define_rule(dialect, "vector.interleave")(lambda ctx, x, y: ctx.xp.stack([x, y], -1))
define_rule(dialect, "vector.step")(lambda ctx: ctx.xp.arange(ctx.shape[0], dtype="i8"))


@define_rule(dialect, "vector.extract_strided_slice", "offsets sizes strides")
def _extract_slice(ctx: EvalContext, x: Array) -> Array:
    return x[tuple(slice(start, start + size) for start, size in zip(ctx.attrs["offsets"], ctx.attrs["sizes"]))]


@define_rule(dialect, "vector.insert_strided_slice", "offsets strides")
def _insert_slice(ctx: EvalContext, value: Array, x: Array) -> Array:
    result, sizes = ctx.xp.array(x), (1,) * (x.ndim - value.ndim) + value.shape
    result[tuple(slice(start, start + size) for start, size in zip(ctx.attrs["offsets"], sizes))] = value
    return result


@define_rule(dialect, "vector.constant_mask", "position")
@define_rule(dialect, "vector.create_mask")
def _create_mask(ctx: EvalContext, *bounds: Array) -> Array:
    mask = ctx.xp.zeros(ctx.shape or (1,), bool)
    mask[tuple(slice(max(size, 0)) for size in ctx.attrs.get("position") or map(ctx.to_python, bounds))] = True
    return mask
