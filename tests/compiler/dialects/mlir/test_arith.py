"""`arith` and `math`, against MLIR's own constant folder."""

import itertools

import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.dialects.mlir.arith import PREDICATES
from passlens.compiler.errors import InputError
from tests.mlir_tools import GENERIC, assert_evaluates_to, run_mlir_opt
from tests.support import evaluate_module

INTEGERS = {"i1": (0, 1), "i8": (-127, -7, -1, 0, 2, 127), "i64": (-(1 << 62) - 3, -1, 5, (1 << 63) - 1)}
FLOATS = ("-2.5", "-0.0", "0.0", "0.3", "1.5", "0x7F800000", "0x7FC00000")


def assert_matches_constant_folding(cases):
    """Each case is an operation with `{}` for its operands, its result's type, and the operands as constants."""
    lines, types = [], []
    for number, (form, type, constants) in enumerate(cases):
        names = [f"%c{number}_{index}" for index in range(len(constants))]
        lines += [f"{name} = arith.constant {constant}" for name, constant in zip(names, constants)]
        lines.append(f"%r{number} = {form.format(*names)}")
        types.append(type)
    results, listed = ", ".join(f"%r{number}" for number in range(len(types))), ", ".join(types)
    text = "\n".join([f"func.func @main() -> ({listed}) {{", *lines, f"return {results} : {listed}", "}"])
    evaluated, folded = evaluate_module(text), run_mlir_opt(format_module(parse_module(text)), "--canonicalize").stdout
    assert sum(" = " in line and "arith.constant" not in line for line in folded.splitlines()) < len(types) / 2
    for other in (folded, run_mlir_opt(text, GENERIC).stdout):
        for case, actual, expected in zip(cases, evaluated, evaluate_module(other), strict=True):
            if actual.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=str(case))
            else:
                assert actual == expected, case


def build_binary_cases(forms, type, result, lhs_values, rhs_values):
    pairs = list(itertools.product(lhs_values, rhs_values))
    return [
        (f"{form} {{}}, {{}} : {type}", result, [f"{x} : {type}" for x in pair]) for form in forms for pair in pairs
    ]


@pytest.mark.parametrize("type", INTEGERS)
def test_integer_operations_match_constant_folding(type):
    values = INTEGERS[type]
    total = "addi subi muli andi ori xori maxsi minsi maxui minui"
    cases = build_binary_cases([f"arith.{name}" for name in total.split()], type, type, values, values)
    cases += build_binary_cases(
        [f"arith.cmpi {name}," for name in PREDICATES["arith.cmpi"]], type, "i1", values, values
    )
    if type != "i1":
        dividing = "divsi divui remsi remui floordivsi ceildivsi ceildivui"
        cases += build_binary_cases(
            [f"arith.{name}" for name in dividing.split()], type, type, values, filter(None, values)
        )
        cases += build_binary_cases(["arith.shli", "arith.shrsi", "arith.shrui"], type, type, values, (0, 1, 7))
        cases += [
            (f"math.{f} {{}} : {type}", type, [f"{x} : {type}"]) for f in ("absi", "ctlz", "ctpop") for x in values
        ]
    assert_matches_constant_folding(cases)


def test_float_operations_match_constant_folding():
    binary = "addf subf mulf divf remf maximumf minimumf maxnumf minnumf"
    forms = [*(f"arith.{name}" for name in binary.split()), "math.powf", "math.atan2", "math.copysign"]
    cases = build_binary_cases(forms, "f32", "f32", FLOATS, FLOATS[:1] + FLOATS[3:])
    cases += build_binary_cases(
        [f"arith.cmpf {name}," for name in PREDICATES["arith.cmpf"]], "f32", "i1", FLOATS, FLOATS
    )
    unary = "absf ceil floor round roundeven trunc sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan tanh atan erf"
    cases += [(f"math.{name} {{}} : f32", "f32", [f"{x} : f32"]) for name in unary.split() for x in FLOATS]
    cases += [(f"math.{name} {{}} : f32", "i1", [f"{x} : f32"]) for name in ("isnan", "isfinite") for x in FLOATS]
    assert_matches_constant_folding(cases)


def test_casts_match_constant_folding():
    casts = [
        *((name, "i8", to, INTEGERS["i8"]) for name, to in (("extsi", "i32"), ("extui", "i32"), ("trunci", "i1"))),
        *((name, "i8", to, INTEGERS["i8"]) for name, to in (("sitofp", "f32"), ("uitofp", "f16"))),
        *((name, "i8", "index", INTEGERS["i8"]) for name in ("index_cast", "index_castui")),
        *((name, "i1", "i32", (0, 1)) for name in ("extsi", "extui")),
        ("fptosi", "f32", "i8", FLOATS[:5]),
        ("fptoui", "f32", "i8", ("0.3", "200.7")),
        ("bitcast", "f32", "i32", FLOATS),
        ("truncf", "f32", "bf16", FLOATS),
    ]
    assert_matches_constant_folding(
        [(f"arith.{f} {{}} : {a} to {b}", b, [f"{x} : {a}"]) for f, a, b, values in casts for x in values]
    )


@pytest.mark.parametrize("bits", [8, 64])
def test_extended_arithmetic_returns_carry_and_high_bits(bits):
    t = f"i{bits}"
    text = f"""func.func @main(%x: {t}, %y: {t}) -> (i1, {t}, {t}) {{
      %sum, %carry = arith.addui_extended %x, %y : {t}, i1
      %a, %signed = arith.mulsi_extended %x, %y : {t}
      %b, %unsigned = arith.mului_extended %x, %y : {t}
      return %carry, %signed, %unsigned : i1, {t}, {t}
    }}"""
    for x, y in itertools.product(INTEGERS[t], repeat=2):
        carry, signed, unsigned = map(int, evaluate_module(text, *np.array([x, y], f"int{bits}")))
        a, b = x % (1 << bits), y % (1 << bits)
        assert (carry, signed, unsigned % (1 << bits)) == (a + b >> bits, x * y >> bits, a * b >> bits)


def test_bf16_tensor_arithmetic_with_fastmath_rounds():
    text = """func.func @main(%x: tensor<?xbf16>, %y: tensor<?xbf16>) -> tensor<?xbf16> {
      %less = arith.cmpf olt, %x, %y : tensor<?xbf16>
      %sum = arith.addf %x, %y fastmath<nnan,contract> : tensor<?xbf16>
      %r = arith.select %less, %sum, %x : tensor<?xi1>, tensor<?xbf16>
      return %r : tensor<?xbf16>
    }"""
    assert_evaluates_to(text, [np.float32([1, 3]), np.float32([256, 2])], [256, 3])


def test_wrong_operand_type_is_rejected_with_position():
    with pytest.raises(InputError, match=r":2:3: arith\.addf does not take i32"):
        parse_module("func.func @f(%x: i32) {\n  %y = arith.addf %x, %x : i32\n  return\n}")
