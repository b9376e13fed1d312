"""Text diffs and instruction histories, over HTTP."""

from tests.app.serving import DENSE, get_step_path
from tests.app.web.programs import build_log

BRANCH = """func.func @main(%arg0: i1, %arg1: f32) -> f32 {
  cf.cond_br %arg0, ^bb1, ^bb2
^bb1:  // pred: ^bb0
  %0 = arith.negf %arg1 : f32
  return %0 : f32
^bb2:  // pred: ^bb0
  return %arg1 : f32
}"""
ARITHMETIC = """func.func @main(%arg0: f32, %arg1: f32) -> f32 {
  %0 = arith.mulf %arg0, %arg1 : f32
  %1 = arith.addf %0, %arg1 : f32
  %2 = math.tanh %1 : f32
  return %2 : f32
}"""


def test_swapped_branch_targets_are_a_changed_line(server):
    report = server.trace_file(build_log(BRANCH, BRANCH.replace("^bb1, ^bb2", "^bb2, ^bb1")), "branch.log")
    rows = server.read(f"/api/runs/{report['id']}/steps/1/diff")["rows"]
    assert [row["text"].strip() for row in rows if row["kind"] == "added"] == ["cf.cond_br %arg0, ^bb2, ^bb1"]


def test_converted_operations_keep_their_identity(server):
    converted = ARITHMETIC.replace("arith.mulf", "llvm.fmul").replace("arith.addf", "llvm.fadd")
    report = server.trace_file(build_log(ARITHMETIC, converted), "conversion.log")
    steps = f"/api/runs/{report['id']}/steps"
    for printed_name, kind in (("%0", "llvm.fmul"), ("%1", "llvm.fadd")):
        name = server.read(f"{steps}/0/search", q=printed_name)["matches"][0]["name"]
        later_name = server.read(f"{steps}/0/instruction", name=name)["trail"][1]
        assert server.read(f"{steps}/1/instruction", name=later_name)["kind"] == kind


def test_history_credits_one_pass_and_follows_a_fusion_to_its_kernel(server):
    report = server.trace_file(DENSE)
    gemm_step = get_step_path(report, "gemm-rewriter")
    rewrite = server.read(gemm_step + "/rules")["rewrites"][0]
    history = server.read(gemm_step + "/instruction", name=rewrite["anchor"])["history"]
    assert [event["name"] for event in history if event["what"] == "replaced"].count(rewrite["anchor"]) == 1
    kernel_step = get_step_path(report, "fusions-to-kernels")
    fused = [rewrite["anchor"] for rewrite in server.read(get_step_path(report, "fusion") + "/rules")["rewrites"]]
    for name in fused:
        instruction = server.read(get_step_path(report, "fusion") + "/instruction", name=name)
        later_name = instruction["trail"][int(kernel_step.rpartition("/")[2])]
        assert server.read(kernel_step + "/instruction", name=later_name)["kind"] == "gpu.launch"
    assert fused
