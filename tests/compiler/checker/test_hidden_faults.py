"""Faults that an excuse, or inputs that miss the change, could turn into `agrees`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.compiler.snapshots import check_snapshots

MATRIX, LONG, SCALAR, INTEGERS = ((16, 16), "f4"), ((5000,), "f4"), ((), "i4"), ((32,), "i4")
FLAG, MASK, BF16 = ((), bool), ((16, 16), bool), ((64,), jnp.bfloat16)


def lower_function(function, is_changed, *types):
    arguments = [jax.ShapeDtypeStruct(*type) for type in types]
    return jax.jit(lambda *x: function(is_changed, *x), keep_unused=True).lower(*arguments).as_text("hlo")


def check_change(function, *types):
    """Trace `function` from when its first argument is 0 to when it is 1."""
    return check_snapshots(*(lower_function(function, is_changed, *types) for is_changed in (0, 1)))


def scale_if(condition, is_changed, x):
    return lax.cond(condition, lambda: x + (2 + is_changed), lambda: x)


def sort_indices(keys, is_stable):
    return lax.sort((keys, lax.iota("i4", len(keys))), num_keys=1, is_stable=is_stable)[1]


def scale_late_iterations(k, n, x):
    return lax.fori_loop(0, n, lambda i, v: scale_if(i >= 300, k, v), x)


FAULTS = {
    "moved epsilon": (lambda k, x: 1 / (jnp.sqrt(x + 1e-8) if k else jnp.sqrt(x) + 1e-8), MATRIX),
    "reciprocal one ulp off": (lambda k, x: x * (1 / 127) if k else x / 128, BF16),
    "farther neighbor of a reciprocal": (lambda k, x: x * 0.33203125 if k else x / 3, BF16),
    "farther neighbor of a product": (lambda k, x: x * 0.2109375 if k else x * 0.3 * 0.7, BF16),
    "branch at an offset": (
        lambda k, n, x: lax.switch(n - 500, [lambda: x] * 3 + [lambda: x * (2 + k), x.__neg__]),
        SCALAR,
        MATRIX,
    ),
    "exact constant at a tie": (lambda k, x: jnp.floor(x + 0.5) if k else jnp.round(x), MATRIX),
    "division in floats": (lambda k, x: (x.astype("f4") / 7).astype("i4") if k else lax.div(x, 7), INTEGERS),
    "comparison in floats": (lambda k, x, y: x.astype("f4") == y.astype("f4") if k else x == y, INTEGERS, INTEGERS),
    "iota in floats": (lambda k, x: x + lax.iota(jnp.bfloat16 if k else "i4", 600).astype("i4"), SCALAR),
    "moved rounding": (
        lambda k, x: lax.reduce_precision(jnp.sin(x), 4, 2) if k else jnp.sin(lax.reduce_precision(x, 4, 2)),
        MATRIX,
    ),
    "term between slices": (lambda k, x: jnp.maximum(x[:2000].max(), x[2000 + k :].max()), LONG),
    "small term of a long sum": (
        lambda k, x: ((x**4).at[-1].set(0) if k else x**4).sum(),
        ((1_000_000,), "f4"),
    ),
    "boolean term": (lambda k, x: (x[1:] if k else x).all(), ((5000,), bool)),
    "initial value": (lambda k, x: lax.reduce(x, np.float32(0 if k else -np.inf), lax.max, (0,)), LONG),
    "product for selection": (lambda k, x: (x > 0) * jnp.log(x) if k else jnp.where(x > 0, jnp.log(x), 0), MATRIX),
    "infinite mask": (lambda k, x, m: jax.nn.softmax(jnp.where(m, x, -np.inf if k else -1e9)), MATRIX, MASK),
    "two flags": (lambda k, a, b, x: jnp.where(a, x, jnp.where(b, -x, x if k else x.T)), FLAG, FLAG, MATRIX),
    "two sentinels": (lambda k, a, b: (a == 17) & (b == 900 + k), SCALAR, SCALAR),
    "branch on all zeros": (lambda k, x: scale_if((x == 0).all(), k, x), MATRIX),
    "branch on a NaN": (lambda k, x: scale_if(~jnp.isfinite(x).all(), k, jnp.ones(4)), MATRIX),
    "late branch": (scale_late_iterations, SCALAR, ((4,), "f4")),
    "lost stability": (lambda k, x: sort_indices(x, not k), INTEGERS),
    "negated tied keys": (lambda k, x: sort_indices(-(x & 3) if k else x & 3, False), INTEGERS),
    "complex bound": (lambda k, z: abs(z) if k else jnp.minimum(abs(z), 50), ((16,), "c8")),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_diverges(name):
    assert check_change(*FAULTS[name])["verdict"] == "diverges"


def test_rewrite_may_spread_nan_that_only_unchanged_code_tests_for():
    def select_rows(k, x, w):
        rows = jnp.argmax(x, 1)
        return jax.nn.one_hot(rows, 16) @ w if k else w[rows]

    assert check_change(select_rows, MATRIX, MATRIX)["verdict"] == "agrees"


@pytest.mark.parametrize("divisor", [3, 7, 127, 255, 768])
def test_correctly_rounded_reciprocal_agrees(divisor):
    assert check_change(lambda k, x: x * (1 / divisor) if k else x / divisor, BF16)["verdict"] == "agrees"


@pytest.mark.parametrize(
    "function",
    [lambda k, x: (x * x ^ x) == 152411664 + k, lambda k, x: scale_if((x * x ^ x) == 152411664, k, x)],
    ids=["sentinel", "branch"],
)
def test_fault_that_no_inputs_reach_is_unchecked(function):
    assert check_change(function, SCALAR)["steps"][1]["unchecked_kind"] == "inconclusive"


@pytest.mark.parametrize(
    ("indices", "verdict"),
    [([5, 1, 3, 2, 4, 0], "agrees"), ([99, 1, 3, 2, 4, 0], "backend"), ([0, 1, 3, 2, 4, 5], "backend")],
)
def test_observed_index_must_belong_to_its_group_of_ties(indices, verdict):
    module = lower_function(lambda k, x: sort_indices(x, False), 0, ((6,), "f4"))
    report = check_snapshots(module, inputs=[np.float32([1, 0, 1, 0, 1, 0])], observed=[np.int32(indices)])
    assert report["verdict"] == verdict
