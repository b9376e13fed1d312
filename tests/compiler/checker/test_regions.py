"""Finding changed regions needs no values, and identical regions are checked once."""

import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.regions.cut_points import GraphMatch
from passlens.compiler.checker.regions.graph_builder import GraphBuilder
from passlens.compiler.checker.regions.region_pair import find_changed_regions
from tests.compiler.snapshots import LOOP, build_hlo, build_scaled_hlo, check_snapshots

HUGE = "f32[1048576,1048576]"


def find_regions(before, after):
    builder = GraphBuilder()
    graphs = [builder.build_graph(parse_module(text)) for text in (before, after)]
    return find_changed_regions(GraphMatch(*graphs, {}, {}))


def list_kinds(side):
    return [op.kind for op in side.module.iter_ops()]


@pytest.mark.parametrize(
    "after",
    [
        LOOP.replace("fusion(h), kind=kLoop, calls=shrink", "tanh(h)"),
        LOOP.replace("add(j, one)", "add(one, j)"),
        LOOP.replace("  ROOT state", "  copied = f32[4]{0} copy(fused)\n  ROOT state").replace(
            "next, fused", "next, copied"
        ),
        LOOP.replace("  one = s32[] constant(1)", "  one = s32[] get-tuple-element(t), index=2")
        .replace("(s32[], f32[4])", "(s32[], f32[4], s32[])")
        .replace("next, fused", "next, fused, one")
        .replace("  start =", "  hoisted = s32[] constant(1)\n  start =")
        .replace("zero, x", "zero, x, hoisted"),
    ],
    ids=["fusion", "commutation", "copy", "loop invariant"],
)
def test_structural_change_has_no_region(after):
    assert after != LOOP and find_regions(LOOP, after) == []
    step = check_snapshots(LOOP, after)["steps"][1]
    assert (step["method"], step["regions_total"]) == ("structural", 0)


def build_layers(type, activation):
    layers = ([f"a{n} = T {activation}(v{n})", f"v{n + 1} = T add(a{n}, v{n})"] for n in range(12))
    return build_hlo("v0 = T copy(x)", *(line for layer in layers for line in layer), type=type)


def test_each_layer_has_its_own_small_region_with_one_digest():
    regions = find_regions(build_layers(HUGE, "tanh"), build_layers(HUGE, "sine"))
    assert len(regions) == 12 and len({region.digest for region in regions}) == 1
    assert [list_kinds(regions[5].before), list_kinds(regions[5].after)] == [
        ["parameter", "tanh"],
        ["parameter", "sine"],
    ]
    (other_shape,) = {x.digest for x in find_regions(build_layers("f32[4]", "tanh"), build_layers("f32[4]", "sine"))}
    assert other_shape != regions[0].digest


def test_region_contains_instruction_that_rewrite_looked_through():
    shared = "s = T sine(x)", "n = T negate(s)"
    before, after = (build_hlo(*shared, f"a = T abs({source})", "y = T add(a, n)") for source in "ns")
    (region,) = find_regions(before, after)
    assert [list_kinds(region.before), list_kinds(region.after)] == [
        ["parameter", "negate", "abs"],
        ["parameter", "abs"],
    ]


def test_fault_in_module_that_does_not_fit_is_shown_on_its_region():
    lines = "s = f32[4,4] slice(x), slice={[0:4], [0:4]}", "a = f32[4,4] tanh(s)", "y = f32[4,4] negate(a)"
    before = build_hlo("e = T exponential(x)", *lines, type=HUGE).replace("slice(x)", "slice(e)")
    report = check_snapshots(before, before.replace("tanh", "sine"))
    assert (report["first_divergence"]["instruction"], report["first_divergence"]["region_only"]) == ("a", True)


def test_finding_names_counterpart_tuple_part_and_element():
    lines = "s = (f32[2], s32[2]) topk(x), k=2, largest=true", "y = s32[2] get-tuple-element(s), index=1"
    before = build_hlo(*lines)
    finding = check_snapshots(before, before.replace("true", "false"))["first_divergence"]
    assert [finding[key] for key in ("instruction", "counterpart", "part", "element")] == ["s", "s", [1], [0]]


def test_divergence_lasts_until_a_pass_reverts_it():
    wrong = build_scaled_hlo(3)
    texts = build_scaled_hlo(2), wrong, wrong.replace("multiply(x, cs)", "multiply(cs, x)"), build_scaled_hlo(2)
    assert [step["check"] for step in check_snapshots(*texts)["steps"]] == ["agrees", "diverges", "diverges", "agrees"]
