"""Program output: MLIR's `printMemref*` runtime functions and `gpu.printf`."""

import re
from typing import Any

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import VOID, Op, ScalarType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.dialect import ExternalFunction

from .gpu.ops import get_threads
from .memory.memref import EFFECTFUL, compute_row_major_strides

dialect = Dialect()

MAX_PRINTED_ELEMENTS = 1 << 22
PRINTERS = tuple(f"printMemref{name}" for name in ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64", "Ind"))
CONVERSION = re.compile(r"%%|(%[-+ #0]*\d{0,3}(?:\.\d{1,3})?)(?:hh|h|ll|l|z)?([diuxXoeEfFgGc])")


def _check_print_size(ctx: EvalContext, count: int) -> None:
    if count > MAX_PRINTED_ELEMENTS:
        raise CannotExecute(f"{ctx.op.name} would print over {MAX_PRINTED_ELEMENTS:,} numbers")


def _format_nested(values: Any, depth: int = 1) -> str:
    if not isinstance(values, list):
        return f"{values:g}" if isinstance(values, float) else str(int(values))
    separator = ", \n" + " " * depth if values and isinstance(values[0], list) else ",  "
    return f"[{separator.join(_format_nested(value, depth + 1) for value in values)}]"


def print_memref(ctx: EvalContext, *operands: Array) -> Value:
    if len(operands) != 1 or ctx.op.type != VOID or ctx.evaluator.threads or operands[0].dtype.kind == "c":
        raise CannotExecute(f"@{ctx.attrs['callee']} prints one buffer of real numbers, from the host")
    (x,), transcript = operands, ctx.evaluator.transcript
    _check_print_size(ctx, x.size)
    strides, data = compute_row_major_strides(x.shape), _format_nested(ctx.to_python(x if x.ndim else x[None]))
    layout = f"rank = {x.ndim} offset = 0 sizes = {list(x.shape)} strides = {list(strides)}"
    transcript.printed.append(f"Unranked Memref base@ = 0x0 {layout} data = \n{data}\n")
    transcript.printed_arrays.append(ctx.xp.array(x))
    return ()


dialect.external_functions.add_entry(ExternalFunction(print_memref, prints=True), *PRINTERS)


@dialect.define_op("gpu.printf", attrs=[Attr("format", "string")], traits=EFFECTFUL | Trait.PRINTS)
def _infer_printf_type(op: Op, *values: Type) -> Type:
    for x in values:
        require(isinstance(x, ScalarType) and x.dtype.kind != "complex", f"printf takes real scalars, not {x}")
    expected = sum(match[0] != "%%" for match in CONVERSION.finditer(op.attrs["format"]))
    require(expected == len(values), f"the format has {expected} conversions, but there are {len(values)} values")
    return VOID


def _format_printf(template: str, values: tuple[Any, ...], widths: list[int]) -> str:
    remaining = zip(values, widths)

    def format_conversion(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%"
        (value, bits), letter = next(remaining), match[2]
        if letter not in "eEfFgG" and isinstance(value, float):
            letter = "g"
        elif letter in "uxXoc":
            value %= 1 << (8 if letter == "c" else max(bits, 32))
        return str((match[1] + letter) % value)

    return CONVERSION.sub(format_conversion, template)


@_infer_printf_type.define_eval
def _evaluate_printf(ctx: EvalContext, *values: Array) -> Value:
    """Print in thread order. A GPU may interleave the threads' output in any order."""
    threads, transcript = get_threads(ctx), ctx.evaluator.transcript
    active = threads.get_active_mask()
    columns, count = [threads.broadcast_value(value)[active] for value in values], ctx.to_python(active.sum())
    _check_print_size(ctx, count * max(len(values), 1))
    widths = [ctx.get_operand(index).dtype.bits for index in range(len(values))]
    rows = zip(*map(ctx.to_python, columns)) if columns else [()] * count
    transcript.printed += [_format_printf(ctx.attrs["format"], row, widths) for row in rows]
    transcript.printed_arrays += columns
    return ()


def print_number(ctx: EvalContext, x: Array) -> Value:
    """Print the scalar `x`. An integer is widened to 64 bits, as the runtime's functions take it."""
    transcript = ctx.evaluator.transcript
    _check_print_size(ctx, len(transcript.printed_arrays))
    transcript.printed.append(_format_nested(ctx.to_python(x)))
    transcript.printed_arrays.append(ctx.xp.array(x, None if x.dtype.kind == "f" else "i8"))
    return ()
