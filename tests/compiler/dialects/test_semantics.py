"""Edge cases of the specification in which XLA:CPU is not a reference, or lacks the type."""

import itertools
import re

import numpy as np
import pytest
import scipy.special

from passlens.compiler.ir.dtypes import HLO_DTYPES
from passlens.compiler.ops.numerics import from_bits, narrow_to_type, to_bits
from tests.compiler.dialects.helpers import build_hlo_entry, build_mlir_main, evaluate_to_lists, execute_text
from tests.support import evaluate_module

TINY_FLOATS = [dtype for dtype in HLO_DTYPES.values() if dtype.kind == "float" and dtype.bits <= 8]
SUM = "sum {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  ROOT s = f32[] add(a, b)\n}\n"


def evaluate_binary(kind, type, x, y, **options):
    shape = f"{type}[{len(x)}]"
    constants = (f"{name} = {shape} constant({{{', '.join(map(str, v))}}})" for name, v in zip("xy", (x, y)))
    return evaluate_module(build_hlo_entry(*constants, f"r = {shape} {kind}(x, y)"), **options)[0]


@pytest.mark.parametrize(
    ("kind", "type", "x", "y", "expected"),
    [
        ("add", "s2", [1, -2], [1, -1], [-2, 1]),
        ("multiply", "u2", [3, 2], [3, 2], [1, 0]),
        ("divide", "s4", [-8, 7, -7], [-1, 0, 2], [-8, -1, -3]),
        ("divide", "u64", [2**64 - 1, 5], [2, 0], [2**63 - 1, 2**64 - 1]),
        ("remainder", "s2", [-2, 1], [-1, 0], [0, 1]),
        ("shift-left", "s2", [1, 1, 1], [1, -2, -1], [-2, 0, 0]),
        ("shift-right-arithmetic", "u4", [8, 8, 4], [1, 9, 9], [12, 15, 0]),
        ("shift-right-logical", "s4", [-1, -1], [1, 4], [7, 0]),
        ("power", "s32", [2, -1, -1, 1, 0, 3], [-1, -3, -4, -9, 0, 100], [0, -1, 1, 1, 1, -818408495]),
        ("power", "u8", [2, 3], [8, 255], [0, 171]),
        ("mulhi", "s64", [-1, 2**62], [2**62, 8], [-1, 2]),
        ("add", "pred", ["true", "false"], ["true", "false"], [True, False]),
        ("add", "bf16", [256, 256], [1, 3], [256, 260]),
        ("add", "f4e2m1fn", [6, 2], [6, 0.5], [6, 2]),
        ("maximum", "c64", ["(1, 2)", "(1, 2)"], ["(1, 3)", "(0, 9)"], [1 + 3j, 1 + 2j]),
    ],
)
def test_binary_edge_cases_follow_specification(kind, type, x, y, expected, platform):
    assert evaluate_binary(kind, type, x, y, platform=platform).tolist() == expected


def test_float64_evaluation_removes_rounding_but_keeps_integer_wraparound(platform):
    assert evaluate_binary("add", "bf16", [256], [1], platform=platform, is_float64=True).tolist() == [257]
    assert evaluate_binary("add", "s8", [127], [1], platform=platform, is_float64=True).tolist() == [-128]


@pytest.mark.parametrize(("kind", "is_negative"), [("maximum", False), ("minimum", True)])
@pytest.mark.parametrize("zeros", [(0.0, -0.0), (-0.0, 0.0)])
def test_min_and_max_order_negative_zero_below_positive_zero(kind, is_negative, zeros, platform):
    text = SUM.replace("add", kind) + build_hlo_entry(
        "x = f32[64] parameter(0)",
        "first = f32[1] slice(x), slice={[0:1]}",
        "init = f32[] reshape(first)",
        "all = f32[] reduce(x, init), dimensions={0}, to_apply=sum",
        "i = s32[] constant(0)",
        "at = s32[64] broadcast(i), dimensions={}",
        "into = f32[1] scatter(first, at, x), update_window_dims={}, inserted_window_dims={0}, "
        "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum",
        "r = (f32[], f32[1]) tuple(all, into)",
    )
    results = evaluate_module(text, np.float32(zeros * 32), platform=platform)
    results.append(evaluate_binary(kind, "f32", zeros[:1], zeros[1:], platform=platform))
    assert [bool(np.signbit(x).all()) for x in results] == [is_negative] * 3


@pytest.mark.parametrize("dtype", TINY_FLOATS, ids=str)
def test_tiny_floats_round_as_ml_dtypes_does(dtype, platform):
    device, patterns = platform.device, np.arange(1 << dtype.bits, dtype=np.uint8)
    values = np.sort(patterns.view(dtype.storage).astype(np.float32))
    with np.errstate(all="ignore"):
        ties = (values[:-1] + values[1:]) / 2
        x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 99), values * 1.04, values * 9])
        x = np.concatenate([x, np.float32([np.inf, -np.inf, -0.0, -1e-30])])
        actual = device.to_host(narrow_to_type(device, device.xp.asarray(x), dtype))
        expected = x.astype(dtype.storage).astype(np.float32)
        bits = device.to_host(to_bits(device, from_bits(device, device.xp.asarray(patterns), dtype), dtype))
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[(expected == 0) & (x == x)].all()
    assert (bits == patterns)[~np.isnan(patterns.view(dtype.storage).astype(np.float32))].all()


def test_out_of_bounds_slices_clamp_and_scatter_updates_drop(platform):
    text = SUM + build_hlo_entry(
        "x = f32[4] constant({1, 2, 3, 4})",
        "far = u64[] constant(18446744073709551615)",
        "before = s8[] constant(-5)",
        "end = f32[2] dynamic-slice(x, far), dynamic_slice_sizes={2}",
        "start = f32[4] dynamic-update-slice(x, end, before)",
        "at = s32[3] constant({-1, 1, 3})",
        "read = f32[3,2] gather(x, at), offset_dims={1}, collapsed_slice_dims={}, start_index_map={0}, "
        "index_vector_dim=1, slice_sizes={2}",
        "added = f32[4] scatter(x, at, read), update_window_dims={1}, inserted_window_dims={}, "
        "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum",
        "r = (f32[2], f32[4], f32[3,2], f32[4]) tuple(end, start, read, added)",
    )
    assert evaluate_to_lists(text, platform=platform) == [[3, 4], [3, 4, 3, 4], [[1, 2], [2, 3], [3, 4]], [1, 4, 6, 4]]


def test_bitcast_follows_physical_layout(platform):
    text = build_hlo_entry(
        "x = s32[2,3]{0,1} constant({{1, 2, 3}, {4, 5, 6}})",
        "flat = s32[6]{0} bitcast(x)",
        "same = s32[3,2]{1,0} bitcast(x)",
        "halves = s16[2,6]{0,1} bitcast(x)",
        "r = (s32[6], s32[3,2], s16[2,6]) tuple(flat, same, halves)",
    )
    assert evaluate_to_lists(text, platform=platform) == [
        [1, 4, 2, 5, 3, 6],
        [[1, 4], [2, 5], [3, 6]],
        [[1, 4, 2, 5, 3, 6], [0] * 6],
    ]


@pytest.mark.parametrize("type", ["s8", "u16", "s32", "u64", "s64", "pred"])
def test_large_integer_products_wrap(type, platform):
    dtype, random = HLO_DTYPES[type], np.random.default_rng(0)
    a, b = random.integers(*dtype.limits, (2, 64, 64), dtype.compute_dtype, endpoint=True)
    params = (f"{name} = {type}[64,64] parameter({n})" for n, name in enumerate("ab"))
    text = build_hlo_entry(
        *params, f"r = {type}[64,64] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    )
    np.testing.assert_array_equal(evaluate_module(text, a, b, platform=platform)[0], a @ b, strict=True)


@pytest.mark.parametrize("length", [7, 100])
@pytest.mark.parametrize(
    ("lines", "key"),
    [
        (["p = pred[] compare(b, a), direction=LT"], lambda x: -x),
        (["d = s32[] subtract(a, b)", "z = s32[] constant(0)", "p = pred[] compare(d, z), direction=LT"], lambda x: x),
        (
            [
                "back = pred[] compare(b, a), direction=LT",
                "on = pred[] compare(a, b), direction=LT",
                "tied = pred[] compare(on, back), direction=EQ",
                "earlier = pred[] compare(i, j), direction=LT",
                "p = pred[] select(tied, earlier, on)",
            ],
            lambda x: x,
        ),
        (
            [
                "wrong = pred[] compare(i, j), direction=GT",
                "no = pred[] xor(wrong, wrong)",
                "behind = pred[] compare(a, b), direction=LE",
                "ahead = pred[] not(behind)",
                "p = pred[] or(no, ahead)",
            ],
            lambda x: -x,
        ),
    ],
    ids=["swapped", "no key", "ties broken", "misleading key"],
)
def test_any_comparator_sorts_stably(lines, key, length, platform):
    params = [f"{name} = s32[] parameter({n})" for n, name in enumerate("abij")]
    text = build_hlo_entry(*params, *lines).replace("ENTRY main", "order") + build_hlo_entry(
        f"x = s32[2,{length}] parameter(0)",
        f"at = s32[2,{length}] iota(), iota_dimension=1",
        f"r = (s32[2,{length}], s32[2,{length}]) sort(x, at), dimensions={{1}}, is_stable=true, to_apply=order",
    )
    x = np.random.default_rng(0).integers(-5, 5, (2, length), np.int32)
    np.testing.assert_array_equal(evaluate_module(text, x, platform=platform)[1], np.argsort(key(x), kind="stable"))


@pytest.mark.parametrize(("length", "is_reverse", "is_associative"), [*itertools.product([0, 5, 77], [0, 1], [0, 1])])
def test_scan_matches_sequential_accumulation(length, is_reverse, is_associative, platform):
    """Taking the last value that is not 0 is associative, but not commutative."""
    flags = f"is_reverse = {str(bool(is_reverse)).lower()}, is_associative = {str(bool(is_associative)).lower()}"
    text = build_mlir_main(
        f"""%r:2 = chlo.scan(%x) inits (%init) dimension=1 attributes {{{flags}}} {{
        ^bb0(%now: i32[3], %last: i32[3]):
          %given = stablehlo.convert %now : (i32[3]) -> pred[3]
          %next = stablehlo.select %given, %now, %last : pred[3], i32[3]
          stablehlo.return %next, %next : i32[3], i32[3]
        }} : (i32[3,{length}], i32[3]) -> (i32[3,{length}], i32[3])
        return %r#0, %r#1 : i32[3,{length}], i32[3]""",
        f"%x: i32[3,{length}], %init: i32[3]",
    )
    x, step = np.random.default_rng(0).integers(0, 3, (3, length), np.int32), -1 if is_reverse else 1
    rows = [[*itertools.accumulate(row[::step].tolist(), lambda a, b: b or a, initial=9)] for row in x]
    expected = [[row[1:][::step] for row in rows], [row[-1] for row in rows]]
    assert evaluate_to_lists(text, x, np.int32([9] * 3), platform=platform) == expected


def test_async_pairs_forward_tuple_constant_elements(platform):
    text = "work {\n  a = f32[2] parameter(0)\n  ROOT n = f32[2] negate(a)\n}\n" + build_hlo_entry(
        "c = (f32[2], (s32[])) constant(( {1, 2}, ( 3 ) ))",
        "start = ((f32[2]), f32[2], u32[]) async-start(c#0), calls=work",
        "done = f32[2] async-done(start)",
        "copying = (f32[2], f32[2], u32[]) copy-start(done)",
        "copied = f32[2] copy-done(copying)",
        "r = (f32[2], s32[]) tuple(copied, c#1#0)",
    )
    assert evaluate_to_lists(text, platform=platform) == [[-1, -2], 3]


def test_fma_rounds_once(platform):
    text = build_hlo_entry("a = f32[] constant(4097)", "c = f32[] constant(-16785408)", "r = f32[] fma(a, a, c)")
    assert evaluate_to_lists(text, platform=platform) == [1]


@pytest.mark.parametrize(
    ("kind", "type", "reference"),
    [
        *((kind, "f32", getattr(scipy.special, kind)) for kind in ("erf", "erfc", "digamma")),
        ("erf_inv", "f32", scipy.special.erfinv),
        ("bessel_i1e", "f32", scipy.special.i1e),
        *(("lgamma", type, scipy.special.gammaln) for type in ("f32", "f64")),
        *((kind, type, getattr(np, kind)) for kind in ("sinh", "cosh") for type in ("f32", "c64")),
        *(
            (kind, "c128", getattr(np, "arc" + kind[1:]))
            for kind in ("asin", "acos", "asinh", "acosh", "atan", "atanh")
        ),
    ],
)
def test_special_functions_approximate_scipy_and_match_it_in_float64(kind, type, reference, platform):
    x = np.array([0.3, -0.7, 0.999, 1.0, 1.3, -2.6, 5.1, -9.3, 30.2, 1e-20])
    if type[0] == "c":
        x = (x[:, None] + 1j * np.append(x[:-2], 0)).ravel()
    x, shape = x.astype(HLO_DTYPES[type].compute_dtype), f"{type}[{x.size}]"
    text = build_mlir_main(f"%y = chlo.{kind} %x : {shape} -> {shape}\nreturn %y : {shape}", f"%x: {shape}")
    with np.errstate(all="ignore"):
        expected, tolerance = reference(x.astype(HLO_DTYPES[type].float64_dtype)), 64 * np.finfo(x.dtype).eps
    np.testing.assert_allclose(evaluate_module(text, x, platform=platform)[0], expected, rtol=tolerance, atol=tolerance)
    # SciPy's own gammaln(0.999) is off by 4e-16, which is 6e-13 of that value.
    reference_error = 1e-15 if kind == "lgamma" else 0
    (actual,) = evaluate_module(text, x, platform=platform, is_float64=True)
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=reference_error)


def test_quantized_tensors_round_and_saturate(platform):
    steps, columns = "tensor<4x!quant.uniform<i8:f32, 0.5:3>>", "tensor<2x2x!quant.uniform<u4:f32:1, {1.0, 0.25:8}>>"
    text = build_mlir_main(
        f"""%x = stablehlo.constant dense<[0.25, 0.75, -1.1, 40.0]> : f32[4]
        %q = stablehlo.uniform_quantize %x : (f32[4]) -> {steps}
        %sum = stablehlo.add %q, %q : {steps}
        %y = stablehlo.uniform_dequantize %sum : ({steps}) -> f32[4]
        %m = stablehlo.reshape %x : (f32[4]) -> f32[2,2]
        %p = stablehlo.uniform_quantize %m : (f32[2,2]) -> {columns}
        %z = stablehlo.uniform_dequantize %p : ({columns}) -> f32[2,2]
        return %y, %z : f32[4], f32[2,2]"""
    )
    assert evaluate_to_lists(text, platform=platform) == [[1, 1, -2, 62], [[0, 0.75], [0, 1.75]]]


DYNAMIC = build_mlir_main(
    """%n = stablehlo.get_dimension_size %x, dim = 0 : (f32[?]) -> i32[]
    %shape = stablehlo.reshape %n : (i32[]) -> i32[1]
    %i = stablehlo.dynamic_iota %shape, dim = 0 : (i32[1]) -> f32[?]
    %sum = chlo.broadcast_add %i, %y : (f32[?], f32[?]) -> f32[?]
    %both = stablehlo.concatenate %sum, %x, dim = 0 : (f32[?], f32[?]) -> f32[?]
    return %both : f32[?]""",
    "%x: f32[?], %y: f32[?]",
)


def test_dynamic_sizes_come_from_the_inputs(platform):
    assert evaluate_to_lists(DYNAMIC, np.float32([5, 6, 7]), np.float32([10]), platform=platform) == [
        [10, 11, 12, 5, 6, 7]
    ]
    with pytest.raises(AssertionError, match=r"cannot take the sizes.*do not broadcast"):
        evaluate_module(DYNAMIC, np.float32([5, 6, 7]), np.float32([1, 2]), platform=platform)


@pytest.mark.parametrize(
    ("check", "pattern"),
    [
        ("check.expect_eq_const %x, dense<[1.0, 2.0]> : f32[2]", None),
        ("check.expect_eq_const %x, dense<[1.0, 2.5]> : f32[2]", r"<text>:4: .*1 of 2 .*at \[1\], is 2.0 and not 2.5"),
        ("check.expect_almost_eq %x, %y : f32[2]", r"off by 0.00048\d+, where 0.0001 is allowed"),
        ("check.expect_almost_eq %x, %y, tolerance = 0.01 : f32[2]", None),
        ("check.expect_close %x, %y, max_ulp_difference = 4096 : f32[2], f32[2]", None),
        ("check.expect_close %x, %y : f32[2], f32[2]", "off by 4096 ULP"),
        ("stablehlo.custom_call @check.expect_almost_eq(%x, %y) : (f32[2], f32[2]) -> ()", None),
        ("stablehlo.custom_call @check.expect_close(%x, %y) : (f32[2], f32[2]) -> ()", "0 to 3 are allowed"),
    ],
)
def test_failed_check_reports_position_and_error(check, pattern):
    constants = "%x = stablehlo.constant dense<[1.0, 2.0]> : f32[2]\n%y = stablehlo.constant dense<[1.00048828, 2.0]>"
    failures = execute_text(build_mlir_main(f"{constants} : f32[2]\n{check}\nreturn")).transcript.failures
    assert len(failures) == bool(pattern)
    assert not pattern or re.search(pattern, failures[0])
