"""The LLVM dialect's arithmetic, vectors, aggregates and intrinsics."""

from passlens.compiler.dialects.mlir.op_builders import define_equivalent, define_rule
from passlens.compiler.dialects.mlir.vector.computation import reduce_axes
from passlens.compiler.dialects.mlir.vector.shapes import extract_element, insert_element, shuffle_vectors
from passlens.compiler.ops import Array, Dialect, EvalContext

from .types import count_scalars, get_member

dialect = Dialect()

_EQUIVALENTS = {
    ("llvm", "arith"): "add:addi sub:subi mul:muli sdiv:divsi udiv:divui srem:remsi urem:remui and:andi or:ori xor:xori"
    " shl:shli ashr:shrsi lshr:shrui fadd:addf fsub:subf fmul:mulf fdiv:divf frem:remf fneg:negf icmp:cmpi fcmp:cmpf"
    " select sext:extsi zext:extui trunc:trunci fpext:extf fptrunc:truncf sitofp uitofp fptosi fptoui bitcast"
    " ptrtoint:trunci inttoptr:extui mlir.constant:constant",
    ("llvm.intr", "arith"): "smax:maxsi smin:minsi umax:maxui umin:minui maximum:maximumf minimum:minimumf"
    " maxnum:maxnumf minnum:minnumf",
    ("llvm.intr", "math"): "fabs:absf ceil floor round roundeven trunc sqrt exp exp2 log log2 log10 sin cos tan tanh"
    " sinh cosh asin acos atan atan2 pow:powf powi:fpowi fma fmuladd:fma copysign ctpop abs:absi ctlz cttz",
}
for (_prefix, _source), _words in _EQUIVALENTS.items():
    for _name, _, _equivalent in (word.partition(":") for word in _words.split()):
        define_equivalent(dialect, f"{_prefix}.{_name}", f"{_source}.{_equivalent or _name}")
for _name in ("poison", "undef", "zero"):
    define_equivalent(dialect, f"llvm.mlir.{_name}", "ub.poison")

define_rule(dialect, "llvm.extractelement", "position")(extract_element)
define_rule(dialect, "llvm.insertelement", "position")(insert_element)
define_rule(dialect, "llvm.shufflevector", "position")(shuffle_vectors)


@define_rule(dialect, "llvm.extractvalue", "position")
def _extract_member(ctx: EvalContext, aggregate: Array) -> Array:
    type, start = get_member(ctx.get_operand(0).type, ctx.attrs["position"])
    return aggregate[start : start + count_scalars(type)]


@define_rule(dialect, "llvm.insertvalue", "position")
def _insert_member(ctx: EvalContext, value: Array, aggregate: Array) -> Array:
    result, start = ctx.xp.array(aggregate), get_member(ctx.op.type, ctx.attrs["position"]).start
    result[start : start + value.size] = value
    return result


def _define_reduction(name: str, kind: str) -> None:
    @define_rule(dialect, f"llvm.intr.vector.reduce.{name}", "fastmathFlags", traits=0)
    def reduce_vector(ctx: EvalContext, *operands: Array) -> Array:
        return reduce_axes(ctx, kind, operands[-1], [0], *operands[:-1])


_REDUCTIONS = (
    "add mul and or xor fadd:add fmul:mul smax:maxsi smin:minsi umax:maxui umin:minui fmax:maxnumf fmin:minnumf"
    " fmaximum:maximumf fminimum:minimumf"
)
for _name, _, _equivalent in (word.partition(":") for word in _REDUCTIONS.split()):
    _define_reduction(_name, _equivalent or _name)
