"""Observed outputs of the real XLA:CPU where several results are valid, and faults that those must not excuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.compiler.snapshots import check_snapshots

RANDOM = np.random.default_rng(0)
MATRIX, TIED = RANDOM.standard_normal((6, 6), np.float32), np.float32(RANDOM.integers(0, 3, 3000))
NEAR_TIE = np.float32([3, 2, 1, 1, np.nextafter(np.float32(3), 4)])


def check_execution(function, x, edit=lambda output: output):
    """Return the verdict on the compiled `function` of `x`, with `edit` applied to its observed output."""
    compiled = jax.jit(function).lower(x).compile()
    return check_snapshots(compiled.as_text(), inputs=[x], observed=[edit(np.array(compiled(x)))])["verdict"]


def replace_first(value):
    def edit_output(output):
        output.flat[0] = value
        return output

    return edit_output


def compute_polar_factor(x):
    left, _, adjoint = jnp.linalg.svd(x)
    return left @ adjoint


def find_smallest(x):
    return jnp.argsort(x, stable=False)[:5]


CASES = {
    "polar factor": (compute_polar_factor, MATRIX, lambda y: y * 1.001, "backend"),
    "eigenvectors": (lambda x: jnp.linalg.eigh(x + x.T)[1], MATRIX, lambda y: y * 1.001, "unchecked"),
    "rounding edge": (lambda x: (x * 10).astype("i4"), np.float32([0.7, 0.9]), replace_first(9), "backend"),
    "near tie": (lambda x: jnp.argmax(jnp.exp(x)), NEAR_TIE, replace_first(2), "backend"),
    "overflow": (lambda x: x * x, np.float32([1e30, 2]), replace_first(7), "unchecked"),
    "large groups of ties": (lambda x: jnp.argsort(x, stable=False), TIED, lambda y: y[::-1], "backend"),
    "index outside the tie": (find_smallest, TIED, replace_first(np.argmax(TIED)), "backend"),
    "repeated index": (find_smallest, TIED, lambda y: y[[1, 1, 2, 3, 4]], "backend"),
    "invalid conversion": (lambda x: x.astype("i4"), np.float32([1.5, 1e20]), replace_first(9), "backend"),
}


@pytest.mark.parametrize("name", CASES)
def test_real_output_agrees_and_wrong_one_does_not(name):
    function, x, edit, verdict = CASES[name]
    assert (check_execution(function, x), check_execution(function, x, edit)) == ("agrees", verdict)


@pytest.mark.parametrize(
    ("function", "x", "edit"),
    [
        (lambda x: jnp.linalg.svd(x)[0], MATRIX, lambda y: y * np.float32([1, -1, -1, 1, -1, 1])),
        (find_smallest, TIED, lambda y: np.int32(np.flatnonzero(TIED == 0)[100:105])),
        (lambda x: jnp.argmax(jnp.exp(x)), NEAR_TIE, lambda y: 4 - y),
        (lambda x: x.astype("i4"), np.float32([1e20, 1.5]), replace_first(9)),
    ],
    ids=["signs", "ties", "near tie", "invalid conversion"],
)
def test_other_valid_output_agrees(function, x, edit):
    assert check_execution(function, x, edit) == "agrees"


def test_output_that_flushed_subnormals_make_zero_agrees():
    assert check_execution(lambda x: lax.sqrt(x * x), MATRIX * np.float32(1e-20), np.zeros_like) == "agrees"


def test_nan_from_fma_contraction_and_flushing_together_is_unstable():
    x = RANDOM.standard_normal((16, 64), np.float32)
    assert check_execution(lambda x: jax.nn.softmax(x * np.float32(1.2345e9)), x) == "unstable"
