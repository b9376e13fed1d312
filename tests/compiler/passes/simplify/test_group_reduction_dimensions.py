import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_preserves_values


def format_tensor_type(shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}f32>"


@st.composite
def draw_reduction_module(draw):
    dialect = draw(st.sampled_from(["stablehlo", "mhlo"]))
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=5))
    declared = ["?" if draw(st.integers(0, 4)) == 0 else size for size in shape]
    reduced = sorted(draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
    x, y = format_tensor_type(declared), format_tensor_type(size for d, size in enumerate(declared) if d not in reduced)
    combiner, init = draw(st.sampled_from(["add", "multiply", "maximum"])), draw(st.sampled_from([0.0, 1.0, -2.5]))
    module = f"""func.func @main(%x: {x}) -> {y} {{
      %init = {dialect}.constant dense<{init}> : tensor<f32>
      %y = {dialect}.reduce(%x init: %init) applies {dialect}.{combiner} across dimensions = {reduced}
          : ({x}, tensor<f32>) -> {y}
      return %y : {y}
    }}"""
    return module, np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("prefers_columns", ["true", "false"])
@given(draw_reduction_module())
def test_result_is_equivalent_row_or_column_reduction(prefers_columns, reduction):
    module, x = reduction
    grouped = assert_preserves_values(
        module, f"group-reduction-dimensions{{prefer-columns-reductions={prefers_columns}}}", x
    )
    body = grouped.entries[0].body
    for op in body.ops:
        if op.kind == "reduce" and op.tensor.is_static:
            assert len(op.attrs["dimensions"]) == 1 and len(body.by_name[op.operands[0]].shape) <= 2
