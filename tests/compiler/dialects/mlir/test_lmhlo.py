import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.errors import InputError
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.support import evaluate_module

OUTPUT = "{lmhlo.output_index = dense<0> : tensor<1xi64>}"
MATRICES = "lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]"


def build_gemm(
    shapes=("2x3", "3x2", "2x2"),
    numbers=MATRICES,
    attributes=("", "", OUTPUT),
    alpha=1.0,
    beta=0.0,
    extra_attributes="",
):
    types = [f"memref<{shape}xf32>" for shape in shapes]
    params = ", ".join(f"%{name}: {type} {attribute}" for name, type, attribute in zip("abc", types, attributes))
    return f"""func.func @main({params}) {{
      "lmhlo_gpu.gemm"(%a, %b, %c) {{alpha_real = {alpha} : f64, alpha_imag = 0.0 : f64, beta = {beta} : f64,
        dot_dimension_numbers = #mhlo.dot<{numbers}>{extra_attributes}}} : ({", ".join(types)}) -> ()
      "lmhlo.terminator"() : () -> ()
    }}"""


def create_integer_valued_array(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


def test_gemm_applies_alpha_and_beta():
    a, b, c = create_integer_valued_array(2, 3), create_integer_valued_array(3, 2), create_integer_valued_array(2, 2)
    source = build_gemm(attributes=("", "", ""), alpha=2.0, beta=0.5)
    for text in (source, format_module(parse_module(source))):
        np.testing.assert_array_equal(*evaluate_module(text, a, b, c), 2 * a @ b + c / 2)


def test_gemm_with_zero_beta_does_not_read_output():
    a, b = create_integer_valued_array(2, 3), create_integer_valued_array(3, 2)
    np.testing.assert_array_equal(
        *evaluate_module(build_gemm(attributes=("", "", "")), a, b, np.full((2, 2), np.nan, "f4")), a @ b
    )


def test_input_order_follows_lmhlo_params():
    a, b = create_integer_valued_array(2, 3), create_integer_valued_array(3, 2)
    source = build_gemm(attributes=("{lmhlo.params = 1 : index}", "{lmhlo.params = 0 : index}", OUTPUT))
    np.testing.assert_array_equal(*evaluate_module(source, b, a), a @ b)


def test_gemm_handles_batch_and_transposed_operands():
    a, b = create_integer_valued_array(4, 3, 2), create_integer_valued_array(4, 5, 3)
    numbers = "lhs_batching_dimensions = [0], rhs_batching_dimensions = [0], "
    numbers += "lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [2]"
    np.testing.assert_array_equal(*evaluate_module(build_gemm(("4x3x2", "4x5x3", "4x2x5"), numbers), a, b), a.mT @ b.mT)


@pytest.mark.parametrize(
    ("target", "precision", "rounds"), [(70, "DEFAULT", False), (80, "DEFAULT", True), (90, "HIGHEST", False)]
)
def test_operands_round_to_the_nearest_tf32_from_sm_80_unless_the_precision_is_highest(target, precision, rounds):
    below_three = np.float32([[3 - 2**-12]])
    source = build_gemm(
        ["1x1"] * 3, extra_attributes=f", precision_config = [#mhlo<precision {precision}>, #mhlo<precision DEFAULT>]"
    )
    (product,) = evaluate_module(source, below_three, np.float32([[1]]), platform=Platform(target=target))
    assert product == (3 if rounds else below_three)


def test_wrong_output_shape_is_rejected():
    with pytest.raises(InputError, match=r"the product has the shape \[2, 2\]"):
        parse_module(build_gemm(("2x3", "3x2", "2x3")))
