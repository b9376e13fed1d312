from dataclasses import replace
from functools import cache
from itertools import pairwise

from passlens.compiler.analysis.module_index import ModuleIndex
from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.diff.change_groups import group_changes
from passlens.compiler.diff.graph_diff import Diff
from passlens.compiler.diff.instruction_history import PassRecord, get_ops_by_name, iter_events, track_instruction_names
from passlens.compiler.diff.name_recovery import collect_names, find_renames, recover_names, rename_module
from passlens.compiler.importers.matching import infer_lineage
from passlens.compiler.ir.lineage import Lineage, Rewrite
from passlens.compiler.ops import Trait, has_trait
from tests.dumps import FULL_SIZE_DUMP, open_sources
from tests.support import apply_passes, collect_pass_outcomes

LAYERS = """HloModule layers
ENTRY main {
  x = f32[8,8] parameter(0)
  w = f32[8,8] parameter(1)
  unused = f32[8,8] negate(x)
  first = f32[8,8] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  activation = f32[8,8] tanh(first)
  exp = f32[8,8] exponential(activation)
  ROOT second = f32[8,8] dot(exp, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
INPUT = PassRecord({}, {}, set(), {}, Lineage())


def build_records(passes):
    results = collect_pass_outcomes(module := parse_module(LAYERS), passes)
    pairs = pairwise(map(get_ops_by_name, [module, *(outcome.module for outcome in results)]))
    return [INPUT, *(PassRecord.from_snapshots(*pair, outcome.lineage, False) for pair, outcome in zip(pairs, results))]


def build_op_chain(*kinds):
    lines = [f"%{n + 1} = math.{kind} %{n} : f32" for n, kind in enumerate(kinds)]
    return parse_module("\n".join(["func.func @f(%0: f32) -> f32 {", *lines, f"return %{len(kinds)} : f32", "}"]))


def test_dot_is_tracked_forward_and_backward_through_gemm_rewrite():
    records = build_records("dce,gemm-rewriter,fusion")
    names = track_instruction_names(records, 0, "first")
    assert names[:2] == ["first", "first"] and names[2] == names[3] and names[2].startswith("cublas-gemm")
    assert track_instruction_names(records, 3, names[3]) == names
    assert [(event.step, event.what) for event in iter_events(records, names) if event.what != "declined"] == [
        (2, "replaced")
    ]


def test_removed_instruction_is_last_named_in_removing_step():
    records = build_records("dce,fusion")
    names = track_instruction_names(records, 0, "unused")
    assert names == ["unused", "unused", None] == track_instruction_names(records, 1, "unused")
    assert [event.what for event in iter_events(records, names)] == ["removed"]


def test_fused_instruction_keeps_its_name():
    records = build_records("fusion")
    assert [event.what for event in iter_events(records, track_instruction_names(records, 0, "activation"))] == [
        "moved"
    ]


def test_changes_with_same_title_form_one_group():
    (outcome,) = collect_pass_outcomes(module := parse_module(LAYERS), "gemm-rewriter")
    diff = Diff(ModuleIndex(module), ModuleIndex(outcome.module))
    assert [(len(group), group[0].title) for group in group_changes(diff, outcome.lineage)] == [
        (2, "dot → cublas-gemm")
    ]
    assert [diff.get_status(name) for name in ("first", "activation", "exp")] == ["removed", "rewired", "same"]


def test_change_without_rewrite_is_listed():
    before, mutated = parse_module(LAYERS), parse_module(LAYERS.replace("tanh", "sine"))
    (group,) = group_changes(Diff(ModuleIndex(before), ModuleIndex(mutated)), Lineage())
    assert (group[0].title, group[0].primary_names) == ("tanh → sine", ("activation",))
    record = PassRecord.from_snapshots(get_ops_by_name(before), get_ops_by_name(mutated), Lineage(), True)
    assert [event.what for event in iter_events([INPUT, record], ["activation", "activation"])] == ["changed"]


def test_renumbered_instructions_are_unchanged():
    before, later = build_op_chain("absf", "exp", "absf", "sin"), build_op_chain("exp", "absf", "sin")
    record = PassRecord.from_snapshots(
        get_ops_by_name(before), get_ops_by_name(later), infer_lineage(before, later, has_stable_names=False), True
    )
    record = PassRecord.from_json(record.to_json())
    diff = Diff(ModuleIndex(rename_module(before, record.renames)), ModuleIndex(later))
    assert diff.statuses == {"absf.1~": "removed", "exp.1": "rewired"}
    assert track_instruction_names([INPUT, record], 0, "absf.2") == ["absf.2", "absf.1"]
    assert track_instruction_names([INPUT, record], 1, "absf.1~") == ["absf.1", "absf.1~"]


def test_tracking_skips_intermediate_instructions():
    rewrites = [Rewrite("one", "a", "b", ("b",), ("a",)), Rewrite("two", "b", "c", ("c",), ("b",))]
    records = [INPUT, PassRecord({"c": "add"}, {"a": "add"}, set(), {}, Lineage(rewrites))]
    assert track_instruction_names(records, 0, "a") == ["a", "c"] == track_instruction_names(records, 1, "c")


def test_names_are_recovered_after_reparsing():
    lowered = apply_passes(LAYERS, "optimize,lower")
    reparsed = parse_module(format_module(lowered, keep_names=True))
    assert get_ops_by_name(reparsed).keys() != get_ops_by_name(lowered).keys()
    assert (
        get_ops_by_name(rename_module(reparsed, recover_names(reparsed, collect_names(lowered)))).keys()
        == get_ops_by_name(lowered).keys()
    )


def test_tracking_prefers_call_to_tuple_element():
    rewrite = Rewrite("inferred", "dot", "element", ("call", "element"), ("dot",))
    added = {"element": "get-tuple-element", "call": "cublas-gemm"}
    assert track_instruction_names(
        [INPUT, PassRecord(added, {"dot": "dot"}, set(), {}, Lineage([rewrite]))], 0, "dot"
    ) == ["dot", "call"]


def test_dot_moves_into_an_inferred_fusion():
    dot = "first = f32[8,8] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    body = """gemm {
      a = f32[8,8] parameter(0)
      b = f32[8,8] parameter(1)
      ROOT inner = f32[8,8] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }
    ENTRY"""
    fused = LAYERS.replace(dot, "first = f32[8,8] fusion(x, w), kind=kCustom, calls=gemm").replace("ENTRY", body)
    before, after = parse_module(LAYERS), parse_module(fused.replace("first", "gemm_fusion"))
    lineage = infer_lineage(before, after)
    records = [INPUT, PassRecord.from_snapshots(get_ops_by_name(before), get_ops_by_name(after), lineage, True)]
    events = iter_events(records, track_instruction_names(records, 0, "first"))
    assert [(event.name, event.what, event.others) for event in events] == [("inner", "moved", ("gemm_fusion",))]


def build_inferred_records(snapshots):
    """Return the record and the instructions of each of `snapshots`."""
    index_module = cache(get_ops_by_name)
    ops = [index_module(snapshot.module) for snapshot in snapshots]
    steps = zip(pairwise(ops), snapshots[1:])
    return [INPUT, *(PassRecord.from_snapshots(*pair, snapshot.lineage, True) for pair, snapshot in steps)], ops


def test_every_dot_of_a_gpu_dump_is_a_dot_or_library_call_in_every_step(tmp_path):
    (source,) = open_sources(FULL_SIZE_DUMP, tmp_path)
    records, ops = build_inferred_records(list(source.snapshots()))
    dots = [name for name, op in ops[0].items() if op.kind == "dot"]
    assert len(dots) == 25
    for dot in dots:
        for step_index, name in enumerate(track_instruction_names(records, 0, dot)):
            op = ops[step_index][name]
            assert op.kind == "dot" or has_trait(op, Trait.LIBRARY), (dot, step_index, name)


def build_product_module(*lines):
    text = "\n".join(lines).replace("DIMENSIONS", "lhs_contracting_dims={1}, rhs_contracting_dims={0}")
    parameters = "\n".join(f"{name} = f32[8,8] parameter({index})" for index, name in enumerate("xvw"))
    return parse_module(f"HloModule m\nENTRY main {{\n{parameters}\n{text}\n}}")


def track_inferred_names(before, after, step_index, name):
    record = PassRecord.from_snapshots(*map(get_ops_by_name, (before, after)), infer_lineage(before, after), True)
    return track_instruction_names([INPUT, PassRecord.from_json(record.to_json())], step_index, name)


def test_merged_dots_lead_to_the_merged_dot_and_not_to_its_slices():
    root = "ROOT y = f32[8,8] divide(a, b)"
    before = build_product_module("a = f32[8,8] dot(x, v), DIMENSIONS", "b = f32[8,8] dot(x, w), DIMENSIONS", root)
    after = build_product_module(
        "both = f32[8,16] concatenate(v, w), dimensions={1}",
        "merged = f32[8,16] dot(x, both), DIMENSIONS",
        "left = f32[8,8] slice(merged), slice={[0:8], [0:8]}",
        "right = f32[8,8] slice(merged), slice={[0:8], [8:16]}",
        root.replace("a, b", "left, right"),
    )
    assert [track_inferred_names(before, after, 0, name)[1] for name in "ab"] == ["merged", "merged"]
    assert track_inferred_names(before, after, 1, "merged")[0] in ("a", "b")


def test_dot_with_other_shapes_and_neighbors_is_found_by_its_metadata():
    dot = 'dot({}, w), DIMENSIONS, metadata={{op_name="head"}}'
    before = build_product_module("global = f32[8,8] " + dot.format("x"), "ROOT y = f32[8,8] negate(global)")
    after = build_product_module(
        "shard = f32[2,8] slice(v), slice={[0:2], [0:8]}",
        "local = f32[2,8] " + dot.format("shard"),
        "ROOT z = f32[2,8] sine(local)",
    )
    assert track_inferred_names(before, after, 0, "global") == ["global", "local"]


def test_instruction_follows_its_equal_copy_when_another_takes_its_number():
    before, after = (get_ops_by_name(build_op_chain(*kinds)) for kinds in (["absf"], ["absf", "absf"]))
    after["absf.1"] = replace(after["absf.1"], extra=(("fastmath", "fast"),))
    assert find_renames(Lineage(copies={"absf.2": "absf.1"}), before, after)["absf.1"] == "absf.2"
