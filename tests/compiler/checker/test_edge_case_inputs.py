"""Faults that only particular values expose, and correct rewrites that such values must not incriminate."""

import numpy as np
import pytest

from tests.compiler.snapshots import SUM, build_hlo, check_snapshots, trace_snapshots
from tests.support import evaluate_module

MATRIX = "f32[16,16]"
PROJECTION = "w = T parameter(1)", "h = T dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
OUTPUT_LAYER = "o = T dot(v, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "y = T add(o, x)"


def format_splat(name, value, dtype="f32", shape="[16,16]"):
    return f"{name}0 = {dtype}[] constant({value})", f"{name} = {dtype}{shape} broadcast({name}0), dimensions={{}}"


def build_network(*lines):
    """Return a module that computes `v` from `h` with `lines`, between two matrix products."""
    return build_hlo(*PROJECTION, *lines, *OUTPUT_LAYER, type=MATRIX, others=SUM)


NORMALIZATION = (
    *format_splat("eps", 1e-6, shape="[16]"),
    "zero = f32[] constant(0)",
    "square = T multiply(h, h)",
    "total = f32[16] reduce(square, zero), dimensions={1}, to_apply=sum",
    "padded = f32[16] add(total, eps)",
    "scale = f32[16] rsqrt(padded)",
    "scales = T broadcast(scale), dimensions={0}",
    "v = T multiply(h, scales)",
)
CLIPPING = *format_splat("low", -50), *format_splat("high", 50), "v = T clamp(low, h, high)"
GUARD = *format_splat("zero", 0), "ok = pred[16,16] is-finite(h)", "v = T select(ok, h, zero)"
NAN_GUARD = *format_splat("zero", 0), "bad = pred[16,16] compare(h, h), direction=NE", "v = T select(bad, zero, h)"
ROUNDING = *format_splat("two", 2), "twice = T multiply(h, two)", "v = T round-nearest-even(twice)"
THRESHOLD = *format_splat("zero", 0), "on = pred[16,16] compare(h, zero), direction=GT", "v = T convert(on)"
QUANTIZATION = "low = T reduce-precision(h), exponent_bits=8, mantissa_bits=7", "v = T tanh(low)"


@pytest.mark.parametrize(
    ("lines", "old", "new", "culprit"),
    [
        (NORMALIZATION, "rsqrt(padded)", "rsqrt(total)", "scale"),
        (CLIPPING, "clamp(low, h, high)", "maximum(low, h)", "v"),
        (GUARD, "select(ok, h, zero)", "select(ok, h, h)", "v"),
        (NAN_GUARD, "compare(h, h), direction=NE", "compare(h, h), direction=LT", "bad"),
        (ROUNDING, "nearest-even", "nearest-afz", "v"),
        (THRESHOLD, "direction=GT", "direction=GE", "on"),
        (QUANTIZATION, "tanh(low)", "tanh(h)", "v"),
        (QUANTIZATION, "mantissa_bits=7", "mantissa_bits=10", "low"),
    ],
    ids=["epsilon", "bound", "is-finite", "is-nan", "tie", "zero", "dropped rounding", "changed rounding"],
)
def test_fault_between_layers_is_confirmed_with_saved_inputs(lines, old, new, culprit):
    before = build_network(*lines)
    tracer = trace_snapshots(before, after := before.replace(old, new))
    finding = tracer.build_report().first_divergence
    assert (finding.instruction, finding.region_only) == (culprit, False)
    assert not np.array_equal(*(evaluate_module(text, *tracer.inputs)[0] for text in (before, after)), equal_nan=True)


@pytest.mark.parametrize("shape", ["[]", "[8]", "[512,512]"])
def test_sentinel_is_found_behind_an_offset(shape):
    lines = (
        *format_splat("offset", 7, "s32", shape),
        *format_splat("end", 32007, "s32", shape),
        "id = T add(x, offset)",
        f"done = pred{shape} compare(id, end), direction=EQ",
        "y = T select(done, offset, id)",
    )
    before = build_hlo(*lines, type=f"s32{shape}")
    finding = check_snapshots(before, before.replace("32007", "32008"))["first_divergence"]
    assert (finding["instruction"], finding["provoked"]) == ("end0", True)


@pytest.mark.parametrize(
    ("dtype", "old", "new"), [("bf16", 768, 772), ("bf16", 0.125, 0.1259765625), ("f16", 1024, 1023)]
)
def test_constant_that_is_one_ulp_off_diverges(dtype, old, new):
    before, after = (
        build_hlo(*format_splat("c", value, dtype), "s = T multiply(x, c)", "y = T tanh(s)", type=f"{dtype}[16,16]")
        for value in (old, new)
    )
    assert check_snapshots(before, after)["first_divergence"]["instruction"] == "c0"


@pytest.mark.parametrize(("combiner", "bounds"), [("add", "1:100000"), ("maximum", "0:99999"), ("minimum", "1:100000")])
def test_dropped_term_of_long_reduction_diverges(combiner, bounds):
    lines = "z = f32[] constant(0)", "y = f32[] reduce(x, z), dimensions={0}, to_apply=sum"
    before = build_hlo(*lines, type="f32[100000]", others=SUM.replace("add", combiner))
    after = before.replace("  ROOT y", f"  s = f32[99999] slice(x), slice={{[{bounds}]}}\n  ROOT y")
    assert check_snapshots(before, after.replace("reduce(x", "reduce(s"))["verdict"] == "diverges"


@pytest.mark.parametrize(("dtype", "verdict"), [("s32", "diverges"), ("s8", "agrees")])
def test_integer_arithmetic_in_floats_diverges_only_if_it_rounds(dtype, verdict):
    tail = "low = s8[64] convert(m)", "f = f32[64] convert(low)", "y = f32[64] sine(f)"
    start = "w = T parameter(1)", "a = s32[64] convert(x)", "b = s32[64] convert(w)"
    floats = "fa = f32[64] convert(a)", "fb = f32[64] convert(b)", "fm = f32[64] maximum(fa, fb)"
    before = build_hlo(*start, "m = s32[64] maximum(a, b)", *tail, type=f"{dtype}[64]")
    after = build_hlo(*start, *floats, "m = s32[64] convert(fm)", *tail, type=f"{dtype}[64]")
    assert check_snapshots(before, after)["verdict"] == verdict


def test_reversed_sort_diverges_though_every_key_is_tied():
    less = "less {\n" + "".join(f"  p{n} = s32[] parameter({n})\n" for n in range(4))
    less += "  ROOT lt = pred[] compare(p0, p1), direction=LT\n}\n"
    lines = (
        *format_splat("one", 1, "s32", "[64]"),
        "key = T and(x, one)",
        "index = T iota(), iota_dimension=0",
        "s = (T , T ) sort(key, index), dimensions={0}, to_apply=less",
        "y = T get-tuple-element(s), index=1",
    )
    before = build_hlo(*lines, type="s32[64]", others=less)
    finding = check_snapshots(before, before.replace("=LT", "=GT"))["first_divergence"]
    assert (finding["instruction"], finding["inside"], finding["part"]) == ("lt", ["s"], [])


SIGMOID_BY_TANH = "a = T multiply(h, half)", "t = T tanh(a)", "b = T multiply(t, half)", "v = T add(b, half)"
POSITIVE = "e = T exponential(h)", "s = T sqrt(e)", "n = T add(s, e)"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([*POSITIVE, "v = T abs(n)"], [*POSITIVE, "v = T copy(n)"]),
        (["v = T logistic(h)"], [*format_splat("half", 0.5), *SIGMOID_BY_TANH]),
        (["r = T sqrt(h)", "v = T multiply(r, r)"], ["v = T abs(h)"]),
        (["d = T subtract(h, h)", "v = T add(d, x)"], ["v = T copy(x)"]),
        (["a = T add(h, x)", "v = T subtract(a, h)"], ["a = T subtract(h, h)", "v = T add(x, a)"]),
        (["e = T exponential(h)", "v = T multiply(e, e)"], ["d = T add(h, h)", "v = T exponential(d)"]),
        (["q = T divide(h, x)", "v = T divide(q, w)"], ["q = T multiply(x, w)", "v = T divide(h, q)"]),
        (QUANTIZATION, ["b = bf16[16,16] convert(h)", "low = T convert(b)", "v = T tanh(low)"]),
    ],
    ids=["known sign", "tails", "NaN goes", "non-finite only", "cancellation", "overflow", "zeros", "convert"],
)
def test_correct_rewrite_is_no_divergence(before, after):
    report = check_snapshots(build_network(*before), build_network(*after))
    assert report["first_divergence"] is None, report["reason"]
    assert report["steps"][1]["check"] != "unchecked"


@pytest.mark.parametrize(("part_count", "product_count"), [(2, 3), (3, 6), (3, 9)])
def test_expanded_dot_algorithm_agrees_unless_it_lacks_a_product(part_count, product_count):
    dot = "dot({}, {}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    lines = ["w = T parameter(1)", *format_splat("mask", 0xFFFF0000, "u32")]
    for name in "xw":
        rest = name
        for part in range(part_count):
            lines += [
                f"{name}{part}bits = u32[16,16] bitcast-convert({rest})",
                f"{name}{part}top = u32[16,16] and({name}{part}bits, mask)",
                f"{name}{part}high = T bitcast-convert({name}{part}top)",
                f"{name}{part} = bf16[16,16] convert({rest if part == part_count - 1 else f'{name}{part}high'})",
                f"{name}{part}rest = T subtract({rest}, {name}{part}high)",
            ]
            rest = f"{name}{part}rest"
    pairs = sorted(((a, b) for a in range(part_count) for b in range(part_count)), key=sum)[:product_count]

    def build_sum(pairs):
        products = [f"p{n} = T {dot.format(f'x{a}', f'w{b}')}" for n, (a, b) in enumerate(pairs)]
        sums = [f"s{n} = T add({f's{n - 1}' if n > 1 else 'p0'}, p{n})" for n in range(1, len(pairs))]
        return build_hlo(*lines, *products, *sums, type=MATRIX)

    whole = f"y = T {dot.format('x', 'w')}, algorithm=dot_bf16_bf16_f32_x{product_count}"
    before = build_hlo("w = T parameter(1)", whole, type=MATRIX)
    assert check_snapshots(before, build_sum(pairs))["verdict"] == "agrees"
    assert check_snapshots(before, build_sum([pairs[0], *pairs[2:]]))["verdict"] == "diverges"


def test_mismatch_that_no_inputs_reach_is_unchecked():
    lines = (
        'h = T custom-call(x), custom_call_target="tokenize"',
        *format_splat("end", 50256, "s32", "[8]"),
        "y = pred[8] compare(h, end), direction=EQ",
    )
    before = build_hlo(*lines, type="s32[8]")
    report = check_snapshots(before, before.replace("50256", "50255"))
    assert (report["verdict"], report["steps"][1]["unchecked_kind"]) == ("unchecked", "inconclusive")
    assert "end0 differs on some operands" in report["reason"]
