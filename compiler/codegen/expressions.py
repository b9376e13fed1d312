"""Translates `arith` and `math` to C++ expressions with the evaluator's semantics and no undefined behavior.

All text comes from the tables here or from numbers, and none from the module.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.dialects.mlir.arith import CASTS
from passlens.compiler.errors import Declined
from passlens.compiler.ir import DType, Op
from passlens.compiler.ir.dtypes import BF16, F16, F32, F64, HLO_DTYPES, INDEX, PRED, S32

from .range_analysis import Range, compute_exact_range

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {
    **{HLO_DTYPES[f"s{bits}"]: "signed " * (bits == 8) + name for bits, name in _INTEGERS.items()},
    **{HLO_DTYPES[f"u{bits}"]: f"unsigned {name}".removesuffix(" int") for bits, name in _INTEGERS.items()},
    PRED: "bool",
    INDEX: "long long",
    F16: "__half",
    BF16: "__nv_bfloat16",
    F32: "float",
    F64: "double",
}
_LIBM_NAMES = "ceil floor round trunc sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh"
_LIBM_NAMES += " asin acos atan atan2 asinh acosh atanh erf erfc fma copysign"
_FUNCTIONS = {f"math.{name}": name for name in _LIBM_NAMES.split()}
_FUNCTIONS |= {"math.absf": "fabs", "math.roundeven": "rint", "math.powf": "pow", "arith.remf": "fmod"}
_FLOAT_TEMPLATES = {"addf": "{} + {}", "subf": "{} - {}", "mulf": "{} * {}", "divf": "{} / {}", "negf": "-{}"}
for _side in ("max", "min"):
    _FLOAT_TEMPLATES |= dict.fromkeys((f"{_side}f", f"{_side}imumf"), _side + "imum({}, {})")
    _FLOAT_TEMPLATES[f"{_side}numf"] = _side + "_number({}, {})"
_HALF_INTRINSICS = {"addf": "__hadd_rn", "subf": "__hsub_rn", "mulf": "__hmul_rn"}
_WRAPPING = {"addi": "+", "subi": "-", "muli": "*"}
_BITWISE = {"andi": "&", "ori": "|", "xori": "^"}
_EXACT = {**_WRAPPING, "divsi": "/", "divui": "/", "remsi": "%", "remui": "%"}
_INTEGER_TEMPLATES = {
    "div": "safe_divide<{type}>({0}, {1})",
    "rem": "safe_remainder<{type}>({0}, {1})",
    "ceildiv": "rounded_divide<{type}>({0}, {1}, 1)",
    "floordiv": "rounded_divide<{type}>({0}, {1}, -1)",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNORDERED = {"ult": ">=", "ule": ">", "ugt": "<=", "uge": "<"}
_FLOAT_PREDICATES = {
    **{f"o{name}": f"{{0}} {sign} {{1}}" for name, sign in _RELATIONS.items()},
    **{name: f"!({{0}} {sign} {{1}})" for name, sign in _UNORDERED.items()},
    "one": "{0} < {1} || {0} > {1}",
    "ueq": "!({0} < {1} || {0} > {1})",
    "une": "{0} != {1}",
    "ord": "{0} == {0} && {1} == {1}",
    "uno": "{0} != {0} || {1} != {1}",
    "true": "true",
    "false": "false",
}


class Scalar(NamedTuple):
    text: str
    dtype: DType
    known_range: Range | None = None

    @property
    def range(self) -> Range:
        return self.known_range or Range.from_dtype(self.dtype)

    @property
    def type(self) -> str:
        """The C++ type. An index is 32 bits wide if its range is known to fit."""
        return get_c_type(S32 if self.dtype is INDEX and self.range.fits_in() else self.dtype)

    def format_cast(self, type: str) -> str:
        """Return the expression converted to the C++ type `type`."""
        return self.text if self.type == type else f"({type}){self.text}"


def get_c_type(dtype: DType) -> str:
    """Return the C++ type for `dtype`, or decline if kernels do not support it."""
    if dtype not in _TYPES:
        raise Declined(f"CUDA kernels do not compute in {dtype.name}")
    return _TYPES[dtype]


def _get_integer_dtype(dtype: DType, is_unsigned: bool, min_bits: int = 8) -> DType:
    return HLO_DTYPES[f"{'u' if is_unsigned else 's'}{max(dtype.bits, min_bits)}"]


def _format_float(value: float, dtype: DType) -> str:
    if math.isfinite(value):
        text = repr(value) if dtype is F64 else f"{np.float32(value)!s}f"
    else:
        text = "__int_as_float(0x7fc00000)" if math.isnan(value) else "-" * (value < 0) + "INF"
        text = f"(double){text}" if dtype is F64 else text
    return f"{get_c_type(dtype)}({text})" if dtype.bits < 32 else f"({text})" if text[0] == "-" else text


def create_literal(value: Any, dtype: DType) -> Scalar:
    """Return the C++ literal for `value` of `dtype`."""
    type = get_c_type(dtype)
    if dtype is PRED:
        return Scalar(str(bool(value)).lower(), dtype)
    if dtype.kind == "float":
        return Scalar(_format_float(float(value), dtype), dtype)
    number = Scalar(f"({int(value)})" if value < 0 else str(int(value)), dtype, Range.from_value(int(value)))
    if abs(int(value)) > S32.limits[1]:
        return number._replace(text=f"({number.type}){int(value) % (1 << 64):#x}ull")
    return number if number.type == "int" else number._replace(text=f"({type}){number.text}")


def _promote_half(x: Scalar) -> str:
    return {F16: f"float({x.text})", BF16: f"widen_bf16({x.text})"}.get(x.dtype, x.text)


def _cast_sign(x: Scalar, is_unsigned: bool) -> str:
    """Return the signless integer `x` as unsigned or signed. A signed true is -1."""
    if x.dtype is PRED:
        return x.text if is_unsigned else f"(-{x.text})"
    return x.format_cast(get_c_type(_get_integer_dtype(x.dtype, True) if is_unsigned else x.dtype))


def _truncate_to_dtype(text: str, dtype: DType) -> str:
    return f"({text}) & 1" if dtype is PRED else f"({get_c_type(dtype)})({text})"


def _format_float_op(op: Op, operands: Sequence[Scalar]) -> str:
    name, is_half = op.kind.removeprefix("arith."), op.dtype.bits < 32
    if is_half and name in _HALF_INTRINSICS:
        return f"{_HALF_INTRINSICS[name]}({operands[0].text}, {operands[1].text})"
    arguments = [_promote_half(x) for x in operands]
    if op.kind in _FUNCTIONS:
        text = f"{_FUNCTIONS[op.kind]}{'f' * (op.dtype is not F64)}({', '.join(arguments)})"
    elif name == "divf" and op.dtype is BF16:
        text = f"divide_bf16({', '.join(arguments)})"
    elif name in _FLOAT_TEMPLATES:
        text = _FLOAT_TEMPLATES[name].format(*arguments)
    else:
        raise Declined(f"there is no CUDA for {op.kind}")
    return f"{get_c_type(op.dtype)}({text})" if is_half else text


def _format_integer_op(op: Op, operands: Sequence[Scalar]) -> str:
    name, dtype, (a, b) = op.kind.partition(".")[2], op.dtype, (operands[0], operands[-1])
    bits, unsigned_type = max(dtype.bits, 8), get_c_type(_get_integer_dtype(dtype, True, 32))
    if name in _BITWISE:
        return f"{a.text} {_BITWISE[name]} {b.text}"
    if name in _WRAPPING:
        text = f"{a.format_cast(unsigned_type)} {_WRAPPING[name]} {b.format_cast(unsigned_type)}"
        return text if unsigned_type == get_c_type(dtype) else _truncate_to_dtype(text, dtype)
    if name[:-2] in _INTEGER_TEMPLATES:
        is_unsigned = name.endswith("ui")
        type = get_c_type(_get_integer_dtype(dtype, is_unsigned or dtype.kind == "uint"))
        text = _INTEGER_TEMPLATES[name[:-2]].format(_cast_sign(a, is_unsigned), _cast_sign(b, is_unsigned), type=type)
    elif dtype is PRED:
        raise Declined(f"there is no CUDA for {op.kind} on i1")
    elif name in ("shli", "shrui"):
        operator = "<<" if name == "shli" else ">>"
        text = f"{_cast_sign(b, True)} < {bits} ? ({unsigned_type}){_cast_sign(a, True)} {operator} {b.text} : 0"
    elif name == "shrsi":
        signed = a.format_cast(get_c_type(_get_integer_dtype(dtype, False)))
        text = f"{signed} >> ({_cast_sign(b, True)} < {bits} ? {b.text} : {bits - 1})"
    elif name == "absi":
        text = f"{a.text} < 0 ? 0 - {a.format_cast(unsigned_type)} : {a.format_cast(unsigned_type)}"
    elif name in ("ctpop", "ctlz"):
        text = (
            f"__popcll({_cast_sign(a, True)})" if name == "ctpop" else f"__clzll({_cast_sign(a, True)}) - {64 - bits}"
        )
    else:
        raise Declined(f"there is no CUDA for {op.kind}")
    return _truncate_to_dtype(text, dtype)


def _format_cast_op(op: Op, x: Scalar) -> str:
    (source, target, is_unsigned), dtype = CASTS[op.kind], op.dtype
    text = _promote_half(x) if source == "float" else _cast_sign(x, is_unsigned)
    if target == "float":
        if dtype.bits < 32 and x.dtype not in (F16, BF16, F32):
            text = f"float({text})"
        return text if dtype is F32 and x.dtype in (F16, BF16) else f"{get_c_type(dtype)}({text})"
    if source == "float":
        int_dtype = _get_integer_dtype(dtype, is_unsigned)
        text = f"saturate({text}, {', '.join(create_literal(bound, int_dtype).text for bound in int_dtype.limits)})"
    return _truncate_to_dtype(text, dtype)


def _compare_integers(predicate: str, a: Scalar, b: Scalar) -> str:
    needs_no_cast = a.dtype is not PRED and (predicate[0] != "u" or min(a.range.low, b.range.low) >= 0)
    left, right = (x.text if needs_no_cast else _cast_sign(x, predicate[0] == "u") for x in (a, b))
    return f"{left} {_RELATIONS[predicate[-2:]]} {right}"


def translate_op(op: Op, operands: Sequence[Scalar]) -> Scalar:
    """Return the C++ expression for the scalar operation `op` on `operands`, with its range if that is known."""
    dtype = op.dtype
    if dtype.is_integer and all(x.dtype.is_integer for x in operands):
        known, name = compute_exact_range(op, [x.range for x in operands]), op.kind.removeprefix("arith.")
        result = Scalar("", dtype, known)
        if known and name in _EXACT:
            first = operands[0].text if result.type == "int" else operands[0].format_cast(result.type)
            return result._replace(text=f"{first} {_EXACT[name]} {operands[1].text}")
        if known and len(operands) == 1:
            return result._replace(text=operands[0].format_cast(result.type))
        if known:
            return result._replace(text=_INTEGER_TEMPLATES[name[:3]].format(*(x.text for x in operands)))
    if op.kind == "arith.select":
        text = "{} ? {} : {}".format(*(x.text for x in operands))
    elif op.kind == "arith.cmpf":
        text = _FLOAT_PREDICATES[op.attrs["predicate"]].format(*map(_promote_half, operands))
    elif op.kind == "arith.cmpi":
        text = _compare_integers(op.attrs["predicate"], *operands)
    elif op.kind == "arith.bitcast":
        text = f"bit_cast<{get_c_type(dtype)}>({operands[0].format_cast(get_c_type(operands[0].dtype))})"
    elif op.kind in CASTS:
        text = _format_cast_op(op, *operands)
    else:
        text = (_format_float_op if dtype.kind == "float" else _format_integer_op)(op, operands)
    return Scalar(text, dtype)
