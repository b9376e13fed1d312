import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.asm.hlo.module_parser import HloParser
from passlens.compiler.importers.matching import infer_lineage
from passlens.compiler.importers.matching.flat_graph import build_changed_graphs
from tests.compiler.importers.links import get_recorded_links, infer_links
from tests.dumps import build_dump_hlo
from tests.support import collect_pass_outcomes


def parse_modules(*texts):
    parser = HloParser()
    return [parser.parse_module(text, "") for text in texts]


def test_renamed_instructions_are_copies_without_rewrites():
    before = build_dump_hlo("a = T negate(x)", "b = T sine(a)", "c = T add(a, b)")
    lineage = infer_lineage(
        *parse_modules(before, build_dump_hlo("p = T negate(x)", "q = T sine(p)", "r = T add(q, p)"))
    )
    assert (lineage.copies, lineage.rewrites) == ({"p": "a", "q": "b", "r": "c"}, [])


def test_replacement_lists_created_and_removed_instructions():
    before = build_dump_hlo("e = T exponential(x)", "l = T log(e)", "y = T sine(l)")
    after = build_dump_hlo("n = T negate(x)", "m = T negate(n)", "y = T sine(m)")
    assert infer_lineage(*parse_modules(before, after)).rewrites == [("inferred", "l", "m", ("m", "n"), ("l", "e"))]


def test_fused_copies_map_to_original():
    lines = "f{0} {{", "p{0} = f32[4] parameter(0)", "n{0} = f32[4] negate(p{0})", "ROOT r{0} = f32[4] {1}(n{0})"
    fused = "\n  ".join(lines) + "\n}}\n"
    before = build_dump_hlo("n = T negate(x)", "s = T sine(n)", "c = T cosine(n)", "y = T divide(s, c)")
    calls = [f"g{i} = T fusion(x), kind=kLoop, calls=f{i}" for i in (1, 2)]
    bodies = fused.format(1, "sine") + fused.format(2, "cosine")
    after = build_dump_hlo(*calls, "y = T divide(g1, g2)").replace("ENTRY", bodies + "ENTRY")
    counterparts = infer_lineage(*parse_modules(before, after)).compute_counterparts()
    assert counterparts == {"n1": "n", "n2": "n", "r1": "s", "r2": "c", "g1": "s", "g2": "c"}


def test_graph_contains_only_changed_instructions():
    chain = ["v0 = T negate(x)", *(f"v{i + 1} = T sine(v{i})" for i in range(2000))]
    edited = [line.replace("v900", "w") for line in chain]
    modules = parse_modules(build_dump_hlo(*chain), build_dump_hlo(*edited))
    assert [len(graph.changed) for graph in build_changed_graphs(*modules, True)] == [2, 2]
    assert infer_lineage(*modules).copies == {"w": "v900"}


def test_matching_terminates_on_recursive_function():
    calls = "%0 = call @f(%x) : (f32) -> f32\n%1 = call @f(%0) : (f32) -> f32\n"
    text = "func.func @f(%x: f32) -> f32 {{\n" + calls + "%2 = arith.{} %0, %1 : f32\nreturn %2 : f32\n}}"
    lineage = infer_lineage(*(parse_module(text.format(kind)) for kind in ("addf", "mulf")), has_stable_names=False)
    assert [(r.anchor[:4], r.result[:4]) for r in lineage.rewrites] == [("addf", "mulf")]


def test_recorded_lineage_is_recovered_from_scrambled_names():
    pytest.importorskip("jax")
    from tests.programs import lower_example

    recorded_count = inferred_count = correct_count = 0
    for name in ("decode_with_cache", "unet_train", "variational_autoencoder", "kalman_filter"):
        before = parse_module(lower_example(name).stablehlo)
        for outcome in collect_pass_outcomes(before, "optimize,lower"):
            if outcome.module is not before:
                expected = get_recorded_links(before, outcome.module, outcome.lineage)
                actual = infer_links(before, outcome.module)
                recorded_count, inferred_count, correct_count = (
                    recorded_count + len(expected),
                    inferred_count + len(actual),
                    correct_count + len(expected & actual),
                )
            before = outcome.module
    assert correct_count / inferred_count >= 0.98
    assert correct_count / recorded_count >= 0.95
