"""Calls and branches in the LLVM dialect, and the C runtime functions that lowered code calls."""

from functools import partial

from passlens.compiler.dialects.hlo import control_flow
from passlens.compiler.dialects.mlir.loops import cf
from passlens.compiler.dialects.mlir.memory.memref import evaluate_noop
from passlens.compiler.dialects.mlir.op_builders import define_equivalent, define_rule, evaluate_as
from passlens.compiler.dialects.mlir.print_ops import PRINTERS, print_memref, print_number
from passlens.compiler.dialects.mlir.vector.computation import PUNCTUATION
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir.dtypes import MLIR_DTYPES, S8, S64
from passlens.compiler.ops import Array, Dialect, EvalContext, Value
from passlens.compiler.ops.dialect import ExternalFunction

from .heap import allocate_bytes, find_allocation, get_elements, view_descriptor
from .memory_ops import ACCESS, read_unranked_descriptor

dialect = Dialect()

_C_INTERFACE = "_mlir_ciface_"
_LIBM_NAMES = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf exp exp2 expm1 floor fma log log10 log1p log2 round "
    "roundeven sin sinh sqrt tan tanh trunc"
)
_LIBM_KINDS = {name: name for name in _LIBM_NAMES.split()} | {"fabs": "absf", "pow": "powf"}
"""The `math` operation that each function of the C math library computes. That for float32 has the suffix `f`."""

for _name in ("br", "cond_br", "switch"):
    dialect.mlir_definitions.add_entry(cf.dialect.definitions[f"cf.{_name}"], f"llvm.{_name}")
define_equivalent(dialect, "llvm.intr.stacksave", "ub.poison")
define_rule(dialect, "llvm.intr.stackrestore")(evaluate_noop)


@define_rule(dialect, "llvm.call", "callee", ACCESS, writes=None)
def _call_function(ctx: EvalContext, *operands: Value) -> Value:
    callee, evaluate_call = ctx.attrs["callee"], control_flow.dialect.definitions["call"].evaluate
    if callee in PRINTERS and len(operands) == 2 and ctx.evaluator.module.functions[callee].is_external:
        return _print_descriptor(callee, ctx, *map(ctx.to_python, operands))
    assert evaluate_call is not None
    return evaluate_call(ctx, *operands)


def _print_descriptor(printer: str, ctx: EvalContext, rank: int, address: int) -> Value:
    dtype = MLIR_DTYPES[printer.removeprefix("printMemref").lower().replace("ind", "index")]
    return print_memref(ctx, view_descriptor(ctx, read_unranked_descriptor(ctx, rank, address), dtype))


def _print_through_pointer(printer: str, ctx: EvalContext, pointer: Array) -> Value:
    return _print_descriptor(printer, ctx, *ctx.to_python(get_elements(ctx, ctx.to_python(pointer), S64, 2)))


def _print_string(terminator: str, ctx: EvalContext, pointer: Array) -> Value:
    allocation, offset = find_allocation(ctx, address := ctx.to_python(pointer))
    characters = ctx.to_python(get_elements(ctx, address, S8, allocation.byte_count - offset))
    text = bytes(x % 256 for x in characters).partition(b"\0")[0]
    ctx.evaluator.transcript.printed.append(text.decode(errors="replace") + terminator)
    return ()


def _abort_program(ctx: EvalContext) -> Value:
    raise ProgramFault(f"{ctx.op.name} aborts the program")


def _call_math_function(kind: str, ctx: EvalContext, *operands: Array) -> Value:
    return ctx.evaluator.round_value(evaluate_as(kind, ctx, *operands), ctx.op.type)


def _allocate_on_heap(ctx: EvalContext, *operands: Array) -> Array:
    return ctx.xp.asarray(allocate_bytes(ctx, ctx.to_python(operands[-1])), "i8")


def _copy_memref(ctx: EvalContext, element_size: Array, *pointers: Array) -> Value:
    """Copy between the two unranked memrefs that `pointers` address."""
    source, target = (
        read_unranked_descriptor(ctx, *ctx.to_python(get_elements(ctx, ctx.to_python(pointer), S64, 2)))
        for pointer in pointers
    )
    if dtype := find_allocation(ctx, source[1])[0].dtype or find_allocation(ctx, target[1])[0].dtype:
        if dtype.storage.itemsize != ctx.to_python(element_size):
            raise CannotExecute(f"{ctx.op.name} copies memory of {dtype.mlir} in elements of another size")
        view_descriptor(ctx, target, dtype)[...] = view_descriptor(ctx, source, dtype)
    return ()


def _print_punctuation(text: str, ctx: EvalContext) -> Value:
    ctx.evaluator.transcript.printed.append(text)
    return ()


dialect.external_functions.add_entry(ExternalFunction(_allocate_on_heap), "malloc", "aligned_alloc")
dialect.external_functions.add_entry(ExternalFunction(evaluate_noop), "free")
dialect.external_functions.add_entry(ExternalFunction(_abort_program), "abort")
dialect.external_functions.add_entry(ExternalFunction(partial(_print_string, ""), True), "printString")
dialect.external_functions.add_entry(ExternalFunction(partial(_print_string, "\n"), True), "puts")
dialect.external_functions.add_entry(ExternalFunction(_copy_memref), "memrefCopy")
dialect.external_functions.add_entry(
    ExternalFunction(print_number, True), "printI64", "printU64", "printF32", "printF64"
)
for _name in ("newline", "comma", "open", "close"):
    _function = ExternalFunction(partial(_print_punctuation, PUNCTUATION[_name]), prints=True)
    dialect.external_functions.add_entry(_function, f"print{_name.title()}")
for _name in PRINTERS:
    _function = ExternalFunction(partial(_print_through_pointer, _name), prints=True)
    dialect.external_functions.add_entry(_function, _C_INTERFACE + _name)
for _name, _kind in _LIBM_KINDS.items():
    _function = ExternalFunction(partial(_call_math_function, f"math.{_kind}"))
    dialect.external_functions.add_entry(_function, _name, f"{_name}f")
define_rule(dialect, cf.UNREACHABLE, traits=ACCESS)(_abort_program)
