import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passlens.compiler.asm import format_module
from tests.compiler.launches import (
    ALL_REDUCE_IN_LOOP,
    BLOCKS,
    REDUCTIONS,
    create_all_reduce_case,
    create_iota_inputs,
    create_launch_module,
)
from tests.support import apply_passes, assert_preserves_values, evaluate_module, trace_passes

PASS = "all-reduce-to-shuffles"


@pytest.mark.parametrize(("dtype", "kind"), REDUCTIONS)
@settings(max_examples=settings().max_examples // 4)
@given(BLOCKS, st.booleans(), st.booleans())
def test_every_thread_gets_block_total(dtype, kind, block, is_uniform, has_constant_sizes):
    source, inputs, expected = create_all_reduce_case(
        dtype, kind, block, is_uniform, has_constant_sizes=has_constant_sizes
    )
    lowered = format_module(apply_passes(source, PASS))
    assert "gpu.shuffle" in lowered and "gpu.all_reduce" not in lowered
    for text in (source, lowered):
        np.testing.assert_array_equal(*evaluate_module(text, *inputs), expected, strict=True)


@given(BLOCKS)
def test_all_reduces_in_loop_preserve_values(block):
    source, inputs = create_launch_module(ALL_REDUCE_IN_LOOP, block, 2), create_iota_inputs(2, np.prod(block))
    assert "gpu.all_reduce" not in format_module(assert_preserves_values(source, PASS, *inputs, exactly=True))
    assert trace_passes(source, "lower", *inputs)["verdict"] == "agrees"
