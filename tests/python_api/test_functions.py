"""`trace_function`, `compare` and `assert_agrees` on JAX functions, through the real XLA."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import passlens
import passlens.testing
from tests.python_api.miscompile import miscompile_cosine

X = np.linspace(1, 2, 8, dtype="f")


def compute_statistics(parameters, x):
    centered = x - parameters["mean"]
    return {"mean": centered.mean(), "variance": (x * x).mean() - x.mean() ** 2}


def test_function_that_already_ran_is_traced_on_its_pytrees():
    function = jax.jit(compute_statistics)
    arguments = {"mean": jnp.bfloat16(1), "unused": X}, jnp.asarray(X + 100, jnp.bfloat16)
    function(*arguments)
    report = passlens.testing.assert_agrees(function, *arguments)
    assert (report.module, report.inputs, report.first_precision_loss.output) == ("jit_compute_statistics", "given", 1)
    assert "output 1 (result['variance']) is off by" in report.reason
    assert report.first_precision_loss.source.file == __file__
    assert report.compile_time.is_estimated and all(step.seconds is None for step in report.steps)
    assert pickle.loads(pickle.dumps(report)) == report


def test_static_and_keyword_arguments_and_input_paths():
    def scale_leaf(tree, name, *, factor):
        return tree[name] * factor

    report = passlens.trace_function(jax.jit(scale_leaf, static_argnums=1), {"a": X * np.nan}, "a", factor=2.0)
    assert (report.verdict, report.first_nan.cause) == ("agrees", "is given nan at [0]")
    assert report.first_nan.instruction.startswith("tree__a")


def test_leaves_that_are_not_arrays_are_static():
    def apply_layer(layer, x, *, mode, is_training):
        return layer["activation"](x * layer["scale"]) if is_training and mode == "full" else x

    layer = {"activation": jnp.log, "scale": -1.0}
    report = passlens.trace_function(apply_layer, layer, X, mode="full", is_training=True)
    assert (report.module, report.first_nan.operands[0].value) == ("jit_apply_layer", "-1")
    assert repr(report).startswith("agrees: jit_apply_layer.")


def test_donated_argument_survives_and_the_source_is_the_caller():
    x = jnp.asarray(X)
    outputs = passlens.compare(jax.jit(jnp.sin, donate_argnums=0), jnp.cos, (x,)).outputs
    assert (outputs.result, outputs.first_difference.source.file, x.is_deleted()) == ("different", __file__, False)


def compute_norm_gradients(a, b):
    first = jax.grad(jnp.linalg.norm)(a)
    second = jax.grad(jnp.linalg.norm)(b)
    return first, second


@pytest.mark.parametrize(("arguments", "offset"), [((X * 0, X), 1), ((X, X * 0), 2)])
def test_nan_in_a_shared_function_has_the_line_of_its_own_call(arguments, offset):
    source = passlens.trace_function(compute_norm_gradients, *arguments).first_nan.source
    assert source.line == compute_norm_gradients.__code__.co_firstlineno + offset


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["inline", "nested_jit"])
def test_source_in_an_installed_package_has_its_caller(transform):
    library = {"jnp": jnp}
    exec(compile("def compute_logarithm(x): return jnp.log(x)", "/lib/site-packages/layers.py", "exec"), library)

    def apply_layer(x):
        return transform(library["compute_logarithm"])(x) + 1

    report = passlens.trace_function(apply_layer, -X)
    assert f"layers.py:1, called from {__file__}:{apply_layer.__code__.co_firstlineno + 1})" in str(report)


def test_signs_of_eigenvectors_are_no_loss_of_precision():
    x = np.random.default_rng(0).normal(size=(12, 12)).astype("f")
    assert passlens.testing.assert_agrees(jnp.linalg.eigh, x + x.T).first_precision_loss is None


def test_constants_of_bfloat16_arithmetic_differ_by_rounding():
    def compute_narrow_gelu(x):
        return jax.nn.gelu(x.astype(jnp.bfloat16)).astype(jnp.float32)

    assert passlens.compare(jax.nn.gelu, compute_narrow_gelu, (X,)).outputs.result == "rounding"


def test_persistent_cache_hides_no_compilation(tmp_path):
    from jax._src import compilation_cache, config

    compilation_cache.reset_cache()
    with config.compilation_cache_dir(str(tmp_path)), config.persistent_cache_min_compile_time_secs(0):
        jax.jit(jnp.tanh)(X)
        assert [passlens.trace_function(jnp.tanh, X).inputs for _ in range(2)] == ["given", "given"]
    compilation_cache.reset_cache()
    assert any(tmp_path.iterdir())


def test_assert_agrees_raises_with_the_finding():
    with miscompile_cosine(), pytest.raises(AssertionError, match=r"diverges: .*output 0 \(result\['wave'\]\) was"):
        passlens.testing.assert_agrees(lambda x: {"wave": jnp.cos(x)}, X)


def compute_energy(x):
    return {"energy": jnp.exp(x / 3 + 1) * 0.5}


def compute_reordered_energy(x):
    return {"energy": jnp.exp((x + 3) / 3) * 0.5}


def compute_wrong_energy(x):
    shifted = x / 3 + 1.001
    return {"energy": jnp.exp(shifted) * 0.5}


def test_functions_are_identical_or_differ_by_rounding():
    assert passlens.compare(compute_energy, compute_energy, (X,)).outputs.result == "identical"
    outputs = passlens.compare(compute_energy, compute_reordered_energy, (np.linspace(1, 2, 64, dtype="f"),)).outputs
    assert outputs.result == "rounding" and 0 < outputs.max_error < 1e-6


def test_different_functions_have_both_source_lines():
    outputs = passlens.compare(compute_energy, compute_wrong_energy, (X,)).outputs
    assert (outputs.result, outputs.max_error) == ("different", pytest.approx(1e-3, rel=0.01))
    lines = outputs.first_difference.counterpart_source.line, outputs.first_difference.source.line
    assert lines == tuple(f.__code__.co_firstlineno + 1 for f in (compute_energy, compute_wrong_energy))
    assert "result['energy']" in outputs.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((jnp.sin, "a.hlo"), "both be functions"), ((jnp.sin, jnp.cos, X), "a tuple of the functions' arguments")],
)
def test_invalid_comparison_raises_input_error(arguments, message):
    with pytest.raises(passlens.InputError, match=message):
        passlens.compare(*arguments)
