"""Splits a long reduction with few results in two, so that the first stage has enough blocks to fill a GPU."""

from passlens.compiler.dialects.mlir.simt_state import WARP_SIZE
from passlens.compiler.ir import Literal, NameUniquer, Op, Region, TensorType
from passlens.compiler.ir.names import get_stem
from passlens.compiler.ops import get_label
from passlens.compiler.passes.kernels.fusion_view import FusionView, create_parameters, insert_fusion
from passlens.compiler.passes.kernels.indexing_maps import Reduction
from passlens.compiler.passes.kernels.scalar_lowering import get_accumulator_dtype, is_kernel_dtype
from passlens.compiler.passes.kernels.thread_mapping import MIN_VECTORIZED_ELEMENTS
from passlens.compiler.passes.rewriting.matchers import get_identity_element
from passlens.compiler.passes.rewriting.pattern_driver import Rules, is_outside_kernels
from passlens.compiler.passes.rewriting.rewriter import Rewriter
from passlens.compiler.passes.rewriting.scalar_builder import Builder

rules = Rules()
_TARGET_BLOCKS = 2048
_MIN_ROW_LENGTH, _MIN_COLUMN_LENGTH = 8192, 256
_MIN_PARTS = 4
_BLOCK_COLUMNS = 4 * WARP_SIZE
_MAX_LANES = 8


def _choose_part_count(reduction: Reduction) -> int:
    """Return the number of parts. A divisor of the length is preferred, since padding adds a check to every load."""
    is_row = reduction.inner_size == 1
    blocks = -(-reduction.output_count // min(reduction.inner_size, _BLOCK_COLUMNS))
    target_count = min(
        _TARGET_BLOCKS // blocks, reduction.length // (_MIN_ROW_LENGTH if is_row else _MIN_COLUMN_LENGTH)
    )
    if target_count < _MIN_PARTS:
        return 1
    candidates = sorted(range(target_count // 2, 2 * target_count), key=lambda parts: abs(parts - target_count))
    alignments = _MAX_LANES if is_row else 1, 1
    divisors = (n for alignment in alignments for n in candidates if reduction.length % (n * alignment) == 0)
    return next(divisors, target_count)


def _build_combiner(namer: NameUniquer, kind: str, type: TensorType) -> Region:
    builder = Builder(namer)
    params = [builder.create_param(name, type) for name in ("lhs", "rhs")]
    return builder.build_region(params, [builder.emit_op(kind, *params)], "return")


def _convert_if_needed(builder: Builder, x: Op, type: TensorType) -> Op:
    return x if x.dtype is type.dtype else builder.emit_op("convert", x, type=x.tensor.with_dtype(type.dtype))


@rules.on("reduce", "fusion")
def split_reduction(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite the reduction `op` to a fusion that computes partial results and a fusion that combines them."""
    view = FusionView.from_op(op, rewriter)
    if view is None or [x for x in view.scope.values() if x.kind == "reduce"] != [view.root]:
        return None
    reduction, namer = Reduction(view.root, view.scope), rewriter.context.namer
    if reduction.input.tensor.size < MIN_VECTORIZED_ELEMENTS or (parts := _choose_part_count(reduction)) == 1:
        return None
    if not reduction.kind or len(view.root.attrs["dimensions"]) > 1 or not is_kernel_dtype(op.dtype):
        return rewriter.decline_match("only a reorderable reduction along one dimension is split")
    if reduction.init.kind != "constant":
        return rewriter.decline_match("its init value is not a constant")
    (axis,), scalar = view.root.attrs["dimensions"], TensorType(get_accumulator_dtype(op.dtype))
    combiner, length = [_build_combiner(namer, reduction.kind, scalar)], -(-reduction.length // parts)

    def emit_identity(builder: Builder) -> Op:
        identity = get_identity_element(reduction.kind or "", scalar.dtype)
        return builder.emit_op("constant", type=scalar, value=Literal(identity, scalar.dtype))

    first, params = Builder(namer), create_parameters(rewriter, view.operands)
    first.location = op.location
    input_name = view._replace(root=reduction.input).clone_ops(rewriter, [param.name for param in params], first.ops)
    x = Op(input_name, "", reduction.input.type)
    first.ops.pop()
    x, before, after = _convert_if_needed(first, x, scalar), x.shape[:axis], x.shape[axis + 1 :]
    if padding := parts * length - reduction.length:
        zeros = (0,) * len(x.shape)
        x = first.emit_op(
            "pad", x, emit_identity(first), low=zeros, high=(*zeros[:axis], padding, *zeros[axis + 1 :]), interior=zeros
        )
    x = first.emit_op("reshape", x, type=x.tensor.with_shape((*before, parts, length, *after)))
    first.emit_op("reduce", x, emit_identity(first), regions=combiner, dimensions=(axis + 1,))
    name = get_stem(op.name).removesuffix("-fusion") if op.kind == "fusion" else get_label(op)
    partial = insert_fusion(rewriter, f"partial-{name}-fusion", view.operands, params, first.ops)

    second, params = Builder(namer), create_parameters(rewriter, [partial])
    second.location = op.location
    init = _convert_if_needed(
        second, second.emit_op("constant", type=reduction.init.type, **reduction.init.attrs), scalar
    )
    _convert_if_needed(second, second.emit_op("reduce", *params, init, regions=combiner, dimensions=(axis,)), op.tensor)
    return insert_fusion(rewriter, "final-reduce-fusion", [partial], params, second.ops)


PASS = rules.create_pass(
    "split-reductions", "Split long reductions that have few results into two stages.", is_outside_kernels
)
