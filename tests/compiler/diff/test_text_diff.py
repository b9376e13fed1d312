from hypothesis import given
from hypothesis import strategies as st

from passlens.compiler.diff import text_diff
from passlens.compiler.diff.text_diff import diff_lines, find_changed_spans, fold_rows, pair_rows, split_lines

BEFORE = """\
func.func @f(%arg0: f32, %arg1: f32) -> f32 {
  %0 = arith.negf %arg0 : f32
  %1 = arith.addf %arg0, %arg1 : f32
  %2 = arith.mulf %1, %1 : f32
  %3 = arith.subf %2, %1 : f32
  return %3 : f32
}""".splitlines()
AFTER = """\
func.func @f(%arg0: f32, %arg1: f32) -> f32 {
  %0 = arith.addf %arg0, %arg1 : f32
  %1 = arith.mulf %0, %0 : f32
  %2 = arith.subf %1, %0 : f32
  return %2 : f32
}""".splitlines()
LINES = st.lists(st.sampled_from(["a", "b", "c", "d", "e", "f", ""]), max_size=30)


def find_changed_lines(a, b):
    rows = diff_lines(a, b)
    return [a[r.before] for r in rows if r.kind == "removed"], [b[r.after] for r in rows if r.kind == "added"]


def test_renumbered_lines_are_unchanged():
    assert find_changed_lines(BEFORE, AFTER) == ([BEFORE[1]], [])


def test_swapped_operands_are_reported_despite_renumbering():
    mutated = [line.replace("subf %1, %0", "subf %0, %1") for line in AFTER]
    assert find_changed_lines(BEFORE, mutated) == ([BEFORE[1], BEFORE[4]], [mutated[3]])


def test_identical_line_is_changed_when_its_operand_is_redefined():
    mutated = [*AFTER[:3], "  %2 = arith.subf %1, %0 : f32", "  return %1 : f32", "}"]
    assert find_changed_lines([*BEFORE[:5], "  return %1 : f32", "}"], mutated)[1] == ["  return %1 : f32"]


def test_operand_with_same_stem_is_a_change():
    before = ["  %a.1 = f32[] parameter(0)", "  %a.2 = f32[] parameter(1)", "  %n.1 = f32[] negate(%a.1)"]
    after = [*before[:2], "  %n.1 = f32[] negate(%a.2)"]
    assert find_changed_lines(before, after) == (before[2:], after[2:])


@given(LINES, LINES)
def test_rows_cover_both_texts(a, b):
    rows = diff_lines(a, b)
    assert [row.before for row in rows if row.kind != "added"] == list(range(len(a)))
    assert [row.after for row in rows if row.kind != "removed"] == list(range(len(b)))
    assert all(a[row.before] == b[row.after] for row in rows if row.kind == "same")
    assert sum(row.skipped or 1 for row in fold_rows(rows, 1)) == len(rows)
    paired = pair_rows(rows)
    assert sorted(row.before for row in paired if row.before >= 0) == list(range(len(a)))


def test_ranges_over_matrix_limit_are_aligned_in_parts(monkeypatch):
    monkeypatch.setattr(text_diff, "_MAX_MATRIX_CELLS", 400)
    lines = ["x", "y"] * 50
    assert len(find_changed_lines(lines, ["z", *lines, "z"])[1]) < 12


def test_changed_spans_cover_only_differing_words():
    line = "%c = f32[] constant(0.5)"
    assert [line[start:end] for start, end in find_changed_spans(line, "%c = f32[] constant(0.25)")] == ["0.5"]


def test_hiding_metadata_keeps_line_numbers():
    text = '%a = f32[] add(%x, %y), metadata={op_name="}"}\n#loc1 = loc("f.py":1:2)\n%b = neg %a loc("x"(#loc1))\n'
    assert split_lines(text, metadata=False) == ["%a = f32[] add(%x, %y)", "", "%b = neg %a"]
