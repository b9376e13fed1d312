"""Faults that a region shows, but that a mask, a narrow type or a chaotic loop hides from most inputs."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from passlens.compiler.driver.tracer import Tracer
from tests.compiler.snapshots import build_hlo, check_snapshots
from tests.dumps import EVERY_PASS, open_sources
from tests.support import WITHOUT_TF32


def lower_to_hlo(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes]
    return jax.jit(function).lower(*arguments).compiler_ir("hlo").as_hlo_text()


def check_edit(text, old, new):
    """Return the culprit's line after `old` was replaced by `new` in `text`, which must diverge."""
    assert text.count(old) == 1
    report = check_snapshots(text, edited := text.replace(old, new))
    assert report["verdict"] == "diverges"
    return next(line for line in edited.splitlines() if f" {report['first_divergence']['instruction']} = " in line)


def test_weight_of_rare_token_behind_sentinel_mask_diverges():
    def sum_weights(scores, tokens):
        is_open = jnp.cumsum(tokens == 70_000, -1) == 0
        return (scores * jnp.where(tokens >= 900, 0.75, 1).astype(scores.dtype) * is_open).sum(-1)

    text = lower_to_hlo(sum_weights, ((2, 40), jnp.bfloat16), ((2, 40), jnp.int32))
    assert "constant(0.76)" in check_edit(text, "constant(0.75)", "constant(0.76)")


def test_small_bfloat16_fault_in_untaken_branch_diverges():
    def scale_rarely(selector, x):
        return lax.cond(selector == 4711, lambda: x * 0.375 + jnp.sin(x), lambda: x)

    text = lower_to_hlo(scale_rarely, ((), jnp.int32), ((6,), jnp.bfloat16))
    assert "constant(0.377)" in check_edit(text, "constant(0.375)", "constant(0.377)")


def test_late_iteration_that_selects_between_small_arrays_diverges():
    def reset_periodically(count, x):
        return lax.fori_loop(0, count, lambda step, y: lax.select(jnp.full(3, step % 150 == 149), x, y + 1), x)

    text = lower_to_hlo(reset_periodically, ((), jnp.int32), ((3,), jnp.float32))
    assert "constant(148)" in check_edit(text, "constant(149)", "constant(148)")


@pytest.mark.parametrize(("old", "new"), [("constant(0.125)", "constant(0.25)"), ("constant(120)", "constant(121)")])
def test_wrong_start_or_trip_count_of_chaotic_loop_diverges(old, new):
    def iterate_map(x):
        return lax.fori_loop(0, 120, lambda _, y: 3.95 * y * (1 - y), jnp.tanh(x) * 0.125 + 0.5)

    assert new in check_edit(lower_to_hlo(iterate_map, ((4,), jnp.float32)), old, new)


def test_expanded_random_draws_are_no_divergence(tmp_path):
    def add_noise(x):
        return x + lax.rng_uniform(0.0, 1.0, x.shape) - lax.rng_uniform(0.0, 1.0, x.shape)

    jax.jit(add_noise).lower(jnp.ones(3, jnp.float16)).compile({**EVERY_PASS, "xla_dump_to": str(tmp_path)})
    steps = Tracer(open_sources(tmp_path, tmp_path)[0], WITHOUT_TF32).run()
    finding = next(step.finding for step in steps if step.pass_name == "rng-expander")
    assert (finding.check, finding.coverage.region_count) == ("agrees", 2)


@pytest.mark.parametrize(("salt", "verdict"), [(0, "diverges"), (0x5555, "unchecked")])
def test_fault_far_from_the_comparison_with_its_sentinel_never_agrees(salt, verdict):
    def sum_until_end(scores, tokens):
        counts = (tokens ^ salt == 70_000).astype(jnp.int32)
        for _ in range(4):
            counts = jnp.flip(counts, 0) * 3
        counts = lax.reduce_window(counts, 0, lax.add, (1, 40), (1, 1), ((0, 0), (39, 0)))
        return (scores * counts).sum(-1)

    text = lower_to_hlo(sum_until_end, ((2, 40), jnp.float32), ((2, 40), jnp.int32))
    assert check_snapshots(text, text.replace("39_0", "38_1"))["verdict"] == verdict


def test_constant_folded_in_one_branch_does_not_excuse_a_fault_in_another():
    def build_module(bound, *factor):
        def build_branch(name, opcode, *constant):
            lines = "v = T parameter(0)", *constant, "cs = T broadcast(c), dimensions={}", f"ROOT r = T {opcode}(v, cs)"
            return f"{name} {{\n" + "\n".join(lines).replace(" T ", " bf16[6] ") + "\n}\n"

        others = build_branch("rare", "divide", f"c = bf16[] constant({bound})")
        others += build_branch("usual", "multiply", *factor)
        guard = "n = s32[] parameter(1)", "k = s32[] constant(4711)", "p = pred[] compare(n, k), direction=EQ"
        branch = "y = T conditional(p, x, x), true_computation=rare, false_computation=usual"
        return build_hlo(*guard, branch, type="bf16[6]", others=others)

    before = build_module(0.25, "two = bf16[] constant(2)", "c = bf16[] sqrt(two)")
    for bound, verdict in ((0.25, "agrees"), (0.252, "diverges")):
        assert check_snapshots(before, build_module(bound, "c = bf16[] constant(1.414)"))["verdict"] == verdict


HASHED_MASK_FAULTS = {
    "constant": lambda k, x: x * (2 + k),
    "inserted instruction": lambda k, x: jnp.tanh(x) + 1 if k else jnp.tanh(x),
    "dropped instruction": lambda k, x: x[::-1] if k else -x[::-1],
}


@pytest.mark.parametrize("name", HASHED_MASK_FAULTS)
def test_fault_behind_a_mask_that_no_inputs_open_is_unchecked(name):
    def lower_version(k):
        def select_rarely(tokens, x):
            return jnp.where((tokens * 1103515245 + 12345) % 100_003 == 777, HASHED_MASK_FAULTS[name](k, x), x)

        return lower_to_hlo(select_rarely, ((32,), jnp.int32), ((32,), jnp.float32))

    assert check_snapshots(lower_version(0), lower_version(1))["steps"][1]["unchecked_kind"] == "inconclusive"


def test_wrong_trip_count_of_a_loop_that_is_too_long_to_run_diverges():
    text = lower_to_hlo(lambda x: lax.fori_loop(0, 100_000, lambda _, y: y + 1, x), ((4,), jnp.float32))
    assert "constant(99999)" in check_edit(text, "constant(100000)", "constant(99999)")


def test_edit_that_duplicates_another_instruction_is_the_culprit():
    lines = [f"{name} = f32[32] slice(x), slice={{[{start}:{start + 32}]}}" for name, start in (("a", 0), ("b", 32))]
    assert " a = " in check_edit(build_hlo(*lines, "y = f32[32] subtract(a, b)"), "[0:32]", "[32:64]")


def assert_dump_agrees(directory, function, *arguments):
    jax.jit(function).lower(*arguments).compile({**EVERY_PASS, "xla_dump_to": str(directory)})
    steps = Tracer(open_sources(directory, directory)[0], WITHOUT_TF32).run()
    assert {step.finding.check for step in steps} == {"agrees"}


def test_region_that_fails_after_a_wrong_cut_point_is_no_masked_fault(tmp_path):
    def select_last(lengths, x):
        return x[lengths - 1, jnp.arange(3)]

    assert_dump_agrees(tmp_path, select_last, jnp.ones(3, jnp.int32), jnp.ones((7, 3)))


def test_rounding_that_moves_across_a_reshape_is_not_dropped():
    rounding = "reduce-precision({}), exponent_bits=8, mantissa_bits=10"
    matrix, size = "f32[131072,131072]", f"f32[{1 << 34}]"
    reshape, user = f"r = {matrix} reshape({{}})", f"y = {matrix} transpose({{}}), dimensions={{{{1,0}}}}"
    before = build_hlo(reshape.format("x"), f"p = {matrix} {rounding.format('r')}", user.format("p"), type=size)
    after = build_hlo(f"q = T {rounding.format('x')}", reshape.format("q"), user.format("r"), type=size)
    assert check_snapshots(before, after)["verdict"] == "agrees"


@pytest.mark.parametrize(
    ("trip_count", "verdict"), [(200, "agrees"), (300, "diverges"), (100_000, "diverges"), (None, "diverges")]
)
def test_loop_counter_in_a_narrower_float_diverges_if_the_loop_reaches_its_rounding(trip_count, verdict):
    def lower_version(dtype):
        def add_signal(count, x):
            return lax.fori_loop(0, trip_count or count, lambda i, y: y + jnp.sin(i.astype(dtype).astype("f4") * x), x)

        return lower_to_hlo(lambda count, x: (add_signal(count, x), count), ((), jnp.int32), ((4,), jnp.float32))

    assert check_snapshots(lower_version(jnp.float32), lower_version(jnp.bfloat16))["verdict"] == verdict


def test_fault_in_a_program_that_needs_a_float_mask_diverges():
    def sum_unpadded(padding, x):
        is_mask = (padding * padding == padding).all() & (padding.std() > 0)
        return (x * 1.5 * (1 - padding) * is_mask).sum(-1)

    text = lower_to_hlo(sum_unpadded, ((4, 8), jnp.float32), ((4, 8), jnp.float32))
    assert "constant(2.5)" in check_edit(text, "constant(1.5)", "constant(2.5)")


def test_wrong_exact_constant_that_divides_by_zero_is_not_a_rounded_one():
    def build_module(value, last):
        constant = (
            f"c = f32[] constant({value})",
            "cs = T broadcast(c), dimensions={}",
            "i = T iota(), iota_dimension=0",
        )
        scale = "k = f32[] constant(0.3)", "ks = T broadcast(k), dimensions={}", "s = T multiply(x, ks)"
        spread = (
            "total = f32[] dot(e, e), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
            "q = T broadcast(total), dimensions={}",
        )
        return build_hlo(*constant, *scale, "d = T add(i, cs)", "e = T divide(s, d)", *spread, *last)

    before = build_module(1, ["n = T negate(q)", "y = T negate(n)"])
    report = check_snapshots(before, build_module(-1, ["y = T copy(q)"]))
    assert (report["verdict"], report["first_divergence"]["instruction"]) == ("diverges", "c")


def test_merged_results_of_a_loop_are_no_divergence_without_the_whole_module():
    def lower_version(index):
        def sum_residuals(large, x):
            residuals = lax.scan(lambda y, _: (jnp.tanh(y), (jnp.sin(y), jnp.sin(y))), x, length=3)[1]
            return -large, residuals[0] * jnp.cos(residuals[index])

        return lower_to_hlo(sum_residuals, ((1 << 17, 1 << 17), jnp.float32), ((4,), jnp.float32))

    assert check_snapshots(lower_version(1), lower_version(0))["verdict"] == "agrees"


def test_removal_of_one_of_two_similar_loops_agrees_without_the_whole_module(tmp_path):
    def draw_offsets(large, key):
        return -large, jax.random.randint(key, (4, 2), 0, 4) * 3, jax.random.permutation(key, 4)

    large = jax.ShapeDtypeStruct((1 << 17, 1 << 17), jnp.float32)
    assert_dump_agrees(tmp_path, draw_offsets, large, jnp.ones(2, jnp.uint32))
