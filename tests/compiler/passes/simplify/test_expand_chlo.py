import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_preserves_values

ELEMENTS = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0, np.inf, -np.inf, np.nan]) | st.floats(-1, 1, width=32)
ROWS = st.lists(ELEMENTS, min_size=6, max_size=6).map(np.float32)
X = "tensor<6xf32>"


def assert_expands(body, result, x, **options):
    module = f"func.func @main(%x: {X}) -> ({result}) {{\n{body} : {result}\n}}"
    expanded = assert_preserves_values(module, "expand-chlo", x, **options)
    assert not any(op.kind.startswith(("chlo", "topk", "asin", "acos", "atanh")) for op in expanded.iter_ops())


@pytest.mark.parametrize("name", ["square", "atan", "asin", "acos", "atanh", "is_inf", "is_pos_inf", "is_neg_inf"])
@given(ROWS)
def test_expansion_preserves_values(name, x):
    result = "tensor<6xi1>" if name.startswith("is_") else X
    assert_expands(f"%y = chlo.{name} %x : {X} -> {result}\nreturn %y", result, x)


@given(ROWS, st.integers(1, 6))
def test_top_k_expansion_preserves_tie_order(x, k):
    result = f"tensor<{k}xf32>, tensor<{k}xi32>"
    assert_expands(f"%v, %i = chlo.top_k(%x, k = {k}) : {X} -> ({result})\nreturn %v, %i", result, x, exactly=True)
