import numpy as np
import pytest

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.asm import parse_module
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.inputs.generator import generate_candidate_inputs
from passlens.compiler.runtime.inputs.input_constraints import InputConstraint, infer_input_constraints
from tests.compiler.dialects.helpers import build_hlo_entry, execute_text
from tests.support import WITHOUT_TF32, trace_passes

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
FLOATS, INTEGERS, ONE = np.ones((5, 5), np.float32), np.ones(200, np.int32), np.int32(1)
POSITIVE = InputConstraint(is_positive=True)


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
@pytest.mark.parametrize(
    ("function", "example", "expected"),
    [
        (lambda i: jnp.arange(300.0)[i], INTEGERS, InputConstraint(300)),
        (lambda i: jnp.take(jnp.arange(3.0), i), INTEGERS, InputConstraint(3)),
        (lambda i: jnp.zeros(40).at[i].add(1), INTEGERS, InputConstraint(40)),
        (lambda i: jax.nn.one_hot(i, 3), INTEGERS, InputConstraint(3)),
        (lambda i: lax.dynamic_slice(jnp.arange(20), [i * 4], [4]), ONE, InputConstraint(5)),
        (lambda i: lax.scan(lambda c, j: (c + jnp.arange(30)[j], c), 0, i), INTEGERS, InputConstraint(30)),
        (lambda i: lax.switch(i, [lambda: 1, lambda: 2, lambda: 3]), ONE, InputConstraint(3)),
        (lambda n: lax.fori_loop(0, n, lambda i, x: x * 2, 1.0), ONE, InputConstraint(is_loop_bound=True)),
        (lambda n: lax.while_loop(lambda k: k > 0, lambda k: k - 1, n), ONE, InputConstraint(is_loop_bound=True)),
        (lambda e: lax.while_loop(lambda x: x > e, lambda x: x / 2, 9.0), np.float32(1), POSITIVE),
        (lambda i: lax.div(INTEGERS, i), INTEGERS, POSITIVE),
        (lambda x: lax.cond(x[0, 0] > 0, jnp.log, jnp.exp, x.T), FLOATS, POSITIVE),
        (lambda x: lax.rsqrt(0.9 * x + 1e-5), FLOATS, POSITIVE),
        (lambda x: x**1.5, FLOATS, POSITIVE),
        (lambda x: jnp.log(x) + jnp.log(1 - x), FLOATS, InputConstraint(is_positive=True, is_below_one=True)),
        (jnp.linalg.cholesky, FLOATS, InputConstraint(is_definite=True)),
        (
            lambda x: jnp.sqrt(jnp.mean(x * x)) + jnp.log(jnp.exp(x).sum()) + jnp.log(jnp.maximum(x, 0.1)),
            FLOATS,
            InputConstraint(),
        ),
    ],
)
def test_first_candidate_inputs_satisfy_inferred_constraint(function, example, expected, dialect):
    module = parse_module(jax.jit(function).lower(example).as_text(dialect))
    slots = get_input_slots(module.entries)
    (constraint,), inputs = infer_input_constraints(module, slots), next(generate_candidate_inputs(module, slots))
    assert constraint == expected
    assert not constraint.bound or 0 <= inputs[0].min() <= inputs[0].max() < constraint.bound
    assert not constraint.bound or inputs[0].size == 1 or inputs[0].max() > constraint.bound // 2
    result = execute_module(module, WITHOUT_TF32, inputs)
    assert not result.missing and result.compute_non_finite_fraction(WITHOUT_TF32) == 0


def test_only_constrained_inputs_are_positive():
    lines = "x = f32[99] parameter(0)", "v = f32[99] parameter(1)", "s = f32[99] sqrt(v)", "r = f32[99] divide(x, s)"
    x, v = execute_text(build_hlo_entry(*lines)).inputs
    assert x.min() < 0 < v.min()


@pytest.mark.parametrize("kind", ["acosh", "asin", "atanh"])
def test_inputs_are_in_domain_of_inverse_functions(kind):
    assert np.isfinite(
        execute_text(build_hlo_entry("x = f32[99] parameter(0)", f"r = f32[99] {kind}(x)")).outputs[0]
    ).all()


def test_positive_inputs_are_retried_when_no_constraint_is_inferred():
    lines = "x = f32[99] parameter(0)", "t = f32[99] tanh(x)", "r = f32[99] log(t)"
    assert np.isfinite(execute_text(build_hlo_entry(*lines)).outputs[0]).all()


def test_all_nan_outputs_are_traced_to_their_instruction():
    lines = "x = f32[9] parameter(0)", "e = f32[9] exponential(x)", "n = f32[9] negate(e)", "r = f32[9] log(n)"
    report = trace_passes(build_hlo_entry(*lines), "optimize")
    assert report["first_nan"]["instruction"] == "r"
    assert {step["method"] for step in report["steps"]} == {"structural"}
