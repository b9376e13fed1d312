"""Verdicts on an edit, in a module that is too large to execute, whose effect later instructions may discard."""

import pytest

from tests.compiler.snapshots import SUM, build_hlo, check_snapshots

SIZE = 65536
SQUARE, TALL, WIDE = f"f32[{SIZE},{SIZE}]", f"f32[{SIZE + 4},{SIZE}]", f"f32[{SIZE},{SIZE + 4}]"
PRODUCT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
ROW_FUNCTIONS = {
    "elementwise chain": [
        *(f"p{index + 1} = {TALL} sine(p{index})" for index in range(40)),
        f"result = {TALL} copy(p40)",
    ],
    "product": [f"result = {TALL} dot(p0, x), {PRODUCT}"],
    "normalized product": [
        f"squares = {TALL} multiply(p0, p0)",
        f"sums = f32[{SIZE + 4}] reduce(squares, zero), dimensions={{1}}, to_apply=sum",
        f"scales = {TALL} broadcast(sums), dimensions={{0}}",
        f"normalized = {TALL} divide(p0, scales)",
        f"result = {TALL} dot(normalized, x), {PRODUCT}",
    ],
}


def build_snapshot(value, *lines):
    return build_hlo("zero = f32[] constant(0)", f"value = f32[] constant({value})", *lines, type=SQUARE, others=SUM)


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
@pytest.mark.parametrize(("row_count", "verdict"), [(SIZE, "agrees"), (SIZE + 1, "diverges")])
def test_edit_of_rows_that_a_distant_slice_discards(name, row_count, verdict):
    lines = (
        f"p0 = {TALL} pad(x, value), padding=0_4x0_0",
        *ROW_FUNCTIONS[name],
        f"rows = f32[{row_count},{SIZE}] slice(result), slice={{[0:{row_count}], [0:{SIZE}]}}",
        f"y = f32[{row_count},{SIZE}] dot(rows, x), {PRODUCT}",
    )
    assert check_snapshots(build_snapshot(1, *lines), build_snapshot(2, *lines))["verdict"] == verdict


def test_edit_of_rows_that_a_product_sums_before_a_slice_diverges():
    lines = (
        f"padded = {TALL} pad(x, value), padding=0_4x0_0",
        f"other = {WIDE} parameter(1)",
        f"product = T dot(other, padded), {PRODUCT}",
        f"y = f32[16,{SIZE}] slice(product), slice={{[0:16], [0:{SIZE}]}}",
    )
    assert check_snapshots(build_snapshot(1, *lines), build_snapshot(2, *lines))["verdict"] == "diverges"


@pytest.mark.parametrize(("other_value", "verdicts"), [(0, {"agrees", "unchecked"}), (3, {"diverges"})])
def test_edit_of_padding_that_zeros_multiply(other_value, verdicts):
    lines = (
        f"other_value = f32[] constant({other_value})",
        f"left = {WIDE} pad(x, other_value), padding=0_0x0_4",
        f"right = {TALL} pad(x, value), padding=0_4x0_0",
        f"product = T dot(left, right), {PRODUCT}",
        "y = T sine(product)",
    )
    assert check_snapshots(build_snapshot(1, *lines), build_snapshot(2, *lines))["verdict"] in verdicts


@pytest.mark.parametrize(("end", "verdict"), [(99_999, "agrees"), (100_001, "diverges")])
def test_edit_of_a_start_index_that_only_generated_offsets_clamp(end, verdict):
    def build_window(end):
        return build_hlo(
            "step = s32[] constant(-3125)",
            "offset0 = s32[] add(step, step)",
            *(f"offset{index + 1} = s32[] add(offset{index}, offset{index})" for index in range(4)),
            f"end = s32[] constant({end})",
            "start = s32[] add(end, offset4)",
            "first = s32[] constant(0)",
            f"y = f32[{SIZE - 2},{SIZE}] dynamic-slice(x, start, first), dynamic_slice_sizes={{{SIZE - 2},{SIZE}}}",
            type=SQUARE,
        )

    assert check_snapshots(build_window(100_000), build_window(end))["verdict"] == verdict
