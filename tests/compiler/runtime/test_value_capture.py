import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.errors import CannotExecute
from passlens.compiler.runtime.execution.value_capture import capture_value
from tests.support import WITHOUT_TF32, apply_passes

DOUBLING = """HloModule doubling
small {
  seen = f32[] parameter(0)
  limit = f32[] constant(20)
  ROOT below = pred[] compare(seen, limit), direction=LT
}
double {
  carried = f32[] parameter(0)
  ROOT twice = f32[] add(carried, carried)
}
ENTRY main {
  start = f32[] parameter(0)
  ROOT loop = f32[] while(start), condition=small, body=double
}"""
CHAIN = """HloModule chain
ENTRY main {
  x = f32[64] parameter(0)
  exp = f32[64] exponential(x)
  ROOT square = f32[64] multiply(exp, exp)
}"""
X = np.linspace(-1, 1, 64, dtype=np.float32)


@pytest.mark.parametrize(
    ("name", "iteration", "expected"), [("twice", 0, 6), ("twice", 1, 12), ("twice", 9, 24), ("carried", 2, 12)]
)
def test_value_is_captured_in_requested_iteration(name, iteration, expected):
    assert capture_value(parse_module(DOUBLING), name, WITHOUT_TF32, [np.float32(3)], iteration=iteration) == (
        [expected],
        3,
        [()],
    )


def test_unexecuted_instruction_raises():
    with pytest.raises(CannotExecute, match="does not run"):
        capture_value(parse_module(DOUBLING), "twice", WITHOUT_TF32, [np.float32(30)])


def test_fused_value_is_captured_in_float64():
    (value,), *_ = capture_value(apply_passes(CHAIN, "fusion"), "exp", WITHOUT_TF32, [X], is_float64=True)
    np.testing.assert_allclose(value, np.exp(X.astype(np.float64)), rtol=1e-14, strict=True)


def test_kernel_value_is_its_written_buffer():
    lowered = apply_passes(CHAIN, "optimize,lower")
    (kernel,) = (op.name for op in lowered.iter_ops() if op.kind == "gpu.launch")
    (value,), *_ = capture_value(lowered, kernel, WITHOUT_TF32, [X])
    np.testing.assert_allclose(value, np.exp(2 * X), rtol=1e-6)
