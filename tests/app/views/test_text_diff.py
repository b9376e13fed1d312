"""The text diff agrees with the graph diff, on logs of real pipelines."""

import pytest

from passlens.app.jobs.step_serializer import StepSerializer
from passlens.app.store.blobs import BlobStore
from passlens.app.views.step_loader import StepFiles
from passlens.app.views.text_diff import DiffOptions, build_text_diff
from passlens.compiler.api.tracing import Session, open_modules
from passlens.compiler.diff.graph_diff import have_same_head
from passlens.compiler.trace.step import Finding, Step
from tests.compiler.importers.mlir.test_pipelines import PIPELINES, capture_log_and_output
from tests.mlir_tools import AFTER

WHOLE_TEXT = DiffOptions(metadata=True, is_whole=True, is_split=False, locate=None)


def iter_stored_steps(log, blobs):
    """Store each snapshot of `log` in `blobs` without checking it, and yield its pass name and its files."""
    with open_modules([log]) as (found,):
        source = Session("cpu").open_source(found)
        serializer, earlier = StepSerializer(blobs, source, is_imported=True), None
        for index, snapshot in enumerate(x for x in source.snapshots() if x.module):
            step = Step(index, snapshot, snapshot.module, True, Finding("agrees"), 0, None)
            attachments = serializer.store_attachments(step, None)
            if earlier:
                yield snapshot.pass_name, StepFiles(blobs, attachments, earlier)
            earlier = attachments


def is_in_kernel(diff, name):
    """Return whether `name` is in a kernel, whose text names the values that the graph passes as parameters."""
    return any(diff.get_op(owner).kind == "gpu.launch" for owner in diff.iter_ancestors(name))


def iter_disagreements(step):
    """Yield a description of each way in which the text diff of `step` contradicts its graph diff."""
    diff, rows = step.load_diff()[0], build_text_diff(step, None, WHOLE_TEXT, None, 0, 10**6).rows
    if diff.statuses and all(row.kind == "same" for row in rows):
        yield "only the graph changed"
    old_order, new_order = (
        [x for x in a.ops if x in b.ops] for a, b in ((diff.before, diff.after), (diff.after, diff.before))
    )
    # A signature's line is named after its first parameter.
    for row in (row for row in rows if row.name in diff and diff.get_op(row.name).kind != "parameter"):
        status = diff.get_status(row.name)
        # Moving an instruction changes its line, but not the graph.
        if (row.kind, status) == ("added", "same") and old_order == new_order:
            if row.name in diff.before.ops and not is_in_kernel(diff, row.name):
                yield f"only the text changed: {row.text}"
        # The graph identifies a branch's target by the block's position, which other blocks shift.
        elif (row.kind, status) == ("same", "changed") and "^" not in row.text:
            op = diff.get_op(row.name)
            if not op.regions and not have_same_head(diff.before.ops[row.name], op):
                yield f"only the graph changed: {row.text}"


@pytest.mark.parametrize("case", PIPELINES)
def test_text_diff_agrees_with_graph_diff(case, tmp_path):
    steps = list(iter_stored_steps(capture_log_and_output(*PIPELINES[case], AFTER), BlobStore(tmp_path)))
    assert steps
    assert [(pass_name, problem) for pass_name, step in steps for problem in iter_disagreements(step)] == []


def test_module_level_operations_are_matched(tmp_path):
    def build_dump(pass_name, *names):
        lines = [f"  util.global private @{name} : i32" for name in names]
        return "\n".join([f"// -----// IR Dump After {pass_name} //----- //", "module {", *lines, "}", ""])

    log = build_dump("Input (input)", "unused", "a", "b") + build_dump("SymbolDCE (symbol-dce)", "a", "b")
    (_, step), *_ = iter_stored_steps(log, BlobStore(tmp_path))
    assert list(step.load_diff()[0].statuses.values()) == ["removed"]
    assert list(iter_disagreements(step)) == []
