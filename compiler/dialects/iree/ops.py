"""IREE's operations on tensors, and the declarations of those that legalization removes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from passlens.compiler.dialects.hlo import sorting
from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.dialects.mlir.view_shapes import GENERAL, SLICE_ATTRS, check_index, get_allocated_shape
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import Op, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.definition import Evaluation

dialect = Dialect()

FORWARDING_KINDS = (
    *("flow.tensor.clone", "flow.tensor.transfer", "flow.tensor.barrier", "flow.dispatch.tie_shape"),
    *("util.optimization_barrier", "util.assume.int", "hal.tensor.import", "hal.tensor.export"),
    *("iree_tensor_ext.compute_barrier.start", "iree_tensor_ext.compute_barrier.end"),
    *("iree_tensor_ext.compute_barrier", "iree_tensor_ext.dispatch.workload.ordinal", "flow.dispatch.workload.ordinal"),
)
"""Result i of each is its positional operand i."""
BINDING_LOADS = ("iree_tensor_ext.dispatch.tensor.load", "flow.dispatch.tensor.load")
BINDING_STORES = ("iree_tensor_ext.dispatch.tensor.store", "flow.dispatch.tensor.store")
_SYNTAX_ATTRS = [Attr(name, "raw", (), mlir=None) for name in ("roles", "words", "symbols")]
"""From the custom form: the role of each operand, and the keywords, literals and symbols in order.

A role is the bracket or keyword before the operand, `tied N` for the operand that result N overwrites, `sizes N` for a
dynamic size of result N, `sizes` for one of an operand, or else the empty string.
"""


def _infer_declared_type(op: Op, *operands: Type) -> Type:
    return op.type


def _declare_ops(kinds: Sequence[str], traits: int = GENERAL, attrs: Sequence[Attr] = ()) -> None:
    for kind in kinds:
        dialect.define_op(kind, attrs=[*_SYNTAX_ATTRS, *attrs], traits=traits, regions=("body*",))(_infer_declared_type)


_declare_ops([*FORWARDING_KINDS, "hal.buffer_view.dim", "flow.tensor.empty", "flow.tensor.splat"])
_declare_ops(["flow.dispatch", "flow.dispatch.region", "flow.dispatch.workgroups"])
_declare_ops(["util.initializer", "util.global.load", "util.global.store"], EFFECTFUL)
_declare_ops(
    ["util.global", "util.unfoldable_constant", "flow.tensor.constant"], attrs=[Attr("value", "literal", None)]
)
_declare_ops(["util.call"], EFFECTFUL, [Attr("callee", "symbol")])
_declare_ops([*BINDING_LOADS, *BINDING_STORES], EFFECTFUL, SLICE_ATTRS)


def select_operands[T](op: Op, operands: Sequence[T], role: str) -> list[T]:
    """Return those of `operands`, which correspond to the operands of `op`, that have `role`."""
    if len(op.attrs["roles"]) != len(operands):
        raise CannotExecute(f"Passlens does not know the generic form of '{op.kind}' ({op.name})")
    return [operand for operand, other in zip(operands, op.attrs["roles"]) if other == role]


def _get_keyword_argument(op: Op, keyword: str) -> str | None:
    """Return the word after `keyword` in `op`, such as `1` in `dimension(1)`, or None if there is none."""
    return dict(zip(op.attrs["words"], op.attrs["words"][1:])).get(keyword)


def _define_ops(kind: str, *roles: str, traits: int = GENERAL) -> Callable[[Evaluation], Evaluation]:
    """Return a decorator that defines `kind` by a rule that takes the list of the operands of each of `roles`."""

    def register_rule(rule: Evaluation) -> Evaluation:
        def evaluate_by_role(ctx: EvalContext, *operands: Array) -> Value:
            try:
                return rule(ctx, *(select_operands(ctx.op, operands, role) for role in roles))
            except (ValueError, LookupError) as error:
                # These operations are not verified, so only their rules notice invalid operands.
                raise CannotExecute(f"{ctx.op.name} has invalid operands: {error}") from None

        _declare_ops([kind], traits)
        dialect.definitions[kind].define_eval(evaluate_by_role)
        return rule

    return register_rule


@_define_ops("flow.tensor.tie_shape", "", "sizes 0")
def _evaluate_tie_shape(ctx: EvalContext, sources: list[Array], sizes: list[Array]) -> Array:
    if (shape := get_allocated_shape(ctx, sizes)) != sources[0].shape:
        raise ProgramFault(f"{ctx.op.name} gives the shape {list(shape)} to a tensor of {list(sources[0].shape)}")
    return sources[0]


@_define_ops("flow.tensor.reshape", "", "sizes 0")
def _evaluate_reshape(ctx: EvalContext, sources: list[Array], sizes: list[Array]) -> Array:
    if math.prod(shape := get_allocated_shape(ctx, sizes)) != sources[0].size:
        raise ProgramFault(f"{ctx.op.name} reshapes {list(sources[0].shape)} to {list(shape)}")
    return sources[0].reshape(shape)


def _locate_window(ctx: EvalContext, x: Array, starts: Sequence[Array], shape: Sequence[int]) -> tuple[slice, ...]:
    offsets = [ctx.to_python(start) for start in starts]
    if not all(0 <= start <= start + size <= end for start, size, end in zip(offsets, shape, x.shape, strict=True)):
        raise ProgramFault(f"the window {list(shape)} of {ctx.op.name} at {offsets} does not fit into {list(x.shape)}")
    return tuple(slice(start, start + size) for start, size in zip(offsets, shape))


@_define_ops("flow.tensor.slice", "", "[", "for", "sizes 0")
def _evaluate_slice(
    ctx: EvalContext, sources: list[Array], starts: list[Array], lengths: list[Array], sizes: list[Array]
) -> Array:
    window = sources[0][..., *_locate_window(ctx, sources[0], starts, [ctx.to_python(x) for x in lengths])]
    return _evaluate_tie_shape(ctx, [window], sizes)


@_define_ops("flow.tensor.update", "", "[")
def _evaluate_update(ctx: EvalContext, tensors: list[Array], starts: list[Array]) -> Array:
    update, result = tensors[0], ctx.xp.array(tensors[1])
    result[_locate_window(ctx, result, starts, update.shape)] = update
    return result


@_define_ops("flow.tensor.load", "", "[")
def _evaluate_load(ctx: EvalContext, sources: list[Array], indices: list[Array]) -> Array:
    return sources[0][..., *check_index(ctx, sources[0].shape, indices)]


@_define_ops("flow.tensor.store", "", "[")
def _evaluate_store(ctx: EvalContext, operands: list[Array], indices: list[Array]) -> Array:
    element, result = operands[0], ctx.xp.array(operands[1])
    result[check_index(ctx, result.shape, indices)] = element
    return result


@_define_ops("iree_linalg_ext.scan", "ins", "outs", traits=GENERAL | Trait.CONTROL_FLOW)
def _evaluate_scan(ctx: EvalContext, inputs: list[Array], outputs: list[Array]) -> Value:
    """Return the prefixes along `dimension`, and the last of them. An exclusive scan starts with the accumulator."""
    (x,), (_, accumulator) = inputs, outputs
    axis, combine = int(_get_keyword_argument(ctx.op, "dimension") or ""), _vectorize_body(ctx)
    terms = list(ctx.xp.moveaxis(x, axis, 0))
    terms = terms if _get_keyword_argument(ctx.op, "inclusive") == "true" else [accumulator, *terms[:-1]]
    for index in range(1, len(terms)):
        ctx.evaluator.count_iteration(ctx)
        terms[index] = combine(terms[index - 1], terms[index])
    return ctx.xp.stack(terms, axis), ctx.xp.asarray(terms[-1])


def _vectorize_body(ctx: EvalContext) -> Callable[..., Value]:
    return ctx.evaluator.vectorize_region(ctx.op.regions[0], ctx)


@_define_ops("iree_linalg_ext.scatter", "ins", "outs", traits=GENERAL | Trait.CONTROL_FLOW)
def _evaluate_scatter(ctx: EvalContext, inputs: list[Array], outputs: list[Array]) -> Array:
    """Combine each slice of the updates with the output, whose leading dimensions the indices select.

    An index out of bounds is undefined. Its update is dropped here, as in StableHLO.
    """
    (updates, indices), result, combine = inputs, ctx.xp.array(outputs[0]), _vectorize_body(ctx)
    dimensions = [int(word) for word in ctx.attrs["words"] if word.isdigit()]
    window_shape = updates.shape[updates.ndim - result.ndim + len(dimensions) :]
    positions = indices.reshape(-1, len(dimensions))[:, [dimensions.index(axis) for axis in range(len(dimensions))]]
    for position, update in zip(positions, updates.reshape(-1, *window_shape), strict=True):
        ctx.evaluator.count_iteration(ctx)
        if all(0 <= start < size for start, size in zip(ctx.to_python(position), result.shape)):
            index = *ctx.to_python(position), *map(slice, window_shape), ...
            result[index] = combine(ctx.xp.asarray(update), result[index])
    return result


@_define_ops("iree_linalg_ext.sort", "ins", "outs", traits=GENERAL | Trait.CONTROL_FLOW)
def _evaluate_sort(ctx: EvalContext, inputs: list[Array], outputs: list[Array]) -> Value:
    """Older versions of IREE have no `ins`, and sort the `outs`."""
    attrs = {"dimension": int(_get_keyword_argument(ctx.op, "dimension") or ""), "is_stable": True}
    evaluate = sorting.dialect.definitions["sort"].evaluate
    assert evaluate is not None
    return evaluate(replace(ctx, attrs=attrs), *(inputs or outputs))


@_define_ops("iree_linalg_ext.topk", "ins", "outs", traits=GENERAL | Trait.CONTROL_FLOW)
def _evaluate_top_k(ctx: EvalContext, inputs: list[Array], outputs: list[Array]) -> Value:
    """Insert each element into the sorted outputs. Among equal values, the smaller index comes first."""
    xp, axis, precedes = ctx.xp, int(_get_keyword_argument(ctx.op, "dimension") or ""), _vectorize_body(ctx)
    values, indices = (list(xp.moveaxis(x, axis, 0)) for x in outputs)
    for position, (value, *given) in enumerate(zip(*(xp.moveaxis(x, axis, 0) for x in inputs))):
        index = given[0] if given else xp.asarray(position, outputs[1].dtype)
        for rank, (old_value, old_index) in enumerate(zip(values, indices)):
            ctx.evaluator.count_iteration(ctx)
            is_ahead = precedes(value, old_value)
            takes_index = is_ahead | (is_ahead == precedes(old_value, value)) & (index < old_index)
            values[rank], value = xp.where(is_ahead, value, old_value), xp.where(is_ahead, old_value, value)
            indices[rank], index = xp.where(takes_index, index, old_index), xp.where(takes_index, old_index, index)
    return xp.stack(values, axis), xp.stack(indices, axis)
