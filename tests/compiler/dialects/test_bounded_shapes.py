from dataclasses import replace

import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from tests.compiler.dialects.helpers import build_hlo_entry, evaluate_to_lists, execute_text

X = np.arange(1, 9, dtype=np.float32)
SUM = "sum { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }\n"


def with_bounded_vector(*lines):
    """Return a module in which `v` is the first `n` elements of `x`."""
    bounded = "v = f32[<=8] set-dimension-size(x, n), dimensions={0}"
    return SUM + build_hlo_entry("x = f32[8] parameter(0)", "n = s32[] parameter(1)", bounded, *lines)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["r = s32[] get-dimension-size(v), dimensions={0}"], [4]),
        (["r = f32[] reduce(v, f32[] constant(0)), dimensions={0}, to_apply=sum"], [10]),
        (["r = f32[<=8] multiply(v, x)"], [[1, 4, 9, 16]]),
        (["r = f32[<=5] slice(v), slice={[1:6]}"], [[2, 3, 4]]),
        (["r = f32[<=4,2] reshape(v)"], [[[1, 2], [3, 4]]]),
        (["r = f32[2,<=8] broadcast(v), dimensions={1}"], [[[1, 2, 3, 4]] * 2]),
        (["r = f32[<=16] concatenate(v, v), dimensions={0}"], [[1, 2, 3, 4] * 2]),
        (["r = f32[2,<=4] dynamic-reshape(v, s32[] constant(2), s32[] constant(2))"], [[[1, 2], [3, 4]]]),
        (['r = (f32[8], s32[]) custom-call(v), custom_call_target="PadToStatic"'], [[1, 2, 3, 4, 1, 1, 1, 1], 4]),
        (['r = f32[<=8] custom-call(x, n), custom_call_target="SliceToDynamic"'], [[1, 2, 3, 4]]),
    ],
)
def test_operations_see_only_the_actual_elements(lines, expected, platform):
    printed = format_module(parse_module(with_bounded_vector(*lines)))
    assert "f32[<=8]{0} set-dimension-size" in printed
    assert evaluate_to_lists(printed, X, np.int32(4), platform=platform) == expected


def test_size_above_bound_is_reported():
    text = build_hlo_entry(
        "r = f32[<=2] set-dimension-size(f32[2] constant({1, 2}), s32[] constant(3)), dimensions={0}"
    )
    assert "the sizes [3] of r must be between 0 and [2]" in execute_text(text).missing.reason


def test_dynamic_padder_agrees_in_real_dump(tmp_path):
    jax = pytest.importorskip("jax")
    from jaxlib import xla_client

    from tests.dumps import check_source, open_sources
    from tests.programs.xla import parse_hlo

    text = with_bounded_vector(
        "ones = f32[8] broadcast(f32[] constant(1))",
        "shifted = f32[<=8] add(v, ones)",
        "total = f32[] reduce(shifted, f32[] constant(0)), dimensions={0}, to_apply=sum",
        "square = f32[] dot(v, shifted), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "r = (f32[], f32[], f32[<=8]) tuple(total, square, shifted)",
    )
    module = parse_hlo(format_module(parse_module(text)))
    computation = xla_client.XlaComputation(module.as_serialized_hlo_module_proto())
    options = xla_client.CompileOptions()
    options.env_option_overrides = [("xla_dump_to", str(tmp_path)), ("xla_dump_hlo_pass_re", ".*")]
    device = jax.devices("cpu")[0]
    stablehlo = xla_client._xla.mlir.xla_computation_to_mlir_module(computation)
    device.client.compile_and_load(stablehlo, xla_client.DeviceList((device,)), options)
    assert "SliceToDynamic" in next(tmp_path.glob("*after_optimizations.txt")).read_text()
    (source,) = open_sources(tmp_path, tmp_path)
    report = check_source(replace(source, inputs=[X, np.array(5, np.int32)]))
    assert report["verdict"] == "agrees", report["reason"]
    assert evaluate_to_lists(text, X, np.int32(2)) == [5, 8, [2, 3]]
