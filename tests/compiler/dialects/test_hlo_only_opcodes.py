import numpy as np
import pytest

from passlens.compiler.errors import InputError
from tests.compiler.dialects.helpers import build_hlo_entry, build_mlir_main, evaluate_to_lists, execute_text


def test_stochastic_convert_rounds_away_from_zero_below_the_fraction(platform):
    text = build_hlo_entry("r = s8[8] stochastic-convert(f32[8] parameter(0), u32[8] parameter(1))")
    x = np.float32([1.25, 1.25, -1.25, -1.25, 3, 127.5, -np.inf, np.nan])
    bits = np.uint32([2**30 - 1, 2**30, 2**30 - 1, 2**30, 0, 0, 0, 0])
    assert evaluate_to_lists(text, x, bits, platform=platform) == [[2, 1, -2, -1, 3, 127, -128, 0]]


def test_stochastic_convert_rejects_bits_of_another_width():
    with pytest.raises(InputError, match=r"the random bits u16\[2\] must be unsigned, with the width and shape of f32"):
        execute_text(build_hlo_entry("r = s8[2] stochastic-convert(f32[2] parameter(0), u16[2] parameter(1))"))


def test_global_rng_state_starts_as_in_xla(platform):
    assert evaluate_to_lists(build_hlo_entry("r = u64[2] rng-get-and-update-state(), delta=4"), platform=platform) == [
        [0x7012395, 0]
    ]


def test_three_fry_ignores_words_after_the_counter():
    def generate_bits(state):
        size = len(state)
        line = f"r = (u64[{size}], u32[4]) rng-bit-generator(u64[{size}] parameter(0)), algorithm=rng_three_fry"
        return evaluate_to_lists(build_hlo_entry(line), np.uint64(state))

    state, bits = generate_bits([5, 6])
    assert generate_bits([5, 6, 7, 8]) == [[*state, 7, 8], bits]


def test_scaled_dot_multiplies_blocks_and_ignores_scalar_scales(platform):
    text = build_hlo_entry(
        "r = f32[1,1] scaled-dot(f32[1,4] constant({{1, 2, 3, 4}}), f32[4,1] constant({{1}, {1}, {1}, {1}}), "
        "f32[1,2] constant({{10, 100}}), f32[] constant(1)), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    )
    assert evaluate_to_lists(text, platform=platform) == [[[730]]]


def exchange_rows(*second_ranges):
    """Return a module in which two replicas send two ranges to each other and two to themselves."""
    operands = [
        ([1, 2, 3, 4], [0] * 5, [0, 1, 1, 3], [1, 0, 2, 1], [4, 0, 0, 2], [1, 0, 1, 1]),
        ([5, 6, 7, 8], [0] * 5, *second_ranges),
    ]
    lines, types = [], ["i32[4]", "i32[5]", *["i32[4]"] * 4]
    for replica, arrays in enumerate(operands):
        lines += [f"%c{replica}{n} = stablehlo.constant dense<{x}> : {types[n]}" for n, x in enumerate(arrays)]
    names, signature = ", ".join(line.split()[0] for line in lines), ", ".join(types)
    parameters = [f"%p{n}" for n in range(6)]
    return build_mlir_main(
        "\n".join(lines)
        + f"""
        %r:2 = "interpreter.run_parallel"({names}) {{programs = [[@f], [@f]]}}
          : ({signature}, {signature}) -> (i32[5], i32[5])
        return %r#0, %r#1 : i32[5], i32[5]""",
        rest=f"""func.func private @f({", ".join(map(": ".join, zip(parameters, types)))}) -> i32[5] {{
          %r = "mhlo.ragged_all_to_all"({", ".join(parameters)}) {{replica_groups = dense<[[0, 1]]> : i64[1,2]}}
            : ({signature}) -> i32[5]
          return %r : i32[5] }}""",
    )


def test_ragged_all_to_all_writes_ranges_at_the_senders_offsets():
    text = exchange_rows([0, 1, 2, 3], [1, 1, 0, 1], [1, 0, 0, 4], [2, 1, 0, 1])
    assert evaluate_to_lists(text) == [[6, 5, 0, 0, 1], [2, 3, 4, 0, 8]]


def test_ragged_all_to_all_reports_range_out_of_bounds():
    text = exchange_rows([0, 1, 2, 3], [1, 1, 0, 1], [1, 0, 0, 5], [2, 1, 0, 1])
    assert "sends 1 rows from 3 to 5, which is out of bounds" in execute_text(text).missing.reason
